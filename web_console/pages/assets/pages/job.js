// The page of one job: a heat map of all ranks and the charts of one rank, on the same time axis.

import { chart } from "../charts/chart.js";
import { heatMap } from "../charts/heatmap.js";
import { POOLS, anomalyLanes, figureChart, memoryChart, stepCharts } from "../charts/job-charts.js";
import { action, card, columns, empty, facts, filter, heading, link, meta, paging, prose, relativeTime, segments, status, table, tiles } from "../components/parts.js";
import { anomalyList, gpuHours, missingSources, statusItem, worstFirst } from "../components/records.js";
import { chosenTimeRange } from "../components/time-range.js";
import { currentUrlWith, go, parseInteger, to } from "../lib/address.js";
import { ApiError, getCached, list, route } from "../lib/api.js";
import { count, duration, figure, known, number, percent, plural, seconds, title } from "../lib/format.js";
import { h } from "../shared/dom.js";

// The figures that the heat map can show, and for each whether a low value is the sign of a fault.
const LOW_IS_BAD = {
  own_time_s: false, gpu_memory_bytes: false, host_memory_bytes: false, gpu_temperature_celsius: false, gpu_sm_clock_hz: true,
  gpu_utilization_ratio: true, cpu_throttled_ratio: false, run_queue_ratio: false, data_wait_ratio: false, tcp_rtt_s: false,
};
// A figure goes into the first group whose pattern matches. The last group takes all others, including new figures.
const GROUPS = [
  ["gpu", "GPU", /^(gpu|cuda)_/], ["network", "Network", /^(tcp|nic|network)_/],
  ["phases", "Step phases", /^(data_wait|forward|backward|optimizer|gc_pause)_/], ["host", "CPU and container", /./],
];
const SHOWN_ELSEWHERE = /^(own_time_s|wait_time_s|loss)$|_limit_bytes$|^gpu_max_/;
const HEAT_ROWS = 64, SHOWN_RESOLVED = 5;

async function findJob(subject) {
  const path = location.pathname, [job] = await list("jobs", { job: subject, limit: 1 });
  if (!job) throw new ApiError(404, `No job of the last 7 days has the name or id “${subject}”.`);
  // Several jobs can have the same name. Put the id in the URL, so that a refresh shows the same job.
  if (job.id !== subject && location.pathname === path) history.replaceState(null, "", to("jobs", job.id) + location.search);
  return job;
}

// Reads the range of ranks that the heat map is zoomed to, such as `?ranks=64-127`.
function rankWindow(query, size) {
  const [first, last] = (query.ranks ?? "").split("-").map(parseInteger);
  return first <= last && last < size ? { first_rank: first, last_rank: last } : null;
}

function heatControls(names, shown, zoomed, rank, size) {
  const first = rank - (rank % HEAT_ROWS), last = Math.min(first + HEAT_ROWS, size) - 1;
  return [
    filter("Figure of the heat map", "figure", names.map((name) => [name, title(name)]), shown),
    size > HEAT_ROWS && h("a", { href: currentUrlWith({ ranks: zoomed ? null : `${first}-${last}` }) }, zoomed ? "Show all ranks" : `Zoom to ranks ${first}–${last}`),
  ];
}

function rankChooser(rank, size, node) {
  const onchange = ({ target }) => target.reportValidity() && go(currentUrlWith({ rank: target.value }));
  return h("div.chooser", h("label", "Rank", h("input", { type: "number", min: 0, max: size - 1, value: rank, onchange })), node && h("span.dim", "on ", link(to("nodes", node), node)));
}

