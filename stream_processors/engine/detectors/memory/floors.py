"""Tracks the lower envelope of one memory measure, and finds lasting growth in it.

A floor is the lowest sample in one bucket of time. Each horizon keeps twelve buckets of one width.
"""

import msgspec
import numpy as np

from rankwatch._internal.model.columns import Array
from rankwatch._internal.model.thresholds import Thresholds
from stream_processors.engine.support.arrays import median_of_all, widen
from stream_processors.engine.support.state_codec import Saved

# The bucket width of each horizon. Six buckets span from a minute to a day.
WIDTHS_S = np.array([10.0, 60.0, 300.0, 900.0, 3600.0, 14400.0])
_BUCKETS = 12
_SMOOTH_BUCKETS = 6
# Between 10 s buckets, a floor that moves less than the first share is steady. A fall by more than the second
# share means that memory was released.
_FLAT_RATIO = 0.003
_FALL_RATIO = 0.03
# Memory that grows to this many times its size within minutes is being loaded, unless the job keeps stepping.
_RAMP_FACTOR = 4.0
# A warm-up slows down. In straight growth, the later half rises at least this share of the earlier rate.
_STRAIGHT_RATIO = 0.9
# If the last three rises are this far above the long-run rate, they give the current rate.
_SPEEDING_UP = 1.15


def smooth_rate(times: Array, floors: Array) -> tuple[float, float] | None:
    """Return the rate and the start, if the last six floors all rise by similar amounts."""
    times, floors = times[-_SMOOTH_BUCKETS:], floors[-_SMOOTH_BUCKETS:]
    if len(floors) < _SMOOTH_BUCKETS:
        return None
    rises = np.diff(floors) / np.diff(times)
    middle = median_of_all(rises)
    levelling_off = rises[-2:].sum() < 0.55 * rises[:2].sum()
    if middle <= 0 or rises.min() < middle / 4 or rises.max() > 3 * middle or levelling_off:
        return None
    return _theil_sen(times, floors), float(times[0])


def _theil_sen(times: Array, floors: Array) -> float:
    first, second = np.triu_indices(len(floors), 1)
    return median_of_all((floors[second] - floors[first]) / (times[second] - times[first]))


