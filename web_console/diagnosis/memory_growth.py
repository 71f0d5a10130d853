"""Finds the line of code that holds the growing memory."""

import math
from collections import defaultdict

from profile_analysis.analysis import Analysis
from profile_analysis.model.frames import Stack, user_line
from profile_analysis.model.heap_snapshots import HeapSnapshots
from profile_analysis.model.memory import HOST
from rankwatch._internal.formatting import percent, precise_size
from rankwatch.anomalies import Cause
from rankwatch.errors import RankwatchError
from rankwatch.v1.anomaly_pb2 import Diagnosis
from web_console.diagnosis.case import Case, found, inconclusive
from web_console.diagnosis.fragmentation import explain_fragmentation

# A line explains the anomaly only if it holds more than this share of the growth.
_EXPLAINED_RATIO = 0.1
# With this many heap snapshots, a line must also rise steadily. With fewer, only its size can be used.
_SNAPSHOTS_FOR_A_TREND = 5
_EVEN_RATIO = 0.8
# A line that grows this many times faster than the whole rank is no leak: it holds the step's own tensors.
_IN_FLIGHT_RATIO = 10
# With fewer steps, the partial steps at the start and end of the capture distort the rate.
_STEPS_FOR_A_RATE = 3
_MAX_STACKS = 50
_HISTORY_ADVICE = (
    "For a slow or irregular leak, start the job with `rankwatch run --memory-history`, and give its "
    "folder to `rankwatch analyze`."
)

# By the user's line: each stack through it, with its growth in bytes a second.
_Rates = defaultdict[str, dict[Stack, float]]


def explain_growth(case: Case) -> Diagnosis:
    """Name the line whose steady growth is closest to the growth of the rank.

    The anomaly already gives the rate of growth, so this can find slower leaks than `analyze` does.
    """
    rank = case.culprits[0]
    analysis, on_gpu = case.read(rank), case.record.pool == "gpu"
    growth = case.figure("bytes_per_s")
    if case.record.cause == Cause.FRAGMENTATION:
        return explain_fragmentation(analysis, rank, growth) or _fragmentation(analysis, rank)
    step_time_s = case.figure("step_time_s")
    stacks = _rates(analysis, on_gpu, growth, step_time_s)
    rates = {where: sum(each.values()) for where, each in stacks.items()}
    # Choose the closest rate. A line that grows much faster than the rank is a cache that is filling up.
    where = min(
        rates, key=lambda each: abs(math.log(rates[each] / growth)) if growth else -rates[each], default=None
    )
    if where is None or rates[where] <= _EXPLAINED_RATIO * growth:
        if on_gpu and (fragmented := explain_fragmentation(analysis, rank, growth)):
            return fragmented
        if not any(pool.heap and (pool.device != HOST) == on_gpu for pool in analysis.pools):
            pool = "GPU" if on_gpu else "host"
            raise RankwatchError(
                f"The {pool} memory of rank {rank} was not traced: {case.failure_reason(rank)}"
            )
        outside = "NCCL, or a library's own CUDA allocator" if on_gpu else "native code, or a child process"
        summary = f"No Python stack of rank {rank} kept enough during the capture to account for the growth."
        return inconclusive(
            " ".join([summary, *case.captured[rank].notes]),
            [f"The memory may be held where no stack is recorded: by {outside}.", _HISTORY_ADVICE],
        )
    by_step = step_time_s and any(_counts_steps(pool.heap) for pool in analysis.pools if pool.heap)
    amount, unit = (rates[where] * step_time_s, "step") if by_step else (rates[where], "second")
    summary = (
        f"Rank {rank} never frees what {where} allocates: {precise_size(amount)} of "
        f"{'GPU' if on_gpu else 'host'} memory a {unit}"
    )
    if rates[where] < growth / 2:
        share = percent(rates[where] / growth)
        summary += f". That is {share} of what the rank gains, so this may not be all"
    advice = f"Find what keeps the objects from {where}: a list, a cache, a hook or a metric."
    return found(f"{summary}.", [advice], max(stacks[where], key=lambda stack: stacks[where][stack]))


def _counts_steps(heap: HeapSnapshots) -> bool:
    return heap.steps >= _STEPS_FOR_A_RATE


def _rates(analysis: Analysis, on_gpu: bool, growth: float, step_time_s: float) -> _Rates:
    """Recording can slow a job and its leak, so time is counted as steps times the usual step time."""
    rates: _Rates = defaultdict(dict)
    for pool in analysis.pools:
        heap = pool.heap
        if not heap or (pool.device != HOST) != on_gpu or not heap.time_s[-1]:
            continue
        span_s = heap.steps * step_time_s if step_time_s and _counts_steps(heap) else heap.time_s[-1]
        for holding in pool.growth[:_MAX_STACKS]:
            rate = holding.size_bytes / span_s
            if holding.stack and _is_steady(heap, holding.stack, fits=rate <= _IN_FLIGHT_RATIO * growth):
                rates[user_line(holding.stack)][holding.stack] = rate
    return rates


def _is_steady(heap: HeapSnapshots, stack: Stack, *, fits: bool) -> bool:
    if stack in heap.steady_growth:
        return True
    if len(heap.time_s) < _SNAPSHOTS_FOR_A_TREND:
        return fits
    # A slow leak is too small after some seconds to be in `steady_growth`. Accept it if it rises evenly.
    return heap.rising_ratio(stack) >= _EVEN_RATIO


def _fragmentation(analysis: Analysis, rank: int) -> Diagnosis:
    for finding in analysis.findings:
        if finding.kind == "fragmentation":
            return found(f"On rank {rank}, {finding.summary}", finding.advice)
    return inconclusive(
        f"Little of what rank {rank} has reserved lies in unusable pieces so far. The report shows its pool."
    )
