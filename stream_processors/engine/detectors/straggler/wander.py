"""Tests whether a rank's excess is more than noise that wanders would explain.

Real noise is correlated in time: a GPU warms up, or a host is busy for a while. The mean of many steps then
varies far more than the differences between steps suggest. So the job's noise is fitted as white noise plus
AR(1) noise, from its Allan variance at each time scale. A short history fits many such models. The result is
the chance of the excess under each model, weighted by how well that model fits.
"""

import itertools
from typing import NamedTuple

import numpy as np

from rankwatch._internal.model.columns import Array
from stream_processors.engine.support.arrays import mean, median, median_of_all, or_zero

# Steps that are older than the window are kept as means of this many.
BLOCK_STEPS = 8
# The models: how much of the wander is left after a step, and its variance over that of the white noise.
_COEFFICIENT, _VARIANCE = np.array(
    [(0.0, 0.0), *itertools.product((0.7, 0.9, 0.96, 0.985), (0.05, 0.15, 0.4, 1, 2.5, 6, 20, 1000))]
).T[..., None]
# Most jobs are assumed to have no wander. The slowest wander is the hardest to tell from a fault, and it is
# given little weight: a rank that is slow for a hundred steps is worth naming, whatever the reason.
_LOG_PRIOR = np.select([_VARIANCE == 0, _COEFFICIENT < 0.95, _COEFFICIENT < 0.98], [0.0, -3.5, -7.0], -9.0)[
    :, 0
]
_SCALES = np.array([1, 2, 4, 8, 16, 32, 64, 128])
_SPANS = np.array([5, 6, 8, 11, 16, 22, 32, 45, 64, 90, 128, 180, 256, 360, 512, 720, 1024])
# Shares of the least excess: by how much a healthy rank may differ from its peers, and from its own past.
HEALTHY_LEVEL, _HEALTHY_CHANGE = 0.75, 0.2
# The standard deviation of that first difference.
_HEALTHY_SPREAD = 0.3
# Wander above the least excess is unlikely, by this many nats for each further least excess.
_LARGE_WANDER_NATS = 4.0
# In standard deviations of the noise. A step further than this from its neighbours is a spike.
_SPIKE = 2.5
# One this much further is a pause, as for a checkpoint. It is left out, since many would add up to an excess.
_PAUSE = 8.0
# With pauses in this share of all steps, a rank has three in five steps now and then.
_FREQUENT_RATIO = 0.005
# A larger jump from one step, or one block, to the next is the start or the end of a fault, and not noise.
_STEP_JUMP, _BLOCK_JUMP = 7.0, 12.0
# A squared difference this many times the median is 4.3 standard deviations out.
_OUTLIER = 40.0
# A rank is slow together with those that are tested if it has this share of their excess.
_TOGETHER_RATIO = 0.7
# With this few independent parts in a set, as with two nodes, the peer median hides a third of the variance.
_FEW_UNITS, _HIDDEN_VARIANCE = 3, 1.5
# Differences at every offset hold this many times the information of those that do not overlap.
_OVERLAP_GAIN = 1.4
# More ranks than this add little to the fit.
_MAX_FITTED_RANKS = 256


class Past(NamedTuple):
    """The means of `BLOCK_STEPS` steps by block and rank, and how many steps have come since the last."""

    blocks: Array
    steps_after: int
    # The members do different work, so only a change counts, and not a level.
    only_change: bool = False


class Series(NamedTuple):
    """Excess as a share of the peer median, by time, set of peers and member. The newest comes last."""

    # Without spikes.
    steps: Array
    # Means of `BLOCK_STEPS` steps, which end this many steps before the newest.
    blocks: Array
    steps_after_blocks: int
    only_change: bool


def without_spikes(ratio: Array, noise: Array) -> Array:
    """Pull each value towards the median of the five steps around it. A lasting change stays as it is."""
    middle = median(np.array([ratio[first : len(ratio) - 4 + first] for first in range(5)]))
    middle = middle.take(np.arange(-2, len(ratio) - 2), 0, mode="clip")
    pulled = np.clip(ratio, middle - _SPIKE * noise, middle + _SPIKE * noise)
    return np.where(np.abs(ratio - middle) > _PAUSE * noise, np.nan, pulled)


