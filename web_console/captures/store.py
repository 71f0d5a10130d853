"""Stores each capture's manifest and files in a folder, within limits on age and disk space."""

import asyncio
import contextlib
import hashlib
import logging
import os
import secrets
import shutil
from collections.abc import AsyncIterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from rankwatch._internal.captures.model import (
    MANIFEST,
    Capture,
    CaptureFile,
    Origin,
    RankCapture,
    read_manifest,
    spare_bytes,
    write_manifest,
)
from rankwatch._internal.captures.orders import DamagedError, is_id, is_name
from rankwatch.errors import RankwatchError
from web_console.http_base.errors import NotFoundError, TooLargeError

_log = logging.getLogger(__name__)

# The largest trace that `analyze` is known to handle.
MAX_FILE_BYTES = 2 << 30
_MAX_FILES_PER_FOLDER = 256
# Every manifest is held in memory.
_MAX_CAPTURES = 5000
_WRITE_BYTES = 1 << 20
# A browser that is closed during an upload leaves the upload unfinished.
_ABANDONED_UPLOAD = timedelta(hours=1)
_TEMPORARY_PREFIX = ".arriving-"


@dataclass(frozen=True)
class Limits:
    """The console's flags for captures."""

    disk_bytes: int = 20_000_000_000
    # Long enough for the review of an incident.
    keep: timedelta = timedelta(days=14)
    running: int = 16


