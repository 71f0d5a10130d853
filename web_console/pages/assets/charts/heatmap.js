// A heat map of ranks over time. Each cell compares a rank with the median of all ranks at that time. The scale runs
// from pale to strong, so colour-blind readers can use it.

import { currentUrlWith, go } from "../lib/address.js";
import { count, figure, known, signed } from "../lib/format.js";
import { label, rgb, themeColour } from "../shared/canvas.js";
import { h } from "../shared/dom.js";
import { timeCanvas } from "./time-canvas.js";

const MAX_HEIGHT = 256, MAX_ROW = 26, LABEL = 15, MAX_OUTLIERS = 5, SHADES = 48;
// The strongest colour stands for the largest difference from the median, but kept between these ratios. So noise stays
// pale, and one spike does not make everything else pale.
const MIN_FULL_RATIO = 0.25, MAX_FULL_RATIO = 0.5;
// For a figure that is itself a ratio, such as time throttled, the strongest colour needs at least this difference.
const MIN_FULL_SHARE = 0.2;
// A rank gets a label if its colour reached this intensity (0 to 1) at least twice in the RECENT last readings.
const OUTLIER_INTENSITY = 0.35, RECENT = 6;

const median = (values) => values.toSorted((a, b) => a - b)[values.length >> 1];

function intensities(map, sign) {
  const beyond = map.values.map((row) => row.map((value, column) => (known(value) ? sign * (value - map.median[column]) : null)));
  const typical = Math.abs(median(map.median.filter(known)) ?? 0), most = Math.max(0, ...beyond.map((row) => Math.max(...row)));
  const relative = typical ? Math.min(Math.max(most, MIN_FULL_RATIO * typical), MAX_FULL_RATIO * typical) : most || 1;
  const full = map.figure.endsWith("_ratio") ? Math.max(relative, MIN_FULL_SHARE) : relative;
  const fullText = typical && !map.figure.endsWith("_ratio") ? signed((sign * full) / typical) : `${sign > 0 ? "+" : "−"}${figure(map.figure, full)}`;
  return { fullText, intensity: beyond.map((row) => row.map((value) => (known(value) ? Math.max(0, Math.min(1, value / full)) : null))) };
}

function versusMedian(map, row, column) {
  const [value, typical] = [map.values[row][column], map.median[column]];
  return typical && !map.figure.endsWith("_ratio") ? signed(value / typical - 1) : figure(map.figure, value);
}

// Returns the ranks that stand out in the latest readings, each as { row, rank, text }.
function findOutliers(map, intensity) {
  const recent = [...map.median.keys()].filter((column) => known(map.median[column])).slice(-RECENT);
  const found = intensity.map((row, index) => {
    const strong = recent.filter((column) => row[column] >= OUTLIER_INTENSITY);
    // A row can cover many ranks. It counts only if the same rank stands out repeatedly; otherwise it is noise.
    const [columns = []] = [...Map.groupBy(strong, (column) => map.ranks[index][column]).values()].sort((a, b) => b.length - a.length);
    const lasting = columns.length >= Math.min(2, recent.length) && columns.length > 0;
    return lasting && { row: index, rank: map.ranks[index][columns[0]], text: versusMedian(map, index, columns.at(-1)), weight: columns.reduce((sum, column) => sum + row[column], 0) };
  });
  return found.filter(Boolean).sort((a, b) => b.weight - a.weight).slice(0, MAX_OUTLIERS).sort((a, b) => a.row - b.row);
}

function colourScale() {
  const stops = ["heat-0", "heat-1", "heat-2"].map((name) => rgb(themeColour(name)));
  const shades = Array.from({ length: SHADES + 1 }, (_, shade) => {
    const place = 2 * (shade / SHADES) ** 1.4, index = Math.min(1, Math.floor(place));
    return `rgb(${stops[index].map((part, channel) => Math.round(part + (stops[index + 1][channel] - part) * (place - index)))})`;
  });
  return (intensity) => shades[Math.round(intensity * SHADES)];
}

