"""Counts one partition's spans into windows. It has no I/O, and no clock but the times that it is given.

A span's window depends only on its message, and a window is always sent whole. So reading
messages again, after a crash or a rebalance, gives the same windows again and never adds to them.
"""

import heapq
from collections import Counter
from dataclasses import dataclass, field

from rankwatch._internal.spans.messages import FORMAT_VERSION, WINDOW_NS, decode_group
from rankwatch._internal.spans.tallies import Tally, settle
from rankwatch._internal.spans.trees import SpanNode, arrange, nodes_of
from rankwatch.v1.services_pb2 import ServiceWindow

_S = 10**9
# A span that arrives more than this after its end, or whose clock is ahead, is counted at its arrival time.
_LATENESS_NS = 60 * _S
# How far the clocks of two gateways, or of a gateway and a service, may differ without effect.
_SKEW_NS = 30 * _S
# How long a trace waits for more spans. SDKs export every 5 s, so another process's spans can be that late.
_WITH_ROOT_NS = 6 * _S
# The wait without a root span: the caller's spans may still come, or the caller may not report to us.
_WITH_REQUEST_NS = 15 * _S
# A span is sent when it ends, so the first stages of a long generation come long before their request.
_MAX_WAIT_NS = 120 * _S
# For a whole process: about 250 MB of waiting spans, and 150 MB of ids for detecting repeats.
MAX_WAITING_SPANS = 200_000
MAX_REMEMBERED_SPANS = 2_000_000
_MAX_TRACE_SPANS = 10_000
_MAX_SERVICES = 200


@dataclass(slots=True)
class _Trace:
    first_offset: int
    first_ns: int
    wait_ns: int = _MAX_WAIT_NS
    due_ns: int = 0
    nodes: list[SpanNode] = field(default_factory=list)


@dataclass(slots=True)
class _Window:
    # The offset of the oldest message of any trace that has a span in this window.
    first_offset: int
    tallies: dict[str, Tally] = field(default_factory=dict)
    span_keys: list[int] = field(default_factory=list)


