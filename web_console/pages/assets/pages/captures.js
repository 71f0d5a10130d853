// The list of stored captures, and the forms that start new ones.

import { FORMS, captureName, isFinished, loadTypes, progressOf, typesText } from "../components/capture-forms.js";
import { card, chip, columns, empty, filter, heading, link, paging, relativeTime, search, segments, status, table } from "../components/parts.js";
import { to } from "../lib/address.js";
import { list } from "../lib/api.js";
import { known, ranksText, size } from "../lib/format.js";
import { h, meter } from "../shared/dom.js";

const ORIGINS = [["", "Any origin"], ["user", "Ordered"], ["anomaly", "For an anomaly"], ["periodic", "Periodic"], ["upload", "Uploaded"]];

function describe(capture) {
  const ranks = capture.ranks.map((each) => each.rank).filter(known);
  return [
    link(to("captures", capture.id), captureName(capture)), capture.baseline && h("span.badge", "Baseline"),
    h("small", [typesText(capture), ranks.length && ranksText(ranks), capture.request.note].filter(Boolean).join(" · ")),
  ];
}

export default async function (_, query) {
  const page = paging(20), filters = { q: query.q, job: query.job, origin: query.origin };
  const [captures, jobs] = await Promise.all([list("captures", { ...filters, ...page.query }), list("jobs", { running: true, sort: "loss", limit: 50 }), loadTypes()]);
  const [chosen, , makeForm] = FORMS.find(([key]) => key === query.form) ?? FORMS[0];
  const rows = table(captures, (capture) => capture.id, [
    ["Capture", describe, "name"],
    ["State", (capture) => [status(capture.state), !isFinished(capture) && meter(progressOf(capture))]],
    ["By", (capture) => capture.ordered_by, "extra"],
    ["Size", (capture) => (capture.size_bytes ? size(capture.size_bytes) : "–"), "number extra"],
    ["Made", (capture) => relativeTime(capture.created_at), "number"],
  ]);
  const nothing = Object.values(filters).some(Boolean)
    ? empty("No capture matches", "Remove a filter, or start one with the form.")
    : empty("No captures yet", "A capture is a deep profile of a running job, which needs no restart. Start one with the form, or with `rankwatch capture PID`.");
  const content = [
    heading({ name: "Captures" }),
    columns(query.target ? "form first" : "body",
      card("Kept captures", { flush: true, controls: [chip("job"), search("Search captures"), filter("Origin", "origin", ORIGINS)] }, captures.length ? rows : nothing, page.links(captures)),
      card("New capture", {}, segments("Source", FORMS.map(([key, name]) => [name, { form: key }, key === chosen])), makeForm(query, jobs))),
  ];
  return { name: "Captures", content };
}
