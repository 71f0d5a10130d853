"""`rankwatch run --memory-history`: takes and saves heap snapshots for as long as the process lives."""

from __future__ import annotations

import _thread
import itertools
import os
import re
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

from .. import wire
from ..capture_wire import UnavailableError
from .gpu_memory import GpuMemory
from .host_memory import HostMemory, resident_bytes

# The folder, the most seconds between snapshots, and the depth of host stacks (0 traces only the GPU).
HistorySettings = tuple[str, float, int]

_GPU_EVENTS = 10_000
_POLL_S = 0.5
# A young process gets snapshots sooner: after this share of its age, but at least this far apart.
_AGE_RATIO = 0.25
_MIN_INTERVAL_S = 2.0
# The kernel's OOM killer gives no warning, so growth by this share triggers an early snapshot.
_GROWTH_RATIO = 0.1
# With fewer snapshots no file is written. This avoids a folder for each short-lived process, and keeps the
# previous file for a while after the sampler has started over.
_MIN_SNAPSHOTS = 3
# A job may catch an out-of-memory error and try again many times a second.
_MIN_FAILURE_INTERVAL_S = 10.0
_EXIT_WAIT_S = 5.0
# A process that imports this many modules this soon is still starting, so tracing is stopped for now.
_STARTING_S = 60.0
_MAX_TRACED_IMPORTS = 50
_CPU_ALLOCATOR_FAILED = re.compile(r"DefaultCPUAllocator: .*tried to allocate (\d+) bytes")


