"""Finds memory whose peaks have risen to the limit, and processes whose memory has fallen to nothing.

A full GPU is often healthy. vLLM and JAX reserve a pool while they start, and PyTorch's allocator keeps what
tensors have freed. So memory must have risen after start-up, and what is known to be cache counts as free.
"""

import msgspec
import numpy as np

from rankwatch._internal.formatting import ranks_on, size, verb
from rankwatch._internal.model.columns import Array
from rankwatch.anomalies import Cause, Kind, Severity
from rankwatch.v1.measures_pb2 import Measure
from stream_processors.engine.detectors.base import Finding, View
from stream_processors.engine.detectors.memory.pools import ALLOCATED, GPU, RESERVED, Pool
from stream_processors.engine.detectors.memory.tracks import Tracks
from stream_processors.engine.support.arrays import widen
from stream_processors.engine.support.state_codec import Saved, no_values

# Less than a CUDA context takes. The process has ended if its memory falls below this, and to this share.
_NOTHING_BYTES = 256e6
_NOTHING_RATIO = 0.05
# Start-up lasts this long for a process that was first seen with most of its GPU free, and for any other.
_LOADING_S = 600.0
_LOADED_S = 60.0
# Samples miss the peaks of live tensors, so with the cache this many times the headroom must be free.
_CACHE_MARGIN = 5
# A peak is a new one if it is higher by this share of the headroom.
_HIGHER_RATIO = 0.1
# Peaks come now and then, as with evaluation. Memory has room again after this long without one.
_ROOM_AGAIN_S = 600.0
# If only the total is known, a process that has lived this long with its peak is probably holding a cache.
_SURVIVED_S = 900.0
# A process that ends this soon after reaching the limit is reported, even if its memory looked like a pool.
_SUDDEN_END_S = 120.0

_MAKE_ROOM = "Lower the batch size or the longest sequence, or use activation checkpointing."
_ONLY_TOTAL = (
    "The total alone cannot tell live tensors from the allocator's cache, which is freed when needed. "
    "`rankwatch probe attach PID` adds the allocator's figures."
)
_CONTAINER_ADVICE = (
    "The kernel kills a process at the limit, and page cache is not counted here. Raise the limit, or use "
    "fewer data-loader workers and prefetched batches."
)


