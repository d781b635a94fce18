// Records samples of queue depths and message rates while the page is open, and draws SVG charts.

import { createElement, createSvgElement, formatCompactNumber, setChildren } from "./dom.js";

/** The maximum age of a sample. */
const HISTORY_DURATION_MS = 120_000;
const histories = new Map();

/**
 * Appends a sample of `depths` and the cumulative `counts` to the history stored under `key`, and
 * returns that history, oldest sample first.
 */
export function recordSample(key, depths, counts) {
  const timestamp = Date.now();
  const history = histories.get(key) ?? [];
  const lastSample = history.at(-1);
  // A rate over less than 500 ms is inaccurate, so update only the depths of the last sample.
  if (lastSample && timestamp - lastSample.timestamp < 500) {
    Object.assign(lastSample, {
      ready: depths.messages_ready,
      unacked: depths.messages_unacknowledged,
    });
    return history;
  }
  const computeRate = (name) =>
    lastSample && timestamp - lastSample.timestamp < 10_000
      ? Math.max(
          0,
          ((counts[name] - lastSample.counts[name]) * 1000) / (timestamp - lastSample.timestamp),
        )
      : counts[`${name}_details`].rate;
  const { publish, deliver_get, ack } = counts;
  history.push({
    timestamp,
    counts: { publish, deliver_get, ack },
    ready: depths.messages_ready,
    unacked: depths.messages_unacknowledged,
    published: computeRate("publish"),
    delivered: computeRate("deliver_get"),
    acked: computeRate("ack"),
  });
  while (history[0].timestamp < timestamp - HISTORY_DURATION_MS) history.shift();
  histories.set(key, history);
  return history;
}

export const recordQueueSample = (queue) =>
  recordSample(JSON.stringify([queue.vhost, queue.name]), queue, queue.message_stats);
export const clearHistories = () => histories.clear();

// Evict the histories that are no longer sampled, such as those of deleted queues.
setInterval(() => {
  for (const [key, history] of histories)
    if (history.at(-1).timestamp < Date.now() - HISTORY_DURATION_MS) histories.delete(key);
}, HISTORY_DURATION_MS);

/** The milliseconds that `history` covers. The x axis spans this, so a short history fills it. */
const getDuration = (history) => Math.max(1, history.at(-1).timestamp - history[0].timestamp);

/** Plots `seriesNames` from 0 to `axisMaximum` in a 100 by 100 view box that scales to fit. */
function createPlot(history, seriesNames, axisMaximum, attributes) {
  const formatPoints = (name) => {
    const getY = (sample) => (98 - (96 * sample[name]) / axisMaximum).toFixed(1);
    const points = history.map(
      (sample) =>
        `${((100 * (sample.timestamp - history[0].timestamp)) / getDuration(history)).toFixed(1)},${getY(sample)}`,
    );
    return `${points.join(" ")} 100,${getY(history.at(-1))}`;
  };
  const lines = seriesNames.map((name) =>
    createSvgElement("polyline", { class: name, points: formatPoints(name) }),
  );
  const area = createSvgElement("polygon", {
    class: seriesNames[0],
    points: `0,100 ${formatPoints(seriesNames[0])} 100,100`,
  });
  return createSvgElement(
    "svg",
    { viewBox: "0 0 100 100", preserveAspectRatio: "none", ...attributes },
    area,
    lines.reverse(),
  );
}

const findMaximum = (history, seriesNames) =>
  Math.max(1, ...history.flatMap((sample) => seriesNames.map((name) => sample[name])));

export const createSparkline = (history) =>
  createPlot(history, ["ready"], findMaximum(history, ["ready"]) * 1.2, {
    class: "sparkline",
    "aria-hidden": "true",
  });

function createChart(title, seriesNames, unit) {
  const element = createElement("section", { class: "card chart" });
  function renderHistory(history) {
    const maximum = Math.max(2, findMaximum(history, seriesNames));
    const magnitude = 10 ** Math.floor(Math.log10(maximum));
    const axisMaximum = magnitude * [1, 2, 4, 6, 8, 10].find((step) => step * magnitude >= maximum);
    const legend = seriesNames.map((name) =>
      createElement(
        "span",
        { class: `legend-entry ${name}` },
        `${name} `,
        createElement("b", {}, formatCompactNumber(history.at(-1)[name]), unit),
      ),
    );
    setChildren(
      element,
      createElement(
        "header",
        {},
        createElement("h2", {}, title),
        createElement("div", { class: "legend" }, legend),
      ),
      createElement(
        "div",
        { class: "axis" },
        [axisMaximum, axisMaximum / 2, 0].map((value) =>
          createElement("span", {}, formatCompactNumber(value)),
        ),
      ),
      createPlot(history, seriesNames, axisMaximum, { role: "img", "aria-label": title }),
      createElement(
        "div",
        { class: "time" },
        createElement("span", {}, `${Math.round(getDuration(history) / 1000)} s ago`),
        createElement("span", {}, "now"),
      ),
    );
  }
  return { element, render: renderHistory };
}

/** Creates the depth and rate charts. Returns their `element` and `render(history)`. */
export function createCharts() {
  const charts = [
    createChart("Depth", ["ready", "unacked"], ""),
    createChart("Rates", ["published", "delivered", "acked"], "/s"),
  ];
  return {
    element: createElement(
      "div",
      { class: "columns" },
      charts.map((chart) => chart.element),
    ),
    render: (history) => charts.forEach((chart) => chart.render(history)),
  };
}
