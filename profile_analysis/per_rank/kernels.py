"""Kernels and host operators by their total time."""

import re
from dataclasses import dataclass

import numpy as np

from profile_analysis.model.calls import group_rows, pick
from profile_analysis.model.trace import Host, Trace, Work
from profile_analysis.per_rank import roofline
from rankwatch._internal.model.columns import Array

# Matrix products, convolutions, attention and recurrent layers: the kernels that do the main arithmetic.
# FBGEMM, despite its name, is mostly embedding lookups.
DENSE = (
    r"(?i)(?<!fb)gemm|matmul|conv(?!ert)|scudnn|[dw]grad|fprop|winograd|cutlass|nvjet|^Cijk_|xmma"
    r"|flash|fmha|attn|attention|rnn_layer|RNN_blockPersist|::(add|badd)?b?mm$"
)
# These kernels do only a few operations for each element, so memory limits them whatever their shapes.
_STREAMING = re.compile(
    r"(?i)elementwise|reduce_kernel|softmax|norm|\bbn_|copy|transpose|n[chw]{3}to|index|gather|scatter|embedding"
    r"|pool|dropout|multi_tensor_apply|triton_(poi|red|per)"
)
# Starting a kernel takes about this long, so a shorter one is limited by neither arithmetic nor memory.
_LATENCY_US = 5.0
# A kernel gets a bound only if calls with this share of its time agree on that bound.
_AGREEMENT = 0.75
_BOUNDS = (None, "compute", "memory")


@dataclass(frozen=True)
class Kernel:
    name: str
    total_us: float
    count: int
    # The operator that launched most of the kernel's time.
    operator: str | None
    # The profiler's estimate, weighted by time.
    occupancy_ratio: float | None
    # The bound is `compute`, `memory`, `latency` or `network`. Its basis is `shapes`, `kind` or `duration`.
    bound: str | None
    bound_basis: str | None
    # The shortest time that the data sheet allows, divided by the measured time.
    efficiency_ratio: float | None


@dataclass(frozen=True)
class Operator:
    name: str
    # Time on the host, without the calls that the operator made.
    self_us: float
    count: int
    # Time of the kernels that the operator launched directly.
    gpu_us: float


def kernel_table(trace: Trace) -> list[Kernel]:
    """Return every kernel, the one with the most time first."""
    gpu = trace.gpu
    operator = pick(trace.host.name, trace.gpu_operator, -1)
    bound, least_us = _by_shapes(trace, operator)
    kernels = []
    for part in group_rows(np.flatnonzero(gpu.work <= Work.COMM), gpu.name):
        name, duration = trace.names[gpu.name[part[0]]], gpu.duration[part]
        total_us = float(duration.sum())
        callers, inverse = np.unique(operator[part], return_inverse=True)
        caller = callers[np.bincount(inverse, duration).argmax()]
        verdict: tuple[str | None, str | None] = None, None
        votes = np.bincount(bound[part], duration, minlength=len(_BOUNDS))
        if gpu.work[part[0]] == Work.COMM:
            verdict = "network", "kind"
        elif total_us < _LATENCY_US * len(part):
            verdict = "latency", "duration"
        elif votes.argmax() and votes.max() >= _AGREEMENT * total_us:
            verdict = _BOUNDS[votes.argmax()], "shapes"
        elif _STREAMING.search(name) and not re.search(DENSE, name):
            verdict = "memory", "kind"
        # Kineto writes 0 where it cannot estimate, as for kernels with much shared memory.
        rated = gpu.occupancy_ratio[part] > 0
        timed = np.isfinite(least_us[part])
        timed &= duration[timed].sum() >= _AGREEMENT * total_us
        occupancy = _share((gpu.occupancy_ratio[part] * duration)[rated].sum(), duration[rated].sum())
        efficiency = _share(least_us[part][timed].sum(), duration[timed].sum())
        launcher = trace.names[caller] if caller >= 0 else None
        kernels.append(Kernel(name, total_us, len(part), launcher, occupancy, *verdict, efficiency))
    return sorted(kernels, key=lambda kernel: -kernel.total_us)


def _share(part: float, whole: float) -> float | None:
    return min(float(part / whole), 1.0) if whole > 0 else None


def _by_shapes(trace: Trace, operator: Array) -> tuple[Array, Array]:
    """Return each GPU event's index into `_BOUNDS`, and the least time that it could take."""
    gpu, caller = trace.gpu, trace.gpu_operator
    bound, least_us = np.zeros(len(gpu), np.int64), np.full(len(gpu), np.nan)
    # An operator's workload is assigned to its longest kernel. Its other kernels only prepare or finish.
    rows = np.flatnonzero((caller >= 0) & (gpu.work == Work.COMPUTE))
    rows = rows[np.lexsort((-gpu.duration[rows], caller[rows]))]
    rows = rows[np.diff(caller[rows], prepend=-1) != 0]
    rows = rows[trace.named(DENSE)[gpu.name[rows]]]
    width, peaks = len(trace.inputs), roofline.peaks_of(trace.gpu_name)
    calls = operator[rows].astype(np.int64) * width + trace.host_inputs[caller[rows]]
    is_tf32 = trace.named(roofline.TF32_KERNEL)[gpu.name[rows]]
    keys, inverse = np.unique(2 * calls + is_tf32, return_inverse=True)
    loads = [
        roofline.workloads(trace.names[call // width], trace.inputs[call % width], bool(tf32))
        for call, tf32 in (divmod(key, 2) for key in keys.tolist())
    ]
    bound[rows] = np.array([_BOUNDS.index(roofline.bound(load, peaks)) for load in loads], np.int64)[inverse]
    least_us[rows] = np.array([roofline.least_us(load, peaks) for load in loads])[inverse]
    return bound, least_us


def operator_table(trace: Trace) -> list[Operator]:
    """Return every operator, by its time on the GPU and then on the host."""
    host, width = trace.host, len(trace.names)
    rows = trace.host_kind == Host.OPERATOR
    counts = np.bincount(host.name[rows], minlength=width)
    self_us = np.bincount(host.name[rows], host.self_time[rows], width)
    launched = (trace.gpu_operator >= 0) & (trace.gpu.work <= Work.COMM)
    gpu_us = np.bincount(host.name[trace.gpu_operator[launched]], trace.gpu.duration[launched], width)
    operators = [
        Operator(trace.names[name], float(self_us[name]), int(counts[name]), float(gpu_us[name]))
        for name in np.flatnonzero(counts)
    ]
    return sorted(operators, key=lambda operator: (-operator.gpu_us, -operator.self_us))
