// Building elements. A string always becomes a text node, so no user's text is parsed as HTML.

export const $ = (id) => document.getElementById(id);

// Flattens nested arrays, and drops null, undefined, false and "".
export const childList = (content) => content.flat(Infinity).filter((child) => child || child === 0);

// h("a.button", { href, onclick }, "text", child, [children]). Null, undefined and false are left out.
export function h(selector, ...content) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  const attributes = content[0]?.constructor === Object ? content.shift() : {};
  // The console's `update` needs these names to replace the handlers of an element that it keeps.
  element.handlers = [];
  for (const [name, value] of Object.entries(attributes)) {
    if (value === null || value === undefined || value === false) continue;
    if (name === "class") classes.push(value);
    else if (name === "style") element.style.cssText = value;
    else if (typeof value !== "function") element.setAttribute(name, value === true ? "" : value);
    else {
      element[name] = value;
      element.handlers.push(name);
    }
  }
  if (classes.length) element.className = classes.join(" ");
  element.append(...childList(content));
  return element;
}

export const meter = (ratio, kind) => h("span.meter", h("i", { class: kind, style: `width: ${Math.min(ratio, 1) * 100}%` }));
export const tile = (name, value, note) => h("div.tile", h("span", name), h("b", value), h("small", note));

export const hideTooltip = () => ($("tip").hidden = true);

// Shows lines of text beside a point, inside the window. Without `lines` it hides the tooltip.
export function showTooltip({ clientX: x, clientY: y }, lines) {
  const tip = $("tip");
  tip.hidden = !lines;
  if (!lines) return;
  tip.replaceChildren(...lines.filter(Boolean).map((line) => h("div", line)));
  tip.style.left = `${Math.max(0, x + 14 + tip.offsetWidth < innerWidth - 16 ? x + 14 : x - 14 - tip.offsetWidth)}px`;
  tip.style.top = `${y + 18 + tip.offsetHeight < innerHeight ? y + 18 : y - tip.offsetHeight - 10}px`;
}
