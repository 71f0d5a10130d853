"""Finds members of a group that have made different calls as the same collective."""

import numpy as np

from rankwatch._internal.model.columns import Array, Columns
from rankwatch.v1.events_pb2 import Op
from stream_processors.engine.detectors.hang.calls import Mismatch, expected_next, party_of
from stream_processors.engine.detectors.hang.wait_graph import Waits
from stream_processors.engine.ingest.decoding import POINT_TO_POINT, collective_key
from stream_processors.engine.state.job_state import JobState
from stream_processors.engine.support.arrays import append, distinct, runs, select

# All members must give the same size to these. All-to-all, gather and scatter take any sizes.
_EQUAL_SIZES = (Op.OP_ALL_REDUCE, Op.OP_BROADCAST, Op.OP_REDUCE)
# NCCL lets these be uneven if every rank lists the sizes, which few jobs do.
_MOSTLY_EQUAL_SIZES = (Op.OP_ALL_GATHER, Op.OP_REDUCE_SCATTER)
_KNOWN_OPS = Op.values()[1:]
# If more finished collectives than this differ, the ranks' numbers are shifted and prove nothing.
_MAX_FINISHED_DIFFERENCES = 1
# Without ends, this many collectives must agree before the first that differs, for the same reason.
_MIN_AGREEING = 3


def find_mismatch(job: JobState, waits: Waits) -> Mismatch | None:
    """Compare the calls of each unfinished collective. Calls of different sources are never compared."""
    if not (waits.pending | (waits.current & ~waits.sees_ends)).any():
        return None
    calls = _calls(job)
    if not len(calls["seq"]):
        return None
    collectives = _compare(calls)
    found = []
    for channel in distinct(collectives["channel"][collectives["differs"] | collectives["uneven"]]).tolist():
        own = select(collectives, collectives["channel"] == channel)
        if (place := _first_fault(job, waits, channel, own)) is not None:
            rows = slice(own["first"][place], own["first"][place] + own["count"][place])
            found.append(_blame(job, select(calls, rows), select(own, slice(place))))
    if not found:
        return None
    # One skipped call can upset several groups, and two sources can show the same group.
    best = max(found, key=lambda each: (bool(each.culprits), bool(each.odd.location), len(each.usual.ranks)))
    best.culprits = tuple(sorted({rank for each in found for rank in each.culprits}))
    return best


def _calls(job: JobState) -> Columns:
    """Return one row for each known call of a collective, ordered by channel and number."""
    waiting = [(key, call.op, call.seq, call.size_bytes) for key, call in job.progress.waiting_calls.items()]
    names = ("membership", "op", "seq", "size")
    calls = append(
        dict(zip(names, np.array(waiting, np.int64).reshape(-1, 4).T, strict=True)), _past(job, names)
    )
    calls = select(calls, (calls["seq"] >= 0) & np.isin(calls["op"], _KNOWN_OPS))
    calls = select(calls, ~POINT_TO_POINT[calls["op"]])
    # With enqueue times, a waiting call is among the past operations too.
    calls = select(calls, np.unique(collective_key(calls["membership"], calls["seq"]), return_index=True)[1])
    calls["channel"] = job.topology.memberships.channel[calls["membership"]]
    return select(calls, np.argsort(collective_key(calls["channel"], calls["seq"]), kind="stable"))


def _past(job: JobState, names: tuple[str, ...]) -> Columns:
    rows = job.progress.history.rows()
    return {name: rows[name] for name in names}


def _compare(calls: Columns) -> Columns:
    """Return one row for each collective: where its calls are, and whether they differ."""
    first, count = runs(collective_key(calls["channel"], calls["seq"]))
    op, size = np.maximum.reduceat(calls["op"], first), np.maximum.reduceat(calls["size"], first)
    # A size of zero is unknown.
    smallest = np.minimum.reduceat(np.where(calls["size"] > 0, calls["size"], np.repeat(size, count)), first)
    other_op, other_size = np.minimum.reduceat(calls["op"], first) != op, smallest != size
    return {
        **{name: calls[name][first] for name in ("channel", "seq")},
        "first": first,
        "count": count,
        "op": op,
        "size": size,
        "differs": other_op | (other_size & np.isin(op, _EQUAL_SIZES)),
        "uneven": other_size & np.isin(op, _MOSTLY_EQUAL_SIZES),
    }


def _first_fault(job: JobState, waits: Waits, channel: int, collectives: Columns) -> int | None:
    """Return the place of the channel's first collective that cannot end, if it has one."""
    memberships, differs = job.topology.memberships, collectives["differs"]
    members = (memberships.channel == channel) & waits.current
    if not (members & waits.sees_ends).any():
        agreeing = np.count_nonzero(collectives["count"][: differs.argmax()] > 1)
        return int(differs.argmax()) if members.any() and agreeing >= _MIN_AGREEING else None
    waiting = members & waits.sees_ends & waits.pending
    if not waiting.any():
        return None
    finished = collectives["seq"] <= job.progress.completed[waiting].min()
    if np.count_nonzero(differs & finished) > _MAX_FINISHED_DIFFERENCES:
        return None
    faulty = differs & ~finished
    if not (collectives["uneven"] & finished).any() and not finished.all():
        # Uneven sizes are the fault only where all members have arrived and none gets any further.
        oldest = int(finished.argmin())
        arrived = collectives["count"][oldest] >= max(memberships.channel_size[channel], members.sum())
        faulty[oldest] |= collectives["uneven"][oldest] and arrived
    return int(faulty.argmax()) if faulty.any() else None


def _blame(job: JobState, calls: Columns, before: Columns) -> Mismatch:
    """The largest party is right. In a tie, the right one makes the call that the group's past predicts."""
    by_size = len(distinct(calls["op"])) == 1
    if by_size:
        calls = select(calls, calls["size"] > 0)

    def tokens(rows: Columns) -> Array:
        return np.asarray(rows["size"] << 8 | rows["op"] if by_size else rows["op"])

    token = tokens(calls)
    kinds, counts = np.unique(token, return_counts=True)
    right = largest = kinds[counts == counts.max()].tolist()
    if len(largest) > 1:
        right = sorted(expected_next(tokens(before)).intersection(largest))
    usual = right[0] if right else largest[0]
    odd = kinds[np.where(kinds == usual, 0, counts).argmax()]
    seq = int(calls["seq"][0])
    parties = [
        party_of(job, rows["membership"], int(rows["op"][0]), int(rows["size"].max()), seq)
        for rows in (select(calls, token == odd), select(calls, token == usual))
    ]
    culprits = job.topology.memberships.rank[calls["membership"][token != usual]]
    return Mismatch(parties[0], parties[1], job.topology.numbers(culprits) if len(right) == 1 else (), seq)
