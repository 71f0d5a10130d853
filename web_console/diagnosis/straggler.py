"""Explains why a rank is slower than its peer, from their kernels or else from their Python stacks."""

from profile_analysis.analysis import Analysis
from profile_analysis.findings.python import MORE_WORKERS, specific_advice
from profile_analysis.model.frames import user_line
from profile_analysis.model.thread_time import ThreadTime
from profile_analysis.model.waits import FOR_OTHERS, Wait, worker_idles
from profile_analysis.support.kernel_names import short_name
from rankwatch._internal.formatting import percent
from rankwatch.anomalies import Cause, DiagnosisState
from rankwatch.errors import RankwatchError
from rankwatch.v1.anomaly_pb2 import Diagnosis
from web_console.diagnosis.case import BASELINE_ADVICE, Case, found, inconclusive
from web_console.diagnosis.excess import Excess, external_wait
from web_console.diagnosis.plan import uses_gpus

# A difference must explain this much of the anomaly's cost, and be at least this share of the time.
_EXPLAINED_RATIO = 1 / 3
_MIN_SHARE = 0.02
# These causes slow all code. A function only shows the delay, and is not the thing to fix.
_CAUSES_OUTSIDE = (
    *(Cause.GPU_THERMAL, Cause.GPU_CLOCKS, Cause.GPU_SLOW),
    *(Cause.CPU_THROTTLED, Cause.STORAGE, Cause.NETWORK, Cause.PYTHON_GC),
)


def explain_slow_rank(case: Case) -> Diagnosis:
    """Compare the culprit with its peer. Their steps are equally long, so shares of time are comparable."""
    rank, peer = case.culprits[0], case.peers[0]
    ours, theirs = case.read(rank), case.read(peer)
    least = max(_MIN_SHARE, _EXPLAINED_RATIO * case.figure("step_share_ratio"))
    # A host that waits for a slow GPU also looks slow, so compare the kernels first.
    by_kernels = _by_kernels(rank, peer, _kernel_shares(ours), _kernel_shares(theirs), least)
    diagnosis = by_kernels or _by_stacks(case, ours, theirs, least)
    if diagnosis.state == DiagnosisState.DONE and "stage" in case.record.evidence.fields:
        summary = f"Rank {peer} runs another pipeline stage, so this may be by design. {diagnosis.summary}"
        return inconclusive(summary, [BASELINE_ADVICE])
    return diagnosis


def _kernel_shares(analysis: Analysis) -> dict[str, float]:
    return {
        kernel.name: kernel.total_us / profile.window.total
        for profile in analysis.profiles[:1]
        for kernel in profile.kernels
        if kernel.bound != "network" and profile.window.total
    }


def _by_kernels(
    rank: int, peer: int, ours: dict[str, float], theirs: dict[str, float], least: float
) -> Diagnosis | None:
    usual = sum(theirs.values())
    excess = sum(ours.values()) - usual
    if not usual or excess < least:
        return None
    worst = max(ours, key=lambda name: ours[name] - theirs.get(name, 0))
    rest_usual = usual - theirs.get(worst, 0)
    rest_excess = excess - (ours[worst] - theirs.get(worst, 0))
    if rest_excess * usual >= excess * rest_usual / 2 and rest_excess > 0:
        return found(
            f"The kernels of rank {rank} take {percent(excess / usual)} longer than those of rank {peer}, "
            "and no one kernel accounts for it.",
            [
                f"If both get inputs of one size, the GPU of rank {rank} is slow: compare clocks, power and "
                "temperature in the report, and move the rank off it.",
                "If not, even out batch sizes or sequence lengths among the ranks.",
            ],
        )
    return found(
        f"Rank {rank} spends {percent(ours[worst])} of its time in the kernel {short_name(worst)}, against "
        f"{percent(theirs.get(worst, 0))} on rank {peer}.",
        ["Compare that kernel's calls and input shapes on the two ranks, in the report."],
    )


