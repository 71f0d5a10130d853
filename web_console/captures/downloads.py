"""`/api/v1/captures/ID/…`: a capture's report, analysis, comparison and files."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from fastapi.responses import FileResponse, HTMLResponse, StreamingResponse

from rankwatch._internal.captures.model import MANIFEST
from web_console.captures.archive import archive
from web_console.captures.service import Captures
from web_console.http_base.errors import NotFoundError

# A report contains text from jobs and uploads. The sandbox gives it its own origin, with no access to the
# API.
_PAGE_HEADERS = {
    "Content-Security-Policy": "sandbox allow-scripts allow-downloads; default-src 'none'; "
    "script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"
}
_Base = Annotated[str | None, Query(description="The capture to compare with. Default: the baseline.")]


def downloads_router(captures: Captures) -> APIRouter:
    router = APIRouter(prefix="/api/v1/captures/{capture_id}", tags=["captures"])
    reports, store = captures.reports, captures.store

    @router.get("/report", response_class=HTMLResponse)
    async def get_report(capture_id: str) -> Response:
        """The report, as one page that needs no network."""
        return FileResponse((await reports.analysis(capture_id)).page, headers=_PAGE_HEADERS)

    @router.get("/analysis")
    async def get_analysis(capture_id: str) -> Response:
        """The JSON of `rankwatch analyze`."""
        return FileResponse((await reports.analysis(capture_id)).document)

    @router.get("/comparison")
    async def get_comparison(capture_id: str, base: _Base = None) -> Response:
        """The JSON of `rankwatch diff`."""
        files = await reports.comparison(base or captures.baseline_for(capture_id).id, capture_id)
        return FileResponse(files.document)

    @router.get("/comparison/report", response_class=HTMLResponse)
    async def get_comparison_report(capture_id: str, base: _Base = None) -> Response:
        """The comparison as an HTML page."""
        files = await reports.comparison(base or captures.baseline_for(capture_id).id, capture_id)
        return FileResponse(files.page, headers=_PAGE_HEADERS)

    @router.get("/files/{path:path}", response_class=FileResponse)
    async def get_file(capture_id: str, path: str) -> Response:
        """One file, as FOLDER/NAME."""
        if (file := store.file(capture_id, path)) is None:
            raise NotFoundError(f"Capture {capture_id} has no file {path[:200]}.")
        return FileResponse(file, media_type="application/octet-stream", filename=file.name)

    @router.get("/archive", response_class=StreamingResponse)
    async def get_archive(capture_id: str) -> Response:
        """The whole capture as a .tar.gz file. `rankwatch analyze` reads the unpacked folder."""
        reports.check(captures.get(capture_id))
        return StreamingResponse(
            archive([store.folder(capture_id) / MANIFEST, *store.files(capture_id)], store.root),
            media_type="application/gzip",
            headers={"Content-Disposition": f'attachment; filename="capture-{capture_id}.tar.gz"'},
        )

    return router
