"""What evaluating a job and a node have in common: the reorder buffer, incidents and checkpoints."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from rankwatch._internal.model.thresholds import Thresholds
from rankwatch.anomalies import Anomaly
from rankwatch.v1.events_pb2 import Batch
from rankwatch.v1.summary_pb2 import Summary
from stream_processors.engine.detectors import gpu_faults
from stream_processors.engine.evaluators.checkpoints import Checkpoint
from stream_processors.engine.ingest.reorder_buffer import ReorderBuffer
from stream_processors.engine.results.incidents import Context, Incidents

Result: TypeAlias = Anomaly | Summary


class Evaluator(ABC):
    """Evaluates the batches of one key, one boundary at a time. Only `Engine` and `offline` call it."""

    def __init__(self, thresholds: Thresholds, epoch_ns: int, period_s: float = 0) -> None:
        self.thresholds = thresholds
        self.epoch_ns = epoch_ns
        self.buffer = ReorderBuffer(thresholds, period_s)
        self.incidents = Incidents(thresholds)
        self.faults = gpu_faults.GpuFaults()
        # The last boundary that was evaluated. After a restore, earlier ones only rebuild the state.
        self.evaluated_ns = 0
        self.expired = False
        # Whether the engine has so many jobs that healthy ones are evaluated less often.
        self.overloaded = False

    @property
    def now(self) -> float:
        """The last boundary that was evaluated, in job time."""
        return (self.evaluated_ns - self.epoch_ns) / 1e9

    def run(self, *, flush: bool = False) -> Iterator[Result]:
        """Evaluate every boundary that the watermark has passed, or with `flush` all of them."""
        for boundary, batches in self._due(flush=flush):
            if boundary <= self.evaluated_ns:
                self._refill(boundary, batches)
            else:
                before, self.evaluated_ns = self.evaluated_ns, boundary
                yield from self._evaluate(before, batches)

    def _due(self, *, flush: bool) -> Iterator[tuple[int, list[Batch]]]:
        return self.buffer.due(flush=flush)

    def admit(self, batch: Batch) -> None:  # noqa: B027
        """Raise `LimitError` if the batch would take this key past a limit."""

    def context(self, now_ns: int) -> Context:
        """Return what the records made at this time share."""
        return Context(now_ns, self.epoch_ns)

    def _device_faults(self, batches: Sequence[Batch], context: Context) -> Iterator[Anomaly]:
        opened = self.incidents.open_subjects(gpu_faults.NAME)
        if opened or any(batch.device_events for batch in batches):
            verdict = self.faults.evaluate(batches, context.now, self.epoch_ns, opened)
            yield from self.incidents.apply(gpu_faults.NAME, verdict, context)

    @abstractmethod
    def _refill(self, boundary_ns: int, batches: Sequence[Batch]) -> None:
        """Rebuild the state from batches that a checkpoint already covers."""

    @abstractmethod
    def _evaluate(self, before_ns: int, batches: Sequence[Batch]) -> Iterator[Result]:
        """Evaluate the batches of the boundary `evaluated_ns`. The boundary before was `before_ns`."""

    @abstractmethod
    def on_no_data(self, silent_ns: int) -> Iterator[Result]:
        """Handle the fact that no batch has arrived for this long."""

    @abstractmethod
    def finish(self, *, recording_ended: bool) -> Iterator[Result]:
        """Evaluate what is left when a recording ends."""

    @abstractmethod
    def replay_span_ns(self) -> int:
        """Return how much event time a replay needs to rebuild the state."""

    def save(self) -> Checkpoint:
        buffer, incidents = self.buffer, self.incidents.save()
        return Checkpoint(
            self.epoch_ns,
            self.evaluated_ns,
            buffer.last_arrival_ns,
            buffer.deliveries,
            incidents,
            self.faults,
        )

    def load(self, saved: Checkpoint) -> None:
        self.evaluated_ns = self.buffer.restored_ns = saved.evaluated_ns
        self.buffer.last_arrival_ns, self.buffer.deliveries = saved.last_arrival_ns, saved.deliveries
        self.incidents.load(saved.incidents)
        self.faults = saved.faults


def crossed(before_ns: int, now_ns: int, every_s: int) -> bool:
    """Tell whether a multiple of a period lies between two boundaries."""
    return now_ns // (every_s * 10**9) > before_ns // (every_s * 10**9)
