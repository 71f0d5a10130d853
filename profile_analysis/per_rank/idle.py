"""Why the GPU was idle. Each idle moment gets the first `IdleCause` that matches the host's activity."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from profile_analysis.model.calls import pick
from profile_analysis.model.frames import Stack
from profile_analysis.model.trace import ALLOCATOR_CALL, DATA_LOADER, HOST_COLLECTIVE, Host
from profile_analysis.per_rank.activity import Activity
from profile_analysis.per_rank.stacks import TraceStacks
from profile_analysis.support.intervals import Intervals

# Dispatching an operator takes 5 to 100 µs. An operator with this much self time is computing on the CPU.
_CPU_WORK_US = 1000
_CPU_WORK_RATIO = 0.8
# Python also needs 5 to 100 µs between two operators. A pause this long means that Python does other work.
_PYTHON_WORK_US = 1000
_LONGEST_GAPS = 10
MEMORY_CALL = f"{ALLOCATOR_CALL}|^(cuda|hip)Free"


class IdleCause(StrEnum):
    LAUNCH_LATENCY = "launch_latency"
    DATA_LOADING = "data_loading"
    ALLOCATOR = "allocator"
    SYNCHRONIZATION = "synchronization"
    DRIVER = "driver"
    HOST_COLLECTIVE = "host_collective"
    CPU_OPERATORS = "cpu_operators"
    WAITING = "waiting"
    PYTHON = "python"
    DISPATCH = "dispatch"
    UNKNOWN = "unknown"


DESCRIPTIONS = {
    IdleCause.LAUNCH_LATENCY: "ahead, and its kernel had yet to start",
    IdleCause.DATA_LOADING: "waiting for the data loader",
    IdleCause.ALLOCATOR: "allocating or freeing device memory",
    IdleCause.SYNCHRONIZATION: "in blocking copies and synchronisations",
    IdleCause.DRIVER: "in long driver calls (start-up, loading code)",
    IdleCause.HOST_COLLECTIVE: "in collectives on the host",
    IdleCause.CPU_OPERATORS: "computing on the CPU",
    IdleCause.WAITING: "waiting for a queue, a lock, I/O or a timer",
    IdleCause.PYTHON: "in Python between operators, or untraced",
    IdleCause.DISPATCH: "dispatching operators and launching kernels",
    IdleCause.UNKNOWN: "not recorded",
}


@dataclass(frozen=True)
class Gap:
    start_us: float
    duration_us: float
    cause: IdleCause
    # The host's operators and annotations in the middle of the time with that cause, outermost first.
    calls: list[str]
    stack: Stack


def idle_causes(activity: Activity, idle: Intervals, waiting: Intervals) -> dict[IdleCause, Intervals]:
    """Split the idle time among its causes. `waiting` is when the main thread waited in Python."""
    trace, host, gpu = activity.trace, activity.trace.host, activity.trace.gpu
    left = idle
    if not len(host):
        return {IdleCause.UNKNOWN: left}
    driving = np.isin(host.thread, np.append(np.unique(activity.launch_thread), trace.main_thread))
    runtime = driving & (trace.host_kind == Host.RUNTIME)
    operators = driving & (trace.host_kind == Host.OPERATOR)
    # Find when the event that ends each gap was launched. Later events may be waiting for their stream.
    ending = np.append(gpu.launch, -1)[np.searchsorted(gpu.start, left.end)]
    launched = pick(host.end, ending, np.inf)
    between = ~host.cover(runtime | operators)
    long = between.end - between.start >= _PYTHON_WORK_US
    in_python = Intervals(between.start[long], between.end[long])
    # An operator is not CPU work if it launches kernels, or spends most of its time in other calls.
    computes = (host.self_time >= _CPU_WORK_US) & (host.self_time >= _CPU_WORK_RATIO * host.duration)
    computes[trace.gpu_operator[trace.gpu_operator >= 0]] = False
    suspects = {
        IdleCause.LAUNCH_LATENCY: Intervals.of(np.maximum(launched, left.start), left.end),
        IdleCause.DATA_LOADING: host.cover(driving & trace.host_named(DATA_LOADER)),
        IdleCause.ALLOCATOR: host.cover(runtime & trace.host_named(MEMORY_CALL)),
        IdleCause.SYNCHRONIZATION: host.cover(runtime & trace.host_named("Synchronize|Memcpy")),
        IdleCause.DRIVER: host.cover(runtime & (host.duration >= _CPU_WORK_US)),
        IdleCause.HOST_COLLECTIVE: host.cover(trace.host_named(HOST_COLLECTIVE)),
        IdleCause.CPU_OPERATORS: host.cover(operators & computes),
        IdleCause.WAITING: in_python & waiting,
        IdleCause.PYTHON: in_python,
        IdleCause.DISPATCH: idle,
    }
    causes = {}
    for cause, suspect in suspects.items():
        causes[cause], left = left & suspect, left - suspect
    return {cause: times for cause, times in causes.items() if len(times)}


def longest_gaps(
    activity: Activity, idle: Intervals, causes: dict[IdleCause, Intervals], stacks: TraceStacks
) -> list[Gap]:
    """Return the longest gaps in the work of the GPU, each with what the host mostly did in it."""
    trace = activity.trace
    # No launch ends the gap after the last event.
    launchers = np.append(activity.launch_thread, trace.main_thread)
    gaps = []
    for row in np.argsort(idle.start - idle.end, kind="stable")[:_LONGEST_GAPS]:
        gap = Intervals(idle.start[row : row + 1], idle.end[row : row + 1])
        cause = max(causes, key=lambda cause: causes[cause].within(gap.start, gap.end)[0])
        moment = (causes[cause] & gap).longest_middle()
        launcher = int(launchers[np.searchsorted(trace.gpu.start, gap.end[0])])
        thread = launcher if trace.host.at(launcher, moment)[0] >= 0 else trace.main_thread
        calls = trace.host.with_callers(int(trace.host.at(thread, moment)[0]))
        stack = stacks.stack_during(thread, causes[cause] & gap) if stacks.has_python else ()
        names = [trace.names[trace.host.name[call]] for call in reversed(calls)]
        gaps.append(Gap(float(gap.start[0]), gap.total, cause, names, stack))
    return gaps
