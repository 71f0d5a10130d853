"""Gives a job's ranks, nodes and groups other names and another order, and changes nothing else."""

from dataclasses import replace

import numpy as np

from rankwatch._internal.model.columns import pack, unpack
from rankwatch.v1.events_pb2 import Batch
from tests.stream_processors.engine.feeding import utc_ns


class Renaming:
    def __init__(self, seed, ranks, nodes, groups):
        self._random = random = np.random.default_rng(seed)
        self.ranks = dict(zip(sorted(ranks), random.permutation(sorted(ranks)).tolist(), strict=True))
        self.nodes, self.groups = (
            dict(zip(sorted(names), (f"x{n}" for n in random.permutation(len(names))), strict=True))
            for names in (nodes, groups)
        )
        self._places = {}

    @classmethod
    def of_batches(cls, seed, batches):
        ranks = {process.rank for batch in batches for process in batch.layout.processes}
        groups = {membership.group for batch in batches for membership in batch.layout.memberships}
        return cls(seed, ranks, {batch.node for batch in batches}, groups)

    @classmethod
    def of_recording(cls, seed, recording):
        return cls(seed, recording.nodes, set(recording.nodes.values()), recording.operations.groups)

    def verdicts(self, records, *, renamed):
        """Return each kind, cause, culprits and nodes that a record ever had, by the original names."""
        rank, node = (
            {(new if renamed else old): old for old, new in names.items()}
            for names in (self.ranks, self.nodes)
        )
        return {
            (
                each.kind,
                each.cause,
                *sorted(rank[r] for r in each.ranks),
                *sorted(node[n] for n in each.nodes),
            )
            for each in records
        }

    def recording(self, recording):
        table = recording.operations
        number = np.full(max(self.ranks) + 2, -1)
        number[list(self.ranks)] = list(self.ranks.values())
        groups = sorted(self.groups.values())
        group = np.array([groups.index(self.groups[name]) for name in table.groups])
        table = replace(
            table,
            rank=number[table.rank],
            peer=number[table.peer],
            group=group[table.group],
            groups=tuple(groups),
        )
        nodes = {self.ranks[rank]: self.nodes[node] for rank, node in recording.nodes.items()}
        return replace(recording, operations=table, nodes=nodes)

    def batches(self, batches):
        """Return them renamed. The nodes of each second, and a node's processes, come in the new order."""
        return sorted(map(self._batch, batches), key=lambda batch: (round(utc_ns(batch), -8), batch.node))

    def _batch(self, original):
        batch = Batch()
        batch.CopyFrom(original)
        batch.node, layout = self.nodes[batch.node], batch.layout
        for process in layout.processes:
            process.rank = self.ranks[process.rank]
        index = np.argsort([process.rank for process in layout.processes]).argsort()
        layout.processes.sort(key=lambda process: process.rank)
        places = []
        for membership in layout.memberships:
            key = (membership.group, membership.group_size)
            if key not in self._places:
                # The last entry keeps -1, which is no peer.
                self._places[key] = [*self._random.permutation(membership.group_size), -1]
            places.append(self._places[key])
            membership.group, membership.process = self.groups[membership.group], index[membership.process]
            if membership.group_size:
                membership.group_rank = places[-1][membership.group_rank]

        for table, name in ((batch.marks, "process"), (batch.process_samples, "subject")):
            if getattr(table, name):
                _set(table, name, index[unpack(table)[name]])
        for table, name in ((batch.operations, "peer"), (batch.progress, "awaited_peer")):
            if getattr(table, name):
                rows = unpack(table)
                _set(
                    table,
                    name,
                    [places[m][peer] for m, peer in zip(rows["membership"], rows[name], strict=True)],
                )
        return batch


def _set(table, name, values):
    setattr(table, name, getattr(pack(type(table), **{name: values}), name))
