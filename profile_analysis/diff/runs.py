"""One side of a comparison: all the profiles under one path, reduced to what can be compared."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from profile_analysis.analysis import profiles_of
from profile_analysis.diff.request_changes import ServedRequests
from profile_analysis.model.frames import Stack
from profile_analysis.model.memory import HOST
from profile_analysis.per_rank.rank import RankProfile
from profile_analysis.per_rank.steps import Costs, TraceSteps
from profile_analysis.readers.inputs import ProgressCallback, read_inputs
from rankwatch._internal.model.columns import Array
from rankwatch.errors import FormatError

# The `aten::` operators that can be a model's first layer, and the index of the argument that is the batch.
_BATCH_ARGUMENT = {"conv1d": 0, "conv2d": 0, "conv3d": 0, "linear": 0, "embedding": 1}


@dataclass(frozen=True)
class RunSummary:
    path: Path
    # Every step of every trace. A trace with no steps counts as one.
    step_us: Array
    has_steps: bool
    # Microseconds in each of those steps, by name.
    kernels: dict[str, Array]
    operators: dict[str, Array]
    kernel_operators: dict[str, str | None]
    on_gpu: bool
    # The share of the time in which the GPU worked. Without a GPU, the share in which an operator ran.
    utilization_ratio: float | None
    batch_size: int | None
    # The peak of the fullest GPU, or of the host if there is no GPU.
    peak_bytes: int | None
    peak_by_stack: dict[Stack, int]
    # From py-spy: each function's own share of the samples.
    functions: dict[str, float]
    served: ServedRequests | None
    warnings: list[str]


def read_run(path: Path, on_progress: ProgressCallback | None = None) -> RunSummary:
    inputs = read_inputs([path], on_progress)
    if inputs.refusals:
        # With some files missing, the comparison could pass or fail for the wrong reason.
        raise FormatError(inputs.refusals[0])
    profiles = profiles_of(inputs)
    requests = inputs.joined_requests()
    served = ServedRequests.of(requests) if requests.judged else None
    # A server's repeating pattern follows its load and is not a step, so only step markers count there.
    stepping = [profile for profile in profiles if not served or profile.steps.source == "markers"]
    steps = [profile.steps if len(profile.steps) else _one_step(profile) for profile in stepping]
    unsplit = [profile.trace.path for profile in stepping if not len(profile.steps)]
    warnings = inputs.warnings + requests.warnings
    warnings += [f"{file} has no steps, so the whole of it counts as one." for file in unsplit]
    pools = inputs.pools or [pool for profile in profiles for pool in profile.pools]
    fullest = max(pools, key=lambda pool: (pool.device != HOST, pool.peak_bytes), default=None)
    busy = [(p.activity.gpu_busy if p.activity.on_gpu else p.activity.compute) & p.window for p in profiles]
    window_us = sum(profile.window.total for profile in profiles)
    functions: defaultdict[str, float] = defaultdict(float)
    for samples in inputs.samples:
        weight = 1 / samples.total_s / len(inputs.samples)
        for stack, seconds in samples.seconds.items():
            functions[_without_line(stack.frames[-1])] += seconds * weight
    return RunSummary(
        path=path,
        step_us=np.concatenate([one.duration for one in steps] or [np.zeros(0)]),
        has_steps=any(len(profile.steps) for profile in stepping),
        kernels=_joined_costs([one.kernel_costs for one in steps]),
        operators=_joined_costs([one.host_costs for one in steps]),
        kernel_operators={kernel.name: kernel.operator for profile in profiles for kernel in profile.kernels},
        on_gpu=any(profile.activity.on_gpu for profile in profiles),
        utilization_ratio=sum(times.total for times in busy) / window_us if window_us else None,
        batch_size=_batch_size(stepping[0]) if stepping else None,
        peak_bytes=fullest.peak_bytes if fullest else None,
        peak_by_stack={holding.stack: holding.size_bytes for holding in fullest.at_peak} if fullest else {},
        functions=functions,
        served=served,
        warnings=warnings,
    )


def _without_line(frame: str) -> str:
    return re.sub(r":\d+\)$", ")", frame)


def _one_step(profile: RankProfile) -> TraceSteps:
    extent = profile.trace.extent
    return TraceSteps(profile.activity, None, np.zeros(1, np.int64), extent.start, extent.end)


def _joined_costs(tables: list[Costs]) -> dict[str, Array]:
    steps = sum(len(table.time_us) for table in tables)
    columns: defaultdict[str, Array] = defaultdict(lambda: np.zeros(steps))
    first = 0
    for table in tables:
        for name, column in zip(table.names, table.time_us.T, strict=True):
            columns[name][first : first + len(column)] = column
        first += len(table.time_us)
    return dict(columns)


def _batch_size(profile: RankProfile) -> int | None:
    """Return the batch size from the metadata, or else the first dimension of the first layer's input."""
    trace = profile.trace
    rows = np.flatnonzero(trace.host_named(f"^aten::({'|'.join(_BATCH_ARGUMENT)})$"))
    if trace.batch_size or not len(rows):
        return trace.batch_size
    first = rows[trace.host.start[rows].argmin()]
    argument = _BATCH_ARGUMENT[trace.names[trace.host.name[first]].removeprefix("aten::")]
    shapes = trace.inputs[trace.host_inputs[first]].shapes
    return shapes[argument][0] if len(shapes) > argument and len(shapes[argument]) > 1 else None
