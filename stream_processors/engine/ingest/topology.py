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
    # An elastic job changes its size, and its old processes may linger. So the size is taken from the node
    # that started the newest process.
    world_size: int = 0
    newest_node: str = ""
    # During a restart: the global ranks that have no new process yet.
    awaited: set[int] = msgspec.field(default_factory=set)
    # By the number of each rank that has left the job: its retired incarnations.
    departed: dict[str, list[int]] = msgspec.field(default_factory=dict)


class Ending(NamedTuple):
    """A process that has ended, raised, begun to shut down or been asked to stop, and its batch."""

    batch: Batch
    process: Process


def is_ending(process: Process) -> bool:
    has = process.HasField
    return (
        process.state in ENDED
        or has("exit")
        or has("exception")
        or has("stop_signal_ns")
        or has("shutdown_ns")
    )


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
        self._known: dict[str, tuple[bytes, Indexes | None]] = {}
        # Whether the last update began a restart, and what it saw ending before and after that.
        self.restarted = False
        self.earlier_endings: list[Ending] = []
        self.endings: list[Ending] = []
        self._refresh()

    def __len__(self) -> int:
        return len(self.table.ranks)

    def update(self, batches: Sequence[Batch]) -> tuple[list[Indexes | None], list[int]]:
        """Return each batch's indexes, and the ranks that a new process has taken over.

        A batch that lists only processes of earlier attempts has no indexes.
        """
        layouts = [batch.layout.SerializeToString() for batch in batches]
        changed = [
            batch
            for batch, layout in zip(batches, layouts, strict=True)
            if self._known.get(batch.node, (None,))[0] != layout
        ]
        self.restarted, self.earlier_endings, self.endings = False, [], []
        replaced = self._add_layouts(changed) if changed else []
        indexes = []
        for batch, layout in zip(batches, layouts, strict=True):
            known = self._known.get(batch.node)
            if known is None or known[0] != layout:
                known = self._known[batch.node] = (layout, self._index(batch))
            indexes.append(known[1])
        newest_node = self.table.newest_node
        for batch, index in zip(reversed(batches), reversed(indexes), strict=True):
            if index and (batch.node == newest_node or not newest_node):
                self.table.world_size = batch.job.world_size
                break
        if changed:
            self._refresh()
        return indexes, replaced

    def _add_layouts(self, batches: Sequence[Batch]) -> list[int]:
        table = self.table
        endings = [Ending(batch, p) for batch in batches for p in batch.layout.processes if is_ending(p)]
        before = [ending for ending in endings if self.is_of_this_attempt(ending.process)]
        started: set[int] = set()
        replaced: list[int] = []
        for batch in batches:
            self._known.pop(batch.node, None)
            for process in sorted(batch.layout.processes, key=lambda process: process.state not in ENDED):
                if self._is_retired(process):
                    continue
                if self._index_of(process) < 0:
                    self.restarted |= self._begins_restart(batch, process)
                    table.newest_node = batch.node
                    table.awaited.discard(process.rank)
                    started.add(process.rank)
                self._add_process(process, self._node(batch.node), replaced)
        if self.restarted:
            table.awaited = set(table.ranks) - started
        if replaced:
            # A restarted job numbers its groups and collectives anew.
            self.memberships = Memberships()
            self._known.clear()
        self.earlier_endings = before if self.restarted else []
        self.endings = [ending for ending in endings if self.is_of_this_attempt(ending.process)]
        return replaced

    def _begins_restart(self, batch: Batch, process: Process) -> bool:
        """Tell whether a new process is the first of another attempt."""
        table = self.table
        if process.rank in self._ranks:
            return process.rank not in table.awaited
        has_grown = 0 < table.world_size <= process.rank < batch.job.world_size
        return has_grown and not table.awaited and bool(self.ended.any())

    def _index_of(self, process: Process) -> int:
        """Return the index of the process's rank, or -1 if that rank has another process or none."""
        index = self._ranks.get(process.rank, -1)
        return index if index >= 0 and self.table.incarnation[index] == process.incarnation else -1

    def is_of_this_attempt(self, process: Process) -> bool:
        return self._index_of(process) >= 0 and process.rank not in self.table.awaited

    def _is_retired(self, process: Process) -> bool:
        if (index := self._ranks.get(process.rank)) is not None:
            return process.incarnation in self.table.retired[index]
        return process.incarnation in self.table.departed.get(str(process.rank), ())

    def without(self, ranks: Array) -> RankTable:
        """Return a table with new indexes, from which some ranks and the nodes of only those have left."""
        table, kept = self.table, np.setdiff1d(np.arange(len(self)), ranks).tolist()
        nodes = {node: index for index, node in enumerate(dict.fromkeys(table.node[i] for i in kept))}
        departed = {
            str(table.ranks[i]): [*table.retired[i], table.incarnation[i]][-_RETIRED_KEPT:]
            for i in ranks.tolist()
        }
        by_rank = ("ranks", "incarnation", "retired", "state", "labels")
        return msgspec.structs.replace(
            table,
            **{name: [getattr(table, name)[i] for i in kept] for name in by_rank},
            nodes=[table.nodes[node] for node in nodes],
            node=[nodes[table.node[i]] for i in kept],
            awaited=table.awaited.difference(self.numbers(ranks)),
            departed=table.departed | departed,
        )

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
            table.retired.append(table.departed.pop(str(process.rank), []))
            table.state.append(process.state)
            table.labels.append({})
        elif process.incarnation != table.incarnation[index]:
            table.retired[index] = [*table.retired[index], table.incarnation[index]][-_RETIRED_KEPT:]
            table.incarnation[index] = process.incarnation
            replaced.append(index)
        elif table.state[index] in ENDED:
            return
        table.node[index] = node
        table.state[index] = process.state
        table.labels[index] = dict(process.labels)

    def _index(self, batch: Batch) -> Indexes | None:
        ranks = [self._index_of(process) for process in batch.layout.processes]
        if ranks and max(ranks) < 0:
            return None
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
        return Indexes(self._node(batch.node), np.array(ranks, np.int64), np.array(memberships, np.int64))

    def _refresh(self) -> None:
        self.rank = np.array(self.table.ranks, np.int64)
        self.node = np.array(self.table.node, np.int64)
        self.state = np.array(self.table.state, np.int64)
        self.ended = np.isin(self.state, ENDED)
        self.highest_rank = max(self.table.ranks, default=-1)
        # The nodes that have a rank now. The table also keeps those that ranks have moved away from.
        self.current_nodes = {self.table.nodes[node] for node in set(self.table.node)}
        self.memberships.refresh()

    def node_index(self, name: str) -> int | None:
        return self._nodes.get(name)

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
