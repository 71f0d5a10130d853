"""Replays a recorded job from what each operation waited for, so that its ranks' work can be changed.

An operation starts when its rank's previous one has ended and the rank has done its work. It ends when the
last member of its collective, or the other side of its message, has started, and the transfer is over.
Operations that a rank starts at the same moment are one batch, and end together. Steps are independent.
"""

from collections import defaultdict
from dataclasses import dataclass, fields, replace
from graphlib import TopologicalSorter
from typing import Self

import numpy as np

from rankwatch._internal.model.columns import Array
from rankwatch.v1.events_pb2 import Op
from stream_processors.engine.offline.recording import OperationTable, Recording

_START, _END = 0, 1


@dataclass(frozen=True)
class Trace:
    """A job whose steps all have the same operations. Times are seconds, by step and batch."""

    recording: Recording
    # By operation of a step: its row in the recording's first step, its batch, and how its number grows.
    rows: Array
    batch: Array
    seq_per_step: Array
    # By batch: its rank, and the batches whose starts it waits for. A rank's batches are in order.
    rank: Array
    awaits: tuple[tuple[int, ...], ...]
    # The work before a batch, and the time from the last start that it waits for to its end.
    work: Array
    transfer: Array
    # By step: the time from its last operation to the next step, in which the optimizer runs.
    pause: Array

    @classmethod
    def of(cls, recording: Recording) -> Self:
        """Take apart a recording that has step numbers and one clock."""
        table = recording.operations
        assert table
        steps = len(np.unique(table.step))
        order = np.lexsort((table.peer, table.op, table.start_ns, table.rank, table.step)).reshape(steps, -1)
        rows = order[0]
        for column in (table.rank, table.op, table.group, table.peer):
            if np.any(column[order] != column[rows]):
                raise ValueError(f"The steps of {recording.name} do not all have the same operations.")
        begins = np.append(True, (np.diff(table.start_ns[rows]) != 0) | (np.diff(table.rank[rows]) != 0))
        batch, rank = begins.cumsum() - 1, table.rank[rows[begins]]
        awaits = _awaited(table, rows, batch)

        step_start = table.start_ns[order].min(axis=1, keepdims=True)
        start = (table.start_ns[order[:, begins]] - step_start) / 1e9
        end = (np.maximum.reduceat(table.end_ns[order], np.flatnonzero(begins), axis=1) - step_start) / 1e9
        work = start - np.where(np.diff(rank, prepend=-1) == 0, np.roll(end, 1, axis=1), 0)
        transfer = end - np.stack([start[:, others].max(axis=1) for others in awaits], axis=1)
        pause = np.diff(step_start[:, 0]) / 1e9 - end.max(axis=1)[:-1]
        seq_per_step = table.seq[order[1]] - table.seq[rows]
        return cls(
            recording, rows, batch, seq_per_step, rank, awaits, work, transfer, np.append(pause, pause[-1])
        )

    @property
    def ranks(self) -> list[int]:
        return sorted(set(self.rank.tolist()))

    def extended(self, steps: int, random: np.random.Generator) -> Self:
        """Return the recorded steps, followed by steps drawn from them."""
        recorded = len(self.work)
        chosen = np.append(np.arange(recorded), random.integers(0, recorded, steps - recorded))
        return replace(self, work=self.work[chosen], transfer=self.transfer[chosen], pause=self.pause[chosen])

    def stretched(self, rank: int, size: float, onset: int = 0) -> Self:
        """Return the job with one rank's work longer by a ratio, from a step on."""
        work = self.work.copy()
        work[onset:, self.rank == rank] *= 1 + size
        return replace(self, work=work)

    def with_work_of(self, donor: Array, batches: Array, shift: int) -> Self:
        """Give some batches the work of others. It is from other steps, so that their noise differs."""
        work = self.work.copy()
        work[:, batches] = np.roll(self.work[:, donor], shift, axis=0)
        return replace(self, work=work)

    def replay(self) -> tuple[Recording, Array]:
        """Return the job's operations, and when each step began and the last one ended."""
        follows = np.diff(self.rank, prepend=-1) == 0
        needs: dict[tuple[int, int], list[tuple[int, int]]] = {}
        for batch, others in enumerate(self.awaits):
            needs[_START, batch] = [(_END, batch - 1)] if follows[batch] else []
            needs[_END, batch] = [(_START, other) for other in others]
        times = np.zeros((2, *self.work.T.shape))
        for event in TopologicalSorter(needs).static_order():
            ready = np.max([times[each] for each in needs[event]], axis=0) if needs[event] else 0
            times[event] = ready + (self.work if event[0] == _START else self.transfer)[:, event[1]]
        step_starts = np.append(0, (times[_END].max(axis=0) + self.pause).cumsum())
        start_ns, end_ns = np.round((times[:, self.batch] + step_starts[:-1]) * 1e9).astype(np.int64)

        table = self.recording.operations
        assert table
        step = np.arange(len(self.work))
        same = {
            column.name: getattr(table, column.name)[self.rows].repeat(len(step))
            for column in fields(table)
            if column.name not in ("groups", "start_ns", "end_ns", "step", "seq")
        }
        table = replace(
            table,
            **same,
            start_ns=start_ns.ravel(),
            end_ns=end_ns.ravel(),
            step=np.tile(step, len(self.rows)),
            seq=(table.seq[self.rows, None] + self.seq_per_step[:, None] * step).ravel(),
        )
        return replace(self.recording, operations=table), step_starts


def _awaited(table: OperationTable, rows: Array, batch: Array) -> tuple[tuple[int, ...], ...]:
    """Return for each batch those that share a collective or a message with it, itself included."""
    sharing: dict[tuple[int, ...], set[int]] = defaultdict(set)
    columns = (table.rank[rows], table.op[rows], table.group[rows], table.seq[rows], table.peer[rows], batch)
    for rank, op, group, seq, peer, number in zip(*(column.tolist() for column in columns), strict=True):
        route = () if peer < 0 else (rank, peer) if op == Op.OP_SEND else (peer, rank)
        sharing[group, seq, *route].add(number)
    awaits: list[set[int]] = [set() for _ in range(batch[-1] + 1)]
    for batches in sharing.values():
        for number in batches:
            awaits[number] |= batches
    return tuple(tuple(sorted(others)) for others in awaits)
