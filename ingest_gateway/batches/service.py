"""The gRPC service that agents stream to."""

import asyncio
import contextlib
import functools
import logging
from collections import deque
from collections.abc import AsyncIterator
from typing import Any, TypeAlias

import grpc
from prometheus_client import CollectorRegistry

from ingest_gateway.batches.ack_writer import ResponseWriter
from ingest_gateway.batches.rates import RateLimiter
from ingest_gateway.batches.stores import BatchStore
from ingest_gateway.batches.validation import BatchValidator
from ingest_gateway.relay.orders import Relay
from ingest_gateway.server import GrpcPort
from rankwatch._internal.metrics import pipeline as metrics
from rankwatch._internal.model.batches import key_of
from rankwatch._internal.model.limits import MAX_UPLOADS_PER_MESSAGE, LimitError, check_limit
from rankwatch._internal.security.rights import Right
from rankwatch.errors import FormatError
from rankwatch.v1 import ingest_pb2, ingest_pb2_grpc
from rankwatch.v1.events_pb2 import Batch
from rankwatch.v1.ingest_pb2 import ACK_STATUS_REJECTED, ACK_STATUS_STORED, Ack, ConnectRequest

_log = logging.getLogger(__name__)

# Past either limit the gateway stops reading, and HTTP/2 flow control leaves the rest in agents' spools.
MAX_PENDING_PER_STREAM = 256
MAX_PENDING_BYTES = 64 << 20
# With more streams than this, acknowledgements are grouped, and uploads wait `_GATHER_S` to be validated.
BUSY_STREAMS = 512
_GATHER_S = 0.05
_CHECK_INTERVAL_S = 2.0

# The id and the bytes of each upload.
_Uploads: TypeAlias = list[tuple[int, bytes]]
# For one upload: the store's future, and the reason if the upload was rejected.
_Storing: TypeAlias = tuple[asyncio.Future[None], str]


