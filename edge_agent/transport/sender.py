"""The stream to the gateway. It sends the spool's batches, measures the clock, and receives orders."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Protocol

import grpc

from edge_agent.collector import Health
from edge_agent.support.clock import NS_PER_S, GatewayClock
from edge_agent.transport.spool import Spool
from rankwatch._internal.backoff import Backoff
from rankwatch._internal.net.grpc_channel import Endpoint, once_admitted
from rankwatch.errors import RankwatchError
from rankwatch.v1 import ingest_pb2 as ingest
from rankwatch.v1.capture_pb2 import Offer, Order
from rankwatch.v1.events_pb2 import Clock
from rankwatch.v1.ingest_pb2 import ConnectRequest
from rankwatch.v1.ingest_pb2_grpc import IngestServiceStub

# Enough to catch up quickly over a slow round trip, and well inside what the gateway allows.
_MAX_UNACKED = 32
# No batch is added to a message that holds this much. So the last batch fits, whatever its size.
_MESSAGE_BYTES = 1 << 20
# Longer than the gateway waits for Kafka. It also ends a connection that died silently.
_ANSWER_TIMEOUT_S = 60.0
_MAX_BACKOFF_S = 10.0
# The first ping of a burst wakes up both ends, so the pings that follow are faster.
_PINGS_PER_BURST = 3
_BURST_PERIOD_NS = 4 * NS_PER_S
# The gateway can ask for longer pauses, up to this limit. A clock can drift by 3 ms in this time.
_LONGEST_BURST_PERIOD_NS = 60 * NS_PER_S
# This is short because `rankwatch doctor` makes a user wait for it.
_CHECK_TIMEOUT_S = 5.0
_FINAL = (ingest.ACK_STATUS_STORED, ingest.ACK_STATUS_REJECTED)

_log = logging.getLogger(__name__)


class OrderHandler(Protocol):
    """Carries out the orders for a node. The sender reads `node` each time that it opens a stream."""

    node: str

    def take(self, order: Order, answer: Callable[[Offer], None]) -> None:
        """Called on the event loop for each order, so it must not block. `answer` replies to the gateway."""


def _ping() -> ConnectRequest:
    return ConnectRequest(clock_probe=ingest.ClockProbe(sent_ns=time.monotonic_ns()))


async def measure_clock(gateway: Endpoint) -> Clock:
    """Make one burst of round trips, sending no batch. Raises `AioRpcError`."""
    clock = GatewayClock()
    answered = asyncio.Semaphore(1)

    async def pings() -> AsyncIterator[ConnectRequest]:
        for _ in range(_PINGS_PER_BURST):
            await answered.acquire()
            yield _ping()

    async with gateway.channel() as channel:
        connect = IngestServiceStub(channel).Connect
        call = once_admitted(connect, pings(), timeout=_CHECK_TIMEOUT_S, metadata=gateway.metadata())
        async for response in call:
            reply = response.clock_reply
            clock.add(reply.sent_ns, reply.gateway_utc_ns, time.monotonic_ns())
            answered.release()
    return clock.read(time.monotonic_ns())


class Sender:
    """Delivers each batch at least once, oldest first, reconnecting for as long as it runs."""

    def __init__(
        self,
        gateway: Endpoint,
        spool: Spool,
        clock: GatewayClock,
        answer_timeout_s: float = _ANSWER_TIMEOUT_S,
        orders: OrderHandler | None = None,
    ) -> None:
        self._orders = orders
        self._offers: deque[Offer] = deque()
        self._gateway = gateway
        self._spool = spool
        self._clock = clock
        self._answer_timeout_s = answer_timeout_s
        self._work = asyncio.Event()
        self._emptied = asyncio.Event()
        # When each unacknowledged upload was sent, oldest first.
        self._unacked: dict[int, float] = {}
        self._pings_due = 0
        self._burst_period_ns = _BURST_PERIOD_NS
        self._awaiting_pong = False
        self._backoff = Backoff(longest_s=_MAX_BACKOFF_S)
        self._error = ""
        self._rejected = 0
        self._rejection = ""
        self._rejecting = False

    def wake(self) -> None:
        """Wake the stream because the spool has new batches."""
        self._work.set()

    async def flush(self, timeout_s: float) -> None:
        """Wait for the spool to empty, unless the gateway is known to be unreachable."""
        if len(self._spool) and not self._error:
            self._emptied.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._emptied.wait(), timeout_s)

    def health(self) -> Health:
        if self._error:
            return Health.degraded(self._error)
        if not self._rejected:
            return Health()
        detail = f"the gateway rejected {self._rejected:,} batches, the last because {self._rejection}"
        return Health.degraded(detail) if self._rejecting else Health(detail=detail)

    async def run(self) -> None:
        """Keep a stream open until cancelled."""
        while True:
            try:
                await self._stream()
                reason = "it closed the stream"
            except grpc.aio.AioRpcError as error:
                reason = error.details() or error.code().name
            except RankwatchError as error:
                reason = str(error)
            except TimeoutError:
                reason = f"no answer for {self._answer_timeout_s:g} s"
            finally:
                # gRPC leaves a broken stream's request generator waiting. Replacing its event ends it.
                ended, self._work = self._work, asyncio.Event()
                ended.set()
            self._error = f"cannot deliver to the gateway at {self._gateway} ({reason}); spooling meanwhile"
            await self._backoff.wait()

    async def _stream(self) -> None:
        self._unacked = {}
        self._awaiting_pong = False
        async with self._gateway.channel() as channel, asyncio.timeout(self._answer_timeout_s) as deadline:
            stub, metadata = IngestServiceStub(channel), self._gateway.metadata()
            async for response in once_admitted(stub.Connect, self._requests(self._work), metadata=metadata):
                if response.HasField("clock_reply"):
                    reply = response.clock_reply
                    self._clock.add(reply.sent_ns, reply.gateway_utc_ns, time.monotonic_ns())
                    self._awaiting_pong = False
                    pause_ns = min(reply.pause_ns, _LONGEST_BURST_PERIOD_NS)
                    self._burst_period_ns = max(_BURST_PERIOD_NS, pause_ns)
                elif response.HasField("acks"):
                    for ack in response.acks.acks:
                        self._on_ack(ack)
                elif response.HasField("order") and self._orders:
                    self._orders.take(response.order, self._offer)
                waiting_since = next(iter(self._unacked.values()), asyncio.get_running_loop().time())
                deadline.reschedule(waiting_since + self._answer_timeout_s)
                self._work.set()

    async def _requests(self, work: asyncio.Event) -> AsyncIterator[ConnectRequest]:
        last_id = 0
        last_burst_ns = -math.inf
        if self._orders:
            yield ConnectRequest(hello=ingest.Hello(node=self._orders.node))
        while work is self._work:
            work.clear()
            # A ping that is queued behind an upload would measure the upload's time.
            if not self._unacked and time.monotonic_ns() >= last_burst_ns + self._burst_period_ns:
                self._pings_due = _PINGS_PER_BURST
                last_burst_ns = time.monotonic_ns()
            if self._awaiting_pong:
                await work.wait()
            elif self._offers:
                yield ConnectRequest(offer=self._offers.popleft())
            elif self._pings_due:
                self._pings_due -= 1
                self._awaiting_pong = True
                yield _ping()
            elif uploads := self._uploads_after(last_id):
                last_id = uploads[-1].id
                yield ConnectRequest(uploads=ingest.Uploads(uploads=uploads))
            else:
                await work.wait()

    def _uploads_after(self, last_id: int) -> list[ingest.Upload]:
        uploads: list[ingest.Upload] = []
        size = 0
        while len(self._unacked) < _MAX_UNACKED and size < _MESSAGE_BYTES:
            if not (waiting := self._spool.next_after(last_id)):
                break
            last_id, data = waiting
            self._unacked[last_id] = asyncio.get_running_loop().time()
            uploads.append(ingest.Upload(id=last_id, batch=data))
            size += len(data)
        return uploads

    def _offer(self, offer: Offer) -> None:
        self._offers.append(offer)
        self._work.set()

    def _on_ack(self, ack: ingest.Ack) -> None:
        if ack.id not in self._unacked or ack.status not in _FINAL:
            return
        del self._unacked[ack.id]
        self._spool.remove(ack.id)
        self._error = ""
        self._backoff.reset()
        self._rejecting = ack.status == ingest.ACK_STATUS_REJECTED
        if self._rejecting:
            if ack.reason != self._rejection:
                _log.warning("The gateway rejected a batch: %r", ack.reason)
            self._rejected += 1
            self._rejection = ack.reason
        if not len(self._spool):
            self._emptied.set()
