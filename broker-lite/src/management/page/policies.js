// The view of a vhost's policies and operator policies, and the dialog that adds or edits one.

import { api, encodePath } from "./client.js";
import {
  createButton,
  createCard,
  createElement,
  createFieldBadges,
  createHeading,
} from "./dom.js";
import {
  createDestructiveButton,
  createInput,
  createSelect,
  openDialog,
  parseJsonObject,
} from "./forms.js";
import { createTable } from "./table.js";

const TARGETS = ["all", "queues", "classic_queues", "quorum_queues", "streams", "exchanges"];
const POLICY_KINDS = [
  {
    noun: "policy",
    title: "Policies",
    collection: "policies",
    editorTags: ["administrator", "policymaker"],
  },
  {
    noun: "operator policy",
    title: "Operator policies",
    collection: "operator-policies",
    editorTags: ["administrator"],
  },
];

/** Opens the dialog that edits `initialPolicy`, or adds a policy if that is null. */
function openPolicyDialog({ noun, collection }, vhost, initialPolicy) {
  const targetSelect = createSelect("Apply to", "target", TARGETS);
  targetSelect.querySelector("select").value = initialPolicy?.["apply-to"] ?? "all";
  const fields = [
    !initialPolicy && createInput("Name", "name", { required: true }),
    createInput("Pattern, as a regular expression", "pattern", {
      value: initialPolicy?.pattern ?? "",
      required: !initialPolicy,
    }),
    targetSelect,
    createInput("Priority", "priority", {
      type: "number",
      value: JSON.stringify(initialPolicy?.priority ?? 0),
      required: true,
    }),
    createInput("Definition, as JSON", "definitionJson", {
      value: initialPolicy ? JSON.stringify(initialPolicy.definition) : "",
      placeholder: JSON.stringify({ "max-length": 1000 }),
      required: true,
    }),
  ];
  async function savePolicy({ name = initialPolicy.name, pattern, target, ...values }) {
    const definition = parseJsonObject(values.definitionJson, "definition's keys");
    await api.update(encodePath`${collection}/${vhost}/${name}`, (current) => {
      if (JSON.stringify(current) !== JSON.stringify(initialPolicy))
        throw new Error(
          initialPolicy
            ? `${name} changed after this form was opened. Reopen it to see the current values.`
            : `${name} already exists.`,
        );
      return { pattern, "apply-to": target, priority: Number(values.priority), definition };
    });
    return `Saved ${noun} ${name}.`;
  }
  const title = initialPolicy ? `Edit ${initialPolicy.name}` : `New ${noun}`;
  openDialog(title, fields, "Save", savePolicy);
}

function createPolicySection(kind, vhost, user) {
  const { noun, title, collection, editorTags } = kind;
  const canEdit = editorTags.some((tag) => user.tags.includes(tag));
  const getTarget = (name) => encodePath`${collection}/${vhost}/${name}`;
  const createActions = ({ name }) => [
    createButton("Edit", async () => openPolicyDialog(kind, vhost, await api.get(getTarget(name)))),
    createDestructiveButton(
      "Delete",
      name,
      "Its queues and exchanges will use the next matching policy, or only their arguments.",
      () => api.delete(getTarget(name)).then(() => `Deleted ${name}.`),
    ),
  ];
  const table = createTable(
    [
      { title: "Name", getValue: (policy) => policy.name },
      {
        title: "Pattern",
        getValue: (policy) => policy.pattern,
        renderCell: (policy) => createElement("code", {}, policy.pattern),
      },
      { title: "Apply to", getValue: (policy) => policy["apply-to"] },
      { title: "Definition", renderCell: (policy) => createFieldBadges(policy.definition) },
      { title: "Priority", isNumeric: true, getValue: (policy) => policy.priority },
      { title: "", isNumeric: true, renderCell: (policy) => canEdit && createActions(policy) },
    ],
    { emptyText: `No ${title.toLowerCase()}.` },
  );
  const addButton = createButton(`Add ${noun}`, () => openPolicyDialog(kind, vhost, null));
  return {
    card: createCard(title, table.element, canEdit && addButton),
    refresh: async () => table.render(await api.get(encodePath`${collection}/${vhost}`)),
  };
}

export function createPoliciesView({ vhost, user }) {
  const sections = POLICY_KINDS.map((kind) => createPolicySection(kind, vhost, user));
  return {
    content: [createHeading("Policies"), sections.map((section) => section.card)],
    refresh: () => Promise.all(sections.map((section) => section.refresh())),
  };
}
