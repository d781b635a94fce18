// Form controls, modal dialogs, and the publish and binding controls that several views share.

import { api, encodePath, getExchangePathName } from "./client.js";
import {
  createButton,
  createElement,
  createFieldBadges,
  createLink,
  formatExchangeName,
  showToast,
} from "./dom.js";
import { parseExactJson } from "./json.js";
import { createTable } from "./table.js";

const createLabel = (label, control) =>
  createElement("label", {}, createElement("span", {}, label), control);

export const createInput = (label, name, attributes = {}) =>
  createLabel(
    label,
    createElement("input", { name, autocomplete: "off", spellcheck: "false", ...attributes }),
  );

export const createSelect = (label, name, options) =>
  createLabel(
    label,
    createElement(
      "select",
      { name },
      options.map((value) => createElement("option", { value }, value)),
    ),
  );

export const createCheckbox = (label, name, checked = false) =>
  createElement(
    "label",
    { class: "checkbox" },
    createElement("input", { type: "checkbox", name, checked }),
    label,
  );

export const createJsonInput = (label, name, example) =>
  createInput(`${label}, as JSON`, name, { placeholder: JSON.stringify(example) });

/** Parses `text` as a JSON object, with exact numbers. `subject` names the field in errors. */
export function parseJsonObject(text, subject) {
  let value;
  try {
    value = parseExactJson(text.trim() || "{}");
  } catch (error) {
    throw new Error(`The ${subject} are not valid JSON: ${error.message}`);
  }
  if (value === null || Object.getPrototypeOf(value) !== Object.prototype)
    throw new Error(`The ${subject} must be a JSON object.`);
  return value;
}

function getFieldValue(field) {
  if (field.type === "checkbox") return field.checked;
  if (field.type === "file") return field.files[0];
  // A text input strips line breaks, so an unedited one yields its initial value.
  const isUnedited =
    field.type === "text" && field.value === field.defaultValue.replace(/[\r\n]/g, "");
  return isUnedited ? field.defaultValue : field.value;
}

/** Creates a form that passes its values, by field name, to `submitValues`, and shows any error. */
export function createForm(
  fields,
  submitLabel,
  submitValues,
  { styleClass = "primary", cancel } = {},
) {
  const errorMessage = createElement("p", { class: "error-message", role: "alert" });
  const submitButton = createElement("button", { class: styleClass }, submitLabel);
  async function onsubmit(event) {
    event.preventDefault();
    const namedFields = [...event.target.querySelectorAll("[name]")];
    const values = namedFields.map((field) => [field.name, getFieldValue(field)]);
    submitButton.disabled = true;
    try {
      await submitValues(Object.fromEntries(values));
    } catch (error) {
      errorMessage.textContent = error.message;
    }
    submitButton.disabled = false;
  }
  return createElement(
    "form",
    { onsubmit },
    fields,
    errorMessage,
    createElement(
      "div",
      { class: "actions" },
      cancel && createButton("Cancel", cancel),
      submitButton,
    ),
  );
}

/** Opens a modal form. It closes once `submitValues` resolves to the text of a success toast. */
export function openDialog(title, fields, submitLabel, submitValues, styleClass) {
  const dialog = createElement("dialog", { "aria-label": title, onclose: () => dialog.remove() });
  async function submitAndClose(values) {
    showToast(await submitValues(values));
    dialog.close();
    dispatchEvent(new Event("changed"));
  }
  dialog.append(
    createElement("h2", {}, title),
    createForm(fields, submitLabel, submitAndClose, { styleClass, cancel: () => dialog.close() }),
  );
  document.body.append(dialog);
  dialog.showModal();
}

/** Creates a button for an irreversible `action`, which runs after a confirmation dialog. */
export const createDestructiveButton = (verb, subject, consequence, action) =>
  createButton(
    verb,
    () =>
      openDialog(
        `${verb} ${subject}?`,
        createElement("p", {}, consequence),
        verb,
        action,
        "danger solid",
      ),
    "danger",
  );

