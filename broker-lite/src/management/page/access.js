// The administrator's views of users, permissions and vhosts, and the dialogs that change them.

import { api, encodePath, storeCredentials } from "./client.js";
import {
  createBadge,
  createButton,
  createCard,
  createElement,
  createHeading,
  createLink,
} from "./dom.js";
import { createDestructiveButton, createInput, createSelect, openDialog } from "./forms.js";
import { createLimitsCard } from "./limits.js";
import { createTable } from "./table.js";
import { createTopicPermissionsCard } from "./topic_permissions.js";

const PERMISSION_TYPES = ["configure", "write", "read"];

const createTagsInput = (value) =>
  createInput("Tags: administrator, monitoring or management", "tags", { value });
const createPasswordInput = (label, required) =>
  createInput(label, "password", { type: "password", required, autocomplete: "new-password" });

/** Creates the item `name` at `target`. A plain PUT would replace an existing one. */
const createItem = (target, name, body) =>
  api.update(target, (current) => {
    if (current) throw new Error(`${name} already exists.`);
    return body;
  });

const createConflictError = (subject) =>
  new Error(`${subject} changed after this form was opened. Reopen it to see the current values.`);

/** Creates a button that deletes the item at the API path `getTarget()` after a confirmation. */
const createDeleteButton = (verb, subject, consequence, getTarget) =>
  createDestructiveButton(verb, subject, consequence, () =>
    api.delete(getTarget()).then(() => "Done."),
  );

function openAddUserDialog() {
  const fields = [
    createInput("Name", "name", { required: true }),
    createPasswordInput("Password", true),
    createTagsInput(""),
  ];
  openDialog("Add a user", fields, "Add", async ({ name, ...user }) => {
    await createItem(encodePath`users/${name}`, name, user);
    return `Added ${name}. Now set their permissions.`;
  });
}

async function openEditUserDialog(name, currentUser) {
  const initialTags = (await api.get(encodePath`users/${name}`)).tags.join(", ");
  const fields = [
    createPasswordInput("New password (empty keeps the current one)", false),
    createTagsInput(initialTags),
  ];
  openDialog(`Edit ${name}`, fields, "Save", async ({ password, tags }) => {
    await api.update(encodePath`users/${name}`, (current) => {
      if (!current) throw new Error(`User ${name} was deleted after this form was opened.`);
      if (tags === initialTags) tags = current.tags;
      else if (current.tags.join(", ") !== initialTags)
        throw createConflictError(`The tags of ${name}`);
      return password ? { password, tags } : { ...current, tags };
    });
    if (password && name === currentUser.name) storeCredentials(name, password);
    return "Saved.";
  });
}

async function openPermissionsDialog() {
  const [userNames, vhostNames, grants] = await Promise.all([
    api.listNames("users"),
    api.listNames("vhosts"),
    api.get("permissions"),
  ]);
  const selects = [
    createSelect("User", "user", userNames),
    createSelect("Vhost", "vhost", vhostNames),
  ];
  const inputs = PERMISSION_TYPES.map((permissionType) =>
    createInput(`May ${permissionType} names that match`, permissionType, {
      placeholder: "None; .* matches every name",
    }),
  );
  let initialGrant;
  function showSelectedGrant() {
    const [user, vhost] = selects.map((label) => label.control.value);
    initialGrant = grants.find((grant) => grant.user === user && grant.vhost === vhost);
    inputs.forEach(({ control }) => {
      control.value = control.defaultValue = initialGrant?.[control.name] ?? "";
    });
  }
  selects.forEach((label) => label.addEventListener("change", showSelectedGrant));
  showSelectedGrant();
  openDialog("Set permissions", [selects, inputs], "Set", async ({ user, vhost, ...patterns }) => {
    await api.update(encodePath`permissions/${vhost}/${user}`, (current) => {
      if (
        PERMISSION_TYPES.some(
          (permissionType) => current?.[permissionType] !== initialGrant?.[permissionType],
        )
      )
        throw createConflictError(`The permissions of ${user} in ${vhost}`);
      return patterns;
    });
    return "Set.";
  });
}

