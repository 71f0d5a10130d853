"""Works out a recording's nodes, groups and memberships: the identity tables that its batches need."""

from dataclasses import replace

import numpy as np

from rankwatch._internal.model.columns import Array, Columns
from rankwatch.v1.events_pb2 import Timing
from rankwatch.v1.measures_pb2 import Measure
from stream_processors.engine.offline.recording import FinalProgress, Recording
from stream_processors.engine.support.arrays import append, select

_RANK_BITS = 20
_RANK_MASK = (1 << _RANK_BITS) - 1


def node_name(recording: Recording, rank: int) -> str:
    return recording.nodes.get(rank, f"rank-{rank}")


def samples_of(recording: Recording) -> Columns:
    """Return the recording's samples as rank, time_ns, measure and value."""
    none = np.zeros(0, np.int64)
    samples: Columns = {"rank": none, "time_ns": none, "measure": none, "value": np.zeros(0)}
    if memory := recording.memory:
        for measure, values in (
            (Measure.MEASURE_GPU_MEMORY_BYTES, memory.used_bytes),
            (Measure.MEASURE_GPU_MEMORY_LIMIT_BYTES, memory.total_bytes),
            (Measure.MEASURE_GPU_ALLOCATED_BYTES, memory.allocated_bytes),
        ):
            rows = {
                "rank": memory.rank,
                "time_ns": memory.time_ns,
                "measure": np.full(len(values), measure),
                "value": values,
            }
            samples = append(samples, select(rows, np.isfinite(values)))
    return samples


def _place_among(keys: Array) -> Array:
    """Return for each entry how many earlier ones have the same key."""
    order = np.argsort(keys, kind="stable")
    place = np.empty(len(keys), np.int64)
    place[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return place


class RecordingLayout:
    """A membership is one rank in one group with one kind of timing. Ranks are global ranks here."""

    def __init__(self, recording: Recording, without_agent: frozenset[int] = frozenset()) -> None:
        self._recording = recording
        table = recording.operations
        none = np.zeros(0, np.int64)
        names = ("rank", "op", "start_ns", "end_ns", "timing", "group", "seq", "step", "peer", "size_bytes")
        ops = {name: np.asarray(getattr(table, name), np.int64) if table else none for name in names}
        ops["finished"] = np.asarray(table.finished if table else none, bool)
        ops["has_end"] = ops["timing"] != Timing.TIMING_ENQUEUE
        ops["end_ns"] = np.where(ops["has_end"] & ops["finished"], ops["end_ns"], ops["start_ns"])
        stated = [*recording.members, *(final.group for final in recording.progress)]
        self.groups = list(dict.fromkeys([*(table.groups if table else ()), *stated]))
        self._group_index = {name: index for index, name in enumerate(self.groups)}

        # A listed member with no rows gets a membership too, because its silence is evidence of a hang.
        seen, ops["membership"] = np.unique(
            (ops["group"] << 3 | ops["timing"]) << _RANK_BITS | ops["rank"], return_inverse=True
        )
        timing = np.full(len(self.groups), Timing.TIMING_ENQUEUE)
        timing[seen >> (_RANK_BITS + 3)] = seen >> _RANK_BITS & 7
        listed = [
            (self._group_index[name], rank) for name, ranks in recording.members.items() for rank in ranks
        ]
        final = [(self._group_index[final.group], final.rank) for final in recording.progress]
        group, rank = np.array([*listed, *final], np.int64).reshape(-1, 2).T
        extra = (group << 3 | timing[group]) << _RANK_BITS | rank
        self._memberships = np.union1d(seen, extra[~np.isin(rank, list(without_agent))])
        ops["membership"] = np.searchsorted(self._memberships, seen)[ops["membership"]]
        self.membership_rank, self.membership_group = (
            self._memberships & _RANK_MASK,
            self._memberships >> (_RANK_BITS + 3),
        )
        self.membership_timing = self._memberships >> _RANK_BITS & 7
        self.recorded = np.isin(self.membership_rank, np.union1d(seen & _RANK_MASK, rank[len(listed) :]))

        # A peer that has no rows of its own still has a place in its group.
        p2p = np.flatnonzero(ops["peer"] >= 0)
        peers = ops["group"][p2p] << _RANK_BITS | ops["peer"][p2p]
        awaited = [
            self._group_index[s.group] << _RANK_BITS | s.awaited_peer
            for s in recording.progress
            if s.awaited_peer >= 0
        ]
        self._members = np.unique(
            np.concatenate(
                [
                    self.membership_group << _RANK_BITS | self.membership_rank,
                    group << _RANK_BITS | rank,
                    peers,
                    np.array(awaited, np.int64),
                ]
            )
        )
        self.group_size = np.bincount(self._members >> _RANK_BITS, minlength=len(self.groups))
        self.membership_group_rank = self._group_rank(self.membership_group, self.membership_rank)
        ops["peer"] = ops["peer"].copy()
        ops["peer"][p2p] = self._group_rank(ops["group"][p2p], ops["peer"][p2p])
        self.operations = ops

        self.ranks = np.union1d(
            self.membership_rank, recording.memory.rank if recording.memory else none
        ).astype(np.int64)
        of_rank = [node_name(recording, rank) for rank in self.ranks.tolist()]
        self.nodes = list(dict.fromkeys(of_rank))
        index = {name: number for number, name in enumerate(self.nodes)}
        self.node = np.array([index[name] for name in of_rank], np.int64)
        self._node_by_rank, self._process_by_rank = np.zeros((2, self.ranks.max(initial=0) + 1), np.int64)
        self._node_by_rank[self.ranks], self._process_by_rank[self.ranks] = self.node, _place_among(self.node)
        # Each membership's index among those of its node.
        self.membership_index = _place_among(self.node_of(self.membership_rank))

    def node_of(self, ranks: Array) -> Array:
        return np.asarray(self._node_by_rank[ranks])

    def process_of(self, ranks: Array) -> Array:
        return np.asarray(self._process_by_rank[ranks])

    def _group_rank(self, group: Array, rank: Array) -> Array:
        first = np.searchsorted(self._members, group << _RANK_BITS)
        return np.asarray(np.searchsorted(self._members, group << _RANK_BITS | rank) - first)

    def final_progress(self) -> dict[int, FinalProgress]:
        """Return by membership what a dump states, with the awaited peer as a rank in the group."""
        memberships: dict[tuple[int, int], list[int]] = {}
        for membership, key in enumerate(
            zip(self.membership_group.tolist(), self.membership_rank.tolist(), strict=True)
        ):
            memberships.setdefault(key, []).append(membership)
        found = {}
        for final in self._recording.progress:
            group = self._group_index[final.group]
            peer = (
                self._group_rank(np.array(group), np.array(final.awaited_peer))
                if final.awaited_peer >= 0
                else -1
            )
            for membership in memberships[group, final.rank]:
                found[membership] = replace(final, awaited_peer=int(peer))
        return found
