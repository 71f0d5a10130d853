"""Reads NCCL's Flight Recorder from the probe's thread, at times when that cannot harm the job.

A dump holds the GIL and asks CUDA about every unfinished operation. So dumps are rate-limited, and no dump is
taken while the job captures a CUDA graph.
"""

from __future__ import annotations

import gc
import os
import pickle
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ..support.cuda_readings import prepare_thread
from ..support.patches import Function, Patches
from .flight_records import Entry, FlightRecord
from .waiting_calls import may_dump_stacks

# Dumps may take this share of a core. The default buffer of 2,000 entries takes 25 ms.
_BUDGET_RATIO = 0.02
# A dump also holds the GIL while it waits for a lock or a core. Dumps may hold it for this share of the time.
_HELD_RATIO = 0.05
# Up to this much unused time is saved, so that one slow dump leaves no gap in the times.
_MAX_SAVED_S = 10.0
# A dump that takes longer than this is not repeated. That is a buffer of about 40,000 entries.
_MAX_DUMP_S = 0.5
# Unpickling a dump creates one list, tuple or dict for every 12 to 15 bytes.
_BYTES_PER_CONTAINER = 8
# The garbage collector keeps its thresholds in a C int.
_MAX_THRESHOLD = 2**31 - 1
# The watchdog looks at unfinished work every 100 ms.
_WATCHDOG_S = 0.3
# Since this release, PyTorch caches the CUDA events. Earlier, the watchdog could free them during a dump.
_FIRST_WITH_EVENT_CACHE = (2, 6)
# Since this release, the watchdog can check whether timed work has started without breaking a graph capture.
_FIRST_WITH_SAFE_WATCHDOG = (2, 9)
_BLOCKING_WAIT = ("NCCL_BLOCKING_WAIT", "TORCH_NCCL_BLOCKING_WAIT")
_TRUE = ("1", "y", "yes", "t", "true")


class NcclGroup(NamedTuple):
    """A process group and its NCCL backend."""

    process_group: Any
    backend: Any

    @property
    def name(self) -> str:
        """The same on all members. The parts of a split can share torch's name, so add their first rank."""
        options, name = self.backend.options, str(self.process_group.group_name)
        first = next(iter(options.global_ranks_in_group), 0) if options.split_from is not None else 0
        return f"{name}@{first}" if first else name


