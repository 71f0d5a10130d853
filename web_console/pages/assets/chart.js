// Figures over time: lines, stacked areas, and memory's projection to its limit.

import { colour, label, ticks } from "./shared/canvas.js";
import { ON_CPU, timeCanvas } from "./time-canvas.js";
import { h } from "./shared/dom.js";
import { figure, inUnit, known, roughly, size, unitOf } from "./format.js";

const TOP = 8, BOTTOM = 7;
// A limit further above the data than this would flatten it, so the axis is broken instead.
const FAR_LIMIT_RATIO = 2.5, BREAK = 26;
// A value from further back than this many points must not pass for the current one.
const LATEST = 3;
const DASHES = { solid: [], dashed: [5, 4], dotted: [1.5, 3] };

export const hasData = (values) => Boolean(values?.some(known));
export const lastKnown = (values) => values?.findLast(known);

// Every second area is hatched, so that neighbours differ in more than colour.
function fill(context, ink, hatched) {
  if (!hatched) return colour(ink);
  const tile = h("canvas", { width: 6, height: 6 }).getContext("2d", ON_CPU);
  Object.assign(tile, { fillStyle: colour(ink), strokeStyle: colour("card") });
  tile.fillRect(0, 0, 6, 6);
  tile.globalAlpha = 0.55;
  tile.stroke(new Path2D("M-1 7L7 -1"));
  return context.createPattern(tile.canvas, "repeat");
}

function drawAreas(context, frame, y, areas) {
  const floor = [];
  context.globalAlpha = 0.85;
  areas.forEach(({ values, ink }, index) => {
    context.beginPath();
    values.forEach((value, column) => {
      if (!known(value)) return;
      const [low, high] = [floor[column] ?? 0, (floor[column] = (floor[column] ?? 0) + Math.max(value, 0))];
      context.rect(frame.left + column * frame.step, y(high), frame.step, y(low) - y(high));
    });
    context.fillStyle = fill(context, ink, index % 2);
    context.fill();
  });
  context.globalAlpha = 1;
}

// A gap in the data stays a gap, and a lone value is a dot.
function drawLine(context, frame, y, { values, ink, dash = "solid" }) {
  Object.assign(context, { strokeStyle: colour(ink), lineWidth: dash === "solid" ? 2 : 1.5, lineJoin: "round" });
  context.setLineDash(DASHES[dash]);
  context.beginPath();
  values.forEach((value, column) => {
    if (!known(value)) return;
    const [x, joins] = [frame.middle(column), known(values[column - 1])];
    context[joins ? "lineTo" : "moveTo"](x, y(value));
    if (!joins && !known(values[column + 1])) context.arc(x, y(value), 1.5, 0, 2 * Math.PI);
  });
  context.stroke();
  context.setLineDash([]);
}

function drawScale(context, frame, y, name, low, high) {
  if (name === "gpu_throttle_reasons") return;
  const unit = unitOf(name, Math.max(Math.abs(low), Math.abs(high)));
  for (const tick of ticks(low, high, Math.max(1.6, (y(low) - y(high)) / 30), unit[1])) {
    context.fillStyle = colour("rule");
    context.fillRect(frame.left, Math.round(y(tick)), frame.right - frame.left, 1);
    label(context, inUnit(tick, unit, 4), frame.left - 7, y(tick), { align: "right", maxWidth: frame.left - 9 });
  }
}

