"""The Prometheus series that come straight from a node's own batches, and not from the engine's results."""

from dataclasses import dataclass, field

from rankwatch._internal.metrics import pipeline as metrics
from rankwatch.v1.events_pb2 import Batch
from sinks.prometheus.exposition import Exposition, labels_of

# Long enough for someone to see the alert about a silent agent. After that, the node counts as retired.
KEEP_SILENT_NODES_S = 6 * 3600
# GPUs times Xid codes, with room to spare. It stops a node from creating any number of series.
_MAX_EVENT_SERIES = 256
_SPOOL = (metrics.SPOOL_BATCHES, metrics.SPOOL_BYTES, metrics.SPOOL_LIMIT, metrics.SPOOL_DROPPED)


@dataclass
class _Node:
    # The event time and the arrival time of the node's newest batch.
    event_ns: int
    arrived_ns: int
    spool: tuple[int, ...] = ()
    # For each device, kind and code: the count, and the time of the newest event counted.
    events: dict[tuple[str, str, str], tuple[int, int]] = field(default_factory=dict)


class NodeSeries:
    """The series stay while a node is silent. With `save` and `load` they also survive a restart."""

    def __init__(self) -> None:
        self._nodes: dict[str, _Node] = {}

    def add(self, batch: Batch, received_ns: int) -> None:
        """Take in a batch that has no job. A repeat changes nothing."""
        event_ns = min(batch.end_ns + batch.clock.utc_offset_ns, received_ns)
        node = self._nodes.get(batch.node) or self._nodes.setdefault(batch.node, _Node(event_ns, received_ns))
        node.arrived_ns = max(node.arrived_ns, received_ns)
        if event_ns >= node.event_ns:
            node.event_ns = event_ns
            if batch.HasField("spool"):
                spool = batch.spool
                node.spool = spool.batches, spool.size_bytes, spool.limit_bytes, spool.dropped_batches
        if batch.device_events:
            _count_events(node, batch)

    def expire(self, now_ns: int) -> None:
        oldest_ns = now_ns - KEEP_SILENT_NODES_S * 10**9
        self._nodes = {name: node for name, node in self._nodes.items() if node.arrived_ns > oldest_ns}

    def expose(self, page: Exposition, now_ns: int) -> None:
        for name, node in self._nodes.items():
            labels = labels_of(metrics.NODE_DATA_AGE, name)
            page.add(metrics.NODE_DATA_AGE, labels, max(0, now_ns - node.event_ns) // 10**6 / 1000)
            for metric, value in zip(_SPOOL, node.spool, strict=False):
                page.add(metric, labels, value)
            for series, (count, _) in node.events.items():
                page.add(metrics.DEVICE_EVENTS, labels_of(metrics.DEVICE_EVENTS, name, *series), count)

    def save(self) -> dict[str, tuple[int, int]]:
        """Return each node's times. The counters start again at zero, which Prometheus allows."""
        return {name: (node.event_ns, node.arrived_ns) for name, node in self._nodes.items()}

    def load(self, saved: dict[str, tuple[int, int]]) -> None:
        self._nodes = {name: _Node(*times) for name, times in saved.items()}


def _count_events(node: _Node, batch: Batch) -> None:
    counted = dict(node.events)
    for event in batch.device_events:
        series = event.device_id, event.kind, str(event.code) if event.kind == "xid" else ""
        time_ns = event.time_ns + batch.clock.utc_offset_ns
        has_room = series in node.events or len(node.events) < _MAX_EVENT_SERIES
        if has_room and time_ns > counted.get(series, (0, 0))[1]:
            count, newest_ns = node.events.get(series, (0, 0))
            node.events[series] = count + 1, max(newest_ns, time_ns)
