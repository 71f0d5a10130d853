"""Describes growing memory: its rate, whether it is a leak or fragmentation, and when it will run out."""

import numpy as np

from rankwatch._internal.formatting import duration, ranks_on, size, verb
from rankwatch._internal.model.columns import Array
from rankwatch.anomalies import Cause, Kind, Severity
from rankwatch.v1.measures_pb2 import Measure
from stream_processors.engine.detectors.base import Finding, View
from stream_processors.engine.detectors.memory.floors import NO_SLOPE, WIDTHS_S, Floors
from stream_processors.engine.detectors.memory.pools import ALLOCATED, CGROUP, GPU, RESERVED, Pool
from stream_processors.engine.detectors.memory.tracks import Tracks, least_bytes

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
# A leak needs this many standard errors: allocated bytes swing by gigabytes, and the test runs every 10 s.
_LEAK_ERRORS = 6
# Growth from the first step may be a warm-up, so it gets time to level off. It is reported at once when
# memory will run out within this time, which is about enough to take a capture and save a checkpoint.
_URGENT_S = 300.0
# It is also reported when GPU memory grows by this factor in two minutes. No warm-up does that at an even
# rate.
_RUNAWAY_FACTOR = 2.0
# Growth goes on if the latest floors rise at this share of its rate.
_GOES_ON_RATIO = 0.8
# The allocation that fails can be gigabytes. So a process ran out of memory if it ended at this share of its
# limit, or with this little time left.
_RAN_OUT_RATIO = 0.95
_RAN_OUT_S = 30.0


def accept_runaways(tracks: Tracks, view: View, pool: Pool, since: float) -> None:
    """Accept growth from the first step that is too fast to wait for the one-minute buckets."""
    for measure in pool.measures:
        if (floors := tracks.get(measure)) is None:
            continue
        rate, first = floors.straight_climbs(
            tracks.notes_of(measure), since, view.thresholds, least_bytes(view, measure)
        )
        if len(ranks := np.flatnonzero(np.isfinite(rate))):
            peaks = np.array([floors.peak(rank, rate[rank]) for rank in ranks.tolist()])
            runaway = _seconds_left(tracks, view, pool, ranks, rate, peaks) <= _URGENT_S
            if pool is GPU:
                # Not for host memory: a data set that is cached in the first epoch grows that fast.
                runaway |= (
                    np.array([floors.level(rank) for rank in ranks.tolist()]) > _RUNAWAY_FACTOR * first[ranks]
                )
            floors.accept(ranks[runaway], rate, since)


def rates(tracks: Tracks, pool: Pool, ranks: int) -> Array:
    rate = np.full(ranks, np.nan)
    for floors in tracks.of(pool):
        rate = np.where(np.isnan(rate), floors.rate, rate)
    return rate


def _growing(tracks: Tracks, pool: Pool, rank: int) -> Floors:
    return next(floors for floors in tracks.of(pool) if floors.horizon[rank] >= 0)


def _seconds_left(tracks: Tracks, view: View, pool: Pool, ranks: Array, rate: Array, peaks: Array) -> Array:
    latest, topology = view.job.gauges.latest, view.topology
    left = (latest(pool.limit)[ranks] - peaks) / rate[ranks]
    if pool is GPU:
        # Other processes may hold some of the same GPU.
        left = np.fmin(left, latest(Measure.MEASURE_GPU_MEMORY_AVAILABLE_BYTES)[ranks] / rate[ranks])
    elif pool is not CGROUP:
        # The ranks of a node draw on the same memory, and those of a container on the same limit.
        on_node = np.bincount(topology.node[ranks], rate[ranks])[topology.node[ranks]]
        left = np.fmin(left, latest(Measure.MEASURE_HOST_MEMORY_AVAILABLE_BYTES)[ranks] / on_node)
        cgroup = tracks.get(Measure.MEASURE_CGROUP_MEMORY_BYTES)
        room = latest(Measure.MEASURE_CGROUP_MEMORY_LIMIT_BYTES) - latest(Measure.MEASURE_CGROUP_MEMORY_BYTES)
        left = np.fmin(left, room[ranks] / np.fmax(rate[ranks], cgroup.rate[ranks] if cgroup else np.nan))
    return np.asarray(np.maximum(left, 0))


