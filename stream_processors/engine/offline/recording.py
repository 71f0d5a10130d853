"""Recorded events as plain tables: what file readers hand to the engine."""

from dataclasses import dataclass, field

from rankwatch._internal.model.columns import Array
from rankwatch.v1.events_pb2 import WaitingCall


@dataclass(frozen=True)
class OperationTable:
    """One row for each operation on each rank, in any order. All columns are equally long."""

    # Global ranks.
    rank: Array
    # Values of `Op`.
    op: Array
    # int64 Unix nanoseconds, on the clock of the rank's node.
    start_ns: Array
    # As `start_ns`. Ignored with enqueue timing, and where `finished` is false.
    end_ns: Array
    # Booleans, true with enqueue timing. A collective that never finished is evidence of a hang.
    finished: Array
    # Values of `Timing`.
    timing: Array
    # Indexes into `groups`.
    group: Array
    groups: tuple[str, ...]
    # The number in its group, equal on all members. With -1 the row is matched to no other.
    seq: Array
    # -1 when unknown.
    step: Array
    # The global rank of the other side of a send or recv, else -1.
    peer: Array
    # 0 when unknown.
    size_bytes: Array


@dataclass(frozen=True)
class MemoryTable:
    """One row for each reading of each rank's GPU memory, in any order. NaN where a figure is unknown."""

    rank: Array
    # int64 Unix nanoseconds.
    time_ns: Array
    used_bytes: Array
    total_bytes: Array
    allocated_bytes: Array


@dataclass(frozen=True)
class FinalProgress:
    """Where one rank stood in one group when the recording ended. The numbers are those of `Progress`."""

    rank: int
    group: str
    entered: int = -1
    completed: int = -1
    # A global rank.
    awaited_peer: int = -1
    # The collective that it waited in. Its `membership` is not set.
    call: WaitingCall | None = None


@dataclass(frozen=True)
class Recording:
    """All that was recorded of one job."""

    name: str
    operations: OperationTable | None = None
    memory: MemoryTable | None = None
    # A rank that is missing here has a clock of its own, and the node name `rank-N`.
    nodes: dict[int, str] = field(default_factory=dict)
    # The global ranks of each group, where the source states them. Otherwise those seen in it.
    members: dict[str, tuple[int, ...]] = field(default_factory=dict)
    # From dumps. For the ranks and groups listed, it replaces what `operations` implies.
    progress: tuple[FinalProgress, ...] = ()
    # Unix nanoseconds of the newest event that `progress` is based on.
    progress_ns: int = 0
