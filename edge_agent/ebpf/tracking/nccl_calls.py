"""Operations from calls of NCCL's own functions, for jobs that do not go through torch's process groups."""

from collections import defaultdict

from edge_agent.ebpf import events
from edge_agent.ebpf.events import Event
from edge_agent.ebpf.plan import Site
from edge_agent.ebpf.tracking.devices import FollowedDevice
from edge_agent.ebpf.tracking.groups import Group, Groups
from rankwatch._internal.model.batches import MAX_SEQ
from rankwatch.v1 import events_pb2 as pb

# NCCL has a counter for each of `_COUNTED`. For `_PER_RANK`, its size argument is one rank's share.
_COUNTED = (pb.OP_ALL_REDUCE, pb.OP_ALL_GATHER, pb.OP_REDUCE_SCATTER, pb.OP_BROADCAST, pb.OP_REDUCE)
_PER_RANK = (pb.OP_ALL_GATHER, pb.OP_REDUCE_SCATTER, pb.OP_ALL_TO_ALL)
# A pipeline stage never sends to itself, and has at most this many peers.
_NEIGHBOURS = 2
# Bounds on what is held while group calls are open.
_MAX_THREADS, _MAX_CALLS = 1024, 1 << 16


def _name(event: Event) -> str:
    return f"{event.name:016x}"


def _is_all_to_all(calls: list[Event]) -> bool:
    rank, size = calls[0].rank, calls[0].size
    sent, received = ({call.peer for call in calls if call.site == site} for site in events.NCCL_TRANSFERS)
    both = sent & received
    return len(both - {rank}) == size - 1 > (0 if rank in both else _NEIGHBOURS)


class NcclCalls:
    """One rank's communicators."""

    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self.device = FollowedDevice(groups, "nccl")
        # For each thread that is inside ncclGroupStart, its sends and receives so far.
        self._open: dict[int, dict[Group, list[Event]]] = {}

    def interrupt(self) -> None:
        """Forget the open group calls, because events were missed."""
        self._open.clear()

    def add_boundary(self, event: Event) -> None:
        """Handle ncclGroupStart or ncclGroupEnd. Either ends the thread's run of sends and receives."""
        for group, calls in self._open.pop(event.work, {}).items():
            if _is_all_to_all(calls):
                size = sum(events.nccl_bytes(call) for call in calls if call.site == Site.NCCL_SEND)
                group.add_instant(pb.OP_ALL_TO_ALL, -1, event.time_ns, -1, size)
            else:
                for call in calls:
                    op = events.NCCL_OPS[call.site]
                    group.add_instant(op, -1, event.time_ns, call.peer, events.nccl_bytes(call))
        if event.site == Site.NCCL_GROUP_START and len(self._open) < _MAX_THREADS:
            self._open[event.work] = defaultdict(list)

    def add(self, event: Event) -> None:
        """Handle a collective, a send or a receive."""
        # A null communicator is on no device.
        if not (event.address and self.device.accepts(event)):
            return
        op = events.NCCL_OPS[event.site]
        counter = pb.Op.Name(op).removeprefix("OP_").lower() if op in _COUNTED else "uncounted"
        group = self._groups.find("nccl", counter, event, _name) if -1 <= event.peer < event.size else None
        if not group:
            return
        if event.site in events.NCCL_TRANSFERS and event.work in self._open:
            calls = self._open[event.work][group]
            if len(calls) < _MAX_CALLS:
                calls.append(event)
            return
        # Calls in one ncclGroupStart, or captured into a graph, all read one number. Only the first gets it.
        seq = -1
        if 0 <= event.seq < MAX_SEQ and not (group.last and group.last.seq == event.seq):
            seq, group.last, group.current = event.seq, event, True
        size = events.nccl_bytes(event) * (event.size if op in _PER_RANK else 1)
        group.add_instant(op, seq, event.time_ns, event.peer, size)
