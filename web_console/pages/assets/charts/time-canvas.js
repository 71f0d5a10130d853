// The base of every console chart: the time axis, a cursor shared by a card's charts, zooming and keyboard control.

import { currentUrlWith, go } from "../lib/address.js";
import { clockTime } from "../lib/format.js";
import { fillBox, gestures, label, onThemeOrResize, prepareCanvas } from "../shared/canvas.js";
import { h, hideTooltip, showTooltip } from "../shared/dom.js";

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

// Returns the plot area of a canvas, with conversions between pixels and a grid of times ({ times_s, interval_s }).
function plotAreaOf(canvas, { times_s, interval_s }, height) {
  const width = canvas.cssWidth, narrow = width < NARROW;
  const [left, right] = [LEFT, width - (narrow ? NARROW_RIGHT : RIGHT)], step = (right - left) / times_s.length;
  return {
    left, right, width, height, narrow, step,
    x: (time_s) => left + ((time_s - times_s[0]) / interval_s) * step,
    middle: (column) => left + (column + 0.5) * step,
    column: (x) => Math.max(0, Math.min(times_s.length - 1, Math.floor((x - left) / step))),
  };
}

function timeTicks({ times_s, interval_s }, plot) {
  const [from, to] = [times_s[0], times_s.at(-1) + interval_s];
  const least = ((to - from) * (plot.narrow ? 60 : 96)) / (plot.right - plot.left);
  const step = TICKS_S.find((each) => each >= least) ?? Math.ceil(least / 86400) * 86400;
  const zone_s = new Date(from * 1000).getTimezoneOffset() * 60, ticks = [];
  for (let time = Math.ceil((from - zone_s) / step) * step + zone_s; time <= to; time += step) {
    ticks.push([plot.x(time), () => clockTime(time, { withSeconds: step < 60 })]);
  }
  return ticks;
}

// `draw(context, plot)` paints the chart. `describe(column, row)` returns the lines of the tooltip. `choose(column,
// row)` is called on a click or Enter. The cursor can move up and down through `rows` rows.
export function timeCanvas({ name, grid, height, axis = false, zoom = true, rows = 1, draw, describe, choose }) {
  const fullHeight = height + (axis ? AXIS : 0), plotOf = (canvas) => plotAreaOf(canvas, grid, height);

  function paint(canvas) {
    const context = prepareCanvas(canvas, canvas.cssWidth, fullHeight, ON_CPU), plot = plotOf(canvas);
    for (const [x, text] of timeTicks(grid, plot)) {
      fillBox(context, "rule", Math.round(x), 0, 1, height + (axis ? 4 : 0));
      if (axis) label(context, text(), x, height + AXIS / 2 + 2, { align: "center" });
    }
    draw(context, plot);
  }

  function moveCursor(canvas, first, last = first) {
    const plot = plotOf(canvas), [low, high] = [Math.min(first, last), Math.max(first, last)];
    const place = low === high ? `left: ${plot.middle(low)}px; width: 1px` : `left: ${plot.left + low * plot.step}px; width: ${(high - low + 1) * plot.step}px`;
    for (const cursor of canvas.closest(".card").querySelectorAll(".cursor")) cursor.style.cssText = `display: block; ${place}`;
  }

  function pointAt(canvas, [column, row]) {
    canvas.cursorCell = [column, row];
    const { left, top } = canvas.getBoundingClientRect();
    moveCursor(canvas, column);
    const cell = { clientX: left + plotOf(canvas).middle(column), clientY: top + ((row + 0.5) / rows) * height };
    showTooltip(cell, [clockTime(grid.times_s[column]), ...describe(column, row)]);
  }

  const clampIndex = (value, length) => Math.max(0, Math.min(length - 1, value));
  const cellUnder = ({ target, offsetX, offsetY }) => [plotOf(target).column(offsetX), clampIndex(Math.floor((offsetY / height) * rows), rows)];
  const draggedColumns = ({ target, offsetX }, startX) => [startX, offsetX].map(plotOf(target).column);

  function zoomTo(...ends) {
    hideCursor();
    const [from, last] = [Math.min(...ends), Math.max(...ends)].map((column) => grid.times_s[clampIndex(column, grid.times_s.length)]);
    go(currentUrlWith({ from, to: last + grid.interval_s - 1, last: null }));
  }

  function onkeydown(event) {
    const canvas = event.target, length = grid.times_s.length, stride = event.shiftKey ? 10 : 1;
    const [column, row] = canvas.cursorCell ?? [length - 1, 0];
    const move = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ...(rows > 1 && { ArrowUp: [0, -1], ArrowDown: [0, 1] }) }[event.key];
    if (move) pointAt(canvas, [clampIndex(column + move[0] * stride, length), clampIndex(row + move[1] * stride, rows)]);
    else if (event.key === "Enter") choose?.(clampIndex(column, length), clampIndex(row, rows));
    else if (event.key === "+" && zoom && !event.ctrlKey && !event.metaKey) zoomTo(column - (length >> 2), column + (length >> 2));
    else if (event.key === "Escape") hideCursor();
    else return;
    event.preventDefault();
  }

  const canvas = h("canvas", {
    role: "img", "aria-label": name, tabindex: 0, style: `height: ${fullHeight}px`, paint, onkeydown, onblur: hideCursor,
    ...gestures({
      hover: (event) => pointAt(event.target, cellUnder(event)),
      drag: zoom && ((event, startX) => moveCursor(event.target, ...draggedColumns(event, startX))),
      drop: (event, startX) => zoomTo(...draggedColumns(event, startX)),
      click: (event) => choose?.(...cellUnder(event)),
      leave: hideCursor,
    }),
  });
  return h("div.plot", canvas, h("i.cursor"));
}
