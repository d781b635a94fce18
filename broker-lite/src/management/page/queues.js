// The queue list view, the queue detail view with Peek, and the dialog that declares a queue.

import { createCharts, createSparkline, recordQueueSample } from "./chart.js";
import { api, encodePath } from "./client.js";
import {
  buildViewUrl,
  createBadge,
  createButton,
  createCard,
  createElement,
  createFeatureBadges,
  createFieldBadges,
  createHeading,
  createLink,
  createMutedText,
  createTiles,
  formatByteSize,
  formatNumber,
  formatRate,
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

const PEEK_MESSAGE_COUNT = 20;
const PEEK_MAX_BYTES = 20_000;

export function createAddQueueButton(vhost) {
  const createFields = () => [
    createInput("Name", "name", { required: true }),
    createSelect("Type", "type", ["the vhost's default", "classic", "quorum", "stream"]),
    createCheckbox("Durable", "durable", true),
    createCheckbox("Auto-delete when its last consumer is cancelled", "auto_delete"),
    createJsonInput("Arguments", "argumentsJson", { "x-message-ttl": 60000 }),
  ];
  async function declareQueue({ name, type, durable, auto_delete, argumentsJson }) {
    const typeArgument = type.includes(" ") ? {} : { "x-queue-type": type };
    await api.put(encodePath`queues/${vhost}/${name}`, {
      durable,
      auto_delete,
      arguments: { ...typeArgument, ...parseJsonObject(argumentsJson, "arguments") },
    });
    return `Added queue ${name}.`;
  }
  return createButton(
    "Add queue",
    () => openDialog("Add a queue", createFields(), "Add", declareQueue),
    "primary",
  );
}

export function createQueuesView({ vhost }) {
  const createRateColumn = (title, seriesName) => {
    const getRate = (queue) => queue.history.at(-1)[seriesName];
    return {
      title,
      isNumeric: true,
      getValue: getRate,
      renderCell: (queue) => (getRate(queue) ? formatRate(getRate(queue)) : createMutedText("0/s")),
    };
  };
  const queueTable = createTable(
    [
      {
        title: "Name",
        getValue: (queue) => queue.name,
        renderCell: (queue) => createLink("queue", vhost, queue.name),
      },
      {
        title: "Type",
        getValue: (queue) => queue.type,
        renderCell: (queue) => [queue.type, " ", createFeatureBadges(queue)],
      },
      { title: "Depth", renderCell: (queue) => createSparkline(queue.history) },
      { title: "Ready", isNumeric: true, getValue: (queue) => queue.messages_ready },
      { title: "Unacked", isNumeric: true, getValue: (queue) => queue.messages_unacknowledged },
      { title: "Consumers", isNumeric: true, getValue: (queue) => queue.consumers },
      createRateColumn("In", "published"),
      createRateColumn("Out", "delivered"),
    ],
    { emptyText: "No queues yet.", hasFilter: true },
  );
  async function refresh() {
    const queues = await api.get(encodePath`queues/${vhost}`);
    queueTable.render(queues.map((queue) => ({ ...queue, history: recordQueueSample(queue) })));
  }
  return {
    content: [
      createHeading("Queues", createAddQueueButton(vhost)),
      createElement("section", { class: "card" }, queueTable.element),
    ],
    refresh,
  };
}

function createMessageElement({
  exchange,
  routing_key,
  redelivered,
  properties,
  payload,
  payload_bytes,
  payload_encoding,
}) {
  const { headers = {}, ...otherProperties } = properties;
  const warnings = [
    redelivered && "redelivered",
    payload_encoding === "base64" && "shown as base64",
    payload_bytes > PEEK_MAX_BYTES && "truncated",
  ];
  const origin = createMutedText(
    ` from ${exchange || "the default exchange"}, ${formatByteSize(payload_bytes)} `,
  );
  return createElement(
    "article",
    { class: "message" },
    createElement(
      "div",
      {},
      createElement("code", {}, routing_key),
      origin,
      warnings.filter(Boolean).map((warning) => createBadge(warning, "warning")),
      createFieldBadges(otherProperties),
      createFieldBadges(headers),
    ),
    createElement("pre", {}, payload),
  );
}

export function createQueueView({ vhost, name }) {
  const target = encodePath`queues/${vhost}/${name}`;
  const [totals, featureList, charts, bindingTable] = [
    createElement("div", { class: "tiles" }),
    createElement("p"),
    createCharts(),
    createBindingsTable(vhost),
  ];
  const consumerTable = createTable(
    [
      {
        title: "Tag",
        getValue: (consumer) => consumer.consumer_tag,
        renderCell: (consumer) => [
          consumer.consumer_tag,
          " ",
          !consumer.active && createBadge("waiting"),
          !consumer.ack_required && createBadge("auto-ack"),
        ],
      },
      { title: "Channel", getValue: (consumer) => consumer.channel_details.name },
      { title: "Prefetch", isNumeric: true, getValue: (consumer) => consumer.prefetch_count },
    ],
    { emptyText: "No consumers." },
  );
  const messageList = createElement(
    "div",
    {},
    createElement(
      "p",
      { class: "empty" },
      `Peek shows the next ${PEEK_MESSAGE_COUNT} ready messages without changing the queue.`,
    ),
  );
  async function peekMessages() {
    const messages = await api.get(
      `${target}/peek?count=${PEEK_MESSAGE_COUNT}&truncate=${PEEK_MAX_BYTES}`,
    );
    setChildren(
      messageList,
      messages.length
        ? messages.map(createMessageElement)
        : createElement("p", { class: "empty" }, "No message is ready."),
    );
  }
  const purgeButton = createDestructiveButton(
    "Purge",
    name,
    "Its ready messages will be deleted.",
    async () => {
      await api.delete(`${target}/contents`);
      await peekMessages();
      return `Purged ${name}.`;
    },
  );
  const deleteButton = createDestructiveButton(
    "Delete",
    name,
    "Its messages will be deleted, and its consumers cancelled.",
    async () => {
      await api.delete(target);
      location.hash = buildViewUrl("queues", vhost);
      return `Deleted ${name}.`;
    },
  );
  async function refresh() {
    const [queue, bindings] = await Promise.all([api.get(target), api.get(`${target}/bindings`)]);
    const counts = {
      ready: queue.messages_ready,
      unacked: queue.messages_unacknowledged,
      consumers: queue.consumers,
      published: queue.message_stats.publish,
    };
    setChildren(
      totals,
      createTiles([
        ...Object.entries(counts).map(([label, count]) => [label, formatNumber(count)]),
        ["in ready message bodies", formatByteSize(queue.message_bytes_ready)],
      ]),
    );
    setChildren(
      featureList,
      createBadge(`${queue.type} queue`),
      createFeatureBadges(queue),
      createFieldBadges(queue.effective_policy_definition),
    );
    charts.render(recordQueueSample(queue));
    bindingTable.render(bindings);
    consumerTable.render(queue.consumer_details);
  }
  const content = [
    createHeading(name, createPublishButton(vhost, "", name), purgeButton, deleteButton),
    featureList,
    totals,
    charts.element,
    createElement(
      "div",
      { class: "columns" },
      createCard("Bindings", bindingTable.element, createBindButton(vhost, { queue: name })),
      createCard("Consumers", consumerTable.element),
    ),
    createCard("Messages", messageList, createButton("Peek", peekMessages)),
  ];
  return { content, refresh };
}
