// Charts of an anomaly's evidence: the culprit compared with its peers, and which ranks wait for it.

import { link, nodeLinks } from "../components/parts.js";
import { jobLink } from "../components/records.js";
import { to } from "../lib/address.js";
import { getCached, list, route } from "../lib/api.js";
import { count, duration, figure, known, percent, plural, ranksText, roughDuration, seconds, size, title } from "../lib/format.js";
import { h } from "../shared/dom.js";
import { chart } from "./chart.js";
import { POOLS, anomalyLanes, figureChart, medianLine, memoryChart, rankLine } from "./job-charts.js";

// An anomaly lists at most this many victims, so a full list may have been cut short.
const MAX_VICTIMS = 256;
// Charts include this much time before and after an incident, to show the normal level.
const CONTEXT_S = 300, LONGEST_S = 6 * 3600;
// By kind: what its named ranks are called, and the figures to draw. Kinds with `only` do not rest on step times.
const FIRST = { crash: "First to die", divergence: "First with it" };
const FIGURES = {
  gpu_fault: { names: ["gpu_temperature_celsius", "gpu_ecc_uncorrected_total"] },
  crash: { names: ["gpu_memory_bytes", "host_memory_bytes", "cgroup_memory_bytes"], only: true },
  divergence: { names: ["loss", "loss_not_finite_ratio"], only: true },
};

export const culpritOf = (record) => record.evidence.worst_rank ?? record.ranks[0];

// A bar chart. Each row is [label, [[value, CSS class, name], …], text]. All rows have the same scale.
function bars(name, rows, legend) {
  const most = Math.max(...rows.map(([, parts]) => parts.reduce((sum, [value]) => sum + Math.max(value, 0), 0)));
  return h("figure.bars", { "data-key": name },
    h("figcaption", h("h3", name), legend),
    rows.map(([label, parts, text]) => [
      h("span", label),
      h("div", parts.map(([value, kind, part]) => value > 0 && h("i", { class: kind, title: part, style: `width: ${(100 * value) / most}%` }))),
      h("b", text),
    ]));
}

function workBars({ evidence: { excess_s, excess_ratio, step_time_s, timing, peers } }, who) {
  if (!(excess_s > 0 && excess_ratio > 0) || timing === "enqueue") return null;
  const usual = excess_s / excess_ratio;
  const row = (label, own) => [label, [[own, "compute", "Own work"], [step_time_s - own, "comm hatched", "Waiting"]], duration(own)];
  const legend = h("div.legend", h("span", h("i.compute"), "Own work"), h("span", h("i.comm.hatched"), "Waiting"));
  return bars("In each step", [row(who, usual + excess_s), row(peers ? plural(peers, "peer") : "Peers", usual)], legend);
}

export function comparisons(record) {
  const { evidence } = record, who = record.ranks.length ? ranksText(record.ranks) : "Now";
  const pair = (name, first, second, other) => bars(title(name), [
    [first, [[evidence[name], "compute"]], figure(name, evidence[name])], [second, [[other, "idle"]], figure(name, other)],
  ]);
  const paired = Object.keys(evidence).flatMap((name) => [
    known(evidence[`peer_${name}`]) && pair(name, who, "Peers", evidence[`peer_${name}`]),
    known(evidence[`usual_${name}`]) && pair(name, "Now", "Usually", evidence[`usual_${name}`]),
  ]);
  const { used_bytes: used, limit_bytes: limit } = evidence;
  const memory = used && limit && bars(`${POOLS[record.pool]?.name ?? "Memory"} against its limit`, [
    [`Rank ${culpritOf(record)}`, [[used, "compute"], [limit - used, "idle"]], `${size(used)} of ${size(limit)}`],
  ]);
  return [workBars(record, who), paired, memory];
}

