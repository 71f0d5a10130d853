"""Snapshots of PyTorch's caching allocator, from `torch.cuda.memory._dump_snapshot`."""

import re
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from profile_analysis.model.frames import Stack, StackFrame, is_native
from profile_analysis.model.memory import Blocks, OutOfMemory, Pool, find_bursts, pair_blocks
from profile_analysis.readers.heap_history import with_heap_snapshots
from profile_analysis.readers.source import ProfileSource, Unsigned
from profile_analysis.readers.unpacking import read_whole
from profile_analysis.support.patterns import find_repeats
from rankwatch._internal.formats.readers import ForeignFileError, Match, Reader
from rankwatch._internal.io.pickles import MAX_PICKLE_BYTES, is_pickle, load_pickle
from rankwatch._internal.model.columns import Array
from rankwatch.errors import FormatError

_Size = Annotated[int, msgspec.Meta(ge=0, lt=2**50)]
# A block stops counting as allocated when its free is requested. Early versions only record `free`.
_BLOCK_SIGNS = {"alloc": 1, "free_requested": -1, "free": -1}
_SEGMENT_SIGNS = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}
# A backward pass has no Python frames, so these native frames identify its allocations.
_AUTOGRAD_NODE = re.compile(r"autograd::(generated::|AccumulateGrad|PyNode)")
_UNWINDER = re.compile(r"torch::unwind|CapturedTraceback|gather_with_cpp|CachingAllocator")


class _Block(msgspec.Struct):
    size: _Size
    state: str
    address: Unsigned | None = None
    frames: Any = ()
    # Where torch 2.0 and earlier kept the frames.
    history: list[dict[str, Any]] = []


class _Segment(msgspec.Struct):
    address: Unsigned
    total_size: _Size
    blocks: list[_Block]
    device: int = 0


class _Action(msgspec.Struct):
    action: str
    addr: Unsigned = 0
    size: _Size = 0
    time_us: Unsigned | None = None
    device_free: _Size = 0
    frames: Any = ()


class _Snapshot(msgspec.Struct):
    segments: list[_Segment]
    device_traces: list[list[_Action]] = []


class _Stacks:
    """Gives each distinct stack a number. Number 0 is the empty stack."""

    def __init__(self) -> None:
        self.numbers: dict[Stack, int] = {(): 0}
        # PyTorch shares one dict among all uses of a frame, so most stacks can be looked up by object ids.
        self._seen: dict[tuple[int, ...], int] = {}

    def number(self, frames: Any) -> int:
        key = tuple(map(id, frames))
        if key not in self._seen:
            stack = [StackFrame(str(f["filename"]), int(f["line"]), str(f["name"])) for f in frames]
            python = [f for f in stack if f.file and not is_native(f) and "::" not in f.function]
            native = [frame for frame in stack if _AUTOGRAD_NODE.search(frame.function)]
            kept = native or [frame for frame in stack if not _UNWINDER.search(frame.function)]
            self._seen[key] = self.numbers.setdefault(
                tuple(python or map(_without_arguments, kept)), len(self.numbers)
            )
        return self._seen[key]


def _without_arguments(frame: StackFrame) -> StackFrame:
    """Return a C++ frame without its arguments, which run to hundreds of characters."""
    function = frame.function.removeprefix("void ").replace("(anonymous namespace)::", "")
    return frame._replace(function=re.split(r"(?<=\w)[<(]", function, maxsplit=1)[0])


def _match(source: ProfileSource) -> Match:
    if is_pickle(source.start):
        return Match.MARKER
    return Match.WEAK.when(source.head.lstrip().startswith("{") and '"segments"' in source.head)


def _read(source: ProfileSource) -> list[Pool]:
    path, pickled = source.path, is_pickle(source.start)
    document = load_pickle(read_whole(path, MAX_PICKLE_BYTES), str(path)) if pickled else source.json()
    if not _is_snapshot(document):
        raise ForeignFileError(
            f"{path} is no memory snapshot; `rankwatch replay` reads Flight Recorder dumps"
        )
    return with_heap_snapshots(_pools(document, path), document, path)


READER = Reader("a memory snapshot", _match, _read)


def _is_snapshot(document: object) -> bool:
    """`torch.cuda.memory_snapshot()` gives the segments alone, as a list."""
    if isinstance(document, list):
        return bool(document) and isinstance(document[0], dict) and "total_size" in document[0]
    return isinstance(document, dict) and "segments" in document


