// The components that pages are built from: headings, cards, tables, filters and forms.

import { currentQuery, currentUrlWith, go, parseInteger, refresh, to } from "../lib/address.js";
import { ago, count, figure, known, title } from "../lib/format.js";
import { $, h, tile } from "../shared/dom.js";

// The CSS class for each status word. Each class has its own shape, so no status is shown by colour alone.
const TONES = {
  good: ["healthy", "ok", "done", "reporting", "active", "faster"],
  warn: ["warning", "anomalous", "partial", "stalled", "degraded", "inconclusive"],
  bad: ["critical", "failed", "lost", "error", "slower"],
  missing: ["no_data", "unmeasured", "unavailable", "silent"],
  busy: ["running", "locating", "waiting", "recording", "uploading"],
};
const toneOf = (word) => Object.keys(TONES).find((tone) => TONES[tone].includes(word)) ?? "plain";

export const status = (word, label = title(word)) => h("span.status", { class: toneOf(word) }, label);
export const link = (href, ...content) => h("a", { href }, ...content);
export const action = (href, label) => h("a.button", { href }, label);
export const relativeTime = (timestamp) => h("time", { datetime: timestamp, title: new Date(timestamp).toString() }, ago(timestamp));
export const joined = (items, between = ", ") => items.filter(Boolean).flatMap((item, index) => (index ? [between, item] : [item]));
export const meta = (...items) => h("p.meta", joined(items, " · "));

// Shows the parts of a text that are in `backticks` as code.
export const prose = (text) => text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? h("code", part) : part));

export function heading({ trail, name, beside, below, actions }) {
  return h("div.heading", { "data-key": "heading" },
    h("div", trail && h("p.trail", trail), h("h1", name), beside && h("span.beside", beside), below),
    actions && h("div.actions", actions));
}

export function card(name, { controls, flush, key = name }, ...content) {
  return h("section.card", { "data-key": key, "aria-label": key, class: flush && "flush" },
    h("div.controls", h("h2", name), controls && h("div.right", controls)), ...content);
}

export const columns = (key, main, side) => h("div.columns", { "data-key": key }, h("div.column", main), h("div.column", side));
export const empty = (name, ...advice) => h("div.blank", { "data-key": "blank" }, h("b", name), advice.map((line) => h("p", prose(line))));
export const adviceList = (lines) => h("ul.advice", lines.map((line) => h("li", prose(line))));
export const tiles = (...all) => h("div.tiles", { "data-key": "tiles" }, all.map((each) => tile(...each)));

export function facts(pairs) {
  return h("dl.facts", pairs.filter((pair) => pair && known(pair[1]) && pair[1] !== "")
    .map(([name, value]) => h("div", { "data-key": name }, h("dt", name), h("dd", value))));
}

export const figureFacts = (figures) => facts(Object.entries(figures).map(([name, value]) => [title(name), figure(name, value)]));

// A column is [title, cell(row), CSS classes]. The class `number` aligns right, and `extra` hides on a narrow screen.
export function table(rows, keyOf, allColumns, isChosen = () => false) {
  const shown = allColumns.filter(Boolean);
  return h("div.scroll", { "data-key": "table" }, h("table",
    h("thead", h("tr", shown.map(([name, , kind]) => h("th", { class: kind, scope: "col" }, name)))),
    h("tbody", rows.map((row) => h("tr", { "data-key": keyOf(row), "aria-current": isChosen(row) && "true" },
      shown.map(([, cell, kind]) => h("td", { class: kind }, cell(row))))))));
}

// Returns the API query for the page of a list that the URL asks for, and a function that builds the pager.
export function paging(limit, name = "offset") {
  const offset = parseInteger(currentQuery()[name]) ?? 0;
  const step = (label, target, possible) => h("button", { type: "button", disabled: !possible, onclick: () => go(currentUrlWith({ [name]: target || null })) }, label);
  return {
    query: { limit, offset },
    links: ({ total, length }) => (total > limit || offset > 0) && h("div.pager", { "data-key": "pager" },
      h("span", length ? `${count(offset + 1)}–${count(offset + length)} of ${count(total)}` : `${count(total)} in all`),
      step("Previous", Math.max(0, Math.min(offset, total) - limit), offset > 0), step("Next", offset + limit, offset + limit < total)),
  };
}

const TYPING_PAUSE_MS = 200;