class History:
    """Has a thread of its own, from `start` until `finish` or `close`."""

    def __init__(self, folder: str, period_s: float, frames: int) -> None:
        self._root = Path(folder)
        self._period_s = period_s
        self._frames = frames
        self._host: HostMemory | None = None
        self._gpu: GpuMemory | None = None
        self._has_tried_gpu = False
        self._has_warned_of_gpu = False
        # When the host's tracing began, and how many modules there were.
        self._traced_from = 0.0, 0
        self._is_stopping = False
        self._failed_at = -_MIN_FAILURE_INTERVAL_S
        self._folder: Path | None = None
        self._lock = _thread.allocate_lock()

    def start(self) -> None:
        _thread.start_new_thread(self._run, ())

    def finish(self) -> None:
        """Stop. If the process is dying of an out-of-memory error, first save what its frames still hold."""
        if self._is_stopping or not self._lock.acquire(timeout=_EXIT_WAIT_S):
            return
        self._is_stopping = True
        with suppress(Exception):
            if self._host and (failure := _host_failure(getattr(sys, "last_value", None))):
                self._host.snapshots.failure = failure
                self._save()
        self._lock.release()

    def close(self) -> None:
        """Stop tracing, in a process that goes on."""
        with self._lock:
            self._is_stopping = True
            pools: list[HostMemory | GpuMemory] = [each for each in (self._host, self._gpu) if each]
            self._host = self._gpu = None
        for pool in pools:
            with suppress(Exception):
                pool.close()

    def abandon(self) -> None:
        """In a forked child, leave the parent's files alone."""
        self._is_stopping = True

    def _run(self) -> None:
        born = counted = time.monotonic()
        modules = resident = 0
        wire.name_thread("rankwatch-work")
        try:
            while not self._is_stopping and not _is_loader_worker():
                with self._lock:
                    if self._is_stopping:
                        return
                    modules, before = len(sys.modules), modules
                    is_new = self._switch_on(is_settled=modules == before)
                    waited_s, age_s = time.monotonic() - counted, time.monotonic() - born
                    is_due = waited_s >= min(self._period_s, max(_MIN_INTERVAL_S, age_s * _AGE_RATIO))
                    is_urgent = resident_bytes() > resident or (self._host and self._host.sampler.is_full)
                    if is_new or is_due or (is_urgent and waited_s >= _MIN_INTERVAL_S):
                        self._save()
                        counted, resident = time.monotonic(), int(resident_bytes() * (1 + _GROWTH_RATIO))
                time.sleep(_POLL_S)
        except Exception as error:
            _warn(f"It has stopped, and the job goes on: {error!r}")
        if not self._is_stopping:
            self.close()

    def _switch_on(self, is_settled: bool) -> bool:
        torch = sys.modules.get("torch")
        is_importing = torch is not None and getattr(torch.__spec__, "_initializing", False)
        if not self._has_tried_gpu and torch and not is_importing and torch.cuda.is_initialized():
            self._has_tried_gpu = True
            try:
                self._gpu = GpuMemory(torch, _GPU_EVENTS)
                torch._C._cuda_attach_out_of_memory_observer(self._on_gpu_failure)
            except UnavailableError as error:
                _warn(str(error))
            return True
        # Memory that imports allocate is never freed, and would look like a leak.
        if self._host:
            since, modules = self._traced_from
            is_young = time.monotonic() - since < _STARTING_S
            is_starting = is_importing or (is_young and len(sys.modules) - modules > _MAX_TRACED_IMPORTS)
            if is_starting or not self._host.sampler.is_on:
                host, self._host = self._host, None
                host.close()
        elif self._frames and is_settled and not is_importing:
            try:
                self._host = HostMemory(self._frames)
            except UnavailableError as error:
                self._frames = 0
                _warn(str(error))
            self._traced_from = time.monotonic(), len(sys.modules)
            return True
        return False

    def _on_gpu_failure(self, *_: Any) -> None:
        """PyTorch calls this on the allocating thread, just before it raises an out-of-memory error."""
        now = time.monotonic()
        if self._is_stopping or now - self._failed_at < _MIN_FAILURE_INTERVAL_S:
            return
        # The step has failed anyway, so the first snapshot is worth whatever time it takes.
        is_first, self._failed_at = self._failed_at < 0, now
        if self._lock.acquire(timeout=_EXIT_WAIT_S):
            try:
                with suppress(Exception):
                    self._save(at_any_cost=is_first)
            finally:
                self._lock.release()

    def _save(self, *, at_any_cost: bool = False) -> None:
        if gpu := self._gpu:
            gpu.take_snapshot(at_any_cost=at_any_cost)
            try:
                self._write(gpu.file, gpu.contents(at_any_cost=at_any_cost))
            except UnavailableError as error:
                if not self._has_warned_of_gpu:
                    _warn(str(error))
                self._has_warned_of_gpu = True
        if host := self._host:
            host.take_snapshot()
            is_full = host.sampler.is_full
            if len(host.snapshots) >= _MIN_SNAPSHOTS or host.snapshots.failure or is_full:
                self._write(host.file, host.contents())
            if is_full:
                host.start_over()

    def _write(self, name: str, contents: bytes) -> None:
        # A full disk may have room again at the next snapshot.
        with suppress(OSError):
            self._folder = self._folder or _new_folder(self._root)
            self._folder.mkdir(parents=True, exist_ok=True)
            draft = self._folder / f".{name}"
            draft.write_bytes(contents)
            draft.replace(self._folder / name)


def _warn(text: str) -> None:
    with suppress(OSError, ValueError):
        print(f"rankwatch --memory-history: {text}", file=sys.stderr)


def _new_folder(root: Path) -> Path:
    """Create a unique folder. PIDs are not unique: restarted and identical containers reuse them."""
    rank = os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or ""
    name = (f"rank{rank}-" if re.fullmatch(r"[0-9]{1,7}", rank) else "") + f"pid{os.getpid()}"
    root.mkdir(parents=True, exist_ok=True)
    folder, numbers = root / name, itertools.count(2)
    while True:
        with suppress(FileExistsError):
            folder.mkdir()
            return folder
        folder = root / f"{name}.{next(numbers)}"


def _is_loader_worker() -> bool:
    """A data-loader worker runs mostly Python, so tracing would slow it and starve the job of data."""
    return getattr(sys.modules.get("torch.utils.data._utils.worker"), "_worker_info", None) is not None


def _host_failure(error: BaseException | None) -> dict[str, Any] | None:
    found = _CPU_ALLOCATOR_FAILED.search(str(error)) if isinstance(error, RuntimeError) else None
    if error is None or not (found or isinstance(error, MemoryError)):
        return None
    frames = [
        [frame.f_code.co_filename, line or 0, frame.f_code.co_name]
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    return {"requested_bytes": int(found[1]) if found else 0, "stack": frames[::-1]}
