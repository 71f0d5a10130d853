"""What agents add to a CUDA job's enqueue times: how far each GPU has got, and device times."""

import numpy as np

from rankwatch._internal.model.columns import Array, Columns, pack, unpack
from rankwatch.v1 import events_pb2 as events
from stream_processors.engine.support.arrays import append, select
from stream_processors.simulator.scenario import DeviceTimes, Scenario
from stream_processors.simulator.timing_windows import TimingWindows

# A rank reports an operation this long after its GPU has finished it.
_REPORTED_AFTER_S = (0.5, 3.0)
# Ranks begin and end a device-timing window up to this far apart.
_APART_S = 2.0
# Later than any job ends. Each membership's times are shifted by a multiple of it, to search all at once.
_NEVER_S = 1e7


class GpuReports:
    """Rewrites the batches of a job with enqueue times."""

    def __init__(self, scenario: Scenario, rows: Columns, windows: TimingWindows | None) -> None:
        self._scenario, self._rows, self._windows = scenario, rows, windows
        random = np.random.default_rng([scenario.seed, 2])
        self._lag = random.uniform(*_REPORTED_AFTER_S, scenario.ranks)
        self._behind = random.uniform(0, _APART_S, scenario.ranks)
        self._nodes: dict[int, _Node] = {}

    def add_to(self, batch: events.Batch, node: int, now: float) -> None:
        """Complete a node's next batch, which ends this long after the job's start."""
        if node not in self._nodes:
            rows = select(self._rows, self._scenario.nodes()[self._rows["rank"]] == node)
            self._nodes[node] = _Node(batch, {**rows, "reported": rows["gpu_end"] + self._lag[rows["rank"]]})
        own, memberships = self._nodes[node], batch.layout.memberships
        spans = self._windows.spans if self._windows else []
        if self._scenario.device_times == DeviceTimes.ALWAYS:
            spans = [(-np.inf, np.inf)]
        rows = own.reported_by(now)
        for membership in memberships:
            membership.source = "torch"
        timed = bool(spans) and spans[0][0] + _APART_S < now
        own.fill(batch.progress, now, timed=timed)
        if not spans or spans[0][0] > now:
            return

        count = len(memberships)
        memberships.extend(list(memberships))
        for membership in memberships[count:]:
            membership.source, membership.timing = "probe", events.TIMING_DEVICE_DURATION
        queued = rows["start"] - self._behind[rows["rank"]]
        rows = select(rows, np.any([(begin <= queued) & (queued < end) for begin, end in spans], axis=0))
        lengths_ns = ((rows["gpu_end"] - rows["gpu_start"]) * 1e9).astype(np.int64)
        added = {
            "membership": rows["membership"] + count,
            **{name: rows[name] for name in ("op", "seq", "start_ns")},
            "end_ns": rows["start_ns"] + lengths_ns,
            "peer": rows["group_peer"],
            "size_bytes": rows["size"],
        }
        batch.operations.CopyFrom(pack(events.Operations, **append(unpack(batch.operations), added)))


class _Node:
    """One node's operations, by membership and by the time at which they are reported."""

    def __init__(self, batch: events.Batch, rows: Columns) -> None:
        layout = batch.layout
        ranks = [process.rank for process in layout.processes]
        keys = np.array([int(m.group) << 20 | ranks[m.process] for m in layout.memberships], int)
        order = keys.argsort()
        rows["membership"] = order[keys[order].searchsorted(rows["group"] << 20 | rows["rank"])]
        self._reports, self._sent = select(rows, rows["reported"].argsort()), 0
        self._rows = rows = select(rows, np.lexsort((rows["call"], rows["step"], rows["membership"])))
        self._first = rows["membership"].searchsorted(np.arange(len(keys)))
        self._times = [
            np.sort(rows["membership"] * 2 * _NEVER_S + np.minimum(rows[name], _NEVER_S))
            for name in ("start", "gpu_start", "gpu_end")
        ]

    def reported_by(self, now: float) -> Columns:
        """Return the rows that have become due."""
        before, self._sent = self._sent, int(self._reports["reported"].searchsorted(now))
        return select(self._reports, slice(before, self._sent))

    def fill(self, progress: events.Progress, now: float, *, timed: bool) -> None:
        """Add to the progress how far each membership's GPU has got."""
        columns, rows = unpack(progress), self._rows
        membership: Array = columns["membership"].astype(int)
        if not len(rows["membership"]) or not len(membership):
            return
        position = membership * 2 * _NEVER_S + now
        queued, started, ended = (times.searchsorted(position) for times in self._times)
        pending: Array | int = events.DEVICE_QUEUE_PENDING
        if timed:
            pending = np.where(started > ended, events.DEVICE_QUEUE_STARTED, events.DEVICE_QUEUE_NOT_STARTED)
        columns["device_queue"] = np.where(queued > ended, pending, events.DEVICE_QUEUE_EMPTY)
        oldest = np.minimum(ended, len(rows["membership"]) - 1)
        columns["awaited_peer"] = np.where(queued > ended, rows["group_peer"][oldest], -1)
        columns["completed"] = np.minimum(ended - self._first[membership] - 1, columns["entered"])
        progress.CopyFrom(pack(events.Progress, **columns))
