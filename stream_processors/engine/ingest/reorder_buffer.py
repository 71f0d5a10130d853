"""Drops repeated batches, and puts the others in order of event time."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Set
from dataclasses import dataclass, field

from rankwatch._internal.model.thresholds import Thresholds
from rankwatch.v1.events_pb2 import Batch
from stream_processors.engine.support.state_codec import Saved

SECOND_NS = 1_000_000_000
MAX_REPLAY_NS = 300 * SECOND_NS
# No batch can be newer than its arrival, give or take the gateways' clocks.
_FUTURE_NS = 2 * SECOND_NS
# After an outage that cut off all its nodes, a job waits this long for each: agents back off for up to 10 s.
_RECONNECT_NS = 15 * SECOND_NS
# Past either limit, the oldest boundary is evaluated without the nodes that are behind.
_MAX_HELD_BOUNDARIES = 300
_MAX_HELD_BATCHES = 32_768
_MAX_RANGES = 64
# An agent starts a new stream each time it restarts, and its spool may still hold the ones before.
_MAX_STREAMS_PER_NODE = 8
# Longer than a spool is likely to hold back a repeat.
_FORGET_NODES_NS = 3600 * SECOND_NS


class Deliveries(Saved):
    """How the batches of one key arrived."""

    late: int = 0
    repeated: int = 0
    missing: int = 0


class _Ranges:
    """The sequence numbers seen on one stream, as sorted bounds of half-open ranges."""

    def __init__(self, first: int) -> None:
        self._first = first
        self._bounds = [first, first + 1]

    def add(self, number: int) -> int | None:
        """Note a number. Return how many more are missing now, which can be -1, or None for a repeat."""
        bounds = self._bounds
        skipped = number - bounds[-1]
        if not skipped:
            bounds[-1] += 1
            return 0
        at = bisect_right(bounds, number)
        if at % 2:
            return None
        joins_before = at > 0 and bounds[at - 1] == number
        joins_after = at < len(bounds) and bounds[at] == number + 1
        bounds[at - joins_before : at + joins_after] = [number] * (not joins_before) + [number + 1] * (
            not joins_after
        )
        if len(bounds) > 2 * _MAX_RANGES:
            del bounds[1:3]
        return skipped if skipped > 0 else -(number > self._first)


@dataclass(slots=True)
class _Node:
    streams: dict[int, _Ranges] = field(default_factory=dict)
    # The newest of its boundaries, its event times and its times of arrival.
    boundary: int = 0
    event_ns: int = 0
    received_ns: int = 0
    # On the clock `_uptime_ns`: until when the job waits for this node if it is behind.
    awaited_until_ns: int = 0
    # Batches that its stream has skipped, the event time before the first, and until when they are awaited.
    skipped: int = 0
    unbroken_ns: int = 0
    skipped_until_ns: int = 0


class ReorderBuffer:
    """Holds one key's batches until the watermark passes the boundary that they belong to.

    The watermark is the newest event time minus the allowed lateness. It also waits for nodes that are
    catching up.
    """

    def __init__(self, thresholds: Thresholds, period_s: float = 0) -> None:
        """`period_s` is the usual time between a node's batches, where that is longer than the interval."""
        self.deliveries = Deliveries()
        self.released_ns = 0
        self.last_arrival_ns = 0
        # Batches up to this time are replayed after a restore, and do not count as late or repeated.
        self.restored_ns = 0
        # True while all of the job's nodes are known. A boundary that all have passed is then released at
        # once.
        self.complete = False
        self._interval_ns = round(thresholds.interval_s * SECOND_NS)
        self._period_ns = max(self._interval_ns, round(period_s * SECOND_NS))
        self._lateness_ns = round(thresholds.lateness_s * SECOND_NS)
        self._silent_ns = round(thresholds.silent_after_s * SECOND_NS)
        self._newest_event_ns = 0
        self._pending: dict[int, list[Batch]] = {}
        self._held = 0
        # For each pending boundary, and those of the last minutes, when its first batch arrived.
        self._first_arrival: dict[int, int] = {}
        self._released: deque[int] = deque()
        self._arrived_ns = 0
        self._refill_done = False
        # An arrival clock that pauses during a total outage, so that the nodes' deadlines do not expire.
        self._uptime_ns = 0
        self._nodes: dict[str, _Node] = {}
        self._swept_ns = 0
        # How many nodes have each boundary as their newest.
        self._reached: dict[int, int] = {}
        # A batch up to this boundary may be on its way, although its node has sent a later one.
        self._gap_until_ns = 0
        self._laggards: list[_Node] = []

    def add(self, batch: Batch, received_ns: int) -> None:
        node = self._nodes.get(batch.node) or self._nodes.setdefault(batch.node, _Node())
        event_ns = min(batch.end_ns + batch.clock.utc_offset_ns, received_ns + _FUTURE_NS)
        boundary = max(-(-event_ns // self._interval_ns), 1) * self._interval_ns
        self._refill_done = self._refill_done or received_ns > self.last_arrival_ns
        if (missing := self._record_sequence(batch, node, boundary)) is None:
            return
        if received_ns > self._arrived_ns:
            self._pass_time(received_ns)
        if missing:
            self._await_skipped(node, missing)
        self._follow(node, event_ns, received_ns, boundary)
        if boundary <= self.released_ns:
            self.deliveries.late += self._refill_done
            boundary = self.released_ns + self._interval_ns
        if boundary not in self._pending:
            self._pending[boundary] = []
            self._first_arrival[boundary] = received_ns
        self._pending[boundary].append(batch)
        self._held += 1

    def _record_sequence(self, batch: Batch, node: _Node, boundary: int) -> int | None:
        """Return how many more of the node's batches are missing now, or None for a repeat."""
        if seen := node.streams.get(batch.stream_id):
            missing = seen.add(batch.sequence)
        else:
            node.streams[batch.stream_id], missing = _Ranges(batch.sequence), 0
            if len(node.streams) > _MAX_STREAMS_PER_NODE:
                del node.streams[next(iter(node.streams))]
        if missing is None:
            self.deliveries.repeated += self._refill_done
            return None
        if missing or not seen:
            self.deliveries.missing = max(0, self.deliveries.missing + missing * self._refill_done)
            self._gap_until_ns = max(self._gap_until_ns, boundary)
        return missing

    def _await_skipped(self, node: _Node, missing: int) -> None:
        # When Kafka comes back, newer sends can succeed after older ones expired. Those are sent again.
        if missing > 0 and (not node.skipped or self._uptime_ns > node.skipped_until_ns):
            node.skipped, node.unbroken_ns = 0, node.event_ns
            node.skipped_until_ns = max(node.awaited_until_ns, self._uptime_ns + self._lateness_ns)
        node.skipped = max(0, node.skipped + missing)

    def _pass_time(self, received_ns: int) -> None:
        gap_ns, self._arrived_ns = received_ns - self._arrived_ns, received_ns
        self.last_arrival_ns = max(self.last_arrival_ns, received_ns)
        if gap_ns > max(self._lateness_ns, 2 * self._period_ns):
            for node in self._nodes.values():
                if node.received_ns >= received_ns - gap_ns - self._lateness_ns:
                    node.awaited_until_ns = self._uptime_ns + _RECONNECT_NS
                    if self._uptime_ns <= node.skipped_until_ns:
                        node.skipped_until_ns = node.awaited_until_ns
        self._uptime_ns += min(gap_ns, self._period_ns)
        if self._uptime_ns - self._swept_ns > MAX_REPLAY_NS:
            self._swept_ns = self._uptime_ns
            self._forget_nodes(received_ns - _FORGET_NODES_NS)

    def _forget_nodes(self, before_ns: int) -> None:
        for name, node in list(self._nodes.items()):
            if 0 < node.received_ns < before_ns:
                self._leave(node.boundary)
                del self._nodes[name]

    def await_only(self, names: Set[str]) -> None:
        """Stop waiting for the other nodes, which the job has left, until they send again."""
        if sum(self._reached.values()) > len(names):
            for name, node in self._nodes.items():
                if name not in names and node.boundary <= self.released_ns:
                    self._leave(node.boundary)
                    node.boundary = node.awaited_until_ns = 0

    def _follow(self, node: _Node, event_ns: int, received_ns: int, boundary: int) -> None:
        self._newest_event_ns = max(self._newest_event_ns, event_ns)
        # A node that is far behind is either catching up with a backlog, or has a wrong clock.
        gains = event_ns - node.event_ns > 2 * (received_ns - node.received_ns)
        if gains or self._newest_event_ns - event_ns <= self._silent_ns:
            node.awaited_until_ns = max(node.awaited_until_ns, self._uptime_ns + self._lateness_ns)
        node.event_ns, node.received_ns = max(node.event_ns, event_ns), received_ns
        if boundary > node.boundary:
            self._leave(node.boundary)
            node.boundary = boundary
            self._reached[boundary] = self._reached.get(boundary, 0) + 1

    def _leave(self, boundary: int) -> None:
        if (count := self._reached.pop(boundary, 0)) > 1:
            self._reached[boundary] = count - 1

    def due(self, *, flush: bool = False) -> Iterator[tuple[int, list[Batch]]]:
        """Yield each boundary that the watermark has passed, with its batches in a fixed order."""
        while self._pending:
            boundary = min(self._pending)
            if not flush and not self._passed(boundary):
                return
            batches = self._pending.pop(boundary)
            self._held -= len(batches)
            batches.sort(
                key=lambda batch: (batch.node, batch.end_ns + batch.clock.utc_offset_ns, batch.sequence)
            )
            self.released_ns = boundary
            self._released.append(boundary)
            while self._released[0] < boundary - MAX_REPLAY_NS:
                del self._first_arrival[self._released.popleft()]
            yield boundary, batches

    def _passed(self, boundary: int) -> bool:
        if len(self._pending) > _MAX_HELD_BOUNDARIES or self._held > _MAX_HELD_BATCHES:
            return True
        if self._newest_event_ns - self._lateness_ns < boundary:
            return self.complete and self._gap_until_ns < boundary < min(self._reached, default=0)

        def behind(node: _Node) -> bool:
            if node.skipped and node.unbroken_ns < boundary and self._uptime_ns <= node.skipped_until_ns:
                return True
            return node.event_ns < boundary and self._uptime_ns <= node.awaited_until_ns

        # Check the nodes that were last behind first. That saves a pass over all nodes for every batch.
        while self._laggards and not behind(self._laggards[-1]):
            self._laggards.pop()
        self._laggards = self._laggards or list(filter(behind, self._nodes.values()))
        return not self._laggards

    def pending(self) -> Iterator[Batch]:
        for batches in self._pending.values():
            yield from batches

    def arrived_since(self, span_ns: int) -> int:
        """Return the earliest arrival among the batches held and those of the last span of event time."""
        arrivals = [self._first_arrival[boundary] for boundary in self._pending]
        for boundary in reversed(self._released):
            if boundary < self.released_ns - span_ns:
                break
            arrivals.append(self._first_arrival[boundary])
        return min(arrivals, default=self.last_arrival_ns)
