"""Findings about a host that delays its GPU: input, launches, the allocator, blocking calls and CPU work."""

import numpy as np

from profile_analysis.findings.finding import Finding, time_finding, time_share
from profile_analysis.findings.python import MORE_WORKERS, advice_for, workers_sentence
from profile_analysis.model.frames import Stack, code_location, user_line
from profile_analysis.model.trace import DATA_LOADER, Host, Work
from profile_analysis.model.waits import in_worker
from profile_analysis.per_rank.idle import MEMORY_CALL, IdleCause
from profile_analysis.per_rank.rank import RankProfile
from profile_analysis.support.intervals import Intervals
from rankwatch._internal.formatting import counted

# About the time that the host needs to launch a kernel. With shorter kernels it cannot keep a GPU busy.
_TINY_KERNEL_US = 10
# Eager PyTorch on a CPU spends up to a third of a small model's step between operators.
_MIN_PYTHON_RATIO = 0.4


def _idle(profile: RankProfile, *causes: IdleCause) -> Intervals:
    times = Intervals.of()
    for cause in causes:
        times |= profile.idle_causes.get(cause, Intervals.of())
    return times


def _loading(profile: RankProfile) -> Intervals:
    trace = profile.trace
    return trace.host.cover(trace.host_named(DATA_LOADER) & (trace.host.thread == trace.main_thread))


def _loader_sentence(profile: RankProfile, waited: Intervals, *, in_process: bool) -> tuple[str, Stack]:
    """Return a sentence on what the loader did during the wait, and its stack, from a capture's samples."""
    stacks, main = profile.stacks, profile.trace.main_thread
    if not in_process:
        by_stack = stacks.time_by_stack((track for track, s in stacks.spans.items() if s.is_worker), waited)
        return workers_sentence({stack: time_us for stack, time_us in by_stack.items() if in_worker(stack)})
    stack = stacks.stack_during(main, waited) if main in stacks.spans else ()
    return f" Most of that is in {user_line(stack)}." if stack else "", stack


def input_starvation(profile: RankProfile) -> list[Finding]:
    trace, on_gpu = profile.trace, profile.activity.on_gpu
    waited = _idle(profile, IdleCause.DATA_LOADING) if on_gpu else _loading(profile) & profile.window
    if not len(waited):
        return []
    waited_us = waited.total
    in_process = bool(trace.named("_SingleProcessDataLoaderIter").any())
    add_workers = (
        "The DataLoader runs in the training process (num_workers=0): give it 4 to 8 workers for each GPU, "
        "with persistent_workers=True."
    )
    advice = [add_workers if in_process else MORE_WORKERS]
    sentence, stack = _loader_sentence(profile, waited, in_process=in_process)
    if stack:
        advice.insert(0, f"Make {user_line(stack)} faster, or do its work ahead of time.")
    if any(each.direction == "h2d" and each.host_memory == "pageable" for each in profile.activity.copies):
        advice.append(
            "Batches are copied from pageable memory: set pin_memory=True and copy with non_blocking=True."
        )
    advice.append(
        "Fetch and transform whole batches (Dataset.__getitems__), and cache what is the same in every epoch."
    )
    if on_gpu:
        advice.append(
            "Decode and augment on the GPU, with DALI or torchvision.io.decode_jpeg(device='cuda')."
        )
    waiter = "GPU" if on_gpu else "training loop"
    summary = f"The {waiter} waits for the data loader for {time_share(profile, waited_us)}.{sentence}"
    evidence = {
        "waited_us": waited_us,
        "loader_us": _loading(profile).total,
        "loader_has_workers": not in_process,
        "stack": stack,
    }
    return time_finding(profile, "input_starvation", waited_us, summary, evidence, advice)


