"""The orders topic, which the console writes and every gateway reads whole."""

import asyncio
import contextlib
from collections.abc import Callable

from aiokafka import AIOKafkaProducer
from prometheus_client import Counter

from rankwatch._internal.captures.orders import FORMAT_VERSION, OrderBus
from rankwatch._internal.kafka import topics
from rankwatch._internal.kafka.brokers import Brokers
from rankwatch._internal.kafka.consumer import open_consumer
from rankwatch._internal.versions import parse_message
from rankwatch.v1.capture_pb2 import Order

# A user is waiting for the capture, and its first order expires after this time anyway.
_SEND_TIMEOUT_S = 10.0
_ANNOUNCE_INTERVAL_S = 600.0


class OrderTopic:
    """An `OrderBus` that writes to the topic."""

    def __init__(self, producer: AIOKafkaProducer, console_url: str) -> None:
        self._producer = producer
        self._console_url = console_url

    async def announce(self) -> None:
        """Keep the console's address on the topic with empty orders, until cancelled."""
        while True:
            with contextlib.suppress(OSError):
                await self.send(Order(format_version=FORMAT_VERSION))
            await asyncio.sleep(_ANNOUNCE_INTERVAL_S)

    async def send(self, order: Order) -> None:
        order.console_url = self._console_url
        data = order.SerializeToString()
        async with topics.kafka_timeout(_SEND_TIMEOUT_S):
            await self._producer.send_and_wait(topics.ORDERS, data, order.capture_id.encode())


async def follow_orders(
    brokers: Brokers,
    relay: OrderBus,
    dropped: Callable[[str], Counter],
    on_console: Callable[[str], None] | None = None,
) -> None:
    """Pass on each order until cancelled. It reads from the start, so a new gateway sees the open ones."""

    async def pass_on(orders: list[Order]) -> None:
        for order in orders:
            if on_console:
                on_console(order.console_url)
            order.ClearField("console_url")
            await relay.send(order)

    async with open_consumer(brokers, [topics.ORDERS], dropped=dropped) as consumer:
        await consumer.follow(_decode, pass_on)


def _decode(_topic: str, data: bytes) -> Order:
    return parse_message(data, Order, FORMAT_VERSION)
