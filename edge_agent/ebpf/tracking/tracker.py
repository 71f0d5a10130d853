"""Makes operations, marks and progress out of one rank's events, checking each against what is known."""

from collections.abc import Callable, Iterable

from edge_agent.collector import GroupProgress, Membership, RankReading
from edge_agent.ebpf import events
from edge_agent.ebpf.events import Event
from edge_agent.ebpf.plan import NCCL2_SITES, TORCH_SITES, XLA_SITES, Site
from edge_agent.ebpf.tracking.groups import Call, Group, Groups
from edge_agent.ebpf.tracking.nccl2_groups import Nccl2Groups
from edge_agent.ebpf.tracking.nccl_calls import NcclCalls
from edge_agent.ebpf.tracking.process_groups import GroupMemory
from edge_agent.ebpf.tracking.torch_groups import TorchGroups
from edge_agent.ebpf.tracking.xla_collectives import XlaCollectives
from rankwatch.v1 import events_pb2 as pb

# Far above any real job. It bounds the agent's memory when a job makes requests without end.
_MAX_UNFINISHED = 8192

_MARKS = {
    Site.BACKWARD: pb.MARK_BACKWARD,
    Site.GRADIENTS_QUEUED: pb.MARK_GRADIENTS_QUEUED,
    Site.GRAPH_LAUNCH: pb.MARK_GRAPH_LAUNCH,
}

# Unfinished gloo operations, each with the event that began it.
_Unfinished = dict[int, tuple[Group, Event]]
# Given a membership and its last collective, returns the number that the job's memory holds now, or -1.
CounterReader = Callable[[Membership, Event], int]


def _gloo_call(start: Event) -> Call:
    size = 0 if start.op == events.C10D_SPARSE_ALL_REDUCE else events.torch_bytes(start)
    return Call(start.seq, events.C10D_OPS.get(start.op, pb.OP_UNSPECIFIED), size)


