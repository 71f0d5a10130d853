"""Telling a change from noise, for two samples of step times."""

import math
from typing import NamedTuple

import numpy as np

from rankwatch._internal.model.columns import Array

# With fewer steps on either side, no order of them is unlikely enough to count as evidence.
MIN_STEPS = 3
# One false alarm in a thousand, since a gate runs on every commit. A few steps cannot reach it, so
# samples that do not overlap at all count as well.
_Z = 3.29
# Steps of one run are more alike than two runs are, and rank tests cannot see that. Runs of the same code
# differ by a few percent even on a quiet machine.
MIN_CHANGE_RATIO = 0.03
# Interference only ever adds time, so a real change moves the fastest steps too: by half of what it moves
# the median, or, where noise inflates the median, by more than the fastest steps of two runs differ.
_FAST_QUANTILE = 0.1
_MIN_FAST_SHARE = 0.5
_CLEAR_FAST_RATIO = 0.05


class Shift(NamedTuple):
    # The new median less the old.
    change: float
    # None when there are too few steps to tell.
    real: bool | None


def shift(base: Array, new: Array) -> Shift:
    """Compare medians. The change is real if a rank-sum test finds it and the fastest steps share it."""
    change = float(np.median(new) - np.median(base))
    if min(len(base), len(new)) < MIN_STEPS:
        return Shift(change, None)
    if abs(change) <= MIN_CHANGE_RATIO * float(np.median(base)):
        return Shift(change, False)
    ordered, pairs = np.sort(base), len(base) * len(new)
    slower = (np.searchsorted(ordered, new, "left").sum() + np.searchsorted(ordered, new, "right").sum()) / 2
    z = (slower - pairs / 2) / math.sqrt(pairs * (len(base) + len(new) + 1) / 12)
    fast = float(np.quantile(base, _FAST_QUANTILE))
    fast_change = (float(np.quantile(new, _FAST_QUANTILE)) - fast) * math.copysign(1, change)
    shared = fast_change > 0 and fast_change >= min(_MIN_FAST_SHARE * abs(change), _CLEAR_FAST_RATIO * fast)
    return Shift(change, bool(abs(z) >= _Z or slower in (0, pairs)) and shared)


def tail_shift(base: Array, new: Array) -> bool:
    """Tell whether p99 moved: far more of one sample than of the other lie beyond the lower p99."""
    low, high = sorted(float(np.quantile(sample, 0.99)) for sample in (base, new))
    beyond = [int((sample > low).sum()) for sample in (base, new)]
    pooled = sum(beyond) / (len(base) + len(new))
    spread = math.sqrt(pooled * (1 - pooled) * (1 / len(base) + 1 / len(new)))
    gap = abs(beyond[0] / len(base) - beyond[1] / len(new))
    return high > low * (1 + MIN_CHANGE_RATIO) and gap >= _Z * spread > 0
