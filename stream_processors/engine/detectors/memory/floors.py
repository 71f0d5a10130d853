"""Tracks the lower envelope of one memory measure, and finds lasting growth in it.

A floor is the lowest sample in one bucket of time. Each horizon keeps twelve buckets of one width.
"""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec
import numpy as np

from rankwatch._internal.model.columns import Array
from rankwatch._internal.model.thresholds import Thresholds
from stream_processors.engine.detectors.memory import trends
from stream_processors.engine.detectors.memory.trends import SMOOTH_BUCKETS
from stream_processors.engine.support.arrays import median, median_of_all, widen
from stream_processors.engine.support.state_codec import Saved, no_values

# The bucket width of each horizon. Six buckets span from a minute to a day.
WIDTHS_S = np.array([10.0, 60.0, 300.0, 900.0, 3600.0, 14400.0])
_BUCKETS = 12
# Between 10 s buckets, a fall by more than this share means that memory was released.
_FALL_RATIO = 0.03
# Memory that grows to this many times its size within minutes is being loaded, unless the job keeps stepping.
_RAMP_FACTOR = 4.0
# A warm-up slows down. In straight growth, the later half rises at least this share of the earlier rate.
_STRAIGHT_RATIO = 0.9
# If the last three rises are this far above the long-run rate, they give the current rate.
_SPEEDING_UP = 1.15
# Growth has stopped when the floor is flat for this many times its longest pause, and for some buckets.
# Stairs can be five buckets apart, or three of the shortest.
_PATIENCE = 1.5
_QUIET_BUCKETS = (3, 5, 5, 5, 5, 5)
# Narrower buckets can show that sooner. Stairs this many buckets apart cannot pass for smooth growth.
_SHORTEST_QUIET_BUCKETS = 1.3


class Slope(NamedTuple):
    """Bytes a second, their standard error, and the horizon that they were fitted in."""

    rate: float
    error: float
    horizon: int


NO_SLOPE = Slope(np.nan, np.nan, 0)


class Notes(Saved):
    """More about one measure's floors. The last axis is the rank.

    The first release refuses a checkpoint whose `Floors` has a field that it does not know. These are kept
    apart, so that a rollback stays possible.
    """

    # Samples: in each horizon's newest bucket and, in the last row, ever. Then in each last whole bucket.
    samples: Array = msgspec.field(default_factory=lambda: np.zeros((len(WIDTHS_S) + 1, 0), np.float32))
    samples_before: Array = msgspec.field(default_factory=lambda: np.zeros((len(WIDTHS_S), 0), np.float32))
    # When the floor was last steady.
    steady_at: Array = msgspec.field(default_factory=no_values)
    # The longest pause in the current or the last growth.
    pause_s: Array = msgspec.field(default_factory=no_values)

    def grow(self, ranks: int) -> None:
        if ranks > len(self.pause_s):
            for name, values in msgspec.structs.asdict(self).items():
                setattr(self, name, widen(values, ranks, 0))

    def forget(self, ranks: list[int]) -> None:
        for values in msgspec.structs.astuple(self):
            values[..., ranks] = 0


