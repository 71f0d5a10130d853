"""Findings about memory: leaks, fragmentation and out-of-memory errors."""

import numpy as np

from profile_analysis.findings.finding import Finding
from profile_analysis.model.frames import user_line
from profile_analysis.model.heap_snapshots import HeapSnapshots
from profile_analysis.model.memory import HOST, Holding, Pool
from rankwatch._internal.formatting import counted, precise_size

# The last step's gradients and outputs, and the first step's optimizer state, are never freed. So a stack
# leaks only if it leaves blocks behind in at least this many steps, and in this share of them.
_MIN_LEAKING_STEPS = 3
_MIN_LEAKING_RATIO = 0.6
# A list of losses grows by a few hundred bytes a step, which is harmless. This is 6 GiB in 100,000 steps.
_MIN_LEAK_BYTES_PER_STEP = 64 << 10
# With short steps, a smaller leak in each step still adds up. This rate is 21 GiB in a day.
_FAST_LEAK_BYTES_PER_S = 256 << 10
# The limit for snapshots that were taken on a timer. This rate is 600 MiB in a week.
_MIN_LEAK_BYTES_PER_S = 1 << 10
_MAX_LEAKS = 25
# In a healthy job, rounding to block sizes wastes up to a tenth of the reserved memory.
_MIN_STRANDED_RATIO = 0.2
# The allocator reserves 20 MiB at a time, so a small job can waste a large share but few bytes.
_MIN_STRANDED_BYTES = 256 << 20
FRAGMENTATION_ADVICE = (
    "Where sizes vary, set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True (it can break vLLM's "
    "custom all-reduce).",
    "Or keep large blocks whole with PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:512.",
    "torch.cuda.empty_cache() between phases is a stopgap.",
)


def leaks(pool: Pool) -> list[Finding]:
    if pool.heap:
        return _heap_leaks(pool, pool.heap)
    steps = len(pool.step_edges) - 1
    if steps < _MIN_LEAKING_STEPS:
        return []
    findings = []
    first_end = np.searchsorted(pool.time, pool.step_edges[1]).clip(1) - 1
    rise_bytes = pool.allocated_bytes - pool.allocated[first_end]
    for holding in pool.growth:
        start_step = np.searchsorted(pool.step_edges, pool.blocks.start[holding.rows], side="right") - 1
        leaking = len(np.unique(start_step[(start_step >= 0) & (start_step < steps)]))
        per_step = holding.size_bytes / steps
        # A queue of fixed length also keeps each step's block, but frees an older one for it.
        grows = rise_bytes >= per_step * (steps - 1) / 2
        is_regular = leaking >= max(_MIN_LEAKING_STEPS, _MIN_LEAKING_RATIO * steps)
        if grows and is_regular and per_step >= _MIN_LEAK_BYTES_PER_STEP:
            when = f" in {leaking:,} of {steps:,} steps"
            findings.append(_leak(pool, holding, when, {"bytes_per_step": per_step}))
    return findings


def _heap_leaks(pool: Pool, heap: HeapSnapshots) -> list[Finding]:
    findings = []
    for holding in pool.growth[:_MAX_LEAKS]:
        growth = heap.steady_growth.get(holding.stack)
        if growth is None or not growth.span_s:
            continue
        rates = {"bytes_per_s": growth.size_bytes / growth.span_s}
        by_clock = heap.step is None or not growth.steps
        if growth.steps:
            rates["bytes_per_step"] = growth.size_bytes / growth.steps
        least_per_s = _MIN_LEAK_BYTES_PER_S if by_clock else _FAST_LEAK_BYTES_PER_S
        if rates.get("bytes_per_step", 0) >= _MIN_LEAK_BYTES_PER_STEP or rates["bytes_per_s"] >= least_per_s:
            findings.append(_leak(pool, holding, "", rates))
    return findings


def _leak(pool: Pool, holding: Holding, when: str, rates: dict[str, float]) -> Finding:
    where, per_step = user_line(holding.stack), rates.get("bytes_per_step")
    rate = precise_size(per_step or rates["bytes_per_s"]) + (" a step" if per_step else " a second")
    summary = (
        f"{'Host' if pool.device == HOST else 'GPU'} memory grows by {rate}: "
        f"{counted(holding.blocks, 'block')} allocated by {where}{when} "
        f"{'is' if holding.blocks == 1 else 'are'} never freed."
    )
    evidence = {"where": where, "device": pool.device, **rates, "stack": holding.stack}
    advice = [
        f"Find what keeps the objects from {where}: a list, a cache, a hook or a metric.",
        "Keep loss.item() or tensor.detach().cpu(), not a tensor that holds its graph; run evaluation "
        "under torch.no_grad().",
    ]
    ratio = min(holding.size_bytes / max(pool.peak_bytes, 1), 1.0)
    return Finding("leak", summary, evidence, advice, ratio, None, holding.size_bytes, [pool.path])


def fragmentation(pool: Pool) -> list[Finding]:
    if not pool.reserved_bytes:
        return []
    # Memory that was in use at the peak is not wasted: the next step needs it again.
    stranded = pool.reserved_bytes - pool.peak_bytes
    if pool.inactive_split_bytes is not None:
        stranded = min(stranded, pool.inactive_split_bytes)
    elif pool.reserved is None or pool.reserved[-1] <= pool.reserved[0]:
        # A trace has no segments. Its unused memory counts only if the reserved total is still growing.
        return []
    if stranded < max(_MIN_STRANDED_BYTES, _MIN_STRANDED_RATIO * pool.reserved_bytes):
        return []
    summary = (
        f"{precise_size(stranded)} of the {precise_size(pool.reserved_bytes)} reserved on {pool.device} "
        "lies in pieces that go unused even at the peak."
    )
    evidence = {
        "device": pool.device,
        "reserved_bytes": pool.reserved_bytes,
        "peak_allocated_bytes": pool.peak_bytes,
        "inactive_split_bytes": pool.inactive_split_bytes,
    }
    advice, ratio = list(FRAGMENTATION_ADVICE), stranded / pool.reserved_bytes
    return [Finding("fragmentation", summary, evidence, advice, ratio, None, stranded, [pool.path])]


def out_of_memory(pool: Pool) -> list[Finding]:
    if not pool.out_of_memory:
        return []
    failure = pool.out_of_memory[-1]
    amount = precise_size(failure.requested_bytes) if failure.requested_bytes else "more"
    free = "" if failure.free_bytes is None else f" with {precise_size(failure.free_bytes)} free"
    device = "The host" if pool.device == HOST else pool.device
    summary = f"{device} ran out of memory when {user_line(failure.stack)} asked for {amount}{free}."
    advice = [
        f"{precise_size(holding.size_bytes)} more than at the start is held from {user_line(holding.stack)}."
        for holding in pool.growth[: 1 if pool.heap else 0]
        if holding.stack
    ]
    advice.append(
        "Lower the batch size and accumulate gradients, checkpoint activations, or shard the model and "
        "optimizer (FSDP)."
    )
    advice += [
        f"{precise_size(holding.size_bytes)} at the peak comes from {user_line(holding.stack)}."
        for holding in pool.at_peak[:1]
        if holding.stack
    ]
    evidence = failure._asdict() | {"device": pool.device, "stack": failure.stack}
    return [Finding("out_of_memory", summary, evidence, advice, 1.0, files=[pool.path])]


RULES = (out_of_memory, leaks, fragmentation)
