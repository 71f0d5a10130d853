"""OTLP over HTTP: `/v1/traces` and `/v1/metrics`. Errors have the specification's shape, not the API's."""

import asyncio
import gzip
import io
import zlib
from collections.abc import Callable

from fastapi import APIRouter, Request, Response
from google.protobuf import json_format
from google.protobuf.message import Message
from google.rpc.status_pb2 import Status
from starlette.requests import ClientDisconnect

from ingest_gateway.otlp.exports import SIGNALS, ExportError, Failure, Receiver, Signal
from rankwatch._internal.spans.otlp import from_json
from rankwatch._internal.versions import parse_message

# Before and after gzip. Twice gRPC's limit, since JSON takes about twice the room.
MAX_BODY_BYTES = 8 << 20
# Three times what SDKs wait for their answer.
_READ_TIMEOUT_S = 30.0
_RETRY_AFTER_S = 2
_JSON, _PROTOBUF = "application/json", "application/x-protobuf"
_PARSERS = {_JSON: from_json, _PROTOBUF: parse_message}


def _oversize() -> ExportError:
    limit = f"{MAX_BODY_BYTES >> 20} MiB"
    return ExportError(Failure.OVERSIZE, f"The export has more than {limit}. Send smaller batches.")


async def _read(request: Request, hold: Callable[[int], None]) -> bytes:
    encoding = request.headers.get("content-encoding", "").strip().lower()
    if encoding not in ("", "identity", "gzip", "deflate"):
        raise ExportError(Failure.UNSUPPORTED, "Content-Encoding must be gzip or deflate, or left out.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise _oversize()
    body = bytearray()
    try:
        async with asyncio.timeout(_READ_TIMEOUT_S):
            async for piece in request.stream():
                hold(len(piece))
                body += piece
                if len(body) > MAX_BODY_BYTES:
                    raise _oversize()
    except (TimeoutError, ClientDisconnect) as error:
        raise ExportError(Failure.DEFERRED, "The export did not arrive whole. Try again.") from error
    if encoding in ("", "identity"):
        return bytes(body)
    data = await asyncio.to_thread(_inflate, bytes(body), encoding)
    hold(len(data))
    return data


def _inflate(body: bytes, encoding: str) -> bytes:
    try:
        if encoding == "gzip":
            data, whole = gzip.GzipFile(fileobj=io.BytesIO(body)).read(MAX_BODY_BYTES + 1), True
        else:
            inflater = zlib.decompressobj()
            data, whole = inflater.decompress(body, MAX_BODY_BYTES + 1), inflater.eof
    except (OSError, EOFError, zlib.error):
        data, whole = b"", False
    if len(data) > MAX_BODY_BYTES:
        raise _oversize()
    if not whole:
        raise ExportError(Failure.MALFORMED, f"Cannot read the export: it is cut off, or is not {encoding}.")
    return data


def _answer(message: Message, kind: str, status: int = 200) -> Response:
    if kind == _JSON:
        return Response(json_format.MessageToJson(message, indent=None), status, media_type=_JSON)
    return Response(message.SerializeToString(), status, media_type=_PROTOBUF)


def _add_route(router: APIRouter, receiver: Receiver, signal: Signal) -> None:
    @router.post(f"/{signal.name}", name=f"export_{signal.name}")
    async def export(request: Request) -> Response:
        """OTLP/HTTP, as protobuf or JSON."""
        kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        try:
            with receiver.handling(signal) as hold:
                if kind not in _PARSERS:
                    raise ExportError(Failure.UNSUPPORTED, f"Content-Type must be {_PROTOBUF} or {_JSON}.")
                data = await _read(request, hold)
                return _answer(await receiver.export(signal, data, _PARSERS[kind]), kind)
        except ExportError as error:
            status = Status(code=error.failure.code.value[0], message=str(error))
            # A request with any other content type most likely comes from a person with curl.
            response = _answer(status, kind if kind in _PARSERS else _JSON, error.failure.http)
            if error.failure is Failure.DEFERRED:
                response.headers["Retry-After"] = str(_RETRY_AFTER_S)
            return response


def otlp_router(receiver: Receiver) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["otlp"])
    for signal in SIGNALS:
        _add_route(router, receiver, signal)
    return router
