"""Reads a ProcessGroupNCCL in the job's memory: its counters and its list of unfinished works.

torch's watchdog walks that list every 100 ms, under a lock, and removes the works that the GPU has finished.
The group's status mixes the numbers of collectives with those of sends, so it alone cannot say what ended.
"""

from typing import NamedTuple

from edge_agent.ebpf.plan import Field
from edge_agent.ebpf.tracking.process_groups import GroupMemory

# A node of a std::list has two links before its value.
_LINK_BYTES = 16
# How many sends and receives are skipped on the way to the oldest collective.
_MAX_WORKS = 256
# The list changes for some milliseconds in each 100.
_TRIES = 3


class Work(NamedTuple):
    """An operation that the host has queued."""

    seq: int
    is_p2p: bool
    # It has an event that marks its start on the GPU.
    timed: bool
    # Its c10d::OpType, and its number of input elements. Each is -1 if unknown.
    op: int = -1
    elements: int = -1


class Snapshot(NamedTuple):
    """A group's state."""

    # These also count what was captured into a graph, and a call that has not yet queued its work.
    collectives: int
    transfers: int
    # Each is the number of a collective or of a send or receive, or -1 if unknown.
    last_enqueued: int = -1
    last_started: int = -1
    # The oldest works, up to the first collective. None if the list could not be read.
    works: list[Work] | None = None
    locked: bool = True


def snapshot(job: GroupMemory, group: int) -> Snapshot:
    """Read the group's state. The list is read last, so a work up to `last_enqueued` is in it or is done."""
    memory, offsets = job
    counters = group + offsets[Field.TORCH_COUNTERS]
    if Field.TORCH_STATUS not in offsets:
        return Snapshot(*memory.unpack("<2q", counters))
    enqueued, started = memory.unpack("<2q", memory.word(group + offsets[Field.TORCH_STATUS]))
    collectives, transfers = memory.unpack("<2q", counters)
    if not all(-1 <= number <= max(collectives, transfers) for number in (enqueued, started)):
        return Snapshot(collectives, transfers)
    locked = True
    if Field.TORCH_WORKS_LOCK in offsets:
        locked = memory.unpack("<i", group + offsets[Field.TORCH_WORKS_LOCK]) != (0,)
    tries = (_works(job, group + offsets[Field.TORCH_WORKS]) for _ in range(_TRIES))
    works = next((each for each in tries if each is not None), None)
    return Snapshot(collectives, transfers, enqueued, started, works, locked)


def _works(job: GroupMemory, head: int) -> list[Work] | None:
    memory, offsets = job
    seq, is_p2p = (_LINK_BYTES + offsets[each] for each in (Field.TORCH_WORK_SEQ, Field.TORCH_WORK_IS_P2P))
    timed = _LINK_BYTES + offsets.get(Field.TORCH_WORK_TIMED, 0)
    op, numel = (_LINK_BYTES + offsets.get(each, 0) for each in (Field.WORK_OP, Field.TORCH_WORK_NUMEL))
    works: list[Work] = []
    previous, node = head, memory.word(head)
    while node != head and (not works or works[-1].is_p2p):
        try:
            data = memory.read(node, max(seq + 8, is_p2p + 1, timed + 1, op + 1, numel + 8))
        except OSError:
            return None
        # Check the links both ways, in case the job removed this list node while we were reading.
        linked = int.from_bytes(data[8:16], "little") == previous and memory.word(previous) == node
        if not linked or len(works) == _MAX_WORKS:
            return None
        number = int.from_bytes(data[seq : seq + 8], "little")
        kind = data[op] if op > _LINK_BYTES else -1
        elements = int.from_bytes(data[numel : numel + 8], "little") if numel > _LINK_BYTES else -1
        works.append(
            Work(number, bool(data[is_p2p]), timed > _LINK_BYTES and data[timed] == 1, kind, elements)
        )
        previous, node = node, int.from_bytes(data[:8], "little")
    return works
