"""The stages of a capture inside the job. The profiler allocates memory, so `memory` has its own stage."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from .. import capture_wire as names
from ..capture_wire import FAILED, GPU_KERNEL, MEMORY, OK, PARTIAL, SKIPPED, Record, UnavailableError, Window
from ..memory.gpu_memory import GpuMemory
from ..memory.host_memory import HostMemory, resident_bytes
from ..support.patches import reraise_if_from_job
from .budget import DEFAULT_MAX_EVENTS, Pauses
from .calls import Calls
from .profiler import Profiler
from .scalars import Scalars

# Heap snapshots per window. Each snapshot pauses the job for a few milliseconds.
SNAPSHOTS = 10
# Enough to get from an operator in a deep model back to the job's own code.
_FRAMES = 64
# The allocator's events take up to a few kilobytes each, and reading this many pauses the job for 0.2 s.
_GPU_EVENTS = 20_000
_TRACE_LOST = "The trace is lost: the profiler cannot stop until the training thread runs the model again."

Remarks = dict[str, tuple[str, str]]
File = tuple[str, Iterable[bytes]]


class CaptureStage:
    """One window of a capture. The base class records nothing: it serves types that the agent records.

    A subclass records the capture type `name` inside the job, and `stages_for` finds it by that name.
    `Schedule` calls `arm`, `begin`, `between` and `end`, in this order. `CaptureSession` then reads `parts`,
    and always calls `close`.

    In a capture by steps, `begin`, `on_loss`, `between` and `end` run on the training thread. `wait` runs on
    the thread that stops the probe, and `after_fork` in a forked child. Everything else runs on the capture's
    thread. No method may raise: use `isolate_errors`. Each method holds the GIL, so it must be short, or
    report the pause with `_pauses.during`.
    """

    name = ""
    # Only the profiler shares the first window with the types that the agent records.
    has_own_window = True

    def __init__(self, types: list[str], remarks: Remarks, pauses: Pauses) -> None:
        self.window = Window(types=types, start_ns=0, end_ns=0, steps=0, number=-1)
        self._pauses = pauses
        self._remarks = remarks

    @property
    def is_still_recording(self) -> bool:
        """Whether something is still on that only the training thread can switch off."""
        return False

    def observe(self) -> None:
        """Called many times a second while this stage is the next or the current stage."""

    def arm(self) -> None:
        """Prepare to record. Called a whole step before `begin`."""

    def begin(self, by_steps: bool) -> None:
        self.window["start_ns"] = time.time_ns()

    def on_loss(self, loss: Any) -> None:
        """Called on the first stage only, with the scalar from which a backward pass begins."""

    def between(self, done: int, total: int, optimizer: Any) -> None:
        """Called at the end of each step, or of each time slice in a capture by the clock."""

    def end(self) -> None:
        """Stop whatever the calling thread can stop. May be called more than once."""
        self.window["end_ns"] = self.window["end_ns"] or time.time_ns()

    def limit_reached(self) -> str:
        """Return a message if the stage has reached a limit, or else an empty string."""
        return ""

    def parts(self) -> Iterator[tuple[str, bytes, bool]]:
        """Yield the recorded files in chunks: the file's name, some bytes, and whether that was the end."""
        with self.isolate_errors():
            for name, parts in self._files():
                for part in parts:
                    yield name, part, False
                yield name, b"", True

    def wait(self) -> None:
        """After `end`, block until any background work has finished."""

    def close(self) -> None:
        """Remove all hooks and free what was recorded."""

    def after_fork(self) -> None:
        """Switch off whatever the child has inherited."""

    @contextmanager
    def isolate_errors(self) -> Iterator[None]:
        """Record an error as this capture type's outcome, so that the other types go on."""
        try:
            yield
        except UnavailableError as error:
            self._remarks[self.name] = FAILED, str(error)
        except Exception as error:
            reraise_if_from_job(error)
            self._remarks[self.name] = FAILED, f"Recording it failed inside the job: {error!r}"

    def _files(self) -> Iterator[File]:
        return iter(())