class Gateway(ingest_pb2_grpc.IngestServiceServicer):
    """Validates batches, and acknowledges each only once the store has it."""

    def __init__(self, port: GrpcPort, store: BatchStore, registry: CollectorRegistry, relay: Relay) -> None:
        ingest_pb2_grpc.add_IngestServiceServicer_to_server(self, port.server)
        self._port = port
        self._store = store
        self._relay = relay
        self._validator = BatchValidator()
        self._pending_bytes = 0
        self._waiting: deque[tuple[asyncio.Future[None], int]] = deque()
        self._streams = 0
        metrics.GATEWAY_STREAMS.gauge(registry).set_function(lambda: self._streams)
        batches = metrics.GATEWAY_BATCHES.counter(registry)
        self._stored, self._rejected, self._deferred = map(batches.labels, ("stored", "rejected", "deferred"))
        self._limited = metrics.GATEWAY_LIMITED.counter(registry)
        metrics.GATEWAY_PENDING.gauge(registry).set_function(lambda: self._pending_bytes)
        # Why batches cannot be stored now.
        self.problem: str | None = None

    async def watch_store(self) -> None:
        """Keep `problem` and the health service current, until cancelled."""
        while True:
            await asyncio.sleep(_CHECK_INTERVAL_S)
            try:
                await self._store.check()
            except OSError as error:
                _log.warning("%s. Agents keep their batches until it is back.", error)
                self.problem = str(error)
            else:
                self.problem = None
            await self._port.set_health(serving=not self.problem)

    async def Connect(  # type: ignore[override]
        self, request_iterator: AsyncIterator[ConnectRequest], context: Any
    ) -> None:
        """Answer one agent until it hangs up or the store fails."""
        await self._port.admit(context, Right.AGENT)
        writer = ResponseWriter(context)
        slots = asyncio.Semaphore(MAX_PENDING_PER_STREAM)
        limiter, peer = RateLimiter(), context.peer()
        code, problem = grpc.StatusCode.UNAVAILABLE, ""

        async def acknowledge(uploads: _Uploads, *, together: bool) -> None:
            acks = await self._validate_and_store(uploads, peer)
            self._release(uploads)
            if together:
                await writer.acknowledge(acks, may_wait=self._streams > BUSY_STREAMS)
            else:
                await writer.write(ingest_pb2.ConnectResponse(ack=acks[0]))
            slots.release()

        self._streams += 1
        try:
            with self._relay.open_stream(writer.write) as stream:
                async with asyncio.TaskGroup() as tasks:
                    while (request := await context.read()) is not grpc.aio.EOF:
                        kind = request.WhichOneof("kind")
                        try:
                            uploads = _uploads_within_limits(request, kind, limiter)
                        except LimitError as error:
                            _log.warning("Ended the stream from %s, because %s.", peer, error)
                            self._limited.labels(error.limit).inc()
                            code, problem = grpc.StatusCode.RESOURCE_EXHAUSTED, str(error)
                            # The uploads that were already accepted still get their acknowledgements.
                            break
                        if uploads:
                            await slots.acquire()
                            await self._reserve(uploads)
                            task = tasks.create_task(acknowledge(uploads, together=kind == "uploads"))
                            # Release in a callback, because a task that is cancelled early never runs.
                            task.add_done_callback(functools.partial(self._release, uploads))
                        elif kind == "clock_probe":
                            await writer.answer_clock_ping(request.clock_probe.sent_ns, self._streams)
                        else:
                            self._relay.handle(stream, request)
        except* OSError as failures:
            problem = str(failures.exceptions[0])
        except* (grpc.aio.BaseError, asyncio.InvalidStateError):
            problem = "the stream broke"
        finally:
            self._streams -= 1
        if problem:
            await context.abort(code, problem)

    async def _reserve(self, uploads: _Uploads) -> None:
        size = _size_of(uploads)
        if self._pending_bytes < MAX_PENDING_BYTES and not self._waiting:
            self._pending_bytes += size
            return
        # Wait in a queue. Otherwise each release would wake thousands of streams to let a few through.
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append((turn, size))
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self._release(uploads)
            raise

    def _release(self, uploads: _Uploads, _task: object = None) -> None:
        """Give the uploads' bytes back to the budget. A second call does nothing."""
        self._pending_bytes -= _size_of(uploads)
        uploads.clear()
        while self._waiting and self._pending_bytes < MAX_PENDING_BYTES:
            turn, size = self._waiting.popleft()
            if not turn.cancelled():
                self._pending_bytes += size
                turn.set_result(None)

    async def _validate_and_store(self, uploads: _Uploads, peer: str) -> list[Ack]:
        started: list[_Storing] = []

        def start(data: bytes, outcome: Batch | FormatError) -> None:
            started.append(self._start_storing(data, outcome, peer))

        wait_s = _GATHER_S if self._streams > BUSY_STREAMS else 0
        try:
            # Start storing all batches before awaiting any, so that they share the store's delay.
            await self._validator.check([data for _, data in uploads], start, wait_s)
            for storing, _ in started:
                await storing
        except OSError:
            self._deferred.inc(len(started))
            raise
        finally:
            for storing, _ in started:
                storing.cancel()
        self._stored.inc(sum(not reason for _, reason in started))
        return [
            Ack(id=upload_id, status=ACK_STATUS_REJECTED if reason else ACK_STATUS_STORED, reason=reason)
            for (upload_id, _), (_, reason) in zip(uploads, started, strict=True)
        ]

    def _start_storing(self, data: bytes, outcome: Batch | FormatError, peer: str) -> _Storing:
        if not isinstance(outcome, FormatError):
            return asyncio.ensure_future(self._store.store(key_of(outcome), data)), ""
        reason = str(outcome)
        _log.warning("Rejected a batch from %s: %s.", peer, reason)
        self._rejected.inc()
        if isinstance(outcome, LimitError):
            self._limited.labels(outcome.limit).inc()
        return asyncio.create_task(self._keep_rejected(data, reason)), reason

    async def _keep_rejected(self, data: bytes, reason: str) -> None:
        # The copy only helps debugging, so the answer does not depend on it.
        with contextlib.suppress(OSError):
            await self._store.reject(data, reason)


def _uploads_within_limits(request: ConnectRequest, kind: str | None, limiter: RateLimiter) -> _Uploads:
    """Return a message's uploads, or raise `LimitError`."""
    held = request.uploads.uploads if kind == "uploads" else [request.upload] * (kind == "upload")
    check_limit("uploads", "a message", len(held), MAX_UPLOADS_PER_MESSAGE)
    uploads = [(upload.id, upload.batch) for upload in held]
    limiter.spend(_size_of(uploads) or request.ByteSize(), max(len(uploads), 1))
    return uploads


def _size_of(uploads: _Uploads) -> int:
    return sum([len(data) for _, data in uploads])
