"""Diagnoses GPU memory that the allocator keeps reserving although no tensor uses it."""

from collections import Counter

from profile_analysis.analysis import Analysis
from profile_analysis.findings.memory import FRAGMENTATION_ADVICE
from profile_analysis.model.frames import Stack, user_line
from profile_analysis.model.memory import HOST
from rankwatch._internal.formatting import precise_size
from rankwatch.v1.anomaly_pb2 import Diagnosis
from web_console.diagnosis.case import found

# Reserved memory explains the anomaly only if it grows by more than this share of the rank's growth.
_EXPLAINED_RATIO = 0.1


def explain_fragmentation(analysis: Analysis, rank: int, bytes_per_s: float) -> Diagnosis | None:
    """Name the line that makes the allocator reserve more while much of its memory is unused.

    Call this only if live tensors do not explain the growth, because a leak also makes the allocator reserve
    more.
    """
    for pool in analysis.pools:
        if pool.device == HOST or not pool.heap or not pool.heap.time_s[-1] or not pool.reserved_bytes:
            continue
        gained = int(pool.heap.reserved_bytes[-1] - pool.heap.reserved_bytes[0])
        rate, unused = gained / pool.heap.time_s[-1], pool.reserved_bytes - pool.peak_bytes
        if rate <= _EXPLAINED_RATIO * bytes_per_s or unused < gained / 2:
            continue
        reserved_for: Counter[Stack] = Counter()
        for burst in pool.bursts:
            reserved_for[burst.stack] += burst.size_bytes or 0
        stack = max(reserved_for, key=reserved_for.__getitem__, default=())
        summary = (
            f"This is fragmentation, and no leak. The allocator of rank {rank} reserves "
            f"{precise_size(rate)} more a second, while {precise_size(unused)} of its "
            f"{precise_size(pool.reserved_bytes)} goes unused even at the peak."
        )
        if stack:
            summary += f" What {user_line(stack)} asks for fits none of the free blocks."
        return found(summary, FRAGMENTATION_ADVICE, stack)
    return None
