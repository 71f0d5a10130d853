"""A sequential test (an e-process) of whether a rank is slower than its peers by more than noise explains.

In each step a rank gets a score z: its excess over its peers in units of the noise, capped. The evidence is
the product of exp(rate * z) over the steps. Each factor is divided by its mean under the job's own noise, so
spikes count for little in a job that often has them, as from garbage collection. By Ville's inequality, noise
alone reaches e^n with a probability of at most e^-n. A large excess needs fewer steps than a small one.

That holds for noise that is independent from step to step. A rank that passes must also pass `wander.py`.
"""

from dataclasses import dataclass, replace

import numpy as np

from rankwatch._internal.model.columns import Array
from rankwatch._internal.model.thresholds import Thresholds
from stream_processors.engine.detectors.straggler import wander
from stream_processors.engine.support.arrays import (
    MAD_TO_SIGMA,
    clip,
    mean,
    median,
    or_zero,
    pick,
    running_total,
)

# However strong the evidence, a rank is not slow in fewer steps than this.
MIN_STEPS = 5
_MAX_STEPS = 32
# One rate for small excesses, and one for large.
_RATES = np.array([1.25, 2.5])
_SCORE_CAP = 3.5
# The mean of exp(rate * z) under normal noise. The job's own mean is used only if it is higher.
_NORMAL = np.linspace(-6, 6, 241)
_MIN_NOISE_MEAN = np.array(
    [
        np.average(np.exp(r * np.clip(_NORMAL, -1, _SCORE_CAP)), weights=np.exp(-(_NORMAL**2) / 2))
        for r in _RATES
    ]
)
_MIN_NOISE_RATIO = 0.005
# A rank that is slow in fewer of its steps than this is only late now and then.
_PERSISTENT_RATIO = 0.7
# A rank that has been named must look healthy over this many steps to be cleared.
_RECOVERY_STEPS = 12
# Two clearly slow steps give this much evidence. Noise gives it in one test out of fifty.
_WEAK_EVIDENCE_NATS = 4.0
# A test that never decides alone needs this share of the evidence.
SECOND_TEST_SHARE = 2 / 3
# A series with fewer steps than this has been tested fewer times, so it needs less evidence. The discount is
# its share of these steps, to one of two powers. It is larger without a history, as in a device-timing
# window, which ends too soon to gather more. Both powers were tuned on simulated jobs.
_FULL_HISTORY_STEPS = 256
_DISCOUNT_WITH_HISTORY, _DISCOUNT_WITHOUT_HISTORY = 0.75, 1.25
# An excess that has lasted for this many blocks needs only the test against wander.
_LASTING_BLOCKS = 8
_MIDDLE_OFFSETS = np.arange(3)[:, None, None]


@dataclass(frozen=True)
class Comparison:
    """`excess` and `peer_median` are by step and rank, the rest by rank. NaN where there are no peers."""

    excess: Array
    peer_median: Array
    # Whether the evidence is sufficient, and over how many of the last steps it was gathered.
    slow: Array
    steps: Array
    # Whether the evidence would be sufficient if the job's noise did not wander.
    looks_slow: Array
    # The excess over the last few steps, as a share of the peer median.
    recent_ratio: Array
    # Whether there is some evidence, even if it is from too few steps.
    has_weak_evidence: Array
    # The noise from step to step, as a share of the peer median.
    noise_ratio: Array

    def ratio(self, steps: slice = slice(None)) -> Array:
        """Return the excess in some steps as a share of the peer median."""
        return np.asarray(self.excess[steps] / np.maximum(self.peer_median[steps], 1e-9), float)

    def of_steps(self, rows: Array) -> "Comparison":
        return replace(self, excess=self.excess[rows], peer_median=self.peer_median[rows])