function rankTable(ranks, rank, sort) {
  const has = (name) => ranks.some((each) => name in each.figures);
  const column = (name, kind) => has(name) && [
    h("a", { href: currentUrlWith({ sort: sort === `-${name}` ? name : `-${name}`, offset: null }) }, title(name), { [name]: " ↑", [`-${name}`]: " ↓" }[sort]),
    (each) => figure(name, each.figures[name]), kind,
  ];
  return table(ranks, (each) => each.rank, [
    ["Rank", (each) => link(currentUrlWith({ rank: each.rank }), `Rank ${each.rank}`), "tight"],
    ["Node", (each) => link(to("nodes", each.node), each.node), "name"],
    column("own_time_s", "number"), column("wait_time_s", "number extra"),
    column(has("gpu_memory_bytes") ? "gpu_memory_bytes" : "host_memory_bytes", "number extra"),
    column(has("gpu_temperature_celsius") ? "gpu_temperature_celsius" : "cpu_used_ratio", "number extra"),
  ], (each) => each.rank === rank);
}

function coverage(job, node) {
  const { timing, loss_judged, late_batches, missing_batches, dropped_events } = job.coverage;
  const fit = job.clocks.find((each) => each.node === node);
  const isListed = (warning) => job.missing.some(({ collector, detail }) => warning.endsWith(`${collector}: ${detail}`));
  return h("ul.rows",
    job.warnings.filter((warning) => !isListed(warning)).map((warning) => statusItem(warning, prose(warning))),
    missingSources(job.missing),
    h("li", { "data-key": "facts" }, facts([
      ["Timing", timing && title(timing)], ["Loss", loss_judged ? "Judged" : "Not seen, so NaN is not judged"],
      ["Late batches", count(late_batches)], ["Missing batches", count(missing_batches)], ["Dropped events", count(dropped_events)],
      job.clocks.length > 1 && fit && [`Clock of ${node}`, `${known(fit.error_s) ? `within ${duration(fit.error_s)}` : "not bounded"}, drifting ${number(fit.drift_ppm)} ppm`],
    ])));
}

function summaryTiles(job, size) {
  return tiles(
    ["Step time", duration(job.step_time_s), `${plural(job.steps, "step")} seen`],
    ["Ranks", count(size), `${count(job.coverage.ranks_reporting)} reporting${job.restarts ? `, ${plural(job.restarts, "restart")}` : ""}`],
    ["Losing now", `${number(job.gpus_losing, 2)} GPUs`, job.gpus_losing ? `${percent(job.gpus_losing / size)} of each step` : ""],
    ["GPU-hours lost", gpuHours(job.gpu_hours_lost), "to its anomalies"],
  );
}

async function timeline(job, query, timeRange, records, rank, size, examples) {
  const read = (path, more) => getCached(timeRange.version, route`jobs/${job.id}/` + path, { ...timeRange.times, ...more });
  const zoomed = rankWindow(query, size);
  const heatNames = Object.keys(LOW_IS_BAD).filter((name) => [query.figure, "own_time_s"].includes(name) || examples.some((each) => name in each.figures));
  const heatName = heatNames.includes(query.figure) ? query.figure : "own_time_s";
  const [map, { figures: own }] = await Promise.all([
    read("heatmap", { figure: heatName, keep: LOW_IS_BAD[heatName] ? "lowest" : "highest", rows: HEAT_ROWS, ...zoomed }),
    read(`ranks/${rank}/series`),
  ]);
  const growth = (pool) => records.find((record) => record.pool === pool);
  const pools = Object.keys(POOLS).filter((pool) => growth(pool) || ["gpu", "host"].includes(pool));
  const seen = (name) => name in own || examples.some((each) => name in each.figures);
  const memory = pools.map((pool) => POOLS[pool].used.find(seen)).filter(Boolean);
  const details = Map.groupBy(
    Object.keys(own).filter((name) => !SHOWN_ELSEWHERE.test(name) && !memory.includes(name)),
    (name) => GROUPS.find(([, , pattern]) => pattern.test(name))[0]);
  const groups = GROUPS.filter(([key]) => details.has(key)), usual = Object.keys(own).some((name) => name.startsWith("gpu_")) ? "gpu" : "host";
  const group = [query.group, usual, ...details.keys()].find((key) => details.has(key));
  const series = await read("series", { figure: ["own_time_s", "wait_time_s", "loss", ...memory, ...(details.get(group) ?? [])] });
  if (!Object.keys(series.spreads).length && !map.median.some(known)) {
    return empty("No figures for this time", "Ranks are read every 10 s, and their figures are kept for a day. Wait a moment, or choose another span.");
  }
  return [
    anomalyLanes(series, records),
    heatMap({ map, name: title(heatName), lowest: LOW_IS_BAD[heatName], selected: rank, controls: heatControls(heatNames, heatName, zoomed, rank, size) }),
    stepCharts(series, own, rank),
    pools.map((pool) => memoryChart(pool, series, own, rank, growth(pool), seconds(job.updated_at))),
    figureChart("loss", series, own, rank, { height: 84 }),
    job.clocks.length > 1 && chart({ name: "Clock error", unit: "_s", grid: series, height: 56, lines: [{ name: "Worst node", values: series.figures.clock_error_s, colour: "accent" }] }),
    group && h("div.controls.divider", { "data-key": "groups" }, h("h2", `Rank ${rank} in detail`),
      h("div.right", segments("Figures", groups.map(([key, name]) => [name, { group: key }, key === group])))),
    details.get(group)?.map((name) => figureChart(name, series, own, rank)),
    h("p.hint", { "data-key": "hint" }, "Click the heat map to choose a rank, and drag across a chart to zoom. With the keyboard: arrows, Enter and +.",
      !series.spreads.loss && prose(" Loss and step phases need the probe: `rankwatch run -- COMMAND`.")),
  ];
}