class Floors(Saved):
    """The last axis is the rank. Times are Unix seconds. This is checkpointed."""

    # `filling` is the number of each horizon's newest bucket. `low` and `high` are the lowest and the highest
    # sample, by horizon and bucket, oldest first.
    filling: Array
    low: Array
    high: Array
    # The last steady floor, and for how many 10 s buckets in a row the floor has risen.
    steady: Array
    climbing: Array
    # The top of the last rise that was released again (one tooth of a sawtooth), and when it fell.
    tooth: Array
    fell: Array
    # During growth: the shortest horizon that shows it (else -1), its rate and start. Then, when it stopped.
    horizon: Array
    rate: Array
    since: Array
    stopped: Array

    @classmethod
    def empty(cls, now: float) -> "Floors":
        buckets = np.zeros((len(WIDTHS_S), _BUCKETS + 1, 0), np.float32)
        none = np.zeros(0)
        return cls(
            now // WIDTHS_S, buckets, buckets, none, none, none, none, np.zeros(0, np.int64), none, none, none
        )

    def grow(self, ranks: int) -> None:
        if ranks > len(self.rate):
            for name, values, unknown in self._by_rank():
                setattr(self, name, widen(values, ranks, unknown))

    def forget(self, ranks: list[int]) -> None:
        """Drop what is known of processes that have been replaced."""
        for _, values, unknown in self._by_rank():
            values[..., ranks] = unknown

    def _by_rank(self) -> list[tuple[str, Array, float]]:
        fields = msgspec.structs.asdict(self).items()
        return [(n, values, -1 if n == "horizon" else np.nan) for n, values in fields if n != "filling"]

    def add(self, notes: Notes, lowest: Array, highest: Array, count: Array) -> None:
        """Put each rank's lowest and highest new sample, or NaN, into the buckets being filled."""
        notes.samples += count
        low, high = self.low[:, -1], self.high[:, -1]
        np.fmin(low, lowest, out=low)
        np.fmax(high, highest, out=high)

    def is_due(self, now: float) -> bool:
        """Tell whether a bucket has ended."""
        return bool(now // WIDTHS_S[0] > self.filling[0])

    def advance(
        self,
        notes: Notes,
        now: float,
        thresholds: Thresholds,
        least_bytes: float,
        *,
        settled: bool,
        stepping_since: float,
    ) -> None:
        """Look for growth, and for its end, in the buckets that have ended.

        `settled` means that start-up is over. `stepping_since` is when the job's current run of steps began.
        """
        if not self.is_due(now):
            return
        filling = now // WIDTHS_S
        self._note_shape(now, settled, notes.steady_at)
        # A job that was steady while stepping, and has stepped ever since, is not loading. It takes two
        # whole buckets of steps to show that it was steady.
        was_steady = notes.steady_at >= stepping_since + 2 * WIDTHS_S[0]
        for horizon, passed in enumerate((filling - self.filling).tolist()):
            if passed > 0:
                notes.samples_before[horizon], notes.samples[horizon] = notes.samples[horizon], 0
                growing = self._find_growth(notes, horizon, now, thresholds, least_bytes, was_steady)
                self._find_stops(notes, horizon, now, growing)
                shift = min(int(passed), _BUCKETS + 1)
                for buckets in (self.low[horizon], self.high[horizon]):
                    buckets[:-shift] = buckets[shift:]
                    buckets[-shift:] = np.nan
        self.filling = filling

    def straight_climbs(
        self, notes: Notes, since: float, thresholds: Thresholds, least_bytes: float
    ) -> tuple[Array, Array]:
        """Return, by rank, the rate and the first floor of a straight climb in the 10 s buckets after a time.

        Both are NaN for a rank that has none, or that is already known to grow.
        """
        rate, first = np.full((2, len(self.rate)), np.nan)
        whole = self._times(0)[:-1] >= since
        if whole.sum() < SMOOTH_BUCKETS:
            return rate, first
        times, low = self._times(0)[:-1][whole], self.low[0, :-1][whole]
        ratio = thresholds.memory_fast_growth_ratio
        candidates = _risen(low, ratio, least_bytes) & (self.horizon < 0) & ~(low[-1] <= 1.02 * self.tooth)
        for rank in np.flatnonzero(candidates).tolist():
            known = low[:, rank] == low[:, rank]
            at, floors = times[known], low[known, rank].astype(float)
            found = trends.find_growth(at, floors, WIDTHS_S[0], ratio, least_bytes)
            if found and trends.is_beyond_chance(at, floors, found, self._noise(notes, 0, rank)):
                half = (len(at) + 1) // 2
                earlier, later = (
                    trends.theil_sen(at[:half], floors[:half]),
                    trends.theil_sen(at[-half:], floors[-half:]),
                )
                if later >= _STRAIGHT_RATIO * earlier:
                    rate[rank], first[rank] = found.rate, floors[0]
        return rate, first

    def accept(self, ranks: Array, rate: Array, since: float) -> None:
        """Count straight climbs as growth, from now until they stop."""
        self.horizon[ranks], self.rate[ranks] = 0, rate[ranks]
        self.since[ranks] = max(since, self._times(0)[0])

    def stop(self, ranks: Array | int, now: float) -> None:
        """End the growth of some ranks. Wider buckets still show it, but do not report it again."""
        self.horizon[ranks], self.rate[ranks], self.since[ranks], self.stopped[ranks] = (
            -1,
            np.nan,
            np.nan,
            now,
        )

    def highest(self, rank: int) -> float:
        """Return a growing rank's highest sample in the last few buckets."""
        return float(np.nanmax(self.high[max(self.horizon[rank], 0), -3:, rank], initial=0))

    def peak(self, rank: int, rate: float) -> float:
        """Return how high a growing rank's peaks now reach: its floor, plus what a step adds to that."""
        horizon = max(self.horizon[rank], 0)
        swing = self.high[horizon, -7:, rank] - self.low[horizon, -7:, rank] - rate * WIDTHS_S[horizon]
        return float(np.fmax(self.highest(rank), self.level(rank) + np.nanmax(swing, initial=0)))

    def level(self, rank: int) -> float:
        """Return the floor of a rank's last whole bucket."""
        floors = self.low[::-1, :-1, rank].ravel()
        floors = floors[floors == floors]
        return float(floors[-1]) if len(floors) else np.nan

    def slope(self, rank: int, since: float, horizons: Iterable[int] = range(len(WIDTHS_S))) -> Slope:
        """Return the slope of a rank's floors since a time.

        If memory swings within a step, short buckets are noisy, so the horizon with the least error is used.
        """
        fits = []
        for horizon in horizons:
            times, floors = self._times(horizon)[:-1], self.low[horizon, :-1, rank].astype(float)
            known = (floors == floors) & (times >= since)
            if known.sum() >= SMOOTH_BUCKETS - 1:
                times, floors = times[known] - times[known].mean(), floors[known] - floors[known].mean()
                slope = times @ floors / (times @ times)
                scatter = np.sum((floors - slope * times) ** 2) / (len(times) - 2)
                fits.append(Slope(float(slope), float(np.sqrt(scatter / (times @ times))), horizon))
        return min(fits, key=lambda fit: fit.error, default=NO_SLOPE)

    def _times(self, horizon: int) -> Array:
        times: Array = (self.filling[horizon] + np.arange(-_BUCKETS, 1)) * WIDTHS_S[horizon]
        return times

    def _note_shape(self, now: float, settled: bool, steady_at: Array) -> None:
        floor, earlier = self.low[0, -1], self.low[0, :-1]
        before = earlier[-1]
        if np.count_nonzero(before != before):
            newest = _BUCKETS - 1 - np.argmax(earlier[::-1] == earlier[::-1], axis=0)
            before = earlier[newest, np.arange(len(floor))]
        change = (floor - before) / np.maximum(before, 1)
        if np.count_nonzero(fallen := change < -_FALL_RATIO):
            released = fallen & (self.climbing >= 3)
            self.tooth[released], self.fell[released] = before[released], now
        if settled:
            flat = np.abs(change) <= trends.FLAT_RATIO
            self.steady, steady_at[flat] = np.where(flat, floor, self.steady), now
        self.climbing = np.where(
            change > 0, np.fmax(self.climbing, 0) + 1, np.where(change < 0, 0, self.climbing)
        )

    def _noise(self, notes: Notes, horizon: int, rank: int) -> trends.Noise:
        wider = slice(horizon, horizon + 3)
        falls = self.high[wider, :-1, rank] - self.low[wider, 1:, rank]
        swings = np.fmax(median(falls, 1, lower=True), 0)
        # Samples that are under a second apart say little more than one does.
        per_floor = np.clip(notes.samples_before[horizon, rank], 1, WIDTHS_S[horizon])
        deepest = np.fmax.accumulate(self.high[wider, :-1, rank], 1) - self.low[wider, 1:, rank]
        return trends.Noise(
            per_floor, notes.samples[-1, rank], swings[0], swings.max(), np.nanmax(deepest, initial=0)
        )

    def _find_growth(
        self,
        notes: Notes,
        horizon: int,
        now: float,
        thresholds: Thresholds,
        least_bytes: float,
        was_steady: Array,
    ) -> list[int]:
        """Start or update the growth that a horizon shows. Return the ranks that have any."""
        low, width = self.low[horizon], WIDTHS_S[horizon]
        floor = low[-1]
        ratio = thresholds.memory_growth_ratio if horizon else thresholds.memory_fast_growth_ratio
        candidates = _risen(low, ratio, least_bytes)
        if not np.count_nonzero(candidates):
            return []
        # A rise that stays below the top of the last tooth is only the next tooth.
        candidates &= ~((floor <= 1.02 * self.tooth) & (self.fell < now - (SMOOTH_BUCKETS - 1) * width))
        was_steady = was_steady | (2 * was_steady.sum() >= len(was_steady))
        if horizon == 0:
            # A minute of growth is a warm-up, unless the rank or most of its peers had been steady.
            peers = median_of_all(self.steady) if 2 * np.isfinite(self.steady).sum() >= len(floor) else np.nan
            loading = ~(floor <= _RAMP_FACTOR * np.where(np.isnan(self.steady), peers, self.steady))
        else:
            # The first bucket is incomplete, and a rise from almost nothing is only loading.
            candidates &= np.sum(low == low, axis=0) > SMOOTH_BUCKETS
            loading = (floor > _RAMP_FACTOR * low[-SMOOTH_BUCKETS]) & (horizon == 1)
        candidates &= was_steady | ~loading

        all_times, growing = self._times(horizon), []
        for rank in np.flatnonzero(candidates).tolist():
            known = low[:, rank] == low[:, rank]
            times, floors = all_times[known], low[known, rank].astype(float)
            found = trends.find_growth(times, floors, width, ratio, least_bytes)
            if not found or 0 <= self.horizon[rank] < horizon:
                continue
            if self.horizon[rank] != horizon and (
                trends.last_rise_began(times, floors) < self.stopped[rank]
                or not trends.is_beyond_chance(times, floors, found, self._noise(notes, horizon, rank))
            ):
                continue
            growing.append(rank)
            if self.horizon[rank] < 0:
                # If the last growth has only paused, wait for longer the next time.
                paused_s = found.start - self.stopped[rank] + _quiet_s(horizon, notes.pause_s[rank])
                notes.pause_s[rank] = paused_s if paused_s <= thresholds.reopen_within_s else 0
            self.horizon[rank], self.rate[rank] = horizon, found.rate
            self.since[rank] = np.fmin(self.since[rank], found.start)
            since = times >= self.since[rank]
            pause_s = trends.longest_pause_s(times[since], floors[since], found.rate)
            notes.pause_s[rank] = max(notes.pause_s[rank], pause_s)
            # Fit the rate over all of the growth, so that one odd bucket matters less.
            if since.sum() > SMOOTH_BUCKETS + 1:
                rate = trends.theil_sen(times[since], floors[since])
                latest = np.diff(low[-4:, rank]) / width
                self.rate[rank] = rate if rate > found.rate / 2 else found.rate
                if latest.min() > _SPEEDING_UP * rate:
                    self.rate[rank] = median_of_all(latest)
        return growing

    def _find_stops(self, notes: Notes, horizon: int, now: float, growing: list[int]) -> None:
        """End the growth that this horizon shows to be over, whichever horizon found it."""
        width = WIDTHS_S[horizon]
        for rank in sorted(set(np.flatnonzero(self.horizon >= 0).tolist()).difference(growing)):
            own, patience_s = self.horizon[rank], _PATIENCE * notes.pause_s[rank]
            # Wider buckets are needed only for a pause that the narrower ones cannot hold.
            if horizon < own - 1 or (horizon > own and patience_s <= _BUCKETS * WIDTHS_S[horizon - 1]):
                continue
            least_s = WIDTHS_S[own] * (_SHORTEST_QUIET_BUCKETS if horizon < own else _QUIET_BUCKETS[own])
            quiet = int(np.ceil(max(least_s, patience_s) / width))
            floors = self.low[horizon, -quiet - 1 :, rank]
            # After a gap, as during a capture, the only earlier floor may be a few seconds old.
            if quiet > _BUCKETS or np.isnan(floors[: (quiet + 1) // 2]).all():
                continue
            # Narrow buckets are noisy. A fall may hide growth there, so they must be flat.
            latest = floors[-1] if horizon >= own else np.maximum(floors[-1], np.nanmax(floors))
            is_sparse = horizon < own and 2 * np.isfinite(floors).sum() < quiet
            if not is_sparse and latest - np.nanmin(floors[:-1]) < self.rate[rank] * least_s / 4:
                self.stop(rank, now)


def _quiet_s(horizon: int, pause_s: float) -> float:
    """Return for about how long the floor had been flat when growth was seen to stop."""
    return float(max(_PATIENCE * pause_s, _QUIET_BUCKETS[horizon] * WIDTHS_S[horizon]))


def _risen(low: Array, ratio: float, least_bytes: float) -> Array:
    """Tell by rank whether the last floor is far enough above the lowest to be worth a closer test."""
    lowest = np.fmin.reduce(low, axis=0)
    return np.asarray(low[-1] - lowest >= np.maximum(ratio * lowest, least_bytes))