class ProfilerStage(CaptureStage):
    """Records the type `gpu_kernel`, in the same window as the types that the agent records."""

    name = GPU_KERNEL
    has_own_window = False

    def __init__(
        self, types: list[str], remarks: Remarks, pauses: Pauses, torch: Any, request: Record
    ) -> None:
        super().__init__(types, remarks, pauses)
        self._torch = torch
        self._max_events = request.get("max_events", 0)
        self._wants_calls = request.get("python_calls", False)
        self._profiler: Profiler | None = None
        self._scalars: Scalars | None = None
        self._calls: Calls | None = None
        # The lowest and highest resident memory of the job before the window began.
        self._least_bytes = self._most_bytes = resident_bytes()

    @property
    def is_still_recording(self) -> bool:
        return self._profiler is not None and self._profiler.is_running

    def observe(self) -> None:
        if not self.window["start_ns"]:
            now_bytes = resident_bytes()
            self._least_bytes = min(self._least_bytes, now_bytes)
            self._most_bytes = max(self._most_bytes, now_bytes)

    def begin(self, by_steps: bool) -> None:
        # Add a margin: memory use varies within a step, and the samples may have missed its peak.
        usual_bytes = self._most_bytes + (self._most_bytes - self._least_bytes) // 2
        with self.isolate_errors(), self._pauses.during("starting the profiler"):
            self._profiler = Profiler(self._torch, by_steps, self._max_events, usual_bytes, self._pauses)
            self._scalars = Scalars(self._torch)
            self._scalars.patches.apply(True)
            if self._wants_calls:
                self._calls = Calls(self._torch, self._max_events or DEFAULT_MAX_EVENTS)
            if by_steps:
                self._scalars.step = 0
                self._profiler.mark(0)
        super().begin(by_steps)
        if by_steps and self._calls:
            self._calls.follow_this_thread()

    def on_loss(self, loss: Any) -> None:
        if self._scalars and not self.window["end_ns"]:
            self._scalars.patches.attempt(self._scalars.read, "loss", loss)

    def between(self, done: int, total: int, optimizer: Any) -> None:
        if self._profiler and self._scalars and self._scalars.step is not None:
            with self.isolate_errors(), self._pauses.during("ending a step of the trace"):
                self._profiler.mark(None)
                self._scalars.patches.attempt(self._scalars.end_step, optimizer)
                self._scalars.step = done
                if done < total:
                    self._profiler.mark(done)
                else:
                    self._profiler.stop(after_gpu=True)

    def end(self) -> None:
        super().end()
        with self.isolate_errors():
            self._unhook()
            if self._profiler:
                self._profiler.stop()

    def _files(self) -> Iterator[File]:
        if self.is_still_recording:
            self._remarks[GPU_KERNEL] = FAILED, _TRACE_LOST
        elif self._profiler and self._scalars:
            cuts = [self._profiler.cut]
            if self._calls and self._calls.events_left <= 0:
                cuts.append("Python's calls end early, at their budget of events: --max-events raises that.")
            if any(cuts):
                self._remarks[GPU_KERNEL] = PARTIAL, " ".join(filter(None, cuts))
            yield names.TRACE_FILE, self._profiler.export()
            if scalars := self._scalars.contents():
                yield names.STEPS_FILE, [scalars]
            with self._pauses.during("saving Python's calls"):
                calls = self._calls and self._calls.contents()
            if calls:
                yield names.CALLS_FILE, [calls]

    def wait(self) -> None:
        if self._profiler:
            self._profiler.wait()

    def close(self) -> None:
        with self.isolate_errors():
            self._unhook()
            if self._profiler:
                self._profiler.close()

    def after_fork(self) -> None:
        self._unhook()
        if self._profiler:
            self._profiler.after_fork()

    def _unhook(self) -> None:
        if self._scalars:
            self._scalars.patches.discard()
        if self._calls:
            self._calls.close()


class MemoryStage(CaptureStage):
    name = MEMORY

    def __init__(self, types: list[str], remarks: Remarks, pauses: Pauses) -> None:
        super().__init__(types, remarks, pauses)
        self._pools: list[HostMemory | GpuMemory] = []
        self._by_steps = False

    def arm(self) -> None:
        torch = sys.modules.get("torch")
        with self.isolate_errors():
            if torch and hasattr(torch, "cuda") and torch.cuda.is_initialized():
                self._pools.append(GpuMemory(torch, _GPU_EVENTS))
        with self.isolate_errors(), self._pauses.during("starting to trace memory"):
            self._pools.append(HostMemory(_FRAMES))

    def begin(self, by_steps: bool) -> None:
        self._by_steps = by_steps
        super().begin(by_steps)
        self._take_snapshots(0)

    def between(self, done: int, total: int, optimizer: Any) -> None:
        if done * SNAPSHOTS // total > (done - 1) * SNAPSHOTS // total:
            self._take_snapshots(done)

    def limit_reached(self) -> str:
        is_full = any(isinstance(pool, HostMemory) and pool.sampler.is_full for pool in self._pools)
        return "The job holds more new blocks of memory than can be traced." if is_full else ""

    def _files(self) -> Iterator[File]:
        for pool in self._pools:
            if isinstance(pool, HostMemory):
                pool.close()
        for pool in self._pools:
            with self.isolate_errors():
                with self._pauses.during("saving the heap snapshots"):
                    contents = pool.contents()
                yield pool.file, [contents]

    def close(self) -> None:
        while self._pools:
            with self.isolate_errors():
                self._pools.pop().close()

    def _take_snapshots(self, step: int) -> None:
        for pool in self._pools:
            with self.isolate_errors(), self._pauses.during("taking a heap snapshot"):
                pool.take_snapshot(step if self._by_steps else None)


def stages_for(request: Record, torch: Any, remarks: Remarks, pauses: Pauses) -> list[CaptureStage]:
    """Return the stages that record these types, in order."""
    types = request["types"]
    alone = {
        each.name: each
        for each in CaptureStage.__subclasses__()
        if each.has_own_window and each.name in types
    }
    timed = [each for each in types if each not in alone]
    stages: list[CaptureStage] = []
    if GPU_KERNEL in timed and torch is None:
        remarks[GPU_KERNEL] = SKIPPED, "The process has not imported torch."
        timed.remove(GPU_KERNEL)
    if GPU_KERNEL in timed:
        stages.append(ProfilerStage(timed, remarks, pauses, torch, request))
    elif timed:
        stages.append(CaptureStage(timed, remarks, pauses))
    if GPU_KERNEL in timed and not torch.cuda.is_initialized():
        remarks[GPU_KERNEL] = OK, "The process uses no GPU, so the trace has its operators alone."
    return stages + [build([name], remarks, pauses) for name, build in alone.items()]