export default async function (subject, query) {
  const job = await findJob(subject), page = paging(10), sort = query.sort ?? "-own_time_s";
  const timeRange = chosenTimeRange(query, seconds(job.updated_at), job.series_since_s), at = timeRange.fixed ? timeRange.times.to : null;
  const [found, ranks] = await Promise.all([
    list("anomalies", { job: job.id, limit: 100 }),
    list(route`jobs/${job.id}/ranks`, { sort, at, ...page.query }),
  ]);
  const open = worstFirst(found.filter((each) => each.state === "open")), past = found.filter((each) => each.state !== "open");
  const size = job.world_size ?? Math.max(1, ranks.total);
  const culprit = open.toSorted((a, b) => (b.evidence.step_share_ratio ?? 0) - (a.evidence.step_share_ratio ?? 0)).find((each) => each.ranks.length);
  const asked = parseInteger(query.rank), rank = asked < (job.world_size ?? 2 ** 20) ? asked : culprit?.ranks[0] ?? 0;
  const [charts, [chosen]] = await Promise.all([
    timeline(job, query, timeRange, [...open, ...past], rank, size, ranks),
    list(route`jobs/${job.id}/ranks`, { rank, at }),
  ]);
  const running = !["ended", "lost"].includes(job.state), name = job.name || job.id;
  const content = [
    heading({
      trail: link("./", "Fleet"), name, beside: status(job.state),
      below: meta(...Object.entries(job.labels).map(([key, value]) => `${title(key)} ${value}`), ["Updated ", relativeTime(job.updated_at)]),
      actions: [running && action(to("captures", "", { target: `job=${job.id}`, ranks: rank }), `Capture rank ${rank}`), action(to("captures", "", { job: job.id }), "Its captures"), action(to("silences", "", { job: job.name }), "Silence")],
    }),
    summaryTiles(job, size),
    open.length > 0 && card("Open anomalies", { flush: true }, anomalyList(open, { withJob: false })),
    card("Timeline", { controls: [rankChooser(rank, size, chosen?.node), timeRange.controls] }, charts),
    columns("details", [
      card("Ranks", { flush: true }, ranks.length ? rankTable(ranks, rank, sort) : empty("No reading of its ranks", "They are read every 10 s while the job runs."), page.links(ranks)),
      past.length > 0 && card("Resolved anomalies", { flush: true, controls: link(to("anomalies", "", { job: job.id }), "All") }, anomalyList(past.slice(0, SHOWN_RESOLVED), { withJob: false })),
    ], card("What is seen", { flush: true }, coverage(job, chosen?.node))),
  ];
  return { name, content };
}
