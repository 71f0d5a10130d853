"""Cuts a recording into the batches that agents would have sent."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from rankwatch._internal.model.batches import FORMAT_VERSION
from rankwatch._internal.model.columns import Array, Columns, pack
from rankwatch.v1.events_pb2 import (
    Batch,
    Clock,
    Job,
    Layout,
    Mark,
    Marks,
    Membership,
    Operations,
    Process,
    ProcessState,
    Progress,
    Samples,
    WaitingCall,
)
from stream_processors.engine.ingest.decoding import POINT_TO_POINT
from stream_processors.engine.offline.layout import RecordingLayout, samples_of
from stream_processors.engine.offline.recording import Recording
from stream_processors.engine.support.arrays import runs, select

# Empty batches after a job's last event. They must be enough for every timeout to pass.
_TRAILING_BATCHES = 400


@dataclass(frozen=True)
class Sending:
    """How the agents send."""

    span_ns: int = 10**9
    # By node. Times on a node that is left out are UTC, give or take an unknown error.
    clocks: Mapping[str, Clock] = field(default_factory=dict)
    world_size: int = 0
    # rank, mark, time_ns. Without these, the table's steps give the marks.
    marks: Columns | None = None
    # Ranks that send nothing, though the recording lists them as members of its groups.
    without_agent: frozenset[int] = frozenset()
    # Batches go on until this time in UTC, whether or not there are events.
    until_ns: int = 0


def to_batches(
    recording: Recording, sending: Sending, layout: RecordingLayout | None = None
) -> Iterator[Batch]:
    """Yield every node's batches in the order of time."""
    layout = layout or RecordingLayout(recording, sending.without_agent)
    if not len(layout.ranks):
        return
    clocks = [sending.clocks.get(node, Clock()) for node in layout.nodes]
    offset_ns = np.array([clock.utc_offset_ns for clock in clocks])
    span_ns = sending.span_ns

    def slot_of(rank: Array, time_ns: Array) -> Array:
        slot: Array = -(-(time_ns + offset_ns[layout.node_of(rank)]) // span_ns)
        return slot

    tables = _tables(recording, layout, sending)
    for table in tables.values():
        table["slot"] = slot_of(table["rank"], table.pop("at"))
    occupied = np.unique(np.concatenate([table["slot"] for table in tables.values()]))
    if sending.until_ns:
        occupied = np.union1d(occupied, [sending.until_ns // span_ns])
    if not len(occupied):
        occupied = np.array([-(-recording.progress_ns // span_ns)])
    # A stall shows only in empty batches. Without operations nothing can stall, so none are needed.
    gaps = np.minimum(
        np.diff(occupied, append=occupied[-1] + 1), _TRAILING_BATCHES if len(layout.membership_rank) else 1
    )
    slots = np.repeat(occupied - np.cumsum(gaps) + gaps, gaps) + np.arange(gaps.sum())

    nodes = len(layout.nodes)
    bounds = {}
    for name, table in tables.items():
        cell = np.searchsorted(slots, table.pop("slot")) * nodes + layout.node_of(table.pop("rank"))
        order = np.argsort(cell, kind="stable")
        tables[name] = select(table, order)
        bounds[name] = np.searchsorted(cell[order], np.arange(len(slots) * nodes + 1)).tolist()
    progress_replay = _ProgressReplay(layout, tables.pop("moves"), bounds.pop("moves"))
    kinds = {"operations": Operations, "marks": Marks, "process_samples": Samples}
    job = Job(id=recording.name, name=recording.name, world_size=sending.world_size)
    templates = [
        Batch(
            format_version=FORMAT_VERSION,
            node=name,
            stream_id=1,
            job=job,
            clock=clock,
            layout=_layout(layout, node),
        )
        for node, (name, clock) in enumerate(zip(layout.nodes, clocks, strict=True))
    ]
    previous = int(slots[0]) - 1
    for number, slot in enumerate(slots.tolist()):
        progress_replay.advance(number * nodes, (number + 1) * nodes, last=number == len(slots) - 1)
        for node, template in enumerate(templates):
            batch = Batch()
            batch.CopyFrom(template)
            batch.sequence = number
            batch.start_ns = previous * span_ns - template.clock.utc_offset_ns
            batch.end_ns = slot * span_ns - template.clock.utc_offset_ns
            for name, kind in kinds.items():
                first, end = bounds[name][number * nodes + node : number * nodes + node + 2]
                if end > first:
                    getattr(batch, name).CopyFrom(pack(kind, **select(tables[name], slice(first, end))))
            progress_replay.fill(batch, node)
            yield batch
        previous = slot


def _layout(layout: RecordingLayout, node: int) -> Layout:
    ranks = layout.ranks[layout.node == node]
    memberships = np.flatnonzero(layout.node_of(layout.membership_rank) == node).tolist()
    return Layout(
        processes=[
            Process(rank=rank, incarnation=1, state=ProcessState.PROCESS_STATE_RUNNING)
            for rank in ranks.tolist()
        ],
        memberships=[
            Membership(
                process=int(layout.process_of(layout.membership_rank[membership])),
                source="table",
                group=layout.groups[layout.membership_group[membership]],
                group_rank=layout.membership_group_rank[membership],
                group_size=layout.group_size[layout.membership_group[membership]],
                timing=layout.membership_timing[membership],
            )
            for membership in memberships
        ],
    )


def _tables(recording: Recording, layout: RecordingLayout, sending: Sending) -> dict[str, Columns]:
    """Return the rows to send, each with the `rank` that sends it and the time `at` which it is known."""
    ops = layout.operations
    done = select(ops, ops["finished"])
    marks = sending.marks or _step_marks(ops)
    samples = samples_of(recording)
    return {
        "operations": {
            "rank": done["rank"],
            "at": done["end_ns"],
            "membership": layout.membership_index[done["membership"]],
            **{name: done[name] for name in ("op", "seq", "start_ns", "end_ns", "peer", "size_bytes")},
        },
        "marks": {
            "rank": marks["rank"],
            "at": marks["time_ns"],
            "process": layout.process_of(marks["rank"]),
            "mark": marks["mark"],
            "time_ns": marks["time_ns"],
        },
        "process_samples": {
            "rank": samples["rank"],
            "at": samples["time_ns"],
            "subject": layout.process_of(samples["rank"]),
            "measure": samples["measure"],
            "value": samples["value"],
        },
        "moves": _moves(ops),
    }


def _step_marks(ops: Columns) -> Columns:
    """Mark each step of each rank at the start of its last operation."""
    rows = np.flatnonzero(ops["step"] >= 0)
    rows = rows[np.lexsort((ops["start_ns"][rows], ops["step"][rows], ops["rank"][rows]))]
    first, count = runs(ops["rank"][rows] << 40 | ops["step"][rows])
    last = rows[first + count - 1]
    last = last[ops["finished"][last]]
    return {
        "rank": ops["rank"][last],
        "mark": np.full(len(last), Mark.MARK_STEP),
        "time_ns": ops["start_ns"][last],
    }


def _moves(ops: Columns) -> Columns:
    """Return one row for each time that a rank enters or leaves an operation."""
    exits = np.flatnonzero(ops["finished"] & ops["has_end"])
    p2p = POINT_TO_POINT[ops["op"]]

    def both(column: Array) -> Array:
        return np.concatenate([column, column[exits]])

    return {
        "rank": both(ops["rank"]),
        "at": np.concatenate([ops["start_ns"], ops["end_ns"][exits]]),
        "membership": both(ops["membership"].astype(np.int32)),
        "seq": both(np.where(p2p, -1, ops["seq"])),
        "peer": both(np.where(p2p & ops["has_end"], ops["peer"], -1)),
        "exit": np.arange(len(p2p) + len(exits)) >= len(p2p),
    }


class _ProgressReplay:
    """Replays entries and exits, to give each membership's progress at the end of each batch."""

    def __init__(self, layout: RecordingLayout, moves: Columns, bounds: list[int]) -> None:
        self._seating, self._moves, self._bounds = layout, moves, bounds
        memberships = len(layout.membership_rank)
        self._entered, self._completed = np.full((2, memberships), -1)
        self._awaited = np.full(memberships, -1, np.int32)
        # Sends and receives under way, for each pair of a membership and a peer.
        p2p = moves["peer"] >= 0
        self._pairs, index = np.unique(
            moves["membership"][p2p].astype(np.int64) << 20 | moves["peer"][p2p], return_inverse=True
        )
        self._pair = np.full(len(p2p), -1)
        self._pair[p2p] = index
        self._under_way = np.zeros(len(self._pairs), np.int64)
        node = layout.node_of(layout.membership_rank)
        self._unfinished = _unfinished_calls(layout.operations)
        self._of_node = [np.flatnonzero((node == n) & layout.recorded) for n in range(len(layout.nodes))]

    def advance(self, first_cell: int, end_cell: int, *, last: bool) -> None:
        rows = slice(self._bounds[first_cell], self._bounds[end_cell])
        if rows.stop > rows.start:
            membership, seq, leaves, pair = (
                *(self._moves[name][rows] for name in ("membership", "seq", "exit")),
                self._pair[rows],
            )
            np.maximum.at(self._entered, membership, seq)
            np.maximum.at(self._completed, membership[leaves], seq[leaves])
            np.add.at(self._under_way, pair[pair >= 0], np.where(leaves[pair >= 0], -1, 1))
            waiting = self._pairs[self._under_way > 0]
            self._awaited[:] = -1
            self._awaited[waiting >> 20] = waiting & ((1 << 20) - 1)
        if last:
            for number, final in self._seating.final_progress().items():
                self._entered[number], self._completed[number] = final.entered, final.completed
                self._awaited[number] = final.awaited_peer
                self._unfinished.pop(number, None)
                if final.call:
                    self._unfinished[number] = final.call

    def fill(self, batch: Batch, node: int) -> None:
        memberships = self._of_node[node]
        if len(memberships):
            columns = {"entered": self._entered, "completed": self._completed, "awaited_peer": self._awaited}
            batch.progress.CopyFrom(
                pack(
                    Progress,
                    membership=self._seating.membership_index[memberships],
                    **select(columns, memberships),
                )
            )
        for number in memberships.tolist() if self._unfinished else ():
            if (call := self._unfinished.get(number)) and call.seq <= self._entered[number]:
                batch.waiting_calls.append(call)
                batch.waiting_calls[-1].membership = self._seating.membership_index[number]


def _unfinished_calls(ops: Columns) -> dict[int, WaitingCall]:
    """Return by membership the first collective that never finished."""
    rows = np.flatnonzero(~ops["finished"] & (ops["seq"] >= 0) & ~POINT_TO_POINT[ops["op"]])
    rows = rows[np.argsort(-ops["seq"][rows])]
    columns = (ops[name][rows].tolist() for name in ("membership", "seq", "op", "size_bytes"))
    return {
        membership: WaitingCall(seq=seq, op=op, size_bytes=size)
        for membership, seq, op, size in zip(*columns, strict=True)
    }
