// The list of silences, and the form that creates one.

import { button, card, columns, empty, field, filter, form, heading, link, paging, relativeTime, select, status, table, toast, wordOptions } from "../components/parts.js";
import { getKinds, kindOptions } from "../components/records.js";
import { go, to } from "../lib/address.js";
import { list, route, send } from "../lib/api.js";
import { title } from "../lib/format.js";
import { h } from "../shared/dom.js";

const HOUR_S = 3600, DAY_S = 86400;
const DURATIONS = [[HOUR_S / 2, "30 minutes"], [2 * HOUR_S, "2 hours"], [8 * HOUR_S, "8 hours"], [DAY_S, "1 day"], [3 * DAY_S, "3 days"], [7 * DAY_S, "1 week"], [30 * DAY_S, "30 days"]];

function covers({ job, node, kind, anomaly_id }) {
  return [
    job && h("div", "Job ", h("b", job)), node && h("div", "Node ", h("b", node)), kind && h("div", "Kind ", h("b", title(kind))),
    anomaly_id && h("div", "Anomaly ", link(to("anomalies", anomaly_id), anomaly_id)),
  ];
}

function ending(silence) {
  if (silence.state === "active") return [status("active"), h("small", "Expires ", relativeTime(silence.expires_at))];
  return [status(silence.state), h("small", relativeTime(silence.ended_at ?? silence.expires_at), silence.ended_by && ` by ${silence.ended_by}`)];
}

function newSilence(query, kinds) {
  async function submit(data, _, element) {
    const given = Object.fromEntries([...data].map(([name, value]) => [name, value.trim()]).filter(([, value]) => value));
    if (!(given.job || given.node || given.kind || given.anomaly_id)) throw new Error("Give a job, a node, a kind or an anomaly.");
    await send("POST", "silences", { ...given, duration_s: Number(given.duration_s) });
    element.reset();
    go("silences", { replace: true });
    toast("Silenced.");
  }
  const input = (name, value, placeholder, required) => h("input", { type: "text", name, value, placeholder, required, autocomplete: "off" });
  return form("Silence", submit,
    h("p.dim", "It covers the anomalies that match all that you fill in. They stay listed, and raise no alert, webhook or automatic capture."),
    h("div.pair", field("Job", input("job", query.job, "team-a/*")), field("Node", input("node", query.node, "gpu-1*"))),
    h("div.pair", field("Kind", select({ name: "kind" }, kindOptions("Any", kinds), query.kind ?? "")), field("Anomaly id", input("anomaly_id", query.anomaly))),
    field("Reason", input("reason", null, "Required", true)),
    h("div.pair", field("For", select({ name: "duration_s" }, DURATIONS, 2 * HOUR_S)), field("Author", input("author", null, "Your login"))));
}

export default async function (_, query) {
  const page = paging(20);
  const [silences, kinds] = await Promise.all([list("silences", { state: query.state, ...page.query }), getKinds()]);
  const rows = table(silences, (silence) => silence.id, [
    ["Covers", covers, "name"],
    ["Reason", (silence) => [silence.reason, h("small", `${silence.author}, `, relativeTime(silence.created_at))], "name"],
    ["State", (silence) => h("div.spread", h("div", ending(silence)), silence.state === "active" && button("End", () => send("DELETE", route`silences/${silence.id}`)))],
  ]);
  const controls = filter("State", "state", wordOptions("Any state", ["active", "expired", "ended"]));
  const nothing = empty(query.state ? "No silence matches" : "Nothing is silenced", "To stop the alerts for something that you know of, use the form or `rankwatch silence`.");
  const content = [
    heading({ name: "Silences" }),
    columns(query.job || query.node || query.anomaly ? "form first" : "body",
      card("Current and past", { flush: true, controls }, silences.length ? rows : nothing, page.links(silences)), card("New silence", {}, newSilence(query, kinds))),
  ];
  return { name: "Silences", content };
}
