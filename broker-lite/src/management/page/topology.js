// The topology view: a live diagram of a vhost that highlights the route of a routing key. The
// broker's `route` endpoint computes the route, so it is the one that a publish would take.

import { recordQueueSample } from "./chart.js";
import { api, encodePath, getExchangePathName } from "./client.js";
import {
  buildViewUrl,
  createButton,
  createElement,
  createHeading,
  createSvgElement,
  formatCompactNumber,
  formatExchangeName,
  formatNumber,
  formatRate,
  setChildren,
} from "./dom.js";
import { createAddExchangeButton, isBuiltInExchange } from "./exchanges.js";
import { createBindButton, createInput, createJsonInput, parseJsonObject } from "./forms.js";
import {
  MARGIN,
  NODE_SIZE,
  buildGraph,
  computeLayout,
  getEdgeId,
  getNodeId,
  selectVisibleGraph,
} from "./layout.js";
import { createAddQueueButton } from "./queues.js";

/** The number of nodes drawn initially. Each click on "Draw more" doubles the limit. */
const INITIAL_NODE_LIMIT = 120;

const truncateText = (text, maxLength) =>
  [...text].length > maxLength ? `${[...text].slice(0, maxLength - 1).join("")}…` : text;

function drawNode(node, vhost, isHighlighted) {
  const isQueue = node.kind === "queue";
  const rateText = isQueue && node.rate > 0 ? ` · ${formatRate(node.rate)}` : "";
  const consumerText = `${node.consumers} consumer${node.consumers === 1 ? "" : "s"}`;
  const detail = isQueue
    ? `${formatCompactNumber(node.messages)} msg · ${consumerText}${rateText}`
    : `${node.type} exchange`;
  return createSvgElement(
    "a",
    {
      href: buildViewUrl(node.kind, vhost, node.name),
      class: `node ${node.kind} ${isHighlighted ? "highlighted" : ""}`,
      transform: `translate(${node.x} ${node.y})`,
    },
    createSvgElement("title", {}, formatExchangeName(node.name)),
    createSvgElement("rect", { ...NODE_SIZE, rx: isQueue ? 6 : NODE_SIZE.height / 2 }),
    createSvgElement(
      "text",
      { x: 18, y: 20, class: "name" },
      truncateText(formatExchangeName(node.name), 22),
    ),
    createSvgElement("text", { x: 18, y: 36, class: "detail" }, detail),
  );
}

function drawEdge(edge, from, to, isHighlighted, label) {
  const [x1, y1, x2, y2] = [
    from.x + NODE_SIZE.width,
    from.y + NODE_SIZE.height / 2,
    to.x,
    to.y + NODE_SIZE.height / 2,
  ];
  const bottomY = Math.max(y1, y2) + NODE_SIZE.height / 2 + 7;
  // The curve ends early in the gap between columns, leaving a horizontal segment for the label.
  const pathData =
    x2 > x1
      ? `M${x1} ${y1}C${x1 + 35} ${y1} ${x1 + 25} ${y2} ${x1 + 65} ${y2}H${x2}`
      : `M${x1} ${y1}C${x1 + 20} ${y1} ${x1 + 20} ${bottomY} ${x1} ${bottomY}H${x2}C${x2 - 20} ${bottomY} ${x2 - 20} ${y2} ${x2} ${y2}`;
  return createSvgElement(
    "g",
    {
      class: `edge ${edge.style === "binding" ? "" : "fallback"} ${isHighlighted ? "highlighted" : ""}`,
    },
    createSvgElement("title", {}, edge.labels.join("\n")),
    createSvgElement("path", { d: pathData }),
    createSvgElement("polygon", { points: `${x2},${y2} ${x2 - 7},${y2 - 4} ${x2 - 7},${y2 + 4}` }),
    label && createSvgElement("text", { x: x2 - 12, y: y2 - 6 }, truncateText(label, 20)),
  );
}

