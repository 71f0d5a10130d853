// The page of inference services: latency by stage, and a waterfall of a slow request.

import { chart } from "../charts/chart.js";
import { card, empty, findingList, heading, link, paging, prose, segments, status, table, tiles } from "../components/parts.js";
import { TIME_RANGES } from "../components/time-range.js";
import { currentUrlWith, parseInteger } from "../lib/address.js";
import { ApiError, get, getCached, list, route } from "../lib/api.js";
import { clockTime, count, duration, figure, known, number, percent, plural, seconds, title } from "../lib/format.js";
import { h, meter } from "../shared/dom.js";

// If there are more stages than colours, the last colour shows the sum of the remaining stages.
const COLOURS = ["compute", "comm", "copy", "input", "operator", "dim"];
const SHOWN_REQUESTS = 8, MAX_INDENT = 8;

const rate = (per_s) => (known(per_s) ? `${number(per_s)}/s` : "–");
const stageName = (service, stage) => (stage.service && stage.service !== service.name ? `${stage.name} (${stage.service})` : stage.name);
const stageNote = ({ name, role, batch_size }) => [role !== name && title(role), batch_size && `Batches of ${number(batch_size)}`].filter(Boolean).join(" · ");

function serviceTable(services, chosen) {
  return table(services, (service) => service.name, [
    ["Service", (service) => link(currentUrlWith({ service: service.name, request: null }), service.name), "name"],
    ["State", (service) => (service.findings.length ? status("warning", plural(service.findings.length, "finding")) : status(service.state)), "extra"],
    ["Most time in", (service) => (service.bottleneck ? `${stageName(service, service.bottleneck)}, ${percent(service.bottleneck.share_ratio)}` : "–"), "extra"],
    ["Requests", (service) => rate(service.rate_per_s), "number extra"],
    ["p50", (service) => duration(service.p50_s), "number"],
    ["p99", (service) => duration(service.p99_s), "number"],
  ], (service) => service.name === chosen);
}

function stageTable(service) {
  const stages = [...service.stages, ...service.downstream].sort((a, b) => b.share_ratio - a.share_ratio);
  return table(stages, (stage) => `${stage.service} ${stage.name}`, [
    ["Stage", (stage) => [stage.service ? link(currentUrlWith({ service: stage.service, request: null }), stageName(service, stage)) : stage.name, h("small", stageNote(stage))], "name"],
    ["Share of the time", (stage) => [figure("_ratio", stage.share_ratio), meter(stage.share_ratio ?? 0)], "narrow"],
    ["Spans", (stage) => (known(stage.count) ? count(stage.count) : "–"), "number extra"],
    ["Errors", (stage) => figure("_ratio", stage.error_ratio), "number extra"],
    ["p50", (stage) => duration(stage.p50_s), "number"],
    ["p90", (stage) => duration(stage.p90_s), "number extra"],
    ["p99", (stage) => duration(stage.p99_s), "number"],
  ]);
}

function charts(service) {
  const { step_s, times, stages, p50_s, p99_s, rate_per_s } = service.series;
  const shared = { grid: { interval_s: step_s, times_s: times.map(seconds) }, unit: "_s", zoom: false };
  const areas = stages.map((stage, index) => ({ name: stageName(service, stage), values: stage.own_s, colour: COLOURS[index] }));
  if (areas.length > COLOURS.length) {
    const rest = areas.splice(COLOURS.length - 1);
    const sum = (column) => (known(p50_s[column]) ? rest.reduce((total, { values }) => total + values[column], 0) : null);
    areas.push({ name: `${rest.length} others`, values: times.map((_, column) => sum(column)), colour: COLOURS.at(-1) });
  }
  return times.length > 0 && [
    chart({ ...shared, name: "Latency", lines: [{ name: "p99", values: p99_s, colour: "accent" }, { name: "p50", values: p50_s, colour: "dim", dash: "dashed" }] }),
    chart({ ...shared, name: "Time of a request, by stage", height: 130, areas }),
    chart({ ...shared, name: "Requests", unit: "_per_s", height: 56, axis: true, lines: [{ name: "Requests", values: rate_per_s, colour: "accent" }] }),
  ];
}

