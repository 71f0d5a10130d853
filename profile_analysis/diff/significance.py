"""Statistical tests that separate a real change from noise, for two samples of durations."""

import math
from typing import NamedTuple

import numpy as np

from rankwatch._internal.model.columns import Array

# With fewer steps on either side, even the most extreme order of the steps is likely by chance.
MIN_STEPS = 3
# The z-score for one false alarm in a thousand, since CI may compare every commit. Small samples cannot reach
# it, so two samples that do not overlap at all also count as different.
_Z = 3.29
# Runs of the same code differ by a few percent even on a quiet machine. A rank-sum test would call that a
# change, because the steps within one run are more alike than that.
MIN_CHANGE_RATIO = 0.03
# Interference only adds time, so a real change must also move the fastest steps. They must move by half of
# the median's change or, if noise inflates the median, by more than they differ between equal runs.
_FAST_QUANTILE = 0.1
_MIN_FAST_SHARE = 0.5
_CLEAR_FAST_RATIO = 0.05


class Shift(NamedTuple):
    # The new median minus the old one.
    change: float
    # None when there are too few steps to tell.
    real: bool | None


def shift(base: Array, new: Array) -> Shift:
    """Compare medians. A change is real if a Mann-Whitney test finds it and the fastest steps move too."""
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
    """Return whether p99 changed, by a two-proportion z-test on the values above the lower p99."""
    low, high = sorted(float(np.quantile(sample, 0.99)) for sample in (base, new))
    beyond = [int((sample > low).sum()) for sample in (base, new)]
    pooled = sum(beyond) / (len(base) + len(new))
    spread = math.sqrt(pooled * (1 - pooled) * (1 / len(base) + 1 / len(new)))
    gap = abs(beyond[0] / len(base) - beyond[1] / len(new))
    return high > low * (1 + MIN_CHANGE_RATIO) and gap >= _Z * spread > 0
