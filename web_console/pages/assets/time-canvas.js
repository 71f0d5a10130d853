// What all charts share: one time axis, a cursor that moves on all at once, zooming, and the keyboard.

import { go, here } from "./address.js";
import { clock } from "./format.js";
import { colour, gestures, label, onThemeOrResize, prepareCanvas } from "./shared/canvas.js";
import { h, hideTooltip, showTooltip } from "./shared/dom.js";

const LEFT = 68, RIGHT = 148, NARROW_RIGHT = 72, NARROW = 620, AXIS = 22;
const TICKS_S = [10, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400];

// For small, still pictures, drawing on the CPU is quicker than setting up the GPU. This option selects that.
export const ON_CPU = { willReadFrequently: true };

export function paintAll() {
  const canvases = document.querySelectorAll("canvas");
  // Measure them all first. Measuring between paints would make the browser lay out the page for each chart.
  for (const canvas of canvases) canvas.cssWidth = canvas.clientWidth;
  for (const canvas of canvases) canvas.paint(canvas);
}
onThemeOrResize(paintAll);

export function hideCursor() {
  hideTooltip();
  for (const cursor of document.querySelectorAll(".cursor")) cursor.style.cssText = "";
}
addEventListener("scroll", hideCursor, { passive: true });

// Where a grid of times ({ times_s, interval_s }) lies on a canvas.
function frameOf(canvas, { times_s, interval_s }, height) {
  const width = canvas.cssWidth, narrow = width < NARROW;
  const [left, right] = [LEFT, width - (narrow ? NARROW_RIGHT : RIGHT)], step = (right - left) / times_s.length;
  return {
    left, right, width, height, narrow, step,
    x: (time_s) => left + ((time_s - times_s[0]) / interval_s) * step,
    middle: (column) => left + (column + 0.5) * step,
    column: (x) => Math.max(0, Math.min(times_s.length - 1, Math.floor((x - left) / step))),
  };
}

function timeTicks({ times_s, interval_s }, frame) {
  const [from, to] = [times_s[0], times_s.at(-1) + interval_s];
  const least = ((to - from) * (frame.narrow ? 60 : 96)) / (frame.right - frame.left);
  const step = TICKS_S.find((each) => each >= least) ?? Math.ceil(least / 86400) * 86400;
  const zone_s = new Date(from * 1000).getTimezoneOffset() * 60, ticks = [];
  for (let time = Math.ceil((from - zone_s) / step) * step + zone_s; time <= to; time += step) {
    ticks.push([frame.x(time), () => clock(time, { withSeconds: step < 60 })]);
  }
  return ticks;
}

// A chart over time. `draw(context, frame)` paints it, `describe(column, row)` gives a tip's lines, and
// `choose(column, row)` answers a click or Enter. It has `rows` rows to move among.
export function timeCanvas({ name, grid, height, axis = false, zoom = true, rows = 1, draw, describe, choose }) {
  const whole = height + (axis ? AXIS : 0), frame = (canvas) => frameOf(canvas, grid, height);

  function paint(canvas) {
    const context = prepareCanvas(canvas, canvas.cssWidth, whole, ON_CPU), box = frame(canvas);
    for (const [x, text] of timeTicks(grid, box)) {
      context.fillStyle = colour("rule");
      context.fillRect(Math.round(x), 0, 1, height + (axis ? 4 : 0));
      if (axis) label(context, text(), x, height + AXIS / 2 + 2, { align: "center" });
    }
    draw(context, box);
  }

  function mark(canvas, first, last = first) {
    const box = frame(canvas), [low, high] = [Math.min(first, last), Math.max(first, last)];
    const place = low === high ? `left: ${box.middle(low)}px; width: 1px` : `left: ${box.left + low * box.step}px; width: ${(high - low + 1) * box.step}px`;
    for (const cursor of canvas.closest(".card").querySelectorAll(".cursor")) cursor.style.cssText = `display: block; ${place}`;
  }

  function point(canvas, [column, row]) {
    canvas.at = [column, row];
    const { left, top } = canvas.getBoundingClientRect();
    mark(canvas, column);
    const cell = { clientX: left + frame(canvas).middle(column), clientY: top + ((row + 0.5) / rows) * height };
    showTooltip(cell, [clock(grid.times_s[column]), ...describe(column, row)]);
  }

  const within = (value, length) => Math.max(0, Math.min(length - 1, value));
  const under = ({ target, offsetX, offsetY }) => [frame(target).column(offsetX), within(Math.floor((offsetY / height) * rows), rows)];
  const draggedColumns = ({ target, offsetX }, startX) => [startX, offsetX].map(frame(target).column);

  function zoomTo(...ends) {
    hideCursor();
    const [from, last] = [Math.min(...ends), Math.max(...ends)].map((column) => grid.times_s[within(column, grid.times_s.length)]);
    go(here({ from, to: last + grid.interval_s - 1, last: null }));
  }

  function onkeydown(event) {
    const canvas = event.target, length = grid.times_s.length, stride = event.shiftKey ? 10 : 1;
    const [column, row] = canvas.at ?? [length - 1, 0];
    const move = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ...(rows > 1 && { ArrowUp: [0, -1], ArrowDown: [0, 1] }) }[event.key];
    if (move) point(canvas, [within(column + move[0] * stride, length), within(row + move[1] * stride, rows)]);
    else if (event.key === "Enter") choose?.(within(column, length), within(row, rows));
    else if (event.key === "+" && zoom && !event.ctrlKey && !event.metaKey) zoomTo(column - (length >> 2), column + (length >> 2));
    else if (event.key === "Escape") hideCursor();
    else return;
    event.preventDefault();
  }

  const canvas = h("canvas", {
    role: "img", "aria-label": name, tabindex: 0, style: `height: ${whole}px`, paint, onkeydown, onblur: hideCursor,
    ...gestures({
      hover: (event) => point(event.target, under(event)),
      drag: zoom && ((event, startX) => mark(event.target, ...draggedColumns(event, startX))),
      drop: (event, startX) => zoomTo(...draggedColumns(event, startX)),
      click: (event) => choose?.(...under(event)),
      leave: hideCursor,
    }),
  });
  return h("div.plot", canvas, h("i.cursor"));
}