export function createUsersView({ user: currentUser }) {
  const createUserActions = ({ name }) => [
    createButton("Edit", () => openEditUserDialog(name, currentUser)),
    createDeleteButton(
      "Delete",
      name,
      "Their connections will be closed.",
      () => encodePath`users/${name}`,
    ),
  ];
  const userTable = createTable(
    [
      { title: "Name", getValue: (user) => user.name },
      {
        title: "Tags",
        getValue: (user) => user.tags.join(),
        renderCell: (user) => [
          user.tags.map((tag) => createBadge(tag)),
          !user.password_hash && createBadge("no password", "warning"),
        ],
      },
      { title: "", isNumeric: true, renderCell: createUserActions },
    ],
    { emptyText: "No users.", hasFilter: true },
  );
  const createClearButton = ({ user, vhost }) =>
    createDeleteButton(
      "Clear",
      `the permissions of ${user} in ${vhost}`,
      "The change also applies to their open connections.",
      () => encodePath`permissions/${vhost}/${user}`,
    );
  const permissionTable = createTable(
    [
      { title: "User", getValue: (grant) => grant.user },
      { title: "Vhost", getValue: (grant) => grant.vhost },
      ...PERMISSION_TYPES.map((permissionType) => ({
        title: permissionType,
        renderCell: (grant) => createElement("code", {}, grant[permissionType]),
      })),
      { title: "", isNumeric: true, renderCell: createClearButton },
    ],
    { emptyText: "No permissions." },
  );
  const topicPermissionsCard = createTopicPermissionsCard();
  const limitsCard = createLimitsCard("User", ["max-connections", "max-channels"]);
  async function refresh() {
    userTable.render(await api.get("users"));
    permissionTable.render(await api.get("permissions"));
    await topicPermissionsCard.refresh();
    await limitsCard.refresh();
  }
  const content = [
    createHeading("Users", createButton("Add user", openAddUserDialog, "primary")),
    createElement("section", { class: "card" }, userTable.element),
    createCard(
      "Permissions",
      permissionTable.element,
      createButton("Set permissions", openPermissionsDialog),
    ),
    topicPermissionsCard.element,
    limitsCard.element,
  ];
  return { content, refresh };
}

function openAddVhostDialog() {
  const fields = [
    createInput("Name", "name", { required: true }),
    createInput("Description", "description"),
    createSelect("Default queue type", "default_queue_type", ["classic", "quorum", "stream"]),
  ];
  openDialog("Add a vhost", fields, "Add", async ({ name, ...settings }) => {
    await createItem(encodePath`vhosts/${name}`, name, settings);
    return `Added ${name}.`;
  });
}

export function createVhostsView() {
  const createDeleteVhostButton = ({ name }) =>
    createDeleteButton(
      "Delete",
      name,
      "All its queues, messages and exchanges will be deleted.",
      () => encodePath`vhosts/${name}`,
    );
  const vhostTable = createTable(
    [
      {
        title: "Name",
        getValue: (vhost) => vhost.name,
        renderCell: (vhost) => createLink("queues", vhost.name, null, vhost.name),
      },
      { title: "Description", getValue: (vhost) => vhost.description },
      { title: "Default queue type", getValue: (vhost) => vhost.default_queue_type },
      { title: "Messages", isNumeric: true, getValue: (vhost) => vhost.messages },
      { title: "", isNumeric: true, renderCell: createDeleteVhostButton },
    ],
    { emptyText: "No vhosts.", hasFilter: true },
  );
  const limitsCard = createLimitsCard("Vhost", ["max-connections", "max-queues"]);
  async function refresh() {
    vhostTable.render(await api.get("vhosts"));
    await limitsCard.refresh();
  }
  return {
    content: [
      createHeading("Vhosts", createButton("Add vhost", openAddVhostDialog, "primary")),
      createElement("section", { class: "card" }, vhostTable.element),
      limitsCard.element,
    ],
    refresh,
  };
}
