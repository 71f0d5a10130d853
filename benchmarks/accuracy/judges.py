"""Finds which ranks of a simulated job are blamed by rankwatch, and by two rules that other tools publish."""

import math
from collections.abc import Callable

import numpy as np

from rankwatch.anomalies import Anomaly, Kind
from rankwatch.v1.summary_pb2 import JobSummary
from stream_processors import simulator
from stream_processors.engine.ingest.decoding import SHOWS_LATENESS
from stream_processors.engine.support.arrays import runs
from stream_processors.simulator import SimulatedJob
from stream_processors.simulator.runs import follow

# Each rank that was blamed, and when it first was, in seconds from the start.
Blame = dict[int, float]

_REPORT_EVERY_S = 60.0
_NVRX_THRESHOLD = 0.75
STEPS_AFTER_NAMING = 60


def watch(run: SimulatedJob) -> tuple[list[Anomaly], JobSummary]:
    """Return every record that the engine gives, and its last summary."""
    results = simulator.watch(run)
    summaries = [
        result.job for result in results if not isinstance(result, Anomaly) and result.HasField("job")
    ]
    return [result for result in results if isinstance(result, Anomaly)], summaries[-1]


def blamed(run: SimulatedJob, records: list[Anomaly]) -> Blame:
    """Count a rank as blamed if any revision of a straggler record ever names it."""
    blame: Blame = {}
    for record in records:
        for rank in record.ranks if record.kind == Kind.STRAGGLER else ():
            blame.setdefault(rank, record.updated_at.ToNanoseconds() / 1e9 - run.scenario.start_utc_s)
    return blame


def rankwatch(run: SimulatedJob) -> Blame:
    """To save time, stop a while after all culprits have been named."""
    culprits = {rank for fault in run.scenario.faults for rank in fault.ranks}
    records: list[Anomaly] = []
    stop_ns = math.inf
    for result in follow(run):
        if isinstance(result, Anomaly):
            records.append(result)
            if culprits and culprits <= blamed(run, records).keys():
                after_ns = STEPS_AFTER_NAMING * run.scenario.step_s * 1e9
                stop_ns = min(stop_ns, result.updated_at.ToNanoseconds() + after_ns)
        elif result.time_utc_ns > stop_ns:
            break
    return blamed(run, records)


def last_to_arrive(run: SimulatedJob) -> Blame:
    """Each minute, blame a rank that arrived last at more than half of a group's collectives.

    This rule is given perfect clocks. In a group of two, one rank is always last, so it must be last 9 times
    in 10.
    """
    table, scenario = run.recording.operations, run.scenario
    assert table
    rows = np.flatnonzero(SHOWS_LATENESS[table.op])
    rank, group = table.rank[rows], table.group[rows]
    start = table.start_ns[rows] / 1e9 - scenario.start_utc_s
    start -= run.clocks.error_s(scenario.nodes()[rank], start)
    key = group << 40 | table.seq[rows]
    order = np.lexsort((start, key))
    first, members = runs(key[order])
    last = order[first + members - 1]
    minute = (np.maximum(start[last], 0) // _REPORT_EVERY_S).astype(np.int64)
    _, cell, total = np.unique(minute << 24 | group[last], return_inverse=True, return_counts=True)
    pairs, at, count = np.unique(cell << 20 | rank[last], return_index=True, return_counts=True)
    enough = (count > np.where(members[at] == 2, 0.9, 0.5) * total[pairs >> 20]) & (total[pairs >> 20] >= 5)
    blame: Blame = {}
    for row in at[enough].tolist():
        blame.setdefault(int(rank[last[row]]), (minute[row] + 1) * _REPORT_EVERY_S)
    return blame


def nvrx(run: SimulatedJob) -> Blame:
    """Each minute, blame a rank if the fastest rank's median time over its own is below 0.75.

    It is given each rank's true working time, as from instrumented code.
    """
    minute = run.step_starts[1:] // _REPORT_EVERY_S
    blame: Blame = {}
    for number in np.unique(minute[np.isfinite(minute)]).tolist():
        medians = np.median(run.work[minute == number], axis=0)
        for rank in np.flatnonzero(medians.min() / medians < _NVRX_THRESHOLD).tolist():
            blame.setdefault(rank, (number + 1) * _REPORT_EVERY_S)
    return blame


JUDGES: dict[str, Callable[[SimulatedJob], Blame]] = {
    "rankwatch": rankwatch,
    "last to arrive": last_to_arrive,
    "NVRx rule": nvrx,
}
