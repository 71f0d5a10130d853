// The entry point: shows the page that the URL names, and refreshes it periodically.

import { hideCursor, paintAll } from "./charts/time-canvas.js";
import { action, empty, heading } from "./components/parts.js";
import { ROOT, currentQuery, go, refresh } from "./lib/address.js";
import { ApiError, now } from "./lib/api.js";
import { clockTime } from "./lib/format.js";
import { update } from "./lib/update.js";
import { $, h } from "./shared/dom.js";

// These map the URL's first segment to a page module. The module's default export takes the rest of the path and the
// query. It returns { name, content, every_s }, where `every_s` is the time between refreshes.
const LISTS = { "": "fleet", anomalies: "anomalies", captures: "captures", services: "services", nodes: "nodes", silences: "silences" };
const DETAILS = { jobs: "job", anomalies: "anomaly", captures: "capture", nodes: "node" };
const REFRESH_S = 3;

const main = $("main");
let latestRender = 0, timer, paused = false, shownPath = null, shownAt_s = 0;

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

async function load() {
  const [section, ...rest] = location.pathname.slice(ROOT.pathname.length).split("/");
  const subject = decoded(rest.join("/"));
  for (const tab of document.querySelectorAll("nav a")) {
    tab.ariaCurrent = tab.dataset.pages.split(" ").includes(section || "fleet") ? "page" : null;
  }
  const module = await import(`./pages/${(subject ? DETAILS : LISTS)[section] ?? "fleet"}.js`);
  return module.default(subject, currentQuery());
}

function failurePage(error) {
  const name = error.status === 404 ? "Not found" : "This page cannot be shown";
  const content = [heading({ name }), h("section.card", empty(error.message), h("p.centred", action("./", "Go to the fleet")))];
  return { name, content, every_s: error.status >= 400 && error.status < 500 ? Infinity : REFRESH_S };
}

function show({ name, content }) {
  document.title = `${name} · rankwatch`;
  if (shownPath !== location.pathname) {
    hideCursor();
    main.replaceChildren();
    if (shownPath !== null) main.focus({ preventScroll: true });
    scrollTo(0, 0);
  }
  update(main, content);
  paintAll();
  [shownPath, shownAt_s] = [location.pathname, now()];
  main.dataset.shown = location.pathname + location.search;
}

async function render() {
  const thisRender = ++latestRender, began = performance.now();
  clearTimeout(timer);
  let page, outage = "";
  try {
    page = await load();
  } catch (error) {
    if (!(error instanceof ApiError)) console.error(error);
    // If the error may be temporary, keep the page on the screen and warn that it is out of date.
    const isTemporary = shownPath === location.pathname && !(error.status >= 400 && error.status < 500);
    if (isTemporary) outage = `${error.message} This is how things stood at ${clockTime(shownAt_s)}. Trying again.`;
    else page = failurePage(error);
  }
  if (thisRender !== latestRender) return;
  if (page) show(page);
  Object.assign($("outage"), { hidden: !outage }, $("outage").textContent === outage ? {} : { textContent: outage });
  // Wait at least twice as long as this refresh took, so that a slow server is not overloaded.
  const pause_ms = Math.max(1000 * (page?.every_s ?? REFRESH_S), 2 * (performance.now() - began));
  if (!paused && Number.isFinite(pause_ms)) timer = setTimeout(() => document.hidden || render(), pause_ms);
}

addEventListener("click", (event) => {
  const anchor = event.target.closest("a[href]");
  const isPlainClick = !(event.button || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey);
  if (!anchor || !isPlainClick || anchor.href.startsWith(`${ROOT}api/`)) return;
  event.preventDefault();
  go(anchor.href);
});
addEventListener("keydown", (event) => {
  const box = main.querySelector("input[type=search]");
  if (event.key !== "/" || !box || event.target.matches("input, select")) return;
  event.preventDefault();
  box.focus();
});
$("skip").onclick = () => main.focus();
$("live").onclick = ({ currentTarget }) => {
  paused = !paused;
  currentTarget.textContent = paused ? "Paused" : "Live";
  currentTarget.classList.toggle("paused", paused);
  refresh();
};
document.addEventListener("visibilitychange", () => document.hidden || paused || render());
addEventListener("refresh", render);
addEventListener("popstate", render);
render();
