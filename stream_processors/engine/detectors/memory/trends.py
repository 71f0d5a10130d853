"""Tests on one rank's floors: whether they grow, how fast, and whether chance could explain it."""

from typing import NamedTuple

import numpy as np

from rankwatch._internal.model.columns import Array
from stream_processors.engine.support.arrays import median_of_all

SMOOTH_BUCKETS = 6
# Between 10 s buckets, a floor that moves less than this share is steady.
FLAT_RATIO = 0.003
# Twelve readings come in rising order by chance once in 480 million times. Six do once in 720.
_SURE_SAMPLES = 12
# A floor is above the noise if it has risen by this many swings, and this share of all the growth.
_SWING_MARGIN = 1.5
_ABOVE_RATIO = 0.05
# The lowest of fewer samples than this moves almost as much as the samples do.
_SAMPLES_FOR_A_FLOOR = 4
# Log evidence that a straight line must have. Noise reaches it in under e^-20 of the fits.
_STRAIGHT_NATS = 20.0
# Readings are rounded, so a better fit than this proves no more.
_LEAST_MISFIT = 1e-6
# One jump fits any two levels.
_LEAST_RISES = 3


class Growth(NamedTuple):
    rate: float
    # The time of the last floor before it.
    start: float


class Noise(NamedTuple):
    """What stands behind one rank's floors."""

    samples_per_floor: float
    samples_ever: float
    # How far memory usually falls from one bucket's peak to the next one's floor: in buckets of this width,
    # and the most in this or a wider one. A leak alone never falls, so it adds nothing to these.
    swing: float
    widest_swing: float
    # The most that it has fallen from any peak in those buckets.
    deepest_fall: float


def _smooth(times: Array, floors: Array) -> Growth | None:
    """Return the growth, if the last six floors all rise by similar amounts."""
    times, floors = times[-SMOOTH_BUCKETS:], floors[-SMOOTH_BUCKETS:]
    if len(floors) < SMOOTH_BUCKETS:
        return None
    rises = np.diff(floors) / np.diff(times)
    middle = median_of_all(rises)
    levelling_off = rises[-2:].sum() < 0.55 * rises[:2].sum()
    if middle <= 0 or rises.min() < middle / 4 or rises.max() > 3 * middle or levelling_off:
        return None
    return Growth(theil_sen(times, floors), float(times[0]))


def theil_sen(times: Array, floors: Array) -> float:
    first, second = np.triu_indices(len(floors), 1)
    return median_of_all((floors[second] - floors[first]) / (times[second] - times[first]))


def _stairs(times: Array, floors: Array, width: float, least_stairs: int) -> Growth | None:
    """Return the growth, if the floor climbs in even stairs that have not stopped."""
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
    return Growth(median_of_all(heights) / float(gaps.mean()), float(times[stairs[0]]))


def find_growth(times: Array, floors: Array, width: float, ratio: float, least_bytes: float) -> Growth | None:
    """Return the growth that the floors end with, if it has the shape and the size of a leak."""
    times, floors = _without_dip(times, floors)

    def enough(found: Growth | None, ratio: float) -> bool:
        first = floors[np.searchsorted(times, found.start)] if found else np.inf
        return bool(floors[-1] - first >= max(ratio * first, least_bytes))

    if enough(found := _smooth(times, floors), ratio) or enough(
        found := _stairs(times, floors, width, 4), ratio
    ):
        return found
    # Three stairs could be chance, unless they are tall and minutes apart.
    found = _stairs(times, floors, width, 3) if width >= 60 else None
    return found if enough(found, 1.5 * ratio) else None


def _without_dip(times: Array, floors: Array) -> tuple[Array, Array]:
    """A checkpoint or validation can free memory for a moment, which lowers the floor of one bucket."""
    sunk = np.flatnonzero(floors[1:-1] < (1 - FLAT_RATIO) * np.minimum(floors[:-2], floors[2:])) + 1
    return (np.delete(times, sunk), np.delete(floors, sunk)) if len(sunk) == 1 else (times, floors)


def is_beyond_chance(times: Array, floors: Array, growth: Growth, noise: Noise) -> bool:
    """Tell whether memory that only varies could not have given this growth.

    Either many samples lie above the range in which memory varies, or the floors are too straight for noise.
    """
    times, floors = _without_dip(times, floors)
    grown = floors[times >= growth.start]
    is_sparse = noise.samples_per_floor < _SAMPLES_FOR_A_FLOOR
    # Floors with few samples can be anywhere that memory has been.
    varies_by = noise.deepest_fall if is_sparse else noise.widest_swing
    above = grown - grown[0] > _SWING_MARGIN * varies_by + _ABOVE_RATIO * (grown[-1] - grown[0])
    if above.sum() * noise.samples_per_floor >= _SURE_SAMPLES:
        return True
    if noise.samples_ever < _SURE_SAMPLES:
        return False
    rise = float(np.diff(grown).max())
    if above[-1]:
        return _straightness_nats(floors, rise, SMOOTH_BUCKETS - 1) >= _STRAIGHT_NATS
    # Noise with a few fixed levels can fit a few floors exactly, so many must fit.
    is_repeated = noise.swing < noise.widest_swing / 2
    return (
        not is_sparse
        and _straightness_nats(floors, rise, _SURE_SAMPLES, repeated=is_repeated) >= _STRAIGHT_NATS
    )


def _straightness_nats(floors: Array, rise: float, least_floors: int, *, repeated: bool = False) -> float:
    """Return the log evidence that the last floors are flat except for equal rises, in their best fit.

    This is the t-test of a regression on the number of rises so far. With `repeated`, memory varies more
    slowly than the buckets, so equal floors count as one reading.
    """
    rises, best = np.append(0, np.cumsum(np.diff(floors) > rise / 2)), 0.0
    for count in range(least_floors, len(floors) + 1):
        x, y = rises[-count:] - rises[-count:].mean(), floors[-count:] - floors[-count:].mean()
        if rises[-1] - rises[-count] >= _LEAST_RISES:
            readings = 1 + np.count_nonzero(np.diff(floors[-count:])) if repeated else count
            misfit = 1 - (x @ y) ** 2 / (x @ x) / (y @ y)
            best = max(best, -(readings - 2) / 2 * float(np.log(max(misfit, _LEAST_MISFIT))))
    return best


def longest_pause_s(times: Array, floors: Array, rate: float) -> float:
    """Return how long growth may have paused between two rises, or 0 if every floor rose."""
    rose = np.flatnonzero(np.diff(floors) >= rate * np.diff(times) / 2)
    return float(np.diff(times[rose + 1])[np.diff(rose) > 1].max(initial=0))


def last_rise_began(times: Array, floors: Array) -> float:
    """Return the time of the floor before the last large rise."""
    rises = np.diff(floors)
    return float(times[np.flatnonzero(rises >= rises[-5:].max() / 4)[-1]])
