"""Stops PyTorch's profiler and writes its trace, at about 20 µs per event, while the job goes on."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..capture_wire import UnavailableError
from ..native import libraries
from .budget import Pauses, torch_library

_PREFIX = "_ZN5torch8autograd8profiler"
# `disableProfiler`, `ProfilerResult::save` and `~ProfilerResult`. Mangling encodes the argument types.
_FUNCTIONS = (
    f"{_PREFIX}15disableProfilerEv",
    f"{_PREFIX}14ProfilerResult4saveERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE",
    f"{_PREFIX}14ProfilerResultD1Ev",
)


class TraceWriter:
    """Calls PyTorch's C++ without the GIL if it can, and otherwise the Python API, which holds the GIL."""

    def __init__(self, torch: Any, on_any_thread: bool) -> None:
        self._torch = torch
        self._write: Any = None
        with suppress(OSError, AttributeError, ImportError):
            if on_any_thread:
                self._functions = [getattr(torch_library(), name) for name in _FUNCTIONS]
                self._write = libraries.load("trace_writer", holds_gil=False).write_trace
        self.holds_gil = self._write is None

    def disable(self, profile: Any, pauses: Pauses) -> None:
        """Stop the profiler through Python."""
        # `__exit__` would wait for all streams, and a stream may hold a receive whose send is not issued yet.
        with pauses.during("stopping the profiler"):
            try:
                profile.kineto_results = self._torch.autograd._disable_profiler()
            finally:
                self._mark_stopped(profile)

    def write(self, profile: Any, path: Path, pauses: Pauses) -> None:
        """Stop the profiler if it still runs, write its trace, and free it."""
        if self._write is None:
            if profile.entered:
                self.disable(profile, pauses)
            with pauses.during("writing the trace"):
                try:
                    profile.kineto_results.save(str(path))
                finally:
                    profile.kineto_results = None
            return
        import ctypes

        self._mark_stopped(profile)
        name = os.fsencode(path)
        failed_step = self._write(*self._functions, name, ctypes.c_size_t(len(name)))
        # The events were in this thread's malloc arena, where the job could not reuse the memory.
        with suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))
        if failed_step:
            verb = "stop" if failed_step == 1 else "write its trace"
            raise UnavailableError(f"PyTorch's profiler failed to {verb}. The job goes on.")

    def _mark_stopped(self, profile: Any) -> None:
        profile.entered = False
        with suppress(AttributeError):
            self._torch.autograd.profiler._run_on_profiler_stop()
