"""Splits a trace into steps, and sums each step's time by kernel and by operator."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from profile_analysis.model.calls import pick
from profile_analysis.model.series import MetricSeries
from profile_analysis.model.trace import STEP_MARKER, Host, Trace
from profile_analysis.per_rank.activity import Activity
from profile_analysis.support.intervals import Intervals
from profile_analysis.support.patterns import find_repeats
from rankwatch._internal.model.columns import Array

OUTSIDE_OPERATORS = "(outside operators)"
# A table of costs keeps the costliest names that fit in this many cells: 32 MB.
_MAX_CELLS = 4_000_000
# A last step with under this share of the usual operators is dropped: it is the code after the loop.
_STUB_RATIO = 0.25


@dataclass(frozen=True)
class Costs:
    """Microseconds by step (rows) and name (columns)."""

    names: list[str]
    time_us: Array


@dataclass(frozen=True)
class TraceSteps:
    """The steps of a trace, in order. GPU work belongs to the step in which the host launched it."""

    activity: Activity
    # `markers`, `optimizer` or `pattern`; None with no steps.
    source: str | None
    number: Array
    start: Array
    end: Array

    def __len__(self) -> int:
        return len(self.number)

    @property
    def duration(self) -> Array:
        return np.asarray(self.end - self.start)

    def of(self, times: Array) -> Array:
        """Return the row of the step that holds each time, or -1."""
        row = np.searchsorted(self.start, times, side="right") - 1
        return np.where(times < pick(self.end, row, -np.inf), row, -1)

    @cached_property
    def compute_us(self) -> Array:
        return self._covered(self.activity.compute_rows)

    @cached_property
    def comm_us(self) -> Array:
        return self._covered(self.activity.comm_rows)

    def _covered(self, chosen: Array) -> Array:
        trace, events = self.activity.trace, self.activity.events
        step = self.of((trace.gpu_launch_time if self.activity.on_gpu else trace.host.start)[chosen])
        # Shift each step's events to a separate range of time, so that one union covers all steps.
        stretch = float(trace.extent.end[0]) + 1
        union = Intervals.of(events.start[chosen] + step * stretch, events.end[chosen] + step * stretch)
        edges = np.arange(len(self) + 1) * stretch
        return union.within(edges[:-1], edges[1:])

    @cached_property
    def kernel_costs(self) -> Costs:
        trace = self.activity.trace
        return self._costs(trace.names, trace.gpu.name, trace.gpu_launch_time, trace.gpu.duration)

    @cached_property
    def host_costs(self) -> Costs:
        """Each call's self time. Time that a step spends outside all calls goes to `OUTSIDE_OPERATORS`."""
        trace, host = self.activity.trace, self.activity.trace.host
        name = np.where(trace.host_named(STEP_MARKER), len(trace.names), host.name)
        return self._costs([*trace.names, OUTSIDE_OPERATORS], name, host.start, host.self_time)

    def _costs(self, names: list[str], name: Array, time: Array, cost: Array) -> Costs:
        totals = np.bincount(name, cost, len(names))
        width = min(np.count_nonzero(totals), _MAX_CELLS // max(len(self), 1))
        kept = np.argsort(-totals, kind="stable")[:width]
        column = np.full(len(names), -1)
        column[kept] = np.arange(len(kept))
        step = self.of(time)
        rows = (step >= 0) & (column[name] >= 0)
        cells = np.bincount(step[rows] * len(kept) + column[name[rows]], cost[rows], len(self) * len(kept))
        return Costs([names[index] for index in kept], cells.reshape(len(self), len(kept)))

    def scalars(self, series: list[MetricSeries], name: str) -> list[float | None]:
        """Return each step's last recorded value of a scalar."""
        values: list[float | None] = [None] * len(self)
        rows = {number: row for row, number in enumerate(self.number.tolist())}
        for one in series:
            if one.name != name:
                continue
            if one.time_ns is not None:
                places = self.of(self.activity.trace.local_time(one.time_ns)).tolist()
            elif one.step is not None:
                places = [rows.get(number, -1) for number in one.step.tolist()]
            for row, value in zip(places, one.values.tolist(), strict=True):
                if row >= 0:
                    values[row] = value
        return values


def split_steps(activity: Activity) -> TraceSteps:
    """Split at the profiler's markers, or else at a repeating pattern, or else after each optimizer step."""
    trace, host = activity.trace, activity.trace.host
    main = host.thread == trace.main_thread
    markers = np.flatnonzero(main & trace.host_named(STEP_MARKER))
    if len(markers):
        # If the loop ends after a call of `step()`, that call leaves an almost empty last step.
        work = np.append(host.start[trace.host_kind == Host.OPERATOR], trace.gpu_launch_time)
        work_step = np.searchsorted(host.start[markers], work, side="right")
        done = np.bincount(work_step, minlength=len(markers) + 1)
        if len(markers) > 1 and done[-1] < _STUB_RATIO * np.median(done[1:-1]):
            markers = markers[:-1]
        numbers = [int(trace.names[name].partition("#")[2]) for name in host.name[markers]]
        return TraceSteps(activity, "markers", np.array(numbers), host.start[markers], host.end[markers])
    source, edges = "pattern", _pattern_edges(trace, main)
    updates = _optimizer_edges(trace, main)
    # Use the optimizer's steps if the pattern found another loop, such as one over micro-batches.
    if len(updates) > 1 and not len(updates) <= len(edges) <= len(updates) + 2:
        source, edges = "optimizer", updates
    return TraceSteps(
        activity, source if len(edges) else None, np.arange(len(edges[1:])), edges[:-1], edges[1:]
    )


def _pattern_edges(trace: Trace, main: Array) -> Array:
    host = trace.host
    is_operator = trace.host_kind == Host.OPERATOR
    rows = np.flatnonzero(main & is_operator)
    rows = rows[host.enclosing(host.parent[rows], is_operator) < 0]
    if len(rows):
        names, start, end = host.name[rows], host.start[rows], host.end[rows]
    elif len(trace.gpu):
        rows = np.flatnonzero(trace.gpu.stream == np.bincount(trace.gpu.stream).argmax())
        names, end = trace.gpu.name[rows], trace.gpu.end[rows]
        start = np.maximum.accumulate(trace.gpu_launch_time[rows])
    else:
        return np.zeros(0)
    edges = find_repeats(names)
    if not len(edges):
        return np.zeros(0)
    # Nothing marks the end of the last iteration, so assume the usual pause after it.
    pause = np.median(start[edges[1:-1]] - end[edges[1:-1] - 1])
    return np.append(start[edges[:-1]], max(end[edges[-1] - 1] + pause, start[edges[-1] - 1]))


def _optimizer_edges(trace: Trace, main: Array) -> Array:
    rows = np.flatnonzero(main & trace.host_named(r"^Optimizer\.step#"))
    # With several optimizers, the one that runs last ends the step.
    return np.asarray(trace.host.end[rows[np.isin(trace.host.name[rows], trace.host.name[rows[-1:]])]])
