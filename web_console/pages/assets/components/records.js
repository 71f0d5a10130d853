// The lists of anomalies and of missing data that several pages show.

import { to } from "../lib/address.js";
import { getCached } from "../lib/api.js";
import { count, number, plural, title } from "../lib/format.js";
import { h } from "../shared/dom.js";
import { frameText, link, meta, nodeLinks, prose, relativeTime, status, wordOptions } from "./parts.js";

export const SEVERITIES = ["critical", "warning", "info"];

// The kinds of anomaly come from the server, so that a new kind needs no change here.
export const getKinds = async () => (await getCached(0, "anomalies/kinds")).kinds;
export const kindOptions = (any, kinds) => wordOptions(any, kinds.map((kind) => kind.name));

export const gpuHours = (hours) => (hours >= 0.01 ? number(hours, 2) : hours ? "<0.01" : "–");
export const jobLink = (record, query) => record.job_id && link(to("jobs", record.job_id, query), record.job || record.job_id);

export function worstFirst(records) {
  const weight = (record) => [Boolean(record.silence), SEVERITIES.indexOf(record.severity)];
  const order = (a, b) => weight(a)[0] - weight(b)[0] || weight(a)[1] - weight(b)[1] || b.started_at?.localeCompare(a.started_at) || a.id.localeCompare(b.id);
  return records.toSorted(order);
}

export function badges(record) {
  return [
    record.state === "open" ? status(record.severity) : status("resolved"),
    record.silence && h("span.badge", { title: record.silence.reason }, "Silenced"),
  ];
}

export function anomalyList(records, { withJob = true } = {}) {
  return h("ul.rows.anomalies", { "data-key": "anomalies" }, records.map((record) => h("li", { "data-key": record.id },
    h("div.badges", badges(record)),
    h("div",
      h("a.verdict", { href: to("anomalies", record.id) }, prose(record.summary || title(record.kind))),
      record.diagnosis?.location && h("p", h("code", frameText(record.diagnosis.location))),
      meta(
        title(record.kind), record.cause !== "unknown" && title(record.cause), withJob && jobLink(record),
        record.resolved_at ? [`${title(record.reason ?? "resolved")} `, relativeTime(record.resolved_at)] : record.started_at && ["Began ", relativeTime(record.started_at)],
        record.evidence.gpu_hours_lost >= 0.01 && `${gpuHours(record.evidence.gpu_hours_lost)} GPU-hours lost`,
      )))));
}

export const statusItem = (key, badge, ...lines) => h("li", { "data-key": key }, h("p", badge), lines.map((line) => line && h("p.dim", line)));

export function missingSources(sources) {
  return sources.map(({ collector, state, detail, nodes }) => statusItem(
    `${collector} ${detail}`, status(state, `${collector}: ${state}`), prose(detail),
    [nodes.length > 3 ? `On ${plural(nodes.length, "node")}: ` : "On ", nodeLinks(nodes)],
  ));
}

export const tally = (counts, words = Object.keys(counts)) => words.filter((word) => counts[word])
  .map((word) => `${count(counts[word])} ${title(word).replace(/^[A-Z](?=[a-z])/, (first) => first.toLowerCase())}`).join(", ");
export const severityTally = (counts) => tally(counts, SEVERITIES);
