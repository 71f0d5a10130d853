"""Runs PyTorch's profiler in a job that does not know about it."""

from __future__ import annotations

import _thread
import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ..capture_wire import CHUNK_BYTES, UnavailableError
from ..support.cuda_readings import is_capturing_graph
from ..support.object_search import instances, with_subclasses
from ..support.patches import Function, Patches, on_module_call
from .budget import Pauses, TraceBudget
from .trace_writer import TraceWriter

# Time for other threads to leave the profiler's callbacks. PyTorch frees their buffers without waiting.
_DRAIN_S = 0.1
# Time for the GPU to run the last step's kernels. Kernels that have not run are missing from the trace.
_CATCH_UP_S = 0.5
_POLL_S = 0.001
# The fastest loop of operators makes 6,000 events in this time.
_BUDGET_POLL_S = 0.01


class _OnThreadExit:
    """When stored in a thread-local, this calls `callback` on that thread as the thread ends."""

    def __init__(self, callback: Function) -> None:
        self._callback = callback

    def __del__(self) -> None:
        self._callback()


class Profiler:
    """Profiles all threads. A background thread stops the profiler at its budget and writes the trace.

    Older releases of torch profile only the thread that starts the profiler (`_owner`), and only that thread
    can stop it.
    """

    def __init__(self, torch: Any, by_steps: bool, max_events: int, usual_bytes: int, pauses: Pauses) -> None:
        self.is_running = False
        # Why the trace ends before the capture does.
        self.cut = ""
        self._torch = torch
        self._pauses = pauses
        self._pid = os.getpid()
        self._lock = _thread.RLock()
        self._marker: Any = None
        self._stopper: Patches | None = None
        self._error: Exception | None = None
        self._file: Any = None
        self._on_gpu = torch.cuda.is_initialized()
        self._guard = Patches("guards for the job's own profiler")
        for name in ("_prepare_profiler", "_enable_profiler"):
            self._guard.wrap(torch.autograd.profiler, name, self._yield_to_job)
        self._folder = _scratch_folder()
        _check_no_other_profiler(torch)
        config = _config_for_all_threads(torch)
        if config is None and not by_steps:
            raise UnavailableError(
                f"torch {torch.__version__} can be profiled only from a training loop: give --steps."
            )
        self._owner = None if config else _thread.get_ident()
        self._writer = TraceWriter(torch, on_any_thread=config is not None)
        options = {"use_kineto": True, "record_shapes": True, "experimental_config": config}
        if self._on_gpu:
            options |= {"use_cuda": True} if torch.__version__ < "2.3" else {"use_device": "cuda"}
        self._profile = torch.autograd.profiler.profile(**options)
        # Held until the trace is written, and PyTorch is free for another profiler.
        self._writing = _thread.allocate_lock()
        self._writing.acquire()
        self._profile.__enter__()
        self.is_running = True
        try:
            self._budget = TraceBudget(torch, max_events, usual_bytes, self._writer.holds_gil)
        except BaseException:
            # Without a budget, the profiler would record forever.
            self.stop()
            self._write()
            raise
        self._guard.apply(True)
        if self._owner:
            # No other thread could stop the profiler after its owner has ended.
            self._local: Any = _thread._local()
            self._local.on_exit = _OnThreadExit(partial(self._guard.attempt, self.stop))
        # The analysis needs `distributedInfo` to match collectives. Older torch lacks some of these calls.
        with suppress(Exception):
            if about := torch.profiler.profile._get_distributed_info(None):
                torch.autograd._add_metadata_json("distributedInfo", json.dumps(about))
        try:
            _thread.start_new_thread(self._run, ())
        except RuntimeError:
            self.stop()
            self._run()

    def mark(self, step: int | None) -> None:
        """End the current step's range, and begin the range of `step` if the budget has room for it."""
        marker, self._marker = self._marker, None
        if marker is not None:
            marker.__exit__(None, None, None)
        if step and self.is_running and (reason := self._budget.limit_reached(ahead_ratio=(step + 1) / step)):
            self.cut = f"The trace ends after {step:,} step{'s' * (step > 1)}, {reason}"
            self.stop(after_gpu=True)
        if step is not None and self.is_running:
            self._marker = self._torch.autograd.profiler.record_function(f"ProfilerStep#{step}")
            self._marker.__enter__()

    def stop(self, after_gpu: bool = False) -> None:
        """Stop now if this thread can. Otherwise stop when the profiled thread next calls a module."""
        if not self.is_running or os.getpid() != self._pid:
            return
        torch = self._torch
        try:
            if after_gpu and self._on_gpu:
                _let_gpu_catch_up(torch)
        finally:
            # One of the job's signal handlers may have raised during the wait.
            with self._lock:
                if self.is_running and self._owner is None:
                    self.is_running = False
                    torch.autograd._toggle_collection_dynamic(False, {torch.profiler.ProfilerActivity.CPU})
                elif self.is_running:
                    self._stop_on_owner()

    def wait(self) -> None:
        """If the profiler has stopped, wait until the trace is written."""
        if not self.is_running and os.getpid() == self._pid:
            with self._writing:
                pass

    def after_fork(self) -> None:
        """Stop recording in a forked child, which would otherwise record forever."""
        self._unhook()
        if self.is_running:
            self._torch.autograd._enable_record_function(False)

    def export(self) -> Iterator[bytes]:
        """Yield the trace's JSON."""
        self.wait()
        if self._error:
            raise self._error
        with self._file as file:
            yield from iter(lambda: file.read(CHUNK_BYTES), b"")

    def close(self) -> None:
        """Stop, and drop a trace that has not been taken."""
        self.stop()
        self.wait()
        if self._file:
            self._file.close()

    def _run(self) -> None:
        try:
            try:
                while self.is_running:
                    time.sleep(_BUDGET_POLL_S)
                    if self.is_running and not self.cut and (reason := self._budget.limit_reached()):
                        elapsed_s = time.monotonic() - self._budget.began
                        self.cut = f"The trace ends after {elapsed_s:.2g} s, {reason}"
                        self.stop()
            finally:
                self._budget.close()
                self.stop()
                self._write()
        except Exception as error:
            self._error = error
        finally:
            self._unhook()
            self._writing.release()

    def _write(self) -> None:
        """Write the trace to a temporary file, because PyTorch can write only to a named file."""
        import tempfile

        # The thread that stopped the profiler may still be inside `stop`.
        with self._lock:
            profile, self._profile = self._profile, None
        if self._owner is None:
            time.sleep(_DRAIN_S)
        path = Path(self._folder, f"rankwatch-{os.urandom(8).hex()}", "trace.json")
        with suppress(OSError):
            path = Path(tempfile.mkdtemp(prefix="rankwatch-", dir=self._folder), path.name)
        try:
            # Call this even if the folder could not be made, because it also stops the profiler.
            self._writer.write(profile, path, self._pauses)
            self._file = path.open("rb")
        finally:
            with suppress(OSError):
                for each in path.parent.iterdir():
                    each.unlink()
                path.parent.rmdir()

    def _unhook(self) -> None:
        self._guard.discard()
        if self._stopper:
            self._stopper.discard()

    def _stop_on_owner(self) -> None:
        # A backward pass works on a copy of the thread's state, so a stop made there would be undone.
        is_busy = self._torch._C._current_graph_task_id() >= 0 or is_capturing_graph(self._torch)
        if self._owner == _thread.get_ident() and not is_busy:
            try:
                self.mark(None)
                self._writer.disable(self._profile, self._pauses)
            finally:
                self.is_running = False
                self._local = None
        elif self._stopper is None:
            self._stopper = on_module_call(self._torch, self.stop)

    def _yield_to_job(self, original: Function) -> Function:
        def start(*args: Any, **kwargs: Any) -> Any:
            if self.is_running:
                self.cut = self.cut or "The trace ends where the job started its own profiler."
            with self._pauses.during("stopping for the job's own profiler"):
                self._guard.attempt(self.stop)
                self.wait()
            return original(*args, **kwargs)

        return start


