"""Who is in a job: its nodes, ranks and groups, each with a dense index for the engine's arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from rankwatch._internal.model.columns import Array
from rankwatch._internal.model.limits import MAX_GROUPS_PER_JOB, MAX_MEMBERSHIPS_PER_JOB
from rankwatch.v1.events_pb2 import Batch, Process, ProcessState, Timing
from stream_processors.engine.support.arrays import distinct
from stream_processors.engine.support.state_codec import Saved

ENDED = (ProcessState.PROCESS_STATE_EXITED, ProcessState.PROCESS_STATE_OUT_OF_MEMORY)
_RETIRED_KEPT = 8


class TimingSource(NamedTuple):
    """One source with one kind of timing. Operations of different timing sources are never compared."""

    name: str
    timing: Timing.ValueType


class Channel(NamedTuple):
    """One counter of one group in one timing source. Sequence numbers match only within a channel."""

    source: TimingSource
    group: str
    counter: str


class RankTable(Saved):
    """The job's ranks, in the order in which they were first seen. This part is checkpointed."""

    nodes: list[str] = msgspec.field(default_factory=list)
    ranks: list[int] = msgspec.field(default_factory=list)
    node: list[int] = msgspec.field(default_factory=list)
    incarnation: list[int] = msgspec.field(default_factory=list)
    retired: list[list[int]] = msgspec.field(default_factory=list)
    state: list[int] = msgspec.field(default_factory=list)
    labels: list[dict[str, str]] = msgspec.field(default_factory=list)


class Memberships:
    """The job's groups. A membership is one rank's place in one channel."""

    def __init__(self) -> None:
        self.sources: dict[TimingSource, int] = {}
        self.channels: dict[Channel, int] = {}
        # (group, rank in the group) -> rank.
        self.occupant: dict[tuple[int, int], int] = {}
        # Whether a membership was left out.
        self.overfull = False
        self._groups: dict[tuple[TimingSource, str], int] = {}
        self._memberships: dict[tuple[int, int], int] = {}
        self._channel_rows: list[tuple[int, int, int]] = []
        self._group_ranks: list[int] = []
        self.rank = self.channel = self.group = self.group_rank = self.source = np.zeros(0, np.int64)
        self.channel_size = self.channel_group = np.zeros(0, np.int64)

    def add(self, rank: int, channel: Channel, group_rank: int, size: int) -> int:
        """Return the index of a membership, or -1 past the limits. `refresh` brings the arrays up to date."""
        known = self.channels.get(channel)
        if (known is None and len(self.channels) >= MAX_GROUPS_PER_JOB) or (
            len(self._memberships) >= MAX_MEMBERSHIPS_PER_JOB and (rank, known) not in self._memberships
        ):
            self.overfull = True
            return -1
        group = self._groups.setdefault((channel.source, channel.group), len(self._groups))
        index = self.channels.setdefault(channel, len(self.channels))
        if index == len(self._channel_rows):
            self._channel_rows.append(
                (group, size, self.sources.setdefault(channel.source, len(self.sources)))
            )
        membership = self._memberships.setdefault((rank, index), len(self._memberships))
        if membership == len(self._group_ranks):
            self._group_ranks.append(group_rank)
        if group_rank == self._group_ranks[membership] or len(self.occupant) < MAX_MEMBERSHIPS_PER_JOB:
            self.occupant[group, group_rank] = rank
        return membership

    def refresh(self) -> None:
        if len(self._memberships) != len(self.rank):
            self.rank, self.channel = np.array(list(self._memberships), np.int64).T.copy()
            self.channel_group, self.channel_size, source = np.array(self._channel_rows, np.int64).T.copy()
            self.group_rank = np.array(self._group_ranks, np.int64)
            self.group, self.source = self.channel_group[self.channel], source[self.channel]

    def group_name(self, channel: int) -> str:
        return list(self.channels)[channel].group


class Indexes(NamedTuple):
    """Maps one batch's indexes to the job's. A process that has been replaced maps to -1."""

    node: int
    ranks: Array
    memberships: Array


