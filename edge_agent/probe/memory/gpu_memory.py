"""Which lines hold the GPU's memory, from the history that PyTorch's allocator can keep.

A snapshot makes no CUDA call, so it is safe during a graph capture. It does hold the GIL throughout, so its
length is estimated first, and one that would hold the job up is not taken.
"""

from __future__ import annotations

import _thread
import pickle
import time
from collections.abc import Iterator
from contextlib import contextmanager
from operator import itemgetter
from typing import Any, ClassVar

from ..capture_wire import GPU_MEMORY_FILE, UnavailableError
from ..support.patches import Function, Patches
from .heap_snapshots import HeapSnapshots, Held, Stack

# The key of a snapshot under which the ledgers go. PyTorch's own viewer passes over it.
_SNAPSHOTS_KEY = "rankwatch"

# One step may meet both the last census and the file's snapshot, and together they stay under a second. The
# file is allowed more, so that censuses that were taken are not lost to a few more blocks.
_MAX_SNAPSHOT_S = 0.35
_MAX_FILE_S = 0.5
# What a block adds to a census, until that has been measured: with no stack, and with one of 100 frames.
_BARE_BLOCK_S = 2.5e-6
_TRACED_BLOCK_S = 15e-6
_JOB_HAS_HISTORY = (
    "The GPU's memory is not traced, as the job keeps a history of its own, and reading that can stop it for "
    "seconds. Give a file from `torch.cuda.memory._dump_snapshot` to `rankwatch analyze`."
)

_PLACE = itemgetter("filename", "line", "name")


