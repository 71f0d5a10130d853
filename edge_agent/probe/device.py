"""What the probe reads from CUDA. None of it waits for the GPU, or starts CUDA in a job that has not."""

from __future__ import annotations

import math
import threading
from collections import deque
from time import monotonic_ns
from typing import Any

from . import wire
from .groups import UNKNOWN
from .journal import Journal

# Timing events can disturb the overlap of streams, so few are ever in flight.
_MAX_TIMED = 16

_pinned: dict[tuple[int, ...], Any] = {}


def allocator_gauges(torch: Any, device: int | None) -> dict[str, float]:
    """Return the allocator's totals, which it keeps on the host. Without a device, for the fullest one."""
    if not torch.cuda.is_initialized():
        return {}
    devices = range(torch.cuda.device_count()) if device is None else [device]
    totals = [
        (stats["reserved_bytes"]["all"]["current"], stats["allocated_bytes"]["all"]["current"])
        for stats in map(torch.cuda.memory_stats_as_nested_dict, devices)
        if stats
    ]
    if not totals:
        return {}
    reserved, allocated = max(totals)
    return {"gpu_reserved_bytes": reserved, "gpu_allocated_bytes": allocated}


def is_capturing_graph(torch: Any) -> bool:
    """Tell whether this thread's kernels go into a CUDA graph. A wait for the GPU would break that."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def pinned_buffer(torch: Any, *shape: int) -> Any:
    """Return the process's one pinned tensor of that shape, full of NaN.

    It is never freed. That would record an event on the job's stream, and break a graph being captured there.
    """
    if shape not in _pinned:
        _pinned[shape] = torch.empty(shape, dtype=torch.float32, device="cpu", pin_memory=True)
    return _pinned[shape].fill_(math.nan)


def is_plain_scalar(torch: Any, value: Any) -> bool:
    """Tell whether it is a tensor of one real number, which can be read without running the job's code."""
    if type(value) is not torch.Tensor or value.numel() != 1:
        return False
    return value.is_floating_point() and not torch._C._functorch.is_functorch_wrapped_tensor(value)


class Loss:
    """The latest scalar from which a backward pass began."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._value = math.nan
        self._landing: Any = None
        self._wanted = True
        self.device: int | None = None

    def observe(self, loss: Any) -> None:
        """Read a loss, on the training thread and at most once for each report."""
        torch = self._torch
        if not self._wanted or not is_plain_scalar(torch, loss):
            return
        if loss.is_cuda and not torch.cuda.is_current_stream_capturing():
            # A copy into pinned memory does not wait. What is read here is an earlier one that has landed.
            if self._landing is None:
                self._landing = pinned_buffer(torch)
            self._value = self._landing.item()
            self._landing.copy_(loss.detach().reshape(()).float(), non_blocking=True)
            self.device = loss.get_device()
        elif loss.device.type == "cpu":
            self._value = loss.item()
        self._wanted = False

    def take(self) -> dict[str, float]:
        """Return the loss as a gauge, if a new and finite one has been read."""
        value, self._value, self._wanted = self._value, math.nan, True
        return {"loss": value} if math.isfinite(value) else {}


class DeviceTimer:
    """Lengths of collectives on the GPU, from pairs of events on the current stream."""

    def __init__(self, torch: Any, journal: Journal) -> None:
        self._cuda = torch.cuda
        self._journal = journal
        self._timed: deque[tuple[Any, Any, int, int, int, int, int]] = deque()

    def start(self) -> tuple[Any, int] | None:
        """Mark the point in the stream at which a collective arrives, if an event may be recorded now."""
        if not self._cuda.is_initialized() or self._cuda.is_current_stream_capturing():
            return None
        # A query from any other thread can break a graph capture on the training thread.
        if threading.current_thread() is threading.main_thread():
            self.harvest()
        return (self._record(), monotonic_ns()) if len(self._timed) < _MAX_TIMED else None

    def stop(self, started: tuple[Any, int], group: int, op: int, number: int, size: int) -> None:
        """Mark the point at which the stream has the collective's result."""
        self._timed.append((started[0], self._record(), started[1], group, op, number, size))

    def harvest(self) -> None:
        """Report the pairs that the GPU has passed. Only for the training thread, outside graph capture."""
        while self._timed and self._timed[0][1].query() and self._timed[0][0].query():
            first, last, start_ns, group, op, number, size = self._timed.popleft()
            end_ns = start_ns + max(int(first.elapsed_time(last) * 1e6), 0)
            self._journal.operation(group, wire.DEVICE_DURATION, op, number, start_ns, end_ns, UNKNOWN, size)

    def _record(self) -> Any:
        event = self._cuda.Event(enable_timing=True)
        event.record()
        return event
