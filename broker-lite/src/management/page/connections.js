// The view that lists and closes the client connections of all vhosts.

import { api, encodePath } from "./client.js";
import {
  createBadge,
  createElement,
  createHeading,
  createMutedText,
  formatByteSize,
} from "./dom.js";
import { createDestructiveButton } from "./forms.js";
import { createTable } from "./table.js";

const createCloseButton = (connection) =>
  createDestructiveButton(
    "Close",
    connection.name,
    "Its unacked messages will be requeued. The client may reconnect.",
    async () => {
      await api.delete(encodePath`connections/${connection.name}`);
      return "Closed.";
    },
  );

// Client properties can have any type, so values that are not strings are omitted.
const joinStrings = (...values) => values.filter((value) => typeof value === "string").join(" ");
const getClientName = ({ user_provided_name, client_properties: { product, version } }) =>
  joinStrings(user_provided_name) || joinStrings(product, version);

function createTrafficColumn(title, counterName) {
  const getRate = (connection) => connection[`${counterName}_details`].rate;
  return {
    title,
    isNumeric: true,
    getValue: getRate,
    renderCell: (connection) => `${formatByteSize(Math.round(getRate(connection)))}/s`,
  };
}

export function createConnectionsView() {
  const connectionTable = createTable(
    [
      {
        title: "Client",
        getValue: (connection) => `${getClientName(connection)} ${connection.name}`,
        renderCell: (connection) => [
          getClientName(connection),
          createElement("br"),
          createMutedText(connection.name),
        ],
      },
      { title: "User", getValue: (connection) => connection.user },
      { title: "Vhost", getValue: (connection) => connection.vhost },
      {
        title: "State",
        getValue: (connection) => connection.state,
        renderCell: (connection) => [
          createBadge(connection.state, connection.state === "running" ? "success" : "error"),
          connection.ssl && createBadge("TLS"),
        ],
      },
      { title: "Channels", isNumeric: true, getValue: (connection) => connection.channels },
      createTrafficColumn("From client", "recv_oct"),
      createTrafficColumn("To client", "send_oct"),
      { title: "", isNumeric: true, renderCell: createCloseButton },
    ],
    { emptyText: "No connections.", hasFilter: true },
  );
  const refresh = async () => connectionTable.render(await api.get("connections"));
  return {
    content: [
      createHeading("Connections"),
      createElement("section", { class: "card" }, connectionTable.element),
    ],
    refresh,
  };
}
