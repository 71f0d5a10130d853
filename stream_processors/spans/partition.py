"""A `SpanCounter` in a live process: with a clock, metrics and a log."""

import logging
import time

from prometheus_client import Counter

from rankwatch.errors import FormatError
from rankwatch.v1.services_pb2 import ServiceWindow
from sinks.base import SinkOf
from stream_processors.spans.counting import SpanCounter

_log = logging.getLogger(__name__)

FLUSH_S = 1.0


class SpanPartition:
    """Counts one partition's spans, and sends the windows to a sink."""

    def __init__(self, source: str, sink: SinkOf[ServiceWindow], outcomes: Counter, share: float = 1) -> None:
        self.counter = SpanCounter(source, share)
        self._sink = sink
        self._outcomes = outcomes
        self.unsent: list[ServiceWindow] = []
        self._clock_set_ns = time.monotonic_ns()

    def take(self, offset: int, data: bytes) -> None:
        """Count a message, or skip it if it cannot be read."""
        clock_ns = self.counter.clock_ns
        try:
            self.counter.take(offset, data, time.time_ns())
        except FormatError as error:
            _log.warning("Skipped offset %d of the spans: %s.", offset, error)
            self._outcomes.labels("unreadable").inc()
        if self.counter.clock_ns != clock_ns:
            self._clock_set_ns = time.monotonic_ns()

    async def flush(self, *, caught_up: bool) -> None:
        """Send what has changed, after whatever the last flush could not send."""
        if self.unsent:
            await self._sink.write(self.unsent)
        # Silence counts as time passing only when there is nothing left to read.
        if caught_up:
            self.counter.settle_due(self.counter.clock_ns + time.monotonic_ns() - self._clock_set_ns)
        for outcome, count in self.counter.outcomes.items():
            self._outcomes.labels(outcome).inc(count)
        self.counter.outcomes.clear()
        self.unsent = self.counter.results()
        await self._sink.write(self.unsent)
        self.unsent = []
