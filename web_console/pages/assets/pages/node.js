// The page of one node: its devices over time, its collectors, what it does not watch, and the harm it has done to jobs.

import { chart } from "../charts/chart.js";
import { anomalyLanes } from "../charts/job-charts.js";
import { causesText, commands, gpuLines, harmedJobs } from "../components/harm.js";
import { action, card, columns, empty, facts, heading, joined, link, meta, prose, relativeTime, status, table } from "../components/parts.js";
import { anomalyList, gpuHours, statusItem } from "../components/records.js";
import { chosenTimeRange } from "../components/time-range.js";
import { currentUrlWith, to } from "../lib/address.js";
import { getCached, list, route } from "../lib/api.js";
import { count, figure, seconds, title } from "../lib/format.js";
import { h } from "../shared/dom.js";

const NOT_CHARTED = /_limit_|^gpu_max_|^nic_link_bytes/;
const deviceName = (device) => (device.kind === "gpu" ? `GPU ${device.index}` : device.id);

function deviceTable(devices, chosen) {
  const column = (name, label, kind) => devices.some((device) => name in device.figures) && [label, (device) => figure(name, device.figures[name]), kind];
  return table(devices, (device) => device.id, [
    ["Device", (device) => [link(currentUrlWith({ device: device.id }), deviceName(device)), h("small", device.model)], "name"],
    ["Jobs", (device) => (device.jobs.length ? joined(device.jobs.map((job) => link(to("jobs", job), job))) : h("span.dim", device.kind === "nic" ? "–" : "Idle")), "name extra"],
    column("gpu_utilization_ratio", "Utilisation", "number"), column("gpu_memory_bytes", "Memory", "number extra"),
    column("gpu_temperature_celsius", "Temperature", "number"), column("gpu_sm_clock_hz", "Clock", "number extra"),
  ], (device) => device === chosen);
}

async function deviceCard(node, device, query, records) {
  const timeRange = chosenTimeRange(query, seconds(node.updated_at));
  const series = await getCached(timeRange.version, route`fleet/nodes/${node.name}/series`, { ...timeRange.times, device: device.id });
  const charts = Object.entries(series.figures).filter(([name]) => !NOT_CHARTED.test(name)).map(([name, values]) => chart({
    name: title(name), unit: name, grid: series, height: 60, fromZero: !name.endsWith("_celsius"), lines: [{ name: title(name), values, colour: "accent" }],
  }));
  return card(deviceName(device), { key: "Device", controls: timeRange.controls },
    charts.length ? [anomalyLanes(series, records), charts] : empty("No figures for this time", "A device's figures are kept for a day. Choose another span."),
    h("p.hint", device.id));
}

function harmCard(harm) {
  if (!harm) return card("Harm in the last 7 days", {}, h("p.dim", "None: no incident points to this node."));
  return card("Harm in the last 7 days", {},
    facts([["Jobs harmed", count(harm.jobs_harmed)], ["GPU-hours lost", gpuHours(harm.gpu_hours_lost)], ["Incidents", causesText(harm)], ["Faults while idle", harm.idle_faults || null]]),
    h("p.stacked", harmedJobs(harm), gpuLines(harm)), commands(harm));
}

function unwatchedCard(processes) {
  const label = (each) => [h("b", each.name || "A process"), h("span.dim", ` (${[`PID ${each.pid}`, each.user].filter(Boolean).join(", ")})`)];
  const reasons = [...new Set(processes.map((each) => each.reason))];
  return card("Seen but not watched", { flush: true }, h("ul.rows", reasons.map((reason) => statusItem(
    reason, joined(processes.filter((each) => each.reason === reason).map(label)), prose(reason),
  ))));
}

export default async function (name, query) {
  const [[node], harms, records] = await Promise.all([list("fleet/nodes", { node: name }), list("nodes", { node: name }), list("anomalies", { node: name, limit: 10 })]);
  const harm = harms.find((each) => each.name === name);
  // `node` may be missing: a simulated or replayed job names nodes that no agent has reported.
  const devices = node?.devices ?? [], device = devices.find((each) => each.id === query.device)
    ?? devices.find((each) => each.id === harm?.gpus[0]?.uuid) ?? devices[0];
  const collectors = node?.collectors.toSorted((a, b) => (a.state === "ok") - (b.state === "ok"));
  const noDevices = node ? empty("No GPU or RDMA port is seen here", "Its collectors say why.") : empty("No agent has reported under this name in the last 7 days", "Check the name, and that `rankwatch agent` runs there.");
  const content = [
    heading({
      trail: link("nodes", "Nodes"), name, beside: node && status(node.reporting ? "reporting" : "silent"), below: node && meta(["Updated ", relativeTime(node.updated_at)]),
      actions: action(to("silences", "", { node: name }), "Silence"),
    }),
    columns("body", [
      records.length > 0 && card("Anomalies", { flush: true, controls: link(to("anomalies", "", { node: name }), `All ${count(records.total)}`) }, anomalyList(records)),
      node?.unwatched.length > 0 && unwatchedCard(node.unwatched),
      card("Devices", { flush: true }, devices.length ? deviceTable(devices, device) : noDevices),
      device && await deviceCard(node, device, query, records),
    ], [
      harmCard(harm),
      node && card("Collectors", { flush: true }, h("ul.rows", collectors.map((each) => statusItem(each.name, status(each.state, `${each.name}: ${each.state}`), each.detail && prose(each.detail))))),
    ]),
  ];
  return { name, content, every_s: 5 };
}
