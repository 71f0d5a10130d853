"""Which lines hold the host's memory: Python's own blocks, NumPy's, and the storage of tensors."""

from __future__ import annotations

import json
import os
from pathlib import Path

from ..capture_wire import HOST_MEMORY_FILE, is_probe_file
from . import allocations
from .heap_snapshots import MAX_STACKS, HeapSnapshots, Held

# Ask for more stacks than are kept: stacks with the same lines are merged, and the probe's are dropped.
_STACKS_PER_SNAPSHOT = 2 * MAX_STACKS


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * os.sysconf("SC_PAGE_SIZE")


class HostMemory:
    """Traces allocations from construction until `close`."""

    file = HOST_MEMORY_FILE

    def __init__(self, frames: int) -> None:
        self.snapshots = HeapSnapshots("host")
        self.sampler = allocations.acquire(frames)
        self._sampling_bytes = 0
        self._is_open = True

    def start_over(self) -> None:
        """Forget all blocks and snapshots."""
        self.sampler.start()
        self.snapshots = HeapSnapshots("host")

    def take_snapshot(self, step: int | None = None) -> None:
        held: Held = {}
        for stack, size, blocks in self.sampler.snapshot(_STACKS_PER_SNAPSHOT):
            # Skip the probe's own allocations. Its wrappers appear only in the middle of the job's stacks.
            if not stack or not (is_probe_file(stack[0][0]) or is_probe_file(stack[-1][0])):
                before = held.get(stack, (0, 0))
                held[stack] = before[0] + size, before[1] + blocks
        self._sampling_bytes = self.sampler.sampling_bytes
        self.snapshots.add(held, resident_bytes(), step)

    def contents(self) -> bytes:
        document = self.snapshots.document()
        for stack in document["stacks"]:
            stack[:] = [frame for frame in stack if not is_probe_file(frame[0])]
        document["sampling_bytes"] = self._sampling_bytes
        return json.dumps(document, separators=(",", ":")).encode()

    def close(self) -> None:
        """Stop tracing. `contents` still works afterwards."""
        if self._is_open:
            self._is_open = False
            allocations.release()