class GpuMemory:
    """Records from when it is built until `close`. Build it only once the job has started CUDA."""

    file = GPU_MEMORY_FILE
    # The one that switched the history on. A capture shares that of `--memory-history`. None, while the
    # history is on, means that it is the job's own.
    _owner: ClassVar[GpuMemory | None] = None

    def __init__(self, torch: Any, events: int) -> None:
        self._torch = torch
        self._memory = torch.cuda.memory
        self._snapshots: dict[int, HeapSnapshots] = {}
        self._guard = Patches("guards for the job's own memory history")
        # The blocks at the last census, and the seconds that it took.
        self._measured = 0, 0.0
        try:
            if not torch._C._cuda_isHistoryEnabled():
                blocks = self._blocks()
                self._memory._record_memory_history(
                    "all", context="alloc", stacks="python", max_entries=events
                )
                GpuMemory._owner, self._measured = self, (blocks, blocks * _BARE_BLOCK_S)
            elif GpuMemory._owner:
                self._measured = GpuMemory._owner._measured
        except RuntimeError as error:
            reason = f"The GPU's memory is not traced, as its allocator keeps no history: {error}"
            raise UnavailableError(reason) from error
        for name in ("_record_memory_history_impl", "_record_memory_history_legacy"):
            self._guard.wrap(self._memory, name, _yield_to_job)
        self._guard.apply(GpuMemory._owner is self)

    def take_snapshot(self, step: int | None = None, *, at_any_cost: bool = False) -> None:
        """Take a census of each GPU that the allocator has used, unless that would take too long."""
        if not at_any_cost and self._refusal(_MAX_SNAPSHOT_S):
            return
        blocks, started_s = self._blocks(), time.thread_time()
        expected_s = self._expected_s(blocks)
        with self._block_inductor_import():
            try:
                segments = self._memory.memory_snapshot(include_traces=False)
            except TypeError:  # Older releases always gather the events too.
                segments = self._memory.memory_snapshot()
        reserved = dict.fromkeys(self._snapshots, 0)
        for segment in segments:
            reserved[segment["device"]] = reserved.get(segment["device"], 0) + segment["total_size"]
        for device, total in reserved.items():
            held = _by_stack([segment for segment in segments if segment["device"] == device])
            self._snapshots.setdefault(device, HeapSnapshots(f"cuda:{device}")).add(held, total, step)
        # A garbage collection that falls into one census must not bar all later ones.
        self._measured = blocks, min(time.thread_time() - started_s, 2 * expected_s)

    def contents(self, *, at_any_cost: bool = False) -> bytes:
        """Return the file: a snapshot as `_dump_snapshot` writes it, with the ledgers."""
        if not at_any_cost and (
            refusal := self._refusal(_MAX_FILE_S if self._snapshots else _MAX_SNAPSHOT_S)
        ):
            raise UnavailableError(refusal)
        documents = [snapshots.document() for snapshots in self._snapshots.values()]
        with self._block_inductor_import():
            snapshot = self._memory._snapshot()
        return pickle.dumps({**snapshot, _SNAPSHOTS_KEY: documents}, protocol=4)

    def close(self) -> None:
        """Stop recording, unless the job has since asked for a history itself."""
        self._guard.discard()
        if GpuMemory._owner is self:
            GpuMemory._owner = None
            self._memory._record_memory_history(None)

    def _blocks(self) -> int:
        """Return about how many blocks a snapshot would list, from the allocator's running totals."""
        cuda = self._torch.cuda
        return sum(
            stats[kind]["all"]["current"]
            for stats in map(cuda.memory_stats_as_nested_dict, range(cuda.device_count()))
            for kind in ("active", "inactive_split")
        )

    def _expected_s(self, blocks: int) -> float:
        counted, took_s = self._measured
        if blocks < counted:
            return took_s * blocks / counted
        return took_s + (blocks - counted) * _TRACED_BLOCK_S

    def _refusal(self, limit_s: float) -> str:
        """Say why no snapshot can be taken in that time, if so."""
        # The job's history may have any number of events, and C++ frames whose names must be looked up.
        if GpuMemory._owner is None and self._torch._C._cuda_isHistoryEnabled():
            return _JOB_HAS_HISTORY
        if self._expected_s(blocks := self._blocks()) <= limit_s:
            return ""
        return (
            f"The GPU's memory is not traced, as listing its {blocks:,} blocks would hold the job up. "
            "So many suggest that small tensors are kept, such as each step's loss without .item()."
        )

    @contextmanager
    def _block_inductor_import(self) -> Iterator[None]:
        """Keep this thread from loading `torch._inductor`, which a snapshot asks torch for.

        In a job that has not loaded it, that brings some 900 modules, takes seconds, and changes torch.
        """
        threads = {_thread.get_ident()}

        def refusing(original: Function) -> Function:
            def look_up(name: str) -> Any:
                if name == "_inductor" and _thread.get_ident() in threads:
                    raise AttributeError(name)
                return original(name)

            return look_up

        patches = Patches("guards against imports")
        patches.wrap(self._torch, "__getattr__", refusing)
        patches.apply("_inductor" not in vars(self._torch))
        try:
            yield
        finally:
            # Another thread's guard may have wrapped this one, and would then put it back.
            threads.clear()
            patches.discard()


def _yield_to_job(original: Function) -> Function:
    def record(*args: Any, **kwargs: Any) -> Any:
        GpuMemory._owner = None
        return original(*args, **kwargs)

    return record


def _by_stack(segments: list[dict[str, Any]]) -> Held:
    held: Held = {}
    # A snapshot has one object for each distinct frame, so their ids find a stack again cheaply.
    stacks: dict[tuple[int, ...], Stack] = {}
    amounts: dict[tuple[int, ...], list[int]] = {}
    for block in (block for segment in segments for block in segment["blocks"]):
        if block["state"] == "active_allocated":
            frames = block.get("frames", ())
            key = tuple(map(id, frames))
            if (sizes := amounts.get(key)) is None:
                stacks[key], sizes = tuple(map(_PLACE, frames)), amounts.setdefault(key, [])
            sizes.append(block["size"])
    for key, sizes in amounts.items():
        size, blocks = held.get(stacks[key], (0, 0))
        held[stacks[key]] = size + sum(sizes), blocks + len(sizes)
    return held
