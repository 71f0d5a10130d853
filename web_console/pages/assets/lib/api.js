// The client of the public HTTP API. The pages get their data from nowhere else.

import { ROOT, withQuery } from "./address.js";

export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const route = (parts, ...values) => String.raw(parts, ...values.map(encodeURIComponent));
export const apiUrl = (path, query) => new URL(withQuery(`api/v1/${path}`, query), ROOT).href;

// Without a timeout, a request that hangs would leave old figures on the screen with no warning.
const READ_TIMEOUT_MS = 30_000;
// `now` follows the server's clock. The Date header has whole seconds only, so a small skew is ignored.
const MIN_SKEW_S = 3;
let skew_s = 0;
export const now = () => Date.now() / 1000 + skew_s;

async function call(url, options) {
  const response = await fetch(url, { cache: "no-store", ...options }).catch(() => {
    throw new ApiError(0, "The console's server does not answer.");
  });
  const ahead_s = (Date.parse(response.headers.get("date")) - Date.now()) / 1000;
  skew_s = Math.abs(ahead_s) > MIN_SKEW_S ? ahead_s : 0;
  const body = await response.json().catch(() => null);
  if (!response.ok) throw new ApiError(response.status, body?.error?.message ?? `The server answered ${response.status}.`);
  return { body, total: Number(response.headers.get("x-total-count")) };
}

const read = (path, query) => call(apiUrl(path, query), { signal: AbortSignal.timeout(READ_TIMEOUT_MS) });

export const get = async (path, query) => (await read(path, query)).body;

// For requests that can take the server minutes, such as analysing a capture.
export const getWithoutTimeout = async (path, query) => (await call(apiUrl(path, query))).body;

// Returns one page of a list as an array. Its `total` property is the length of the whole list.
export async function list(path, query) {
  const { body, total } = await read(path, query);
  return Object.assign(body[path.split("/").at(-1)], { total });
}

const MAX_CACHED = 24;
const cache = new Map();

// For costly requests whose answers rarely change. The request is repeated only when `version` changes.
export function getCached(version, path, query) {
  const key = `${version} ${apiUrl(path, query)}`;
  const answer = cache.get(key) ?? get(path, query);
  answer.catch(() => cache.delete(key));
  cache.delete(key);
  cache.set(key, answer);
  if (cache.size > MAX_CACHED) cache.delete(cache.keys().next().value);
  return answer;
}

export async function send(method, path, body) {
  const asJson = body !== undefined && !(body instanceof Blob);
  const headers = asJson ? { "Content-Type": "application/json" } : {};
  return (await call(apiUrl(path), { method, headers, body: asJson ? JSON.stringify(body) : body })).body;
}
