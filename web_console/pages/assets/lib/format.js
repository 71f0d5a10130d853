// Formatting the API's figures, times and names. The helpers shared with reports are exported from here too.

import { count, inUnit, known, percent, quantity, unitOf } from "../shared/units.js";
import { now } from "./api.js";

export * from "../shared/units.js";

export const plural = (number, noun, nouns = `${noun}s`) => `${count(number)} ${number === 1 ? noun : nouns}`;

// NVML's clock throttle reasons, in the order of their bits.
const THROTTLES = ["Idle", "Clock setting", "Power cap", "Hardware slowdown", "Sync boost", "Thermal", "Thermal", "Power brake", "Display"];

export function figure(name, value) {
  if (!known(value)) return "–";
  if (typeof value !== "number") return typeof value === "object" ? JSON.stringify(value) : String(value);
  if (name === "seconds_to_oom") return duration(value);
  if (name === "gpu_throttle_reasons") return [...new Set(THROTTLES.filter((_, bit) => value & (1 << bit)))].join(", ") || "None";
  return /rank$|^seq$|^xid$/.test(name) ? String(value) : quantity(name, value);
}

export const duration = (seconds) => figure("_s", seconds);
export const signed = (ratio) => `${ratio < 0 ? "−" : "+"}${percent(Math.abs(ratio))}`;

const ACRONYMS = /\b(gpus?|cpu|nic|tcp|rtt|sm|ecc|oom|gc|gil|io|cuda|dram|uuid|pid|id|fp32)\b/g;
const TITLES = {
  own_time_s: "Own work", wait_time_s: "Waiting", seconds_to_oom: "Out of memory in", bytes_per_s: "Growth",
  allocated_bytes_per_s: "Growth of live tensors", step_share_ratio: "Share of a step lost", gpu_hours_lost: "GPU-hours lost",
  excess_s: "Extra time per step", excess_ratio: "Extra work", seq: "Collective number",
};

// Turns a name from the API, such as `gpu_sm_clock_hz`, into a title, such as "GPU SM clock".
export function title(name) {
  if (Object.hasOwn(TITLES, name)) return TITLES[name];
  const words = name.replace(/(_bytes)?(_per_s|_s|_us|_bytes|_hz|_ratio|_celsius|_watts|_total)$/, "").replaceAll("_", " ");
  const cased = words.replace(ACRONYMS, (word) => word.toUpperCase().replace("GPUS", "GPUs"))
    .replace("pcie", "PCIe").replace("nvlink", "NVLink").replace("cgroup", "container").replace("utilization", "utilisation");
  return cased.charAt(0).toUpperCase() + cased.slice(1);
}

export const seconds = (timestamp) => Date.parse(timestamp) / 1000;

export function clockTime(time_s, { withSeconds = true, withDay = false } = {}) {
  const time = new Date(time_s * 1000);
  const day = withDay || time.toDateString() !== new Date().toDateString() ? { month: "short", day: "numeric" } : {};
  return time.toLocaleString("en", { ...day, hour: "2-digit", minute: "2-digit", second: withSeconds ? "2-digit" : undefined, hourCycle: "h23" });
}

export function roughDuration(span_s) {
  const unit = unitOf("_s", Math.max(span_s, 1));
  const precision = unit[1] >= 3600 && span_s < 10 * unit[1] ? unit[1] / 10 : unit[1];
  return inUnit(Math.round(Math.max(span_s, 0) / precision) * precision, unit);
}

export function ago(timestamp) {
  const past_s = now() - seconds(timestamp);
  if (Math.abs(past_s) < 10) return "just now";
  return past_s > 0 ? `${roughDuration(past_s)} ago` : `in ${roughDuration(-past_s)}`;
}

// [0, 1, 2, 5] is "0–2, 5".
function rankRanges(ranks, most = 6) {
  const found = [];
  for (const rank of ranks.toSorted((a, b) => a - b)) {
    if (found.at(-1)?.[1] === rank - 1) found.at(-1)[1] = rank;
    else found.push([rank, rank]);
  }
  const shown = found.slice(0, most).map(([first, last]) => (first === last ? first : `${first}–${last}`));
  return shown.join(", ") + (found.length > most ? ", …" : "");
}

export const ranksText = (ranks) => `${ranks.length === 1 ? "Rank" : "Ranks"} ${rankRanges(ranks)}`;
