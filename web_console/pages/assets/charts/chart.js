// Time series charts: lines, stacked areas, and the projection of memory use to its limit.

import { figure, inUnit, known, roughDuration, size, unitOf } from "../lib/format.js";
import { fillBox, label, themeColour, ticks } from "../shared/canvas.js";
import { h } from "../shared/dom.js";
import { ON_CPU, timeCanvas } from "./time-canvas.js";

const TOP = 8, BOTTOM = 7;
// If the limit is this many times the largest value, the axis gets a break, so that the data is not flattened.
const FAR_LIMIT_RATIO = 2.5, BREAK = 26;
// The current value is shown only if it is among this many last points.
const LATEST = 3;
const DASHES = { solid: [], dashed: [5, 4], dotted: [1.5, 3] };

export const hasData = (values) => Boolean(values?.some(known));
export const lastKnown = (values) => values?.findLast(known);

// Every second area is hatched, so that colour-blind readers can tell neighbours apart.
function fill(context, colour, hatched) {
  if (!hatched) return themeColour(colour);
  const tile = h("canvas", { width: 6, height: 6 }).getContext("2d", ON_CPU);
  Object.assign(tile, { fillStyle: themeColour(colour), strokeStyle: themeColour("card") });
  tile.fillRect(0, 0, 6, 6);
  tile.globalAlpha = 0.55;
  tile.stroke(new Path2D("M-1 7L7 -1"));
  return context.createPattern(tile.canvas, "repeat");
}

function drawAreas(context, plot, y, areas) {
  const floor = [];
  context.globalAlpha = 0.85;
  areas.forEach(({ values, colour }, index) => {
    context.beginPath();
    values.forEach((value, column) => {
      if (!known(value)) return;
      const [low, high] = [floor[column] ?? 0, (floor[column] = (floor[column] ?? 0) + Math.max(value, 0))];
      context.rect(plot.left + column * plot.step, y(high), plot.step, y(low) - y(high));
    });
    context.fillStyle = fill(context, colour, index % 2);
    context.fill();
  });
  context.globalAlpha = 1;
}

// Missing values leave a gap in the line. A value with no neighbours is drawn as a dot.
function drawLine(context, plot, y, { values, colour, dash = "solid" }) {
  Object.assign(context, { strokeStyle: themeColour(colour), lineWidth: dash === "solid" ? 2 : 1.5, lineJoin: "round" });
  context.setLineDash(DASHES[dash]);
  context.beginPath();
  values.forEach((value, column) => {
    if (!known(value)) return;
    const [x, joins] = [plot.middle(column), known(values[column - 1])];
    context[joins ? "lineTo" : "moveTo"](x, y(value));
    if (!joins && !known(values[column + 1])) context.arc(x, y(value), 1.5, 0, 2 * Math.PI);
  });
  context.stroke();
  context.setLineDash([]);
}

function drawScale(context, plot, y, name, low, high) {
  if (name === "gpu_throttle_reasons") return;
  const unit = unitOf(name, Math.max(Math.abs(low), Math.abs(high)));
  for (const tick of ticks(low, high, Math.max(1.6, (y(low) - y(high)) / 30), unit[1])) {
    fillBox(context, "rule", plot.left, Math.round(y(tick)), plot.right - plot.left, 1);
    label(context, inUnit(tick, unit, 4), plot.left - 7, y(tick), { align: "right", maxWidth: plot.left - 9 });
  }
}

// The projection is drawn in the right margin, which stands for the future and is not to the chart's time scale.
function drawLimit(context, plot, y, { limit, projection }, hasAxisBreak) {
  const top = hasAxisBreak ? TOP : y(limit), end = projection ? plot.width - 4 : plot.right, colour = projection ? "bad" : "dim";
  Object.assign(context, { strokeStyle: themeColour(colour), lineWidth: 1 });
  context.stroke(new Path2D(`M${plot.left} ${top}H${end}`));
  label(context, size(limit), plot.left - 7, top, { align: "right", colour, bold: true, maxWidth: plot.left - 9 });
  if (hasAxisBreak) label(context, "≈", plot.left - 7, top + BREAK / 2 + 1, { align: "right" });
  if (!projection) return label(context, "Limit", plot.right + 8, top);
  const column = projection.values.findLastIndex(known), start = y(projection.values[column]);
  context.setLineDash(DASHES.dashed);
  context.lineWidth = 2;
  context.stroke(new Path2D(`M${plot.middle(column)} ${start}L${end} ${top}`));
  context.setLineDash([]);
  const text = `${plot.narrow ? "in" : "Full in"} ${roughDuration(projection.seconds)}`;
  label(context, text, end, Math.min(start + 14, plot.height - BOTTOM), { align: "right", colour: "bad", bold: true, maxWidth: end - plot.right - 4 });
}

