"""Compares a job's loss with its own past. A sample is the median over the ranks, once a second or a step."""

import math

import msgspec
import numpy as np

from rankwatch._internal.model.columns import Array
from rankwatch._internal.model.thresholds import Thresholds
from stream_processors.engine.support.state_codec import Saved, no_values

_PAST_SAMPLES = 300
_MIN_PAST_SAMPLES = 16
# A shorter past has shown only a part of the loss's range, so a spike must rise further in proportion.
_SETTLED_SAMPLES = 64
# A spike takes a few steps to rise, so the newest samples are not yet part of the past.
_RISE_SAMPLES = 4
# The highest and lowest samples of the past are left out, so that one bad batch does not hide a spike.
_OUTLIERS = 2
# How far the loss wanders is measured on this many samples.
_WANDER_SAMPLES = 64
# A spike is this many times the usual move, both measured in logarithms.
_WANDER_FACTOR = 8.0
# A rise below this share of the highest loss so far is the noise of a loss that has come close to zero.
_PEAK_RATIO = 0.01
# High samples in a row before a spike counts, and usual ones before it is over.
_STAY_SAMPLES = 5
_BACK_SAMPLES = 3
# Nothing more is learned from a longer burst, and a spike can last for days.
_MAX_HELD_SAMPLES = 32


class Spike(Saved):
    past: Array = msgspec.field(default_factory=no_values)
    peak: float = 0.0
    # The samples of a rise that is under way. They stay out of the past, or the spike would become usual.
    held: list[float] = msgspec.field(default_factory=list)
    # When that rise began in job time, the top of the past then, and the level below which it is over.
    since: float = 0.0
    usual: float = 0.0
    back_below: float = 0.0
    has_stayed: bool = False
    back_samples: int = 0

    def add(self, level: float, now: float, thresholds: Thresholds) -> None:
        if self.held and level >= self.back_below:
            self.held = [*self.held[-_MAX_HELD_SAMPLES:], level]
            self.back_samples = 0
            lasted = now - self.since >= thresholds.loss_spike_persist_s
            self.has_stayed |= lasted and len(self.held) >= _STAY_SAMPLES
        elif self.has_stayed:
            self.back_samples += 1
            if self.back_samples >= _BACK_SAMPLES:
                self.held, self.has_stayed = [], False
        elif not self.held and (bounds := self._exceeded(level, thresholds)):
            self.held, self.since, self.usual = [level], now, bounds[0]
            self.back_below = sum(bounds) / 2
        else:
            # A burst that ended by itself is part of how this job behaves.
            self.past = np.concatenate([self.past, [*self.held, level]])[-_PAST_SAMPLES:]
            self.held = []
            self.peak = max(self.peak, min(map(abs, self.past[-_OUTLIERS - 1 :].tolist())))

    def _exceeded(self, level: float, thresholds: Thresholds) -> tuple[float, float] | None:
        """If the level is a spike, return the top of the past and the limit."""
        past, ratio = self.past[:-_RISE_SAMPLES], thresholds.loss_spike_ratio
        if len(past) < _MIN_PAST_SAMPLES:
            return None
        # The limit is never below this, so a healthy job's past is rarely sorted.
        recent = min(past[-_OUTLIERS - 1 :].tolist())
        if level <= recent + (ratio - 1) * abs(recent) / 2:
            return None
        low, high = np.sort(past)[[_OUTLIERS, -_OUTLIERS - 1]].tolist()
        rise = (max(ratio, _wander_ratio(past)) - 1) * max(abs(high), high - low)
        rise *= max(_SETTLED_SAMPLES / len(past), 1)
        limit = high + max(rise, thresholds.loss_spike_rise, _PEAK_RATIO * self.peak)
        return (high, limit) if level > limit else None


def _wander_ratio(past: Array) -> float:
    """Return the factor by which a positive loss may move by itself, as in RL or while a loss scale grows."""
    count = min(len(past), _WANDER_SAMPLES) // _RISE_SAMPLES * _RISE_SAMPLES
    levels = np.median(past[-count:].reshape(-1, _RISE_SAMPLES), axis=1)
    if levels.min() <= 0:
        return 1.0
    move = float(np.abs(np.diff(np.log(levels))).mean())
    # A short past may have been calm by chance. Above 700, the result would not fit in a float.
    return math.exp(min(_WANDER_FACTOR * math.sqrt(_WANDER_SAMPLES / count) * move, 700))
