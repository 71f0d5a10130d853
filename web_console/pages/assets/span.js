// The span of time that a page shows: `?last=SECONDS`, which follows the present, or `?from=&to=`.

import { parseInteger } from "./address.js";
import { clockTime } from "./format.js";
import { segments } from "./parts.js";

const CHOICES = [["5 min", 300], ["15 min", 900], ["1 h", 3600], ["6 h", 21600], ["24 h", 86400]];
const DEFAULT_S = 900, MIN_S = 120, READING_S = 10;
// Grafana's links give milliseconds.
const MAX_SECONDS = 1e10;

function parseTime(text) {
  const time = parseInteger(text);
  return time >= MAX_SECONDS ? Math.min(Math.floor(time / 1000), MAX_SECONDS - 1) : time;
}

// `latest_s` and `earliest_s` bound the data. The span moves once for each reading, and `version` with it.
export function chosenTimeRange(query, latest_s, earliest_s, default_s = DEFAULT_S) {
  const end = Math.floor(latest_s / READING_S) * READING_S + READING_S - 1;
  const [from, to] = [parseTime(query.from), parseTime(query.to) ?? end], last = parseInteger(query.last);
  const fixed = from <= to;
  const length = last ?? Math.max(MIN_S, Math.min(default_s, end - (earliest_s ?? 0)));
  const times = fixed ? { from, to } : { from: Math.max(0, end - length), to: end };
  const reset = { from: null, to: null };
  const controls = segments("Time", [
    ...CHOICES.map(([label, seconds]) => [label, { ...reset, last: seconds }, !fixed && seconds === (last ?? length)]),
    ...(fixed ? [[`${clockTime(from)} to ${clockTime(to)} ×`, reset, true]] : []),
  ]);
  return { times, fixed, controls, version: Math.min(end, times.to + 6 * READING_S) };
}