function range({ areas, lines, limit, fromZero, top }) {
  const stacked = (areas[0]?.values ?? []).map((_, column) => areas.reduce((sum, { values }) => sum + Math.max(values[column] ?? 0, 0), 0));
  const values = [...stacked, ...lines.flatMap((line) => line.values), top].filter(known);
  let [low, high] = [Math.min(...values, fromZero ? 0 : Infinity), Math.max(...values)];
  const margin = Math.max((high - low) * 0.06, Math.abs(high) * 0.01) || 1;
  [low, high] = [low >= 0 ? Math.max(0, low - margin) : low - margin, high + margin];
  const hasAxisBreak = limit > FAR_LIMIT_RATIO * high;
  return { low, high: limit && !hasAxisBreak ? Math.max(limit, high) : high, hasAxisBreak };
}

function legend(areas, lines) {
  return h("div.legend",
    areas.map(({ name, colour }, index) => h("span", h("i", { class: index % 2 && "hatched", style: `background-color: var(--${colour})` }), name)),
    lines.map(({ name, colour, dash = "solid" }) => h("span", h("i.line", { style: `border-top: 2px ${dash} var(--${colour})` }), name)));
}

// `unit` is a figure's name, whose suffix gives the unit. Areas and lines are { name, values, colour }, and a line may
// have a `dash`. The latest value of the first line is written beside it.
export function chart({ name, unit, grid, height = 96, fromZero = true, axis, zoom, limit, projection, top, ...series }) {
  const [areas, lines] = [series.areas ?? [], series.lines ?? []].map((all) => all.filter((each) => each && hasData(each.values)));
  if (!areas.length && !lines.length) return null;
  const { low, high, hasAxisBreak } = range({ areas, lines, limit, fromZero, top });
  const ceiling = TOP + (hasAxisBreak ? BREAK : 0);
  const y = (value) => height - BOTTOM - ((value - low) / (high - low)) * (height - BOTTOM - ceiling);
  const latest = areas.length ? null : lastKnown(lines[0].values.slice(-LATEST));

  function draw(context, plot) {
    // Leave out the ticks near the top, where they would overlap the limit's label.
    drawScale(context, plot, y, unit, low, limit && !hasAxisBreak ? low + (high - low) * 0.85 : high);
    drawAreas(context, plot, y, areas);
    for (const line of lines.toReversed()) drawLine(context, plot, y, line);
    const projected = hasData(projection?.values) ? projection : null;
    if (limit) drawLimit(context, plot, y, { limit, projection: projected }, hasAxisBreak);
    if (known(latest) && !(limit && projected)) {
      const at = limit ? Math.max(y(latest), (hasAxisBreak ? TOP : y(limit)) + 13) : y(latest);
      label(context, figure(unit, latest), plot.right + 8, at, { colour: "text", bold: true, maxWidth: plot.width - plot.right - 10 });
    }
  }

  const describe = (column) => [...areas, ...lines].map((each) => `${each.name}: ${figure(unit, each.values[column])}`);
  const altText = [...areas, ...lines].map((each) => `${each.name} ${figure(unit, lastKnown(each.values))}`).join(", ");
  return h("figure.chart", { "data-key": series.key ?? name },
    h("figcaption", h("h3", name), areas.length + lines.length > 1 && legend(areas, lines)),
    timeCanvas({ name: `${name}. Latest: ${altText}.`, grid, height, axis, zoom, draw, describe }));
}
