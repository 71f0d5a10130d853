"""The groups that one process has been seen in.

Their ranks and sizes are not compared with the process's environment, which may be silent or wrong. Discovery
corrects a process's rank from them.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from edge_agent.collector import Membership, RankReading
from edge_agent.ebpf import events
from edge_agent.ebpf.events import Event
from edge_agent.support.clock import NS_PER_S
from rankwatch._internal.model.batches import MAX_RANKS
from rankwatch.v1 import events_pb2 as pb

# Far above any real job. It bounds the agent's memory when a job makes groups without end.
_MAX_GROUPS = 1024
_COLUMNS = ("op", "seq", "start_ns", "end_ns", "peer", "size_bytes")
# A call is reported at the second tick after the one that first found the rank in it.
_WAITING_AFTER_NS = 3 * NS_PER_S // 2
# The members of a correct job may give these different sizes, which must not look like a mismatch.
_UNEVEN = (pb.OP_ALL_TO_ALL, pb.OP_GATHER, pb.OP_SCATTER)


class Call(NamedTuple):
    """A collective that has been entered."""

    seq: int
    op: pb.Op.ValueType
    size_bytes: int


@dataclass(eq=False)
class Group:
    """A membership, and its rows that have not been flushed yet."""

    membership: Membership
    # The event in which it was first seen.
    first: Event
    # How many of its places make one rank of `membership`: more than one if a process has several devices.
    block: int = 1
    # Its latest numbered collective, and whether the uprobes have been on ever since.
    last: Event | None = None
    current: bool = False
    ends_seen: bool = False
    # The job has destroyed it.
    gone: bool = False
    rows: list[tuple[int, ...]] = field(default_factory=list)
    # Its oldest unfinished collective, if that is known. The group's source sets it at each tick.
    oldest: Call | None = None
    # What `oldest` was at the last tick, and since when.
    _waiting: tuple[Call | None, int] = (None, 0)

    def add_instant(self, op: int, seq: int, time_ns: int, peer: int, size_bytes: int) -> None:
        """Add a row with enqueue timing."""
        self.rows.append((op, seq, time_ns, time_ns, peer, size_bytes))

    def waiting_call(self, now_ns: int) -> pb.WaitingCall | None:
        """Return the collective that has been the oldest for a while. Call this once a tick."""
        call = self.oldest
        if call != self._waiting[0]:
            self._waiting = call, now_ns
        if not (call and call.op) or now_ns - self._waiting[1] < _WAITING_AFTER_NS:
            return None
        return pb.WaitingCall(
            seq=call.seq, op=call.op, size_bytes=0 if call.op in _UNEVEN else call.size_bytes
        )


def _short_name(event: Event) -> str:
    if event.name & events.HASHED_NAME:
        return f"{event.name:016x}"
    return event.name.to_bytes(8, "little").rstrip(b"\0").decode("latin-1")


class Groups:
    """The groups of all sources."""

    def __init__(self) -> None:
        self._groups: dict[tuple[str, str, int, int, int, int], Group] = {}
        self._disabled: set[str] = set()
        # What was turned off, and why.
        self.notes: set[str] = set()

    def __iter__(self) -> Iterator[Group]:
        return iter(self._groups.values())

    def find(
        self, source: str, counter: str, event: Event, name_of: Callable[[Event], str] = _short_name
    ) -> Group | None:
        """Return the event's group, or None if it fails a check."""
        # Two torch groups of a process can share a name after splits, so their key also has the address.
        key = (source, counter, event.name, event.rank, event.size, event.address if source == "torch" else 0)
        if key not in self._groups:
            # A null communicator is the job's mistake, and no sign that our offsets are wrong.
            if source in self._disabled or not event.address:
                return None
            name = name_of(event) if event.name else ""
            if not self._check(source, name, event):
                return None
            timing = pb.TIMING_BLOCKING if source in ("gloo", "xla") else pb.TIMING_ENQUEUE
            if len(self._groups) == _MAX_GROUPS:
                self._groups.pop(next(iter(self._groups))).gone = True
            self._groups[key] = Group(
                Membership(source, name, counter, event.rank, event.size, timing), event
            )
        return self._groups[key]

    def _check(self, source: str, name: str, event: Event) -> bool:
        if not 0 <= event.rank < event.size <= MAX_RANKS:
            self.disable(source, f"a group gives rank {event.rank} of {event.size}")
            return False
        if not (name and name.isascii() and name.isprintable()):
            self.notes.add(f"a {source} group with no name is left out: it cannot be matched across ranks")
            return False
        return True

    def is_enabled(self, source: str) -> bool:
        return source not in self._disabled

    def forget(self, source: str) -> None:
        """Drop a source's groups and their rows."""
        for key, group in list(self._groups.items()):
            if group.membership.source == source:
                group.gone = True
                del self._groups[key]

    def disable(self, source: str, reason: str) -> None:
        """Turn a source off permanently."""
        self._disabled.add(source)
        self.forget(source)
        self.notes.add(f"{source} operations are off: {reason}, so its layout is in doubt")

    def flush(self, reading: RankReading, now_ns: int, clock_offset_ns: int) -> None:
        """Move the rows and the waiting calls into the reading, and forget the groups that are gone."""
        for group in self:
            if (call := group.waiting_call(now_ns)) and not group.gone:
                reading.waiting_calls[group.membership] = call
            if group.rows:
                columns = dict(zip(_COLUMNS, np.array(group.rows, np.int64).T, strict=True))
                columns["start_ns"] += clock_offset_ns
                columns["end_ns"] += clock_offset_ns
                columns["peer"] //= group.block
                reading.operations[group.membership] = columns
                group.rows = []
        self._groups = {key: group for key, group in self._groups.items() if not group.gone}
