"""Operations and progress of JAX's collectives on CPUs, which XLA runs over gloo or MPI.

XLA does not count collectives. But JAX gives each launch of a compiled program an id that is equal in all
processes: a hash of the program, plus the number of its earlier launches. So the id's upper bits name the
counter, and a collective's number is the lower bits followed by its position in the launch. The numbers
rise, but with a jump at each launch.
"""

from collections import Counter
from dataclasses import dataclass, field

from edge_agent.collector import GroupProgress, RankReading
from edge_agent.ebpf import events
from edge_agent.ebpf.events import Event
from edge_agent.ebpf.plan import Site
from edge_agent.ebpf.tracking.devices import FollowedDevice
from edge_agent.ebpf.tracking.groups import Call, Group, Groups
from rankwatch.v1 import events_pb2 as pb

SOURCE = "xla"
# Together they fill the 40 bits of a sequence number.
_LAUNCH_BITS = _POSITION_BITS = 20
# Far above any real job. It bounds the agent's memory if calls fail on ever new threads.
_MAX_THREADS = 1024


@dataclass
class _Thread:
    """What is known so far of the collective that a thread is in."""

    op: pb.Op.ValueType = pb.OP_UNSPECIFIED
    launch: int = -1
    start_ns: int = 0
    entered: tuple[Group, Call] | None = None


@dataclass
class _Launch:
    id: int
    device: int
    # Positions are known only in a launch that was watched from its start.
    whole: bool
    calls: Counter[Group] = field(default_factory=Counter)


class XlaCollectives:
    """One rank's groups of devices. A device runs one collective at a time, on any thread."""

    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._device = FollowedDevice(groups, SOURCE)
        self._threads: dict[int, _Thread] = {}
        self._launch: _Launch | None = None
        self._progress: dict[Group, GroupProgress] = {}
        # When the process began to shut down its distributed client, on the kernel's clock.
        self.shutdown_ns: int | None = None

    def interrupt(self) -> None:
        """Forget all numbers, because events were missed and the job's memory does not hold them."""
        self._threads.clear()
        self._launch = self.shutdown_ns = None
        for group in self._progress:
            self._progress[group], group.oldest = GroupProgress(), None

    def add(self, event: Event) -> None:
        """Handle a call of the client, or one of a collective's events: its kind, launch, group or end."""
        if event.site in (Site.XLA_CONNECT, Site.XLA_SHUTDOWN):
            self.shutdown_ns = event.time_ns if event.site == Site.XLA_SHUTDOWN else None
        elif event.site == Site.XLA_FINISH:
            self._finish(event)
        elif event.site == Site.XLA_GROUP:
            self._enter(event)
        elif len(self._threads) == _MAX_THREADS:
            self.interrupt()
        elif event.site == Site.XLA_LAUNCH:
            thread = self._threads.setdefault(event.work, _Thread())
            thread.launch, thread.start_ns = event.seq, event.time_ns
        else:
            self._threads[event.work] = _Thread(events.XLA_OPS[event.site])

    def _enter(self, event: Event) -> None:
        thread = self._threads.get(event.work)
        if not thread or thread.launch < 0 or not self._device.accepts(event):
            return
        launch = self._launch
        if not launch or (launch.id, launch.device) != (thread.launch, event.device):
            whole = launch is not None and launch.device == event.device
            launch = self._launch = _Launch(thread.launch, event.device, whole)
        program, count = divmod(launch.id, 1 << _LAUNCH_BITS)
        group = self._groups.find(SOURCE, f"{program:03x}", event)
        if not group:
            return
        progress = self._progress.setdefault(group, GroupProgress())
        position = launch.calls[group]
        launch.calls[group] += 1
        if launch.whole and position < 1 << _POSITION_BITS:
            group.oldest = Call(count << _POSITION_BITS | position, thread.op, 0)
            thread.entered = group, group.oldest
            self._progress[group] = progress._replace(entered=group.oldest.seq)

    def _finish(self, event: Event) -> None:
        thread = self._threads.pop(event.work, None)
        if thread and thread.entered:
            group, (seq, op, size_bytes) = thread.entered
            group.rows.append((op, seq, thread.start_ns, event.time_ns, -1, size_bytes))
            self._progress[group], group.oldest = GroupProgress(seq, seq), None

    def fill(self, reading: RankReading) -> None:
        """Add each group's progress to the reading."""
        self._device.count_processes()
        self._progress = {group: progress for group, progress in self._progress.items() if not group.gone}
        reading.progress |= {group.membership: progress for group, progress in self._progress.items()}
