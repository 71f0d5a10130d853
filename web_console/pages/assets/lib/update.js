// Updating a page in place, so that it does not flicker or lose its state.

import { childList } from "../shared/dom.js";

const keyOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;
const INPUT_STATE = ["value", "checked", "selected"];

function copyAttributes(old, fresh) {
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    // Keep these: the user opens and closes <details>, and painting sets a canvas's size.
    if (name === "open" || (old.nodeName === "CANVAS" && ["width", "height"].includes(name))) continue;
    if (value === old.getAttribute(name)) continue;
    if (name === "style") old.style.cssText = fresh.style.cssText;
    else if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
    // Keep what the user typed, unless the page's own value changed and the field does not have the focus.
    if (INPUT_STATE.includes(name) && old !== document.activeElement) old[name] = fresh[name];
  }
}

function patch(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  copyAttributes(old, fresh);
  for (const name of old.handlers ?? []) old[name] = null;
  for (const name of (old.handlers = fresh.handlers)) old[name] = fresh[name];
  // An <output> keeps a form's message until the form is submitted again.
  if (!old.matches("output")) patchChildren(old, [...fresh.childNodes]);
}

function patchChildren(parent, wanted) {
  const reusable = Map.groupBy(parent.childNodes, keyOf);
  const kept = wanted.map((fresh) => {
    const old = reusable.get(keyOf(fresh))?.shift();
    if (old) patch(old, fresh);
    return old ?? fresh;
  });
  for (const unused of [...reusable.values()].flat()) unused.remove();
  kept.forEach((node, index) => {
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index] ?? null);
  });
}

// Changes only what differs, so that focus, selection, scroll position and half-filled forms survive. Siblings are
// matched in order, by tag and `data-key`.
export function update(parent, content) {
  const focused = document.activeElement;
  patchChildren(parent, childList([content]));
  if (focused !== document.activeElement && focused?.isConnected) focused.focus({ preventScroll: true });
}