class Tracker:
    """One rank's groups, and its operations that have not ended."""

    def __init__(self) -> None:
        self._groups = Groups()
        self._nccl = NcclCalls(self._groups)
        self._torch = (TorchGroups(self._groups), Nccl2Groups(self._groups))
        self._xla = XlaCollectives(self._groups)
        # Keyed by the work's address. `_posted` has sends and receives with no work yet, keyed by thread.
        self._collectives: _Unfinished = {}
        self._posted: _Unfinished = {}
        self._transfers: _Unfinished = {}
        self._awaited: set[int] = set()
        self._ends_of_waits_unseen = False
        self._marks: list[tuple[pb.Mark.ValueType, int]] = []
        self._handlers: dict[int, Callable[[Event], None]] = {
            Site.GLOO_ENQUEUE: self._enqueued,
            Site.GLOO_FINISH: self._finished,
            Site.GLOO_WORK: self._work_made,
            Site.GLOO_WAIT: self._waiting,
            Site.GLOO_WAITED: self._waited,
            **dict.fromkeys((Site.GLOO_SEND, Site.GLOO_RECV, Site.GLOO_RECV_ANY), self._post),
            **dict.fromkeys(_MARKS, self._mark),
            **dict.fromkeys(events.NCCL_OPS, self._nccl.add),
            **dict.fromkeys((Site.NCCL_GROUP_START, Site.NCCL_GROUP_END), self._nccl.add_boundary),
            **dict.fromkeys(TORCH_SITES, self._torch[0].add),
            **dict.fromkeys(NCCL2_SITES, self._torch[1].add),
            **dict.fromkeys(XLA_SITES, self._xla.add),
        }
        # What was turned off, and why.
        self.notes = self._groups.notes

    @property
    def sees_torch(self) -> bool:
        """Whether the job's calls of NCCL have been seen in torch's process groups."""
        return any(each.working for each in self._torch)

    @property
    def sees_groups(self) -> bool:
        """Whether any source has shown a group."""
        return any(self._groups)

    def read_groups_in(self, job: GroupMemory | None) -> None:
        """Set where the job's process groups can be read, once that is known."""
        for each in self._torch:
            each.job = job

    def forget_nccl_calls(self) -> None:
        """Drop the groups seen only in NCCL's own calls, whose numbers would no longer advance."""
        self._groups.forget("nccl")

    def add(self, new_events: Iterable[Event]) -> None:
        """Handle events, in the order of the ring buffer."""
        for event in new_events:
            if handler := self._handlers.get(event.site):
                handler(event)

    def interrupt(self) -> None:
        """Forget the operations in progress, because events were missed and their ends may be among them."""
        for unfinished in (self._collectives, self._posted, self._transfers, self._awaited):
            unfinished.clear()
        self._nccl.interrupt()
        self._xla.interrupt()
        for each in self._torch:
            each.interrupt()
        for group in self._groups:
            group.current = group.ends_seen = False

    def fill(
        self, reading: RankReading, now_ns: int, clock_offset_ns: int, read_counter: CounterReader
    ) -> None:
        """Add the finished operations, the marks and each group's progress to the reading."""
        reading.marks += [(mark, time_ns + clock_offset_ns) for mark, time_ns in self._marks]
        self._marks.clear()
        self._nccl.device.count_processes()
        oldest: dict[Group, Event] = {}
        for group, event in self._collectives.values():
            if 0 <= event.seq <= oldest.get(group, event).seq:
                oldest[group] = event
        waits = (self._transfers[work] for work in self._awaited)
        peers = {group: event.peer for group, event in sorted(waits, key=lambda wait: -wait[1].time_ns)}
        for group in self._groups:
            if group.gone or group.membership.source not in ("gloo", "nccl"):
                continue
            entered = completed = -1
            group.oldest = _gloo_call(oldest[group]) if group in oldest else None
            if group.last:
                entered = group.last.seq if group.current else read_counter(group.membership, group.last)
                if group.ends_seen:
                    completed = group.oldest.seq - 1 if group.oldest else entered
            reading.progress[group.membership] = GroupProgress(entered, completed, peers.get(group, -1))
        for each in self._torch:
            each.fill(reading)
        self._xla.fill(reading)
        if self._xla.shutdown_ns is not None:
            reading.shutdown_ns = self._xla.shutdown_ns + clock_offset_ns
        self._groups.flush(reading, now_ns, clock_offset_ns)

    def _begin(self, unfinished: _Unfinished, work: int, begun: tuple[Group, Event]) -> None:
        if len(unfinished) == _MAX_UNFINISHED:
            self.notes.add(f"over {_MAX_UNFINISHED:,} gloo operations had no end and were forgotten")
            self.interrupt()
        unfinished[work] = begun

    def _enqueued(self, event: Event) -> None:
        if group := self._groups.find("gloo", "", event):
            # A group that is made again after a failure counts from the start. Its old calls never end.
            if group.last and 0 <= event.seq <= group.last.seq:
                self._collectives = {
                    work: begun for work, begun in self._collectives.items() if begun[0] is not group
                }
            self._begin(self._collectives, event.work, (group, event))
            if event.seq >= 0:
                group.last, group.current = event, True

    # A failed collective never gets here. It stays unfinished, since its peers may still be waiting in it.
    def _finished(self, end: Event) -> None:
        if begun := self._collectives.pop(end.work, None):
            group, start = begun
            group.ends_seen = True
            seq, op, size = _gloo_call(start)
            group.rows.append((op, seq, start.time_ns, end.time_ns, -1, size))

    def _post(self, event: Event) -> None:
        self._posted.pop(event.work, None)
        if -1 <= event.peer < event.size and (group := self._groups.find("gloo", "", event)):
            self._begin(self._posted, event.work, (group, event))

    def _work_made(self, event: Event) -> None:
        # This address is being reused. If its old work is still awaited, we are missing the ends of waits.
        if event.work in self._awaited:
            self.notes.add("gloo sends and receives are off: their ends are not seen in this build of torch")
            self._ends_of_waits_unseen = True
            self._awaited.clear()
        self._transfers.pop(event.work, None)
        if (posted := self._posted.pop(event.address, None)) and not self._ends_of_waits_unseen:
            self._begin(self._transfers, event.work, posted)

    def _waiting(self, event: Event) -> None:
        if begun := self._transfers.get(event.work):
            # The job is free to work between posting a send or receive and waiting for it.
            group, posted = begun
            self._transfers[event.work] = group, posted._replace(time_ns=event.time_ns)
            self._awaited.add(event.work)

    def _waited(self, end: Event) -> None:
        self._awaited.discard(end.work)
        if (begun := self._transfers.pop(end.work, None)) and not end.failed:
            group, start = begun
            op = pb.OP_SEND if start.site == Site.GLOO_SEND else pb.OP_RECV
            from_any = start.site == Site.GLOO_RECV_ANY and 0 <= end.peer < start.size
            peer = end.peer if from_any else start.peer
            group.rows.append((op, -1, start.time_ns, end.time_ns, peer, events.torch_bytes(start)))

    def _mark(self, event: Event) -> None:
        # A recomputation is part of the backward pass that it runs in.
        if not event.work:
            self._marks.append((_MARKS[Site(event.site)], event.time_ns))