def _by_stacks(case: Case, our_files: Analysis, their_files: Analysis, least: float) -> Diagnosis:
    rank, peer = case.culprits[0], case.peers[0]
    ours, theirs = ThreadTime.of_main(our_files.samples), ThreadTime.of_main(their_files.samples)
    for number, time in ((rank, ours), (peer, theirs)):
        if not time.seconds:
            raise RankwatchError(f"Rank {number} gave no Python stacks: {case.failure_reason(number)}")
    # Waiting for other ranks is an effect of the delay, so look for the cause in the rank's own work first.
    own = Excess.largest(ours, theirs, lambda stack: external_wait(stack) not in FOR_OTHERS)
    for_others = Excess.largest(ours, theirs, lambda stack: external_wait(stack) in FOR_OTHERS)
    candidates = [each for each in (own, for_others) if each]
    excess = next((each for each in candidates if each.share >= max(least, each.noise)), None)
    if excess is None:
        largest = max(candidates, key=lambda each: each.share)
        return inconclusive(
            f"No function of rank {rank} stands out from rank {peer}'s. The largest difference is "
            f"{percent(largest.share)} of the time, in {largest.words}; with {ours.sample_count:,.0f} and "
            f"{theirs.sample_count:,.0f} samples, it takes {percent(max(least, largest.noise))} to name one.",
            ["The fault may come and go, or lie below Python: capture both ranks again with --native."],
        )
    wait = external_wait(excess.stack)
    if wait == Wait.LOADER:
        return _by_workers(case, excess, our_files, their_files)
    summary = (
        f"Rank {rank} spends {percent(excess.our_share)} of its time in {excess.words}, against "
        f"{percent(excess.their_share)} on rank {peer}."
    )
    # A slow backward pass looks like a wait. It is the rank's own work if the peer waits in a collective.
    on_peer = Excess.largest(theirs, ours, lambda _: True)
    if wait == Wait.COLLECTIVE or (
        wait and not (on_peer and external_wait(on_peer.stack) == Wait.COLLECTIVE)
    ):
        return inconclusive(
            f"{summary} That is where a rank waits for its GPU or for others.",
            ["The fault may have passed before the capture. If not, look at the rank's GPU and network."],
        )
    # Unless both ranks' kernels were recorded and alike, time in a line may be a busy wait for the GPU.
    gpu_unseen = uses_gpus(case.record) and not (_kernel_shares(our_files) and _kernel_shares(their_files))
    return _code_or_machine(case, excess, summary, specific_advice(excess.stack), may_wait_for_gpu=gpu_unseen)


def _by_workers(case: Case, waited: Excess, our_files: Analysis, their_files: Analysis) -> Diagnosis:
    """Explain a wait for the data loader. Both ranks' workers make batches at the same rate."""
    rank, peer = case.culprits[0], case.peers[0]
    summary = (
        f"Rank {rank} waits for its data loader for {percent(waited.our_share)} of its time, against "
        f"{percent(waited.their_share)} on rank {peer}."
    )
    ours, theirs = ThreadTime.of_workers(our_files.samples), ThreadTime.of_workers(their_files.samples)
    if not ours.seconds:
        advice = "Sample them with `py-spy record --subprocesses`, and give that to `rankwatch analyze`."
        return inconclusive(f"{summary} Its workers were not sampled.", [advice])
    excess = Excess.largest(ours, theirs, lambda stack: not worker_idles(stack))
    if excess is None or excess.share < max(_MIN_SHARE, excess.noise):
        return inconclusive(
            f"{summary} No function of its workers stands out.",
            [MORE_WORKERS, "If they are idle, look at the size of the batches and at pinning their memory."],
        )
    summary += f" Its workers spend {percent(excess.our_share)} of their time in {excess.words}"
    summary += f", against {percent(excess.their_share)}." if theirs.seconds else "."
    more = "Meanwhile a higher num_workers hides the delay, if the node has cores to spare."
    return _code_or_machine(case, excess, summary, [more], may_wait_for_gpu=False)


def _code_or_machine(
    case: Case, excess: Excess, summary: str, more_advice: list[str], *, may_wait_for_gpu: bool
) -> Diagnosis:
    rank, cause, where = case.culprits[0], case.record.cause, user_line(excess.stack)
    starved_ratio = case.figure("run_queue_ratio")
    if cause not in _CAUSES_OUTSIDE and excess.is_from_code(starved_ratio, may_wait_for_gpu=may_wait_for_gpu):
        does = {True: "computes so much", False: "waits so long", None: "has this work or this wait"}
        advice = f"Find out why only rank {rank} {does[excess.is_running]} in {where}: its data, or a branch."
        diagnosis = found(summary, [advice, *more_advice], excess.stack)
        diagnosis.cause, diagnosis.cleared_ranks[:] = Cause.USER_CODE, case.record.ranks
        return diagnosis
    if cause in (*_CAUSES_OUTSIDE, Cause.CPU_CONTENTION):
        return found(f"{summary} That is where the delay shows: its cause is {cause}.", (), excess.stack)
    if excess.is_starvation:
        advice = f"Look for other processes on the node of rank {rank}, and at its CPU affinity and limit."
        return found(f"{summary} Most of that is a wait for a free core.", [advice], excess.stack)
    if excess.is_running is False:
        advice = f"Rank {rank} waits in {where}, and uses no CPU: check the storage or the server behind it."
    else:
        advice = (
            f"Compare the inputs of {where} on the two ranks. If they are alike, the machine of rank {rank} "
            "is slower at it."
        )
    return found(summary, [advice, *more_advice], excess.stack)
