"""The evidence on how one attempt of a job ends. An attempt lasts from one restart to the next."""

from collections.abc import Sequence

import msgspec
import numpy as np

from rankwatch._internal.model.columns import Array
from rankwatch.v1.events_pb2 import Batch, CollectorState, Timing
from stream_processors.engine.detectors import gpu_faults
from stream_processors.engine.detectors.crash.deaths import Death, Manner
from stream_processors.engine.ingest.timing_sources import PROBE_DURATIONS
from stream_processors.engine.ingest.topology import ENDED, Ending
from stream_processors.engine.state.job_state import JobState
from stream_processors.engine.support.state_codec import Saved

# The longest time that schedulers usually give between their warning and SIGKILL.
GRACE_S = 600.0
# A rank notices its GPU's fault at its next call, or when NCCL's watchdog next looks.
GPU_FAULT_S = 60.0
# Stop signals on one node within this time are one request.
_ONE_REQUEST_S = 5.0
# For a node whose clock nothing bounds.
_UNKNOWN_CLOCK_ERROR_S = 1.0
_MAX_GPU_FAULTS = 64
# Limits on a time in a batch, which the job itself may have given. Collectors run just after the batch's end.
_MAX_AGE_NS, _MAX_AHEAD_NS = 86_400 * 10**9, 10 * 10**9
_WORKING = (CollectorState.COLLECTOR_STATE_OK, CollectorState.COLLECTOR_STATE_DEGRADED)


class GpuFault(Saved):
    """A device event, and the ranks on its GPU."""

    time: float
    node: str
    gpu_uuid: str
    kind: str
    code: int
    ranks: list[int]


