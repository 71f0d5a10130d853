"""The orders topic, which the console writes and every gateway reads whole."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.errors import KafkaError
from google.protobuf.message import DecodeError

from rankwatch import _topics
from rankwatch._brokers import Brokers
from rankwatch._internal.versions import check_version
from rankwatch._orders import FORMAT_VERSION, OrderBus
from rankwatch.errors import FormatError
from rankwatch.v1.capture_pb2 import Order

_log = logging.getLogger(__name__)

# Someone is waiting for the capture, and its first order lives no longer.
_SEND_TIMEOUT_S = 10.0
_ANNOUNCE_INTERVAL_S = 600.0


class OrderTopic:
    """Meets `OrderBus`."""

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
        async with _topics.answering(_SEND_TIMEOUT_S):
            await self._producer.send_and_wait(
                _topics.ORDERS, order.SerializeToString(), order.capture_id.encode()
            )


async def follow_orders(
    brokers: Brokers, relay: OrderBus, on_console: Callable[[str], None] | None = None
) -> None:
    """Pass on each order until cancelled. It reads from the start, so a new gateway sees the open ones."""
    consumer = AIOKafkaConsumer(_topics.ORDERS, **brokers.options(), auto_offset_reset="earliest")
    async with _topics.connected(consumer):
        while True:
            try:
                message = await consumer.getone()
                order = Order.FromString(message.value or b"")
                check_version("order", order.format_version, FORMAT_VERSION)
            except (DecodeError, FormatError) as error:
                _log.warning("Skipped a message on %s: %s", _topics.ORDERS, error)
            except KafkaError as error:
                _log.warning("Reading %s failed (%r); trying again.", _topics.ORDERS, error)
                await asyncio.sleep(1)
            else:
                if on_console:
                    on_console(order.console_url)
                order.ClearField("console_url")
                await relay.send(order)