def compare(
    values: Array, peer_sets: tuple[Array, ...], thresholds: Thresholds, past: wander.Past | None = None
) -> Comparison:
    """Compare a time, by step and rank, within each set of peers. `past` reaches further back."""
    ranks = values.shape[1]
    peer_medians = np.full(values.shape, np.nan, values.dtype)
    nats, recent_nats, steps = np.zeros(ranks), np.zeros(ranks), np.full(ranks, MIN_STEPS)
    noise = np.full(ranks, np.nan)
    for sets in peer_sets:
        members = values.take(sets, 1)
        peer_medians[:, sets] = peer_median = _peer_median(members, thresholds.straggler_excess_ratio)
        if len(values) >= MIN_STEPS:
            nats[sets], steps[sets], recent_nats[sets], noise[sets] = _weigh(
                members - peer_median, peer_median, thresholds.straggler_excess_ratio
            )
    excess = values - peer_medians

    slow = nats >= thresholds.straggler_evidence_nats + np.log(ranks)
    if slow.any():
        ratio = (excess[:, slow] / np.maximum(peer_medians[:, slow], 1e-9)).astype(float)
        ratio[np.arange(len(values))[:, None] < len(values) - steps[slow]] = np.nan
        size = median(ratio)
        persistent = np.sum(ratio > size / 4, axis=0) >= _PERSISTENT_RATIO * np.sum(ratio == ratio, axis=0)
        current = median(ratio[-MIN_STEPS:]) >= size / 2
        slow[slow] = (size >= wander.HEALTHY_LEVEL * thresholds.straggler_excess_ratio) & persistent & current
    recent = median(excess[-_RECOVERY_STEPS:] / np.maximum(peer_medians[-_RECOVERY_STEPS:], 1e-9))
    has_weak_evidence = np.maximum(nats, recent_nats) >= _WEAK_EVIDENCE_NATS + np.log(ranks)
    comparison = Comparison(excess, peer_medians, slow, steps, slow.copy(), recent, has_weak_evidence, noise)
    if past and past.steps_after >= wander.BLOCK_STEPS and len(past.blocks) >= _LASTING_BLOCKS:
        lasting = _has_lasted(comparison, past, thresholds.straggler_excess_ratio) & ~slow
        slow[lasting] = comparison.looks_slow[lasting] = True
        steps[lasting] = min(len(values), _MAX_STEPS)
    for sets in peer_sets if slow.any() else ():
        if slow[sets].any():
            slow[sets[slow[sets]]] = _is_beyond_wander(comparison, sets, thresholds, past)
    return comparison


def _has_lasted(comparison: Comparison, past: wander.Past, least_ratio: float) -> Array:
    """Tell which ranks have long had an excess that is too small for the evidence of `_MAX_STEPS` steps."""
    floor = wander.HEALTHY_LEVEL * least_ratio
    # Louder noise is skewed enough to move the means of the blocks.
    found = (comparison.noise_ratio <= least_ratio) & (comparison.recent_ratio >= floor)
    found[found] = median(past.blocks[-_LASTING_BLOCKS:, found].astype(float)) >= floor
    return np.asarray(found)


def _is_beyond_wander(
    comparison: Comparison, sets: Array, thresholds: Thresholds, past: wander.Past | None
) -> Array:
    noise = comparison.noise_ratio[sets]
    ratio = comparison.ratio().take(sets, 1)
    needed = thresholds.straggler_evidence_nats + np.log(len(comparison.slow))
    steps = wander.without_runs_of_pauses(wander.without_spikes(ratio, noise), ratio, needed)
    series = wander.Series(steps, wander.in_blocks(steps), 0, bool(past and past.only_change))
    if past and len(past.blocks) * wander.BLOCK_STEPS + past.steps_after >= len(steps):
        series = series._replace(
            blocks=past.blocks.take(sets, 1).astype(float), steps_after_blocks=past.steps_after
        )
    tested = comparison.slow[sets]
    nats, seen = wander.evidence_nats(series, noise[:, 0], tested, thresholds.straggler_excess_ratio)
    power = _DISCOUNT_WITH_HISTORY if past else _DISCOUNT_WITHOUT_HISTORY
    chances = len(comparison.slow) * min(seen / _FULL_HISTORY_STEPS, 1) ** power
    return np.asarray(nats >= SECOND_TEST_SHARE * thresholds.straggler_evidence_nats + np.log(chances))