function waterfall({ spans, duration_s, omitted_spans }) {
  const slowest = Math.max(...spans.map((span) => span.own_s)), share = (time_s) => (100 * time_s) / (duration_s || 1);
  return h("div.waterfall", { role: "list", "aria-label": "Waterfall", "data-key": "waterfall" },
    spans.map((span) => h("div", { role: "listitem", "data-key": span.span_id, class: span.own_s === slowest && "slowest", title: Object.entries(span.attributes).map((pair) => pair.join(": ")).join("\n") },
      h("span", { style: `padding-left: ${Math.min(span.depth, MAX_INDENT) * 12}px` }, span.name, " ", h("small", span.service), span.error && status("error")),
      h("span.track", h("i", { class: span.own_s === slowest ? "comm hatched" : "compute", style: `margin-left: ${share(span.offset_s)}%; width: ${share(span.duration_s)}%` })),
      h("span.number", duration(span.duration_s)))),
    h("p.hint", "The hatched span has the most time of its own.", omitted_spans > 0 && ` ${plural(omitted_spans, "span")} left out.`));
}

async function slowRequests(service, asked) {
  const requests = service.slow_requests.slice(0, SHOWN_REQUESTS), chosen = asked ?? requests[0]?.trace_id;
  if (!chosen) return empty("No slow request is kept for this time", "Choose a longer span.");
  const drawn = await getCached(0, route`requests/${chosen}`).then(waterfall, (error) => {
    if (!(error instanceof ApiError)) throw error;
    return empty("This request cannot be shown", error.message);
  });
  return [table(requests, (request) => request.trace_id, [
    ["Request", (request) => [link(currentUrlWith({ service: service.name, request: request.trace_id }), request.name), " ", request.error && status("error")], "name"],
    ["At", (request) => clockTime(seconds(request.started_at)), "extra"],
    ["Most time in", (request) => stageName(service, { name: request.slowest_stage, service: request.slowest_service }), "name"],
    ["Took", (request) => duration(request.duration_s), "number"],
  ], (request) => request.trace_id === chosen), drawn];
}

async function details(name, minutes, request) {
  const service = await get(route`services/${name}`, { minutes });
  return [
    h("h2.subheading", { "data-key": "name" }, service.name),
    tiles(
      ["Requests", rate(service.rate_per_s), `${count(service.count)} in all`], ["Errors", figure("_ratio", service.error_ratio), `${count(service.errors)} in all`],
      ["p50", duration(service.p50_s)], ["p99", duration(service.p99_s)]),
    service.warnings.map((warning) => h("p.notice", prose(warning))),
    service.findings.length > 0 && card("Findings", { flush: true }, findingList(service.findings)),
    card("Latency by stage", { flush: true }, service.stages.length ? stageTable(service) : empty("No requests in this time", "Choose a longer span.")),
    service.count > 0 && card("Over time", {}, charts(service)),
    card("Slow requests", { flush: true }, await slowRequests(service, request)),
  ];
}

export default async function (_, query) {
  const minutes = parseInteger(query.minutes) ?? 15, page = paging(10);
  const services = await list("services", { minutes, ...page.query }), chosen = query.service ?? services[0]?.name;
  const nothing = empty("No service has sent traces", "Set its `OTEL_EXPORTER_OTLP_ENDPOINT` to the gateway, `http://HOST:7417`.", "`examples/serve_model.py` is a small service that does.");
  const content = [
    heading({ name: "Services", actions: segments("Time", TIME_RANGES.map(([label, length_s]) => [label, { minutes: length_s / 60 }, length_s === minutes * 60])) }),
    card("Inference services", { flush: true }, services.length ? serviceTable(services, chosen) : nothing, page.links(services)),
    chosen && await details(chosen, minutes, query.request),
  ];
  return { name: chosen ?? "Services", content, every_s: 5 };
}