def launch_overhead(profile: RankProfile) -> list[Finding]:
    gpu = profile.trace.gpu
    kernels = gpu.duration[gpu.work == Work.COMPUTE]
    if not len(kernels):
        return []
    idle_us = _idle(profile, IdleCause.DISPATCH, IdleCause.LAUNCH_LATENCY).total
    tiny = int((kernels < _TINY_KERNEL_US).sum())
    median = float(np.median(kernels))
    summary = (
        "The host launches kernels more slowly than the GPU runs them, which leaves it idle for "
        f"{time_share(profile, idle_us)}; {tiny:,} of {counted(len(kernels), 'kernel')} take under "
        f"{_TINY_KERNEL_US} µs."
    )
    evidence = {"idle_us": idle_us, "kernels": len(kernels), "tiny_kernels": tiny, "median_kernel_us": median}
    advice = [
        "Fuse small kernels with torch.compile.",
        "Replay them as one launch with CUDA graphs: torch.compile(mode='reduce-overhead') or "
        "torch.cuda.graph.",
        "Give each kernel more work with a larger batch.",
    ]
    if profile.trace.named(r"^Optimizer\.step").any():
        advice.append(
            "Update all parameters in a few kernels: pass fused=True or foreach=True to the optimizer."
        )
    if profile.stacks.traces_python:
        advice.append("Tracing Python's calls slows the host: confirm the figure without (with_stack=False).")
    return time_finding(profile, "launch_overhead", idle_us, summary, evidence, advice)


def allocator_stalls(profile: RankProfile) -> list[Finding]:
    idle = _idle(profile, IdleCause.ALLOCATOR)
    if not len(idle):
        return []
    trace, idle_us, moment = profile.trace, idle.total, idle.longest_middle()
    running = (trace.host.start <= moment) & (trace.host.end >= moment)
    thread = int(trace.host.thread[np.argmax(running & trace.host_named(MEMORY_CALL))])
    stack = profile.stacks.stack_during(thread, idle)
    origin = f"; the longest stall comes from {user_line(stack)}" if stack else ""
    summary = (
        f"The GPU is idle for {time_share(profile, idle_us)}, while the host allocates or frees device "
        f"memory{origin}."
    )
    evidence = {"idle_us": idle_us, "call": _busiest_call(profile, idle, Host.RUNTIME), "stack": stack}
    advice = [
        "The first steps fill PyTorch's cache: if these are the first, profile later ones.",
        "Take torch.cuda.empty_cache() out of the loop.",
        "Where tensor sizes vary, pad them to a few sizes or set "
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
    ]
    return time_finding(profile, "allocator_stalls", idle_us, summary, evidence, advice)


def driver_stalls(profile: RankProfile) -> list[Finding]:
    idle = _idle(profile, IdleCause.DRIVER)
    if not len(idle):
        return []
    idle_us, name = idle.total, _busiest_call(profile, idle, Host.RUNTIME)
    summary = f"The GPU is idle for {time_share(profile, idle_us)}, during long driver calls, mostly {name}."
    advice = [
        "Such calls start CUDA and load kernels, once for each process: run a few steps before profiling.",
        "If they recur, look for shapes that change and make cuDNN or torch.compile pick kernels again.",
    ]
    evidence = {"idle_us": idle_us, "call": name}
    return time_finding(profile, "driver_stalls", idle_us, summary, evidence, advice)


def serial_copies(profile: RankProfile) -> list[Finding]:
    activity, gpu = profile.activity, profile.trace.gpu
    crossing = (gpu.work == Work.COPY) & profile.trace.named("HtoD|DtoH")[gpu.name]
    exposed_us = (gpu.cover(crossing) - activity.compute - activity.comm).total
    blocked_us = _idle(profile, IdleCause.SYNCHRONIZATION).total
    lost_us = exposed_us + blocked_us
    pageable_us = sum(copies.total_us for copies in activity.copies if copies.host_memory == "pageable")
    summary = f"Copies and synchronisations run in turn with compute and take {time_share(profile, lost_us)}."
    advice = [
        "Copy the next batch on a stream of its own, with non_blocking=True, while this one computes.",
        "Keep results on the GPU: each .item(), .cpu() or print of a tensor waits for all queued work.",
    ]
    if pageable_us > exposed_us / 2:
        advice.insert(
            0, "The host memory is pageable, so copies block: use pin_memory=True or Tensor.pin_memory()."
        )
    evidence = {"exposed_copy_us": exposed_us, "host_blocked_us": blocked_us, "pageable_copy_us": pageable_us}
    return time_finding(profile, "serial_copies", lost_us, summary, evidence, advice)


