"""Stores existing traces as a capture, in three steps: begin, put each file, finish."""

import re
from collections.abc import AsyncIterable

from rankwatch._internal.captures.model import (
    MAX_RANKS,
    Capture,
    CaptureRequest,
    CaptureState,
    Origin,
    RankCapture,
    RankState,
    checked,
)
from rankwatch.errors import RankwatchError
from web_console.captures.service import Captures
from web_console.http_base.errors import BusyError, ConflictError, TooLargeError

_MAX_OPEN = 16
_MAX_NAME_LENGTH = 120


def begin(captures: Captures, by: str, job: str, note: str) -> Capture:
    if sum(each.origin == Origin.UPLOAD and not each.finished for each in captures.all()) >= _MAX_OPEN:
        raise BusyError(f"{_MAX_OPEN} uploads are unfinished: finish or delete one.")
    request = CaptureRequest(job, note=note)
    checked(request)
    capture = Capture(
        request=request, state=CaptureState.RUNNING, origin=Origin.UPLOAD, ordered_by=by, job=job
    )
    captures.log.add(by, "upload", capture.id, note)
    captures.store.add(capture)
    return capture


async def put(
    captures: Captures, capture_id: str, path: str, content: AsyncIterable[bytes], size_bytes: int
) -> Capture:
    """Add NAME or FOLDER/NAME."""
    capture = _open(captures, capture_id)
    parent, _, name = path.rpartition("/")
    folder, name = _safe_name(parent or "files").replace(".", "_"), _safe_name(name)
    if not (rank := next((each for each in capture.ranks if each.folder == folder), None)):
        if len(capture.ranks) >= MAX_RANKS:
            raise TooLargeError(f"An upload has at most {MAX_RANKS} folders.")
        capture.ranks.append(rank := RankCapture(folder, job=capture.job, state=RankState.UPLOADING))
    if any(file.name == name for file in rank.files):
        raise ConflictError(f"The upload already has a file {folder}/{name}: give this one another name.")
    await captures.store.receive(capture, rank, name, content, size_bytes)
    captures.store.save(capture)
    return capture


async def finish(captures: Captures, capture_id: str) -> Capture:
    """End the upload. It has failed if nothing in it can be analysed."""
    capture = _open(captures, capture_id)
    if not capture.has_files:
        raise ConflictError("The upload has no files yet.")
    capture.ranks = [rank for rank in capture.ranks if rank.files]
    try:
        await captures.reports.analyse_upload(capture_id)
    except BusyError:
        raise
    except RankwatchError as error:
        state, message = RankState.FAILED, str(error)
    else:
        state, message = RankState.DONE, ""
    for rank in _open(captures, capture_id).ranks:
        rank.state, rank.message, rank.progress_ratio = state, message, 1.0
    captures.finish(capture)
    return capture


def _open(captures: Captures, capture_id: str) -> Capture:
    capture = captures.get(capture_id)
    if capture.origin != Origin.UPLOAD or capture.finished:
        raise ConflictError(f"Capture {capture_id} is not an open upload.")
    return capture


def _safe_name(name: str) -> str:
    """Return a safe file name. A long name keeps its end, which has the rank and the suffix."""
    return re.sub(r"^[.+-]|[^A-Za-z0-9_.+-]", "_", name[-_MAX_NAME_LENGTH:]) or "_"