def _peer_median(members: Array, least_ratio: float) -> Array:
    """Return for each step, set and member the median of the other members that look healthy."""
    # Up to half of a set may be slow, as when one of two nodes is. Slow ranks must not raise the median.
    last = members[-8:]
    lately = median(last)
    lower = median(lately, 1, lower=True)[:, None]
    apart = last - median(last, 2)[..., None]
    step_noise = or_zero(median(mean(np.abs(apart[1:] - apart[:-1])), 1))
    healthy = np.where(
        lately > lower + np.maximum(least_ratio * lower, 1.5 * step_noise[:, None]), np.nan, members
    )

    ordered = np.sort(healthy, axis=2)
    count = (ordered == ordered).sum(2)
    # Whichever member is left out, the median of the rest lies among the three values from here on.
    first = (count - 2) // 2
    low, middle, high = pick(ordered, clip(first + _MIDDLE_OFFSETS, 0, members.shape[2] - 1), 2)
    odd = count % 2 == 1
    # For a member at or below `low`, one at `middle`, one above that, and one that does not look healthy.
    one = np.array([middle, low, low, middle])
    other = np.where(odd, np.array([high, high, middle, middle]), np.array([middle, low, low, low]))
    choices = (one + other) / 2
    choices[:3, count <= 1] = np.nan
    case = (healthy > low[..., None]).view(np.int8) + (healthy > middle[..., None]).view(np.int8)
    case += 3 * np.isnan(healthy).view(np.int8)
    rows = np.arange(0, choices.size, len(choices)).reshape(*count.shape, 1)
    return np.asarray(choices.transpose(1, 2, 0).take(rows + case))


def _weigh(excess: Array, peer_median: Array, least_ratio: float) -> tuple[Array, Array, Array, Array]:
    """Return by set and member: the log evidence, its steps, the best of the last five, and the noise."""
    sets, size = excess.shape[1:]
    level = median(median(peer_median[-8:], 2))
    # Noise grows with the work, so scale steps from before a slowdown of the whole job to the current level.
    excess = excess * clip(level[:, None] / np.maximum(peer_median, 1e-9), 0.5, 2)
    # Differences between steps measure the noise, because a lasting fault cancels out in them.
    changes = (excess[1:] - excess[:-1]).transpose(1, 0, 2).reshape(sets, -1)
    changes = changes[:, :: max(1, changes.shape[1] // 20_000) | 1] / np.sqrt(2)
    noise = median(np.abs(changes), 1) * MAD_TO_SIGMA
    if size > 32:
        # Unevenness that lasts a few steps shows only across ranks.
        noise = np.fmax(noise, median(median(np.abs(excess[-8:]), 2, lower=True)) * MAD_TO_SIGMA)
    noise = np.maximum(noise, _MIN_NOISE_RATIO * level + 1e-9)[:, None]

    # An excess that is real but too small to matter must not pile up evidence.
    unimportant = np.maximum(least_ratio * level[:, None] - noise, 0)
    score = clip((excess[: -_MAX_STEPS - 1 : -1] - unimportant) / noise, -1, _SCORE_CAP)
    null = clip(changes / noise, -1, _SCORE_CAP)
    null = null[null == null]
    total, seen = running_total(or_zero(score)), running_total(score == score, np.int8)
    best = np.full(score.shape, -np.inf)
    for rate, min_noise_mean in zip(_RATES, _MIN_NOISE_MEAN, strict=True):
        # Add one spike to those seen, because a short history may have missed them.
        noise_mean = (np.exp(rate * null).sum() + np.exp(rate * _SCORE_CAP)) / (len(null) + 1)
        np.maximum(best, rate * total - np.log(max(noise_mean, min_noise_mean)) * seen, out=best)
    recent_nats = best[:MIN_STEPS].max(0)
    best[seen < MIN_STEPS] = -np.inf
    return (
        best.max(0) - np.log(len(_RATES)),
        best.argmax(0) + 1,
        recent_nats,
        noise / np.maximum(level[:, None], 1e-9),
    )