class FlightRecorder:
    """Only the probe's thread calls it. `fault` says why there are no dumps."""

    def __init__(self, torch: Any) -> None:
        # Counts the dumps, so that each reader can recognise a new dump.
        self.dumps = 0
        # Set while collectives are timed.
        self.is_timing = False
        self._torch = torch
        self._version: tuple[int, ...] = ()
        self._record: FlightRecord | None = None
        self._next_dump_s = 0.0
        self._lock = threading.Lock()
        self._capturing: weakref.WeakSet[Any] = weakref.WeakSet()
        self._patches = Patches("captures of CUDA graphs")
        # A graph capture may have begun before the wrappers were installed. Newly queued work proves that it
        # has ended, so a dump waits until these numbers change.
        self._queued: dict[str, int] | None = None
        self._patches.attempt(self._install)
        self.fault = self._patches.fault

    def _install(self) -> None:
        torch = self._torch
        self._version = tuple(int(part) for part in torch.__version__.split(".")[:2])
        self._patches.wrap(torch.cuda.CUDAGraph, "capture_begin", self._capture_begin)
        self._patches.wrap(torch.cuda.CUDAGraph, "capture_end", self._capture_end)
        self._patches.apply(True)
        self._queued = None if self.groups() else {}

    @property
    def has_safe_watchdog(self) -> bool:
        """Whether timing can stay on after the probe has left."""
        return self._version >= _FIRST_WITH_SAFE_WATCHDOG

    def groups(self) -> list[NcclGroup]:
        """Return the NCCL groups that `torch.distributed` has registered."""
        found = []
        if self._torch.distributed.is_available():
            for process_group in list(self._torch.distributed.distributed_c10d._world.pg_map):
                for device in getattr(process_group, "_device_types", ()):
                    backend = process_group._get_backend(device) if device.type == "cuda" else None
                    if backend is not None and backend.name() == "nccl":
                        found.append(NcclGroup(process_group, backend))
        return found

    def refusal(self) -> str:
        """Return why this job's Flight Recorder must not be read, if there is a reason."""
        # Read the environment only now, because a job may set it after it has imported torch.
        cache = os.environ.get("TORCH_NCCL_CUDA_EVENT_CACHE")
        if self._torch.version.hip:
            return "on ROCm a dump of the Flight Recorder also dumps each communicator, which can hang"
        if self._version < _FIRST_WITH_EVENT_CACHE or (cache and cache.lower() not in _TRUE):
            return "it needs PyTorch 2.6 or later, with TORCH_NCCL_CUDA_EVENT_CACHE left on"
        if any(os.environ.get(name, "").lower() in _TRUE for name in _BLOCKING_WAIT):
            return "with TORCH_NCCL_BLOCKING_WAIT, PyTorch does not record when collectives end"
        return self.fault

    def has_entries(self) -> bool:
        return bool(self._statuses())

    def read(self, *, is_last: bool = False) -> FlightRecord | None:
        """Return an up-to-date record, or None if no dump is allowed now. `is_last` skips the rate limit."""
        if self.refusal() or not self.groups():
            return None
        statuses = self._statuses()
        record = self._record
        if self._queued is None:
            self._queued = _queued(statuses)
        if _queued(statuses) == self._queued and not (record and record.has_unfinished_work()):
            return record
        if self.fault or (time.monotonic() < self._next_dump_s and not is_last):
            # The last dump, perhaps for another reader, stays valid while the watchdog sees no change.
            return record if record and record.statuses == statuses else None
        prepare_thread(self._torch)
        started_s = time.thread_time()
        with self._lock:
            if self._capturing:
                return None
            held_since_s = time.monotonic()
            data = self._dump(with_entries=True)
            held_s = time.monotonic() - held_since_s
        with delay_gc(data):
            record = self._record = FlightRecord(self._load(data), record)
        self._queued = _queued(record.statuses)
        self.dumps += 1
        cost_s = time.thread_time() - started_s
        self._next_dump_s = next_dump_s(self._next_dump_s, time.monotonic(), cost_s, held_s)
        if cost_s > _MAX_DUMP_S:
            self.fault = f"a dump of the Flight Recorder takes {cost_s:.1f} s: lower TORCH_FR_BUFFER_SIZE"
        return record

    def unfinished_entries(self) -> list[Entry] | None:
        """Return the unfinished operations with their stacks, or None if no dump is allowed now.

        Call it only once in a stall, after `read` has returned a record with unfinished work.
        """
        if self.refusal() or time.monotonic() < self._next_dump_s:
            return None
        started_s = time.thread_time()
        with self._lock:
            if self._capturing:
                return None
            held_since_s = time.monotonic()
            data = self._torch._C._distributed_c10d._dump_nccl_trace(True, may_dump_stacks(self._torch), True)
            held_s = time.monotonic() - held_since_s
        entries: list[Entry] = self._load(data).get("entries", [])
        cost_s = time.thread_time() - started_s
        self._next_dump_s = next_dump_s(self._next_dump_s, time.monotonic(), cost_s, held_s)
        return entries

    def close(self) -> None:
        self._patches.discard()
        self._record = None

    def _dump(self, *, with_entries: bool) -> bytes:
        return bytes(self._torch._C._distributed_c10d._dump_nccl_trace(with_entries, False, False))

    def _load(self, data: bytes) -> dict[str, Any]:
        dump: dict[str, Any] = pickle.loads(data)
        if dump.get("nccl_comm_state"):
            self.fault = "with this NCCL, reading the Flight Recorder dumps each communicator, which can hang"
        return dump

    def _statuses(self) -> dict[str, dict[str, int]]:
        """Return each group's latest numbers. This takes microseconds, and makes no CUDA call."""
        return {} if self.refusal() else self._load(self._dump(with_entries=False)).get("pg_status", {})

    def _wait_for_watchdog(self) -> None:
        deadline_s = time.monotonic() + _WATCHDOG_S
        while time.monotonic() < deadline_s and any(
            status["last_enqueued_collective"] != status["last_completed_collective"]
            for status in self._statuses().values()
        ):
            time.sleep(0.01)

    def _capture_begin(self, original: Function) -> Function:
        def capture_begin(graph: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self.is_timing and not self.has_safe_watchdog:
                self._patches.attempt(self._wait_for_watchdog)
            with self._lock:
                self._capturing.add(graph)
            try:
                return original(graph, *args, **kwargs)
            except BaseException:
                self._capturing.discard(graph)
                raise

        return capture_begin

    def _capture_end(self, original: Function) -> Function:
        def capture_end(graph: Any, /, *args: Any, **kwargs: Any) -> Any:
            try:
                return original(graph, *args, **kwargs)
            finally:
                self._capturing.discard(graph)

        return capture_end


@contextmanager
def delay_gc(dump: bytes) -> Iterator[None]:
    """Delay garbage collection while the short-lived containers of this dump exist.

    Each container that survives a collection counts towards a full collection, which stops a job for 0.1 s or
    more. The collector is not disabled, because the job may disable it too in the meantime, or fork.
    """
    usual = gc.get_threshold()[0]
    raised = usual and min(usual + len(dump) // _BYTES_PER_CONTAINER, _MAX_THRESHOLD)
    gc.set_threshold(raised)
    try:
        yield
    finally:
        if gc.get_threshold()[0] == raised:
            gc.set_threshold(usual)


def next_dump_s(due_s: float, now_s: float, cpu_s: float, held_s: float) -> float:
    """Return when the next dump is due. As in a token bucket, some unused time is saved."""
    return max(due_s, now_s - _MAX_SAVED_S) + max(cpu_s / _BUDGET_RATIO, held_s / _HELD_RATIO)


def _queued(statuses: dict[str, dict[str, int]]) -> dict[str, int]:
    return {group: status["last_enqueued_collective"] for group, status in statuses.items()}
