"""Builds the summaries of jobs, ranks and nodes, and says in words what could not be seen."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from rankwatch._internal.formatting import counted, listing, verb
from rankwatch._internal.model.columns import MEASURE_NAMES, unpack
from rankwatch._internal.model.limits import MAX_GROUPS_PER_JOB, MAX_MEMBERSHIPS_PER_JOB
from rankwatch.v1.events_pb2 import Batch, Timing
from rankwatch.v1.measures_pb2 import Measure
from rankwatch.v1.summary_pb2 import NodeClock, NodeSummary, RankSummaries, Summary
from stream_processors.engine.detectors.hang.wait_graph import spinning_gpus
from stream_processors.engine.ingest.graph_launches import GRAPH_SOURCE
from stream_processors.engine.state.job_state import JobState
from stream_processors.engine.support.arrays import median, widen

FORMAT_VERSION = 1
JOB_EVERY_S = 2
DETAIL_EVERY_S = 10
_RANKS_PER_MESSAGE = 1024
# So that a job's summary fits in a Kafka message.
_MAX_CLOCKS = 4096
_MAX_PROBLEMS = 16
# Heartbeats and watchdogs use less than this share of a core.
_IDLE_RATIO = 0.03
# With device times beside the hosts', a rank's figures are the medians of this many steps.
_DEVICE_STEPS = 8
_BLIND_TO = {
    "enqueue": (
        "Only enqueue times are seen: they show a slow host, but not a slow GPU or a slow transfer. "
        "Naming those takes device times."
    ),
    "device_duration": "Only durations are seen: they show who is late, but clocks rest on round trips.",
}


def clocks(job: JobState) -> list[NodeClock]:
    """Return each node's monotonic clock against the root's, as of its newest batch."""
    base_ns, fit = job.coverage.base_ns, job.clocks
    if fit.root not in base_ns:
        return []
    # Nodes report up to a second apart, so all are read at one moment.
    now = (job.coverage.until + fit.shift)[fit.root]
    shift = (fit.shift + fit.drift * (now - np.maximum(job.coverage.until, -1e18) - fit.shift)).tolist()
    names, drift, error = job.topology.table.nodes, fit.drift.tolist(), fit.error.tolist()
    return [
        NodeClock(
            node=names[node],
            offset_s=(base_ns[fit.root] - base_ns[node]) / 1e9 + shift[fit.root] - shift[node],
            drift_ppm=round(0.0 - drift[node] * 1e6, 3),
            error_s=error[node] if math.isfinite(error[node]) else None,
        )
        for node in sorted(base_ns, key=names.__getitem__)[:_MAX_CLOCKS]
    ]


def measured_ranks(job: JobState) -> int:
    """Return how many ranks had figures in one of the last steps."""
    return int(np.count_nonzero(widen(job.last_steps.measured, len(job.live), False) & job.live))


def blind_spots(job: JobState, timing: str) -> list[str]:
    """Return what limits a verdict on this job that rests on one kind of timing."""
    found = [_BLIND_TO[timing]] if timing in _BLIND_TO else []
    last = job.last_steps
    if last.basis == "graphs" or job.steps.source == GRAPH_SOURCE:
        found = [
            "The job replays CUDA graphs, and nothing inside a graph is seen, even with device times: a host "
            "that becomes late is named, but a slow or stuck GPU and a slow transfer are not."
        ]
    elif job.has_device_times and len(untimed := job.untimed_ranks()):
        numbers = job.topology.numbers(untimed)
        found.append(
            f"There are no device times for {verb(numbers, 'rank', 'ranks')} "
            f"{listing(numbers)}: a slow GPU there cannot be named."
        )
    if last.timing == Timing.TIMING_ENQUEUE and (lone := [s[0] for s in last.stages if len(s) == 1]):
        numbers = job.topology.numbers(np.array(lone))
        found.append(
            f"The pipeline has no replica of {verb(numbers, 'rank', 'ranks')} "
            f"{listing(numbers)}: a stage with no peer is named only if it is seen to become slow."
        )
    if 0 < (measured := measured_ranks(job)) < job.size:
        found.append(
            f"Only {measured:,} of {job.size:,} ranks are measured: a fault on another cannot be named."
        )
    if groups := job.unmatched_groups():
        found.append(
            f"Collectives could not be matched across ranks in group {listing(groups)}: "
            "one rank leaves before another enters, so their numbers or clocks disagree. "
            "No verdict rests on them."
        )
    if job.topology.memberships.overfull:
        found.append(
            f"The job has over {MAX_GROUPS_PER_JOB:,} groups or {MAX_MEMBERSHIPS_PER_JOB:,} memberships "
            "in them: operations in the rest are dropped."
        )
    if (job.restored_steps or job.steps).basis == "slices":
        found.append("No step was found in the job's operations, so slices of time stand in for steps.")
    return found


def warnings(job: JobState) -> list[str]:
    """Return the blind spots, and what is wrong with the job's nodes and collectors."""
    found, topology = blind_spots(job, job.timing), job.topology
    if silent := topology.node_names(np.flatnonzero(~job.live & ~topology.ended)):
        found.append(f"No data comes from {listing(silent)}.")
    if disputed := [topology.table.nodes[node] for node in np.flatnonzero(job.clocks.disputed)]:
        found.append(f"Collectives and round trips disagree on the clock of {listing(disputed)}.")
    unbounded = topology.node_names(np.flatnonzero(np.isnan(job.clocks.error)[topology.node] & job.live))
    if unbounded and len(job.steps.window):
        found.append(
            f"Nothing bounds the clock of {listing(unbounded)}, so lateness that all "
            "ranks there share cannot be told from an offset."
        )
    if job.clocks.jumps:
        found.append(f"A clock jumped, and its fit was started again ({counted(job.clocks.jumps, 'time')}).")
    problems = sorted(job.coverage.problems().items())[:_MAX_PROBLEMS]
    return found + [f"On {listing(sorted(nodes))}, {problem}" for problem, nodes in problems]


