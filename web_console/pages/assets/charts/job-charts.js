// The charts of a job and one of its ranks. `series` holds the job's figures, and `own` holds the rank's.

import { known, seconds, title } from "../lib/format.js";
import { fillBox, label } from "../shared/canvas.js";
import { h } from "../shared/dom.js";
import { chart, hasData, lastKnown } from "./chart.js";
import { timeCanvas } from "./time-canvas.js";

// The memory pools. `used` lists a pool's figures in the order in which the memory detector prefers them.
export const POOLS = {
  gpu: { name: "GPU memory", used: ["gpu_memory_bytes", "gpu_reserved_bytes", "gpu_allocated_bytes"], limit: "gpu_memory_limit_bytes" },
  host: { name: "Host memory", used: ["host_memory_bytes"], limit: "host_memory_limit_bytes" },
  shared_memory: { name: "Shared memory", used: ["shared_memory_bytes"], limit: "shared_memory_limit_bytes" },
  cgroup: { name: "Container memory", used: ["cgroup_memory_bytes"], limit: "cgroup_memory_limit_bytes" },
};

export const rankLine = (rank, values) => ({ name: `Rank ${rank}`, values, colour: "accent" });
export const medianLine = (spread) => ({ name: "Median rank", values: spread?.median, colour: "dim", dash: "dashed" });

export function stepCharts(series, own, rank) {
  const { own_time_s: work, wait_time_s: wait } = series.spreads;
  const split = (working, waiting) => [{ name: "Own work", values: working, colour: "compute" }, { name: "Waiting", values: waiting, colour: "comm" }];
  const sums = (first, second) => (first ?? []).map((value, column) => value + (second?.[column] ?? 0));
  const top = Math.max(0, ...sums(work?.median, wait?.median), ...sums(own.own_time_s, own.wait_time_s), ...(work?.max ?? []));
  const shared = { unit: "_s", grid: series, top, height: 84 };
  const slowest = { name: "Slowest rank's own work", values: work?.max, colour: "text", dash: "dotted" };
  return [
    chart({ ...shared, name: "Step time of the median rank", areas: split(work?.median, wait?.median), lines: [slowest] })
      ?? chart({ ...shared, name: "Step time", lines: [{ name: "Step", values: series.figures.step_time_s, colour: "accent" }] }),
    chart({ ...shared, key: "rank's step", name: `Step time of rank ${rank}`, areas: split(own.own_time_s, own.wait_time_s) }),
  ];
}

// `growth` is the pool's memory growth anomaly, if there is one. `latest_s` is the time of the newest data.
export function memoryChart(pool, series, own, rank, growth, latest_s, options) {
  const used = POOLS[pool].used.find((name) => series.spreads[name]), spread = series.spreads[used];
  if (!used) return null;
  const grows = growth?.ranks.includes(rank) && hasData(own[used]), upToNow = series.times_s.at(-1) + 2 * series.interval_s >= latest_s;
  const left_s = growth?.state === "open" && upToNow ? growth.evidence.seconds_to_oom : null;
  return chart({
    name: POOLS[pool].name, unit: used, grid: series, height: 120, ...options,
    lines: [
      rankLine(rank, own[used]), medianLine(spread), { name: "Highest rank", values: spread.max, colour: "text", dash: "dotted" },
      used !== "gpu_allocated_bytes" && pool === "gpu" && { name: "Its live tensors", values: own.gpu_allocated_bytes, colour: "copy" },
    ],
    limit: lastKnown(own[POOLS[pool].limit]) ?? growth?.evidence.limit_bytes,
    projection: known(left_s) && { values: grows ? own[used] : spread.max, seconds: Math.max(0, left_s - Math.max(0, latest_s - seconds(growth.updated_at))) },
  });
}

export function figureChart(name, series, own, rank, options) {
  const fromZero = !/_celsius$|^loss$/.test(name);
  return chart({ name: title(name), unit: name, grid: series, height: 64, fromZero, lines: [rankLine(rank, own[name]), medianLine(series.spreads[name])], ...options });
}

const LANE = 17, MAX_LANES = 3;

// The time axis, with a bar above it for the duration of each anomaly.
export function anomalyLanes(grid, records, options) {
  const end = grid.times_s.at(-1) + grid.interval_s;
  const spans = records.filter((record) => record.started_at)
    .map((record) => ({ record, from: seconds(record.started_at), to: record.resolved_at ? seconds(record.resolved_at) : end }))
    .filter(({ from, to }) => from < end && to > grid.times_s[0]);
  const lanes = Math.min(MAX_LANES, spans.length);

  function draw(context, plot) {
    spans.slice(0, lanes).forEach(({ record, from, to }, lane) => {
      const [left, right] = [Math.max(plot.left, plot.x(from)), Math.min(plot.right, plot.x(to))];
      fillBox(context, record.state !== "open" ? "dim" : record.severity === "critical" ? "bad" : "warn", left, lane * LANE + 6, Math.max(2, right - left), 5);
      label(context, title(record.kind), plot.right + 8, lane * LANE + 9, { maxWidth: plot.width - plot.right - 10 });
    });
  }

  const during = (column) => spans.filter(({ from, to }) => from < grid.times_s[column] + grid.interval_s && to >= grid.times_s[column]);
  const describe = (column) => during(column).slice(0, 6).map(({ record }) => record.summary);
  return h("div.axis", { "data-key": "axis" }, timeCanvas({ name: "Time axis, with the job's anomalies", grid, height: Math.max(2, lanes * LANE), axis: true, draw, describe, ...options }));
}
