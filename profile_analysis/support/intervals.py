"""Sets of time, stored as sorted intervals that do not touch each other."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from rankwatch._internal.model.columns import Array


@dataclass(frozen=True)
class Intervals:
    """Build one with `Intervals.of`. `|`, `&` and `-` work as they do on sets."""

    start: Array
    end: Array

    @staticmethod
    def of(start: ArrayLike = (), end: ArrayLike = (), *, bridge: float = 0.0) -> "Intervals":
        """Return the union of intervals in any order, closing gaps of up to `bridge`."""
        starts, ends = np.atleast_1d(np.asarray(start, float)), np.atleast_1d(np.asarray(end, float))
        real = ends > starts
        order = np.argsort(starts[real], kind="stable")
        starts, reach = starts[real][order], np.maximum.accumulate(ends[real][order])
        opens = np.ones(len(starts), bool)
        opens[1:] = starts[1:] > reach[:-1] + bridge
        return Intervals(starts[opens], reach[np.roll(opens, -1)])

    def __len__(self) -> int:
        return len(self.start)

    @property
    def total(self) -> float:
        return float((self.end - self.start).sum())

    def hull(self) -> "Intervals":
        """Return the one interval from the first start to the last end."""
        return Intervals(self.start[:1], self.end[-1:])

    def longest_middle(self) -> Array:
        """Return the middle of the longest interval, as an array of one."""
        longest = np.argmax(self.end - self.start, keepdims=True)
        return np.asarray((self.start[longest] + self.end[longest]) / 2)

    def __or__(self, other: "Intervals") -> "Intervals":
        return Intervals.of(np.append(self.start, other.start), np.append(self.end, other.end))

    def __invert__(self) -> "Intervals":
        return Intervals.of(np.append(-np.inf, self.end), np.append(self.start, np.inf))

    def __and__(self, other: "Intervals") -> "Intervals":
        return ~(~self | ~other)

    def __sub__(self, other: "Intervals") -> "Intervals":
        return ~(~self | other)

    def within(self, start: Array, end: Array) -> Array:
        """Return how much of the set lies inside each of the given ranges."""
        return np.asarray(self._before(end) - self._before(start))

    def _before(self, times: Array) -> Array:
        if not len(self):
            return np.zeros(len(times))
        lengths = self.end - self.start
        last = np.maximum(np.searchsorted(self.start, times, side="right") - 1, 0)
        earlier = np.cumsum(lengths) - lengths
        return np.asarray(earlier[last] + np.clip(times - self.start[last], 0, lengths[last]))
