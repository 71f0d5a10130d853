"""Evaluates a node's own batches: faults on GPUs that no job uses, and the state of its devices."""

from collections.abc import Iterator, Sequence

from rankwatch._internal.model.batches import NODE_BATCH_PERIOD_S
from rankwatch._internal.model.thresholds import Thresholds
from rankwatch.anomalies import Reason
from rankwatch.v1.events_pb2 import Batch
from stream_processors.engine.evaluators.base import Evaluator, Result, crossed
from stream_processors.engine.results import summaries


class NodeEvaluator(Evaluator):
    def __init__(self, thresholds: Thresholds, epoch_ns: int) -> None:
        super().__init__(thresholds, epoch_ns, NODE_BATCH_PERIOD_S)
        self.buffer.complete = True
        # The newest batch for each set of samples since the last summary. Only these are decoded.
        self._sampled: dict[tuple[bytes, bytes], Batch] = {}
        self._refilled_ns = 0

    def _refill(self, boundary_ns: int, batches: Sequence[Batch]) -> None:
        self._keep_samples(batches)
        if crossed(self._refilled_ns, boundary_ns, summaries.DETAIL_EVERY_S):
            self._sampled.clear()
        self._refilled_ns = boundary_ns

    def _keep_samples(self, batches: Sequence[Batch]) -> None:
        for batch in batches:
            choice = batch.device_samples.subject, batch.device_samples.measure
            self._sampled.pop(choice, None)
            self._sampled[choice] = batch

    def _evaluate(self, before_ns: int, batches: Sequence[Batch]) -> Iterator[Result]:
        self._keep_samples(batches)
        context = self.context(self.evaluated_ns)
        yield from self._device_faults(batches, context)
        yield from self.incidents.expire(context, self.thresholds.lost_after_s)
        if crossed(before_ns, self.evaluated_ns, summaries.DETAIL_EVERY_S):
            yield summaries.of_node(batches[-1], self._sampled.values(), self.evaluated_ns)
            self._sampled.clear()

    def on_no_data(self, silent_ns: int) -> Iterator[Result]:
        """Flush a silent node's buffer, because its last batch may hold the fault. Later, drop the node."""
        if silent_ns >= self.thresholds.silent_after_s * 1e9:
            yield from self.run(flush=True)
        if silent_ns >= self.thresholds.lost_after_s * 1e9:
            self.expired = True
            yield from self.incidents.close(Reason.DATA_LOST, self.context(self.evaluated_ns + silent_ns))

    def finish(self, *, recording_ended: bool) -> Iterator[Result]:
        return self.run(flush=True)

    def replay_span_ns(self) -> int:
        """Return the span of one summary, and of the one before to show where that began."""
        return 2 * summaries.DETAIL_EVERY_S * 10**9
