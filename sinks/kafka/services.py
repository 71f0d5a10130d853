"""The topics of model servers: sending windows, following them, and reading recent spans back."""

import contextlib
import functools
from collections.abc import AsyncGenerator

from rankwatch._internal.kafka import topics
from rankwatch._internal.kafka.brokers import Brokers
from rankwatch._internal.kafka.consumer import open_consumer
from rankwatch._internal.spans.messages import decode_window
from rankwatch.v1.services_pb2 import ServiceWindow
from sinks.delivery.encoding import Message
from sinks.delivery.retry import write_with_retry
from sinks.store.services import ServiceStore


def encode_window(window: ServiceWindow) -> Message:
    """Return a message keyed by service, so that a service's windows from one source stay in order."""
    return Message(topics.SERVICES, window.SerializeToString(), window.service.encode())


async def follow_windows(brokers: Brokers, store: ServiceStore) -> None:
    """Feed the store until cancelled, committing only what it has stored."""
    group, write = f"rankwatch-services-{store.id}", functools.partial(write_with_retry, store)
    async with open_consumer(brokers, [topics.SERVICES], group, store.drops.labels) as consumer:
        await consumer.follow(lambda _, data: decode_window(data), write, max_records=200)


async def received_spans(brokers: Brokers, since_ns: int, until_ns: int) -> AsyncGenerator[list[bytes]]:
    """Yield the messages that gateways put on the spans topic in that time, one partition at a time."""
    async with open_consumer(brokers) as reader:
        ends = await reader.end_offsets(topics.SPANS)
        async with topics.kafka_timeout():
            firsts, lasts = [
                await reader.client.offsets_for_times(dict.fromkeys(ends, time_ns // 10**6))
                for time_ns in (since_ns, until_ns + 10**6)
            ]
        for partition in filter(firsts.get, sorted(ends)):
            stop = lasts[partition].offset if lasts[partition] else ends[partition]
            batches = reader.read_range(partition, firsts[partition].offset, stop)
            async with contextlib.aclosing(batches):
                async for messages in batches:
                    yield [message.value or b"" for message in messages]
