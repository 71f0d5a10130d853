"""Which line holds the memory that keeps growing."""

from collections import defaultdict
from contextlib import suppress

import numpy as np

from profile_analysis.analysis import Analysis
from profile_analysis.frames import Stack, culprit
from profile_analysis.ledger import Ledger
from profile_analysis.memory import HOST
from profile_analysis.units import size
from rankwatch.anomalies import Cause
from rankwatch.errors import RankwatchError
from rankwatch.v1.anomaly_pb2 import Diagnosis
from web_console.diagnosis.case import Case, found, inconclusive
from web_console.diagnosis.fragmentation import explain_fragmentation

# Recording slows a job, and its leak with it. A line that grows by less than this share is another matter.
_EXPLAINED_RATIO = 0.1
# With this many, a line must rise steadily too. With fewer, its size and the peer are all there is to go by.
_CENSUSES_FOR_A_TREND = 5
_EVEN_RATIO = 0.8
# And one that gains this many times what the whole rank does was caught with a step's tensors in hand.
_IN_FLIGHT_RATIO = 10
_MAX_STACKS = 50
_HISTORY_ADVICE = (
    "For a slow or irregular leak, start the job with `rankwatch run --memory-history`, and give its "
    "folder to `rankwatch analyze`."
)

# By the user's line: each stack through it, with its growth in bytes a second.
_Rates = defaultdict[str, dict[Stack, float]]


def explain_growth(case: Case) -> Diagnosis:
    """Name the line that grows most beyond what it does on a healthy peer, if there is one.

    Memory is known to grow, and how fast, so this sees slower leaks than `analyze` may call one.
    """
    rank, peer = case.culprits[0], next(iter(case.peers), None)
    analysis, on_gpu = case.read(rank), case.record.pool == "gpu"
    growth = case.figure("bytes_per_s")
    if case.record.cause == Cause.FRAGMENTATION:
        return explain_fragmentation(analysis, rank, growth) or _fragmentation(analysis, rank)
    ours, theirs = _rates(analysis, on_gpu, growth), None
    if peer is not None:
        with suppress(RankwatchError):
            theirs = _rates(case.read(peer), on_gpu, growth)
    usual = {where: sum(theirs[where].values()) if theirs else 0.0 for where in ours}
    excess = {where: sum(ours[where].values()) - usual[where] for where in ours}
    where = max(excess, key=lambda where: excess[where], default=None)
    if where is None or excess[where] <= _EXPLAINED_RATIO * growth:
        if on_gpu and (fragmented := explain_fragmentation(analysis, rank, growth)):
            return fragmented
        outside = "NCCL, or a library's own CUDA allocator" if on_gpu else "native code, or a child process"
        return inconclusive(
            f"No Python stack of rank {rank} kept enough during the capture to account for the growth.",
            [f"The memory may be held where no stack is recorded: by {outside}.", _HISTORY_ADVICE],
        )
    summary = (
        f"Rank {rank} never frees what {where} allocates: {size(excess[where] + usual[where])} of "
        f"{'GPU' if on_gpu else 'host'} memory a second"
    )
    if theirs is not None:
        summary += f", against {size(usual[where]) if usual[where] else 'none'} on rank {peer}"
    if excess[where] < growth / 2:
        summary += f". Unrecorded, the rank gains {size(growth)} a second, so this may not be all"
    advice = f"Find what keeps the objects from {where}: a list, a cache, a hook or a metric."
    return found(f"{summary}.", [advice], max(ours[where], key=lambda stack: ours[where][stack]))


def _rates(analysis: Analysis, on_gpu: bool, growth: float) -> _Rates:
    rates: _Rates = defaultdict(dict)
    for pool in analysis.pools:
        ledger = pool.ledger
        if not ledger or (pool.device != HOST) != on_gpu or not ledger.time_s[-1]:
            continue
        for holding in pool.growth[:_MAX_STACKS]:
            rate = holding.size_bytes / ledger.time_s[-1]
            if holding.stack and _is_steady(ledger, holding.stack, fits=rate <= _IN_FLIGHT_RATIO * growth):
                rates[culprit(holding.stack)][holding.stack] = rate
    return rates


def _is_steady(ledger: Ledger, stack: Stack, *, fits: bool) -> bool:
    if stack in ledger.climbs:
        return True
    if len(ledger.time_s) < _CENSUSES_FOR_A_TREND:
        return fits
    # A climb must have some size, which a slow leak lacks after seconds. It then has to be all the more even.
    rises = np.diff(ledger.size_bytes[:, ledger.stacks.index(stack)])
    return bool(np.mean(rises > 0) >= _EVEN_RATIO)


def _fragmentation(analysis: Analysis, rank: int) -> Diagnosis:
    for finding in analysis.findings:
        if finding.kind == "fragmentation":
            return found(f"On rank {rank}, {finding.summary}", finding.advice)
    return inconclusive(
        f"Little of what rank {rank} has reserved lies in unusable pieces so far. The report shows its pool."
    )
