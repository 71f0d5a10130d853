// The page of one capture: its progress, findings and files, and its comparison with another capture.

import { captureName, isFinished, loadTypes, progressOf, typesText } from "../components/capture-forms.js";
import { button, card, columns, empty, facts, filter, findingList, frameText, heading, link, meta, paging, prose, relativeTime, status, table } from "../components/parts.js";
import { go, refresh, to } from "../lib/address.js";
import { apiUrl, get, getWithoutTimeout, list, route, send } from "../lib/api.js";
import { clockTime, duration, known, percent, plural, seconds, signed, size } from "../lib/format.js";
import { h, meter } from "../shared/dom.js";

const VERDICTS = { slower: "Steps are slower", faster: "Steps are faster", noise: "No change beyond noise", unproven: "Too few steps to tell" };
const COMPARED = [["step_median_us", "Median step", (us) => duration(us / 1e6)], ["step_p99_us", "p99 step", (us) => duration(us / 1e6)], ["utilization_ratio", "Utilisation", percent], ["peak_bytes", "Peak memory", size]];
const SHOWN_FINDINGS = 6, SHOWN_STACKS = 3, SHOWN_GROUPS = 8;

const isOwn = ({ file }) => !/(site|dist)-packages|\/lib\/python|^</.test(file);

// Analysing the files can take minutes. The page shows a placeholder, and is refreshed when the answer arrives.
const backgroundReads = new Map();
function readInBackground(path, query) {
  const key = apiUrl(path, query);
  if (!backgroundReads.has(key)) {
    backgroundReads.set(key, {});
    getWithoutTimeout(path, query).then((value) => ({ value }), (error) => ({ error })).then((outcome) => {
      backgroundReads.set(key, outcome);
      refresh();
    });
  }
  const { value, error } = backgroundReads.get(key);
  const retry = button("Try again", () => backgroundReads.delete(key));
  return { value, waiting: error ? [empty("The files could not be read", error.message), h("p.centred", retry)] : empty("Reading the files…") };
}

function findings(id) {
  const { value: analysis, waiting } = readInBackground(route`captures/${id}/analysis`);
  if (!analysis) return waiting;
  const growth = analysis.memory.flatMap((pool) => pool.growth).filter((each) => each.stack.length).sort((a, b) => b.bytes - a.bytes).slice(0, SHOWN_STACKS);
  const groups = (analysis.stack_groups ?? []).slice(0, SHOWN_GROUPS);
  return [
    groups.length > 0 && table(groups, (each) => groups.indexOf(each), [["Where each process stands", (each) => [each.stands_apart && h("span.badge", "Stands apart"), " ", each.summary], "name"]]),
    groups.length > 0 && h("p.hint", analysis.stack_conclusion),
    analysis.findings.length ? findingList(analysis.findings.slice(0, SHOWN_FINDINGS)) : !groups.length && empty("Nothing stands out", "The report has the timeline, the flame graphs and the rest."),
    growth.length > 0 && table(growth, (each) => growth.indexOf(each), [["Allocated and not freed", (each) => frameText(each.stack.find(isOwn) ?? each.stack[0]), "code"], ["Size", (each) => size(each.bytes), "number"]]),
    analysis.warnings.map((warning) => h("p.hint", prose(warning))),
  ];
}

function comparison(capture, others, base) {
  const name = (other) => `${other.baseline ? "Baseline: " : ""}${captureName(other)}, ${clockTime(seconds(other.created_at))}`;
  const controls = others.length > 0 && filter("Compare with", "base", [["none", "Choose a capture"], ...others.map((other) => [other.id, name(other)])], base ?? "none");
  if (!base) {
    const advice = others.length ? "Choose a capture to compare this one with. Its job's baseline is chosen by itself." : "Mark this one as the baseline, and later captures of its job are compared with it.";
    return card("Comparison", { flush: true, controls }, empty("Nothing to compare with", advice));
  }
  const { value, waiting } = readInBackground(route`captures/${capture.id}/comparison`, { base });
  if (!value) return card("Comparison", { flush: true, controls }, waiting);
  const { profiles: [before, after], changes: [change] } = value;
  const rows = COMPARED.filter(([key]) => known(before[key]) && known(after[key]));
  return card("Comparison", { flush: true, controls },
    h("div.controls", { "data-key": "verdict" }, change.verdict && status(change.verdict, VERDICTS[change.verdict]),
      h("div.right", h("a.button", { href: apiUrl(route`captures/${capture.id}/comparison/report`, { base }) }, "Open the comparison"))),
    rows.length > 0 && table(rows, ([key]) => key, [
      ["Figure", ([, label]) => label], ["Base", ([key, , show]) => show(before[key]), "number"], ["This", ([key, , show]) => show(after[key]), "number"],
      ["Change", ([key]) => (known(change.change_ratios[key]) ? signed(change.change_ratios[key]) : "–"), "number"],
    ]));
}

