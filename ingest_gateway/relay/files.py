"""The gRPC service that passes agents' progress and files on to the console."""

import contextlib
import logging
import zlib
from collections.abc import AsyncIterator
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from prometheus_client import CollectorRegistry

from ingest_gateway.server import GrpcPort
from rankwatch._internal.captures.orders import (
    CaptureDestination,
    DamagedError,
    UnwantedError,
    is_id,
    is_name,
)
from rankwatch._internal.metrics import captures as metrics
from rankwatch._internal.security.rights import Right
from rankwatch.errors import RankwatchError
from rankwatch.v1 import capture_pb2
from rankwatch.v1.capture_pb2 import ReportRequest, SendFileRequest, SendFileResponse

_log = logging.getLogger(__name__)

_SERVICE = capture_pb2.DESCRIPTOR.services_by_name["CaptureService"].full_name


class FileRelay:
    """Stores nothing. It answers only after the console has, and reads no faster than the console writes."""

    def __init__(self, port: GrpcPort, console: CaptureDestination, registry: CollectorRegistry) -> None:
        port.add_unary(_SERVICE, "Report", Right.AGENT, self._report)
        sending: Any = grpc.stream_unary_rpc_method_handler(
            self._send_file, SendFileRequest.FromString, SendFileResponse.SerializeToString
        )
        port.add_method(_SERVICE, "SendFile", sending)
        self._port = port
        self._console = console
        self._passed_bytes = metrics.GATEWAY_CAPTURE_BYTES.counter(registry)
        self._failures = metrics.GATEWAY_CAPTURE_FAILURES.counter(registry)

    async def _report(self, data: bytes, context: Any) -> bytes:
        """Pass on progress and outcomes."""
        async with self._errors_as_status(context):
            try:
                request = ReportRequest.FromString(data)
            except DecodeError as error:
                raise RankwatchError("The report is not a protobuf ReportRequest.") from error
            if request.HasField("located"):
                raise RankwatchError("Offers go on the stream that brought the order.")
            return (await self._console.report(request)).SerializeToString()

    async def _send_file(self, requests: AsyncIterator[SendFileRequest], context: Any) -> SendFileResponse:
        await self._port.admit(context, Right.AGENT)
        async with self._errors_as_status(context):
            requests = aiter(requests)
            head = (await anext(requests, SendFileRequest())).head
            try:
                if not (is_id(head.capture_id) and is_name(head.label) and is_name(head.name)):
                    raise RankwatchError("A file must begin with its capture's id, label and a plain name.")
                await self._console.receive(head, _checked(requests, head.size_bytes))
            except UnwantedError:
                raise
            except (RankwatchError, OSError):
                # Read the rest. An agent that is still writing would get INTERNAL, and retry for a day.
                async for _ in requests:
                    pass
                raise
            self._passed_bytes.inc(head.size_bytes)
            return SendFileResponse()

    @contextlib.asynccontextmanager
    async def _errors_as_status(self, context: Any) -> AsyncIterator[None]:
        try:
            yield
        except UnwantedError as error:
            await context.abort(grpc.StatusCode.NOT_FOUND, str(error))
        except RankwatchError as error:
            self._failures.inc()
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        except OSError as error:
            _log.warning("%s Agents keep their captures and try again.", error)
            self._failures.inc()
            await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))


async def _checked(requests: AsyncIterator[SendFileRequest], size_bytes: int) -> AsyncIterator[bytes]:
    left = size_bytes
    async for request in requests:
        data = request.chunk.data
        if zlib.crc32(data) != request.chunk.crc32 or len(data) > left:
            raise DamagedError(f"The chunk at byte {size_bytes - left:,} of a file is damaged.")
        left -= len(data)
        yield data
    if left:
        raise DamagedError(f"A file ended {left:,} bytes early.")
