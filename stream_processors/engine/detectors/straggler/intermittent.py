"""Finds ranks that are slow in some of their steps, such as a third, and level with their peers in the rest.

The evidence is how often a rank turns slow from one step to the next, against how often its peers do. Noise
that wanders has no such jumps, and spikes that all ranks have, as from garbage collection, cancel out.
"""

import numpy as np

from rankwatch._internal.model.columns import Array
from rankwatch._internal.model.thresholds import Thresholds
from stream_processors.engine.detectors.straggler.evidence import SECOND_TEST_SHARE, Comparison
from stream_processors.engine.steps.baseline import RECENT_STEPS
from stream_processors.engine.support.arrays import median_of_all

# A slow step exceeds the peers by this many standard deviations of the noise.
_SLOW_STEP = 2.5
# Or by this many times the least excess: in a pair, the slow steps themselves can pass for noise.
_ALWAYS_SLOW = 4.0
# Its slow steps must exceed its other steps by this many times that.
_LEAST_GAP_RATIO = 1.25
# The spans that are tested, in blocks.
_SPANS = np.array([4, 6, 8, 12, 16, 24, 32])
# With fewer onsets than this, no span has enough evidence.
_MIN_ONSETS = 4
# A rank that has been named is cleared when it is slow in under this part of the least share of recent steps.
_CLEARED_RATIO = 0.4
# A rank that is slow in more of its steps than this is steadily slow.
_STEADY_RATIO = 0.8


def _least_excess(noise_ratio: Array, least_ratio: float) -> Array:
    return np.asarray(np.fmin(np.fmax(_SLOW_STEP * noise_ratio, least_ratio), _ALWAYS_SLOW * least_ratio))


def onsets(ratio: Array, noise_ratio: Array, least_ratio: float) -> Array:
    """Tell by step and rank whether it is slow, and has become so since the step before."""
    least = _least_excess(noise_ratio, least_ratio)
    return np.asarray((ratio >= least) & (np.diff(ratio, axis=0, prepend=ratio[:1]) >= least))


def turn_slow_often(counts: Array, peer_sets: tuple[Array, ...], thresholds: Thresholds) -> Array:
    """Return the ranks with more onsets than chance allows. `counts` is by block and rank."""
    found = np.zeros(counts.shape[1], bool)
    totals = counts[::-1].cumsum(0)[np.minimum(_SPANS, len(counts)) - 1]
    for sets in peer_sets if totals.max() >= _MIN_ONSETS else ():
        own = totals.take(sets, 1).astype(float)
        # Up to half of a set may be at fault. Leave out the ranks with far more onsets than the quieter half.
        typical = np.sort(own, 2)[..., [(sets.shape[1] - 1) // 2]]
        usual = own <= 2 * typical + _MIN_ONSETS
        peers = np.maximum(usual.sum(2, keepdims=True), 1)
        theirs = (own * usual).sum(2, keepdims=True)
        # The log likelihood ratio of two Poisson rates against one.
        shared = np.maximum(own + theirs, 1) / (peers + 1)
        nats = own * np.log(np.maximum(own, 1) / shared) + theirs * np.log(
            np.maximum(theirs, 1) / peers / shared
        )
        needed = SECOND_TEST_SHARE * thresholds.straggler_evidence_nats + np.log(len(found))
        found[sets] = (~usual & (nats >= needed)).any(0)
    return np.flatnonzero(found)


def slow_steps(comparison: Comparison, ranks: Array, least_ratio: float) -> Array:
    """Tell by step whether any of the ranks is slow by about as much as when it turns slow."""
    slow = np.zeros(len(comparison.excess), bool)
    for rank in ranks.tolist():
        ratio = comparison.excess[:, rank] / np.maximum(comparison.peer_median[:, rank], 1e-9)
        least = float(_least_excess(comparison.noise_ratio[rank], least_ratio))
        # The evidence is in the onsets, so only steps like those count: not wander between two checkpoints.
        size = median_of_all(ratio[onsets(ratio, comparison.noise_ratio[rank], least_ratio)])
        usual = median_of_all(ratio[ratio < size / 2])
        # Otherwise the rank is a little slow all the time, and these steps are only the top of its noise.
        if size - usual >= _LEAST_GAP_RATIO * least:
            slow |= ratio >= max(least, size / 2, (size + usual) / 2)
    return slow


def is_frequent(slow: Array, thresholds: Thresholds, *, named: bool) -> bool:
    """Tell whether enough steps are slow to name a rank, or to keep naming it."""
    least, recent = thresholds.straggler_share_ratio, float(slow[-RECENT_STEPS:].mean())
    if named:
        return _CLEARED_RATIO * least < recent <= _STEADY_RATIO
    return (
        len(slow) >= RECENT_STEPS
        and max(least, 1e-9) <= min(float(slow.mean()), recent)
        and recent <= _STEADY_RATIO
    )
