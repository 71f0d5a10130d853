// Formatting numbers with their units.

export const known = (value) => value !== null && value !== undefined;
export const count = (value) => value.toLocaleString("en");

// Creating a formatter costs far more than using one, and a page of charts has hundreds of labels.
const numberFormats = new Map();

export function number(value, digits = 3) {
  if (value && Math.abs(value) < 1e-4) return value.toExponential(1);
  const options = Math.abs(value) >= 10 ** (digits - 1) ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: digits };
  const key = JSON.stringify(options);
  if (!numberFormats.has(key)) numberFormats.set(key, new Intl.NumberFormat("en", options));
  return numberFormats.get(key).format(value);
}

// A figure uses the first row whose suffix ends its name. Units are listed from the largest, each as
// [symbol, size, the smallest number that is shown in this unit (default 1)].
const UNITS = [
  ["bytes_per_s", [["GB/s", 1e9], ["MB/s", 1e6], ["kB/s", 1e3], ["B/s", 1]]],
  ["_per_s", [["/s", 1]]],
  ["_bytes", [["TB", 1e12], ["GB", 1e9], ["MB", 1e6], ["kB", 1e3], ["B", 1]]],
  ["_s", [["days", 86400, 2], ["h", 3600, 1.5], ["min", 60, 1.5], ["s", 1], ["ms", 1e-3], ["µs", 1e-6]]],
  ["_us", [["s", 1e6], ["ms", 1e3], ["µs", 1]]],
  ["_hz", [["MHz", 1e6]]],
  ["_ratio", [["%", 0.01]]],
  ["_celsius", [["°C", 1]]],
  ["_watts", [["W", 1]]],
];

export function unitOf(name, value) {
  const units = UNITS.find(([suffix]) => name.endsWith(suffix))?.[1] ?? [["", 1]];
  return units.find(([, scale, least = 1]) => Math.abs(value || 1) >= scale * least) ?? units.at(-1);
}

export const inUnit = (value, [symbol, scale], digits) => `${number(value / scale, digits)}${/^(%|\/s|)$/.test(symbol) ? "" : " "}${symbol}`;
export const percent = (ratio) => `${+(ratio * 100).toFixed(Math.abs(ratio) < 0.1 ? 1 : 0)}%`;

// quantity("peak_bytes", 2.5e9) is "2.5 GB".
export const quantity = (name, value) => (name.endsWith("_ratio") ? percent(value) : inUnit(value, unitOf(name, value)));
export const size = (bytes) => quantity("_bytes", bytes);