def _check_no_other_profiler(torch: Any) -> None:
    profiler = torch.autograd.profiler
    is_taken = getattr(profiler, "_is_profiler_enabled", False) or torch.autograd._profiler_enabled()
    # A profiler that is warming up sets no flag, and a second profiler would silently empty its trace. So
    # search the heap for one, but only if this table shows that the job has made a profiler.
    if not is_taken and "ProfilerStep" in profiler.KinetoStepTracker._step_dict:
        others = instances(*with_subclasses(profiler.profile))
        is_taken = others is None or any(
            vars(other).get("entered") and vars(other).get("kineto_results") is None for other in others
        )
    if is_taken:
        raise UnavailableError(
            "The job is already profiling itself with torch.profiler, and a second profiler would empty "
            "its trace: analyse that trace, or capture again once it has stopped."
        )


def _let_gpu_catch_up(torch: Any) -> None:
    until = time.monotonic() + _CATCH_UP_S
    # After a GPU fault every call raises, and the profiler must still be stopped.
    with suppress(RuntimeError):
        # A query would create a context on a GPU that the job does not use.
        if torch._C._cuda_hasPrimaryContext(torch.cuda.current_device()):
            while not torch.cuda.current_stream().query() and time.monotonic() < until:
                time.sleep(_POLL_S)


def _config_for_all_threads(torch: Any) -> Any:
    """`trace_only` skips the objects that only Python would read, which are a quarter of the memory."""
    for extra in ({"trace_only": True}, {}):
        with suppress(TypeError):
            return torch._C._profiler._ExperimentalConfig(profile_all_threads=True, **extra)
    return None


def _scratch_folder() -> str:
    """Return a writable folder. A container's root file system is often read-only."""
    for folder in (os.environ.get("TMPDIR", "/tmp"), "/tmp", "/dev/shm", "."):
        if os.access(folder, os.W_OK | os.X_OK):
            return folder
    raise UnavailableError("The job has no folder to write its trace in: give it a writable /tmp.")