def without_runs_of_pauses(steps: Array, ratio: Array, needed_nats: float) -> Array:
    """In a job that often pauses, also leave out several pauses in a row, unless chance cannot explain them.

    `steps` is `ratio` without spikes.
    """
    pauses = ratio[np.isnan(steps) & (ratio > 0)]
    if len(pauses) < _FREQUENT_RATIO * ratio.size:
        return steps
    high, chance = ratio > median_of_all(pauses) / 2, len(pauses) / ratio.size
    # The log likelihood ratio of each member's share of high steps, over its last steps.
    count = np.arange(1, len(ratio) + 1)[:, None, None]
    share = np.clip(high[::-1].cumsum(0) / count, chance, 1 - 1e-9)
    nats = count * (share * np.log(share / chance) + (1 - share) * np.log((1 - share) / (1 - chance)))
    return np.where(high & (nats.max(0) < needed_nats), np.nan, steps)


def in_blocks(steps: Array) -> Array:
    """Return the means of whole blocks, the last of which ends with the last step."""
    count = len(steps) // BLOCK_STEPS
    return mean(steps[len(steps) - count * BLOCK_STEPS :].reshape(count, BLOCK_STEPS, *steps.shape[1:]), 1)


def evidence_nats(series: Series, noise: Array, tested: Array, least_ratio: float) -> tuple[Array, int]:
    """Return minus the log of the chance for each tested member, and how many steps it rests on.

    `noise` is by set, from the differences between steps. `tested` is by set and member.
    """
    own = _whole_past(series, tested)
    totals, counts = or_zero(own).cumsum(0), (own == own).cumsum(0)
    # The onset is where the excess has been nearer to its recent size than to zero since.
    onset = (totals - counts * median(own[:16]) / 2).argmax(0) + 1
    set_of = tested.nonzero()[0]
    onsets = np.zeros(len(tested), np.int64)
    onsets[set_of] = onset
    weights, variance, freedom = _fit(series, noise, onsets, tested)
    size = np.sqrt(variance * _VARIANCE[:, 0]) / max(least_ratio, 1e-9)
    weights -= _LARGE_WANDER_NATS * np.maximum(size - 1, 0)
    weights -= np.logaddexp.reduce(weights)

    spans = np.vstack([np.repeat(np.minimum(_SPANS, len(own))[:, None], len(onset), 1), onset])
    after_total, after = (np.take_along_axis(each, spans - 1, 0) for each in (totals, counts))
    after, before = np.maximum(after, 1), np.maximum(counts[-1] - after, 1)
    level = after_total / after
    change = np.where(counts[-1] - after >= _SPANS[0], level - (totals[-1] - after_total) / before, 0)
    sums = [
        _variance_of_sum(each.ravel()).reshape(-1, *each.shape) for each in (after, before, after + before)
    ]
    of_level = sums[0] / after**2
    of_change = of_level + sums[1] / before**2 - (sums[2] - sums[0] - sums[1]) / (after * before)
    scale = variance[:, None, None] * np.maximum(noise / median_of_all(noise), 1)[set_of] ** 2

    def nats(excess: Array, unit_variance: Array) -> Array:
        # The tail of Student's t distribution, since the noise's size is an estimate too.
        squared = np.maximum(excess, 0) ** 2 / (scale * unit_variance)
        return np.asarray(
            -np.logaddexp.reduce(weights[:, None, None] - freedom / 2 * np.log1p(squared / freedom))
        )

    best = nats(change - _HEALTHY_CHANGE * least_ratio, of_change)
    if not series.only_change:
        best = np.maximum(best, nats(level - HEALTHY_LEVEL * least_ratio, of_level))
        best = np.maximum(best, nats(level, of_level + (_HEALTHY_SPREAD * least_ratio) ** 2 / scale))
    # A rank that was a little faster than its peers can slow by the least excess, and still be below it.
    matters = (np.maximum(level, change) >= least_ratio) & (level >= HEALTHY_LEVEL * least_ratio)
    return np.where(matters, best, 0).max(0), len(own)


def _whole_past(series: Series, tested: Array) -> Array:
    """Return the tested members' excess by step, newest first. Older steps repeat the mean of their block."""
    older = series.blocks[:, tested][::-1].repeat(BLOCK_STEPS, 0)
    return np.concatenate(
        [series.steps[:, tested][::-1], older[max(len(series.steps) - series.steps_after_blocks, 0) :]]
    )