def _between_operators(profile: RankProfile) -> Intervals:
    operators = profile.trace.host.cover(profile.trace.host_kind == Host.OPERATOR)
    return profile.window - operators - profile.activity.comm - _loading(profile) - profile.slow_steps


def host_waits(profile: RankProfile) -> list[Finding]:
    # A server waits when it has no requests, so its waiting is not a loss.
    if not profile.trains:
        return []
    if profile.activity.on_gpu:
        lost = _idle(profile, IdleCause.WAITING) - profile.slow_steps
    else:
        lost = _between_operators(profile) & profile.waiting
    if not len(lost):
        return []
    stack = profile.stacks.stack_during(profile.trace.main_thread, lost)
    summary = f"The training loop waits, and uses no CPU, for {time_share(profile, lost.total)}"
    summary += f", in {code_location(stack)}."
    advice = [
        f"Find what {user_line(stack)} waits for: a file, the network, a lock or a timer. Do that on another "
        "thread, or less often."
    ]
    evidence = {"waited_us": lost.total, "stack": stack}
    return time_finding(profile, "host_waits", lost.total, summary, evidence, advice)


def cpu_bound(profile: RankProfile) -> list[Finding]:
    trace, activity = profile.trace, profile.activity
    if activity.on_gpu:
        lost = _idle(profile, IdleCause.CPU_OPERATORS, IdleCause.PYTHON) - profile.slow_steps
        opening = f"The GPU is idle for {time_share(profile, lost.total)}, while the host works"
    else:
        lost = _between_operators(profile) - profile.waiting
        if not len(profile.steps) or lost.total < _MIN_PYTHON_RATIO * profile.window.total:
            return []
        opening = f"{time_share(profile, lost.total)}, goes to Python outside any operator"
    if not len(lost):
        return []
    stack = profile.stacks.stack_during(trace.main_thread, lost)
    stack = tuple(frame for frame in stack if frame.function != "ProfilerStep")
    operators_us = (_idle(profile, IdleCause.CPU_OPERATORS) & lost).total
    evidence = {"lost_us": lost.total, "cpu_operators_us": operators_us, "stack": stack}
    advice = advice_for(stack)
    if operators_us > lost.total / 2:
        name = _busiest_call(profile, lost, Host.OPERATOR)
        remedy = "move its tensors to the GPU first, or do it in the data loader's workers"
        advice.insert(0, f"{name} runs on the CPU: {remedy}.")
    if not profile.stacks.has_python:
        advice.append("Profile with with_stack=True, or with py-spy, to see the Python code.")
    most = "most of all" if trace.main_thread in profile.stacks.spans else "the longest stretch is"
    summary = opening + (f"; {most} in {code_location(stack)}." if stack else ".")
    return time_finding(profile, "cpu_bound", lost.total, summary, evidence, advice)


def _busiest_call(profile: RankProfile, times: Intervals, kind: Host) -> str:
    host = profile.trace.host
    rows = profile.trace.host_kind == kind
    inside = np.minimum(times.within(host.start[rows], host.end[rows]), host.self_time[rows])
    return profile.trace.names[np.bincount(host.name[rows], inside).argmax()]


RULES = (
    input_starvation,
    launch_overhead,
    allocator_stalls,
    driver_stalls,
    serial_copies,
    host_waits,
    cpu_bound,
)
