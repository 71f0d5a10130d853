"""Tables of timed events, and the nesting of calls on host threads."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from profile_analysis.support.intervals import Intervals
from rankwatch._internal.model.columns import Array

# Times are rounded to nanoseconds, so a start plus a duration can be wrong by up to 2 ns.
_ROUNDING_US = 0.0025
# Python's default recursion limit. Deeper calls become children of the call at this depth.
MAX_DEPTH = 1000


@dataclass(frozen=True)
class Events:
    """A table of named events, each with a start and an end."""

    start: Array
    end: Array
    name: Array

    def __len__(self) -> int:
        return len(self.start)

    @cached_property
    def duration(self) -> Array:
        return np.asarray(self.end - self.start)

    def cover(self, rows: Array) -> Intervals:
        """Return the time during which any of these events ran."""
        return Intervals.of(self.start[rows], self.end[rows])


@dataclass(frozen=True)
class Calls(Events):
    """Rows are ordered by thread, then start, callers first. A parent of -1 means none."""

    thread: Array
    parent: Array
    depth: Array

    @staticmethod
    def nest(start: Array, end: Array, name: Array, thread: Array) -> "tuple[Calls, Array]":
        """Return the calls, and for each of their rows the row that it had in the input."""
        order = np.lexsort((-end, start, thread))
        start, end, thread = start[order], end[order], thread[order]
        parent, depth = np.empty(len(order), np.int32), np.empty(len(order), np.int16)
        edges = [0, *(np.flatnonzero(np.diff(thread)) + 1).tolist(), len(order)]
        # Memory views give Python numbers one at a time, where lists would hold millions at once.
        starts, ends, parents, depths = start.data, end.data, parent.data, depth.data
        for first, last in pairwise(edges):
            open_calls: list[int] = []
            for row in range(first, last):
                begins = starts[row] + _ROUNDING_US
                while open_calls and ends[open_calls[-1]] <= begins:
                    open_calls.pop()
                parents[row] = open_calls[-1] if open_calls else -1
                depths[row] = level = len(open_calls)
                if level < MAX_DEPTH:
                    open_calls.append(row)
        return Calls(start, end, name[order], thread, parent, depth), order

    @cached_property
    def self_time(self) -> Array:
        """Each call's time outside the calls that it made."""
        nested = self.parent >= 0
        inside = np.bincount(self.parent[nested], self.duration[nested], minlength=len(self))
        return np.asarray(np.maximum(self.duration - inside, 0))

    def at(self, thread: Array | int, times: Array) -> Array:
        """Return the innermost call running at each time on its thread, or -1."""
        threads = np.broadcast_to(thread, times.shape)
        found = np.full(len(times), -1, np.int64)
        for one in np.unique(threads).tolist():
            first, last = np.searchsorted(self.thread, [one, one + 1])
            chosen = threads == one
            started = np.searchsorted(self.start[first:last], times[chosen], side="right")
            found[chosen] = np.where(started > 0, first + started - 1, -1)
        pending = np.flatnonzero(found >= 0)
        while len(pending):
            pending = pending[self.end[found[pending]] <= times[pending]]
            found[pending] = self.parent[found[pending]]
            pending = pending[found[pending] >= 0]
        return found

    def enclosing(self, rows: Array, wanted: Array) -> Array:
        """Return for each row the nearest call among itself and its callers that is `wanted`, or -1."""
        found = rows.astype(np.int64)
        pending = np.flatnonzero(found >= 0)
        while len(pending):
            pending = pending[~wanted[found[pending]]]
            found[pending] = self.parent[found[pending]]
            pending = pending[found[pending] >= 0]
        return found

    def with_callers(self, row: int) -> list[int]:
        """Return the call and its callers, innermost first."""
        rows = []
        while row >= 0:
            rows.append(row)
            row = int(self.parent[row])
        return rows


def group_rows(rows: Array, keys: Array) -> list[Array]:
    """Split the rows into groups that have the same `keys[row]`, in the order of the keys."""
    rows = rows[np.argsort(keys[rows], kind="stable")]
    return np.split(rows, np.flatnonzero(np.diff(keys[rows])) + 1) if len(rows) else []


def pick(values: Array, rows: Array, default: float) -> Array:
    """Return `values[rows]`, with the default where a row is -1."""
    picked = np.full(len(rows), default, values.dtype)
    picked[rows >= 0] = values[rows[rows >= 0]]
    return picked
