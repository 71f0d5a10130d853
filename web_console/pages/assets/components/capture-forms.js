// The forms that order a capture, fetch a past flame graph, or upload traces. The URL's query can prefill them.

import { go, to } from "../lib/address.js";
import { getCached, route, send } from "../lib/api.js";
import { h } from "../shared/dom.js";
import { field, form, prose, select } from "./parts.js";

const DUMP = { name: "dump", label: "Stack dump", hint: "Where each rank hangs" };
const WINDOWS = [[60, "1 minute"], [300, "5 minutes"], [900, "15 minutes"], [1800, "30 minutes"]];
const MAX_RANKS = 4096;

// The capture types come from the server. A page must await `loadTypes` before it uses `FORMS` or `typesText`.
let types = [];
export async function loadTypes() {
  ({ types } = await getCached(0, "captures/types"));
}

// Turns "0, 4-7" into [0, 4, 5, 6, 7].
function parseRanks(text) {
  return text.replace(/\s*[-–]\s*/g, "-").split(/[\s,]+/).filter(Boolean).flatMap((part) => {
    const [, first, last = first] = part.match(/^(\d+)(?:-(\d+))?$/) ?? [];
    const length = last - first + 1;
    if (!(length >= 1 && length <= MAX_RANKS)) throw new Error(`“${part}” is not a rank, or a range such as 4-7.`);
    return Array.from({ length }, (_, index) => Number(first) + index);
  });
}

const numberIn = (data, name) => (data.get(name) ? Number(data.get(name)) : null);
const input = (name, properties) => h("input", { name, type: "text", autocomplete: "off", spellcheck: "false", ...properties });

function targetFields(query, jobs) {
  const named = jobs.find((job) => `job=${job.id}` === query.target);
  return [
    field("PID, pod, node or job", input("target", { required: true, value: query.target, list: "jobs", placeholder: "4711, or a name" }), named && `This is ${named.name}.`),
    h("datalist", { id: "jobs" }, [...new Set(jobs.map((job) => job.name))].map((value) => h("option", { value, "data-key": value }))),
    h("div.pair", field("Ranks", input("ranks", { value: query.ranks, placeholder: "All, or 0,4-7" })), field("Node", input("node", { value: query.node, placeholder: "For a PID" }))),
  ];
}

async function order(data, query, request) {
  const target = { target: data.get("target").trim(), node: data.get("node").trim(), ranks: parseRanks(data.get("ranks")) };
  const anomaly_id = target.target === query.target ? query.anomaly : undefined;
  const capture = await send("POST", "captures", { ...target, anomaly_id, ...request });
  go(to("captures", capture.id));
}

function recordForm(query, jobs) {
  function submit(data) {
    const chosen = data.getAll("types");
    if (!chosen.length) throw new Error("Choose at least one type.");
    if (chosen.includes("dump") && chosen.length > 1) throw new Error("A stack dump cannot be combined with anything else: untick the other types.");
    const what = chosen.includes("dump") ? { dump: true } : { types: chosen, steps: numberIn(data, "steps"), seconds: numberIn(data, "seconds") };
    return order(data, query, { ...what, note: data.get("note") });
  }
  const ticked = query.types?.split(",") ?? types.filter((type) => type.is_default).map((type) => type.name);
  return form("Start the capture", submit,
    targetFields(query, jobs),
    h("fieldset", h("legend", "Types"), [...types, DUMP].map(({ name: value, label, hint }) => h("label.tick", h("input", { type: "checkbox", name: "types", value, checked: ticked.includes(value) }), h("span", label, h("small", hint))))),
    h("div.pair", field("Steps", input("steps", { type: "number", min: 1, placeholder: 10 })), field("Seconds", input("seconds", { type: "number", min: 0, step: "any", placeholder: 10 }))),
    field("Note", input("note", { placeholder: "Optional" })));
}

function pastForm(query, jobs) {
  const submit = (data) => order(data, query, { past_s: numberIn(data, "past_s"), until: data.get("until") ? new Date(data.get("until")) : null });
  return form("Fetch the flame graph", submit,
    h("p.dim", prose("Agents keep recent stacks of jobs whose profiling mode is `continuous`. Nothing new is recorded.")),
    targetFields(query, jobs),
    field("Length", select({ name: "past_s" }, WINDOWS, 300)),
    field("Ending at", input("until", { type: "datetime-local" }), "If it is empty, the window ends now."));
}

function uploadForm() {
  async function submit(data, say) {
    const files = data.getAll("files");
    const { id } = await send("POST", "captures/uploads", { job: data.get("job").trim(), note: data.get("note") });
    try {
      for (const [index, file] of files.entries()) {
        say(`Uploading ${index + 1} of ${files.length}…`);
        await send("PUT", route`captures/${id}/files/${file.name}`, file);
      }
      say("Reading the files…");
      await send("POST", `captures/${id}/finish`);
    } catch (error) {
      // Report the upload's error, even if the clean-up fails too.
      await send("DELETE", `captures/${id}`).catch(() => {});
      throw error;
    }
    go(to("captures", id));
  }
  return form("Upload", submit,
    field("Files", input("files", { type: "file", multiple: true, required: true }), "PyTorch profiler traces, memory snapshots or py-spy recordings; gzipped or not."),
    field("Job", input("job", { placeholder: "Optional" }), "Captures of one job share a baseline."),
    field("Note", input("note", { placeholder: "Optional" })));
}

export const FORMS = [["record", "Record", recordForm], ["past", "From the past", pastForm], ["upload", "Upload", uploadForm]];

export const typesText = ({ origin, request }) => {
  if (origin === "upload") return "Uploaded files";
  if (request.dump || request.past_s) return request.dump ? DUMP.label : "Past flame graph";
  return request.types.map((name) => types.find((type) => type.name === name)?.label ?? name).join(", ");
};

export const captureName = (capture) => capture.job || capture.request.target || capture.request.note || capture.id;
export const isFinished = (capture) => !["locating", "running"].includes(capture.state);
export const progressOf = ({ ranks }) => ranks.reduce((sum, rank) => sum + rank.progress_ratio, 0) / Math.max(1, ranks.length);
