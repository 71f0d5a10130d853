"""One rank's lanes on the common clock. A trace too large for a page keeps its longest events."""

from functools import partial

import numpy as np

from profile_analysis.cross_rank.alignment import Cohort
from profile_analysis.export.document import Document
from profile_analysis.model.calls import Events, pick
from profile_analysis.model.frames import Stack, user_line
from profile_analysis.model.trace import DATA_LOADER, HOST_COLLECTIVE, STEP_MARKER, Host, Work
from profile_analysis.model.waits import Wait, wait_of, worker_idles
from profile_analysis.per_rank.rank import RankProfile
from profile_analysis.per_rank.request_lanes import request_lanes
from profile_analysis.per_rank.stacks import ThreadStacks
from profile_analysis.per_rank.trace_memory import allocator_calls
from profile_analysis.readers.otlp import Requests
from profile_analysis.report.flames import trace_flames
from profile_analysis.report.packing import Strings, downsample, largest, listed
from profile_analysis.support.kernel_names import short_name
from rankwatch._internal.model.columns import Array

# In the order of `Work`, and of `Host`.
_GPU_COLOURS = ("compute", "comm", "copy", "copy")
_HOST_COLOURS = ("operator", "annotation", "runtime")
# A span's `colour` is an index into this.
COLOURS = (*_GPU_COLOURS, *_HOST_COLOURS, "input", "malloc", "step", "outlier", "request")
_OPERATOR, _ANNOTATION, _INPUT, _MALLOC, _STEP, _OUTLIER, _REQUEST = map(
    COLOURS.index, ("operator", "annotation", "input", "malloc", "step", "outlier", "request")
)
_WAITS: dict[Wait | None, tuple[str, int]] = {
    Wait.LOADER: ("waits for the data loader", _INPUT),
    Wait.COLLECTIVE: ("waits in a collective", Work.COMM),
}
# Deeper calls are an operator's internals.
_MAX_HOST_DEPTH = 6
_MAX_LANES_OF_A_KIND = 8
_MAX_REQUEST_LANES = 4
_CURVE_POINTS = 4000
_UNITS = ("bytes_per_s", "bytes", "ratio", "hz", "w", "c")


