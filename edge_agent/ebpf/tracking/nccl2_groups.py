"""Operations and progress of c10d::nccl2, the rewrite of ProcessGroupNCCL that torch 2.16 uses.

A work is begun with its name and tensors, and then queued unless a graph is being captured. It has the number
of the group's latest collective, even if it is a send. Each stream has a queue of its own, which a watchdog
goes through once a second, and every work has an event that marks its start on the GPU.
"""

from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from edge_agent.collector import GroupProgress
from edge_agent.ebpf import events
from edge_agent.ebpf.events import Event
from edge_agent.ebpf.plan import NCCL2_FIRST_QUEUE, NCCL2_QUEUE_ENDS, Field, Site
from edge_agent.ebpf.tracking.groups import Group
from edge_agent.ebpf.tracking.process_groups import MAX_TRANSFERS, GroupMemory, ProcessGroups, add_transfers
from rankwatch.v1 import events_pb2 as pb

# By the first eight characters of a work's name. Others, such as the end of a coalescing block, get no row.
_OPS = {
    int.from_bytes(name[:8], "little"): op
    for op, names in (
        (pb.OP_ALL_REDUCE, [b"all_reduce"]),
        (pb.OP_ALL_GATHER, [b"all_gather", b"_all_gather_base"]),
        (pb.OP_REDUCE_SCATTER, [b"reduce_scatter", b"_reduce_scatter_base"]),
        (pb.OP_ALL_TO_ALL, [b"all_to_all"]),
        (pb.OP_BROADCAST, [b"broadcast"]),
        (pb.OP_BARRIER, [b"barrier"]),
        (pb.OP_REDUCE, [b"reduce"]),
        (pb.OP_GATHER, [b"gather"]),
        (pb.OP_SCATTER, [b"scatter"]),
        (pb.OP_SEND, [b"send", b"recv", b"batch_op_issue"]),
    )
    for name in names
}
# WorkNCCL::WorkStatus.
_NOT_STARTED, _IN_PROGRESS = 0, 1
# More streams than any job has. A walk that finds more is following stale pointers.
_MAX_STREAMS = 128
# After this many ticks the watchdog has surely checked a work, so its status "not started" can be trusted.
_TICKS_TO_BE_SURE = 3


class _Work(NamedTuple):
    seq: int
    address: int
    status: int


@dataclass
class _State:
    # Sends and receives whose work has not begun.
    posted: deque[Event] = field(default_factory=lambda: deque(maxlen=MAX_TRANSFERS))
    # The work that has begun and is not yet queued, with its sends and receives.
    begun: tuple[Event, list[Event]] | None = None
    # By a queued work's number and address: None for a collective, else its peer, or -1 if it has several.
    peers: dict[tuple[int, int], int | None] = field(default_factory=dict)
    has_transfers: bool = False
    oldest: _Work | None = None
    # For how many ticks `oldest` has stayed the same. Only ticks with the queues' lock free count.
    unchanged_ticks: int = 0


class Nccl2Groups(ProcessGroups[_State]):
    """One rank's groups of c10d::nccl2."""

    new_state = _State

    def interrupt(self) -> None:
        for state in self.states.values():
            state.posted.clear()
            state.peers.clear()
            state.begun = None

    def take(self, group: Group, state: _State, event: Event) -> None:
        if event.site == Site.NCCL2_BEGIN:
            state.begun = event, list(state.posted)
            state.posted.clear()
        elif event.site != Site.NCCL2_ENQUEUE:
            state.posted.append(event)
        elif state.begun:
            (begun, calls), state.begun = state.begun, None
            op, peer = _OPS.get(begun.work), None
            if op == pb.OP_SEND:
                state.has_transfers, peer = True, add_transfers(group, calls, event.time_ns)
            elif op is not None:
                size = events.torch_bytes(begun) * (event.size if op == pb.OP_ALL_GATHER else 1)
                self._add_collective(group, op, event, size)
            state.peers.pop((event.seq, event.work), None)
            state.peers[event.seq, event.work] = peer
            if len(state.peers) > MAX_TRANSFERS:
                del state.peers[next(iter(state.peers))]

    @staticmethod
    def _add_collective(group: Group, op: int, event: Event, size: int) -> None:
        if not (group.last and group.last.seq == event.seq):
            group.last, group.current = event, True
            group.add_instant(op, event.seq, event.time_ns, -1, size)
        # A coalesced call has a work for each tensor.
        elif group.rows and group.rows[-1][1] == event.seq:
            group.rows[-1] = (*group.rows[-1][:-1], group.rows[-1][-1] + size)

    def progress(self, group: Group, state: _State, job: GroupMemory, address: int) -> GroupProgress:
        counter = job.memory.word(address + job.offsets[Field.NCCL2_COUNTER])
        # The counter also counts what is captured into a graph.
        entered = group.last.seq if group.last and group.current and group.last.seq <= counter else counter
        works = _oldest_works(job, address)
        if works is None:
            return GroupProgress(entered)
        if not works:
            return GroupProgress(entered, entered, -1, pb.DEVICE_QUEUE_EMPTY)
        # A collective comes before the sends that share its number.
        oldest = min(works, key=lambda work: (work.seq, state.peers.get(work[:2]) is not None))
        entered = max(entered, *(work.seq for work in works))
        peer = state.peers.get(oldest[:2])
        if peer is not None:
            completed = entered if entered == oldest.seq else -1
        else:
            # If we did not see the work being queued, it may be a send. Then `completed` is unknown.
            completed = oldest.seq - 1 if oldest[:2] in state.peers or not state.has_transfers else -1
        lock = address + job.offsets[Field.NCCL2_QUEUES] + job.offsets[Field.NCCL2_QUEUES_LOCK]
        free = job.memory.unpack("<i", lock) == (0,)
        state.unchanged_ticks = state.unchanged_ticks + free if oldest == state.oldest else 0
        state.oldest = oldest
        queue = pb.DEVICE_QUEUE_PENDING
        if oldest.status == _IN_PROGRESS:
            queue = pb.DEVICE_QUEUE_STARTED
        elif oldest.status == _NOT_STARTED and free and state.unchanged_ticks >= _TICKS_TO_BE_SURE:
            queue = pb.DEVICE_QUEUE_NOT_STARTED
        return GroupProgress(entered, completed, -1 if peer is None else peer, queue)


def _oldest_works(job: GroupMemory, group: int) -> list[_Work] | None:
    """Return the first work of each stream's queue, or None if they changed while they were read."""
    memory, offsets = job.memory, job.offsets
    works: list[_Work] = []
    with suppress(OSError):
        node = memory.word(group + offsets[Field.NCCL2_QUEUES] + NCCL2_FIRST_QUEUE)
        for _ in range(_MAX_STREAMS):
            if not node:
                return works
            first, end = (memory.word(node + offset) for offset in NCCL2_QUEUE_ENDS)
            if first != end:
                address = memory.word(first)
                (status,) = memory.unpack("<i", address + offsets[Field.NCCL2_STATE_STATUS])
                works.append(_Work(memory.word(address + offsets[Field.NCCL2_STATE_SEQ]), address, status))
                if memory.word(address) != group or memory.word(node + NCCL2_QUEUE_ENDS[0]) != first:
                    return None
            node = memory.word(node)
    return None