// The margin stands for the future, on a scale of its own.
function drawLimit(context, frame, y, { limit, projection }, broken) {
  const top = broken ? TOP : y(limit), end = projection ? frame.width - 4 : frame.right, ink = projection ? "bad" : "dim";
  Object.assign(context, { strokeStyle: colour(ink), lineWidth: 1 });
  context.stroke(new Path2D(`M${frame.left} ${top}H${end}`));
  label(context, size(limit), frame.left - 7, top, { align: "right", ink, bold: true, maxWidth: frame.left - 9 });
  if (broken) label(context, "≈", frame.left - 7, top + BREAK / 2 + 1, { align: "right" });
  if (!projection) return label(context, "Limit", frame.right + 8, top);
  const column = projection.values.findLastIndex(known), start = y(projection.values[column]);
  context.setLineDash(DASHES.dashed);
  context.lineWidth = 2;
  context.stroke(new Path2D(`M${frame.middle(column)} ${start}L${end} ${top}`));
  context.setLineDash([]);
  const text = `${frame.narrow ? "in" : "Full in"} ${roughly(projection.seconds)}`;
  label(context, text, end, Math.min(start + 14, frame.height - BOTTOM), { align: "right", ink: "bad", bold: true, maxWidth: end - frame.right - 4 });
}

function range({ areas, lines, limit, fromZero, top }) {
  const stacked = (areas[0]?.values ?? []).map((_, column) => areas.reduce((sum, { values }) => sum + Math.max(values[column] ?? 0, 0), 0));
  const values = [...stacked, ...lines.flatMap((line) => line.values), top].filter(known);
  let [low, high] = [Math.min(...values, fromZero ? 0 : Infinity), Math.max(...values)];
  const margin = Math.max((high - low) * 0.06, Math.abs(high) * 0.01) || 1;
  [low, high] = [low >= 0 ? Math.max(0, low - margin) : low - margin, high + margin];
  const broken = limit > FAR_LIMIT_RATIO * high;
  return { low, high: limit && !broken ? Math.max(limit, high) : high, broken };
}

function legend(areas, lines) {
  return h("div.legend",
    areas.map(({ name, ink }, index) => h("span", h("i", { class: index % 2 && "hatched", style: `background-color: var(--${ink})` }), name)),
    lines.map(({ name, ink, dash = "solid" }) => h("span", h("i.line", { style: `border-top: 2px ${dash} var(--${ink})` }), name)));
}

// `unit` is the name of a figure. Areas and lines are { name, values, ink }; a line may have a `dash`.
// The first line's latest value is written beside it.
export function chart({ name, unit, grid, height = 96, fromZero = true, axis, zoom, limit, projection, top, ...series }) {
  const [areas, lines] = [series.areas ?? [], series.lines ?? []].map((all) => all.filter((each) => each && hasData(each.values)));
  if (!areas.length && !lines.length) return null;
  const { low, high, broken } = range({ areas, lines, limit, fromZero, top });
  const ceiling = TOP + (broken ? BREAK : 0);
  const y = (value) => height - BOTTOM - ((value - low) / (high - low)) * (height - BOTTOM - ceiling);
  const latest = areas.length ? null : lastKnown(lines[0].values.slice(-LATEST));

  function draw(context, frame) {
    // The limit has the top label to itself.
    drawScale(context, frame, y, unit, low, limit && !broken ? low + (high - low) * 0.85 : high);
    drawAreas(context, frame, y, areas);
    for (const line of lines.toReversed()) drawLine(context, frame, y, line);
    const projected = hasData(projection?.values) ? projection : null;
    if (limit) drawLimit(context, frame, y, { limit, projection: projected }, broken);
    if (known(latest) && !(limit && projected)) {
      const at = limit ? Math.max(y(latest), (broken ? TOP : y(limit)) + 13) : y(latest);
      label(context, figure(unit, latest), frame.right + 8, at, { ink: "text", bold: true, maxWidth: frame.width - frame.right - 10 });
    }
  }

  const describe = (column) => [...areas, ...lines].map((each) => `${each.name}: ${figure(unit, each.values[column])}`);
  const spoken = [...areas, ...lines].map((each) => `${each.name} ${figure(unit, lastKnown(each.values))}`).join(", ");
  return h("figure.chart", { "data-key": series.key ?? name },
    h("figcaption", h("h3", name), areas.length + lines.length > 1 && legend(areas, lines)),
    timeCanvas({ name: `${name}. Latest: ${spoken}.`, grid, height, axis, zoom, draw, describe }));
}
