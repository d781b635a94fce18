// DOM element builders and value formatters. Strings become text nodes or attribute values, and are
// never parsed as HTML.

import { formatValue } from "./json.js";

/** Sets `attributes` and `children`. A function value, such as `onclick`, is an event listener. */
function initializeElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null)
      element.setAttribute(name, value === true ? "" : value);
  }
  return setChildren(element, children);
}

/** Replaces the children of `element`. Flattens arrays, and skips null, undefined and false. */
export function setChildren(element, ...children) {
  const fragment = document.createDocumentFragment();
  for (const child of children.flat(Infinity))
    if (child != null && child !== false) fragment.append(child);
  element.replaceChildren(fragment);
  return element;
}

export const createElement = (tag, attributes = {}, ...children) =>
  initializeElement(document.createElement(tag), attributes, children);

export const createSvgElement = (tag, attributes = {}, ...children) =>
  initializeElement(
    document.createElementNS("http://www.w3.org/2000/svg", tag),
    attributes,
    children,
  );

const integerFormat = new Intl.NumberFormat();
const compactFormat = new Intl.NumberFormat(undefined, {
  notation: "compact",
  maximumFractionDigits: 1,
});

export const formatNumber = (value) => integerFormat.format(value ?? 0);
export const formatCompactNumber = (value) => compactFormat.format(value ?? 0);
export const formatRate = (value) => `${formatCompactNumber(value)}/s`;
export const formatExchangeName = (name) => name || "(default)";

export function formatByteSize(bytes) {
  const exponent = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${Number((bytes / 1024 ** exponent).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][exponent]}`;
}

export const buildViewUrl = (view, vhost, name) =>
  `#${new URLSearchParams({ view, vhost, ...(name != null && { name }) })}`;
export const createLink = (view, vhost, name, label = name) =>
  createElement("a", { href: buildViewUrl(view, vhost, name) }, label);
export const createBadge = (text, styleClass = "") =>
  createElement("span", { class: `badge ${styleClass}` }, text);
export const createMutedText = (...text) => createElement("span", { class: "muted" }, text);

export const createHeading = (title, ...actions) =>
  createElement(
    "div",
    { class: "heading" },
    createElement("h1", {}, title),
    createElement("div", { class: "actions" }, actions),
  );

export const createCard = (title, content, ...actions) =>
  createElement(
    "section",
    { class: "card" },
    createElement(
      "header",
      {},
      createElement("h2", {}, title),
      createElement("div", { class: "actions" }, actions),
    ),
    content,
  );

export const createTiles = (entries) =>
  entries.map(([label, value]) =>
    createElement(
      "div",
      { class: "tile" },
      createElement("strong", {}, value),
      createMutedText(label),
    ),
  );

export const createFieldBadges = (fieldTable) =>
  Object.entries(fieldTable).map(([name, value]) => createBadge(`${name}: ${formatValue(value)}`));

/** Creates badges for the flags, arguments and policies of a queue or an exchange. */
export function createFeatureBadges({
  durable,
  auto_delete,
  exclusive,
  internal,
  arguments: argumentTable,
  policy,
  operator_policy,
}) {
  const { "x-queue-type": _, ...otherArguments } = argumentTable;
  const flags = [
    !durable && "transient",
    auto_delete && "auto-delete",
    exclusive && "exclusive",
    internal && "internal",
    policy && `policy: ${policy}`,
    operator_policy && `operator policy: ${operator_policy}`,
  ];
  return [
    flags.filter(Boolean).map((flag) => createBadge(flag)),
    createFieldBadges(otherArguments),
  ];
}

export function showToast(text, styleClass = "") {
  document.querySelector(".toast")?.remove();
  const toast = createElement("div", { class: `toast ${styleClass}`, role: "status" }, text);
  document.body.append(toast);
  setTimeout(() => toast.remove(), 5000);
}

/** Creates a button that runs `action`, and shows any error from it in a toast. */
export function createButton(label, action, styleClass = "") {
  const onclick = () =>
    Promise.resolve()
      .then(action)
      .catch((error) => showToast(error.message, "error"));
  return createElement("button", { type: "button", class: styleClass, onclick }, label);
}
