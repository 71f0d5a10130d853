// Reading and changing the URL. It holds all the state of a page, so any view can be shared as a link.

const base = document.querySelector("base");
export const ROOT = new URL(new URL(base.href).pathname, location.origin);
// The server gave a base relative to the first page. Make it absolute, so that it stays right after navigation.
base.href = ROOT;

export function withQuery(path, values = {}) {
  const query = new URLSearchParams();
  for (const [name, value] of Object.entries(values)) {
    for (const each of [value ?? []].flat()) if (each !== "") query.append(name, each);
  }
  return query.size ? `${path}?${query}` : path;
}

// to("jobs", "abc", { rank: 3 }) is "jobs/abc?rank=3".
export const to = (page, subject, values) => withQuery(subject ? `${page}/${encodeURIComponent(subject)}` : page, values);

export const currentUrlWith = (changes) => withQuery(location.pathname, { ...currentQuery(), ...changes });
export const currentQuery = () => Object.fromEntries(new URLSearchParams(location.search));

export function go(address, { replace = false } = {}) {
  const url = new URL(address, ROOT);
  history[replace || url.href === location.href ? "replaceState" : "pushState"](null, "", url);
  refresh();
}

export const refresh = () => dispatchEvent(new Event("refresh"));

// Returns undefined if the text is not a number of zero or more. A fraction is rounded down.
export function parseInteger(text) {
  return /^\d{1,15}(\.\d+)?$/.test(text ?? "") ? Math.floor(Number(text)) : undefined;
}