function processes(capture) {
  const page = paging(16), { offset, limit } = page.query;
  const shown = Object.assign(capture.ranks.slice(offset, offset + limit), { total: capture.ranks.length });
  const file = (rank, { name, size_bytes }) => h("small", { "data-key": name },
    h("a", { href: apiUrl(route`captures/${capture.id}/files/${rank.folder}/${name}`), download: name }, name), ` ${size(size_bytes)}`);
  if (!capture.ranks.length) return isFinished(capture) ? empty("No process was captured", "Check the target, and that an agent watches its node.") : empty("Looking for the target…");
  return [table(shown, (rank) => rank.folder, [
    ["Process", (rank) => [known(rank.rank) ? `Rank ${rank.rank}` : rank.folder, h("small", [rank.node, rank.pid && `PID ${rank.pid}`].filter(Boolean).join(", "))]],
    ["State", (rank) => [
      status(rank.state), rank.steps > 0 && h("span.dim", ` ${plural(rank.steps, "step")}`), rank.state === "recording" && meter(rank.progress_ratio),
      [rank.message, ...rank.notes].map((note) => note && h("small", prose(note))),
    ], "name"],
    ["Files", (rank) => rank.files.map((each) => file(rank, each)), "name"],
  ]), page.links(shown)];
}

function actions(capture, usable) {
  const path = route`captures/${capture.id}`;
  async function remove() {
    if (!confirm("Delete this capture and its files?")) return;
    await send("DELETE", path);
    go("captures");
  }
  if (!isFinished(capture)) return button("Cancel", () => send("POST", `${path}/cancel`));
  return [
    usable && [
      h("a.button.primary", { href: apiUrl(`${path}/report`) + (capture.request.past_s ? "#cpu" : "") }, capture.request.past_s ? "Open the flame graph" : "Open the report"),
      h("a.button", { href: apiUrl(`${path}/archive`), download: "" }, "Download all"),
      button(capture.baseline ? "Unmark as baseline" : "Mark as baseline", () => send(capture.baseline ? "DELETE" : "PUT", `${path}/baseline`)),
    ],
    button("Delete", remove),
  ];
}

const isUsable = (capture) => isFinished(capture) && capture.state !== "failed" && capture.ranks.some((rank) => rank.files.length);

export default async function (id, query) {
  const [capture] = await Promise.all([get(route`captures/${id}`), loadTypes()]), { request } = capture, usable = isUsable(capture);
  const found = usable ? await Promise.all([list("captures", { baseline: true, limit: 50 }), list("captures", { job: capture.job, limit: 30 })]) : [];
  const others = [...new Map(found.flat().map((other) => [other.id, other])).values()].filter((other) => other.id !== id && isUsable(other));
  const baseline = others.find((other) => other.baseline && other.job === capture.job && typesText(other) === typesText(capture));
  const content = [
    heading({
      trail: link("captures", "Captures"), name: captureName(capture), beside: [status(capture.state), capture.baseline && h("span.badge", "Baseline")],
      below: meta(typesText(capture), relativeTime(capture.created_at), request.note), actions: actions(capture, usable),
    }),
    !isFinished(capture) && h("progress", { value: progressOf(capture), "aria-label": "Progress" }),
    [capture.message, ...capture.warnings].map((message) => message && h("p.notice", prose(message))),
    columns("body", [
      usable && card("Findings", { flush: true }, findings(id)),
      usable && comparison(capture, others, query.base === "none" ? null : query.base ?? baseline?.id),
      card("Processes and files", { flush: true }, processes(capture)),
    ], card("Details", {}, facts([
      capture.job_id && ["Job", link(to("jobs", capture.job_id), capture.job || capture.job_id)],
      request.anomaly_id && ["Anomaly", link(to("anomalies", request.anomaly_id), request.anomaly_id)],
      [capture.origin === "upload" ? "Job" : "Target", request.target], ["Steps", request.steps], ["At most", request.seconds && duration(request.seconds)], ["Length", request.past_s && duration(request.past_s)],
      ["Ending at", request.until && clockTime(seconds(request.until))], ["By", capture.ordered_by], ["Size", capture.size_bytes ? size(capture.size_bytes) : null],
      ["Expires", capture.baseline ? "Never" : capture.expires_at && relativeTime(capture.expires_at)], ["Id", capture.id],
    ]))),
  ];
  return { name: `Capture of ${captureName(capture)}`, content, every_s: isFinished(capture) ? 10 : 1 };
}