export function heatMap({ map, name, lowest, selected, controls }) {
  const rows = map.values.length, rowHeight = Math.min(MAX_ROW, Math.floor(MAX_HEIGHT / rows)), height = rows * rowHeight;
  const { intensity, fullText } = intensities(map, lowest ? -1 : 1), outliers = findOutliers(map, intensity);
  const firstOf = (row) => map.first_rank + row * map.ranks_per_row;
  const centre = (row) => Math.max(7, Math.min(height - 7, (row + 0.5) * rowHeight));
  const selectedRow = selected >= map.first_rank && selected <= map.last_rank ? Math.floor((selected - map.first_rank) / map.ranks_per_row) : -1;

  function draw(context, plot) {
    const shade = colourScale(), gap = rowHeight > 6 ? 1 : 0;
    intensity.forEach((row, index) => row.forEach((value, column) => {
      if (!known(value)) return;
      const [left, right] = [column, column + 1].map((edge) => Math.round(plot.left + edge * plot.step));
      context.fillStyle = shade(value);
      context.fillRect(left, index * rowHeight, right - left - (plot.step > 12 ? gap : 0), rowHeight - gap);
    }));
    const every = rowHeight >= LABEL ? 1 : 2 ** Math.ceil(Math.log2((2 * LABEL) / rowHeight));
    for (let row = 0; row < rows; row += every) {
      const clear = selectedRow < 0 || Math.abs(centre(row) - centre(selectedRow)) >= LABEL - 2;
      if (clear) label(context, String(firstOf(row)), plot.left - 7, centre(row), { align: "right" });
    }
    if (selectedRow >= 0) label(context, `${selected} ▸`, plot.left - 3, centre(selectedRow), { align: "right", colour: "accent", bold: true });
    if (!map.median.some(known)) label(context, "Not measured in this time", (plot.left + plot.right) / 2, height / 2, { align: "center" });
    let free = 0;
    outliers.forEach(({ row, rank, text }, index) => {
      const y = Math.min(Math.max(centre(row), free), height - 7 - (outliers.length - 1 - index) * LABEL);
      free = y + LABEL;
      label(context, plot.narrow ? `◂ ${rank}` : `◂ Rank ${rank}  ${text}`, plot.right + 4, y, { colour: "text", bold: true, maxWidth: plot.width - plot.right - 6 });
    });
  }

  function describe(column, row) {
    if (!known(map.values[row][column])) return ["No data"];
    const last = Math.min(firstOf(row + 1) - 1, map.last_rank);
    return [
      `Rank ${map.ranks[row][column]}: ${figure(map.figure, map.values[row][column])} (${versusMedian(map, row, column)})`,
      `Median: ${figure(map.figure, map.median[column])}`,
      map.ranks_per_row > 1 && `The ${lowest ? "lowest" : "highest"} of ranks ${firstOf(row)}–${last}`,
    ];
  }

  function choose(column, row) {
    // A row can be too thin to hit, so a click near a labelled rank chooses that rank.
    const near = outliers.find((each) => Math.abs(each.row - row) * rowHeight < LABEL / 2);
    go(currentUrlWith({ rank: near?.rank ?? (map.ranks[row][column] >= 0 ? map.ranks[row][column] : firstOf(row)) }));
  }

  const altText = outliers.map(({ rank, text }) => `rank ${rank} ${text}`).join(", ") || "none";
  return h("figure.chart", { "data-key": "heat" },
    h("figcaption", h("h3", "Ranks"), controls,
      h("div.legend", map.ranks_per_row > 1 && h("span", `Each row shows the ${lowest ? "lowest" : "highest"} of ${count(map.ranks_per_row)} ranks`),
        h("span", "Median", h("i.ramp"), fullText))),
    timeCanvas({ name: `Heat map of ${name.toLowerCase()} by rank. Standing out: ${altText}.`, grid: map, height, rows, draw, describe, choose }));
}
