// The page of one anomaly: its summary, evidence, advice and history.

import { chain, comparisons, culpritOf, overTime } from "../charts/evidence.js";
import { loadTypes, typesText } from "../components/capture-forms.js";
import { action, adviceList, card, columns, facts, figureFacts, frameText, heading, link, meta, prose, relativeTime, stack, status } from "../components/parts.js";
import { badges, getKinds, jobLink } from "../components/records.js";
import { to } from "../lib/address.js";
import { apiUrl, get, getCached, list, route } from "../lib/api.js";
import { clockTime, known, plural, ranksText, roughDuration, seconds, title } from "../lib/format.js";
import { h } from "../shared/dom.js";

const DIAGNOSIS = { running: "Capturing", done: "Found", inconclusive: "Inconclusive", failed: "Failed" };
// By the diagnosis method of the anomaly's kind: the capture type to offer, and the report view to open.
const CAPTURE_TYPES = { memory: "memory", stack_dump: "dump", network: "network" };
const REPORT_VIEWS = { memory: "#memory", stack_dump: "#cpu" };
const MAX_CAPTURED = 8;

function rootCause({ state, summary, location, stack: frames, groups, advice, capture_id, ranks, peers }, captures, method) {
  // Captures are deleted sooner than anomalies, so this one may be gone.
  const kept = captures.some((capture) => capture.id === capture_id);
  const controls = [
    status(state, DIAGNOSIS[state]),
    kept && link(to("captures", capture_id), "Capture"),
    kept && ["done", "inconclusive"].includes(state) && h("a.button.primary", { href: apiUrl(route`captures/${capture_id}/report`) + (REPORT_VIEWS[method] ?? "") }, "Open the report"),
  ];
  return card("Root cause", { controls },
    h("p.lead", prose(summary || "The culprit is being captured.")),
    location && h("p.location", h("code", frameText(location))),
    groups.map((group, index) => h("details", { open: index === 0, "data-key": index },
      h("summary", h("b", ranksText(group.ranks)), group.count > 1 ? ` (${plural(group.count, "rank")}) ` : " ", group.location && h("code", frameText(group.location))),
      stack(group.stack, group.location))),
    !groups.length && frames.length > 1 && h("details", h("summary", "Stack"), stack(frames, location)),
    advice.length > 0 && adviceList(advice),
    ranks.length > 0 && h("p.hint", `${ranksText(ranks)} captured${peers.length ? `, beside healthy ${ranksText(peers).toLowerCase()}` : ""}.`));
}

function raised({ exception, message, location, function: name }) {
  return card("Exception", {}, h("p.lead", exception), message && h("pre.stack", message),
    location && h("p.location", h("code", name ? `${location} in ${name}` : location)));
}

const CHANGES = {
  state: (record) => (record.state !== "open" ? `Resolved: ${title(record.reason ?? "resolved").toLowerCase()}` : record.revision > 1 ? "Came back" : `Detected, as ${record.severity}`),
  kind: (record) => `Now taken for: ${title(record.kind)}`,
  cause: (record) => `Cause: ${title(record.cause)}`,
  severity: (record) => `Severity: ${record.severity}`,
  culprits: (record) => `Culprits: ${record.ranks.length ? ranksText(record.ranks) : record.nodes.join(", ") || "none"}`,
  diagnosis: (record) => `Root cause: ${(DIAGNOSIS[record.diagnosis?.state] ?? "unknown").toLowerCase()}`,
  silence: (record) => (record.silence ? `Silenced by ${record.silence.author}` : "No longer silenced"),
};

function history(record, revisions) {
  const entry = (key, timestamp, text) => h("li", { "data-key": key }, h("time", { datetime: timestamp }, clockTime(seconds(timestamp))), h("span", text));
  const described = (each) => each.changes.map((change) => (Object.hasOwn(CHANGES, change) ? CHANGES[change](each) : title(change))).join(". ");
  return h("ol.history",
    record.started_at && entry("began", record.started_at, "Began"),
    revisions.filter((each) => each.changes.length).map((each) => entry(each.revision, each.updated_at, described(each))),
    !record.changes.length && entry("latest", record.updated_at, "Latest figures"));
}

function captureAddress(record, method) {
  const ranks = method === "stack_dump" ? null : record.ranks.slice(0, MAX_CAPTURED).join(",");
  return to("captures", "", { target: `job=${record.job_id}`, ranks, types: CAPTURE_TYPES[method], anomaly: record.id });
}

export default async function (id) {
  const record = await get(route`anomalies/${id}`);
  const [{ revisions }, { times, charts }, captures, kinds] = await Promise.all([
    getCached(record.revision, route`anomalies/${id}/revisions`),
    overTime(record),
    list("captures", { anomaly_id: id, limit: 20 }),
    getKinds(),
    loadTypes(),
  ]);
  const method = kinds.find((kind) => kind.name === record.kind)?.diagnosis_method;
  const { silence, diagnosis, evidence: { not_seen, exception, message, location, function: _, ...figures } } = record;
  const canCapture = record.job_id && record.kind !== "crash" && record.kind !== "divergence", open = record.state === "open", rank = culpritOf(record);
  const lasted = record.resolved_at && record.started_at && `Lasted ${roughDuration(seconds(record.resolved_at) - seconds(record.started_at))}`;
  const pictures = [chain(record), comparisons(record), charts].flat(2).filter(Boolean);
  const content = [
    heading({
      trail: [link("anomalies", "Anomalies"), ` / ${title(record.kind)}`],
      name: h("span.sentence", prose(record.summary || title(record.kind))),
      below: meta(badges(record), jobLink(record), record.started_at && ["Began ", relativeTime(record.started_at)], record.reason && title(record.reason), lasted),
      actions: [
        times && action(to("jobs", record.job_id, { rank, ...(open ? {} : times) }), known(rank) ? `Rank ${rank} in the job` : "Open the job"),
        open && canCapture && action(captureAddress(record, method), "Capture"),
        open && !silence && action(to("silences", "", { anomaly: id }), "Silence"),
      ],
    }),
    silence && h("p.notice", { "data-key": "silence" }, link("silences", "Silenced"), ` by ${silence.author} until ${clockTime(seconds(silence.expires_at), { withSeconds: false })}: ${silence.reason}`),
    columns("body", [
      exception && raised(record.evidence),
      diagnosis && rootCause(diagnosis, captures, method),
      card("Evidence", {}, pictures.length ? pictures : h("p.dim", "There is nothing to draw: the figures are all that is known."), not_seen && h("p.hint", `Not seen: ${not_seen}`)),
    ], [
      card("What to do", {}, adviceList(record.advice.length ? record.advice : diagnosis?.advice ?? []), !diagnosis && open && canCapture
        && h("p.hint", prose("A capture finds the guilty line. With `--diagnose`, one is taken for each anomaly by itself."))),
      card("History", {}, history(record, revisions)),
      captures.length > 0 && card("Captures", { flush: true }, h("ul.rows", captures.map((capture) => h("li", { "data-key": capture.id },
        meta(link(to("captures", capture.id), typesText(capture)), status(capture.state), relativeTime(capture.created_at)))))),
      card("Figures", {}, figureFacts(figures), facts([...Object.entries(record.labels).map(([key, value]) => [title(key), value]), ["Id", record.id]])),
    ]),
  ];
  return { name: `${title(record.kind)}: ${record.job || record.nodes.join(", ")}`, content };
}
