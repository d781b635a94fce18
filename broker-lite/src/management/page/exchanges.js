// The exchange list view, the exchange detail view, and the dialog that declares an exchange.

import { api, encodePath, getExchangePathName } from "./client.js";
import {
  buildViewUrl,
  createBadge,
  createButton,
  createCard,
  createElement,
  createFeatureBadges,
  createHeading,
  createLink,
  formatExchangeName,
  setChildren,
} from "./dom.js";
import {
  createBindButton,
  createBindingsTable,
  createCheckbox,
  createDestructiveButton,
  createInput,
  createJsonInput,
  createPublishButton,
  createSelect,
  openDialog,
  parseJsonObject,
} from "./forms.js";
import { createTable } from "./table.js";

export const isBuiltInExchange = (name) => name === "" || name.startsWith("amq.");

export function createAddExchangeButton(vhost, styleClass = "primary") {
  const createFields = () => [
    createInput("Name", "name", { required: true }),
    createSelect("Type", "type", ["direct", "topic", "fanout", "headers", "x-consistent-hash"]),
    createCheckbox("Durable", "durable", true),
    createCheckbox("Auto-delete when its last binding is removed", "auto_delete"),
    createCheckbox("Internal: only other exchanges can route to it", "internal"),
    createJsonInput("Arguments", "argumentsJson", { "alternate-exchange": "unrouted" }),
  ];
  async function declareExchange({ name, argumentsJson, ...settings }) {
    await api.put(encodePath`exchanges/${vhost}/${name}`, {
      ...settings,
      arguments: parseJsonObject(argumentsJson, "arguments"),
    });
    return `Added exchange ${name}.`;
  }
  return createButton(
    "Add exchange",
    () => openDialog("Add an exchange", createFields(), "Add", declareExchange),
    styleClass,
  );
}

export function createExchangesView({ vhost }) {
  const exchangeTable = createTable(
    [
      {
        title: "Name",
        getValue: (exchange) => exchange.name,
        renderCell: (exchange) =>
          createLink("exchange", vhost, exchange.name, formatExchangeName(exchange.name)),
      },
      { title: "Type", getValue: (exchange) => exchange.type },
      {
        title: "Features",
        renderCell: (exchange) => [
          isBuiltInExchange(exchange.name) && createBadge("built in"),
          createFeatureBadges(exchange),
        ],
      },
    ],
    { emptyText: "No exchanges.", hasFilter: true },
  );
  async function refresh() {
    const exchanges = await api.get(encodePath`exchanges/${vhost}`);
    exchangeTable.render(
      exchanges.sort((a, b) => isBuiltInExchange(a.name) - isBuiltInExchange(b.name)),
    );
  }
  return {
    content: [
      createHeading("Exchanges", createAddExchangeButton(vhost)),
      createElement("section", { class: "card" }, exchangeTable.element),
    ],
    refresh,
  };
}

export function createExchangeView({ vhost, name }) {
  const target = encodePath`exchanges/${vhost}/${getExchangePathName(name)}`;
  const [featureList, bindingTable] = [createElement("p"), createBindingsTable(vhost)];
  const deleteButton = createDestructiveButton(
    "Delete",
    name,
    "Its bindings will also be deleted.",
    async () => {
      await api.delete(target);
      location.hash = buildViewUrl("exchanges", vhost);
      return `Deleted ${name}.`;
    },
  );
  async function refresh() {
    const [exchange, incoming, outgoing] = await Promise.all(
      ["", "/bindings/destination", "/bindings/source"].map((pathSuffix) =>
        api.get(target + pathSuffix),
      ),
    );
    setChildren(
      featureList,
      createBadge(`${exchange.type} exchange`),
      createFeatureBadges(exchange),
      createLink("topology", vhost, name, "Test a routing key"),
    );
    bindingTable.render([...incoming.filter((binding) => binding.source !== name), ...outgoing]);
  }
  const content = [
    createHeading(
      formatExchangeName(name),
      createPublishButton(vhost, name),
      !isBuiltInExchange(name) && deleteButton,
    ),
    featureList,
    createCard(
      "Bindings",
      bindingTable.element,
      name !== "" && createBindButton(vhost, { source: name }),
    ),
  ];
  return { content, refresh };
}
