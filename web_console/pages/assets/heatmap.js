// Ranks over time, each against the median of its moment. One hue that deepens, so no colour vision is needed.

import { go, here } from "./address.js";
import { colour, label, rgb } from "./shared/canvas.js";
import { timeCanvas } from "./time-canvas.js";
import { h } from "./shared/dom.js";
import { count, figure, known, signed } from "./format.js";

const MAX_HEIGHT = 256, MAX_ROW = 26, LABEL = 15, MAX_CALLOUTS = 5, SHADES = 48;
// Full colour is between these shares beyond the median: noise stays pale, and one spike cannot wash out the rest.
const LEAST_FULL_RATIO = 0.25, MOST_FULL_RATIO = 0.5;
// A share of time, such as being throttled, matters only from some points above the median.
const LEAST_FULL_SHARE = 0.2;
// A rank is named once it has been this far towards full colour over its last few readings.
const CALLOUT_DEPTH = 0.35, RECENT = 6;

const middle = (values) => values.toSorted((a, b) => a - b)[values.length >> 1];

function depths(map, sign) {
  const beyond = map.values.map((row) => row.map((value, column) => (known(value) ? sign * (value - map.median[column]) : null)));
  const usual = Math.abs(middle(map.median.filter(known)) ?? 0), most = Math.max(0, ...beyond.map((row) => Math.max(...row)));
  const relative = usual ? Math.min(Math.max(most, LEAST_FULL_RATIO * usual), MOST_FULL_RATIO * usual) : most || 1;
  const full = map.figure.endsWith("_ratio") ? Math.max(relative, LEAST_FULL_SHARE) : relative;
  const fullText = usual && !map.figure.endsWith("_ratio") ? signed((sign * full) / usual) : `${sign > 0 ? "+" : "−"}${figure(map.figure, full)}`;
  return { fullText, depth: beyond.map((row) => row.map((value) => (known(value) ? Math.max(0, Math.min(1, value / full)) : null))) };
}

function against(map, row, column) {
  const [value, usual] = [map.values[row][column], map.median[column]];
  return usual && !map.figure.endsWith("_ratio") ? signed(value / usual - 1) : figure(map.figure, value);
}

// The ranks that stand out lately, each as { row, rank, text }.
function callouts(map, depth) {
  const recent = [...map.median.keys()].filter((column) => known(map.median[column])).slice(-RECENT);
  const found = depth.map((row, index) => {
    const deep = recent.filter((column) => row[column] >= CALLOUT_DEPTH);
    // In a row of many ranks, a different one each time is only noise.
    const [columns = []] = [...Map.groupBy(deep, (column) => map.ranks[index][column]).values()].sort((a, b) => b.length - a.length);
    const lasting = columns.length >= Math.min(2, recent.length) && columns.length > 0;
    return lasting && { row: index, rank: map.ranks[index][columns[0]], text: against(map, index, columns.at(-1)), weight: columns.reduce((sum, column) => sum + row[column], 0) };
  });
  return found.filter(Boolean).sort((a, b) => b.weight - a.weight).slice(0, MAX_CALLOUTS).sort((a, b) => a.row - b.row);
}

function ramp() {
  const stops = ["heat-0", "heat-1", "heat-2"].map((name) => rgb(colour(name)));
  const shades = Array.from({ length: SHADES + 1 }, (_, shade) => {
    const place = 2 * (shade / SHADES) ** 1.4, index = Math.min(1, Math.floor(place));
    return `rgb(${stops[index].map((part, channel) => Math.round(part + (stops[index + 1][channel] - part) * (place - index)))})`;
  });
  return (depth) => shades[Math.round(depth * SHADES)];
}

export function heatMap({ map, name, lowest, selected, controls }) {
  const rows = map.values.length, rowHeight = Math.min(MAX_ROW, Math.floor(MAX_HEIGHT / rows)), height = rows * rowHeight;
  const { depth, fullText } = depths(map, lowest ? -1 : 1), named = callouts(map, depth);
  const firstOf = (row) => map.first_rank + row * map.ranks_per_row;
  const centre = (row) => Math.max(7, Math.min(height - 7, (row + 0.5) * rowHeight));
  const selectedRow = selected >= map.first_rank && selected <= map.last_rank ? Math.floor((selected - map.first_rank) / map.ranks_per_row) : -1;

  function draw(context, frame) {
    const shade = ramp(), gap = rowHeight > 6 ? 1 : 0;
    depth.forEach((row, index) => row.forEach((value, column) => {
      if (!known(value)) return;
      const [left, right] = [column, column + 1].map((edge) => Math.round(frame.left + edge * frame.step));
      context.fillStyle = shade(value);
      context.fillRect(left, index * rowHeight, right - left - (frame.step > 12 ? gap : 0), rowHeight - gap);
    }));
    const every = rowHeight >= LABEL ? 1 : 2 ** Math.ceil(Math.log2((2 * LABEL) / rowHeight));
    for (let row = 0; row < rows; row += every) {
      const clear = selectedRow < 0 || Math.abs(centre(row) - centre(selectedRow)) >= LABEL - 2;
      if (clear) label(context, String(firstOf(row)), frame.left - 7, centre(row), { align: "right" });
    }
    if (selectedRow >= 0) label(context, `${selected} ▸`, frame.left - 3, centre(selectedRow), { align: "right", ink: "accent", bold: true });
    if (!map.median.some(known)) label(context, "Not measured in this time", (frame.left + frame.right) / 2, height / 2, { align: "center" });
    let free = 0;
    named.forEach(({ row, rank, text }, index) => {
      const y = Math.min(Math.max(centre(row), free), height - 7 - (named.length - 1 - index) * LABEL);
      free = y + LABEL;
      label(context, frame.narrow ? `◂ ${rank}` : `◂ Rank ${rank}  ${text}`, frame.right + 4, y, { ink: "text", bold: true, maxWidth: frame.width - frame.right - 6 });
    });
  }

  function describe(column, row) {
    if (!known(map.values[row][column])) return ["No data"];
    const last = Math.min(firstOf(row + 1) - 1, map.last_rank);
    return [
      `Rank ${map.ranks[row][column]}: ${figure(map.figure, map.values[row][column])} (${against(map, row, column)})`,
      `Median: ${figure(map.figure, map.median[column])}`,
      map.ranks_per_row > 1 && `The ${lowest ? "lowest" : "highest"} of ranks ${firstOf(row)}–${last}`,
    ];
  }

  function choose(column, row) {
    // A named rank is a thin target, so a click near its row means it.
    const near = named.find((each) => Math.abs(each.row - row) * rowHeight < LABEL / 2);
    go(here({ rank: near?.rank ?? (map.ranks[row][column] >= 0 ? map.ranks[row][column] : firstOf(row)) }));
  }

  const spoken = named.map(({ rank, text }) => `rank ${rank} ${text}`).join(", ") || "none";
  return h("figure.chart", { "data-key": "heat" },
    h("figcaption", h("h3", "Ranks"), controls,
      h("div.legend", map.ranks_per_row > 1 && h("span", `Each row shows the ${lowest ? "lowest" : "highest"} of ${count(map.ranks_per_row)} ranks`),
        h("span", "Median", h("i.ramp"), fullText))),
    timeCanvas({ name: `Heat map of ${name.toLowerCase()} by rank. Standing out: ${spoken}.`, grid: map, height, rows, draw, describe, choose }));
}