def _variance_of_sum(steps: Array) -> Array:
    """Return by model and number of steps the variance of their sum, if the white noise's variance is 1."""
    kept = _COEFFICIENT
    wander = steps * (1 + kept) / (1 - kept) - 2 * kept * (1 - kept**steps) / (1 - kept) ** 2
    return np.asarray(steps + _VARIANCE * wander)


def _fit(series: Series, noise: Array, onsets: Array, tested: Array) -> tuple[Array, Array, float]:
    """Return each model's log weight and the variance of its white noise, and the degrees of freedom."""
    size = tested.shape[1]
    # Ranks that are slow together, as on one node, may share their noise. They count as one.
    lately = mean(series.steps[-BLOCK_STEPS:])
    together = lately >= _TOGETHER_RATIO * median_of_all(lately[tested])
    units = size / max(int(together.sum(1).max()), 1)
    # If they are a large part of their set, the rest are the peer median, and show no noise against it.
    usable = np.isfinite(lately) & (together | (units > _FEW_UNITS) | ~together.any(1, keepdims=True))
    set_of, member = (each[:: -(-usable.size // _MAX_FITTED_RANKS)] for each in (usable | tested).nonzero())
    independent = min(max(units - 1, 1) * len(tested) / len(set_of), 1)

    measured: list[tuple[float, float]] = []
    for source, length, after, jump, scales in (
        (series.steps, 1, 0, _STEP_JUMP, _SCALES[_SCALES < BLOCK_STEPS]),
        (series.blocks, BLOCK_STEPS, series.steps_after_blocks, _BLOCK_JUMP, _SCALES[_SCALES >= BLOCK_STEPS]),
    ):
        values = source[:, set_of, member]
        # How many steps before the newest lies the border between each two values.
        age = after + length * np.arange(len(values) - 1, 0, -1)[:, None]
        breaks = ~(np.abs(np.diff(values, axis=0)) < jump * noise[set_of]) | (
            np.abs(age - onsets[set_of]) < length
        )
        measured += [_allan_variance(values, breaks, scale // length) for scale in scales.tolist()]
    variances, freedoms = np.array(measured).T
    freedoms = freedoms * independent * _OVERLAP_GAIN
    freedom = max(float(freedoms.sum()), 1.0)
    expected = (4 * _variance_of_sum(_SCALES) - _variance_of_sum(2 * _SCALES)) / (2 * _SCALES**2)
    white = np.maximum((freedoms * variances / expected).sum(1) / freedom, 1e-12)
    weights = _LOG_PRIOR - (freedoms * np.log(expected * white[:, None])).sum(1) / 2

    # Peers that stay level with each other cannot be wandering much. If they do not, they may just differ.
    levels = np.where(together, np.nan, mean(series.steps))
    others = np.maximum((levels == levels).sum(1) - 1, 0).sum()
    if others and units > 2:
        apart = np.nansum((levels - mean(levels, 1)[:, None]) ** 2) / others
        steps = np.array([len(series.steps)])
        too_wide = np.maximum(white * _variance_of_sum(steps)[:, 0] / steps**2 / max(apart, 1e-12), 1)
        weights -= (units - 2) * len(tested) / 2 * (np.log(too_wide) + 1 / too_wide)
    if units <= _FEW_UNITS and units < size:
        white = white * _HIDDEN_VARIANCE
    return weights, white, freedom


def _allan_variance(values: Array, breaks: Array, scale: int) -> tuple[float, float]:
    """Return half the mean square difference of neighbouring means, and how many independent ones it has."""
    if len(values) < 2 * scale:
        return 0.0, 0.0
    totals, broken = (
        np.vstack([np.zeros(values.shape[1]), each.cumsum(0)]) for each in (or_zero(values), breaks)
    )
    differences = (totals[2 * scale :] - 2 * totals[scale:-scale] + totals[: -2 * scale]) / scale
    squares = differences[broken[2 * scale - 1 :] == broken[: len(broken) - 2 * scale + 1]] ** 2
    count = len(squares) / (2 * scale)
    if count > 8:
        squares = squares[squares <= _OUTLIER * median_of_all(squares)]
    return (float(squares.mean()) / 2, count) if count else (0.0, 0.0)
