"""Limits what a trace may cost the job, and records when a capture has paused the job."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ..memory.host_memory import resident_bytes
from ..support.patches import Function, Patches

# An event uses about 400 bytes of the job's memory while the profiler runs, and 3 KB while it is written.
DEFAULT_MAX_EVENTS = 50_000
_RECORDED_EVENT_BYTES = 400
# An operator with thousands of inputs uses far more, so memory growth is also limited to this per event.
_MAX_EVENT_BYTES = 2000
# A CUDA graph's kernels have no operator and cannot be counted, so they are estimated at this rate.
_GRAPH_EVENTS_PER_S = 50_000
# PyTorch stores operators in blocks, and has a counter of the blocks. Its symbol depends on the compiler.
_EVENTS_PER_BLOCK = 512
_BLOCK_COUNTERS = [
    "_ZZN5torch8profiler4impl19ThreadLocalSubqueue14TorchOpStorage10EventBlockINS1_21KinetoObserverContext"
    f"5EventELm512EE{constructor}EvE8counter_"
    for constructor in ("C4", "C1")
]
# Shorter pauses are lost in a step's own noise.
_MIN_PAUSE_NS = 2_000_000
_MAX_PAUSES = 64


class Pauses:
    """The start, end and reason of each time that the capture blocked a job's thread or held the GIL."""

    def __init__(self) -> None:
        self.spans: list[tuple[int, int, str]] = []

    @contextmanager
    def during(self, reason: str) -> Iterator[None]:
        """Record the `with` block as a pause."""
        start_ns = time.time_ns()
        try:
            yield
        finally:
            end_ns = time.time_ns()
            # An outer pause replaces the pauses inside it.
            earlier = [span for span in self.spans if span[0] < start_ns]
            if end_ns - start_ns >= _MIN_PAUSE_NS and len(earlier) < _MAX_PAUSES:
                self.spans = [*earlier, (start_ns, end_ns, reason)]


def torch_library() -> Any:
    """Return PyTorch's C++ library, whose calls release the GIL. Raises `OSError` or `ImportError`."""
    import ctypes

    return ctypes.CDLL("libtorch_cpu.so", os.RTLD_NOLOAD | os.RTLD_LAZY)


def _block_counter() -> Any:
    for name in _BLOCK_COUNTERS:
        with suppress(OSError, ImportError, ValueError):
            import ctypes

            return ctypes.c_uint64.in_dll(torch_library(), name)
    return None


class TraceBudget:
    """Counts a running profiler's events, until `close`.

    `max_events` is 0 for the default. `usual_bytes` is the most memory that the job is expected to have.
    """

    def __init__(self, torch: Any, max_events: int, usual_bytes: int, holds_gil: bool) -> None:
        # If writing holds the GIL, halve the default, so that it takes under a second on a busy machine.
        self._max_events = max_events or DEFAULT_MAX_EVENTS // (2 if holds_gil else 1)
        self.began = time.monotonic()
        self._usual_bytes = max(usual_bytes, resident_bytes())
        self._on_gpu = torch.cuda.is_initialized()
        self._counter = _block_counter()
        self._first_block = 0 if self._counter is None else self._counter.value
        self._replayed_at: float | None = None
        self._patches = Patches("replays of CUDA graphs")
        self._patches.wrap(torch.cuda.CUDAGraph, "replay", self._replaying)
        self._patches.apply(True)

    def limit_reached(self, ahead_ratio: float = 1) -> str:
        """Describe the limit that is reached, or return "". Events are multiplied by `ahead_ratio` first."""
        grown_bytes = resident_bytes() - self._usual_bytes
        events = 0 if self._counter is None else (self._counter.value - self._first_block) * _EVENTS_PER_BLOCK
        # Kernels are not counted, and Triton or cuDNN can launch many with no operator.
        if self._counter is None or self._on_gpu:
            events = max(events, grown_bytes / _RECORDED_EVENT_BYTES)
        if self._replayed_at is not None:
            events += (time.monotonic() - self._replayed_at) * _GRAPH_EVENTS_PER_S
        if events * ahead_ratio > self._max_events:
            return f"at its budget of {self._max_events:,} events: --max-events raises that."
        if grown_bytes > max(self._max_events, DEFAULT_MAX_EVENTS) * _MAX_EVENT_BYTES:
            return f"as the job had grown by {grown_bytes / 1e6:,.0f} MB: --max-events allows more."
        return ""

    def close(self) -> None:
        self._patches.discard()

    def _replaying(self, original: Function) -> Function:
        def replay(graph: Any, *args: Any, **kwargs: Any) -> Any:
            self._replayed_at = self._replayed_at or time.monotonic()
            return original(graph, *args, **kwargs)

        return replay
