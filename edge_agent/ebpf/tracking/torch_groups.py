"""Operations and progress of torch's ProcessGroupNCCL, on any NCCL or RCCL.

A row is made when torch queues a work for its watchdog, which it does not while a graph is captured.
"""

from collections import deque
from dataclasses import dataclass, field

from edge_agent.collector import GroupProgress
from edge_agent.ebpf import events
from edge_agent.ebpf.events import Event
from edge_agent.ebpf.plan import Site
from edge_agent.ebpf.tracking.groups import Call, Group
from edge_agent.ebpf.tracking.process_groups import MAX_TRANSFERS, GroupMemory, ProcessGroups, add_transfers
from edge_agent.ebpf.tracking.work_queue import Snapshot, Work, snapshot
from rankwatch.v1 import events_pb2 as pb

_BLOCKING_WAIT = "ends of NCCL operations are not seen: the job has TORCH_NCCL_BLOCKING_WAIT"


@dataclass
class _State:
    # Sends and receives for which torch has not yet queued a `Work` object.
    posted: deque[Event] = field(default_factory=lambda: deque(maxlen=MAX_TRANSFERS))
    # By a work's number: the peer of its sends and receives, or -1 if they have several.
    peers: dict[int, int] = field(default_factory=dict)
    barrier_seq: int = -1
    entered: int = -1
    previous: Snapshot | None = None


class TorchGroups(ProcessGroups[_State]):
    """One rank's groups of the class ProcessGroupNCCL."""

    new_state = _State

    def interrupt(self) -> None:
        for state in self.states.values():
            state.posted.clear()

    def take(self, group: Group, state: _State, event: Event) -> None:
        if event.site == Site.TORCH_BARRIER:
            state.barrier_seq = event.seq + 1
        elif event.site != Site.TORCH_ENQUEUE:
            state.posted.append(event)
        elif event.op == events.C10D_SEND:
            self._add_transfers(group, state, event)
        # A coalesced call inside a coalescing block queues two works with one number.
        elif not (group.last and group.last.seq == event.seq):
            group.last, group.current = event, True
            op = events.C10D_OPS.get(event.op, pb.OP_UNSPECIFIED)
            op = pb.OP_BARRIER if event.seq == state.barrier_seq else op
            group.add_instant(op, event.seq, event.time_ns, -1, events.torch_bytes(event))

    @staticmethod
    def _add_transfers(group: Group, state: _State, work: Event) -> None:
        # A work's first call sees the counter one too low. Earlier calls went into a graph, or failed.
        calls = [call for call in state.posted if call.seq == work.seq - 1][-1:]
        calls += [call for call in state.posted if call.seq == work.seq]
        state.posted.clear()
        state.peers[work.seq] = add_transfers(group, calls, work.time_ns)
        if len(state.peers) > MAX_TRANSFERS:
            del state.peers[next(iter(state.peers))]

    def progress(self, group: Group, state: _State, job: GroupMemory, address: int) -> GroupProgress:
        now = snapshot(job, address)
        state.entered = entered = _entered(group, state, now)
        previous, state.previous = state.previous, now
        if now.last_enqueued < 0 and now.works is not None and now.collectives + now.transfers > 1:
            self.groups.notes.add(_BLOCKING_WAIT)
        if now.works is None or now.last_enqueued < 0:
            return GroupProgress(entered)
        completed = min(entered, now.last_enqueued) if now.last_enqueued > now.transfers else entered
        if not now.works:
            return GroupProgress(entered, completed, -1, pb.DEVICE_QUEUE_EMPTY)
        oldest, newest = now.works[0], now.works[-1]
        if not newest.is_p2p:
            state.entered = entered = max(entered, newest.seq)
            completed = newest.seq - 1
        partner = 1 - group.membership.group_rank if group.membership.group_size == 2 else -1
        peer = state.peers.get(oldest.seq, partner) if oldest.is_p2p else -1
        return GroupProgress(entered, completed, peer, _device_queue(oldest, now, previous))

    def unseen_call(self, state: _State, seq: int) -> Call | None:
        work = state.previous.works[-1] if state.previous and state.previous.works else None
        if not work or work.is_p2p or work.seq != seq:
            return None
        op = events.C10D_OPS.get(work.op, pb.OP_UNSPECIFIED)
        # A barrier is an all-reduce of one element. The watchdog's copy of a work has no tensors, so no size.
        return None if op == pb.OP_ALL_REDUCE and work.elements <= 1 else Call(seq, op, 0)


def _entered(group: Group, state: _State, now: Snapshot) -> int:
    """Return the number of the latest queued collective. Use the group's counter only if nothing else can."""
    seen = group.last.seq if group.last else -1
    # A group that was destroyed and made again, at the same address, counts from the start.
    if seen > now.collectives:
        group.last, group.current, seen = None, False, -1
    if now.last_enqueued > now.transfers:
        return max(now.last_enqueued, seen)
    if group.current:
        return seen
    # If nothing was queued since the last tick, only a graph capture can have moved the counter.
    if state.previous and 0 <= now.last_enqueued == state.previous.last_enqueued:
        unchanged = now.last_enqueued != now.collectives and now.transfers == state.previous.transfers
        if unchanged:
            return min(max(state.entered, seen), now.collectives)
    return now.collectives


def _device_queue(oldest: Work, now: Snapshot, previous: Snapshot | None) -> pb.DeviceQueue.ValueType:
    """Return how far the GPU is. The watchdog keeps only the highest number that it has seen start."""
    if not oldest.timed:
        return pb.DEVICE_QUEUE_PENDING
    if now.last_started == oldest.seq > (now.collectives if oldest.is_p2p else now.transfers):
        return pb.DEVICE_QUEUE_STARTED
    if now.last_started >= oldest.seq or not previous or not previous.works:
        return pb.DEVICE_QUEUE_PENDING
    # "Not started" is sure only if the watchdog has checked since the last tick, and is not stuck itself.
    looked = previous.works[0] == oldest and not (previous.locked and now.locked)
    return pb.DEVICE_QUEUE_NOT_STARTED if looked else pb.DEVICE_QUEUE_PENDING