class SpanCounter:
    """Counts durations as spans arrive. Once a trace is quiet it is settled: requests and own times count."""

    def __init__(self, source: str, share_ratio: float = 1.0) -> None:
        """`share_ratio` is this counter's share of the process's limits on spans in memory."""
        self._source = source
        self._max_waiting = MAX_WAITING_SPANS * share_ratio
        self._max_remembered = MAX_REMEMBERED_SPANS * share_ratio
        self._windows: dict[int, _Window] = {}
        self._traces: dict[bytes, _Trace] = {}
        self._deadlines: list[tuple[int, bytes]] = []
        self._waiting = 0
        self._seen: set[int] = set()
        self._changed: set[Tally] = set()
        self._readings: list[ServiceWindow] = []
        self._closed_before_ns = 0
        self._next_offset = 0
        # The latest time at which a gateway received any of the messages so far.
        self.clock_ns = 0
        self.outcomes: Counter[str] = Counter()

    def take(self, offset: int, data: bytes, now_ns: int) -> None:
        """Count a message, or raise `FormatError`. `now_ns` only caps the time of a gateway that is ahead."""
        self._next_offset = offset + 1
        group = decode_group(data)
        arrived_ns = min(group.received_utc_ns, now_ns + _SKEW_NS)
        if arrived_ns < self.clock_ns - _SKEW_NS:
            arrived_ns = self.clock_ns
        elif arrived_ns > self.clock_ns:
            self.clock_ns = arrived_ns
            self.settle_due(arrived_ns)
        if group.readings:
            window = ServiceWindow(format_version=FORMAT_VERSION, service=group.origins[0].service)
            window.readings.extend(group.readings)
            self._readings.append(window)
        if not (nodes := nodes_of(group)):
            return
        trace_id = group.trace_id
        trace = self._traces.get(trace_id) or _Trace(offset, self.clock_ns)
        held = len(trace.nodes)
        for node in nodes:
            if self._count(trace_id, trace, node, arrived_ns):
                trace.nodes.append(node)
                if not node.parent_id:
                    trace.wait_ns = _WITH_ROOT_NS
                elif trace.wait_ns > _WITH_REQUEST_NS and node.may_be_request:
                    trace.wait_ns = _WITH_REQUEST_NS
        if added := len(trace.nodes) - held:
            self._waiting += added
            self.outcomes["processed"] += added
            self._hold(trace_id, trace)

    def _count(self, trace_id: bytes, trace: _Trace, node: SpanNode, arrived_ns: int) -> bool:
        key = hash((trace_id, node.id, node.start_ns))
        if key in self._seen:
            self.outcomes["repeated"] += 1
            return False
        if late := not arrived_ns - _LATENESS_NS <= node.end_ns <= arrived_ns + _SKEW_NS:
            node.counted_ns = arrived_ns
        start_ns = node.counted_ns - node.counted_ns % WINDOW_NS
        if (window := self._windows.get(start_ns)) is None:
            window = self._windows[start_ns] = _Window(trace.first_offset)
        if (tally := window.tallies.get(node.service)) is None:
            if len(window.tallies) >= _MAX_SERVICES:
                self.outcomes["dropped"] += 1
                return False
            tally = window.tallies[node.service] = Tally(node.service, start_ns)
        window.first_offset = min(window.first_offset, trace.first_offset)
        window.span_keys.append(key)
        self._seen.add(key)
        tally.count_span(node)
        self._changed.add(tally)
        if late:
            tally.late += 1
            self.outcomes["late"] += 1
        return True

    def _hold(self, trace_id: bytes, trace: _Trace) -> None:
        self._traces[trace_id] = trace
        due_ns = min(self.clock_ns + trace.wait_ns, trace.first_ns + _MAX_WAIT_NS)
        if due_ns != trace.due_ns:
            trace.due_ns = due_ns
            heapq.heappush(self._deadlines, (due_ns, trace_id))
        if len(trace.nodes) >= _MAX_TRACE_SPANS:
            self._settle(trace_id)
        while self._waiting > self._max_waiting:
            self.settle_due(self._deadlines[0][0])
        if len(self._deadlines) > 2 * len(self._traces) + _MAX_TRACE_SPANS:
            self._deadlines = sorted((each.due_ns, key) for key, each in self._traces.items())
        while len(self._seen) > self._max_remembered:
            self._forget(self._windows[min(at for at, each in self._windows.items() if each.span_keys)])

    def settle_due(self, clock_ns: int) -> None:
        """Settle the traces that have gone quiet by this time on the gateways' clock."""
        while self._deadlines and self._deadlines[0][0] <= clock_ns:
            due_ns, trace_id = heapq.heappop(self._deadlines)
            if (trace := self._traces.get(trace_id)) and trace.due_ns == due_ns:
                self._settle(trace_id)

    def settle_all(self) -> None:
        """Settle every trace, for when no more spans will come."""
        self.settle_due(self.clock_ns + _MAX_WAIT_NS)

    def _settle(self, trace_id: bytes) -> None:
        nodes = self._traces.pop(trace_id).nodes
        self._waiting -= len(nodes)
        tallies = {
            node: self._windows[node.counted_ns - node.counted_ns % WINDOW_NS].tallies[node.service]
            for node in nodes
        }
        self._changed.update(tallies.values())
        self.outcomes["orphaned"] += settle(trace_id, arrange(nodes), tallies.__getitem__)

    def _forget(self, window: _Window) -> None:
        self._seen.difference_update(window.span_keys)
        window.span_keys = []

    def results(self) -> list[ServiceWindow]:
        """Return what has changed. Store it in order, before the next call or a commit of `resume_offset`."""
        results, self._readings = self._readings, []
        for tally in sorted(self._changed, key=lambda tally: tally.start_ns):
            window = tally.message()
            window.source, window.closed_before_ns = self._source, self._closed_before_ns
            window.waterfalls.extend(tally.take_waterfalls())
            results.append(window)
        self._changed.clear()
        # No span can fall into a window that ends before this.
        reach_ns = self.clock_ns - _SKEW_NS - _LATENESS_NS
        for start_ns, each in sorted(self._windows.items()):
            if start_ns + WINDOW_NS > reach_ns or any(t.settled < t.counted for t in each.tallies.values()):
                break
            self._forget(self._windows.pop(start_ns))
            self._closed_before_ns = start_ns + WINDOW_NS
        return results

    @property
    def resume_offset(self) -> int:
        """The offset from which the next owner must read, to rebuild all windows that can still change."""
        return min((window.first_offset for window in self._windows.values()), default=self._next_offset)
