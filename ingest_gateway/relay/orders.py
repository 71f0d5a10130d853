"""Hands orders to the agents on this gateway, and gathers their offers for the console."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field

import grpc
from prometheus_client import CollectorRegistry

from rankwatch._internal.captures.orders import FORMAT_VERSION, CaptureDestination, asks_for_offers
from rankwatch._internal.metrics import captures as metrics
from rankwatch.errors import RankwatchError
from rankwatch.v1.capture_pb2 import Located, Offer, Order, ReportRequest
from rankwatch.v1.ingest_pb2 import ConnectRequest, ConnectResponse

_log = logging.getLogger(__name__)

Write = Callable[[ConnectResponse], Awaitable[None]]

# Offers wait this long for others, so that the console gets one report per gateway and not per node.
_GATHER_S = 0.1
_RETRY_S = 1.0
# Far more than the console runs at once. Past it, the oldest order is dropped.
_MAX_HELD_ORDERS = 1024


@dataclass
class _Search:
    """An order that asks for offers, and is still open."""

    asked: set[str] = field(default_factory=set)
    answered: set[str] = field(default_factory=set)
    offers: list[Offer] = field(default_factory=list)
    changed: bool = True


class AgentStream:
    """One agent's stream. It has a task while it has orders to write, so a stalled agent delays no other."""

    def __init__(self, write: Write) -> None:
        self.node = ""
        self._write = write
        self._waiting: deque[Order] = deque(maxlen=_MAX_HELD_ORDERS)
        self._writer: asyncio.Task[None] | None = None

    def put(self, order: Order) -> None:
        self._waiting.append(order)
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._drain())

    async def _drain(self) -> None:
        # Ignore a broken stream. The agent gets the order again when it reconnects.
        with contextlib.suppress(grpc.aio.BaseError, asyncio.InvalidStateError):
            while self._waiting:
                await self._write(ConnectResponse(order=self._waiting.popleft()))

    def close(self) -> None:
        if self._writer:
            self._writer.cancel()


class Relay:
    """An `OrderBus`. It keeps each order until it expires, for agents that connect in the meantime."""

    def __init__(self, console: CaptureDestination, registry: CollectorRegistry) -> None:
        self._console = console
        self._id = secrets.token_hex(8)
        self._streams: set[AgentStream] = set()
        self._orders: deque[Order] = deque(maxlen=_MAX_HELD_ORDERS)
        self._searches: dict[str, _Search] = {}
        self._changed = asyncio.Event()
        self._delivered = metrics.GATEWAY_ORDERS.counter(registry)

    @contextlib.contextmanager
    def open_stream(self, write: Write) -> Iterator[AgentStream]:
        """Track an agent's stream until it ends."""
        stream = AgentStream(write)
        try:
            yield stream
        finally:
            self._streams.discard(stream)
            stream.close()

    def handle(self, stream: AgentStream, request: ConnectRequest) -> None:
        """Handle a message that is neither a batch nor a clock ping."""
        if request.HasField("hello") and not stream.node:
            stream.node = request.hello.node
            self._join(stream)
        elif request.HasField("offer"):
            self._add_offer(stream.node, request.offer)

    def _join(self, stream: AgentStream) -> None:
        self._streams.add(stream)
        self._expire()
        for order in self._orders:
            if not order.nodes or stream.node in order.nodes:
                self._deliver(order, stream)

    async def send(self, order: Order) -> None:
        """Hand an order to each agent that it concerns."""
        self._expire()
        if order.expires_utc_ns <= time.time_ns():
            return
        self._orders.append(order)
        if asks_for_offers(order):
            self._searches.setdefault(order.capture_id, _Search())
            self._changed.set()
        nodes = set(order.nodes)
        for stream in self._streams:
            if not nodes or stream.node in nodes:
                self._deliver(order, stream)

    def _deliver(self, order: Order, stream: AgentStream) -> None:
        stream.put(order)
        self._delivered.inc()
        if asks_for_offers(order) and (search := self._searches.get(order.capture_id)):
            search.asked.add(stream.node)

    def _add_offer(self, node: str, offer: Offer) -> None:
        """Add an agent's offer. It counts only for the node that the agent named in its hello."""
        search = self._searches.get(offer.capture_id)
        if search is None or node not in search.asked or node in search.answered:
            return
        search.answered.add(node)
        if offer.candidates:
            offer.node = node
            search.offers.append(offer)
        search.changed = True
        self._changed.set()

    def _expire(self) -> None:
        now_ns = time.time_ns()
        if any(order.expires_utc_ns <= now_ns for order in self._orders):
            held = [order for order in self._orders if order.expires_utc_ns > now_ns]
            self._orders = deque(held, _MAX_HELD_ORDERS)
        for ended in self._searches.keys() - {o.capture_id for o in self._orders if asks_for_offers(o)}:
            del self._searches[ended]

    async def run(self) -> None:
        """Report the offers to the console, until cancelled."""
        while True:
            await self._changed.wait()
            await asyncio.sleep(_GATHER_S)
            self._changed.clear()
            self._expire()
            try:
                for capture_id, search in list(self._searches.items()):
                    if search.changed:
                        await self._report(capture_id, search)
            except (OSError, RankwatchError) as error:
                _log.warning("Cannot answer an order: %s", error)
                self._changed.set()
                await asyncio.sleep(_RETRY_S)

    async def _report(self, capture_id: str, search: _Search) -> None:
        located = Located(
            gateway_id=self._id, asked=len(search.asked), answered=len(search.answered), offers=search.offers
        )
        report = ReportRequest(format_version=FORMAT_VERSION, capture_id=capture_id, located=located)
        await self._console.report(report)
        del search.offers[: len(located.offers)]
        search.changed = len(search.answered) != located.answered
