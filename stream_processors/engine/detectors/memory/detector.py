"""Finds memory whose floor keeps rising, tells a leak from fragmentation, and says when it will run out."""

from typing import NamedTuple

import msgspec
import numpy as np

from rankwatch._internal.formatting import duration, ranks_on, size, verb
from rankwatch._internal.model.columns import MEASURE_NAMES, Array, Columns
from rankwatch.anomalies import Cause, Kind, Severity
from rankwatch.v1.measures_pb2 import Measure
from stream_processors.engine.detectors.base import Finding, Verdict, View
from stream_processors.engine.detectors.memory.floors import Floors
from stream_processors.engine.support.arrays import widen
from stream_processors.engine.support.state_codec import Saved, no_values


class _Pool(NamedTuple):
    name: str
    words: str
    # The first measure that grows gives the rate.
    measures: tuple[int, ...]
    limit: int
    advice: str


_ALLOCATED, _RESERVED = Measure.MEASURE_GPU_ALLOCATED_BYTES, Measure.MEASURE_GPU_RESERVED_BYTES
_POOLS = (
    _Pool(
        "gpu",
        "GPU memory",
        (Measure.MEASURE_GPU_MEMORY_BYTES, _RESERVED, _ALLOCATED),
        Measure.MEASURE_GPU_MEMORY_LIMIT_BYTES,
        "The total alone cannot tell a leak from fragmentation. `rankwatch probe attach PID` "
        "adds the allocator's figures; if those stay flat, look at memory held outside PyTorch, such as "
        "NCCL communicators.",
    ),
    _Pool(
        "host",
        "host memory",
        (Measure.MEASURE_HOST_MEMORY_BYTES,),
        Measure.MEASURE_HOST_MEMORY_LIMIT_BYTES,
        "Look for a list, dict or cache that gains an entry each step or request, also in the data set.",
    ),
    _Pool(
        "shared_memory",
        "shared memory",
        (Measure.MEASURE_SHARED_MEMORY_BYTES,),
        Measure.MEASURE_SHARED_MEMORY_LIMIT_BYTES,
        "Batches from data-loader workers live in shared memory: clone any tensor that is kept "
        "past its step.",
    ),
    _Pool(
        "cgroup",
        "container memory",
        (Measure.MEASURE_CGROUP_MEMORY_BYTES,),
        Measure.MEASURE_CGROUP_MEMORY_LIMIT_BYTES,
        "The ranks' own memory does not account for it: look at the container's other processes "
        "and tmpfs files.",
    ),
)
_ADVICE = {
    Cause.LEAK: (
        "Tensors are being kept alive. Look for losses or outputs stored each step without "
        ".item() or .detach().",
        "Allocator settings and torch.cuda.empty_cache() do not help a leak.",
    ),
    Cause.FRAGMENTATION: (
        "Where tensor sizes vary, set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True (it can "
        "break vLLM's custom all-reduce); for many inactive split blocks, set max_split_size_mb there.",
        "As a stopgap, call torch.cuda.empty_cache() now and then.",
    ),
}
_NEAR_LIMIT_RATIO = 0.85
# A leak needs this many standard errors: allocated bytes swing by gigabytes, and the test runs every 10 s.
_LEAK_ERRORS = 6
# Growth from the first step may be a warm-up, so it gets time to level off. It is reported at once when
# memory will run out within this time, which is about enough to take a capture and save a checkpoint.
_URGENT_S = 300.0
# It is also reported when GPU memory grows by this factor in two minutes. No warm-up does that at an even
# rate.
_RUNAWAY_FACTOR = 2.0
# Steps have paused when none has come for this long, or for this many usual steps. A shorter phase of loading
# fills too few buckets to look like growth.
_PAUSE_S = 30.0
_PAUSE_STEPS = 3
_TRACKED = sorted(measure for pool in _POOLS for measure in pool.measures)
# For each measure, its index in `_TRACKED`, or -1.
_PLACE = np.full(1 << 16, -1, np.int8)
_PLACE[_TRACKED] = range(len(_TRACKED))
_NO_RANKS = no_values()


def _extremes(samples: Columns, ranks: int) -> dict[int, tuple[Array, Array]]:
    """Return each rank's lowest and highest sample, for the tracked measures that have any."""
    if not samples:
        return {}
    place = _PLACE.take(samples["measure"])
    rows = (place >= 0).nonzero()[0]
    place = place.take(rows).astype(np.intp)
    cell, value = place * ranks + samples["rank"].take(rows), samples["value"].take(rows)
    lowest, highest = np.full((2, len(_TRACKED), ranks), np.nan)
    np.fmin.at(lowest.ravel(), cell, value)
    np.fmax.at(highest.ravel(), cell, value)
    return {_TRACKED[row]: (lowest[row], highest[row]) for row in np.bincount(place).nonzero()[0].tolist()}


def _least_bytes(view: View, measure: int) -> float:
    on_gpu = measure in _POOLS[0].measures
    return view.thresholds.gpu_growth_bytes if on_gpu else view.thresholds.host_growth_bytes


