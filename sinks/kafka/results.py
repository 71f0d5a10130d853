"""The result topics: writing to them, and feeding another sink from them."""

import asyncio
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

from aiokafka import AIOKafkaProducer
from prometheus_client import Counter

from rankwatch._internal.backoff import retry
from rankwatch._internal.kafka.brokers import Brokers
from rankwatch._internal.kafka.consumer import open_consumer
from rankwatch._internal.kafka.topics import ANOMALIES, SUMMARIES, ClientRefusedError, kafka_timeout, send_all
from sinks.base import Sink
from sinks.delivery.encoding import Message, decode
from sinks.delivery.retry import FollowerMeters, write_with_retry

_log = logging.getLogger(__name__)
T = TypeVar("T")

RESULT_TOPICS = (ANOMALIES, SUMMARIES)
# Kafka's default limit for a message, less room for its key and framing.
_MAX_MESSAGE_BYTES = 990_000


class TopicSink(Generic[T]):
    """Writes each item to the topic that `encode` chooses."""

    def __init__(self, producer: AIOKafkaProducer, encode: Callable[[T], Message], oversize: Counter) -> None:
        self._producer = producer
        self._encode = encode
        self._oversize = oversize

    async def write(self, items: Sequence[T]) -> None:
        await send_all(self._producer, self._messages(items))

    def _messages(self, items: Sequence[T]) -> Iterator[Message]:
        for message in map(self._encode, items):
            if len(message.value) <= _MAX_MESSAGE_BYTES:
                yield message
            else:
                # Kafka would never accept the message, and retries would block the whole partition.
                _log.warning("Dropped a result of %s: it is too large for Kafka.", message.key.decode())
                self._oversize.inc()


async def follow(
    brokers: Brokers,
    group: str,
    sink: Sink,
    meters: FollowerMeters,
    topics: Sequence[str] = RESULT_TOPICS,
    *,
    from_start: bool = True,
) -> None:
    """Feed the sink from the result topics until cancelled, committing only what it has stored.

    If `from_start` is false, a new group skips the results that are already on the topics.
    """

    async def feed() -> None:
        if not from_start:
            await _start_at_end(brokers, group, topics)
        async with open_consumer(brokers, topics, group, meters.dropped) as consumer:
            measuring = asyncio.create_task(consumer.measure_lag(meters.lag))
            try:
                await consumer.follow(decode, functools.partial(write_with_retry, sink))
            finally:
                measuring.cancel()

    # If Kafka refuses this group, the rest of the service must go on.
    await retry(feed, f"Trying again to read the results as {group}.", OSError, ClientRefusedError)


async def _start_at_end(brokers: Brokers, group: str, topics: Sequence[str]) -> None:
    """Commit a new group's first offsets. Left to `auto_offset_reset`, they would move at each restart."""
    async with open_consumer(brokers, group=group) as consumer, kafka_timeout():
        ends = {each: end for topic in topics for each, end in (await consumer.end_offsets(topic)).items()}
        if all([await consumer.client.committed(partition) is None for partition in ends]):
            consumer.client.assign(list(ends))
            await consumer.client.commit(ends)
