"""What torch's two implementations of a NCCL process group have in common. Both are the source `torch`."""

import errno
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Generic, NamedTuple, TypeVar

from edge_agent.collector import GroupProgress, RankReading
from edge_agent.ebpf import events
from edge_agent.ebpf.events import Event
from edge_agent.ebpf.plan import NCCL2_SITES, UNSPLIT_COLOR, Field, Site
from edge_agent.ebpf.process_memory import Memory
from edge_agent.ebpf.tracking.groups import Call, Group, Groups
from rankwatch.v1 import events_pb2 as pb

SOURCE = "torch"
# Sends and receives that are remembered for each group: more than a batch or the GPU's queue holds.
MAX_TRANSFERS = 4096
# Unfinished collectives that are remembered for each group. A host blocks at about 1,024 queued operations.
_MAX_QUEUED = 2048

_State = TypeVar("_State")


class GroupMemory(NamedTuple):
    """A process's memory, and where its process groups keep their members."""

    memory: Memory
    offsets: Mapping[Field, int]

    def uid(self, group: Event) -> str:
        """Return torch's name. Raises `OSError` if the object is no longer the group that the uprobe saw."""
        memory, offsets = self
        place = memory.unpack("<2i", group.address + offsets[Field.GROUP_RANK])
        if memory.word(group.address) == group.caller and place == (group.rank, group.size):
            text = memory.word(group.address + offsets[Field.GROUP_NAME])
            uid = memory.read(text, events.MAX_NAME_BYTES).partition(b"\0")[0]
            if events.name_key(uid) == group.name:
                return uid.decode("latin-1")
        raise OSError(errno.ENOENT, "the group has been destroyed")

    def name(self, group: Event) -> str:
        """Return the group's name. Parts of a split may share torch's name, so add their first rank."""
        memory, offsets = self
        uid, first = self.uid(group), 0
        if Field.TORCH_OPTIONS in offsets and group.site not in NCCL2_SITES:
            options = memory.word(group.address + offsets[Field.TORCH_OPTIONS])
            start, end = memory.unpack("<2Q", options + offsets[Field.TORCH_OPTIONS_RANKS])
            (color,) = memory.unpack("<i", options + offsets[Field.TORCH_OPTIONS_COLOR])
            if color != UNSPLIT_COLOR and end - start == 8 * group.size:
                first = memory.word(start)
        return f"{uid}@{first}" if first else uid


def add_transfers(group: Group, calls: Iterable[Event], time_ns: int) -> int:
    """Add a row for each send and receive of one work. Return their peer if they have only one, else -1."""
    peers = set()
    for call in calls:
        if 0 <= call.peer < call.size:
            op = pb.OP_SEND if call.site in (Site.TORCH_SEND, Site.NCCL2_SEND) else pb.OP_RECV
            group.add_instant(op, -1, time_ns, call.peer, events.torch_bytes(call))
            peers.add(call.peer)
    return peers.pop() if len(peers) == 1 else -1


class ProcessGroups(ABC, Generic[_State]):
    """One rank's process groups of one implementation.

    `Tracker` calls every method on the collector's thread, during a tick. None may wait for the job.
    """

    new_state: Callable[[], _State]

    def __init__(self, groups: Groups) -> None:
        self.groups = groups
        self.states: dict[Group, _State] = {}
        # Each group's rows of collectives that may not have ended, oldest first.
        self._queued: dict[Group, deque[tuple[int, ...]]] = {}
        # Set once the process's libtorch_cuda has been understood.
        self.job: GroupMemory | None = None
        self._seen = False

    @property
    def working(self) -> bool:
        """Whether the job's calls have been seen to pass through here."""
        return self._seen and self.groups.is_enabled(SOURCE)

    @abstractmethod
    def interrupt(self) -> None:
        """Forget the calls in progress, because events were missed."""

    @abstractmethod
    def take(self, group: Group, state: _State, event: Event) -> None:
        """Handle a call whose group has passed its checks."""

    @abstractmethod
    def progress(self, group: Group, state: _State, job: GroupMemory, address: int) -> GroupProgress:
        """Read the progress of the group at `address`, once a tick. May raise `OSError`."""

    def unseen_call(self, state: _State, seq: int) -> Call | None:
        """Return what `progress` has just read of a collective that was queued with the uprobes off."""
        return None

    def add(self, event: Event) -> None:
        """Handle an event of one of this implementation's sites."""
        if event.failed:
            self.groups.disable(SOURCE, "a work does not agree with its group")
        try:
            group = self.groups.find(SOURCE, "", event, self.job.name) if self.job else None
        except OSError:
            return
        if group:
            if group not in self.states:
                self.states[group] = self.new_state()
                self._queued[group] = deque(maxlen=_MAX_QUEUED)
            self._seen = True
            self.take(group, self.states[group], event)

    def fill(self, reading: RankReading) -> None:
        """Add each group's progress to the reading, and forget the groups that were destroyed."""
        for group, state in self.states.items():
            try:
                if self.job and not group.gone:
                    self.job.uid(group.first)
                    progress = self.progress(group, state, self.job, group.first.address)
                    reading.progress[group.membership] = progress
                    group.oldest = self._oldest_call(group, state, progress)
            except OSError:
                group.gone = True
        self.states = {group: each for group, each in self.states.items() if not group.gone}
        self._queued = {group: self._queued[group] for group in self.states}

    def _oldest_call(self, group: Group, state: _State, progress: GroupProgress) -> Call | None:
        queued, (entered, completed, *_) = self._queued[group], progress
        if completed == entered:
            queued.clear()
            return None
        queued.extend(row for row in group.rows if row[1] > completed)
        while queued and queued[0][1] <= completed:
            queued.popleft()
        if completed < 0:
            return None
        if queued and queued[0][1] == completed + 1:
            op, seq, *_, size_bytes = queued[0]
            return Call(seq, pb.Op.ValueType(op), size_bytes)
        return self.unseen_call(state, completed + 1)
