// The time range of a page: `?last=SECONDS`, which moves with the present, or the fixed `?from=&to=`.

import { parseInteger } from "../lib/address.js";
import { clockTime } from "../lib/format.js";
import { segments } from "./parts.js";

export const TIME_RANGES = [["5 min", 300], ["15 min", 900], ["1 h", 3600], ["6 h", 21600], ["24 h", 86400]];
const DEFAULT_S = 900, MIN_S = 120, READING_S = 10;
// A larger timestamp is taken as milliseconds, which is what Grafana's links give.
const MAX_SECONDS = 1e10;

function parseTime(text) {
  const time = parseInteger(text);
  return time >= MAX_SECONDS ? Math.min(Math.floor(time / 1000), MAX_SECONDS - 1) : time;
}

// Data exists from `earliest_s` to `latest_s`. The result's `version` is a cache key for `getCached`: it changes with
// each new reading, until a minute after the end of the range.
export function chosenTimeRange(query, latest_s, earliest_s) {
  const end = Math.floor(latest_s / READING_S) * READING_S + READING_S - 1;
  const [from, to] = [parseTime(query.from), parseTime(query.to) ?? end], last = parseInteger(query.last);
  const fixed = from <= to;
  const length = last ?? Math.max(MIN_S, Math.min(DEFAULT_S, end - (earliest_s ?? 0)));
  const times = fixed ? { from, to } : { from: Math.max(0, end - length), to: end };
  const reset = { from: null, to: null };
  const controls = segments("Time", [
    ...TIME_RANGES.map(([label, seconds]) => [label, { ...reset, last: seconds }, !fixed && seconds === (last ?? length)]),
    ...(fixed ? [[`${clockTime(from)} to ${clockTime(to)} ×`, reset, true]] : []),
  ]);
  return { times, fixed, controls, version: Math.min(end, times.to + 6 * READING_S) };
}
