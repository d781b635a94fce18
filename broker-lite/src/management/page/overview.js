// The overview view: broker totals, charts, node details, and definitions import and export.

import { createCharts, recordSample } from "./chart.js";
import { api } from "./client.js";
import {
  createBadge,
  createButton,
  createCard,
  createElement,
  createHeading,
  createLink,
  createMutedText,
  createTiles,
  formatByteSize,
  formatNumber,
  setChildren,
} from "./dom.js";
import { createInput, openDialog } from "./forms.js";
import { createTable } from "./table.js";

async function exportDefinitions() {
  const file = new Blob([JSON.stringify(await api.get("definitions"), null, 2)], {
    type: "application/json",
  });
  const url = URL.createObjectURL(file);
  createElement("a", { href: url, download: "definitions.json" }).click();
  URL.revokeObjectURL(url);
}

function openImportDialog() {
  openDialog(
    "Import definitions",
    createInput("File", "file", { type: "file", required: true }),
    "Import",
    async ({ file }) => {
      const skipped = (await api.upload("definitions", file))?.skipped;
      if (skipped)
        throw new Error(`Imported, but these items were skipped:\n${skipped.join("\n")}`);
      return "Imported.";
    },
  );
}

function formatDuration(milliseconds) {
  const minutes = Math.floor(milliseconds / 60_000);
  const parts = [
    [Math.floor(minutes / 1440), "d"],
    [Math.floor(minutes / 60) % 24, "h"],
  ].filter(([count]) => count);
  return [...parts, [minutes % 60, "min"]].flat().join(" ");
}

function createNodeDetails(summary, node) {
  const createAlarmBadge = (isActive) =>
    isActive && createBadge("alarm: publishers are blocked", "error");
  const disk =
    node?.disk_free == null
      ? "None: all data is in memory"
      : `${formatByteSize(node.disk_free)} free `;
  const rows = [
    ["Version", `${summary.product_name} ${summary.product_version}`],
    node && ["Uptime", formatDuration(node.uptime)],
    node && [
      "Memory",
      [
        `${formatByteSize(node.mem_used)} in messages `,
        createMutedText(`of ${formatByteSize(node.mem_limit)} `),
        createAlarmBadge(node.mem_alarm),
      ],
    ],
    node && ["Disk", [disk, createAlarmBadge(node.disk_free_alarm)]],
    ...(summary.listeners ?? []).map((listener) => [
      listener.protocol.toUpperCase(),
      `${listener.ip_address}, port ${listener.port}`,
    ]),
  ];
  return rows
    .filter(Boolean)
    .map(([name, value]) => [createElement("dt", {}, name), createElement("dd", {}, value)]);
}

export function createOverviewView({ user }) {
  const isAdmin = user.tags.includes("administrator");
  const [totals, charts, details] = [
    createElement("div", { class: "tiles" }),
    createCharts(),
    createElement("dl"),
  ];
  const queueTable = createTable(
    [
      { title: "Queue", renderCell: (queue) => createLink("queue", queue.vhost, queue.name) },
      { title: "Vhost", renderCell: (queue) => queue.vhost },
      { title: "Consumers", isNumeric: true, renderCell: (queue) => formatNumber(queue.consumers) },
      { title: "Messages", isNumeric: true, renderCell: (queue) => formatNumber(queue.messages) },
    ],
    { emptyText: "No queues yet." },
  );
  async function refresh() {
    const [summary, nodes, queues] = await Promise.all([
      api.get("overview"),
      isAdmin || user.tags.includes("monitoring") ? api.get("nodes") : [],
      api.get("queues?page=1&page_size=6&sort=messages&sort_reverse=true"),
    ]);
    const objectCounts = ["connections", "channels", "exchanges", "queues", "consumers"].map(
      (name) => [name, formatNumber(summary.object_totals[name])],
    );
    setChildren(
      totals,
      createTiles([["messages", formatNumber(summary.queue_totals.messages)], ...objectCounts]),
    );
    charts.render(recordSample("", summary.queue_totals, summary.message_stats));
    setChildren(details, createNodeDetails(summary, nodes[0]));
    queueTable.render(queues.items);
  }
  const actions = isAdmin && [
    createButton("Export definitions", exportDefinitions),
    createButton("Import definitions", openImportDialog),
  ];
  const bottomRow = createElement(
    "div",
    { class: "columns" },
    createCard("Longest queues", queueTable.element),
    createCard("Node", details),
  );
  return {
    content: [createHeading("Overview", actions), totals, charts.element, bottomRow],
    refresh,
  };
}