def stair_rate(times: Array, floors: Array, width: float, least_stairs: int) -> tuple[float, float] | None:
    """Return the rate and the start, if the floor climbs in even stairs that have not stopped."""
    rises = np.diff(floors)
    # Use only the last few stairs, so that a jump during warm-up is left out.
    stairs = np.flatnonzero(rises > rises[-5:].max(initial=0) / 4)[-max(least_stairs, 4) :]
    if len(stairs) > least_stairs and rises[stairs[0]] > 2.2 * rises[stairs[1:]].min():
        stairs = stairs[1:]
    if len(stairs) < least_stairs:
        return None
    heights, at = rises[stairs], times[stairs + 1]
    gaps = np.diff(at)
    treads = np.delete(rises, stairs)[stairs[0] :]
    even = heights.max() <= 2.2 * heights.min() and gaps.max() - gaps.min() <= width
    flat = np.abs(treads).sum() <= heights.sum() / 4
    if not (even and flat and at[-1] - at[0] >= 4 * width and times[-1] - at[-1] < gaps.max()):
        return None
    return median_of_all(heights) / float(gaps.mean()), float(times[stairs[0]])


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

    def add(self, lowest: Array, highest: Array) -> None:
        """Put each rank's lowest and highest new sample, or NaN, into the buckets being filled."""
        low, high = self.low[:, -1], self.high[:, -1]
        np.fmin(low, lowest, out=low)
        np.fmax(high, highest, out=high)

    def advance(
        self,
        now: float,
        thresholds: Thresholds,
        least_bytes: float,
        steady_at: Array,
        *,
        settled: bool,
        stepping_since: float,
    ) -> bool:
        """Look for growth in the buckets that have ended. Return whether any had ended.

        It updates `steady_at`, the time at which each rank's floor was last steady. `settled` means that
        start-up is over. `stepping_since` is when the job's current run of steps began.
        """
        if now // WIDTHS_S[0] <= self.filling[0]:
            return False
        filling = now // WIDTHS_S
        self._note_shape(now, settled, steady_at)
        # A job that was steady while stepping, and has stepped ever since, is not loading. It takes two
        # whole buckets of steps to show that it was steady.
        was_steady = steady_at >= stepping_since + 2 * WIDTHS_S[0]
        for horizon, passed in enumerate((filling - self.filling).tolist()):
            if passed > 0:
                self._decide(horizon, now, thresholds, least_bytes, was_steady)
                shift = min(int(passed), _BUCKETS + 1)
                for buckets in (self.low[horizon], self.high[horizon]):
                    buckets[:-shift] = buckets[shift:]
                    buckets[-shift:] = np.nan
        self.filling = filling
        return True

    def straight_climbs(
        self, since: float, thresholds: Thresholds, least_bytes: float
    ) -> tuple[Array, Array]:
        """Return, by rank, the rate and the first floor of a straight climb in the 10 s buckets after a time.

        Both are NaN for a rank that has none, or that is already known to grow.
        """
        rate, first = np.full((2, len(self.rate)), np.nan)
        whole = self._times(0)[:-1] >= since
        if whole.sum() < _SMOOTH_BUCKETS:
            return rate, first
        times, low = self._times(0)[:-1][whole], self.low[0, :-1][whole]
        ratio = thresholds.memory_fast_growth_ratio
        candidates = _risen(low, ratio, least_bytes) & (self.horizon < 0) & ~(low[-1] <= 1.02 * self.tooth)
        for rank in np.flatnonzero(candidates).tolist():
            known = low[:, rank] == low[:, rank]
            at, floors = times[known], low[known, rank].astype(float)
            if found := _growth(at, floors, WIDTHS_S[0], ratio, least_bytes):
                half = (len(at) + 1) // 2
                earlier, later = _theil_sen(at[:half], floors[:half]), _theil_sen(at[-half:], floors[-half:])
                if later >= _STRAIGHT_RATIO * earlier:
                    rate[rank], first[rank] = found[0], floors[0]
        return rate, first

    def accept(self, ranks: Array, rate: Array, since: float) -> None:
        """Count straight climbs as growth, from now until they stop."""
        self.horizon[ranks], self.rate[ranks] = 0, rate[ranks]
        self.since[ranks] = max(since, self._times(0)[0])

    def peak(self, rank: int, rate: float) -> float:
        """Return how high a growing rank's peaks now reach: its floor, plus what a step adds to that."""
        horizon = max(self.horizon[rank], 0)
        swing = self.high[horizon, -7:, rank] - self.low[horizon, -7:, rank] - rate * WIDTHS_S[horizon]
        highest = np.nanmax(self.high[horizon, -3:, rank], initial=0)
        return float(np.fmax(highest, self.level(rank) + np.nanmax(swing, initial=0)))

    def level(self, rank: int) -> float:
        """Return the floor of a rank's last whole bucket."""
        floors = self.low[::-1, :-1, rank].ravel()
        floors = floors[floors == floors]
        return float(floors[-1]) if len(floors) else np.nan

    def slope(self, rank: int, since: float) -> tuple[float, float]:
        """Return the slope of a rank's floors since a time, and its standard error.

        If memory swings within a step, short buckets are noisy, so the horizon with the least error is used.
        """
        fits = []
        for horizon in range(len(WIDTHS_S)):
            times, floors = self._times(horizon)[:-1], self.low[horizon, :-1, rank].astype(float)
            known = (floors == floors) & (times >= since)
            if known.sum() >= _SMOOTH_BUCKETS - 1:
                times, floors = times[known] - times[known].mean(), floors[known] - floors[known].mean()
                slope = times @ floors / (times @ times)
                scatter = np.sum((floors - slope * times) ** 2) / (len(times) - 2)
                fits.append((float(slope), float(np.sqrt(scatter / (times @ times)))))
        return min(fits, key=lambda fit: fit[1], default=(np.nan, np.nan))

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
            flat = np.abs(change) <= _FLAT_RATIO
            self.steady, steady_at[flat] = np.where(flat, floor, self.steady), now
        self.climbing = np.where(
            change > 0, np.fmax(self.climbing, 0) + 1, np.where(change < 0, 0, self.climbing)
        )

    def _decide(
        self, horizon: int, now: float, thresholds: Thresholds, least_bytes: float, was_steady: Array
    ) -> None:
        low, width = self.low[horizon], WIDTHS_S[horizon]
        floor = low[-1]
        ratio = thresholds.memory_growth_ratio if horizon else thresholds.memory_fast_growth_ratio
        candidates = _risen(low, ratio, least_bytes)
        if not (np.count_nonzero(candidates) or np.count_nonzero(self.horizon == horizon)):
            return
        times, growing = self._times(horizon), np.zeros(len(floor), bool)
        if candidates.any():
            # A rise that stays below the top of the last tooth is only the next tooth.
            candidates &= ~((floor <= 1.02 * self.tooth) & (self.fell < now - (_SMOOTH_BUCKETS - 1) * width))
            # A long horizon still shows growth after a shorter one has seen it stop. Do not report it again.
            candidates &= ~(self.stopped > now - 2 * width) | (horizon == 0)
            was_steady = was_steady | (2 * was_steady.sum() >= len(was_steady))
            if horizon == 0:
                # A minute of growth is a warm-up, unless the rank or most of its peers had been steady.
                peers = (
                    median_of_all(self.steady) if 2 * np.isfinite(self.steady).sum() >= len(floor) else np.nan
                )
                loading = ~(floor <= _RAMP_FACTOR * np.where(np.isnan(self.steady), peers, self.steady))
            else:
                # The first bucket is incomplete, and a rise from almost nothing is only loading.
                candidates &= np.sum(low == low, axis=0) > _SMOOTH_BUCKETS
                loading = (floor > _RAMP_FACTOR * low[-_SMOOTH_BUCKETS]) & (horizon == 1)
            candidates &= was_steady | ~loading
        for rank in np.flatnonzero(candidates).tolist():
            known = low[:, rank] == low[:, rank]
            found = _growth(times[known], low[known, rank].astype(float), width, ratio, least_bytes)
            growing[rank] = found is not None
            if found and not 0 <= self.horizon[rank] < horizon:
                self.horizon[rank], self.rate[rank] = horizon, found[0]
                self.since[rank] = np.fmin(self.since[rank], found[1])
                # Fit the rate over all of the growth, so that one odd bucket matters less.
                if np.sum(longer := known & (times >= self.since[rank])) > _SMOOTH_BUCKETS + 1:
                    rate = _theil_sen(times[longer], low[longer, rank].astype(float))
                    latest = np.diff(low[-4:, rank]) / width
                    self.rate[rank] = rate if rate > found[0] / 2 else found[0]
                    if latest.min() > _SPEEDING_UP * rate:
                        self.rate[rank] = median_of_all(latest)

        # Stairs can be five buckets apart.
        quiet = 3 if horizon == 0 else 5
        risen = floor - np.fmin.reduce(low[-quiet - 1 : -1], axis=0)
        over = (self.horizon == horizon) & ~growing & (risen < self.rate * width * quiet / 4)
        # After a gap, as during a capture, the only earlier floor may be a few seconds old.
        over &= np.isfinite(low[-quiet - 1 : -(quiet + 1) // 2]).any(axis=0)
        self.horizon[over], self.rate[over], self.since[over], self.stopped[over] = -1, np.nan, np.nan, now


def _risen(low: Array, ratio: float, least_bytes: float) -> Array:
    """Tell by rank whether the last floor is far enough above the lowest to be worth a closer test."""
    lowest = np.fmin.reduce(low, axis=0)
    return np.asarray(low[-1] - lowest >= np.maximum(ratio * lowest, least_bytes))


def _growth(
    times: Array, floors: Array, width: float, ratio: float, least_bytes: float
) -> tuple[float, float] | None:
    # A checkpoint or validation can free memory for a moment, which lowers the floor of one bucket.
    sunk = np.flatnonzero(floors[1:-1] < (1 - _FLAT_RATIO) * np.minimum(floors[:-2], floors[2:])) + 1
    if len(sunk) == 1:
        times, floors = np.delete(times, sunk), np.delete(floors, sunk)

    def enough(found: tuple[float, float] | None, ratio: float) -> bool:
        first = floors[np.searchsorted(times, found[1])] if found else np.inf
        return bool(floors[-1] - first >= max(ratio * first, least_bytes))

    if enough(found := smooth_rate(times, floors), ratio) or enough(
        found := stair_rate(times, floors, width, 4), ratio
    ):
        return found
    # Three stairs could be chance, unless they are tall and minutes apart.
    found = stair_rate(times, floors, width, 3) if width > WIDTHS_S[0] else None
    return found if enough(found, 1.5 * ratio) else None
