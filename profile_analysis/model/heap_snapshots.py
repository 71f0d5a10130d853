"""Heap snapshots: how much memory each stack held at several moments, and which stacks keep growing."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from profile_analysis.model.frames import Stack
from rankwatch._internal.model.columns import Array

# A leak must grow in at least this many intervals between snapshots, and in this share of them.
_MIN_RISES = 3
_MIN_RISING_RATIO = 0.6
# Python's own caches and logs grow by less.
_MIN_GROWTH_BYTES = 256 << 10
# A stack's largest rise counts only up to this many times its second largest. The rest is a one-off.
_MAX_RISE_RATIO = 4
# A leak must have grown recently. A cache that is full stays flat for more intervals than this.
_MAX_STILL_INTERVALS = 2
# A server is idle, and cannot leak, while it uses under this share of the CPU that it used while growing.
_IDLE_RATIO = 0.25
# With fewer snapshots, a request in flight looks the same as growth.
_MIN_SNAPSHOTS_TO_DISCOUNT = 4


class SteadyGrowth(NamedTuple):
    """The growth of one stack that continues steadily until the last snapshot."""

    size_bytes: int
    span_s: float
    # None where no steps were counted.
    steps: int | None


@dataclass(frozen=True)
class HeapSnapshots:
    """Rows are snapshots and columns are stacks. Column 0 is the empty stack: memory of unknown origin."""

    time_s: Array
    # The step numbers. None unless every snapshot was taken at the same point of a step.
    step: Array | None
    # The CPU time that the process had used.
    busy_s: Array
    # The memory that the process had reserved, whether in use or not.
    reserved_bytes: Array
    stacks: list[Stack]
    size_bytes: Array
    blocks: Array
    ran_out: bool = False
    # The count of steps so far, even if snapshots were taken on a timer. None if the process has no steps.
    steps_seen: Array | None = None

    @property
    def steps(self) -> int:
        """The number of steps between the first and last snapshots, or 0 if that is unknown."""
        return 0 if self.steps_seen is None else int(self.steps_seen[-1] - self.steps_seen[0])

    @cached_property
    def _within_a_step(self) -> Array:
        """A mask of the intervals in which no step ended. A once-a-step leak need not show in them."""
        if self.steps_seen is None or self.steps < _MIN_RISES:
            return np.zeros(len(self.time_s) - 1, bool)
        return np.asarray(np.diff(self.steps_seen) == 0)

    def rising_ratio(self, stack: Stack) -> float:
        """Return the share of the intervals in which a stack rose. Intervals within one step are merged."""
        sizes = self.size_bytes[np.append(True, ~self._within_a_step), self.stacks.index(stack)]
        return float(np.mean(np.diff(sizes) > 0))

    @cached_property
    def _floor(self) -> Array:
        """For each stack and snapshot, the least that the stack held from that snapshot on."""
        return np.minimum.accumulate(self.size_bytes[::-1])[::-1]

    @cached_property
    def growth_bytes(self) -> Array:
        """For each stack, the bytes that it gained from the first snapshot to the last.

        With snapshots taken on a timer, a one-off rise in the second half is left out: it is probably a
        request in flight. If any stack leaks, early one-off rises are left out too. Otherwise a pool that was
        reserved at start-up would rank above the leak.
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
        """The stacks that grow steadily until the last snapshot."""
        grown = np.flatnonzero(self._floor[-1] - self._floor[0] >= _MIN_GROWTH_BYTES)
        return {self.stacks[column]: found for column in grown.tolist() if (found := self._growth(column))}

    def _growth(self, column: int) -> SteadyGrowth | None:
        """Return a stack's longest period of steady growth that lasts to the end, if there is one."""
        floor = self._floor[:, column]
        rises, spans = np.diff(floor), np.diff(self.time_s)
        # An overloaded machine takes few snapshots. Two rises are enough if each adds several blocks.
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
        # Short-lived blocks can look like growth by chance. Then the peaks are far above the floor.
        if grown < _MIN_GROWTH_BYTES or (self.size_bytes[:, column] - floor).max() > grown / 2:
            return None
        # A fixed-length queue only seems to grow: its new blocks replace untraced ones from before.
        older_falls = -np.diff(self.size_bytes[:, 0])
        if np.median(older_falls[rises > 0] / rises[rises > 0]) > 0.5:
            return None
        stretch = np.flatnonzero(~is_idle[rows[-1] :]) + rows[-1]
        steps = None if self.steps_seen is None else int(np.diff(self.steps_seen)[stretch].sum())
        return SteadyGrowth(grown, float(spans[stretch].sum()), steps)
