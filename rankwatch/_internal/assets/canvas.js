// Drawing on a canvas: the theme's colours, pixel density, labels, axis ticks and pointer gestures.

// Reading a computed style is slow, so each is read once for a theme.
const bodyStyles = new Map();
function bodyStyle(property) {
  const key = `${document.documentElement.dataset.theme} ${property}`;
  if (!bodyStyles.has(key)) bodyStyles.set(key, getComputedStyle(document.body).getPropertyValue(property).trim());
  return bodyStyles.get(key);
}
export const themeColour = (name) => bodyStyle(`--${name}`);
export const rgb = (hex) => hex.match(/\w\w/g).map((part) => parseInt(part, 16));
export const fontFamily = () => bodyStyle("font-family");

export function onThemeOrResize(draw) {
  addEventListener("resize", draw);
  addEventListener("themechange", draw);
}

// Clears a canvas and sizes it for the screen's pixel density. The context draws in CSS pixels.
export function prepareCanvas(canvas, width, height, options) {
  canvas.style.height = `${height}px`;
  canvas.width = Math.round(width * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  const context = canvas.getContext("2d", options);
  context.scale(devicePixelRatio, devicePixelRatio);
  return Object.assign(context, { font: `11px ${fontFamily()}`, textBaseline: "middle" });
}

// Text that is wider than `maxWidth` is squeezed to fit.
export function label(context, text, x, y, { align = "left", colour = "dim", bold = false, maxWidth } = {}) {
  Object.assign(context, { font: `${bold ? "600 " : ""}11px ${fontFamily()}`, textAlign: align, fillStyle: themeColour(colour) });
  context.fillText(text, x, y, maxWidth);
}

// Fills a rectangle with a theme colour.
export function fillBox(context, colour, x, y, width, height, opacity = 1) {
  Object.assign(context, { fillStyle: themeColour(colour), globalAlpha: opacity });
  context.fillRect(x, y, width, height);
  context.globalAlpha = 1;
}

// About `wanted` round values from `low` to `high`, and at least two. They are round in multiples of `unit`.
export function ticks(low, high, wanted, unit = 1) {
  const rough = (high - low) / Math.max(wanted, 1), power = unit * 10 ** Math.floor(Math.log10(rough / unit));
  const steps = [10, 5, 2, 1, 0.5].map((factor) => factor * power);
  const widestWithTwo = steps.find((each) => Math.floor(high / each) > Math.ceil(low / each)) ?? Infinity;
  const step = Math.min(steps.findLast((each) => each >= rough), widestWithTwo);
  // The margin keeps a tick that rounding puts just outside the range.
  const [first, last] = [Math.ceil(low / step - 1e-9), Math.floor(high / step + 1e-9)];
  return Array.from({ length: last - first + 1 }, (_, index) => (first + index) * step);
}

const CLICK_SLACK_PIXELS = 4;
const hasMoved = (event, press) => Math.abs(event.offsetX - press.x) > CLICK_SLACK_PIXELS;

// Returns pointer handlers for a canvas. Each callback gets the event; `drag` and `drop` also get the x at
// which the drag began. The state is kept on the canvas, because the console replaces handlers at each update.
export function gestures({ hover, drag, drop, click, leave }) {
  return {
    onpointerdown({ target, button, offsetX, pointerId }) {
      if (button) return;
      target.press = { x: offsetX, isDrag: false };
      target.setPointerCapture(pointerId);
    },
    onpointermove(event) {
      const { press } = event.target;
      if (press && drag) press.isDrag ||= hasMoved(event, press);
      if (press?.isDrag) drag(event, press.x);
      else hover(event);
    },
    onpointerup(event) {
      const { press } = event.target;
      event.target.press = null;
      // A drag that comes back to its start is a click.
      if (press) (press.isDrag && hasMoved(event, press) ? drop : click)(event, press.x);
    },
    onpointercancel: ({ target }) => (target.press = null),
    onpointerleave: leave,
  };
}
