// The front page: the jobs that lose the most GPU time, the open anomalies, and missing data.

import { causesText } from "../components/harm.js";
import { card, columns, empty, filter, heading, link, nodeLinks, paging, search, status, table, tiles, wordOptions } from "../components/parts.js";
import { anomalyList, gpuHours, missingSources, severityTally, statusItem, tally, worstFirst } from "../components/records.js";
import { to } from "../lib/address.js";
import { get, list } from "../lib/api.js";
import { count, duration, number, percent, plural, title } from "../lib/format.js";
import { h, meter } from "../shared/dom.js";

const STATES = ["anomalous", "stalled", "healthy", "partial", "unmeasured", "no_data", "ended", "lost"];
const MISSING_DATA_REASONS = {
  no_data: "Their nodes are silent: check the agents there.",
  stalled: "Their steps have stopped, but not yet for long enough to be a hang.",
  unmeasured: "No steps are seen. Each job's page says why.",
  partial: "Some of their ranks are not measured, so a fault there cannot be named.",
};
const SHOWN_ANOMALIES = 5, SHOWN_SOURCES = 8, SHOWN_NODES = 3;
const sum = (counts) => Object.values(counts).reduce((total, each) => total + each, 0);

function losing(job) {
  if (!job.gpus_losing) return h("span.dim", "–");
  const share = job.gpus_losing / (job.world_size ?? job.coverage.ranks_reporting);
  return [h("b", `${number(job.gpus_losing, 2)} GPUs`), h("span.dim.extra", ` ${percent(share)}`), meter(share, "comm")];
}

function jobTable(jobs) {
  return table(jobs, (job) => job.id, [
    ["Job", (job) => link(to("jobs", job.id), job.name || job.id), "name"],
    ["State", (job) => status(job.state)],
    ["Losing now", losing, "number"],
    ["GPU-hours lost", (job) => gpuHours(job.gpu_hours_lost), "number extra"],
    ["Ranks", (job) => count(job.world_size ?? job.coverage.ranks_reporting), "number extra"],
    ["Step", (job) => duration(job.step_time_s), "number extra"],
  ]);
}

function noJobs(fleet, filtered) {
  if (filtered) return empty("No job matches", "Change the search or the state.");
  if (fleet.nodes) return empty("No jobs yet", "Agents are reporting. Start a PyTorch job on one of their nodes, and it appears here within seconds.");
  return empty("No jobs yet", "Start an agent on each node with `rankwatch agent --gateway HOST:7417`.", "To look around first, `rankwatch simulate --gateway HOST:7417` sends a simulated job.");
}

function worstNodes(nodes) {
  const harm = (node) => (node.jobs_harmed ? `${plural(node.jobs_harmed, "job")} in 7 days` : "A fault while idle");
  return h("ul.rows", nodes.map((node) => statusItem(node.name, link(to("nodes", node.name), node.name), `${harm(node)}. Incidents: ${causesText(node)}.`)));
}

function missingData(fleet) {
  const silent = fleet.silent_nodes, unwatched = sum(fleet.unwatched);
  const items = [
    silent.length > 0 && statusItem("silent", link("nodes?reporting=false", status("silent", `${plural(silent.length, "node")} silent`)), ["No word for over a minute from ", nodeLinks(silent), ". Check the agent and its way to the gateway."]),
    Object.entries(MISSING_DATA_REASONS).map(([state, why]) => fleet.running_jobs[state] > 0
      && statusItem(state, link(`./?state=${state}`, status(state, `${plural(fleet.running_jobs[state], "job")}: ${title(state).toLowerCase()}`)), why)),
    unwatched > 0 && statusItem("unwatched", link("nodes?unwatched=true", status("unmeasured", `${plural(unwatched, "process", "processes")} not watched`)),
      ["On ", nodeLinks(Object.keys(fleet.unwatched)), ". Each node's page says why."]),
    missingSources(fleet.missing.toSorted((a, b) => (b.state === "failed") - (a.state === "failed") || b.nodes.length - a.nodes.length).slice(0, SHOWN_SOURCES)),
    fleet.missing.length > SHOWN_SOURCES && h("li", link("nodes", `${count(fleet.missing.length - SHOWN_SOURCES)} more, by node`)),
  ].flat().filter(Boolean);
  if (items.length) return h("ul.rows", items);
  return fleet.nodes ? empty("Nothing is missing", "Every collector on every node is working.") : empty("No agent is reporting", "`rankwatch doctor` on a node says what works there.");
}

export default async function (_, query) {
  const page = paging(25);
  const [fleet, jobs, open, worst] = await Promise.all([
    get("fleet"),
    list("jobs", { sort: "loss", q: query.q, state: query.state, ...page.query }),
    list("anomalies", { state: "open", limit: 100 }),
    list("nodes", { limit: SHOWN_NODES }),
  ]);
  const running = sum(fleet.running_jobs);
  const controls = [search("Search jobs"), filter("State", "state", wordOptions("Any state", STATES))];
  const content = [
    heading({ name: "Fleet" }),
    tiles(
      ["Losing now", running ? `${number(fleet.gpus_losing, 2)} GPUs` : "–", fleet.ranks ? `${percent(fleet.gpus_losing / fleet.ranks)} of ${plural(fleet.ranks, "rank")}` : ""],
      ["Open anomalies", count(open.total), severityTally(fleet.open_anomalies)],
      ["Running jobs", count(running), tally(fleet.running_jobs, STATES)],
      ["Nodes", count(fleet.nodes), fleet.silent_nodes.length ? `and ${count(fleet.silent_nodes.length)} silent` : ""],
      ["GPUs", count(fleet.gpus), fleet.gpus ? `${count(fleet.gpus_in_use)} in use` : ""],
    ),
    open.length > 0 && card("Open anomalies", { flush: true, controls: link("anomalies?state=open", `All ${count(open.total)}`) }, anomalyList(worstFirst(open).slice(0, SHOWN_ANOMALIES))),
    columns("jobs",
      card("Jobs, by the GPU time they are losing", { key: "Jobs", flush: true, controls }, jobs.length ? jobTable(jobs) : noJobs(fleet, query.q || query.state), page.links(jobs)),
      [
        worst.length > 0 && card("Nodes harming jobs", { flush: true, controls: link("nodes", `All ${count(worst.total)}`) }, worstNodes(worst)),
        card("Missing data", { flush: true }, missingData(fleet)),
      ]),
  ];
  return { name: "Fleet", content };
}
