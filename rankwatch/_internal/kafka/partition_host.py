"""Runs a handler for each partition that a consumer group gives to this process."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from aiokafka import TopicPartition
from aiokafka.errors import CommitFailedError
from prometheus_client import Gauge

from rankwatch._internal.kafka.consumer import Consumer
from rankwatch._internal.kafka.topics import kafka_timeout

_log = logging.getLogger(__name__)

_HAND_OVER_TIMEOUT_S = 5.0
# An urgent result makes the next tick come early, but not sooner than this: ticks cost round trips to Kafka.
_SHORTEST_TICK_S = 0.1
# Ticks this far apart mean that Kafka hung or the process was frozen, and senders may have been cut off too.
_INTERRUPTION_S = 5.0


class PartitionHandler(Protocol):
    """Processes one partition. The host calls it on the event loop, and all other partitions wait meanwhile.

    Only the flushes of different partitions overlap. After an `OSError` the host repeats the call later.
    """

    # Read after each message: whether a result should not wait for the next regular tick.
    has_urgent_result: bool

    async def take(self, offset: int, data: bytes) -> None:
        """Process a message. Called for each one that the group delivers."""

    async def tick(self, end_offset: int, now_ns: int) -> int:
        """Called at each tick with the partition's end. Return how many messages are still unread."""

    async def flush(self, *, final: bool = False) -> None:
        """Send results and commit. It follows each tick, and is `final` before the partition is given up."""

    def interrupt(self) -> None:
        """Called before a tick if no message could arrive for a while. It must not block."""


class ConsumerGroup(Protocol):
    """This process's membership of a consumer group. The host calls it on the event loop."""

    async def run(self, host: "PartitionHost[Any]") -> None:
        """Join, and call `assign`, `deliver` and `revoke` on the same loop. An error ends the service."""

    async def commit(self, offsets: dict[TopicPartition, int]) -> None:
        """Wait for the commit. Raise `CommitFailedError` if another member now owns the partitions."""

    def is_rebalancing(self) -> bool:
        """Return, without blocking, whether this member is still waiting for its partitions."""


H = TypeVar("H", bound=PartitionHandler)


@dataclass(eq=False)
class PartitionHost(Generic[H]):
    """Opens a partition's handler at the first tick after its assignment, and ticks every `tick_s`."""

    _topic: str
    _group: ConsumerGroup
    _reader: Consumer
    _open_handler: Callable[[int], Awaitable[H]]
    _tick_s: float
    _lag: Gauge

    def __post_init__(self) -> None:
        # Held during each call to a handler, and notified after each tick.
        self._lock = asyncio.Condition()
        self._urgent = asyncio.Event()
        # A rebalance replaces the dict, so that a call still in progress cannot add a lost partition again.
        self.owned: dict[int, H | None] = {}
        # The handlers from before the last rebalance. A partition that is assigned again reuses its handler.
        self.former: dict[int, H | None] = {}
        self._generation = 0
        self._answered_s = time.monotonic()
        # The last time at which there was nothing to do, or nothing could be done.
        self.last_idle_at_s = time.monotonic()
        self.outage: str | None = None
        self.joined = False

    def handlers(self) -> list[H]:
        return [handler for handler in self.owned.values() if handler]

    def assign(self, numbers: Iterable[int], generation: int = 0) -> None:
        """Take these partitions. Without the group's generation, each gets a new handler."""
        former = self.former if generation == self._generation + 1 else {}
        self.owned = {number: former.get(number) for number in numbers}
        self.former, self._generation = {}, generation

    async def revoke(self) -> None:
        """Give up all partitions. Flush first if that is quick, so that the next owner repeats nothing."""
        with contextlib.suppress(OSError):
            async with asyncio.timeout(_HAND_OVER_TIMEOUT_S), self._lock:
                await self._flush(final=True)
        self.former = self.owned or self.former
        self.owned, self.joined = {}, False

    async def deliver(self, messages: Iterable[Any]) -> None:
        """Pass each message to its handler, waiting until it can take it. A rebalance drops the rest."""
        owned = self.owned
        async with self._lock:
            for message in messages:
                while owned is self.owned and message.partition in owned:
                    if handler := owned[message.partition]:
                        try:
                            await handler.take(message.offset, message.value or b"")
                        except OSError:
                            pass
                        else:
                            if handler.has_urgent_result:
                                self._urgent.set()
                            break
                    await self._lock.wait()

    async def commit(self, number: int, handler: H, offset: int) -> None:
        """Commit a handler's offset. Raise `OSError` unless the group confirms that it owns the partition."""
        gone = ConnectionError(f"Partition {number} of {self._topic} has gone to another processor")
        if self.owned.get(number) is not handler:
            raise gone
        async with kafka_timeout():
            try:
                await self._group.commit({TopicPartition(self._topic, number): offset})
            except CommitFailedError as error:
                raise gone from error

    async def run(self) -> None:
        """Process until cancelled. Raise if the group's client fails, so that a supervisor starts afresh."""
        consuming = asyncio.create_task(self._group.run(self))
        try:
            while not consuming.done():
                await asyncio.sleep(_SHORTEST_TICK_S)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self._tick_s - _SHORTEST_TICK_S):
                        await self._urgent.wait()
                async with self._lock:
                    self._urgent.clear()
                    try:
                        await self._tick()
                        self.outage = None
                    except OSError as error:
                        _log.warning("%s. Processing waits.", error)
                        self.outage, self.last_idle_at_s = str(error), time.monotonic()
                    self._lock.notify_all()
            consuming.result()
        finally:
            await self.revoke()
            self.former = {}
            consuming.cancel()
            await asyncio.wait([consuming])

    async def _tick(self) -> None:
        owned, now_ns = self.owned, time.time_ns()
        # Ask the broker at every tick, so that a Kafka outage is never mistaken for silent senders.
        ends = await self._reader.end_offsets(self._topic, list(owned))
        if self.outage or time.monotonic() - self._answered_s > _INTERRUPTION_S:
            for handler in self.handlers():
                handler.interrupt()
        self._answered_s = time.monotonic()
        lag = 0
        for (_, number), end in ends.items():
            handler = owned[number] or await self._open_handler(number)
            if owned is not self.owned:
                return
            owned[number] = handler
            lag += await handler.tick(end, now_ns)
        await self._flush(final=False)
        self._lag.set(lag)
        self.joined = not self._group.is_rebalancing()
        if self.joined and not lag:
            self.last_idle_at_s = time.monotonic()

    async def _flush(self, *, final: bool) -> None:
        flushes = [handler.flush(final=final) for handler in self.handlers()]
        for outcome in await asyncio.gather(*flushes, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
