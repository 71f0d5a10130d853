"""Which spans of time each node has reported on, and where its data has holes.

Times in the engine are float seconds. Node time is a node's monotonic clock, shifted once so that it starts
near job time. Job time is UTC minus the job's epoch. The clock fit maps node time to job time.
"""

import numpy as np

from rankwatch._internal.model.columns import Array
from rankwatch.v1.events_pb2 import Batch, CollectorState
from stream_processors.engine.support.arrays import widen

# Longer than any step that is still to be evaluated.
_HOLES_KEPT_S = 3600.0
# So that the warnings of a job fit in its summary.
_MAX_PROBLEM_LENGTH = 1024
_WORKING = (CollectorState.COLLECTOR_STATE_OK, CollectorState.COLLECTOR_STATE_UNSPECIFIED)


class Coverage:
    """Arrays by node."""

    def __init__(self, epoch_ns: int) -> None:
        self.epoch_ns = epoch_ns
        # Node time is (monotonic time + base) in seconds.
        self.base_ns: dict[int, int] = {}
        # Job time minus node time according to the node's clock pings, and the bound on its error.
        self.offset = np.zeros(0)
        self.error = np.zeros(0)
        # The end of the node's newest batch in node time, and when that batch was evaluated in job time.
        self.until = np.zeros(0)
        self.received = np.zeros(0)
        # Whether operations went unwatched in the node's newest batch.
        self.partial = np.zeros(0, bool)
        # Whether a capture was under way in it.
        self.disturbed = np.zeros(0, bool)
        self._newest: dict[str, Batch] = {}
        # Node, start and end of the spans that went unwatched, and of those that a capture disturbed.
        self._holes: list[tuple[int, float, float]] = []
        self._disturbances: list[tuple[int, float, float]] = []

    def grow(self, nodes: int) -> None:
        if nodes > len(self.until):
            self.offset = widen(self.offset, nodes, 0)
            self.error = widen(self.error, nodes)
            self.until = widen(self.until, nodes, -np.inf)
            self.received = widen(self.received, nodes, -np.inf)
            self.partial = widen(self.partial, nodes, False)
            self.disturbed = widen(self.disturbed, nodes, False)

    def is_stale(self, batch: Batch) -> bool:
        """Tell whether a later batch of this stream has already been evaluated."""
        newest = self._newest.get(batch.node)
        return newest is not None and newest.stream_id == batch.stream_id and newest.sequence > batch.sequence

    def add(self, batch: Batch, node: int, now: float) -> None:
        clock = batch.clock
        offset_ns = clock.utc_offset_ns - self.epoch_ns
        base_ns = self.base_ns.setdefault(node, offset_ns)
        start, end = (batch.start_ns + base_ns) / 1e9, (batch.end_ns + base_ns) / 1e9
        newest = self._newest.get(batch.node)
        if newest is None or batch.start_ns > newest.end_ns:
            self._holes.append((node, float(self.until[node]), start))
        partial = batch.partial or batch.dropped_events > 0
        if partial:
            self._holes.append((node, start, end))
        self.offset[node] = (offset_ns - base_ns) / 1e9
        self.error[node] = clock.error_ns / 1e9 if clock.HasField("error_ns") else np.nan
        self.until[node] = end
        self.received[node] = now
        self.partial[node] = partial
        self.disturbed[node] = disturbed = batch.disturbed
        if disturbed:
            self._disturbances.append((node, start, end))
        self._newest[batch.node] = batch

    def remove(self, node: int, name: str) -> None:
        """Stop reporting on a node that the job has left."""
        self.partial[node] = self.disturbed[node] = False
        self.base_ns.pop(node, None)
        self._newest.pop(name, None)

    def save(self) -> Array:
        """Return each node's offset and times as of its newest batch."""
        return np.array([self.offset, self.error, self.until, self.received])

    def load(self, saved: Array) -> None:
        """Restore the saved values of the nodes that have sent nothing since the checkpoint."""
        silent = np.isinf(self.received[: saved.shape[1]]).nonzero()[0]
        for values, before in zip((self.offset, self.error, self.until, self.received), saved, strict=True):
            values[silent] = before[silent]

    def covers(self, cuts: Array, shift: Array) -> Array:
        """Tell, by step and node, whether all of the step was watched. `shift` is job time less node time."""
        whole: Array = cuts[1:, None] <= (self.until + shift)[None, :] + 1e-3
        if self._holes:
            whole[_overlaps(self._holes, cuts, shift)] = False
        if self._disturbances:
            # Every rank waits for the one that is being profiled.
            whole[_overlaps(self._disturbances, cuts, shift)[0]] = False
        return whole

    def forget(self, before: float, now: float, shift: Array) -> None:
        """Drop the holes that no step still to come can overlap."""
        before = max(before, now - _HOLES_KEPT_S)
        for spans in (self._holes, self._disturbances):
            spans[:] = [span for span in spans if span[2] + shift[span[0]] > before]

    def problems(self) -> dict[str, list[str]]:
        """Return the nodes on which each collector lacks something, by its message."""
        found: dict[str, list[str]] = {}
        for node, batch in self._newest.items():
            for health in batch.collectors:
                if health.state not in _WORKING:
                    found.setdefault(f"{health.name}: {health.detail}"[:_MAX_PROBLEM_LENGTH], []).append(node)
        return found


def _overlaps(spans: list[tuple[int, float, float]], cuts: Array, shift: Array) -> tuple[Array, Array]:
    """Return the step and the node of each overlap between a step and a span."""
    node, start, end = np.array(spans).T
    node = node.astype(np.int64)
    step, span = np.nonzero((cuts[:-1, None] < end + shift[node]) & (cuts[1:, None] > start + shift[node]))
    return step, node[span]
