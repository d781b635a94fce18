// Builds the routing graph of a vhost, selects the nodes to draw, and computes their coordinates.

import { isBuiltInExchange } from "./exchanges.js";
import { formatValue } from "./json.js";

export const NODE_SIZE = { width: 210, height: 46 };
const NODE_GAP = { x: 180, y: 14 };
export const MARGIN = 16;
/** Up to this many nodes, about one screen, keep their order when the highlighted route changes. */
const MAX_STABLE_NODE_COUNT = 24;

export const getNodeId = (kind, name) => `${kind}:${name}`;
export const getEdgeId = (from, to) => JSON.stringify([from, to]);

/** Returns `nodes` by id, and `edges`, with the routes between two nodes merged into one edge. */
export function buildGraph(exchanges, queues, bindings) {
  const nodes = new Map();
  for (const [kind, items] of [
    ["exchange", exchanges],
    ["queue", queues],
  ]) {
    for (const item of items)
      nodes.set(getNodeId(kind, item.name), { ...item, kind, id: getNodeId(kind, item.name) });
  }
  const edges = new Map();
  function addEdge(from, to, style, label) {
    if (!nodes.has(from) || !nodes.has(to)) return;
    const id = getEdgeId(from, to);
    if (!edges.has(id)) edges.set(id, { id, from, to, style, labels: [] });
    if (label) edges.get(id).labels.push(label);
  }
  for (const {
    source,
    destination,
    destination_type,
    routing_key,
    arguments: argumentTable,
  } of bindings) {
    const conditions = Object.entries(argumentTable).map(
      ([name, value]) => `${name}=${formatValue(value)}`,
    );
    addEdge(
      getNodeId("exchange", source),
      getNodeId(destination_type, destination),
      "binding",
      [routing_key, ...conditions].join(" ").trim(),
    );
  }
  for (const node of nodes.values()) {
    const [argument, style] =
      node.kind === "queue"
        ? ["x-dead-letter-exchange", "dead letters"]
        : ["alternate-exchange", "alternate"];
    // For dead-lettering through the default exchange, the edge points at the destination queue.
    const to =
      node.arguments[argument] === ""
        ? getNodeId("queue", node.arguments["x-dead-letter-routing-key"])
        : getNodeId("exchange", node.arguments[argument]);
    if (argument in node.arguments) addEdge(node.id, to, style, style);
  }
  return { nodes, edges: [...edges.values()] };
}

/** Returns a function from a node id in an edge's `keyField` to the ids in its `valueField`. */
function indexNeighbors(edges, keyField, valueField) {
  const neighborsById = new Map();
  for (const edge of edges)
    (
      neighborsById.get(edge[keyField]) ?? neighborsById.set(edge[keyField], []).get(edge[keyField])
    ).push(edge[valueField]);
  return (id) => neighborsById.get(id) ?? [];
}

/** Breadth-first search from `startIds`. Iterating a Set also visits newly added entries. */
function findReachableNodes(startIds, getNeighbors) {
  const reached = new Set(startIds);
  for (const id of reached) getNeighbors(id).forEach((neighborId) => reached.add(neighborId));
  return reached;
}

/**
 * Selects at most `limit` nodes: first `highlightedIds`, then the nodes reachable from the exchange
 * `selectedId`, then the others. A `filter` keeps only the highlighted nodes, the nodes whose names
 * contain it, and the neighbors of those. `hiddenCount` is the number of nodes over the limit.
 */
