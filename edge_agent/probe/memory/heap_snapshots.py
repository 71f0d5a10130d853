"""A series of heap snapshots: how much of one pool of memory each stack holds, over time."""

from __future__ import annotations

import time
from typing import Any, ClassVar

FORMAT = "rankwatch.memory"
VERSION = 1

# Frames of file, line and perhaps function, innermost first. The empty stack stands for an unknown origin.
Stack = tuple[tuple[Any, ...], ...]
# Bytes and blocks.
Held = dict[Stack, tuple[int, int]]

MAX_STACKS = 200
# At this limit every second snapshot is dropped, so that a history of any length keeps its start.
_MAX_SNAPSHOTS = 64


class HeapSnapshots:
    """The snapshots of the host or of one GPU. They never take more than a few megabytes."""

    # How many steps the process has made during a capture. The snapshots of all pools share this count.
    steps_seen: ClassVar[int | None] = None

    def __init__(self, device: str) -> None:
        self.device = device
        self.failure: dict[str, Any] | None = None
        self._snapshots: list[tuple[int, int, int | None, int | None, int, Held]] = []
        self._stacks: dict[Stack, Stack] = {}

    def __len__(self) -> int:
        return len(self._snapshots)

    def add(self, held: Held, reserved_bytes: int, step: int | None) -> None:
        """Add a snapshot. `reserved_bytes` is all memory that the process has on the device, used or not."""
        if len(self._snapshots) >= _MAX_SNAPSHOTS:
            self._snapshots = self._snapshots[::2]
            self._stacks = {stack: stack for *_, earlier in self._snapshots for stack in earlier}
        largest = sorted(held.items(), key=lambda item: -item[1][0])[:MAX_STACKS]
        kept = {self._stacks.setdefault(stack, stack): amounts for stack, amounts in largest}
        # The other threads' CPU time shows whether the job was idle, or a leak has really ended.
        busy_ns = max(time.process_time_ns() - time.thread_time_ns(), 0)
        self._snapshots.append((time.time_ns(), busy_ns, step, self.steps_seen, reserved_bytes, kept))

    def document(self) -> dict[str, Any]:
        """Return the snapshots as plain data. The keys are a stored format, and must not change."""
        numbers: dict[Stack, int] = {(): 0}
        snapshots = [
            {
                "time_ns": time_ns,
                "busy_ns": busy_ns,
                "step": step,
                "steps_seen": steps_seen,
                "reserved_bytes": reserved_bytes,
                "held": [[numbers.setdefault(stack, len(numbers)), *held[stack]] for stack in held],
            }
            for time_ns, busy_ns, step, steps_seen, reserved_bytes, held in self._snapshots
        ]
        return {
            "format": FORMAT,
            "version": VERSION,
            "device": self.device,
            "stacks": [[list(frame) for frame in stack] for stack in numbers],
            "censuses": snapshots,
            "out_of_memory": self.failure,
        }
