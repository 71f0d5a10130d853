"""`/internal/captures`: where gateways deliver what agents send."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from google.protobuf.message import DecodeError

from rankwatch._internal.captures.orders import FILE_ROUTE, REPORTS_ROUTE, CaptureDestination
from rankwatch.errors import FormatError
from rankwatch.v1.capture_pb2 import FileHead, ReportRequest
from web_console.captures.bodies import read_body

# Enough for the offers of 100,000 ranks in one report.
_MAX_REPORT_BYTES = 32 << 20


def internal_router(receiver: CaptureDestination) -> APIRouter:
    router = APIRouter(include_in_schema=False)

    @router.post(REPORTS_ROUTE)
    async def report(request: Request) -> Response:
        try:
            message = ReportRequest.FromString(await read_body(request, _MAX_REPORT_BYTES))
        except DecodeError as error:
            raise FormatError("The body is not a report.") from error
        answer = await receiver.report(message)
        return Response(answer.SerializeToString(), media_type="application/x-protobuf")

    @router.put(FILE_ROUTE)
    async def receive(
        request: Request,
        capture_id: str,
        label: str,
        name: str,
        sha256: str,
        size_bytes: Annotated[int, Query(ge=0, lt=2**64)],
    ) -> None:
        head = FileHead(capture_id=capture_id, label=label, name=name, size_bytes=size_bytes, sha256=sha256)
        await receiver.receive(head, request.stream())

    return router
