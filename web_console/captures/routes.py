"""`/api/v1/captures`: ordering, listing and marking captures, and uploading traces."""

from dataclasses import dataclass
from http import HTTPStatus
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request

from rankwatch._internal.captures.model import (
    DEFAULT_TYPES,
    Capture,
    CaptureRequest,
    CaptureState,
    CaptureType,
    Origin,
)
from web_console.captures import uploads
from web_console.captures.audit_log import Action
from web_console.captures.bodies import documented, read_json
from web_console.captures.service import Captures
from web_console.http_base.access import caller_name
from web_console.http_base.paging import Paging


@dataclass
class CaptureList:
    captures: list[Capture]


@dataclass
class ActionList:
    actions: list[Action]


@dataclass
class TypeEntry:
    name: CaptureType
    label: str
    hint: str
    is_default: bool


@dataclass
class TypeList:
    types: list[TypeEntry]


@dataclass
class Upload:
    """Describes uploaded traces. Captures with the same `job` share a baseline."""

    job: str = ""
    note: str = ""


def captures_router(captures: Captures) -> APIRouter:
    router = APIRouter(prefix="/api/v1/captures", tags=["captures"])

    @router.post("", status_code=HTTPStatus.ACCEPTED, openapi_extra=documented(CaptureRequest))
    async def order_capture(request: Request) -> Capture:
        """Order a capture. Poll it until its state is neither `locating` nor `running`."""
        return await captures.order(await read_json(request, CaptureRequest), caller_name(request))

    @router.get("")
    async def list_captures(
        page: Paging,
        state: CaptureState | None = None,
        origin: Origin | None = None,
        job: Annotated[str | None, Query(description="A job's name or id.")] = None,
        anomaly_id: str | None = None,
        baseline: bool | None = None,
        q: Annotated[str, Query(description="Part of the id, target, job, note or who ordered it.")] = "",
    ) -> CaptureList:
        """The captures, the newest first."""

        def matches(each: Capture) -> bool:
            texts = (each.id, each.request.target, each.job, each.request.note, each.ordered_by)
            return (
                state in (None, each.state)
                and origin in (None, each.origin)
                and job in (None, each.job, each.job_id)
                and anomaly_id in (None, each.request.anomaly_id)
                and baseline in (None, each.baseline)
                and any(q.casefold() in text.casefold() for text in texts)
            )

        return CaptureList(page.of(list(filter(matches, captures.all()))))

    @router.get("/log")
    async def list_capture_actions(
        page: Paging, by: str | None = None, capture_id: str | None = None
    ) -> ActionList:
        """Who ordered, uploaded, cancelled, marked or deleted what, the newest first."""
        page.count(captures.log.count(by, capture_id))
        return ActionList(captures.log.latest(by, capture_id, page.limit, page.offset))

    @router.get("/types")
    async def list_capture_types(page: Paging) -> TypeList:
        """The capture types."""
        entries = [TypeEntry(each, each.label, each.hint, each in DEFAULT_TYPES) for each in CaptureType]
        return TypeList(page.of(entries))

    @router.get("/{capture_id}")
    async def get_capture(capture_id: str) -> Capture:
        """One capture, with the progress or the outcome of each rank."""
        return captures.get(capture_id)

    @router.delete("/{capture_id}", status_code=HTTPStatus.NO_CONTENT)
    async def delete_capture(capture_id: str, request: Request) -> None:
        """Delete a capture and its files."""
        await captures.delete(capture_id, caller_name(request))

    @router.post("/{capture_id}/cancel")
    async def cancel_capture(capture_id: str, request: Request) -> Capture:
        """Stop a capture. One that has ended stays as it is."""
        return await captures.cancel(capture_id, caller_name(request))

    @router.put("/{capture_id}/baseline")
    async def mark_baseline(capture_id: str, request: Request) -> Capture:
        """Make this the baseline of its job. A baseline does not expire."""
        return captures.mark_baseline(capture_id, caller_name(request), on=True)

    @router.delete("/{capture_id}/baseline")
    async def unmark_baseline(capture_id: str, request: Request) -> Capture:
        """Make this an ordinary capture again."""
        return captures.mark_baseline(capture_id, caller_name(request), on=False)

    @router.post("/uploads", status_code=HTTPStatus.CREATED, openapi_extra=documented(Upload))
    async def begin_upload(request: Request) -> Capture:
        """Begin an upload of existing traces. Then put each file, and finish the upload."""
        upload = await read_json(request, Upload)
        return uploads.begin(captures, caller_name(request), upload.job, upload.note)

    @router.put("/{capture_id}/files/{path:path}")
    async def upload_file(capture_id: str, path: str, request: Request) -> Capture:
        """Add NAME or FOLDER/NAME to an upload. The body is the file."""
        if not (size := request.headers.get("content-length", "")).isdecimal():
            raise HTTPException(HTTPStatus.LENGTH_REQUIRED, "Give the file's size as Content-Length.")
        return await uploads.put(captures, capture_id, path, request.stream(), int(size))

    @router.post("/{capture_id}/finish")
    async def finish_upload(capture_id: str) -> Capture:
        """End an upload, and analyse it."""
        return await uploads.finish(captures, capture_id)

    return router
