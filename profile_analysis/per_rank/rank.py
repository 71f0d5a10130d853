"""The analysis of one rank's trace. Most parts are computed on first use."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from profile_analysis.model.memory import Burst, Pool
from profile_analysis.model.series import GRAD_NORM, LOSS, MetricSeries
from profile_analysis.model.stack_spans import StackSpans
from profile_analysis.model.trace import Trace
from profile_analysis.per_rank.activity import Activity
from profile_analysis.per_rank.idle import Gap, IdleCause, idle_causes, longest_gaps
from profile_analysis.per_rank.kernels import Kernel, Operator, kernel_table, operator_table
from profile_analysis.per_rank.outliers import Outlier, find_outliers
from profile_analysis.per_rank.stacks import TraceStacks
from profile_analysis.per_rank.steps import split_steps
from profile_analysis.per_rank.trace_memory import allocator_bursts, trace_pools
from profile_analysis.support.intervals import Intervals
from profile_analysis.support.rank_from_path import is_in_process_folder, owner_label
from rankwatch._internal.model.columns import Array

# Time zones differ from UTC by whole quarters of an hour, and by 14 hours at most.
_ZONE_STEP_NS = 900 * 10**9
_MAX_ZONE_STEPS = 56


class RankProfile:
    def __init__(self, trace: Trace, beside: list[MetricSeries], spans: Sequence[StackSpans]) -> None:
        self.trace = trace
        self.activity = Activity(trace)
        self.steps = split_steps(self.activity)
        self.stacks = TraceStacks(trace, spans)
        self.series = trace.series + [
            self._with_time_zone(series) for series in beside if self._is_own_series(series)
        ]

    @property
    def label(self) -> str:
        return owner_label(self.trace.path) if self.trace.rank is None else f"rank {self.trace.rank}"

    @cached_property
    def window(self) -> Intervals:
        """The time that findings are relative to: the steps and all GPU work, or else the whole trace."""
        known = Intervals.of(self.steps.start, self.steps.end) | self.activity.gpu_busy
        return known.hull() if len(known) else self.trace.extent

    @cached_property
    def idle_causes(self) -> dict[IdleCause, Intervals]:
        """The idle time by cause. It covers the whole window, including the time before the first kernel."""
        return idle_causes(self.activity, self.idle, self.waiting) if self.activity.on_gpu else {}

    @cached_property
    def waiting(self) -> Intervals:
        return self.stacks.waiting(self.trace.main_thread)

    @cached_property
    def trains(self) -> bool:
        """Whether the trace has a backward pass or an optimizer step. Serving and evaluation do not."""
        return bool(self.trace.named(r"^autograd::|^Optimizer\.step").any())

    @cached_property
    def idle(self) -> Intervals:
        """The parts of the window in which the GPU did nothing."""
        return self.window - self.activity.gpu_busy

    def idle_us_by_cause(self, span: Intervals) -> dict[IdleCause, float]:
        """Return the idle time within the span, largest first."""
        parts = {cause: (times & span).total for cause, times in self.idle_causes.items()}
        return {cause: us for cause, us in sorted(parts.items(), key=lambda part: -part[1]) if us}

    @cached_property
    def gaps(self) -> list[Gap]:
        causes = self.idle_causes
        return longest_gaps(self.activity, self.idle, causes, self.stacks) if causes else []

    @cached_property
    def kernels(self) -> list[Kernel]:
        return kernel_table(self.trace)

    @cached_property
    def operators(self) -> list[Operator]:
        return operator_table(self.trace)

    @cached_property
    def scalars(self) -> dict[str, list[float | None]]:
        return {name: self.steps.scalars(self.series, name) for name in (LOSS, GRAD_NORM)}

    @cached_property
    def outliers(self) -> dict[int, Outlier]:
        return find_outliers(self.steps, self.scalars)

    @cached_property
    def slow_steps(self) -> Intervals:
        """The time in slow steps. They have their own finding, so other findings leave them out."""
        rows = [row for row, outlier in self.outliers.items() if "slow" in outlier.reasons]
        return Intervals.of(self.steps.start[rows], self.steps.end[rows])

    @cached_property
    def pools(self) -> list[Pool]:
        return trace_pools(self.stacks, self.steps)

    @cached_property
    def bursts(self) -> tuple[Burst, ...]:
        return allocator_bursts(self.stacks)

    def during_trace(self, series: MetricSeries) -> tuple[Array, Array]:
        """Return a series' times and values within the trace, beginning with the last earlier reading."""
        if series.time_ns is None:
            return np.zeros(0), np.zeros(0)
        real, extent = np.isfinite(series.values), self.trace.extent
        times, values = self.trace.local_time(series.time_ns[real]), series.values[real]
        first, last = np.searchsorted(times, [extent.start[0], extent.end[0]], side="right")
        # Ignore a series that ended before the trace began.
        rows = slice(max(first - 1, 0), last if first < len(times) else 0)
        return np.maximum(times[rows], extent.start[0]), values[rows]

    def missing_data(self) -> list[str]:
        """List what the trace lacks, so that a lack of findings is not read as health."""
        trace, missing = self.trace, []
        if not self.activity.on_gpu:
            missing.append("no GPU events, so compute and communication are those of the host")
        elif not len(trace.host):
            missing.append("no host events, so idle time has no causes; add ProfilerActivity.CPU")
        if len(np.unique(trace.gpu.device)) > 1:
            missing.append("several GPUs in one process, which count as idle only while all of them are")
        if self.steps.source is None:
            missing.append(
                "no step markers and no repeating pattern; give the profiler a schedule and call step()"
            )
        elif self.steps.source != "markers":
            missing.append(f"no step markers, so steps follow the {self.steps.source} and count from 0")
        if (trace.world_size or 1) > 1 and not self.activity.comm_rows.any():
            missing.append(f"no communication, though the job has {trace.world_size} ranks")
        if any(one.time_ns is not None and not len(self.during_trace(one)[0]) for one in self.series):
            missing.append("series beside it that were not recorded at the same time, and are not shown")
        if not np.isfinite(trace.memory.address).all():
            missing.append(
                "memory events with no addresses or totals, so memory is counted from its lowest point and "
                "has no blocks"
            )
        return missing

    def _is_own_series(self, series: MetricSeries) -> bool:
        if series.path and is_in_process_folder(series.path) and is_in_process_folder(self.trace.path):
            return series.path.absolute().parent == self.trace.path.absolute().parent
        return series.rank is None or series.rank == (self.trace.rank or 0)

    def _with_time_zone(self, series: MetricSeries) -> MetricSeries:
        """If local times miss the trace, shift them by the time zone that brings them nearest to it."""
        if series.time_ns is None or not series.zone_unknown:
            return series
        first, last = (int(series.time_ns[index]) - self.trace.origin_ns for index in (0, -1))
        if first <= self.trace.extent.end[0] * 1e3 and last >= 0:
            return series
        zone = -math.floor((first + last) / 2 / _ZONE_STEP_NS + 0.5)
        return replace(series, time_ns=series.time_ns + zone * _ZONE_STEP_NS * (abs(zone) <= _MAX_ZONE_STEPS))
