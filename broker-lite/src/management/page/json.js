// JSON parsing that preserves numbers. A JavaScript number rounds an integer above 2^53 and prints
// the float 1.0 as the integer 1, and either changes which headers bindings a message matches.

/** The response fields that hold AMQP field tables or message properties. */
const EXACT_FIELDS = new Set(["arguments", "properties"]);

/** Parses `text`. Each number becomes a raw JSON value, which `JSON.stringify` writes unchanged. */
export const parseExactJson = (text) =>
  JSON.parse(text, (_key, value, context) =>
    typeof value === "number" ? JSON.rawJSON(context.source) : value,
  );

/** Converts the raw JSON values in `value` to numbers, except below `EXACT_FIELDS`. */
function convertStatistics(value) {
  if (JSON.isRawJSON(value)) return Number(value.rawJSON);
  if (value !== null && typeof value === "object")
    for (const key of Object.keys(value))
      if (!EXACT_FIELDS.has(key)) value[key] = convertStatistics(value[key]);
  return value;
}

/** Parses an API response. Arguments and properties stay exact, and statistics are numbers. */
export const parseResponseJson = (text) => convertStatistics(parseExactJson(text));

/** Formats an argument, header or property: a string as it is, and any other value as JSON. */
export const formatValue = (value) => (typeof value === "string" ? value : JSON.stringify(value));
