"""The requests that overlap a profiler trace, laid out so that no two spans cover each other."""

import bisect
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from profile_analysis.model.trace import Trace
from rankwatch._internal.spans.trees import SpanNode


class LaneSpan(NamedTuple):
    """A span with times on the profiler trace's clock."""

    trace_id: bytes
    node: SpanNode
    start_us: float
    end_us: float
    row: int
    # The span is from the profiled process, so the kernels and stacks drawn below it belong to it.
    local: bool


def _rows(trace_id: bytes, ordered: Sequence[SpanNode], trace: Trace, pids: set[int]) -> list[LaneSpan]:
    # Spans were shifted to their caller's clock. Undo that, because the profile uses its own host's clock.
    zero_ns = trace.origin_ns + next((node.shift_ns for node in ordered if node.origin.pid in pids), 0)
    row_end_ns: dict[int, int] = {}
    placed = []
    for node in sorted(ordered, key=lambda node: (node.depth, node.start_ns)):
        row = node.depth
        while row_end_ns.get(row, node.start_ns) > node.start_ns:
            row += 1
        row_end_ns[row] = node.end_ns
        times = (node.start_ns - zero_ns) / 1e3, (node.end_ns - zero_ns) / 1e3
        placed.append(LaneSpan(trace_id, node, *times, row, node.origin.pid in pids))
    return placed


def request_lanes(
    traces: Mapping[bytes, Sequence[SpanNode]], trace: Trace, max_lanes: int, max_spans: int
) -> tuple[list[list[LaneSpan]], bool]:
    """Pack requests into lanes, slowest first. Return the lanes, and whether any request did not fit."""
    # A main thread's id equals its PID. If any span has the profiled PID, keep only that process's requests.
    threads = {int(track) for track in trace.tracks if track.isdecimal()} - {0}
    pids = {node.origin.pid for ordered in traces.values() for node in ordered} & threads
    start_us, end_us = trace.extent.start[0], trace.extent.end[0]
    requests = []
    for trace_id, ordered in traces.items():
        if not pids or any(node.origin.pid in pids for node in ordered):
            spans = _rows(trace_id, ordered, trace, pids)
            extent = min(span.start_us for span in spans), max(span.end_us for span in spans)
            if extent[0] < end_us and extent[1] > start_us:
                requests.append((extent, spans))
    lanes: list[tuple[list[tuple[float, float]], list[LaneSpan]]] = []
    left_out = False
    for extent, spans in sorted(requests, key=lambda request: request[0][0] - request[0][1]):
        lane = next((lane for lane in lanes if _is_free(lane[0], extent)), None)
        if len(spans) > max_spans or (lane is None and len(lanes) >= max_lanes):
            left_out = True
            continue
        if lane is None:
            lanes.append(lane := ([], []))
        bisect.insort(lane[0], extent)
        lane[1].extend(spans)
        max_spans -= len(spans)
    return [sorted(spans, key=lambda span: span.start_us) for _, spans in lanes], left_out


def _is_free(taken: list[tuple[float, float]], extent: tuple[float, float]) -> bool:
    at = bisect.bisect(taken, extent)
    return (not at or taken[at - 1][1] <= extent[0]) and (at == len(taken) or extent[1] <= taken[at][0])
