// The ranking of nodes that harm jobs, and the list of all nodes.

import { causesText, commands, gpuLines, harmedJobs } from "../components/harm.js";
import { card, chip, empty, filter, heading, link, paging, relativeTime, search, segments, status, table } from "../components/parts.js";
import { gpuHours } from "../components/records.js";
import { parseInteger, to } from "../lib/address.js";
import { list } from "../lib/api.js";
import { count, figure, known, plural } from "../lib/format.js";
import { h } from "../shared/dom.js";

const DAYS = [["24 h", 1], ["7 days", 7], ["30 days", 30]];

function ranking(nodes) {
  return table(nodes, (node) => node.name, [
    ["Node", (node) => [h("b", link(to("nodes", node.name), node.name)), gpuLines(node), h("div.narrow-only", commands(node))], "name"],
    ["Jobs harmed", (node) => [h("b", count(node.jobs_harmed)), h("small.extra", node.jobs_harmed ? harmedJobs(node) : "A fault while idle")]],
    ["GPU-hours", (node) => gpuHours(node.gpu_hours_lost), "number"],
    ["Incidents", (node) => [
      link(to("anomalies", "", { node: node.name }), plural(node.incidents, "incident")), " ", node.open_incidents > 0 && status("warning", `${count(node.open_incidents)} open`),
      h("small", causesText(node), node.last_at && [", last ", relativeTime(node.last_at)]),
    ], "extra"],
    ["To take it out of service", commands, "extra"],
  ]);
}

function inventory(nodes) {
  const gpus = (node) => node.devices.filter((device) => device.kind === "gpu");
  const values = (node, name) => gpus(node).map((gpu) => gpu.figures[name]).filter(known);
  const over = (name, reduce) => (node) => figure(name, values(node, name).length ? reduce(values(node, name)) : null);
  function state(node) {
    const troubled = node.collectors.filter((collector) => collector.state !== "ok").map((collector) => collector.name);
    return [
      node.reporting ? status("reporting") : [status("silent"), " ", relativeTime(node.updated_at)],
      troubled.length > 0 && h("small", `Missing: ${troubled.join(", ")}`),
      node.unwatched.length > 0 && h("small", `${plural(node.unwatched.length, "process", "processes")} not watched`),
    ];
  }
  return table(nodes, (node) => node.name, [
    ["Node", (node) => link(to("nodes", node.name), node.name), "name"],
    ["State", state],
    ["GPUs", (node) => (gpus(node).length ? `${gpus(node).length} × ${gpus(node)[0].model || "GPU"}` : "None"), "extra"],
    ["In use", (node) => (gpus(node).length ? count(gpus(node).filter((gpu) => gpu.jobs.length).length) : "–"), "number"],
    ["Utilisation", over("gpu_utilization_ratio", (all) => all.reduce((sum, each) => sum + each) / all.length), "number extra"],
    ["Hottest", over("gpu_temperature_celsius", (all) => Math.max(...all)), "number extra"],
  ]);
}

export default async function (_, query) {
  const days = parseInteger(query.days) ?? 7, worstPage = paging(10, "worst"), page = paging(20);
  const [worst, nodes] = await Promise.all([list("nodes", { days, ...worstPage.query }), list("fleet/nodes", { q: query.q, reporting: query.reporting, unwatched: query.unwatched, ...page.query })]);
  const controls = [chip("unwatched"), search("Search nodes and GPUs"), filter("State", "reporting", [["", "Any state"], ["true", "Reporting"], ["false", "Silent"]])];
  const nothing = query.q || query.reporting || query.unwatched ? empty("No node matches", "Change the search or the state.") : empty("No agent is reporting", "Start one on each node with `rankwatch agent --gateway HOST:7417`.");
  const content = [
    heading({ name: "Nodes" }),
    card("Harming jobs", { flush: true, controls: segments("Time", DAYS.map(([label, value]) => [label, { days: value, worst: null }, value === days])) },
      worst.length ? ranking(worst) : empty(`No node has done harm in the last ${plural(days, "day")}`, "A node is listed once it slows or stops a job, or has a GPU fault while idle."), worstPage.links(worst)),
    card("All nodes", { flush: true, controls }, nodes.length ? inventory(nodes) : nothing, page.links(nodes)),
  ];
  return { name: "Nodes", content, every_s: 5 };
}
