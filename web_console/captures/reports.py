"""Builds analyses and comparisons in a subprocess on first use, and caches them beside the capture."""

import asyncio
import contextlib
import hashlib
import json
import logging
import os
import pickle
import sys
import weakref
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from rankwatch._internal.captures.model import Capture
from rankwatch.errors import RankwatchError
from web_console.captures import worker
from web_console.captures.store import CaptureStore
from web_console.captures.worker import ADVICE, TIMEOUT_S
from web_console.http_base.errors import BusyError, ConflictError

_log = logging.getLogger(__name__)

_WORKERS = 2
_MAX_WAITING = 32
# Enough for the analysis and three comparisons, at two files each. A page takes 5 MB or more.
_MAX_KEPT_FILES = 8


class ReportFiles(NamedTuple):
    document: Path
    page: Path


class Reports:
    def __init__(self, store: CaptureStore) -> None:
        self._store = store
        self._workers = asyncio.Semaphore(_WORKERS)
        self._waiting = 0
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._release = metadata.version("rankwatch")

    @staticmethod
    def check(capture: Capture) -> None:
        """Refuse a capture that has nothing to analyse."""
        if not capture.finished:
            raise ConflictError(f"Capture {capture.id} is still under way.")
        if not capture.has_files:
            raise ConflictError(f"Capture {capture.id} has no files. {capture.message}")

    async def analysis(self, capture_id: str) -> ReportFiles:
        """Return the JSON and the HTML report of `rankwatch analyze`."""
        self.check(self._store.get(capture_id))
        return await self._build(worker.write_analysis, capture_id)

    async def comparison(self, base_id: str, capture_id: str) -> ReportFiles:
        """Return the JSON and the HTML report of `rankwatch diff`."""
        self.check(self._store.get(base_id))
        self.check(self._store.get(capture_id))
        return await self._build(worker.write_comparison, base_id, capture_id)

    async def analyse_upload(self, capture_id: str) -> None:
        """Analyse an upload that is not finished yet. The result decides its outcome."""
        await self._build(worker.write_analysis, capture_id)

    async def _build(self, write: Callable[..., None], *capture_ids: str) -> ReportFiles:
        key = self._fingerprint(capture_ids)
        cache = self._store.folder(capture_ids[-1]) / ".cache"
        files = ReportFiles(cache / f"{key}.json", cache / f"{key}.html")
        async with self._locks.setdefault(key, asyncio.Lock()):
            if not all(map(Path.exists, files)):
                cache.mkdir(exist_ok=True)
                # Pass relative paths, so that no report shows where the console stores its files.
                await self.run(write, *map(Path, capture_ids), *files)
                kept = sorted(cache.glob("[!.]*"), key=lambda path: path.stat().st_mtime_ns)
                for old in kept[:-_MAX_KEPT_FILES]:
                    old.unlink()
                self._store.measure(capture_ids[-1])
        return files

    def _fingerprint(self, capture_ids: tuple[str, ...]) -> str:
        files = [(path, path.stat()) for each in capture_ids for path in self._store.files(each)]
        parts = [self._release, *((str(path), stat.st_size, stat.st_mtime_ns) for path, stat in files)]
        return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]

    async def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a top-level function in a process with limited memory and time. Its result must be JSON."""
        if self._waiting >= _MAX_WAITING:
            raise BusyError(f"{self._waiting} analyses are waiting: try again in a minute.")
        self._waiting += 1
        try:
            async with self._workers:
                answer = await self._call(pickle.dumps((function, arguments)))
        finally:
            self._waiting -= 1
        if "error" in answer:
            raise RankwatchError(answer["error"])
        return answer["result"]

    async def _call(self, call: bytes) -> Any:
        # -P keeps the working folder off `sys.path`. That folder holds files from jobs and uploads.
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", worker.__name__),
            cwd=self._store.root,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            start_new_session=True,
        )
        try:
            answer, stderr = await asyncio.wait_for(process.communicate(call), TIMEOUT_S)
        except TimeoutError:
            raise RankwatchError(f"The analysis took more than {TIMEOUT_S} s. {ADVICE}") from None
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()
        if process.returncode:
            _log.warning("An analysis failed: %s", stderr[-2000:].decode(errors="replace"))
            raise RankwatchError(f"The analysis ended with status {process.returncode}. {ADVICE}")
        return json.loads(answer)