class Attempt(Saved):
    """All times are in job time."""

    # Deaths before this time belong to the attempt before.
    since: float = -np.inf
    # By rank number.
    deaths: dict[str, Death] = msgspec.field(default_factory=dict)
    # By node: when its ranks were sent a stop signal.
    stop_signals: dict[str, list[float]] = msgspec.field(default_factory=dict)
    gpu_faults: list[GpuFault] = msgspec.field(default_factory=list)
    # By node: job time minus its monotonic time, and the error of that. It stays fixed once a rank has died,
    # so that the order of a node's own events is exact.
    clocks: dict[str, tuple[int, float]] = msgspec.field(default_factory=dict)

    # The evaluation that saw the first failure, and what the job was like then.
    noticed: float | None = None
    size: int = 0
    watched: list[int] = msgspec.field(default_factory=list)
    ranks_by_node: dict[str, int] = msgspec.field(default_factory=dict)
    was_stalled: bool = False
    # The culprits of the hang that was open, or None if there was no hang.
    hang: list[int] | None = None
    # Ranks that entered a collective that a peer never did, and such peers that waited for nobody.
    waited: list[int] = msgspec.field(default_factory=list)
    absent: list[int] = msgspec.field(default_factory=list)

    def add(self, endings: Sequence[Ending], job: JobState, now: float) -> None:
        if endings:
            self._forget(now)
        for batch, process in endings:
            if process.HasField("stop_signal_ns"):
                time = self._time(process.stop_signal_ns, batch, job)
                times = self.stop_signals.setdefault(batch.node, [])
                if not any(0 <= time - earlier < _ONE_REQUEST_S for earlier in times):
                    times.append(time)
            if process.HasField("exception"):
                time_ns, error_ns = process.exception.time_ns, 0
            elif process.HasField("exit"):
                time_ns, error_ns = process.exit.time_ns, max(process.exit.error_ns, 0)
            elif process.state in ENDED and not _sees_exits(batch):
                time_ns, error_ns = batch.end_ns, batch.end_ns - batch.start_ns
            else:
                continue
            death = Death.of(process, batch.node, self._time(time_ns, batch, job), error_ns / 1e9)
            before = self.deaths.get(str(process.rank))
            if before and before.left_early and not death.raised:
                # How its process ends, minutes later, says nothing about why it left.
                continue
            if before and not death.raised:
                # The probe's reports end before its process does.
                death.raised, death.time, death.error_s = before.raised, before.time, before.error_s
            if death.time >= self.since:
                self.deaths[str(process.rank)] = death

    def add_early_leavers(self, endings: Sequence[Ending], job: JobState) -> None:
        for batch, process in endings:
            time = self._time(process.shutdown_ns, batch, job)
            if str(process.rank) not in self.deaths and time >= self.since:
                self.deaths[str(process.rank)] = Death(process.rank, batch.node, time, 0.0, left_early=True)

    def add_gpu_faults(self, batch: Batch, job: JobState, now: float) -> None:
        self._forget(now)
        for event in filter(gpu_faults.can_end_a_job, batch.device_events):
            ranks = sorted({process.rank for process in gpu_faults.users_of(batch, event)})
            if ranks and len(self.gpu_faults) < _MAX_GPU_FAULTS:
                time = self._time(event.time_ns, batch, job)
                self.gpu_faults.append(
                    GpuFault(time, batch.node, event.device_id, event.kind, event.code, ranks)
                )

    def _forget(self, now: float) -> None:
        """Drop what is too old to explain a death that is still to come."""
        if self.noticed is None:
            self.gpu_faults = [fault for fault in self.gpu_faults if now - fault.time < 2 * GPU_FAULT_S]
            for times in self.stop_signals.values():
                times[:] = [time for time in times if now - time < 2 * GRACE_S]
            if not self.deaths:
                self.clocks.clear()

    def _time(self, time_ns: int, batch: Batch, job: JobState) -> float:
        if batch.node not in self.clocks:
            self.clocks[batch.node] = _clock(batch, job)
        time_ns = min(max(time_ns, batch.end_ns - _MAX_AGE_NS), batch.end_ns + _MAX_AHEAD_NS)
        return (time_ns + self.clocks[batch.node][0]) / 1e9

    def clock_error_s(self, node: str, other: str) -> float:
        """Return the most that times on two nodes can disagree by."""
        if node == other:
            return 0.0
        return sum(self.clocks.get(each, (0, _UNKNOWN_CLOCK_ERROR_S))[1] for each in (node, other))

    def first_failure(self) -> float | None:
        """Return when the first rank died in a way that may be, or may follow, a crash."""
        return min(
            (each.time for each in self.deaths.values() if each.manner >= Manner.FOLLOWED), default=None
        )

    def trace_waits(self, job: JobState) -> None:
        """Find out who left the collectives while others waited. Exit times alone can mislead."""
        topology, memberships, entered = job.topology, job.topology.memberships, job.progress.entered
        # A host that only queues its collectives may be ahead without waiting, unless the job has stalled.
        shows_waits = [
            self.was_stalled or each.timing == Timing.TIMING_BLOCKING for each in memberships.sources
        ]
        # The probe's last second is lost with its process.
        outlives = [each.name != PROBE_DURATIONS.name or self.was_stalled for each in memberships.sources]
        is_current = (job.live | topology.ended) & ~job.coverage.partial[topology.node]
        usable = (np.array(shows_waits, bool) & np.array(outlives, bool))[memberships.source]
        usable &= (entered >= 0) & is_current[memberships.rank]
        channel, rank, entered = memberships.channel[usable], memberships.rank[usable], entered[usable]

        def lowest(values: Array) -> Array:
            found = np.full(len(memberships.channels), np.iinfo(np.int64).max)
            np.minimum.at(found, channel, values)
            return np.asarray(found[channel])

        self.waited = list(topology.numbers(rank[entered > lowest(entered)]))
        self.absent = sorted(set(topology.numbers(rank[-entered > lowest(-entered)])).difference(self.waited))


def _sees_exits(batch: Batch) -> bool:
    """If so, a process that ends with no `Exit` is still alive. It has only stopped being this rank."""
    return any(each.name == "exits" and each.state in _WORKING for each in batch.collectors)


def _clock(batch: Batch, job: JobState) -> tuple[int, float]:
    """Use the clock fit, which the job's own collectives refine. A node that has left has only its pings."""
    node = job.topology.node_index(batch.node)
    if node is not None and (base_ns := job.coverage.base_ns.get(node)) is not None:
        time = (batch.end_ns + base_ns) / 1e9
        shift = float(job.clocks.to_job_time(np.array(time), node)) - time
        offset_ns, error_s = base_ns + round(shift * 1e9), float(job.clocks.error[node])
    else:
        offset_ns = batch.clock.utc_offset_ns - job.coverage.epoch_ns
        error_s = batch.clock.error_ns / 1e9 if batch.clock.HasField("error_ns") else np.nan
    return offset_ns, error_s if np.isfinite(error_s) else _UNKNOWN_CLOCK_ERROR_S