class Peaks(Saved):
    """How near to its limit each rank's memory in one pool comes. Times are Unix seconds."""

    limit: Array = msgspec.field(default_factory=no_values)
    # The highest samples of the last two buckets that had any.
    latest: Array = msgspec.field(default_factory=no_values)
    previous: Array = msgspec.field(default_factory=no_values)
    # When start-up ends, and the least that all memory and live tensors have been since.
    settled_at: Array = msgspec.field(default_factory=no_values)
    least: Array = msgspec.field(default_factory=no_values)
    least_tensors: Array = msgspec.field(default_factory=no_values)
    # While memory keeps coming to the limit: when it first and last did, its peak, when that was reached, and
    # the peak of live tensors.
    full_since: Array = msgspec.field(default_factory=no_values)
    full_at: Array = msgspec.field(default_factory=no_values)
    peak: Array = msgspec.field(default_factory=no_values)
    peak_at: Array = msgspec.field(default_factory=no_values)
    tensors: Array = msgspec.field(default_factory=no_values)
    # When it last did so in a way that is worth a warning.
    short_at: Array = msgspec.field(default_factory=no_values)

    def grow(self, ranks: int) -> None:
        if ranks > len(self.limit):
            for name, values in msgspec.structs.asdict(self).items():
                setattr(self, name, widen(values, ranks))

    def forget(self, ranks: Array | list[int]) -> None:
        for values in msgspec.structs.astuple(self):
            values[ranks] = np.nan

    def update(self, tracks: Tracks, view: View, pool: Pool) -> Array:
        """Take in the buckets that are about to end. Return by rank whether its GPU has been emptied."""
        gauges, ranks = view.job.gauges, len(view.topology)
        self.grow(ranks)
        limit = gauges.latest(pool.limit)
        np.copyto(self.limit, limit, where=limit > 0)
        low, high = _newest(tracks, pool.measures[0], ranks)
        before = np.fmax(self.latest, self.previous)
        emptied = low < np.minimum(_NOTHING_BYTES, _NOTHING_RATIO * before)
        sampled = high == high
        np.copyto(self.previous, self.latest, where=sampled)
        np.copyto(self.latest, high, where=sampled)
        if pool is not GPU:
            # Nothing fills a container on purpose, and nothing that is counted here can be dropped.
            self._note_full(view, high, np.full(ranks, np.nan), sampled)
            return np.zeros(ranks, bool)

        now = view.utc_s
        if np.count_nonzero(starting := np.isnan(self.settled_at) & (high > _NOTHING_BYTES)):
            was_loaded = np.fmin(low, before) >= self.limit / 2
            self.settled_at[starting] = now + np.where(was_loaded, _LOADED_S, _LOADING_S)[starting]
        # Other processes may hold some of the same GPU.
        used = np.maximum(
            high, np.fmax(self.limit - gauges.latest(Measure.MEASURE_GPU_MEMORY_AVAILABLE_BYTES), 0)
        )
        (low_tensors, tensors), settled = _newest(tracks, ALLOCATED, ranks), now >= self.settled_at
        np.fmin(self.least, used - (high - low), out=self.least, where=settled)
        np.fmin(self.least_tensors, low_tensors, out=self.least_tensors, where=settled)
        headroom, reserved = (
            view.thresholds.memory_headroom_ratio * self.limit,
            _newest(tracks, RESERVED, ranks)[1],
        )
        cache = np.fmin(reserved, high) - np.fmax(tensors, self.tensors)
        has_risen = np.fmax(used - self.least, tensors - self.least_tensors) >= headroom / 2
        self._note_full(
            view, used, tensors, has_risen & ~(self.limit - used + cache > _CACHE_MARGIN * headroom)
        )
        return emptied

    def _note_full(self, view: View, used: Array, tensors: Array, is_a_risk: Array) -> None:
        now, headroom = view.utc_s, view.thresholds.memory_headroom_ratio * self.limit
        full = self.limit - used < headroom
        if not np.count_nonzero(full | (self.full_at == self.full_at)):
            return
        self.full_at[full], self.short_at[full & is_a_risk] = now, now
        self.full_since[full & np.isnan(self.full_since)] = now
        higher = full & ~(used < self.peak + _HIGHER_RATIO * headroom)
        self.peak[higher], self.peak_at[higher] = used[higher], now
        np.fmax(self.tensors, tensors, out=self.tensors, where=full)
        # A rank with no sample has not been seen to have room.
        sampled = used == used
        self.short_at[sampled & (now - self.short_at > _ROOM_AGAIN_S)] = np.nan
        over = sampled & (now - self.full_at > _ROOM_AGAIN_S)
        for values in (self.full_since, self.full_at, self.peak, self.peak_at, self.tensors):
            values[over] = np.nan

    @property
    def short(self) -> Array:
        """By rank, whether it is short of memory."""
        return np.asarray(self.short_at == self.short_at)

    def ended_there(self, view: View, ended: Array) -> Array:
        """Tell by rank whether an ended process was at the limit, and not because it had reserved a pool."""
        was_full = (
            self.limit - np.fmax(self.latest, self.previous)
            < view.thresholds.memory_headroom_ratio * self.limit
        )
        return np.asarray(ended & was_full & (self.short | (self.full_at - self.full_since <= _SUDDEN_END_S)))

    def may_be_cache(self, pool: Pool) -> Array:
        """Tell by rank whether the process has lived so long with its peak that it may be only a cache."""
        return np.asarray(
            np.isnan(self.tensors) & (self.full_at - self.peak_at >= _SURVIVED_S) & (pool is GPU)
        )

    def describe(self, view: View, pool: Pool, ranks: Array, *, ended: bool = False) -> Finding:
        topology, harmless = view.topology, self.may_be_cache(pool)
        left = np.maximum(self.limit - self.peak, 0)
        rank = int(ranks[np.lexsort((left[ranks], harmless[ranks]))[0]])
        numbers, nodes = topology.numbers(ranks), topology.node_names(ranks)
        peak, limit, tensors = self.peak[rank], self.limit[rank], self.tensors[rank]
        has = "had" if ended else verb(numbers, "has", "have")
        summary = f"{ranks_on(numbers, nodes)} {has} no headroom: {pool.words} peaked at "
        summary += f"{np.floor(1000 * peak / limit) / 10:g}% of {size(limit)}, with {size(left[rank])} left"
        summary += f" and {size(tensors)} in live tensors" if np.isfinite(tensors) else ""
        summary += ", and the process ended there." if ended else "."
        advice: tuple[str, ...]
        if pool is not GPU:
            advice = (_CONTAINER_ADVICE,)
        elif ended:
            advice = (
                f"Look for an out-of-memory error in the job's log. If there is one: l{_MAKE_ROOM[1:]}",
            )
        elif np.isfinite(tensors):
            advice = (f"A slightly larger batch will run out of memory. {_MAKE_ROOM}",)
        else:
            advice = (_ONLY_TOTAL, f"If tensors do fill the GPU: l{_MAKE_ROOM[1:]}")
        return Finding(
            subject=pool.name,
            kind=Kind.MEMORY_GROWTH,
            cause=Cause.NO_HEADROOM,
            # Nothing says when it will run out, or that it will. So nobody is paged.
            severity=Severity.INFO if harmless[rank] else Severity.WARNING,
            pool=pool.name,
            started=float(self.full_since[ranks].min()) - view.utc_s + view.now,
            ranks=numbers,
            nodes=nodes,
            summary=summary,
            evidence={
                "used_bytes": peak,
                "limit_bytes": limit,
                "headroom_bytes": left[rank],
                "allocated_bytes": tensors,
                "worst_rank": int(topology.rank[rank]),
            },
            advice=advice,
            near_limit=not harmless[rank],
        )


def _newest(tracks: Tracks, measure: int, ranks: int) -> tuple[Array, Array]:
    """Return each rank's lowest and highest sample in the newest and shortest bucket."""
    floors = tracks.get(measure)
    if not floors:
        return np.full(ranks, np.nan), np.full(ranks, np.nan)
    return floors.low[0, -1], floors.high[0, -1]