class Topology:
    """Follows the layouts of a job's batches, and notices restarts."""

    def __init__(self, table: RankTable) -> None:
        self.table = table
        self.memberships = Memberships()
        self._nodes = {name: index for index, name in enumerate(table.nodes)}
        self._ranks = {rank: index for index, rank in enumerate(table.ranks)}
        self._known: dict[str, tuple[bytes, Indexes]] = {}
        self._refresh()

    def __len__(self) -> int:
        return len(self.table.ranks)

    def update(self, batches: Sequence[Batch]) -> tuple[list[Indexes], list[int]]:
        """Return each batch's indexes, and the ranks that a new process has taken over."""
        layouts = [batch.layout.SerializeToString() for batch in batches]
        replaced: list[int] = []
        changed = False
        for batch, layout in zip(batches, layouts, strict=True):
            if self._known.get(batch.node, (None,))[0] != layout:
                changed = True
                node = self._node(batch.node)
                for process in sorted(batch.layout.processes, key=lambda process: process.state not in ENDED):
                    self._add_process(process, node, replaced)
                self._known.pop(batch.node, None)
        if replaced:
            # A restarted job numbers its groups and collectives anew.
            self.memberships = Memberships()
            self._known.clear()
        indexes = []
        for batch, layout in zip(batches, layouts, strict=True):
            known = self._known.get(batch.node)
            if known is None or known[0] != layout:
                known = self._known[batch.node] = (layout, self._index(batch))
            indexes.append(known[1])
        if changed:
            self._refresh()
        return indexes, replaced

    def _node(self, name: str) -> int:
        if name not in self._nodes:
            self._nodes[name] = len(self._nodes)
            self.table.nodes.append(name)
        return self._nodes[name]

    def _add_process(self, process: Process, node: int, replaced: list[int]) -> None:
        table = self.table
        index = self._ranks.setdefault(process.rank, len(self._ranks))
        if index == len(table.ranks):
            table.ranks.append(process.rank)
            table.node.append(node)
            table.incarnation.append(process.incarnation)
            table.retired.append([])
            table.state.append(process.state)
            table.labels.append({})
        elif process.incarnation in table.retired[index]:
            return
        elif process.incarnation != table.incarnation[index]:
            table.retired[index] = [*table.retired[index], table.incarnation[index]][-_RETIRED_KEPT:]
            table.incarnation[index] = process.incarnation
            replaced.append(index)
        elif table.state[index] in ENDED:
            return
        table.node[index] = node
        table.state[index] = process.state
        table.labels[index] = dict(process.labels)

    def _index(self, batch: Batch) -> Indexes:
        ranks = []
        for process in batch.layout.processes:
            index = self._ranks[process.rank]
            ranks.append(index if self.table.incarnation[index] == process.incarnation else -1)
        memberships = [
            self.memberships.add(
                ranks[membership.process],
                Channel(
                    TimingSource(membership.source, membership.timing), membership.group, membership.counter
                ),
                membership.group_rank,
                membership.group_size,
            )
            if ranks[membership.process] >= 0
            else -1
            for membership in batch.layout.memberships
        ]
        return Indexes(self._nodes[batch.node], np.array(ranks, np.int64), np.array(memberships, np.int64))

    def _refresh(self) -> None:
        self.rank = np.array(self.table.ranks, np.int64)
        self.node = np.array(self.table.node, np.int64)
        self.state = np.array(self.table.state, np.int64)
        self.ended = np.isin(self.state, ENDED)
        self.memberships.refresh()

    def numbers(self, ranks: Array) -> tuple[int, ...]:
        """Return the global ranks of some indexes, in order."""
        return tuple(distinct(self.rank[ranks]).tolist())

    def middle(self, ranks: Array) -> int | None:
        """Return the median global rank of some indexes. It is seldom the rank that logs or saves."""
        return int(np.sort(self.rank[ranks])[len(ranks) // 2]) if len(ranks) else None

    def node_names(self, ranks: Array) -> tuple[str, ...]:
        """Return the nodes of some ranks, in the order of the ranks."""
        nodes = dict.fromkeys(self.node[ranks[np.argsort(self.rank[ranks])]].tolist())
        return tuple(self.table.nodes[node] for node in nodes)

    def by_node(self, ranks: Array) -> list[Array]:
        """Split some ranks into those of each node."""
        return [ranks[self.node[ranks] == node] for node in distinct(self.node[ranks])]

    def indexes(self, numbers: Sequence[int]) -> Array:
        """Return the indexes of some global ranks."""
        return np.array([self._ranks[number] for number in numbers if number in self._ranks], np.int64)

    def shared_labels(self, ranks: Array) -> dict[str, str]:
        """Return the labels on which all these ranks agree."""
        if not len(ranks):
            return {}
        first, *others = (self.table.labels[rank] for rank in ranks)
        return {
            key: value for key, value in first.items() if all(other.get(key) == value for other in others)
        }
