// The card that lists the limits of vhosts or of users, and the dialog that sets one.

import { api, encodePath } from "./client.js";
import { createButton, createCard } from "./dom.js";
import { createDestructiveButton, createInput, createSelect, openDialog } from "./forms.js";
import { createTable } from "./table.js";

/** `ownerTitle` is "Vhost" or "User", and `limitNames` are the limits that such an owner has. */
export function createLimitsCard(ownerTitle, limitNames) {
  const ownerKey = ownerTitle.toLowerCase();
  const getTarget = (owner, name) => encodePath`${ownerKey}-limits/${owner}/${name}`;
  async function openLimitDialog() {
    const fields = [
      createSelect(ownerTitle, "owner", await api.listNames(`${ownerKey}s`)),
      createSelect("Limit", "name", limitNames),
      createInput("Maximum", "value", { type: "number", min: 0, required: true }),
    ];
    openDialog("Set a limit", fields, "Set", async ({ owner, name, value }) => {
      await api.put(getTarget(owner, name), { value: Number(value) });
      return "Set.";
    });
  }
  const createClearButton = ({ owner, name }) =>
    createDestructiveButton("Clear", `${name} of ${owner}`, "The count will be unlimited.", () =>
      api.delete(getTarget(owner, name)).then(() => "Done."),
    );
  const table = createTable(
    [
      { title: ownerTitle, getValue: (limit) => limit.owner },
      { title: "Limit", getValue: (limit) => limit.name },
      { title: "Maximum", isNumeric: true, getValue: (limit) => limit.value },
      { title: "", isNumeric: true, renderCell: createClearButton },
    ],
    { emptyText: "No limits." },
  );
  const toRows = (item) =>
    Object.entries(item.value).map(([name, value]) => ({ owner: item[ownerKey], name, value }));
  return {
    element: createCard("Limits", table.element, createButton("Set limit", openLimitDialog)),
    refresh: async () => table.render((await api.get(`${ownerKey}-limits`)).flatMap(toRows)),
  };
}
