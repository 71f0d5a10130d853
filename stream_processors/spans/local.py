"""Counting spans in the process that receives them, as `up` does without Kafka."""

import asyncio
import contextlib
import logging
import secrets
from collections import deque
from collections.abc import AsyncGenerator, Sequence

from prometheus_client import CollectorRegistry

from rankwatch._internal.metrics import services as metrics
from rankwatch.v1.services_pb2 import ServiceWindow, SpanGroup
from sinks.base import SinkOf
from stream_processors.spans.partition import FLUSH_S, SpanPartition

_log = logging.getLogger(__name__)

# For captures, which look for the requests of their own minutes: about 400,000 spans.
_MAX_RECENT_BYTES = 32 << 20
_MAX_RECENT_NS = 3600 * 10**9
# The messages to count before other tasks may run: about 10 ms of work.
_AT_A_TIME = 200


class LocalSpans:
    """The gateway's store for spans. It keeps no journal: a crash loses what had not been flushed."""

    def __init__(self, sink: SinkOf[ServiceWindow], registry: CollectorRegistry) -> None:
        # Each run needs a new source name, because it cannot count the last run's spans again.
        source = f"up-{secrets.token_hex(4)}"
        self._partition = SpanPartition(source, sink, metrics.PROCESSOR_SPANS.counter(registry))
        self._problem: OSError | None = None
        self._recent: deque[tuple[int, bytes]] = deque()
        self._recent_bytes = 0

    async def store(self, groups: Sequence[SpanGroup]) -> None:
        if self._problem:
            raise OSError(str(self._problem))
        for number, group in enumerate(groups, 1):
            data = group.SerializeToString()
            self._partition.take(0, data)
            if group.trace_id:
                self._keep(group.received_utc_ns, data)
            if not number % _AT_A_TIME:
                await asyncio.sleep(0)

    def _keep(self, received_ns: int, data: bytes) -> None:
        self._recent.append((received_ns, data))
        self._recent_bytes += len(data)
        while self._recent_bytes > _MAX_RECENT_BYTES or self._recent[0][0] < received_ns - _MAX_RECENT_NS:
            self._recent_bytes -= len(self._recent.popleft()[1])

    async def received(self, since_ns: int, until_ns: int) -> AsyncGenerator[list[bytes]]:
        """Yield the messages that came in that time."""
        yield [data for received_ns, data in self._recent if since_ns <= received_ns <= until_ns]

    async def run(self) -> None:
        """Send results until cancelled, and then what is left."""
        try:
            while True:
                await asyncio.sleep(FLUSH_S)
                try:
                    await self._partition.flush(caught_up=True)
                    self._problem = None
                except OSError as error:
                    _log.warning("%s. Spans are refused until that is fixed.", error)
                    self._problem = error
        finally:
            self._partition.counter.settle_all()
            with contextlib.suppress(OSError):
                await self._partition.flush(caught_up=True)
