"""Parses a dump of NCCL's Flight Recorder: durations on the GPU, and which operations are unfinished."""

from __future__ import annotations

import math
import re
from typing import Any, NamedTuple, Optional

from .. import wire

Entry = dict[str, Any]
# Group, operation (or 0), number (None for a send or receive), Unix time when queued, duration, peer, bytes.
Timed = tuple[int, int, Optional[int], int, int, int, int]

# Matched in this order against the name without underscores, because `all_reduce_barrier` is a barrier.
_OPS = (
    *(("barrier", wire.BARRIER), ("allreduce", wire.ALL_REDUCE), ("allgather", wire.ALL_GATHER)),
    *(("reducescatter", wire.REDUCE_SCATTER), ("alltoall", wire.ALL_TO_ALL), ("broadcast", wire.BROADCAST)),
    *(("reduce", wire.REDUCE), ("gather", wire.GATHER), ("scatter", wire.SCATTER)),
    *(("send", wire.SEND), ("recv", wire.RECV)),
)
# Any other type has one byte.
_ELEMENT_BYTES = {"Half": 2, "BFloat16": 2, "Short": 2, "Float": 4, "Int": 4, "Double": 8, "Long": 8}
# `send 0->1` and `recv 1<-0` both name the other side last.
_PEER = re.compile(r"(?:->|<-)(\d+)$")


class _NcclWork:
    """One launch on the GPU. A batch has an entry per operation, then one with the state and duration."""

    __slots__ = ("entries",)

    def __init__(self, entry: Entry) -> None:
        self.entries = [entry]

    @property
    def outcome(self) -> Entry:
        return self.entries[-1]

    @property
    def is_message(self) -> bool:
        return bool(self.entries[0]["is_p2p"])

    @property
    def number(self) -> int:
        """The sequence number among the group's collectives, or among this rank's sends and receives."""
        return int(self.outcome["p2p_seq_id" if self.is_message else "collective_seq_id"])

    def describe(self) -> tuple[int, int, int]:
        """Return its operation (or 0), peer and bytes. A batch counts as its first receive, if it has one."""
        names = [entry["profiling_name"] for entry in self.entries]
        name = next((name for name in names if ":recv" in name), names[0])
        letters = name.lower().replace("_", "")
        peer = _PEER.search(name)
        size = sum(_bytes(entry["input_sizes"], entry["input_dtypes"]) for entry in self.entries)
        return next((op for word, op in _OPS if word in letters), 0), int(peer[1]) if peer else -1, size


class GpuQueue(NamedTuple):
    """How far the GPU has got in one group."""

    state: int
    # The number of the oldest collective that has not ended.
    first_unfinished: int | None = None
    # The other side of the oldest send or receive that has not ended.
    awaited_peer: int = -1


class FlightRecord:
    """The contents of one dump. A group is identified by the `uid` of its backend.

    The record keeps none of the dump's entries, only plain tuples, which the garbage collector does not
    track. Thousands of long-lived containers a second would cause full garbage collections in the job.
    """

    def __init__(self, dump: dict[str, Any], previous: FlightRecord | None = None) -> None:
        self.statuses: dict[str, dict[str, int]] = dump.get("pg_status", {})
        by_group: dict[int, list[_NcclWork]] = {}
        for entry in dump.get("entries", ()):
            works = by_group.setdefault(entry["pg_id"], [])
            if works and _numbers(works[-1].outcome) == _numbers(entry):
                works[-1].entries.append(entry)
            else:
                works.append(_NcclWork(entry))
        self._queues = {
            int(group): _queue(status, by_group.get(int(group), []))
            for group, status in self.statuses.items()
        }
        # Each finished operation whose duration is known, under a key that is the same in every dump.
        self.timed: dict[tuple[int, int], Timed] = {}
        known = previous.timed if previous else {}
        for group, works in by_group.items():
            for work in works:
                if "duration_ms" in (outcome := work.outcome):
                    key = outcome["record_id"], outcome["time_created_ns"]
                    self.timed[key] = known.get(key) or _timed(group, work)

    def has_unfinished_work(self) -> bool:
        """Return whether a later dump could differ, even if the host queues nothing more."""
        return any(queue.state > wire.QUEUE_EMPTY for queue in self._queues.values())

    def queue(self, group: int) -> GpuQueue:
        return self._queues.get(group, GpuQueue(wire.QUEUE_UNSPECIFIED))


def operation(entry: Entry) -> tuple[int, int]:
    """Return the operation (or 0) of a collective of gloo or NCCL, and the bytes of this rank's data."""
    op, _, size = _NcclWork(entry).describe()
    if op == wire.SCATTER:
        # Only the source has an input.
        return op, _bytes(entry["output_sizes"], entry["output_dtypes"])
    return op, 0 if op == wire.BARRIER else size


def _bytes(shapes: list[list[int]], dtypes: list[str]) -> int:
    return sum(math.prod(shape) * _ELEMENT_BYTES.get(dtype, 1) for shape, dtype in zip(shapes, dtypes))


def _timed(group: int, work: _NcclWork) -> Timed:
    op, peer, size = work.describe()
    length_ns = max(int(work.outcome["duration_ms"] * 1e6), 0)
    number = None if work.is_message else work.number
    return group, op, number, work.outcome["time_created_ns"], length_ns, peer, size


def _queue(status: dict[str, int], works: list[_NcclWork]) -> GpuQueue:
    last = status["last_enqueued_collective"]
    # Entries after the last queued work went into a CUDA graph, or are still being launched.
    queued = max((place + 1 for place, work in enumerate(works) if work.number == last), default=0)
    if not queued:
        # Other groups' entries have pushed this group's entries out of the buffer.
        is_empty = last == status["last_completed_collective"]
        return GpuQueue(wire.QUEUE_EMPTY if is_empty else wire.QUEUE_UNSPECIFIED)
    retired = max((place + 1 for place in range(queued) if works[place].outcome["retired"]), default=0)
    # Collectives end in order, but later work can overtake an unbatched send or receive on its own stream.
    # One that was captured into a graph looks overtaken too, so count only those that have started.
    passed = [work for work in works[:retired] if work.is_message and not work.outcome["retired"]]
    unfinished = [work for work in passed if work.outcome["state"] == "started"] + works[retired:queued]
    if not unfinished:
        return GpuQueue(wire.QUEUE_UNSPECIFIED if passed else wire.QUEUE_EMPTY)
    state = wire.QUEUE_PENDING
    if any(work.outcome["state"] == "started" for work in unfinished):
        state = wire.QUEUE_STARTED
    # Untimed work never shows as started. Timing stays on, so all work after timed work is timed.
    elif status.get("last_started_collective", -1) >= 0 and unfinished[0].outcome["state"] == "scheduled":
        state = wire.QUEUE_NOT_STARTED
    collective = next((work.number for work in unfinished if not work.is_message), None)
    return GpuQueue(state, collective, unfinished[0].describe()[1])


def _numbers(entry: Entry) -> tuple[int, int]:
    return entry["collective_seq_id"], entry["p2p_seq_id"]
