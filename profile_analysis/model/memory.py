"""The memory of one device over time: its blocks and their stacks, and the allocated and reserved totals."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from profile_analysis.model.calls import group_rows
from profile_analysis.model.frames import Stack
from profile_analysis.model.heap_snapshots import HeapSnapshots
from profile_analysis.support.rank_from_path import owner_label, rank_in_name
from rankwatch._internal.model.columns import Array

HOST = "host"
# Driver calls that are closer than this form one burst. A single call can take about this long.
_BURST_GAP_US = 10_000


@dataclass(frozen=True)
class Blocks:
    """In order of allocation. `start` is -inf if older than the history, and `end` is inf if never freed."""

    start: Array
    end: Array
    size_bytes: Array
    # Indexes into `Pool.stacks`.
    stack: Array


class Holding(NamedTuple):
    """The blocks of one stack."""

    size_bytes: int
    blocks: int
    stack: Stack
    # The rows in `Blocks`. Empty if the figures come from heap snapshots.
    rows: Array


class Burst(NamedTuple):
    """Calls to `cudaMalloc` in quick succession. A trace gives their duration, a snapshot their size."""

    start_us: float
    calls: int
    total_us: float | None
    size_bytes: int | None
    # The stack that made most of them.
    stack: Stack


class OutOfMemory(NamedTuple):
    requested_bytes: int
    free_bytes: int | None
    stack: Stack


@dataclass(frozen=True)
class Pool:
    """The memory of one GPU or of the host. Times are microseconds, as in the trace that it came from."""

    path: Path
    device: str
    blocks: Blocks
    stacks: list[Stack]
    # Totals after each event. `reserved` is None where it was not recorded.
    time: Array
    allocated: Array
    reserved: Array | None
    # Totals at the end of the recording.
    allocated_bytes: int
    reserved_bytes: int | None
    # The times at which steps begin and end. Empty if there are no steps.
    step_edges: Array
    # Only allocator snapshots have the next five fields.
    largest_inactive_block_bytes: int | None = None
    # Bytes that are free but lie in partly used segments, which the allocator cannot release or merge.
    inactive_split_bytes: int | None = None
    bursts: tuple[Burst, ...] = ()
    out_of_memory: tuple[OutOfMemory, ...] = ()
    # The snapshot's history has no times, and its events are numbered instead.
    untimed: bool = False
    # From a capture or a memory history. All of its stacks are also in `stacks`.
    heap: HeapSnapshots | None = None

    @property
    def rank(self) -> int | None:
        return rank_in_name(self.path)

    @property
    def label(self) -> str:
        return owner_label(self.path)

    @cached_property
    def peak_bytes(self) -> int:
        return int(self.allocated.max(initial=self.allocated_bytes))

    @cached_property
    def growth(self) -> list[Holding]:
        """What was allocated and not freed, largest first. With no history, that is every live block.

        With heap snapshots, what a stack held at the start is subtracted, so that gradients do not count.
        """
        if heap := self.heap:
            sizes, blocks = heap.growth_bytes, np.maximum(heap.blocks[-1] - heap.blocks[0], 1)
            return [
                Holding(int(sizes[column]), int(blocks[column]), heap.stacks[column], np.zeros(0, np.int64))
                for column in np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes > 0)]
            ]
        stayed = np.isposinf(self.blocks.end)
        return self._by_stack(stayed & np.isfinite(self.blocks.start) if len(self.time) else stayed)

    @cached_property
    def at_peak(self) -> list[Holding]:
        """What was live when the most was allocated, largest first."""
        peak = self.time[self.allocated.argmax()] if len(self.time) else 0.0
        return self._by_stack((self.blocks.start <= peak) & (self.blocks.end > peak))

    def _by_stack(self, chosen: Array) -> list[Holding]:
        sizes, stack = self.blocks.size_bytes, self.blocks.stack
        holdings = [
            Holding(int(sizes[rows].sum()), len(rows), self.stacks[stack[rows[0]]], rows)
            for rows in group_rows(np.flatnonzero(chosen), stack)
        ]
        return sorted(holdings, key=lambda holding: -holding.size_bytes)


def pair_blocks(time: Array, address: Array, change_bytes: Array, stack: Array) -> Blocks:
    """Match each allocation to the next free of its address. Events are in order, and frees are negative."""
    order = np.argsort(address, kind="stable")
    allocates = change_bytes > 0
    reused = address[order][:-1] == address[order][1:]
    opened, closed = order[:-1][reused], order[1:][reused]
    # If an address is allocated twice in a row, a thread that was not profiled freed it in between.
    closed, opened = closed[allocates[opened]], opened[allocates[opened]]
    end = np.full(len(time), np.inf)
    end[opened] = time[closed]
    older = change_bytes < 0
    older[closed] = False
    return Blocks(
        start=np.append(np.full(older.sum(), -np.inf), time[allocates]),
        end=np.append(time[older], end[allocates]),
        size_bytes=np.append(-change_bytes[older], change_bytes[allocates]).astype(np.int64),
        stack=np.append(np.zeros(older.sum(), np.int64), stack[allocates]).astype(np.int64),
    )


def find_bursts(
    start: Array, stack: Array, stacks: list[Stack], duration: Array | None, size_bytes: Array | None
) -> tuple[Burst, ...]:
    """Group calls to the driver's allocator into bursts, the costliest first."""
    order = np.argsort(start, kind="stable")
    ends = start[order] + (0 if duration is None else duration[order])
    bursts = [
        Burst(
            float(start[rows[0]]),
            len(rows),
            None if duration is None else float(duration[rows].sum()),
            None if size_bytes is None else int(size_bytes[rows].sum()),
            stacks[np.bincount(stack[rows]).argmax()],
        )
        for rows in np.split(order, np.flatnonzero(start[order][1:] - ends[:-1] > _BURST_GAP_US) + 1)
        if len(rows)
    ]
    return tuple(sorted(bursts, key=lambda burst: -(burst.total_us or burst.size_bytes or 0)))