export function createPublishButton(vhost, exchange, routingKey = "") {
  const createFields = () => [
    createInput("Routing key", "routingKey", { value: routingKey }),
    createLabel(
      "Body",
      createElement("textarea", {
        name: "payload",
        rows: 6,
        spellcheck: "false",
        autofocus: routingKey !== "",
      }),
    ),
    createInput("Content type", "contentType", { placeholder: "application/json" }),
    createJsonInput("Headers", "headers", { region: "eu" }),
    createCheckbox("Persistent", "persistent", true),
  ];
  async function publishMessage({ routingKey, payload, contentType, headers, persistent }) {
    const properties = {
      delivery_mode: persistent ? 2 : 1,
      content_type: contentType || null,
      headers: headers ? parseJsonObject(headers, "headers") : null,
    };
    const message = { routing_key: routingKey, payload, payload_encoding: "string", properties };
    const { routed } = await api.post(
      encodePath`exchanges/${vhost}/${getExchangePathName(exchange)}/publish`,
      message,
    );
    if (routed) return "Published.";
    const { dead_ends } = await api.post(
      encodePath`exchanges/${vhost}/${getExchangePathName(exchange)}/route`,
      message,
    );
    throw new Error(`The message was unroutable and was dropped: ${dead_ends.join("; ")}`);
  }
  return createButton(
    "Publish",
    () =>
      openDialog(
        `Publish to ${formatExchangeName(exchange)}`,
        createFields(),
        "Publish",
        publishMessage,
      ),
    "primary",
  );
}

const createInputWithSuggestions = (label, name, value, suggestions) => [
  createInput(label, name, { value, required: true, list: `${name}-names` }),
  createElement(
    "datalist",
    { id: `${name}-names` },
    suggestions.map((suggestion) => createElement("option", { value: suggestion })),
  ),
];

export function createBindButton(vhost, { source = "", queue = "" }) {
  async function createBinding({
    source,
    destinationType,
    destination,
    routingKey,
    argumentsJson,
  }) {
    const binding = {
      routing_key: routingKey,
      arguments: parseJsonObject(argumentsJson, "arguments"),
    };
    await api.post(
      encodePath`bindings/${vhost}/e/${source}/${destinationType[0]}/${destination}`,
      binding,
    );
    return "Bound.";
  }
  return createButton("Add binding", async () => {
    const fetchNames = async (collection) =>
      (await api.get(encodePath`${collection}/${vhost}?columns=name`))
        .map((item) => item.name)
        .filter(Boolean);
    const [exchanges, queues] = await Promise.all([fetchNames("exchanges"), fetchNames("queues")]);
    const fields = [
      createInputWithSuggestions("Source exchange", "source", source, exchanges),
      createSelect("Destination type", "destinationType", ["queue", "exchange"]),
      createInputWithSuggestions("Destination", "destination", queue, [...queues, ...exchanges]),
      createInput("Routing key", "routingKey"),
      createJsonInput("Arguments", "argumentsJson", { "x-match": "all", region: "eu" }),
    ];
    openDialog("Add a binding", fields, "Bind", createBinding);
  });
}

export function createBindingsTable(vhost) {
  const createUnbindButton = ({
    source,
    destination_type: destinationType,
    destination,
    properties_key: propertiesKey,
  }) =>
    createDestructiveButton(
      "Unbind",
      `${destination} from ${source}`,
      "Messages will no longer be routed through this binding.",
      async () => {
        await api.delete(
          encodePath`bindings/${vhost}/e/${source}/${destinationType[0]}/${destination}/${propertiesKey}`,
        );
        return "Unbound.";
      },
    );
  const columns = [
    {
      title: "Source",
      getValue: (binding) => binding.source,
      renderCell: (binding) =>
        createLink("exchange", vhost, binding.source, formatExchangeName(binding.source)),
    },
    {
      title: "Routing key",
      getValue: (binding) => binding.routing_key,
      renderCell: (binding) => [
        createElement("code", {}, binding.routing_key),
        createFieldBadges(binding.arguments),
      ],
    },
    {
      title: "Destination",
      getValue: (binding) => binding.destination,
      renderCell: (binding) => [
        `${binding.destination_type} `,
        createLink(binding.destination_type, vhost, binding.destination),
      ],
    },
    {
      title: "",
      isNumeric: true,
      renderCell: (binding) => binding.source !== "" && createUnbindButton(binding),
    },
  ];
  return createTable(columns, { emptyText: "No bindings." });
}
