"""Samples the operations of very busy groups, in such a way that every rank keeps the same operations."""

import math
import zlib

import numpy as np

from rankwatch._internal.model.columns import Array, Columns

# The limit for one group. More collectives would make batches larger, and tell the detectors nothing new.
MAX_OPERATIONS_PER_S = 256


def _hash(group: str, seq: Array) -> Array:
    """SplitMix64's finaliser. Agents of different releases must agree on it."""
    mixed = seq.astype(np.uint64) + np.uint64(zlib.crc32(group.encode()) << 32)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(mixed ^ (mixed >> np.uint64(31)))


def thin(group: str, operations: Columns, span_s: float, carried_ns: int) -> tuple[Columns, int]:
    """Return the rows to send, and the time spent in dropped operations after the last of those rows.

    Pass that time as `carried_ns` with the next rows. The share kept is a power of two, so a rank that counts
    a few more operations than its peers keeps a subset of theirs. Rows without a number are all kept.
    """
    count = len(operations["op"])
    seq = operations.get("seq", np.full(count, -1))
    excess = np.count_nonzero(seq >= 0) / (MAX_OPERATIONS_PER_S * max(span_s, 1))
    if excess <= 1 and not carried_ns:
        return operations, 0
    keep = np.ones(count, bool)
    if excess > 1:
        keep = (seq < 0) | (_hash(group, seq) < np.uint64(1 << (64 - math.ceil(math.log2(excess)))))
    order = np.argsort(operations["start_ns"], kind="stable")
    keep, start, end = keep[order], operations["start_ns"][order], operations["end_ns"][order]
    # Where operations overlap, the time is counted once.
    covered_until = np.maximum.accumulate(np.concatenate((start[:1], end[:-1])))
    inside_ns = np.where(keep, 0, np.maximum(end - np.maximum(start, covered_until), 0))
    folded_ns = carried_ns + np.cumsum(inside_ns + operations.get("folded_ns", np.zeros_like(start))[order])
    kept = {name: column[order][keep] for name, column in operations.items()}
    kept["folded_ns"] = np.diff(folded_ns[keep], prepend=0)
    return kept, int(folded_ns[-1] if count else carried_ns) - int(kept["folded_ns"].sum())
