"""Reads the heap snapshots that a capture or `rankwatch run --memory-history` writes."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from profile_analysis.model.frames import Stack, StackFrame
from profile_analysis.model.heap_snapshots import HeapSnapshots
from profile_analysis.model.memory import HOST, Blocks, OutOfMemory, Pool
from profile_analysis.readers.source import ProfileSource, Unsigned, own_json_reader, parse_versioned
from rankwatch._internal.formatting import precise_size
from rankwatch.errors import FormatError

FORMAT = "rankwatch.memory"
FORMAT_VERSION = 1
# The key under which an allocator snapshot holds the heap snapshots of its GPUs.
SNAPSHOT_KEY = "rankwatch"
# Warn of untraced growth only above this. The tracing itself uses up to half as much.
_MIN_UNTRACED_BYTES = 64 << 20

_Size = Annotated[int, msgspec.Meta(ge=0, lt=2**48)]
_Stack = list[tuple[str, int, str]]


class _Snapshot(msgspec.Struct):
    time_ns: Unsigned
    reserved_bytes: _Size
    # The stack's number, its bytes and its blocks.
    held: Annotated[list[tuple[_Size, _Size, _Size]], msgspec.Meta(max_length=1000)]
    step: _Size | None = None
    steps_seen: _Size | None = None
    busy_ns: Unsigned = 0


class _Failure(msgspec.Struct):
    requested_bytes: _Size
    stack: _Stack


class _Document(msgspec.Struct):
    device: str
    # The limits are well above what a probe writes, and keep the table within 100 MB.
    stacks: Annotated[list[_Stack], msgspec.Meta(max_length=20_000)]
    # The heap snapshots. The key is part of the stored format.
    censuses: Annotated[list[_Snapshot], msgspec.Meta(max_length=256)]
    out_of_memory: _Failure | None = None


def _untraced_growth(pool: Pool) -> list[str]:
    """Warn if most of the growth has no stack, so that a lack of findings is not read as health."""
    grown = int(pool.heap.reserved_bytes[-1] - pool.heap.reserved_bytes[0]) if pool.heap else 0
    traced = sum(holding.size_bytes for holding in pool.growth)
    if grown - traced < max(_MIN_UNTRACED_BYTES, grown / 2):
        return []
    return [
        f"The resident memory of {pool.label} grew by {precise_size(grown)}, and only "
        f"{precise_size(traced)} of that has a stack. The rest is held by native code, such as a kept "
        "autograd graph, or by malloc's cache."
    ]


def _read(document: object, source: ProfileSource) -> list[Pool]:
    path = source.path
    parsed = _parse(document, path)
    if not parsed.censuses:
        raise FormatError(f"{path} holds no heap snapshot: record for longer")
    heap, failure = _heap_snapshots(parsed, path), parsed.out_of_memory
    time, allocated = (heap.time_s - heap.time_s[0]) * 1e6, heap.size_bytes.sum(axis=1)
    pool = Pool(
        path=path,
        device=HOST,
        blocks=_as_blocks(heap, time),
        stacks=heap.stacks,
        time=time,
        allocated=allocated,
        reserved=None,
        allocated_bytes=int(allocated[-1]),
        reserved_bytes=None,
        step_edges=np.zeros(0),
        out_of_memory=(OutOfMemory(failure.requested_bytes, None, _stack(failure.stack)),) if failure else (),
        heap=heap,
    )
    source.warnings += _untraced_growth(pool)
    return [pool]


READER = own_json_reader("a memory history", FORMAT, _read)


def with_heap_snapshots(pools: list[Pool], snapshot: object, path: Path) -> list[Pool]:
    """Add each GPU's heap snapshots to its pool. They reach further back than the allocator's events."""
    documents = snapshot.get(SNAPSHOT_KEY) if isinstance(snapshot, dict) else None
    parsed = [_parse(each, path) for each in documents] if isinstance(documents, list) else []
    heaps = {each.device: _heap_snapshots(each, path) for each in parsed if each.censuses}
    return [
        replace(pool, heap=heap, stacks=list(dict.fromkeys(pool.stacks + heap.stacks)))
        if (heap := heaps.get(pool.device))
        else pool
        for pool in pools
    ]


def _parse(document: object, path: Path) -> _Document:
    return parse_versioned(document, _Document, FORMAT_VERSION, path, "memory history")


def _stack(frames: _Stack) -> Stack:
    return tuple(map(StackFrame._make, frames))


def _heap_snapshots(document: _Document, path: Path) -> HeapSnapshots:
    snapshots = document.censuses
    numbers: dict[Stack, int] = {(): 0}
    columns = [numbers.setdefault(_stack(frames), len(numbers)) for frames in document.stacks]
    amounts = np.zeros((2, len(snapshots), len(numbers)), np.int64)
    for row, snapshot in enumerate(snapshots):
        for number, size_bytes, blocks in snapshot.held:
            if number >= len(columns):
                raise FormatError(f"{path} is a malformed memory history (it has no stack {number})")
            amounts[:, row, columns[number]] += size_bytes, blocks
    steps = [snapshot.step for snapshot in snapshots]
    seen = [snapshot.step if snapshot.steps_seen is None else snapshot.steps_seen for snapshot in snapshots]
    # The probe gives no count until it has seen a step end.
    if before := next((row for row, count in enumerate(seen) if count is not None), 0):
        seen[:before] = [0] * before
    time_ns = np.maximum.accumulate([snapshot.time_ns for snapshot in snapshots])
    return HeapSnapshots(
        time_s=(time_ns - time_ns[0]) / 1e9,
        step=None if None in steps else np.array(steps),
        busy_s=np.array([snapshot.busy_ns / 1e9 for snapshot in snapshots]),
        reserved_bytes=np.array([snapshot.reserved_bytes for snapshot in snapshots]),
        stacks=list(numbers),
        size_bytes=amounts[0],
        blocks=amounts[1],
        ran_out=document.out_of_memory is not None,
        steps_seen=None if None in seen else np.array(seen),
    )


def _as_blocks(heap: HeapSnapshots, time: np.ndarray) -> Blocks:
    """Make blocks for the memory chart: each rise of a stack starts one, and each fall ends the newest."""
    rows: list[tuple[float, float, int, int]] = []
    changes = np.diff(heap.size_bytes, axis=0, prepend=0)
    for column in range(len(heap.stacks)):
        layers: list[tuple[float, int]] = []
        for snapshot in np.flatnonzero(changes[:, column]).tolist():
            change = int(changes[snapshot, column])
            if change > 0:
                layers.append((time[snapshot] if snapshot else -np.inf, change))
            while change < 0:
                start, size_bytes = layers.pop()
                rows.append((start, time[snapshot], min(size_bytes, -change), column))
                if size_bytes > -change:
                    layers.append((start, size_bytes + change))
                change += size_bytes
        rows += [(start, np.inf, size_bytes, column) for start, size_bytes in layers]
    table = np.array(sorted(rows), float).reshape(-1, 4)
    return Blocks(table[:, 0], table[:, 1], table[:, 2].astype(np.int64), table[:, 3].astype(np.int64))