def hang_hint(job: JobState, job_id: str) -> list[str]:
    """For an unmeasured job with idle ranks, say how to see whether it hung before it was watched."""
    # A rank that waits for a kernel keeps a core busy.
    idle = spinning_gpus(job) | (job.gauges.smoothed(Measure.MEASURE_CPU_USED_RATIO) < _IDLE_RATIO)
    if job.size < 2 or not (count := np.count_nonzero(idle & job.live)):
        return []
    return [
        f"No steps are seen, and {count:,} of {job.size:,} ranks {'is' if count == 1 else 'are'} idle. "
        f"The job may have hung before it was watched: `rankwatch capture job={job_id} --dump` shows where "
        "each rank stands."
    ]


def of_ranks(job: JobState, job_id: str, job_name: str, now: float, time_ns: int) -> Iterator[Summary]:
    """Yield the figures of the running ranks."""
    topology, window = job.topology, job.steps.window
    figures = {MEASURE_NAMES[measure]: values for measure, values in job.gauges.all_latest().items()}
    if len(window):
        ends = window["start"] + window["length"]
        recent = ends >= min(
            now - DETAIL_EVERY_S, ends[-1] if now - ends[-1] < 3 * window["length"][-1] else np.inf
        )
        own = window["own"][recent].astype(float)
        figures["own_time_s"] = widen(median(own), len(topology))
        figures["wait_time_s"] = widen(median(window["length"][recent, None] - own), len(topology))
    if job.device and job.device.flowing and len(job.device.window):
        own = median(job.device.window["own"][-_DEVICE_STEPS:].astype(float))
        step = job.device.window.step_time(_DEVICE_STEPS)
        figures["own_time_s"] = widen(np.clip(own, 0, step), len(topology))
        figures["wait_time_s"] = step - figures["own_time_s"]
    living = np.flatnonzero(job.live)
    living = living[np.argsort(topology.rank[living])]
    table = np.array(list(figures.values())).reshape(len(figures), len(topology))
    for first in range(0, len(living), _RANKS_PER_MESSAGE):
        part = living[first : first + _RANKS_PER_MESSAGE]
        ranks = RankSummaries(
            job_id=job_id,
            job_name=job_name,
            ranks=topology.rank[part].tolist(),
            nodes=[topology.table.nodes[node] for node in topology.node[part].tolist()],
        )
        summary = Summary(format_version=FORMAT_VERSION, time_utc_ns=time_ns, ranks=ranks)
        rows, columns = table.take(part, 1), summary.ranks.figures
        for name, values, known in zip(figures, rows, np.isfinite(rows).any(axis=1).tolist(), strict=True):
            if known:
                columns[name].values.extend(values.tolist())
        yield summary


def of_node(batch: Batch, sampled: Iterable[Batch], time_ns: int) -> Summary:
    """Return the state of a node's devices and collectors, with the samples of some batches, oldest first."""
    devices = batch.layout.devices
    places = {device.id: place for place, device in enumerate(devices)}
    figures: dict[int, list[float]] = defaultdict(lambda: [math.nan] * len(devices))
    for each in sampled:
        place_of = [places.get(device.id) for device in each.layout.devices]
        columns = (column.tolist() for column in unpack(each.device_samples).values())
        for subject, measure, value in zip(*columns, strict=True):
            if (place := place_of[subject]) is not None and measure in MEASURE_NAMES:
                figures[measure][place] = value
    summary = Summary(format_version=FORMAT_VERSION, time_utc_ns=time_ns)
    summary.node.MergeFrom(
        NodeSummary(node=batch.node, devices=devices, collectors=batch.collectors, unwatched=batch.unwatched)
    )
    for measure, values in figures.items():
        summary.node.figures[MEASURE_NAMES[measure]].values.extend(values)
    return summary