def _follow_run(run: list[float], view: View, *, goes_on: bool) -> float:
    """Update the first and last time of a run of steps. Return the first, or infinity in a pause."""
    coverage = view.job.coverage
    if run and (
        view.replaced or view.utc_s - run[1] > np.fmax(_PAUSE_S, _PAUSE_STEPS * view.baseline.usual_s)
    ):
        run.clear()
    # Time in which the job was not watched does not count as a pause.
    if goes_on or (run and (coverage.partial.any() or coverage.disturbed.any())):
        run[:] = run[0] if run else view.utc_s, view.utc_s
    return run[0] if run else np.inf


class _State(Saved):
    # Both are by the measure's name. The first release refuses a checkpoint whose `Floors` has a field that
    # it does not know, so `steady_at` is kept apart, and a rollback stays possible.
    tracks: dict[str, Floors] = msgspec.field(default_factory=dict)
    steady_at: dict[str, Array] = msgspec.field(default_factory=dict)
    # The first and last time of the current run of steps, and of the current run of marks. Only marks prove
    # that loading is over, because broadcasting weights layer by layer also looks like steps.
    stepping: list[float] = msgspec.field(default_factory=list)
    marking: list[float] = msgspec.field(default_factory=list)


class MemoryDetector:
    """One incident for each pool, naming every rank on which it grows."""

    name = "memory"

    def __init__(self) -> None:
        self.state = _State()

    def evaluate(self, view: View) -> Verdict | None:
        """Add the samples to their buckets, and look for growth whenever a bucket has ended."""
        job, state, ranks = view.job, self.state, len(view.topology)
        sampled = _extremes(view.samples, ranks)
        stepped = job.saw_marks or job.steps.window.fresh > 0
        stepping_since = _follow_run(state.stepping, view, goes_on=stepped)
        marking_since = _follow_run(state.marking, view, goes_on=job.saw_marks)
        settled = view.baseline.steps > 0 or bool(state.stepping) or not len(job.topology.memberships.rank)
        closed = False
        for measure in _TRACKED:
            name = MEASURE_NAMES[measure]
            if name not in state.tracks:
                if measure not in sampled:
                    continue
                state.tracks[name] = Floors.empty(view.utc_s)
            floors = state.tracks[name]
            floors.grow(ranks)
            steady_at = state.steady_at[name] = widen(state.steady_at.get(name, _NO_RANKS), ranks)
            if view.replaced:
                floors.forget(view.replaced)
                steady_at[view.replaced] = np.nan
            closed |= floors.advance(
                view.utc_s,
                view.thresholds,
                _least_bytes(view, measure),
                steady_at,
                settled=settled,
                stepping_since=stepping_since,
            )
            if measure in sampled:
                floors.add(*sampled[measure])
        if not closed:
            return None

        for pool in _POOLS:
            self._accept_runaways(view, pool, marking_since)
        if np.isnan([each for floors in state.tracks.values() for each in (floors.rate, floors.tooth)]).all():
            return Verdict(cleared={pool.name for pool in _POOLS})
        verdict = Verdict()
        # By node: growth that the ranks' own pools account for.
        accounted = np.zeros(len(job.topology.table.nodes))
        for pool in _POOLS:
            # A rise that ended near the limit was not a harmless sawtooth: the job crashed, or was just
            # saved.
            for floors in self._tracks(pool):
                floors.tooth[floors.tooth >= _NEAR_LIMIT_RATIO * job.gauges.latest(pool.limit)] = np.nan
            rate = self._rate(pool, ranks)
            if pool.name == "cgroup":
                rate[rate < 2 * accounted[job.topology.node]] = np.nan
            elif pool.name != "gpu":
                accounted += np.bincount(job.topology.node, np.nan_to_num(rate), len(accounted))
            growing = np.flatnonzero(np.isfinite(rate) & job.live)
            if len(growing):
                verdict.findings.append(self._describe(view, pool, growing, rate))
            elif np.isnan(rate).all():
                verdict.cleared.add(pool.name)
        return verdict

    def _track(self, measure: int) -> Floors | None:
        return self.state.tracks.get(MEASURE_NAMES[measure])

    def _tracks(self, pool: _Pool) -> list[Floors]:
        return [floors for measure in pool.measures if (floors := self._track(measure))]

    def _accept_runaways(self, view: View, pool: _Pool, since: float) -> None:
        """Accept growth from the first step that is too fast to wait for the one-minute buckets."""
        for measure in pool.measures:
            if (floors := self._track(measure)) is None:
                continue
            rate, first = floors.straight_climbs(since, view.thresholds, _least_bytes(view, measure))
            if len(ranks := np.flatnonzero(np.isfinite(rate))):
                peaks = np.array([floors.peak(rank, rate[rank]) for rank in ranks.tolist()])
                runaway = self._seconds_left(view, pool, ranks, rate, peaks) <= _URGENT_S
                if pool.name == "gpu":
                    # Not for host memory: a data set that is cached in the first epoch grows that fast.
                    runaway |= (
                        np.array([floors.level(rank) for rank in ranks.tolist()])
                        > _RUNAWAY_FACTOR * first[ranks]
                    )
                floors.accept(ranks[runaway], rate, since)

    def _rate(self, pool: _Pool, ranks: int) -> Array:
        rate = np.full(ranks, np.nan)
        for floors in self._tracks(pool):
            rate = np.where(np.isnan(rate), floors.rate, rate)
        return rate

    def _growing(self, pool: _Pool, rank: int) -> Floors:
        return next(floors for floors in self._tracks(pool) if floors.horizon[rank] >= 0)

    def _seconds_left(self, view: View, pool: _Pool, ranks: Array, rate: Array, peaks: Array) -> Array:
        latest, topology = view.job.gauges.latest, view.topology
        left = (latest(pool.limit)[ranks] - peaks) / rate[ranks]
        if pool.name == "gpu":
            # Other processes may hold some of the same GPU.
            left = np.fmin(left, latest(Measure.MEASURE_GPU_MEMORY_AVAILABLE_BYTES)[ranks] / rate[ranks])
        elif pool.name != "cgroup":
            # The ranks of a node draw on the same memory, and those of a container on the same limit.
            on_node = np.bincount(topology.node[ranks], rate[ranks])[topology.node[ranks]]
            left = np.fmin(left, latest(Measure.MEASURE_HOST_MEMORY_AVAILABLE_BYTES)[ranks] / on_node)
            cgroup = self._track(Measure.MEASURE_CGROUP_MEMORY_BYTES)
            room = latest(Measure.MEASURE_CGROUP_MEMORY_LIMIT_BYTES) - latest(
                Measure.MEASURE_CGROUP_MEMORY_BYTES
            )
            left = np.fmin(left, room[ranks] / np.fmax(rate[ranks], cgroup.rate[ranks] if cgroup else np.nan))
        return np.asarray(np.maximum(left, 0))

    def _gpu_cause(self, floors: Floors, rank: int) -> tuple[Cause, float]:
        def slope(measure: int) -> tuple[float, float]:
            known = self._track(measure)
            return known.slope(rank, floors.since[rank]) if known else (np.nan, np.nan)

        (allocated, error), rate = slope(_ALLOCATED), floors.rate[rank]
        # A buffer that grows a little can make the allocator reserve a hundred times as much.
        tensors = self._track(_ALLOCATED)
        if allocated >= max(rate / 2, _LEAK_ERRORS * error) or (tensors and tensors.rate[rank] >= rate / 5):
            return Cause.LEAK, allocated
        flat = allocated < rate / 5 and allocated + 2 * error < rate / 2
        # If reserved memory is flat too, the growing memory is outside PyTorch's allocator.
        fragmenting = flat and not slope(_RESERVED)[0] < rate / 2
        return Cause.FRAGMENTATION if fragmenting else Cause.UNKNOWN, allocated

    def _describe(self, view: View, pool: _Pool, ranks: Array, rate: Array) -> Finding:
        topology, thresholds = view.topology, view.thresholds
        peaks = np.array([self._growing(pool, rank).peak(rank, rate[rank]) for rank in ranks])
        left = self._seconds_left(view, pool, ranks, rate, peaks)
        worst = int(np.nanargmin(left) if np.isfinite(left).any() else rate[ranks].argmax())
        rank, seconds = int(ranks[worst]), float(left[worst])
        floors = self._growing(pool, rank)
        cause, allocated = self._gpu_cause(floors, rank) if pool.name == "gpu" else (Cause.UNKNOWN, np.nan)

        numbers, nodes = topology.numbers(ranks), topology.node_names(ranks)
        unit, factor = (
            ("a second", 1)
            if rate[rank] >= 1e6
            else ("a minute", 60)
            if rate[rank] >= 2e4
            else ("an hour", 3600)
        )
        summary = f"{ranks_on(numbers, nodes)} {verb(numbers, 'gains', 'gain up to')} "
        summary += f"{size(rate[rank] * factor)} of {pool.words} {unit}"
        summary += {Cause.LEAK: " in live tensors", Cause.FRAGMENTATION: " that no tensor uses"}.get(
            cause, ""
        )
        summary += f"; it will run out in about {duration(max(seconds, 1))}." if np.isfinite(seconds) else "."
        advice: tuple[str, ...] = _ADVICE.get(cause, (pool.advice,))
        if seconds <= thresholds.critical_oom_s:
            severity = Severity.CRITICAL
            # A job with no steps may be a server.
            advice = ("Save a checkpoint now.", *advice) if view.baseline.total_steps else advice
        else:
            severity = Severity.INFO if seconds > thresholds.warning_oom_s else Severity.WARNING
        return Finding(
            subject=pool.name,
            kind=Kind.MEMORY_GROWTH,
            cause=cause,
            severity=severity,
            pool=pool.name,
            started=float(floors.since[rank]) - view.utc_s + view.now,
            ranks=numbers,
            nodes=nodes,
            summary=summary,
            evidence={
                "bytes_per_s": rate[rank],
                "seconds_to_oom": seconds,
                "used_bytes": floors.level(rank),
                "limit_bytes": view.job.gauges.latest(pool.limit)[rank],
                "allocated_bytes_per_s": allocated,
                "worst_rank": int(topology.rank[rank]),
            },
            advice=advice,
        )