export function selectVisibleGraph(
  { nodes, edges },
  { selectedId, highlightedIds, filter, limit },
) {
  const eligibleEdges = edges.filter(
    (edge) =>
      edge.from !== getNodeId("exchange", "") ||
      (selectedId === edge.from && highlightedIds.has(edge.to)),
  );
  const [getSuccessors, getPredecessors] = [
    indexNeighbors(eligibleEdges, "from", "to"),
    indexNeighbors(eligibleEdges, "to", "from"),
  ];
  const isUsed = (node) =>
    node.kind === "queue" ||
    !isBuiltInExchange(node.name) ||
    node.id === selectedId ||
    getSuccessors(node.id).length + getPredecessors(node.id).length > 0;
  let candidateIds = [...nodes.values()].filter(isUsed).map((node) => node.id);
  if (filter) {
    const matchingIds = candidateIds.filter((id) =>
      nodes.get(id).name.toLowerCase().includes(filter),
    );
    candidateIds = [
      ...matchingIds,
      ...matchingIds.flatMap((id) => [...getPredecessors(id), ...getSuccessors(id)]),
    ];
  }
  const eligibleIds = new Set([...highlightedIds, ...candidateIds].filter((id) => nodes.has(id)));
  const rankedIds = new Set(
    [...highlightedIds, ...findReachableNodes([selectedId], getSuccessors), ...eligibleIds].filter(
      (id) => eligibleIds.has(id),
    ),
  );
  const visibleIds = new Set([...rankedIds].slice(0, limit));
  // A small diagram keeps its order during input. In a large one, highlighted nodes come first.
  const order =
    visibleIds.size > MAX_STABLE_NODE_COUNT
      ? new Set([...highlightedIds, ...nodes.keys()])
      : nodes.keys();
  return {
    nodes: [...order].filter((id) => visibleIds.has(id)).map((id) => nodes.get(id)),
    edges: eligibleEdges.filter((edge) => visibleIds.has(edge.from) && visibleIds.has(edge.to)),
    hiddenCount: rankedIds.size - visibleIds.size,
  };
}

/** Sets `x` and `y` on each node. Edges point right, and a node aligns with its predecessors. */
export function computeLayout(nodes, edges) {
  const nodesById = new Map(nodes.map((node) => [node.id, node]));
  const [getSuccessors, getPredecessors] = [
    indexNeighbors(edges, "from", "to"),
    indexNeighbors(edges, "to", "from"),
  ];

  // Reverse postorder of a depth-first search, in which only cycle-closing edges point back.
  const [visited, order] = [new Set(), []];
  function visitNode(id) {
    if (visited.has(id)) return;
    visited.add(id);
    getSuccessors(id).forEach(visitNode);
    order.unshift(id);
  }
  const roots = nodes.filter((node) => !getPredecessors(node.id).length);
  [...roots, ...nodes].forEach((node) => visitNode(node.id));

  const [depths, columns] = [new Map(), []];
  for (const id of order) {
    const minimumDepth = nodesById.get(id).kind === "queue" ? 1 : 0;
    depths.set(
      id,
      Math.max(
        minimumDepth,
        ...getPredecessors(id).map((source) => (depths.get(source) ?? -1) + 1),
      ),
    );
  }
  for (const node of nodes) (columns[depths.get(node.id)] ??= []).push(node);

  const rowHeight = NODE_SIZE.height + NODE_GAP.y;
  const getUpstreamIds = (node) =>
    getPredecessors(node.id).filter((id) => depths.get(id) < depths.get(node.id));
  const computeMeanY = (ids) => ids.reduce((sum, id) => sum + nodesById.get(id).y, 0) / ids.length;
  function positionColumn(column, getPreferredY) {
    let nextFreeY = MARGIN;
    for (const node of column)
      nextFreeY = (node.y = Math.max(nextFreeY, getPreferredY(node) || 0)) + rowHeight;
  }
  columns.forEach((column, depth) => {
    column.forEach((node) =>
      Object.assign(node, {
        x: MARGIN + depth * (NODE_SIZE.width + NODE_GAP.x),
        preferredY: computeMeanY(getUpstreamIds(node)),
      }),
    );
    const getSortKey = (node) =>
      Number.isNaN(node.preferredY) ? Number.MAX_VALUE : node.preferredY;
    positionColumn(
      column.sort((a, b) => getSortKey(a) - getSortKey(b)),
      (node) => node.preferredY,
    );
  });
  // Align each node of the first column with its top five successors, so that a large fan-out
  // does not move it out of view.
  const computeSourceY = (node) =>
    computeMeanY(
      getSuccessors(node.id)
        .sort((a, b) => nodesById.get(a).y - nodesById.get(b).y)
        .slice(0, 5),
    );
  positionColumn(columns[0] ?? [], computeSourceY);
  const computeExtent = (axis, length) =>
    Math.max(0, ...nodes.map((node) => node[axis] + length)) + MARGIN;
  return {
    nodesById,
    width: computeExtent("x", NODE_SIZE.width),
    height: computeExtent("y", NODE_SIZE.height),
  };
}
