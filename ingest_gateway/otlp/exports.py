"""Decodes OTLP exports from gRPC or HTTP, and answers each once the store has it."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from http import HTTPStatus
from typing import Any, Protocol

import grpc
from aiokafka import AIOKafkaProducer
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client import CollectorRegistry

from rankwatch._internal.kafka import topics
from rankwatch._internal.metrics import services as metrics
from rankwatch._internal.spans.otlp import Rejections
from rankwatch._internal.spans.readings import count_points, reading_groups
from rankwatch._internal.spans.spans import count_spans, span_groups
from rankwatch.errors import FormatError
from rankwatch.v1.services_pb2 import SpanGroup

_log = logging.getLogger(__name__)

# Six times the OpenTelemetry Collector's batch. SDKs send 512 at a time.
MAX_ITEMS = 50_000
# Past this, senders are told to retry later, so that the backlog stays in their queues and not in ours.
MAX_PENDING_BYTES = 64 << 20
# Decoding holds the GIL, so more threads would only take more memory.
_DECODING_AT_ONCE = 2


@dataclass
class Signal:
    """One of OTLP's signals: traces or metrics."""

    name: str
    items: str
    request: type[Message]
    count: Callable[[Any], int]
    groups: Callable[[Any, int], tuple[list[SpanGroup], Rejections]]

    def __post_init__(self) -> None:
        service: Any = next(iter(self.request.DESCRIPTOR.file.services_by_name.values()))
        self.service: str = service.full_name
        self.response: Callable[..., Message] = GetMessageClass(service.methods_by_name["Export"].output_type)


SIGNALS = (
    Signal("traces", "spans", ExportTraceServiceRequest, count_spans, span_groups),
    Signal("metrics", "data_points", ExportMetricsServiceRequest, count_points, reading_groups),
)
# Parses the bytes of an export as the given type of request, or raises `FormatError`.
Parse = Callable[[bytes, Any], Message]


class Failure(Enum):
    """Why an export failed, with the statuses that OTLP specifies. Senders retry only after `DEFERRED`."""

    MALFORMED = HTTPStatus.BAD_REQUEST, grpc.StatusCode.INVALID_ARGUMENT
    UNSUPPORTED = HTTPStatus.UNSUPPORTED_MEDIA_TYPE, grpc.StatusCode.INVALID_ARGUMENT
    OVERSIZE = HTTPStatus.REQUEST_ENTITY_TOO_LARGE, grpc.StatusCode.RESOURCE_EXHAUSTED
    DEFERRED = HTTPStatus.SERVICE_UNAVAILABLE, grpc.StatusCode.UNAVAILABLE

    def __init__(self, http: HTTPStatus, code: grpc.StatusCode) -> None:
        self.http, self.code = http, code


class ExportError(Exception):
    """Nothing of an export was accepted."""

    def __init__(self, failure: Failure, message: str) -> None:
        super().__init__(message)
        self.failure = failure


class SpanStore(Protocol):
    """Where the gateway puts spans. The `Receiver` calls it on the event loop, for many exports at once."""

    async def store(self, groups: Sequence[SpanGroup]) -> None:
        """Return once the spans are stored. Never block the loop. Raise `OSError` while the store is down."""


class KafkaSpanStore:
    """Messages are keyed by trace id, so all spans of a trace reach one partition from any gateway."""

    def __init__(self, producer: AIOKafkaProducer) -> None:
        self._producer = producer

    async def store(self, groups: Sequence[SpanGroup]) -> None:
        await topics.send_all(self._producer, map(_message, groups))


def _message(group: SpanGroup) -> tuple[str, bytes, bytes]:
    key = group.trace_id.hex() or group.origins[0].service
    return topics.SPANS, group.SerializeToString(), key.encode()


class Receiver:
    """What the gRPC services and the HTTP routes share."""

    def __init__(self, store: SpanStore, registry: CollectorRegistry) -> None:
        self._store = store
        self._requests = metrics.OTLP_REQUESTS.counter(registry)
        self._items = metrics.OTLP_ITEMS.counter(registry)
        self._decoding = asyncio.Semaphore(_DECODING_AT_ONCE)
        self._pending_bytes = 0

    @contextlib.contextmanager
    def handling(self, signal: Signal) -> Iterator[Callable[[int], None]]:
        """Count one export's outcome. Call the yielded function with the size of each buffer it holds."""
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            held += size
            self._pending_bytes += size
            if self._pending_bytes > MAX_PENDING_BYTES:
                raise ExportError(Failure.DEFERRED, "The gateway has too many exports pending. Try again.")

        try:
            yield hold
            self._requests.labels(signal.name, "accepted").inc()
        except ExportError as error:
            _log.warning("Refused an export of %s. %s", signal.name, error)
            failure = Failure.MALFORMED if error.failure is Failure.UNSUPPORTED else error.failure
            self._requests.labels(signal.name, failure.name.lower()).inc()
            raise
        finally:
            self._pending_bytes -= held

    async def export(self, signal: Signal, data: bytes, parse: Parse) -> Message:
        """Store the valid part of an export, and return the response."""
        async with self._decoding:
            groups, rejections = await asyncio.to_thread(_decode, signal, data, parse)
        try:
            await self._store.store(groups)
        except OSError as error:
            raise ExportError(Failure.DEFERRED, f"{error}. Try again.") from error
        self._items.labels(signal.name, "accepted").inc(sum(len(g.spans) + len(g.readings) for g in groups))
        self._items.labels(signal.name, "rejected").inc(rejections.total())
        partial = {f"rejected_{signal.items}": rejections.total(), "error_message": f"Left out {rejections}."}
        return signal.response(partial_success=partial if rejections else None)


def _decode(signal: Signal, data: bytes, parse: Parse) -> tuple[list[SpanGroup], Rejections]:
    try:
        request = parse(data, signal.request)
    except FormatError as error:
        raise ExportError(Failure.MALFORMED, f"Cannot read the export: {error}.") from error
    if (count := signal.count(request)) > MAX_ITEMS:
        items = signal.items.replace("_", " ")
        message = f"The export has {count:,} {items} and the limit is {MAX_ITEMS:,}. Send smaller batches."
        raise ExportError(Failure.OVERSIZE, message)
    return signal.groups(request, time.time_ns())
