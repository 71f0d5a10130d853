// The list of the anomalies of the last 30 days.

import { card, chip, empty, filter, heading, paging, search, wordOptions } from "../components/parts.js";
import { SEVERITIES, anomalyList, getKinds, kindOptions, worstFirst } from "../components/records.js";
import { list } from "../lib/api.js";

export default async function (_, { q, state, kind, severity, job, node }) {
  const page = paging(50), filters = { q, state, kind, severity, job, node };
  const [records, kinds] = await Promise.all([list("anomalies", { ...filters, ...page.query }), getKinds()]);
  const controls = [
    chip("job"), chip("node"), search("Search anomalies"),
    filter("State", "state", wordOptions("Any state", ["open", "resolved"])),
    filter("Kind", "kind", kindOptions("Any kind", kinds)),
    filter("Severity", "severity", wordOptions("Any severity", SEVERITIES)),
  ];
  // The API's order changes when an open anomaly is revised, which is every minute. Sorting keeps the list still.
  const ordered = [...worstFirst(records.filter((each) => each.state === "open")), ...records.filter((each) => each.state !== "open")];
  const nothing = Object.values(filters).some(Boolean)
    ? empty("No anomaly matches", "Remove a filter, or change the search.")
    : empty("No anomalies", "Slow ranks, hangs, memory growth and hardware faults appear here as they are found.", "The Fleet page shows whether any data is missing.");
  const content = [
    heading({ name: "Anomalies" }),
    card("The last 30 days", { flush: true, controls }, records.length ? anomalyList(ordered) : nothing, page.links(records)),
  ];
  return { name: "Anomalies", content };
}
