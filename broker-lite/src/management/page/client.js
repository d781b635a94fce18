// The client for the management API. Credentials are kept in `sessionStorage` and sent in the
// Authorization header, never in a cookie, so a cross-site request cannot include them.

import { parseResponseJson } from "./json.js";

const CREDENTIALS_STORAGE_KEY = "leveret-login";

/** A failed request. `status` is the HTTP status code, or 0 if there was no response. */
export class ApiError extends Error {
  constructor(status, reason) {
    super(reason);
    this.status = status;
  }
}

export const hasCredentials = () => sessionStorage.getItem(CREDENTIALS_STORAGE_KEY) !== null;
export const clearCredentials = () => sessionStorage.removeItem(CREDENTIALS_STORAGE_KEY);

export function storeCredentials(name, password) {
  const bytes = new TextEncoder().encode(`${name}:${password}`);
  sessionStorage.setItem(CREDENTIALS_STORAGE_KEY, btoa(String.fromCharCode(...bytes)));
}

/** A template tag for API paths that percent-encodes each of `names` as one path segment. */
export function encodePath(parts, ...names) {
  // Browsers normalize "." and ".." even if they are encoded, which would address another item.
  const dotSegment = names.find((name) => name === "." || name === "..");
  if (dotSegment)
    throw new Error(
      `A browser cannot address an item named "${dotSegment}". Use leveret-broker ctl.`,
    );
  return String.raw({ raw: parts }, ...names.map(encodeURIComponent));
}

/** The default exchange has an empty name, and is `amq.default` in API paths. */
export const getExchangePathName = (name) => name || "amq.default";

/** Sends a request, and returns the response's parsed `body` and its `etag`. */
async function sendRequest(method, target, body, extraHeaders = {}) {
  const headers = {
    authorization: `Basic ${sessionStorage.getItem(CREDENTIALS_STORAGE_KEY)}`,
    "content-type": "application/json",
    ...extraHeaders,
  };
  const signal = AbortSignal.timeout(60_000);
  let response, text;
  try {
    response = await fetch(`api/${target}`, { method, headers, body, signal, credentials: "omit" });
    text = await response.text();
  } catch {
    throw new ApiError(0, "The request to the broker failed or timed out.");
  }
  if (response.ok)
    return { body: parseResponseJson(text || "null"), etag: response.headers.get("etag") };
  // An error from a proxy is not JSON.
  const isJson = response.headers.get("content-type")?.startsWith("application/json");
  const failure = isJson ? JSON.parse(text) : null;
  if (failure?.error === "not_authorized") dispatchEvent(new Event("login-refused"));
  throw new ApiError(response.status, failure?.reason ?? response.statusText);
}

const requestJson = async (method, target, body) => (await sendRequest(method, target, body)).body;

/**
 * Stores the result of `buildBody`, which receives the current item at `target`, or null if there
 * is none. The broker refuses the write if another client has changed the item in between.
 */
async function updateItem(target, buildBody) {
  const current = await sendRequest("GET", target).catch((error) =>
    error.status === 404 ? null : Promise.reject(error),
  );
  const precondition = current ? { "if-match": current.etag ?? "*" } : { "if-none-match": "*" };
  await sendRequest("PUT", target, JSON.stringify(buildBody(current?.body ?? null)), precondition);
}

export const api = {
  get: (target) => requestJson("GET", target),
  listNames: async (collection) =>
    (await requestJson("GET", `${collection}?columns=name`)).map((item) => item.name),
  put: (target, body) => requestJson("PUT", target, JSON.stringify(body)),
  update: updateItem,
  post: (target, body) => requestJson("POST", target, JSON.stringify(body)),
  upload: (target, file) => requestJson("POST", target, file),
  delete: (target) => requestJson("DELETE", target),
};
