"""Decodes one evaluation's batches into flat columns, with the job's own indexes and in node time."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from rankwatch._internal.model.columns import Array, Columns, unpack_all
from rankwatch.v1.events_pb2 import Batch, Marks, Op, Operations, Progress, Samples, WaitingCall
from stream_processors.engine.ingest.coverage import Coverage
from stream_processors.engine.ingest.topology import Indexes
from stream_processors.engine.support.arrays import select


def _table(*ops: int) -> Array:
    return np.isin(np.arange(256), ops)


# By `Op`: whether no member can leave it before all have entered. All-to-all can, with empty splits.
SYNCHRONISES = _table(Op.OP_ALL_REDUCE, Op.OP_ALL_GATHER, Op.OP_REDUCE_SCATTER, Op.OP_BARRIER)
# Whether its members wait for the last to arrive, so that time inside it shows who was late.
SHOWS_LATENESS = SYNCHRONISES | _table(Op.OP_ALL_TO_ALL)
POINT_TO_POINT = _table(Op.OP_SEND, Op.OP_RECV)


def collective_key(channel: Array, seq: Array) -> Array:
    """Return a number that is equal for the rows of one collective."""
    key: Array = channel << 40 | seq
    return key


@dataclass(frozen=True)
class DecodedEvents:
    """Each table is an empty dict when it has no rows."""

    # membership, op, seq, start, end, peer, size, folded.
    operations: Columns
    # rank, mark, time.
    marks: Columns
    # membership, entered, completed, awaited_peer, device_queue, in the order of the batches.
    progress: Columns
    # rank, measure, value, in the order of the batches.
    samples: Columns
    # Operations of processes that have been replaced, and of memberships past the job's limits.
    left_out: int
    # By membership, from each node's newest batch.
    waiting_calls: dict[int, WaitingCall]


def decode(batches: Sequence[Batch], indexes: Sequence[Indexes], coverage: Coverage) -> DecodedEvents:
    """Decode all batches at once, so that no Python runs for each event."""
    base_ns = np.array([coverage.base_ns[index.node] for index in indexes], np.int64)
    ranks, memberships = [index.ranks for index in indexes], [index.memberships for index in indexes]
    operations: Columns = {}
    marks: Columns = {}
    progress: Columns = {}
    samples: Columns = {}

    if any(batch.operations.membership for batch in batches):
        raw, counts = unpack_all(Operations, [batch.operations for batch in batches])
        base = base_ns.repeat(counts)
        operations = {
            "membership": _look_up(memberships, raw["membership"], counts),
            # `intp`, because it is used as an index many times.
            "op": raw["op"].astype(np.intp),
            "seq": raw["seq"],
            "start": (raw["start_ns"] + base) / 1e9,
            "end": (raw["end_ns"] + base) / 1e9,
            "peer": raw["peer"],
            "size": raw["size_bytes"],
            "folded": raw["folded_ns"] / 1e9,
        }
    if any(batch.marks.process for batch in batches):
        raw, counts = unpack_all(Marks, [batch.marks for batch in batches])
        time = (raw["time_ns"] + base_ns.repeat(counts)) / 1e9
        marks = {"rank": _look_up(ranks, raw["process"], counts), "mark": raw["mark"], "time": time}
    if any(batch.progress.membership for batch in batches):
        progress, counts = unpack_all(Progress, [batch.progress for batch in batches])
        progress["membership"] = _look_up(memberships, progress.pop("membership"), counts)
    if any(batch.process_samples.subject for batch in batches):
        samples, counts = unpack_all(Samples, [batch.process_samples for batch in batches])
        samples["rank"] = _look_up(ranks, samples.pop("subject"), counts)
        samples["rank"][~np.isfinite(samples["value"])] = -1
        if any(disturbed := [batch.disturbed for batch in batches]):
            # Drop samples taken during a capture, so that the profiler's CPU and memory are never blamed.
            samples["rank"][np.repeat(disturbed, counts)] = -1
    return DecodedEvents(
        _known(operations, "membership"),
        _known(marks, "rank"),
        _known(progress, "membership"),
        _known(samples, "rank"),
        int(np.count_nonzero(operations["membership"] < 0)) if operations else 0,
        _waiting_calls(batches, indexes),
    )


def _waiting_calls(batches: Sequence[Batch], indexes: Sequence[Indexes]) -> dict[int, WaitingCall]:
    if not any(batch.waiting_calls for batch in batches):
        return {}
    newest = {index.node: (batch, index) for batch, index in zip(batches, indexes, strict=True)}
    return {
        membership: call
        for batch, index in newest.values()
        for call in batch.waiting_calls
        if (membership := int(index.memberships[call.membership])) >= 0
    }


def _look_up(tables: list[Array], local: Array, counts: Array) -> Array:
    firsts = np.array([0, *accumulate(map(len, tables[:-1]))])
    found: Array = np.concatenate(tables).take(firsts.repeat(counts) + local)
    return found


def _known(columns: Columns, subject: str) -> Columns:
    if not columns or (known := columns[subject] >= 0).all():
        return columns
    return select(columns, known) if known.any() else {}