function outcome({ kind, evidence }) {
  if (kind === "hang") return known(evidence.stalled_s) ? `Stopped for ${roughDuration(evidence.stalled_s)}` : "Stopped";
  if (kind === "crash") return evidence.crashes > 1 ? `Crashed ${count(evidence.crashes)} times` : "Crashed";
  if (kind === "divergence") return "Not learning";
  if (known(evidence.seconds_to_oom)) return `Out of memory in ${roughDuration(evidence.seconds_to_oom)}`;
  if (known(evidence.job_slowdown_ratio)) return `${percent(evidence.job_slowdown_ratio)} slower`;
  return "At risk";
}

export function chain(record) {
  const { ranks, nodes, victims, evidence } = record;
  const step = (role, main, note, kind) => h("li", { class: kind, "data-key": role }, h("small", role), h("b", main), note && h("span", note));
  const waiting = evidence.waiting_ranks ?? victims.length, cut = !evidence.waiting_ranks && victims.length >= MAX_VICTIMS;
  const named = ranks.length ? link(to("jobs", record.job_id, { rank: culpritOf(record) }), ranksText(ranks)) : nodeLinks(nodes);
  const [one, many] = record.kind === "crash" ? ["other rank", "other ranks"] : ["rank waits", "ranks wait"];
  const steps = [
    record.cause !== "unknown" && step("Cause", title(record.cause), known(evidence.xid) ? `Xid ${evidence.xid}` : record.labels.gpu_index && `GPU ${record.labels.gpu_index}`),
    (ranks.length > 0 || nodes.length > 0) && step(FIRST[record.kind] ?? "Culprit", named, ranks.length > 0 && nodes.length > 0 && ["on ", nodeLinks(nodes)], "culprit"),
    victims.length > 0 && step("Victims", `${count(waiting)}${cut ? "+" : ""} ${waiting === 1 ? one : many}`, ranksText(victims) + (cut ? ", …" : "")),
    record.job_id && step("Job", outcome(record), jobLink(record)),
  ].filter(Boolean);
  return steps.length > 1 && h("ol.chain", { "data-key": "chain", "aria-label": "From the cause to the job" }, steps);
}

// Returns the charts and their time range, or an empty object if the job is no longer in the history.
export async function overTime(record) {
  const [job] = record.job_id && record.started_at ? await list("jobs", { job: record.job_id, limit: 1 }) : [];
  if (!job) return {};
  const latest_s = seconds(job.updated_at), rank = culpritOf(record);
  const end = Math.floor(Math.min(latest_s, record.resolved_at ? seconds(record.resolved_at) + CONTEXT_S : Infinity) / 10) * 10 + 9;
  const from = Math.max(seconds(record.started_at) - CONTEXT_S, end - LONGEST_S, job.series_since_s ?? 0);
  const times = { from: Math.floor(Math.max(0, Math.min(from, end - 60))), to: end };
  const causes = Object.keys(record.evidence).filter((name) => `peer_${name}` in record.evidence);
  const { names: ofKind = [], only } = FIGURES[record.kind] ?? {};
  causes.push(...ofKind);
  const pool = POOLS[record.pool], names = pool ? [...pool.used, pool.limit] : ["own_time_s", ...causes];
  const read = (path) => getCached(end, route`jobs/${job.id}/` + path, { ...times, figure: names });
  const [series, own] = await Promise.all([read("series"), known(rank) ? read(`ranks/${rank}/series`).then((each) => each.figures) : {}]);
  const options = { zoom: false }, timed = { ...options, unit: "_s", grid: series, height: 130 }, spread = series.spreads.own_time_s;
  const charts = (pool ? [memoryChart(record.pool, series, own, rank, record, latest_s, { ...options, height: 170 })] : [
    !only && (known(rank)
      ? chart({ ...timed, name: "Own work in each step", lines: [rankLine(rank, own.own_time_s), medianLine(spread)] })
      : chart({ ...timed, name: "Step time", lines: [{ name: "Step", values: series.figures.step_time_s, colour: "accent" }, { ...medianLine(spread), name: "Median rank's own work" }] })),
    ...causes.map((name) => figureChart(name, series, own, rank, options)),
  ]).filter(Boolean);
  return { times, charts: charts.length > 0 && [charts, anomalyLanes(series, [record], options)] };
}
