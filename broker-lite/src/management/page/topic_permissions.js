// The card that lists topic permissions, and the dialog that sets them.

import { api, encodePath } from "./client.js";
import { createButton, createCard, createElement } from "./dom.js";
import { createDestructiveButton, createInput, createSelect, openDialog } from "./forms.js";
import { createTable } from "./table.js";

async function openTopicPermissionsDialog() {
  const [userNames, vhostNames] = await Promise.all(["users", "vhosts"].map(api.listNames));
  const placeholder = "^{username}\\.";
  const fields = [
    createSelect("User", "user", userNames),
    createSelect("Vhost", "vhost", vhostNames),
    createInput("Topic exchange", "exchange", { required: true }),
    createInput("May publish with routing keys that match", "write", { placeholder }),
    createInput("May bind with keys that match", "read", { placeholder }),
  ];
  openDialog("Set topic permissions", fields, "Set", async ({ user, vhost, ...grant }) => {
    await api.put(encodePath`topic-permissions/${vhost}/${user}`, grant);
    return "Set.";
  });
}

export function createTopicPermissionsCard() {
  const createClearButton = ({ user, vhost, exchange }) =>
    createDestructiveButton(
      "Clear",
      `the topic permissions of ${user} for ${exchange}`,
      "They will be able to use every routing key with that exchange.",
      () =>
        api.delete(encodePath`topic-permissions/${vhost}/${user}/${exchange}`).then(() => "Done."),
    );
  const table = createTable(
    [
      { title: "User", getValue: (grant) => grant.user },
      { title: "Vhost", getValue: (grant) => grant.vhost },
      { title: "Exchange", getValue: (grant) => grant.exchange },
      ...["write", "read"].map((permissionType) => ({
        title: permissionType,
        renderCell: (grant) => createElement("code", {}, grant[permissionType]),
      })),
      { title: "", isNumeric: true, renderCell: createClearButton },
    ],
    { emptyText: "No topic permissions, so no routing key is restricted." },
  );
  const setButton = createButton("Set topic permissions", openTopicPermissionsDialog);
  return {
    element: createCard("Topic permissions", table.element, setButton),
    refresh: async () => table.render(await api.get("topic-permissions")),
  };
}
