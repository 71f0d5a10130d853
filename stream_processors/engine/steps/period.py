"""Finds the length of a step in a rank's operations, for jobs that give no marks."""

import math

import numpy as np

from rankwatch._internal.model.columns import Array

# A pattern must repeat this often to count.
_REPEATS = 4
# Operations that come once, at start-up or at a checkpoint, each break the pattern in two places.
_ONE_OFF_MISMATCHES = 4
_MAX_MISMATCH_RATIO = 0.1
# How much neighbouring steps may differ in length, as a share of their sum. Noise of 10% gives 0.06.
_MAX_IRREGULARITY = 0.12
# A repeating run of this many different calls is a step, and not a layer, even if some take far longer.
_DISTINCT_UNIT = 8


def find_period(tokens: Array, start: Array, end: Array) -> int | None:
    """Return the number of operations in a step: the shortest that repeats both in kind and in length."""
    longest = len(tokens) // _REPEATS
    if longest < 2:
        return None
    mismatches = np.array([np.count_nonzero(tokens[p:] != tokens[:-p]) for p in range(1, longest + 1)])
    if mismatches.min() > _MAX_MISMATCH_RATIO * len(tokens):
        return None
    unit = 1 + int(np.argmax(mismatches <= mismatches.min() + _ONE_OFF_MISMATCHES + len(tokens) // 1000))
    # Evaluation and training together fit only a common multiple of both. Training makes more calls.
    early, late = shortest_repeat(tokens[: 2 * unit], unit), shortest_repeat(tokens[-2 * unit :], unit)
    if math.lcm(early, late) == unit:
        unit = max(early, late)
    # Start times also reflect another rank's checkpoints, and time outside operations does not. But where
    # operations overlap, little time is outside them. So use whichever is more regular.
    worked = np.cumsum(np.append(0, np.maximum(start[1:] - np.maximum.accumulate(end)[:-1], 0)))

    def irregularity(period: int) -> float:
        return min(_irregularity(times, period, spikes=unit >= _DISTINCT_UNIT) for times in (start, worked))

    # Gradient buckets all look alike, so only the gaps between them show where the step ends.
    for period in range(unit, longest + 1, unit):
        if irregularity(period) <= _MAX_IRREGULARITY:
            # Most of a step is fairly regular too, because it nearly always includes the long gap.
            last = min(max(period * 3 // 2, period + unit), longest) if unit < period else period
            nearby = {each: irregularity(each) for each in range(period, last + 1, unit)}
            return next(each for each, value in nearby.items() if 0.7 * value <= min(nearby.values()))
    return None


def shortest_repeat(tokens: Array, period: int) -> int:
    """Return the smallest divisor of a period after which these tokens repeat exactly, or the period."""
    divisors = (each for each in range(1, period // 2 + 1) if period % each == 0)
    return next((each for each in divisors if np.array_equal(tokens[each:], tokens[:-each])), period)


def _irregularity(times: Array, period: int, *, spikes: bool) -> float:
    """Return how much neighbouring periods differ. With `spikes`, the larger half is ignored."""
    lengths = np.diff(times[::period])
    changes, sums = np.abs(np.diff(lengths)), lengths[1:] + lengths[:-1]
    # Any long run may hold a pause, which shows in two of the changes.
    kept = np.argsort(changes)[: len(changes) - (len(changes) // 2 if spikes else 2 * (len(changes) >= 16))]
    total = sums[kept].sum()
    return float(changes[kept].sum() / total) if total > 0 else np.inf