class RankTimeline:
    def __init__(self, cohort: Cohort, profile: RankProfile, budget: int, strings: Strings) -> None:
        self._profile, self._trace, self._budget, self._strings = profile, profile.trace, budget, strings
        self._common = partial(cohort.common_us, profile, cohort.origin_ns)
        self._thinned = False

    def document(self, flames: list[Document], requests: Requests) -> Document:
        """Return the lanes, and append to `flames` the flame graphs that the rank's stacks refer to."""
        stacks, python = [], []
        for thread, flame, number in trace_flames(self._profile, self._budget // 8, self._strings):
            stacks.append({"flame": len(flames)} | self._stacks(thread, number))
            flames.append(flame)
            python += self._python(thread, len(stacks) - 1)
        extent = self._trace.extent
        return {
            "label": self._profile.label,
            "extent": listed(self._common(np.append(extent.start, extent.end))),
            "lanes": [
                *self._requests(requests),
                *self._steps(),
                *python,
                *self._streams(),
                *self._mallocs(),
                *self._curves(),
                *self._threads(),
            ],
            "stacks": stacks,
            "gaps": [
                listed(self._common(np.array([gap.start_us, gap.start_us + gap.duration_us])))
                for gap in self._profile.gaps
            ],
            "thinned": self._thinned,
        }

    def _spans(self, label: str, start: Array, end: Array, names: list[int], colour: Array) -> Document:
        return {
            "label": label,
            "start": listed(self._common(start)),
            "length": listed(end - start),
            "name": names,
            "colour": listed(colour),
        }

    def _events(self, label: str, events: Events, rows: Array, names: list[str], colour: Array) -> Document:
        numbers = self._strings.numbers(names, events.name[rows])
        return self._spans(label, events.start[rows], events.end[rows], numbers, colour)

    def _keep(self, durations: Array, budget: int) -> Array:
        self._thinned |= len(durations) > budget
        return largest(durations, budget)

    def _requests(self, requests: Requests) -> list[Document]:
        lanes, left_out = request_lanes(requests.traces, self._trace, _MAX_REQUEST_LANES, self._budget // 8)
        self._thinned |= left_out
        documents = []
        for spans in lanes:
            start, end = np.array([(span.start_us, span.end_us) for span in spans]).T
            names = [self._strings.number(span.node.name) for span in spans]
            colour = np.array([_OUTLIER if s.node.error else _REQUEST if s.local else _STEP for s in spans])
            notes = [self._strings.number(f"{s.node.service}, trace {s.trace_id.hex()}") for s in spans]
            lane = self._spans("Requests", start, end, names, colour)
            documents.append(lane | {"depth": [span.row for span in spans], "note": notes})
        return documents

    def _steps(self) -> list[Document]:
        steps = self._profile.steps
        colour = np.full(len(steps), _STEP)
        colour[list(self._profile.outliers)] = _OUTLIER
        kept = self._keep(steps.duration, self._budget // 8)
        names = [self._strings.number(f"step {number}") for number in steps.number[kept].tolist()]
        lane = self._spans("Steps", steps.start[kept], steps.end[kept], names, colour[kept])
        return [lane] if len(steps) else []

    def _busiest(self, track: Array, durations: Array) -> list[int]:
        used, inverse = np.unique(track, return_inverse=True)
        self._thinned |= len(used) > _MAX_LANES_OF_A_KIND
        return listed(used[largest(np.bincount(inverse, durations), _MAX_LANES_OF_A_KIND)])

    def _streams(self) -> list[Document]:
        trace, gpu, lanes = self._trace, self._trace.gpu, []
        kept = self._keep(gpu.duration, self._budget // 3)
        several = len(np.unique(gpu.device)) > 1
        short = [short_name(name) for name in trace.names]
        for stream in sorted(self._busiest(gpu.stream, gpu.duration), key=lambda s: trace.tracks[s].zfill(9)):
            mine = gpu.stream == stream
            rows = np.flatnonzero(mine & kept)
            label = f"GPU{f' {gpu.device[mine][0]}' * several} stream {trace.tracks[stream]}"
            lane = self._events(label, gpu, rows, short, gpu.work[rows])
            operator = pick(trace.host.name, trace.gpu_operator[rows], -1)
            lane["detail"] = self._strings.numbers([*trace.names, ""], operator)
            if (left := mine & ~kept).any():
                # Events that were left out are still drawn, as the share of each moment that they fill.
                edges = np.linspace(gpu.start[0], gpu.end.max(), _CURVE_POINTS)
                filled = gpu.cover(left).within(edges[:-1], edges[1:]) / max(edges[1] - edges[0], 1e-3)
                colour = int(np.bincount(gpu.work[left], gpu.duration[left]).argmax())
                extent = listed(self._common(edges[[0, -1]]))
                lane["rest"] = {"extent": extent, "filled": listed(filled), "colour": colour}
            lanes.append(lane)
        return lanes

    def _mallocs(self) -> list[Document]:
        host, rows = self._trace.host, allocator_calls(self._trace)
        rows = rows[self._keep(host.duration[rows], self._budget // 8)]
        lane = self._events("cudaMalloc", host, rows, self._trace.names, np.full(len(rows), _MALLOC))
        return [lane] if len(rows) else []

    def _threads(self) -> list[Document]:
        trace, host = self._trace, self._trace.host
        markers = trace.host_named(STEP_MARKER)
        depth = host.depth - (host.enclosing(host.parent, markers) >= 0)
        rows = np.flatnonzero(~markers & (depth < _MAX_HOST_DEPTH))
        rows = rows[self._keep(host.duration[rows], self._budget // 2)]
        colour = np.where(trace.host_named(DATA_LOADER), _INPUT, _OPERATOR + trace.host_kind - Host.OPERATOR)
        colour[trace.host_named(HOST_COLLECTIVE)] = Work.COMM
        lanes = []
        busiest = self._busiest(host.thread[rows], host.duration[rows])
        for thread in sorted(busiest, key=lambda thread: thread != trace.main_thread):
            mine = rows[host.thread[rows] == thread]
            label = "Main thread" if thread == trace.main_thread else f"Thread {trace.tracks[thread]}"
            lane = self._events(label, host, mine, trace.names, colour[mine])
            lanes.append(lane | {"depth": listed(depth[mine]), "host": self._profile.activity.on_gpu})
        return lanes

    def _curves(self) -> list[Document]:
        lanes = []
        for pool in self._profile.pools:
            curves = [("allocated", pool.allocated), ("reserved", pool.reserved)]
            lines = [self._line(name, pool.time, values) for name, values in curves if values is not None]
            lanes.append({"label": f"Memory, {pool.device}", "unit": "bytes", "lines": lines})
        by_name: dict[str, list[Document]] = {}
        for series in self._profile.series:
            times, values = self._profile.during_trace(series)
            if len(times):
                by_name.setdefault(series.name, []).append(self._line(series.label, times, values))
        return lanes + [_series_lane(name, lines[:_MAX_LANES_OF_A_KIND]) for name, lines in by_name.items()]

    def _line(self, label: str, times: Array, values: Array) -> Document:
        rows = downsample(values, min(_CURVE_POINTS, self._budget // 8))
        return {"label": label, "time": listed(self._common(times[rows])), "value": listed(values[rows], 6)}

    def _python(self, thread: ThreadStacks, index: int) -> list[Document]:
        """Return a lane with the user's line at each moment, for a main thread whose stacks are spans."""
        spans = self._profile.stacks.spans.get(thread.thread)
        if not spans or not (spans.is_main or thread.thread == self._trace.main_thread):
            return []
        used, stack = np.unique(spans.stack, return_inverse=True)
        styles = [self._name_and_colour(spans.stacks[number]) for number in used.tolist()]
        name, colour = np.array(styles)[stack].T
        colour = np.where((colour == _ANNOTATION) & spans.is_waiting, _STEP, colour)
        start, end = thread.calls.start, thread.calls.end
        first = np.flatnonzero(np.append(True, np.diff(name) | np.diff(colour) | (start[1:] > end[:-1])))
        start, end = start[first], end[np.append(first[1:], len(end)) - 1]
        kept = self._keep(end - start, self._budget // 16)
        label = f"Python, {thread.name}" if spans.is_worker else "Python"
        lane = self._spans(label, start[kept], end[kept], listed(name[first][kept]), colour[first][kept])
        return [lane | {"thread": index}]

    def _name_and_colour(self, stack: Stack) -> tuple[int, int]:
        name, colour = _WAITS.get(wait_of(stack), (user_line(stack), _ANNOTATION))
        return self._strings.number("idle" if worker_idles(stack) else name), colour

    def _stacks(self, thread: ThreadStacks, number: Array) -> Document:
        """Return a thread's stack between each two edges: exact if that fits the budget, else sampled."""
        calls, rows = thread.calls, thread.rows
        edges = np.unique(np.append(calls.start[rows], calls.end[rows]))
        if len(edges) > self._budget // 3:
            edges = np.linspace(edges[0], edges[-1], self._budget // 3)
        middles = (edges[:-1] + edges[1:]) / 2
        # A thread's rows are consecutive.
        nodes = number[pick(thread.nodes, calls.at(thread.thread, middles) - rows[0], 0)]
        changes = np.diff(nodes, prepend=-1) != 0
        edges = np.append(edges[:-1][changes], edges[-1])
        return {"edges": listed(self._common(edges)), "node": listed(nodes[changes])}


def _series_lane(name: str, lines: list[Document]) -> Document:
    """Return a lane of curves. The end of the series' name gives the unit."""
    unit = next((unit for unit in _UNITS if name.endswith(f"_{unit}")), "")
    label = name.removesuffix(f"_{unit}").replace("_", " ").capitalize().replace("Gpu", "GPU")
    return {"label": label, "unit": unit, "lines": lines}
