// The page's entry point: the login form, the navigation, view routing and the refresh loop.
//
// A view is a function of { vhost, name, user }. It returns `content`, its elements, and `refresh`,
// an async function that reloads its data.

import { createUsersView, createVhostsView } from "./access.js";
import { clearHistories } from "./chart.js";
import { api, clearCredentials, hasCredentials, storeCredentials } from "./client.js";
import { createConnectionsView } from "./connections.js";
import { buildViewUrl, createButton, createElement, createMutedText, setChildren } from "./dom.js";
import { createExchangeView, createExchangesView } from "./exchanges.js";
import { createForm, createInput } from "./forms.js";
import { createOverviewView } from "./overview.js";
import { createPoliciesView } from "./policies.js";
import { createQueueView, createQueuesView } from "./queues.js";
import { createTopologyView } from "./topology.js";

const REFRESH_INTERVAL_MS = 2000;
const VIEWS = new Map(
  Object.entries({
    overview: createOverviewView,
    topology: createTopologyView,
    queues: createQueuesView,
    queue: createQueueView,
    exchanges: createExchangesView,
    exchange: createExchangeView,
    policies: createPoliciesView,
    connections: createConnectionsView,
    users: createUsersView,
    vhosts: createVhostsView,
  }),
);
const TABS = ["Overview", "Topology", "Queues", "Exchanges", "Policies", "Connections"];
const ADMIN_TABS = ["Users", "Vhosts"];

const createBrand = () =>
  createElement(
    "div",
    { class: "brand" },
    createElement("img", { src: "icon.svg", alt: "" }),
    "Leveret",
  );

/** Aborting it stops the current view's refresh loop and removes its event listeners. */
let viewController = new AbortController();

/** Aborts the current view, and returns the abort signal for the next one. */
function resetViewController() {
  viewController.abort();
  viewController = new AbortController();
  return viewController.signal;
}

function showLogin() {
  resetViewController();
  clearCredentials();
  clearHistories();
  const fields = [
    createInput("User", "name", { required: true, autofocus: true, autocomplete: "username" }),
    createInput("Password", "password", {
      type: "password",
      required: true,
      autocomplete: "current-password",
    }),
  ];
  async function logIn({ name, password }) {
    storeCredentials(name, password);
    await api.get("whoami").catch((error) => {
      clearCredentials();
      const loopbackHint =
        name === "guest" ? " guest can log in only from a loopback address." : "";
      throw error.message === "Login failed"
        ? new Error(`Incorrect user name or password.${loopbackHint}`)
        : error;
    });
    await showCurrentView();
  }
  setChildren(
    document.body,
    createElement(
      "main",
      { class: "card login" },
      createBrand(),
      createForm(fields, "Log in", logIn),
    ),
  );
}

function createNavigation(user, view, vhost, vhostSelect) {
  const tabs = [...TABS, ...(user.tags.includes("administrator") ? ADMIN_TABS : [])].map(
    (title) => {
      const tab = title.toLowerCase();
      return createElement(
        "a",
        { href: buildViewUrl(tab, vhost), "aria-current": tab.startsWith(view) && "page" },
        title,
      );
    },
  );
  const account = createElement(
    "div",
    { class: "account" },
    createMutedText(user.name),
    createButton("Log out", showLogin),
  );
  return createElement(
    "nav",
    {},
    createBrand(),
    createElement("label", {}, createElement("span", {}, "Vhost"), vhostSelect),
    tabs,
    account,
  );
}

/** Renders the view that the URL fragment selects, or the login form without credentials. */
async function showCurrentView() {
  if (!hasCredentials()) return showLogin();
  const signal = resetViewController();
  const errorBanner = createElement("p", { class: "error-message", role: "alert" });
  try {
    const fetchVhostNames = async () =>
      (await api.get("vhosts?columns=name")).map((vhost) => vhost.name);
    const [user, vhostNames] = await Promise.all([api.get("whoami"), fetchVhostNames()]);
    if (signal.aborted) return;
    const hashParameters = new URLSearchParams(location.hash.slice(1));
    const view = VIEWS.has(hashParameters.get("view")) ? hashParameters.get("view") : "overview";
    const vhost =
      hashParameters.get("vhost") ?? (vhostNames.includes("/") ? "/" : (vhostNames[0] ?? "/"));
    const { content, refresh } = VIEWS.get(view)({
      vhost,
      name: hashParameters.get("name") ?? "",
      user,
    });

    const listView = { queue: "queues", exchange: "exchanges" }[view] ?? view;
    const vhostSelect = createElement("select", {
      "aria-label": "Vhost",
      onchange: () => (location.hash = buildViewUrl(listView, vhostSelect.value)),
    });
    const setVhostOptions = (availableNames) =>
      setChildren(
        vhostSelect,
        [...new Set([...availableNames, vhost])].map((optionName) =>
          createElement(
            "option",
            { value: optionName, selected: optionName === vhost },
            optionName,
          ),
        ),
      );
    setChildren(
      document.body,
      document.querySelector(".toast"),
      createNavigation(user, view, vhost, setVhostOptions(vhostNames)),
      createElement("main", {}, errorBanner, content),
    );
    addEventListener("changed", () => fetchVhostNames().then(setVhostOptions, () => {}), {
      signal,
    });
    runRefreshLoop(refresh, errorBanner, signal);
  } catch (error) {
    if (signal.aborted) return;
    errorBanner.textContent = error.message;
    setChildren(
      document.body,
      createElement(
        "main",
        { class: "card login" },
        createBrand(),
        errorBanner,
        createElement(
          "div",
          { class: "actions" },
          createButton("Log out", showLogin),
          createButton("Try again", showCurrentView),
        ),
      ),
    );
  }
}

/**
 * Calls `refresh` every `REFRESH_INTERVAL_MS`, and after each change, until `signal` aborts.
 * Calls never overlap, and are skipped while the tab is hidden. Errors appear in `errorBanner`.
 */
async function runRefreshLoop(refresh, errorBanner, signal) {
  let cancelDelay, isRefreshRequested;
  const requestRefresh = () => ((isRefreshRequested = true), cancelDelay?.());
  addEventListener("changed", requestRefresh, { signal });
  document.addEventListener("visibilitychange", requestRefresh, { signal });
  while (!signal.aborted) {
    isRefreshRequested = false;
    try {
      if (!document.hidden) await refresh();
      errorBanner.textContent = "";
    } catch (error) {
      errorBanner.textContent =
        error.status === 404
          ? "The requested item was not found. It may have been deleted."
          : error.message;
    }
    if (!isRefreshRequested)
      await new Promise((resolve) => setTimeout((cancelDelay = resolve), REFRESH_INTERVAL_MS));
  }
}

addEventListener("hashchange", showCurrentView);
addEventListener(
  "login-refused",
  () => document.querySelector("[name=password][autocomplete=current-password]") || showLogin(),
);
showCurrentView();
