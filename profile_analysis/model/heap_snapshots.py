"""What each stack held of a pool at each of several censuses, and which of them keep growing."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from profile_analysis.model.frames import Stack
from rankwatch._internal.model.columns import Array

# A leak leaves more behind in at least this many intervals between censuses, and in this share of them.
_MIN_RISES = 3
_MIN_RISING_RATIO = 0.6
# Python's own caches and logs grow by less.
_MIN_GROWTH_BYTES = 256 << 10
# A stack's largest rise is unlike its others by as much as it is over this many times the next.
_MAX_RISE_RATIO = 4
# It has not ended: a cache that has filled up stands still for longer.
_MAX_STILL_INTERVALS = 2
# A server that uses under this share of the CPU time that it did while it grew has no requests to leak for.
_IDLE_RATIO = 0.25
# With fewer, a request in flight cannot be told from growth.
_MIN_SNAPSHOTS_TO_DISCOUNT = 4


class SteadyGrowth(NamedTuple):
    """The steady growth of one stack, up to the end."""

    size_bytes: int
    span_s: float
    # None where no steps were counted.
    steps: int | None


@dataclass(frozen=True)
class HeapSnapshots:
    """Rows are censuses and columns are stacks. The first stack is the empty one: all of unknown origin."""

    time_s: Array
    # None unless each census was taken at the same point of a step.
    step: Array | None
    # The CPU time that the process had used.
    busy_s: Array
    # What the process had of the device, used or not.
    reserved_bytes: Array
    stacks: list[Stack]
    size_bytes: Array
    blocks: Array
    ran_out: bool = False
    # The steps made so far, also where censuses went by the clock. None if the process shows none.
    steps_seen: Array | None = None

    @property
    def steps(self) -> int:
        """How many steps it spans, or 0."""
        return 0 if self.steps_seen is None else int(self.steps_seen[-1] - self.steps_seen[0])

    @cached_property
    def _within_a_step(self) -> Array:
        """The intervals in which no step ended. A leak of each step need not show in them."""
        if self.steps_seen is None or self.steps < _MIN_RISES:
            return np.zeros(len(self.time_s) - 1, bool)
        return np.asarray(np.diff(self.steps_seen) == 0)

    def rising_ratio(self, stack: Stack) -> float:
        """Return the share of the intervals, or of the steps if those are longer, in which a stack rose."""
        sizes = self.size_bytes[np.append(True, ~self._within_a_step), self.stacks.index(stack)]
        return float(np.mean(np.diff(sizes) > 0))

    @cached_property
    def _floor(self) -> Array:
        """What each stack held at each census and never fell below again."""
        return np.minimum.accumulate(self.size_bytes[::-1])[::-1]

    @cached_property
    def growth_bytes(self) -> Array:
        """For each stack, what it holds at the end beyond what it held at the start.

        By the clock, one rise that is unlike a stack's others is left out if it is late, as a request in
        flight is. Beside a leak it is left out wherever it is, or a pool reserved at start would come first.
        """
        if self.step is not None or len(self.time_s) < _MIN_SNAPSHOTS_TO_DISCOUNT:
            return np.asarray(self.size_bytes[-1] - self.size_bytes[0])
        rises = np.diff(self._floor, axis=0)
        second, largest = np.sort(rises, axis=0)[-2:]
        is_late = (rises.argmax(axis=0) >= len(rises) // 2) & (not self.ran_out)
        unusual = np.maximum(largest - _MAX_RISE_RATIO * second, 0)
        return np.asarray(rises.sum(axis=0) - unusual * (is_late | bool(self.steady_growth)))

    @cached_property
    def steady_growth(self) -> dict[Stack, SteadyGrowth]:
        """The stacks that grow steadily up to the end."""
        grown = np.flatnonzero(self._floor[-1] - self._floor[0] >= _MIN_GROWTH_BYTES)
        return {self.stacks[column]: found for column in grown.tolist() if (found := self._growth(column))}

    def _growth(self, column: int) -> SteadyGrowth | None:
        """Return the longest stretch up to the end in which a stack grew steadily, if there is one."""
        floor = self._floor[:, column]
        rises, spans = np.diff(floor), np.diff(self.time_s)
        # A starved machine fits in few censuses. Two rises will do if each is of several blocks.
        is_brief = len(rises) == 2 and (np.diff(self.blocks[:, column]) >= _MIN_RISES).all()
        needed = 2 if is_brief else _MIN_RISES
        if np.count_nonzero(rises) < needed:
            return None
        load = np.diff(self.busy_s) / np.maximum(spans, 1e-9)
        is_idle = (rises == 0) & (load < _IDLE_RATIO * np.median(load[rises > 0])) & (self.step is None)
        rows = np.flatnonzero(~is_idle & ~(self._within_a_step & (rises == 0)))[::-1]
        rising = rises[rows] > 0
        counts = np.cumsum(rising)
        steady = rising & (counts >= needed) & (counts >= _MIN_RISING_RATIO * np.arange(1, len(rows) + 1))
        if not steady.any() or not rising[: _MAX_STILL_INTERVALS + 1].any():
            return None
        rows = rows[: np.flatnonzero(steady)[-1] + 1]
        second, largest = np.sort(rises[rows])[-2:]
        grown = int(rises[rows].sum() - max(largest - _MAX_RISE_RATIO * second, 0))
        # Blocks that come and go can rise a few times by chance, but then they have been as high before.
        if grown < _MIN_GROWTH_BYTES or (self.size_bytes[:, column] - floor).max() > grown / 2:
            return None
        # A queue of fixed length gains what blocks from before the recording lose.
        older_falls = -np.diff(self.size_bytes[:, 0])
        if np.median(older_falls[rises > 0] / rises[rises > 0]) > 0.5:
            return None
        stretch = np.flatnonzero(~is_idle[rows[-1] :]) + rows[-1]
        steps = None if self.steps_seen is None else int(np.diff(self.steps_seen)[stretch].sum())
        return SteadyGrowth(grown, float(spans[stretch].sum()), steps)
