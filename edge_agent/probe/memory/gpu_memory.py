"""Which lines hold the GPU's memory, from the history that PyTorch's allocator can keep.

A snapshot makes no CUDA call, so it is safe during a graph capture. But it holds the GIL throughout. So its
duration is estimated first, and a snapshot that would pause the job for too long is skipped.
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

# The key under which our heap snapshots are added to PyTorch's snapshot. PyTorch's own viewer ignores it.
_SNAPSHOTS_KEY = "rankwatch"

# Time limits for one heap snapshot, and for the final snapshot that makes the file. Both may fall in one
# step. The file's limit is higher, because without the file all earlier heap snapshots are lost.
_MAX_SNAPSHOT_S = 0.35
_MAX_FILE_S = 0.5
# The time per block of a snapshot, until it has been measured: with no stack, and with 100 frames.
_BARE_BLOCK_S = 2.5e-6
_TRACED_BLOCK_S = 15e-6
_JOB_HAS_HISTORY = (
    "The GPU's memory is not traced, as the job keeps a history of its own, and reading that can stop it for "
    "seconds. Give a file from `torch.cuda.memory._dump_snapshot` to `rankwatch analyze`."
)

_PLACE = itemgetter("filename", "line", "name")


class GpuMemory:
    """Records from construction until `close`. Create it only after the job has initialised CUDA."""

    file = GPU_MEMORY_FILE
    # The instance that switched PyTorch's history on. A capture shares the history of `--memory-history`. If
    # this is None while the history is on, the job switched it on.
    _owner: ClassVar[GpuMemory | None] = None

    def __init__(self, torch: Any, events: int) -> None:
        self._torch = torch
        self._memory = torch.cuda.memory
        self._snapshots: dict[int, HeapSnapshots] = {}
        self._guard = Patches("guards for the job's own memory history")
        # The number of blocks at the last snapshot, and the seconds that the snapshot took.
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
        """Take a snapshot of each GPU that the allocator has used, unless that would take too long."""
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
        # Cap the time, so that a garbage collection during one snapshot does not prevent all later ones.
        self._measured = blocks, min(time.thread_time() - started_s, 2 * expected_s)

    def contents(self, *, at_any_cost: bool = False) -> bytes:
        """Return the file: PyTorch's snapshot as `_dump_snapshot` writes it, plus our heap snapshots."""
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
        """Return why no snapshot can be taken within `limit_s`, or an empty string."""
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
        """Keep this thread from importing `torch._inductor`, which PyTorch's snapshot code looks up.

        If the job has not imported it, that loads about 900 modules, takes seconds and changes torch.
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
            # Disarm the patch too: another thread's patch may have wrapped it, and would restore it.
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