/** Returns the ids of the nodes and edges on `route`, which starts at the exchange `selectedId`. */
function findRouteElements(route, selectedId, { edges }) {
  if (!route) return { nodes: new Set(), edges: new Set() };
  const hops = route.bindings.map((binding) => [
    getNodeId("exchange", binding.source),
    getNodeId(binding.destination_type, binding.destination),
  ]);
  const queues = route.queues.map((name) => getNodeId("queue", name));
  if (selectedId === getNodeId("exchange", ""))
    hops.push(...queues.map((queue) => [selectedId, queue]));
  const nodes = new Set([
    selectedId,
    ...hops.flat().filter((id) => id.startsWith("exchange:")),
    ...queues,
  ]);
  // `route.bindings` omits the edges to alternate exchanges, so infer them from the visited nodes.
  const [sources, targets] = [0, 1].map((endIndex) => new Set(hops.map((hop) => hop[endIndex])));
  const fallbacks = edges.filter(
    (edge) => edge.style === "alternate" && nodes.has(edge.from) && nodes.has(edge.to),
  );
  const usedFallbacks = fallbacks.filter(
    (edge) => !sources.has(edge.from) || !targets.has(edge.to),
  );
  return {
    nodes,
    edges: new Set([
      ...hops.map((hop) => getEdgeId(...hop)),
      ...usedFallbacks.map((edge) => edge.id),
    ]),
  };
}

function describeRoute({ queues, dead_ends }) {
  if (!queues.length)
    return `Reaches no queue: ${dead_ends.join("; ") || "the bindings form a cycle"}.`;
  const remainderText = queues.length > 8 ? ` and ${formatNumber(queues.length - 8)} more` : "";
  return `Reaches ${formatNumber(queues.length)} queue${queues.length === 1 ? "" : "s"}: ${queues.slice(0, 8).join(", ")}${remainderText}.`;
}

