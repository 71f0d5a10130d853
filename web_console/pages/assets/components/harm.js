// The harm that a node has done to jobs. Used by the node's page and by the ranking of nodes.

import { to } from "../lib/address.js";
import { plural } from "../lib/format.js";
import { h } from "../shared/dom.js";
import { copyable, joined, link } from "./parts.js";
import { gpuHours, tally } from "./records.js";

const SHOWN_JOBS = 3;

export const causesText = ({ causes: { unknown, ...named }, kinds }) => tally(named) ? tally({ ...named, unexplained: unknown }) : tally(kinds);
export const commands = (node) => h("div.commands", node.commands.map(({ command }) => copyable(command)));

export function harmedJobs({ jobs, jobs_harmed }) {
  const more = jobs_harmed - Math.min(jobs.length, SHOWN_JOBS);
  return [joined(jobs.slice(0, SHOWN_JOBS).map((job) => link(to("jobs", job), job))), more > 0 && ` and ${plural(more, "other")}`];
}

export function gpuLines({ gpus }) {
  return gpus.map((gpu) => h("small", { "data-key": gpu.uuid, title: gpu.uuid },
    `GPU ${gpu.index ?? gpu.uuid}: ${plural(gpu.incidents, "incident")}, ${plural(gpu.jobs_harmed, "job")}`, gpu.gpu_hours_lost > 0 && `, ${gpuHours(gpu.gpu_hours_lost)} GPU-hours`));
}
