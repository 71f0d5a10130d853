// The public HTTP API. The pages use nothing else.

import { ROOT, withQuery } from "./address.js";

export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const route = (parts, ...values) => String.raw(parts, ...values.map(encodeURIComponent));
export const apiUrl = (path, query) => new URL(withQuery(`api/v1/${path}`, query), ROOT).href;

// A read that hangs must not leave old figures looking live.
const READ_TIMEOUT_MS = 30_000;
// Only a clock that is plainly off is corrected, since the header is in whole seconds.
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

// For what the server may need minutes to work out.
export const getWithoutTimeout = async (path, query) => (await call(apiUrl(path, query))).body;

// One page of a list, as an array that has the whole list's length in `total`.
export async function list(path, query) {
  const { body, total } = await read(path, query);
  return Object.assign(body[path.split("/").at(-1)], { total });
}

const MAX_CACHED = 24;
const cache = new Map();

// For what is costly and changes seldom: it is asked for again only when `version` changes.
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