def _pools(document: object, path: Path) -> list[Pool]:
    """Return a pool for each GPU that has segments or a history."""
    if isinstance(document, list):
        document = {"segments": document}
    try:
        snapshot = msgspec.convert(document, _Snapshot)
        histories = {device: actions for device, actions in enumerate(snapshot.device_traces) if actions}
        devices = sorted({segment.device for segment in snapshot.segments} | histories.keys())
        pools = [_pool(path, device, snapshot.segments, histories.get(device, [])) for device in devices]
    except (msgspec.ValidationError, KeyError, TypeError, ValueError, OverflowError) as error:
        raise FormatError(f"{path} is a malformed memory snapshot ({error}): dump it again") from error
    if not pools:
        raise FormatError(f"{path} is an empty memory snapshot: dump it after the job has used the GPU")
    return pools


def _pool(path: Path, device: int, segments: list[_Segment], actions: list[_Action]) -> Pool:
    stacks = _Stacks()
    segments = [segment for segment in segments if segment.device == device]
    untimed = any(action.time_us is None for action in actions)
    time = np.array([index if untimed else action.time_us for index, action in enumerate(actions)], np.int64)
    time = np.maximum.accumulate(time - time[:1].sum()).astype(float)
    size = np.array([action.size for action in actions], np.int64)
    stack = np.array([0 if a.action.startswith("free") else stacks.number(a.frames) for a in actions], int)
    address = np.array([action.addr for action in actions], np.int64)
    change = size * np.array([_BLOCK_SIGNS.get(action.action, 0) for action in actions], int)
    reserving = size * np.array([_SEGMENT_SIGNS.get(action.action, 0) for action in actions], int)
    moved = change != 0
    blocks = pair_blocks(time[moved], address[moved], change[moved], stack[moved])
    blocks = _with_older_blocks(blocks, segments, set(address[change > 0].tolist()), stacks)

    allocated = sum(b.size for segment in segments for b in segment.blocks if b.state == "active_allocated")
    reserved = sum(segment.total_size for segment in segments)
    inactive = [[block.size for block in segment.blocks if block.state == "inactive"] for segment in segments]
    partly_used = [sizes for sizes, s in zip(inactive, segments, strict=True) if len(sizes) < len(s.blocks)]
    listed = list(stacks.numbers)
    grows = reserving > 0
    allocation_time = time[change > 0]
    return Pool(
        path=path,
        device=f"cuda:{device}",
        blocks=blocks,
        stacks=listed,
        time=time,
        allocated=_running_total(change, allocated),
        reserved=_running_total(reserving, reserved),
        allocated_bytes=allocated,
        reserved_bytes=reserved,
        step_edges=np.append(allocation_time, allocation_time[-1:] + 1)[find_repeats(stack[change > 0])],
        largest_inactive_block_bytes=max((size for sizes in inactive for size in sizes), default=0),
        inactive_split_bytes=sum(map(sum, partly_used)),
        bursts=find_bursts(time[grows], stack[grows], listed, None, size[grows]),
        out_of_memory=tuple(
            OutOfMemory(action.size, action.device_free, listed[stack[row]])
            for row, action in enumerate(actions)
            if action.action == "oom"
        ),
        untimed=untimed,
    )


def _running_total(change: Array, final: int) -> Array:
    """The history may begin at any moment, so totals are counted back from the state at its end."""
    return np.asarray(np.maximum(final + np.cumsum(change) - change.sum(), 0))


def _with_older_blocks(blocks: Blocks, segments: list[_Segment], seen: set[int], stacks: _Stacks) -> Blocks:
    """Add the live blocks that were allocated before the history began."""
    sizes, numbers = [], []
    for segment in segments:
        address = segment.address
        for block in segment.blocks:
            if block.state == "active_allocated" and (block.address or address) not in seen:
                sizes.append(block.size)
                frames = block.history[0].get("frames", ()) if block.history else block.frames
                numbers.append(stacks.number(frames))
            address += block.size
    return Blocks(
        np.append(np.full(len(sizes), -np.inf), blocks.start),
        np.append(np.full(len(sizes), np.inf), blocks.end),
        np.append(np.array(sizes, np.int64), blocks.size_bytes),
        np.append(np.array(numbers, np.int64), blocks.stack),
    )