def is_near_limit(tracks: Tracks, view: View, pool: Pool, rank: int) -> bool:
    """Tell whether a rank has grown so far that, if it dies now, it has run out of memory."""
    rate = rates(tracks, pool, len(view.topology))
    for measure in pool.measures:
        if (floors := tracks.get(measure)) and (horizon := floors.horizon[rank]) >= 0:
            # It goes on growing after its last sample.
            unseen_s = WIDTHS_S[horizon] / max(tracks.notes_of(measure).samples_before[horizon, rank], 1)
            peak = np.array([floors.highest(rank) + rate[rank] * unseen_s])
            is_full = peak >= _RAN_OUT_RATIO * view.job.gauges.latest(pool.limit)[rank]
            return bool(
                is_full or _seconds_left(tracks, view, pool, np.array([rank]), rate, peak) <= _RAN_OUT_S
            )
    return False


def gpu_cause(tracks: Tracks, floors: Floors, rank: int, before: str) -> tuple[Cause, float]:
    """Return why a rank's GPU memory grows, and how fast its live tensors do."""
    tensors, reserved, since, rate = (
        tracks.get(ALLOCATED),
        tracks.get(RESERVED),
        floors.since[rank],
        floors.rate[rank],
    )
    allocated = tensors.slope(rank, since) if tensors else NO_SLOPE
    # A buffer that grows a little can make the allocator reserve a hundred times as much.
    if allocated.rate >= max(rate / 2, _LEAK_ERRORS * allocated.error) or (
        tensors and tensors.rate[rank] >= rate / 5
    ):
        return Cause.LEAK, allocated.rate
    # Tensors also look flat once the growth has stopped or paused. That says nothing about its cause.
    if floors.slope(rank, since, [allocated.horizon]).rate < _GOES_ON_RATIO * rate and before in _ADVICE:
        return Cause(before), np.nan
    flat = allocated.rate < rate / 5 and allocated.rate + 2 * allocated.error < rate / 2
    # If reserved memory is flat too, the growing memory is outside PyTorch's allocator.
    fragmenting = flat and not (reserved and reserved.slope(rank, since, [allocated.horizon]).rate < rate / 2)
    return Cause.FRAGMENTATION if fragmenting else Cause.UNKNOWN, allocated.rate


def describe(tracks: Tracks, view: View, pool: Pool, ranks: Array, rate: Array, before: str) -> Finding:
    """Describe the growth of some ranks. `before` is the cause that their incident has had so far."""
    topology, thresholds = view.topology, view.thresholds
    peaks = np.array([_growing(tracks, pool, rank).peak(rank, rate[rank]) for rank in ranks])
    left = _seconds_left(tracks, view, pool, ranks, rate, peaks)
    worst = int(np.nanargmin(left) if np.isfinite(left).any() else rate[ranks].argmax())
    rank, seconds = int(ranks[worst]), float(left[worst])
    floors = _growing(tracks, pool, rank)
    cause, allocated = gpu_cause(tracks, floors, rank, before) if pool is GPU else (Cause.UNKNOWN, np.nan)

    numbers, nodes = topology.numbers(ranks), topology.node_names(ranks)
    unit, factor = (
        ("a second", 1) if rate[rank] >= 1e6 else ("a minute", 60) if rate[rank] >= 2e4 else ("an hour", 3600)
    )
    summary = f"{ranks_on(numbers, nodes)} {verb(numbers, 'gains', 'gain up to')} "
    summary += f"{size(rate[rank] * factor)} of {pool.words} {unit}"
    summary += {Cause.LEAK: " in live tensors", Cause.FRAGMENTATION: " that no tensor uses"}.get(cause, "")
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
        near_limit=is_near_limit(tracks, view, pool, rank),
    )
