"""The Kafka consumer: it follows topics, with or without a group, or reads ranges of offsets."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition
from aiokafka.errors import KafkaError
from prometheus_client import Counter, Gauge

from rankwatch._internal.backoff import retry
from rankwatch._internal.kafka.brokers import Brokers
from rankwatch._internal.kafka.topics import RETRY_BACKOFF_MS, connected, kafka_timeout
from rankwatch.errors import FormatError

_log = logging.getLogger(__name__)
T = TypeVar("T")

# A member that was killed keeps its partitions for this long.
SESSION_TIMEOUT_S = 10
_DEFAULTS = {
    "enable_auto_commit": False,
    "auto_offset_reset": "earliest",
    "session_timeout_ms": SESSION_TIMEOUT_S * 1000,
    "heartbeat_interval_ms": 1000,
    # A member that waits for its sink keeps its partitions: another member would wait for the same sink.
    "max_poll_interval_ms": 2**31 - 1,
    "retry_backoff_ms": RETRY_BACKOFF_MS,
}
_LAG_INTERVAL_S = 5.0


@dataclass
class Consumer:
    """`follow` and `batches` read the topics given to `open_consumer`. For `read_range`, give it none.

    Only one read may run at a time. The other methods raise `OSError` while Kafka is down.
    """

    client: AIOKafkaConsumer
    _group: str | None
    _dropped: Callable[[str], Counter] | None
    _next_offsets: dict[TopicPartition, int] = field(default_factory=dict)

    async def follow(
        self,
        decode: Callable[[str, bytes], T],
        handle: Callable[[list[T]], Awaitable[None]],
        max_records: int = 500,
    ) -> None:
        """Call `handle` with each batch until cancelled. A batch is committed when `handle` returns.

        `decode` gets a message's topic and value. If it raises `FormatError`, the message is skipped.
        """

        async def read() -> None:
            async for messages in self.batches(max_records):
                items = []
                for message in messages:
                    try:
                        items.append(decode(message.topic, message.value or b""))
                    except FormatError as error:
                        where = f"offset {message.offset} of {message.topic}-{message.partition}"
                        _log.warning("Skipped %s for %s: %s.", where, self._group or "this process", error)
                        self._count("unreadable", 1)
                await handle(items)

        await retry(read, f"Trying again to read {', '.join(self.client.subscription())}.", KafkaError)

    async def batches(self, max_records: int, *, commit: bool = True) -> AsyncIterator[list[ConsumerRecord]]:
        """Yield new messages, or raise `KafkaError`. A batch counts as read when the next is asked for."""
        while True:
            if fetched := await self.client.getmany(timeout_ms=1000, max_records=max_records):
                yield [message for messages in fetched.values() for message in messages]
                try:
                    async with kafka_timeout():
                        for partition, messages in fetched.items():
                            if messages[0].offset != self._next_offsets.get(partition):
                                await self._count_expired(partition, messages[0].offset)
                            self._next_offsets[partition] = messages[-1].offset + 1
                        if commit and self._group:
                            # Commit idle partitions too. With no offset, a restart would lose their position.
                            await self.client.commit()
                except OSError as error:
                    _log.warning("%s. Nothing was committed, so some messages may come twice.", error)
            # With a backlog, `getmany` returns without letting other tasks run.
            await asyncio.sleep(0)

    async def _first_unread(self, partition: TopicPartition) -> int | None:
        committed = await self.client.committed(partition) if self._group else None
        known = (committed, self._next_offsets.get(partition))
        return max((offset for offset in known if offset is not None), default=None)

    async def _count_expired(self, partition: TopicPartition, received: int) -> None:
        expected = await self._first_unread(partition)
        if expected is not None and expected < received:
            beginning = (await self.client.beginning_offsets([partition]))[partition]
            self._count("expired", max(0, min(beginning, received) - expected))

    def _count(self, reason: str, messages: int) -> None:
        if self._dropped:
            self._dropped(reason).inc(messages)

    async def measure_lag(self, gauge: Gauge) -> None:
        """Keep the gauge at the number of unread messages, until cancelled."""
        # Nothing is fetched while a sink is down, so the client's own figures would not change.
        while True:
            await asyncio.sleep(_LAG_INTERVAL_S)
            with contextlib.suppress(OSError):
                async with kafka_timeout():
                    partitions, lag = list(self.client.assignment()), 0
                    beginnings = await self.client.beginning_offsets(partitions)
                    for each, end in (await self.client.end_offsets(partitions)).items():
                        lag += max(0, end - max(await self._first_unread(each) or 0, beginnings[each]))
                gauge.set(lag)

    async def end_offsets(
        self, topic: str, numbers: Sequence[int] | None = None
    ) -> dict[TopicPartition, int]:
        """Ask the brokers where these partitions end, or all of the topic's."""
        async with kafka_timeout():
            if numbers is None:
                # aiokafka has no public call that loads a topic's metadata, but this one has that effect.
                await self.client.end_offsets([TopicPartition(topic, 0)])
                numbers = sorted(self.client.partitions_for_topic(topic) or ())
            return dict(await self.client.end_offsets([TopicPartition(topic, number) for number in numbers]))

    async def read_range(
        self, partition: TopicPartition, start: int, stop: int
    ) -> AsyncGenerator[list[ConsumerRecord], None]:
        """Yield, in batches, the messages from `start` up to `stop` that Kafka still has."""
        async with kafka_timeout():
            self.client.assign([partition])
            position = max(start, (await self.client.beginning_offsets([partition]))[partition])
        self.client.seek(partition, position)
        try:
            while position < stop:
                messages: list[ConsumerRecord] = []
                async with kafka_timeout():
                    while not messages and await self.client.position(partition) < stop:
                        messages = (await self.client.getmany(timeout_ms=200)).get(partition, [])
                    position = await self.client.position(partition)
                yield [message for message in messages if message.offset < stop]
        finally:
            self.client.unsubscribe()


@contextlib.asynccontextmanager
async def open_consumer(
    brokers: Brokers,
    topics: Sequence[str] = (),
    group: str | None = None,
    dropped: Callable[[str], Counter] | None = None,
    listener: object = None,
    **options: Any,
) -> AsyncIterator[Consumer]:
    """Yield a consumer once Kafka is up. `listener` and `options` go to aiokafka.

    `dropped` returns the counter of messages that were `unreadable`, or `expired` before they were read.
    """
    # A range is already on the broker, so a fetch need not wait long for new messages.
    defaults = _DEFAULTS if topics else _DEFAULTS | {"fetch_max_wait_ms": 50}
    client = AIOKafkaConsumer(**brokers.options() | defaults | options, group_id=group)
    if topics:
        client.subscribe(topics, listener=listener)
    async with connected(client):
        yield Consumer(client, group, dropped)