class CaptureStore:
    """There is no index, so a capture folder that is copied in appears after a restart."""

    def __init__(self, root: Path, limits: Limits) -> None:
        self.root = root.absolute()
        self._limits = limits
        self._captures: dict[str, Capture] = {}
        self._used: dict[str, int] = {}
        self._arriving_bytes = 0
        try:
            self.root.mkdir(0o700, parents=True, exist_ok=True)
            folders = [folder for folder in self.root.iterdir() if is_id(folder.name)]
        except OSError as error:
            raise RankwatchError(
                f"Cannot use {root}: {error.strerror}. Choose another --data-dir."
            ) from error
        for folder in folders:
            self._load(folder)

    def _load(self, folder: Path) -> None:
        try:
            capture = read_manifest(folder)
        except RankwatchError as error:
            _log.warning("Skipped a capture that cannot be read: %s", error)
            return
        capture.id = folder.name
        for temporary in folder.glob(f"{_TEMPORARY_PREFIX}*"):
            temporary.unlink()
        self._captures[capture.id] = capture
        self._set_expiry(capture)
        self.measure(capture.id)

    @property
    def used_bytes(self) -> int:
        return sum(self._used.values())

    def get(self, capture_id: str) -> Capture:
        if capture_id not in self._captures:
            raise NotFoundError(f"There is no capture {capture_id[:100]}. It may have expired.")
        return self._captures[capture_id]

    def all(self) -> list[Capture]:
        """Return the captures, the newest first."""
        return sorted(self._captures.values(), key=lambda capture: capture.created_at, reverse=True)

    def folder(self, capture_id: str) -> Path:
        return self.root / self.get(capture_id).id

    def files(self, capture_id: str) -> list[Path]:
        """Return a capture's files, without its manifest and its cached reports."""
        folder = self.folder(capture_id)
        found = (*folder.glob("[!.]*"), *folder.glob("[!.]*/[!.]*"))
        return sorted(path for path in found if path.is_file() and path != folder / MANIFEST)

    def file(self, capture_id: str, name: str) -> Path | None:
        """Return the file that is called NAME or FOLDER/NAME."""
        path = self.folder(capture_id) / name
        return path if all(map(is_name, name.split("/", 1))) and path.is_file() else None

    def add(self, capture: Capture) -> None:
        """Raises `OSError`."""
        self.expire()
        (self.root / capture.id).mkdir(exist_ok=True)
        write_manifest(capture, self.root / capture.id)
        self._captures[capture.id] = capture

    def save(self, capture: Capture) -> None:
        """Write the manifest. Raises `OSError`."""
        if capture.id in self._captures:
            self._set_expiry(capture)
            write_manifest(capture, self.root / capture.id)
            if capture.finished:
                self.measure(capture.id)

    def _set_expiry(self, capture: Capture) -> None:
        ended = capture.finished_at
        capture.expires_at = ended + self._limits.keep if ended and not capture.baseline else None

    def measure(self, capture_id: str) -> None:
        """Measure a folder's disk use again, including its cached reports."""
        used = 0
        for path in (self.root / capture_id).rglob("*"):
            with contextlib.suppress(OSError):
                used += path.stat().st_size
        if capture_id in self._captures:
            self._used[capture_id] = used

    def remove(self, capture_id: str) -> None:
        del self._captures[capture_id]
        self._used.pop(capture_id, None)
        shutil.rmtree(self.root / capture_id, ignore_errors=True)

    def _evictable(self) -> list[Capture]:
        """Return the captures that may be deleted, in order. Periodic ones go first, since they recur."""
        finished = (each for each in self._captures.values() if each.finished and not each.baseline)
        return sorted(finished, key=lambda each: (each.origin != Origin.PERIODIC, each.created_at))

    def remove_abandoned_uploads(self) -> None:
        oldest = datetime.now(UTC) - _ABANDONED_UPLOAD
        for capture in self.all():
            if capture.origin == Origin.UPLOAD and not capture.finished and capture.created_at < oldest:
                self.remove(capture.id)

    def expire(self) -> None:
        """Remove what is too old, and what is beyond the limits."""
        now = datetime.now(UTC)
        for capture in list(self._captures.values()):
            if capture.expires_at and capture.expires_at <= now:
                self.remove(capture.id)
        for capture in self._evictable():
            if len(self._captures) < _MAX_CAPTURES and self.used_bytes <= self._limits.disk_bytes:
                break
            self.remove(capture.id)

    def _make_room(self, size_bytes: int, own_id: str) -> None:
        allowed, spare = self._limits.disk_bytes - self.used_bytes, spare_bytes(self.root)
        lacking = self._arriving_bytes + size_bytes - min(allowed, spare)
        if lacking <= 0:
            return
        evicted = []
        for capture in self._evictable():
            if lacking > 0 and capture.id != own_id:
                evicted.append(capture.id)
                lacking -= self._used.get(capture.id, 0)
        if lacking > 0 and spare < allowed:
            # Other data has filled the volume. `OSError` makes the agent keep its copy and try again.
            raise OSError("The volume of the console's --data-dir is full: make room on it.")
        if lacking > 0:
            raise TooLargeError(
                f"The console's {self._limits.disk_bytes / 1e6:,.0f} MB for captures are full. "
                "Raise --captures-mb, or delete a baseline."
            )
        for capture_id in evicted:
            self.remove(capture_id)

    async def receive(
        self,
        capture: Capture,
        rank: RankCapture,
        name: str,
        content: AsyncIterable[bytes],
        size_bytes: int,
        sha256: str = "",
    ) -> None:
        """Store a file of known size atomically, and sync it to the disk."""
        others = [file for file in rank.files if file.name != name]
        if size_bytes > MAX_FILE_BYTES or len(others) >= _MAX_FILES_PER_FOLDER:
            raise TooLargeError(
                f"A folder holds at most {_MAX_FILES_PER_FOLDER} files of {MAX_FILE_BYTES >> 30} GiB."
            )
        self._make_room(size_bytes, capture.id)
        temporary = self.folder(capture.id) / f"{_TEMPORARY_PREFIX}{secrets.token_hex(4)}"
        self._arriving_bytes += size_bytes
        try:
            digest = await _write(temporary, content, size_bytes)
            if sha256 and digest != sha256:
                raise DamagedError(f"{rank.folder}/{name} does not match its checksum.")
            path = self.folder(capture.id) / rank.folder / name
            path.parent.mkdir(exist_ok=True)
            temporary.replace(path)
        finally:
            self._arriving_bytes -= size_bytes
            temporary.unlink(missing_ok=True)
        # Other files of this rank may have arrived meanwhile.
        others = [file for file in rank.files if file.name != name]
        rank.files = [*others, CaptureFile(name, size_bytes, digest)]
        self._used[capture.id] = self._used.get(capture.id, 0) + size_bytes


async def _write(path: Path, content: AsyncIterable[bytes], size_bytes: int) -> str:
    digest, held, left = hashlib.sha256(), bytearray(), size_bytes
    with path.open("wb") as file:

        def write(*, last: bool) -> None:
            digest.update(held)
            file.write(held)
            held.clear()
            if last:
                file.flush()
                os.fsync(file.fileno())

        async for chunk in content:
            if (left := left - len(chunk)) < 0:
                break
            held += chunk
            if len(held) >= _WRITE_BYTES:
                await asyncio.to_thread(write, last=False)
        if left:
            raise DamagedError(f"A file did not have the {size_bytes:,} bytes that it was said to have.")
        await asyncio.to_thread(write, last=True)
    return digest.hexdigest()
