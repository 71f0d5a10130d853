"""Where the gateway puts batches."""

import asyncio
import functools
import time
from collections.abc import Awaitable
from typing import Protocol

from aiokafka import AIOKafkaProducer
from aiokafka.partitioner import murmur2

from rankwatch._internal.kafka import topics
from rankwatch._internal.model.batches import join_envelopes

# Faust's cost is per message, so batches wait this long for others to share an envelope.
LINGER_S = 0.1


class BatchStore(Protocol):
    """The gateway calls it on the event loop, for many streams at once. No method may block the loop.

    Each method raises `OSError` while the store is down.
    """

    def store(self, key: str, data: bytes) -> Awaitable[None]:
        """Called for each valid batch. Finish once it would survive a crash: the agent's ack follows."""

    async def reject(self, data: bytes, reason: str) -> None:
        """Called for each malformed batch. Keep it for debugging."""

    async def check(self) -> None:
        """Called every 2 s, for the health checks. Return if batches can be stored now."""


@functools.lru_cache(1 << 16)
def partition_of(key: str, partitions: int) -> int:
    """Return the partition that Kafka's clients choose for a key."""
    return (int(murmur2(key.encode())) & 0x7FFFFFFF) % partitions


class KafkaStore:
    """Packs each partition's batches into envelopes on the events topic, keyed like the first batch."""

    def __init__(self, producer: AIOKafkaProducer) -> None:
        self._producer = producer
        # By partition; or by key, until the producer has learned how many partitions there are.
        self._filling: dict[int | str, tuple[list[bytes], list[asyncio.Future[None]]]] = {}
        self._sending: set[asyncio.Task[None]] = set()
        self._partitions = 0

    def store(self, key: str, data: bytes) -> Awaitable[None]:
        route = partition_of(key, self._partitions) if self._partitions else key
        if route not in self._filling:
            self._filling[route] = [], []
            sending = asyncio.create_task(self._send(route, key))
            self._sending.add(sending)
            sending.add_done_callback(functools.partial(self._finish, self._filling[route][1]))
        batches, waiting = self._filling[route]
        batches.append(data)
        waiting.append(asyncio.get_running_loop().create_future())
        return waiting[-1]

    def _finish(self, waiting: list[asyncio.Future[None]], sending: asyncio.Task[None]) -> None:
        self._sending.remove(sending)
        error = ConnectionError("the gateway is stopping") if sending.cancelled() else sending.exception()
        for stored in waiting:
            if stored.cancelled():
                continue
            if error:
                stored.set_exception(error)
            else:
                stored.set_result(None)

    async def _send(self, route: int | str, key: str) -> None:
        await asyncio.sleep(LINGER_S)
        batches, _ = self._filling.pop(route)
        envelopes = join_envelopes(batches, time.time_ns())
        async with topics.kafka_timeout():
            await topics.send_all(self._producer, ((topics.EVENTS, each, key.encode()) for each in envelopes))
            self._partitions = len(await self._producer.partitions_for(topics.EVENTS))

    async def reject(self, data: bytes, reason: str) -> None:
        await topics.send_rejected(self._producer, data, reason, "gateway")

    async def check(self) -> None:
        async with topics.kafka_timeout():
            await self._producer.client.fetch_all_metadata()
