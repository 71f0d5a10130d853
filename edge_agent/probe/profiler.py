"""PyTorch's profiler, run beside a job that knows nothing of it."""

from __future__ import annotations

import _thread
import gc
import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from .capture_wire import CHUNK_BYTES, UnavailableError
from .device import is_capturing_graph
from .heap import family, instances
from .patches import Function, Patches, on_module_call

# For other threads to leave the profiler's callbacks. PyTorch frees what those write to without waiting.
_DRAIN_S = 0.1
# For the GPU to run the kernels of the last step. Those that it has not are missing from the trace.
_CATCH_UP_S = 5.0
_POLL_S = 0.001
_TEARDOWN = "TEARDOWN_CUPTI"


class _Farewell:
    """As a thread's local value, it calls back on that thread as it ends."""

    def __init__(self, callback: Function) -> None:
        self._callback = callback

    def __del__(self) -> None:
        self._callback()


class Profiler:
    """It follows the thread that starts it, and only that thread can stop it. Or else it follows them all."""

    def __init__(self, torch: Any, all_threads: bool) -> None:
        self.is_running = False
        # It was stopped because the job started a profiler of its own.
        self.gave_way = False
        self._torch = torch
        self._owner = None if all_threads else _thread.get_ident()
        self._pid = os.getpid()
        self._lock = _thread.allocate_lock()
        self._marker: Any = None
        self._stopper: Patches | None = None
        self._on_gpu = torch.cuda.is_initialized()
        self._guard = Patches("guards for the job's own profiler")
        for name in ("_prepare_profiler", "_enable_profiler"):
            self._guard.wrap(torch.autograd.profiler, name, self._giving_way)
        self._check_free()
        self._profile = self._build()
        self._profile.__enter__()
        self.is_running = True
        self._guard.apply(True)
        # Nothing could stop it once its thread has ended, and Python would stay profiled for ever.
        self._local: Any = _thread._local()
        self._local.farewell = _Farewell(partial(self._guard.attempt, self.stop))
        # How analysis matches the ranks' collectives. Older releases lack parts of it.
        with suppress(Exception):
            if about := torch.profiler.profile._get_distributed_info(None):
                torch.autograd._add_metadata_json("distributedInfo", json.dumps(about))

    def mark(self, step: int | None) -> None:
        """End the step under way, and begin the one with that number."""
        marker, self._marker = self._marker, None
        if marker is not None:
            marker.__exit__(None, None, None)
        if step is not None and self.is_running:
            self._marker = self._torch.autograd.profiler.record_function(f"ProfilerStep#{step}")
            self._marker.__enter__()

    def stop(self) -> None:
        """Stop now if this thread can, and else as soon as the profiled one next calls a module."""
        if not self.is_running or os.getpid() != self._pid:
            return
        with self._lock:
            if not self.is_running:
                return
            # A backward pass works on a copy of the thread's state, in which a stop would not last.
            is_busy = self._torch._C._current_graph_task_id() >= 0 or is_capturing_graph(self._torch)
            if self._owner in (None, _thread.get_ident()) and not is_busy:
                self._stop()
            elif self._stopper is None:
                self._stopper = on_module_call(self._torch, self.stop)

    def after_fork(self) -> None:
        """In a child, which would record for ever, stop recording."""
        self._unhook()
        if self.is_running:
            self._torch.autograd._enable_record_function(False)
            sys.setprofile(None)

    def export(self) -> Iterator[bytes]:
        """Yield the trace's JSON. PyTorch can only write it to a named file."""
        import tempfile

        with tempfile.TemporaryDirectory(prefix="rankwatch-", dir=_scratch_folder()) as folder:
            path = Path(folder, "trace.json")
            self._profile.export_chrome_trace(str(path))
            self._profile = None
            file = path.open("rb")
        with file:
            yield from iter(lambda: file.read(CHUNK_BYTES), b"")

    def _check_free(self) -> None:
        profiler = self._torch.autograd.profiler
        # One that is only warming up shows in no flag, and a second would silently empty it.
        if (
            getattr(profiler, "_is_profiler_enabled", False)
            or self._torch.autograd._profiler_enabled()
            or any(
                vars(other).get("entered") and vars(other).get("kineto_results") is None
                for other in instances(*family(profiler.profile))
            )
        ):
            raise UnavailableError(
                "The job is already profiling itself with torch.profiler, and a second profiler would empty "
                "its trace: analyse that trace, or capture again once it has stopped."
            )

    def _build(self) -> Any:
        torch = self._torch
        options = {"use_kineto": True, "record_shapes": True}
        if self._on_gpu:
            options |= {"use_cuda": True} if torch.__version__ < "2.3" else {"use_device": "cuda"}  # type: ignore[dict-item]
        if self._owner is None:
            try:
                options["experimental_config"] = torch._C._profiler._ExperimentalConfig(
                    profile_all_threads=True
                )
            except TypeError:
                raise UnavailableError(
                    f"torch {torch.__version__} can be profiled only from a training loop: give --steps."
                ) from None
        return torch.autograd.profiler.profile(**options)

    def _unhook(self) -> None:
        self._guard.discard()
        if self._stopper:
            self._stopper.discard()

    def _stop(self) -> None:
        torch = self._torch
        try:
            self._unhook()
            self.mark(None)
            if self._owner is None:
                torch.autograd._toggle_collection_dynamic(False, {torch.profiler.ProfilerActivity.CPU})
                time.sleep(_DRAIN_S)
            elif self._on_gpu:
                self._let_gpu_catch_up()
        finally:
            # A signal handler of the job's may have raised during the wait.
            self._switch_off()

    def _switch_off(self) -> None:
        # PyTorch would wait for all streams for ever, and one may hold a receive whose send is to come.
        self._profile.use_device = self._profile.use_cuda = None
        try:
            with self._tearing_down():
                self._profile.__exit__(None, None, None)
        finally:
            self.is_running = False
            self._local = None

    def _let_gpu_catch_up(self) -> None:
        cuda, until = self._torch.cuda, time.monotonic() + _CATCH_UP_S
        # After a fault on the GPU each call raises, and the profiler has to stop all the same.
        with suppress(RuntimeError):
            # A query would start a context on a GPU that the job does not use.
            if self._torch._C._cuda_hasPrimaryContext(cuda.current_device()):
                while not cuda.current_stream().query() and time.monotonic() < until:
                    time.sleep(_POLL_S)

    @contextmanager
    def _tearing_down(self) -> Iterator[None]:
        """Left in place, CUPTI slows each later launch. Taking it out crashes jobs that have CUDA graphs.

        It is taken out at the job's next call of CUDA, for which an exit would wait.
        """
        is_safe = (
            self._on_gpu
            and threading.main_thread().is_alive()
            and not self.gave_way
            and _TEARDOWN not in os.environ
            and not instances(*family(self._torch.cuda.CUDAGraph))
            and not gc.get_freeze_count()
        )
        if is_safe:
            os.environ[_TEARDOWN] = "1"
        try:
            yield
        finally:
            if is_safe:
                os.environ.pop(_TEARDOWN, None)

    def _giving_way(self, original: Function) -> Function:
        def start(*args: Any, **kwargs: Any) -> Any:
            self.gave_way = True
            self._guard.attempt(self.stop)
            return original(*args, **kwargs)

        return start


def _scratch_folder() -> str:
    """A container's root is often read-only."""
    for folder in (os.environ.get("TMPDIR", "/tmp"), "/tmp", "/dev/shm", "."):
        if os.access(folder, os.W_OK | os.X_OK):
            return folder
    raise UnavailableError("The job has no folder to write its trace in: give it a writable /tmp.")