export function search(label) {
  return h("input", {
    type: "search", placeholder: label, "aria-label": label, value: currentQuery().q ?? "",
    oninput({ target }) {
      clearTimeout(target.timer);
      const apply = () => target.isConnected && go(currentUrlWith({ q: target.value, offset: null }), { replace: true });
      target.timer = setTimeout(apply, TYPING_PAUSE_MS);
    },
  });
}

// Options are [value, label].
export function select(properties, options, chosen) {
  return h("select", properties, options.map(([value, label]) => h("option", { value, "data-key": value, selected: String(value) === String(chosen) }, label)));
}

export function filter(label, name, options, chosen = currentQuery()[name] ?? "") {
  return select({ "aria-label": label, "data-key": name, onchange: ({ target }) => go(currentUrlWith({ [name]: target.value, offset: null })) }, options, chosen);
}

export const wordOptions = (any, words) => [["", any], ...words.map((word) => [word, title(word)])];

// Shows a filter that is in the URL but has no control on the page. A click removes it.
export function chip(name) {
  const value = currentQuery()[name];
  return value && h("a.chip", { href: currentUrlWith({ [name]: null, offset: null }), title: "Remove this filter", "data-key": name }, `${title(name)}: ${value} ×`);
}

// A row of links of which one is selected. Choices are [label, changes to the URL's query, is selected].
export function segments(label, choices) {
  return h("div.segments", { role: "group", "aria-label": label, "data-key": label },
    choices.map(([text, changes, current]) => h("a", { href: currentUrlWith(changes), "aria-current": current && "true", "data-key": text }, text)));
}

export function nodeLinks(nodes, most = 3) {
  const more = nodes.length > most && ` and ${count(nodes.length - most)} more`;
  return [joined(nodes.slice(0, most).map((node) => link(to("nodes", node), node))), more];
}

const TOAST_MS = 5000;

export function toast(message) {
  const box = $("toast");
  box.textContent = message;
  clearTimeout(box.timer);
  box.timer = setTimeout(() => (box.textContent = ""), TOAST_MS);
}

// Runs a button's or a form's action, then refreshes the page or shows the error. Clicks are ignored meanwhile.
async function runAction(control, work, showError) {
  if (control.working) return;
  control.working = true;
  document.body.classList.add("working");
  try {
    await work();
    refresh();
  } catch (error) {
    showError(error.message);
  } finally {
    control.working = false;
    document.body.classList.remove("working");
  }
}

export function button(label, work) {
  return h("button", { type: "button", "data-key": label, onclick: ({ currentTarget }) => runAction(currentTarget, work, toast) }, label);
}

export const field = (label, input, hint) => h("label.field", h("span", label), input, hint && h("small", hint));

// `submit` is called with the form's data, a function that shows a progress message, and the form element.
export function form(label, submit, ...fields) {
  function onsubmit(event) {
    event.preventDefault();
    const output = event.target.querySelector("output");
    const showMessage = (text, failed = false) => output.replaceChildren(h("span", { class: failed && "worse" }, text));
    showMessage("");
    runAction(event.target, () => submit(new FormData(event.target), showMessage, event.target), (message) => showMessage(message, true));
  }
  return h("form", { onsubmit, "data-key": label }, fields, h("div.submit", h("button.primary", label), h("output")));
}

export function copyable(command) {
  async function onclick({ currentTarget }) {
    // The clipboard API is not available over plain HTTP. Selecting the text lets the fallbacks below work.
    getSelection().selectAllChildren(currentTarget.previousSibling);
    const copied = await navigator.clipboard?.writeText(command).then(() => true, () => false);
    toast(copied || document.execCommand("copy") ? "Copied." : "The command is selected: copy it with the keyboard.");
  }
  return h("div.copyable", h("code", command), h("button", { type: "button", onclick, "aria-label": `Copy ${command}` }, "Copy"));
}

export const frameText = ({ file, line, function: name }) => [name, file && (line ? `${file}:${line}` : file)].filter(Boolean).join("  ");

export function stack(frames, marked) {
  return h("ol.stack", { tabindex: 0 }, frames.map((frame) => h("li", { class: marked && frameText(frame) === frameText(marked) && "own" }, frameText(frame))));
}

// The findings of a capture or a service.
export function findingList(findings) {
  return h("ul.rows", findings.map((finding, index) => h("li", { "data-key": index },
    h("p", h("b", title(finding.kind)), finding.cost_ratio > 0 && h("span.badge", `up to ${figure("_ratio", finding.cost_ratio)}`)),
    h("p", prose(finding.summary)),
    adviceList(finding.advice))));
}
