"""Shares the spans topic among processors.

A message holds only a few spans, so Faust would cost more than the counting does. Nothing is
checkpointed: the committed offset stays at the start of the oldest window that can still change.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from aiokafka import ConsumerRebalanceListener, TopicPartition
from aiokafka.errors import KafkaError
from prometheus_client import CollectorRegistry, Counter

from rankwatch._internal.backoff import retry
from rankwatch._internal.kafka import topics
from rankwatch._internal.kafka.brokers import Brokers
from rankwatch._internal.kafka.consumer import open_consumer
from rankwatch._internal.kafka.partition_host import PartitionHost
from rankwatch._internal.metrics import services as metrics
from rankwatch.v1.services_pb2 import ServiceWindow
from sinks.base import SinkOf
from stream_processors.spans.partition import FLUSH_S, SpanPartition

GROUP = "rankwatch-spans"
# About 25 ms of work, during which the event loop does nothing else.
_AT_A_TIME = 500


class _AiokafkaGroup(ConsumerRebalanceListener):  # type: ignore[misc]
    """A `ConsumerGroup` without Faust. After a rebalance it reads again from the committed offsets."""

    def __init__(self, brokers: Brokers, dropped: Callable[[str], Counter]) -> None:
        self._opening = open_consumer(brokers, [topics.SPANS], GROUP, dropped, listener=self)

    async def run(self, host: PartitionHost[Any]) -> None:
        async def read() -> None:
            async for messages in self._consumer.batches(_AT_A_TIME, commit=False):
                await host.deliver(messages)

        self._host = host
        async with self._opening as self._consumer:
            await retry(read, "Trying again to read the spans.", KafkaError)

    async def on_partitions_revoked(self, revoked: object) -> None:
        await self._host.revoke()

    def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        self._host.assign(each.partition for each in assigned)

    async def commit(self, offsets: dict[TopicPartition, int]) -> None:
        await self._consumer.client.commit(offsets)

    def is_rebalancing(self) -> bool:
        return not self._host.owned


@dataclass
class _SpanHandler:
    """A `PartitionHandler`."""

    _host: PartitionHost[Any]
    _number: int
    _partition: SpanPartition
    has_urgent_result: bool = False
    # Until a message comes these stay at zero, as does `resume_offset`, so nothing is committed.
    _next_offset = _committed = _lag = 0

    async def take(self, offset: int, data: bytes) -> None:
        if self._partition.unsent:
            raise ConnectionError("reading waits until the results are out")
        self._partition.take(offset, data)
        self._next_offset = offset + 1

    async def tick(self, end_offset: int, now_ns: int) -> int:
        self._lag = max(0, end_offset - self._next_offset) if self._next_offset else 0
        return self._lag

    async def flush(self, *, final: bool = False) -> None:
        # The next owner counts the open windows again, so there is nothing to hand over.
        if not final:
            await self._partition.flush(caught_up=not self._lag)
            if (offset := self._partition.counter.resume_offset) != self._committed:
                await self._host.commit(self._number, self, offset)
                self._committed = offset

    def interrupt(self) -> None:
        """Do nothing: a gap in the spans raises no alarm."""


async def count_spans(brokers: Brokers, sink: SinkOf[ServiceWindow], registry: CollectorRegistry) -> None:
    """Count this process's share of the spans topic, until cancelled."""
    outcomes, lag = metrics.PROCESSOR_SPANS.counter(registry), metrics.PROCESSOR_SPAN_LAG.gauge(registry)

    async def open_handler(number: int) -> _SpanHandler:
        share_ratio = 1 / max(1, len(host.owned))
        return _SpanHandler(host, number, SpanPartition(str(number), sink, outcomes, share_ratio))

    async with open_consumer(brokers) as reader:
        group = _AiokafkaGroup(brokers, outcomes.labels)
        host: PartitionHost[Any] = PartitionHost(topics.SPANS, group, reader, open_handler, FLUSH_S, lag)
        await host.run()