export function createTopologyView({ vhost, name }) {
  let [graph, route, nodeLimit, latestRequestId, hasInput] = [
    buildGraph([], [], []),
    null,
    INITIAL_NODE_LIMIT,
    0,
    false,
  ];
  const exchangeSelect = createElement("select", { "aria-label": "Exchange" });
  const fields = [
    createInput("Routing key", "routingKey", {
      placeholder: "Enter a key to highlight its route",
      autofocus: true,
    }),
    createJsonInput("Headers", "headers", { region: "eu" }),
  ];
  const filterField = createInput("Filter by name", "filter", {
    type: "search",
    placeholder: "Part of a name",
    oninput: () => renderDiagram(),
  });
  const [routingKeyInput, headersInput, filterInput] = [...fields, filterField].map(
    (label) => label.control,
  );
  const [routeSummary, diagram, footer] = [
    createElement("p", { class: "route-summary", role: "status" }),
    createElement("div", { class: "diagram" }),
    createElement("footer"),
  ];

  function renderDiagram() {
    const selectedId = getNodeId("exchange", exchangeSelect.value);
    const highlighted = findRouteElements(route, selectedId, graph);
    const { nodes, edges, hiddenCount } = selectVisibleGraph(graph, {
      selectedId,
      highlightedIds: highlighted.nodes,
      filter: filterInput.value.toLowerCase(),
      limit: nodeLimit,
    });
    const { nodesById, width, height } = computeLayout(nodes, edges);
    // Only one incoming edge per node is labelled: the last one, and highlighted edges sort last.
    edges.sort((a, b) => highlighted.edges.has(a.id) - highlighted.edges.has(b.id));
    const labelledEdgeByTarget = new Map(edges.map((edge) => [edge.to, edge]));
    const edgeElements = edges.map((edge) => {
      const label = labelledEdgeByTarget.get(edge.to) === edge && edge.labels.join(", ");
      return drawEdge(
        edge,
        nodesById.get(edge.from),
        nodesById.get(edge.to),
        highlighted.edges.has(edge.id),
        label,
      );
    });
    const nodeElements = nodes.map((node) => drawNode(node, vhost, highlighted.nodes.has(node.id)));
    const svgElement = createSvgElement(
      "svg",
      {
        viewBox: `0 0 ${width + MARGIN} ${height}`,
        width: width + MARGIN,
        class: route && "tracing",
      },
      edgeElements,
      nodeElements,
    );
    svgElement.style.minWidth = `${width * 0.7}px`;
    if (!svgElement.isEqualNode(diagram.firstChild))
      setChildren(
        diagram,
        nodes.length
          ? svgElement
          : createElement("p", { class: "empty" }, "No exchanges or queues to show."),
      );
    setChildren(
      footer,
      hiddenCount > 0 && [
        `${formatNumber(hiddenCount)} more nodes are not drawn. Nodes on the route are drawn first.`,
        createButton("Draw more", () => ((nodeLimit *= 2), renderDiagram())),
      ],
    );
  }

  async function traceRoute() {
    const requestId = ++latestRequestId;
    let [newRoute, summaryText] = [
      null,
      "Choose an exchange and type a routing key. Nothing is published.",
    ];
    try {
      if (hasInput) {
        const message = {
          routing_key: routingKeyInput.value,
          properties: { headers: parseJsonObject(headersInput.value, "headers") },
        };
        newRoute = await api.post(
          encodePath`exchanges/${vhost}/${getExchangePathName(exchangeSelect.value)}/route`,
          message,
        );
        summaryText = describeRoute(newRoute);
      }
    } catch (error) {
      summaryText = error.message;
    }
    // Responses can arrive out of order, so discard all but that of the latest request.
    if (requestId !== latestRequestId) return;
    [route, routeSummary.textContent] = [newRoute, summaryText];
    routeSummary.classList.toggle("routed", newRoute?.queues.length > 0);
    renderDiagram();
  }

  function setExchangeOptions(exchanges, bindings) {
    const names = exchanges
      .filter((exchange) => !exchange.internal)
      .map((exchange) => exchange.name);
    if (
      JSON.stringify(names) ===
      JSON.stringify([...exchangeSelect.options].map((option) => option.value))
    )
      return;
    const bindingCounts = new Map();
    for (const { source } of bindings)
      bindingCounts.set(source, (bindingCounts.get(source) ?? 0) + 1);
    const namesByBindingCount = names
      .filter(
        (exchangeName) =>
          !isBuiltInExchange(exchangeName) || (exchangeName && bindingCounts.has(exchangeName)),
      )
      .sort((a, b) => (bindingCounts.get(b) ?? 0) - (bindingCounts.get(a) ?? 0));
    const selectedName = exchangeSelect.options.length
      ? exchangeSelect.value
      : name || (namesByBindingCount[0] ?? "");
    setChildren(
      exchangeSelect,
      names.map((exchangeName) =>
        createElement(
          "option",
          { value: exchangeName, selected: exchangeName === selectedName },
          formatExchangeName(exchangeName),
        ),
      ),
    );
  }

  async function refresh() {
    const [exchanges, queues, bindings] = await Promise.all(
      ["exchanges", "queues", "bindings"].map((collection) =>
        api.get(encodePath`${collection}/${vhost}`),
      ),
    );
    graph = buildGraph(
      exchanges,
      queues.map((queue) => ({ ...queue, rate: recordQueueSample(queue).at(-1).published })),
      bindings,
    );
    setExchangeOptions(exchanges, bindings);
    await traceRoute();
  }

  function oninput({ target }) {
    hasInput =
      target === exchangeSelect || routingKeyInput.value !== "" || headersInput.value !== "";
    traceRoute().then(() =>
      diagram.querySelector(".queue.highlighted")?.scrollIntoView({ block: "nearest" }),
    );
  }

  const controls = createElement(
    "div",
    { class: "controls" },
    createElement(
      "div",
      { oninput },
      createElement("label", {}, createElement("span", {}, "Publish to"), exchangeSelect),
      fields,
    ),
    filterField,
  );
  const actions = [
    createAddExchangeButton(vhost, ""),
    createBindButton(vhost, {}),
    createAddQueueButton(vhost),
  ];
  return {
    content: [
      createHeading("Topology", actions),
      createElement("section", { class: "card" }, controls, routeSummary, diagram, footer),
    ],
    refresh,
  };
}
