"""Reads scalars and the memory totals from CUDA. Nothing here waits for the GPU or initialises CUDA."""

from __future__ import annotations

import ctypes
import math
from time import monotonic_ns
from typing import Any

# Reading the allocator's figures builds a large dictionary while holding the GIL.
_ALLOCATOR_INTERVAL_NS = 900_000_000
# Memory use varies within a step. So read it between batches only after this long with no usual reading.
_OVERDUE_NS = 4_000_000_000
# CU_STREAM_CAPTURE_MODE_RELAXED
_RELAXED = 2

_pinned: dict[tuple[int, ...], Any] = {}


def prepare_thread(torch: Any) -> None:
    """Make it safe for the probe's thread to call CUDA, in a process that has used a GPU."""
    # Otherwise the thread's first call would create a context on GPU 0, which takes about 500 MB there.
    used = [index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]
    torch.cuda.set_device(used[-1])
    # Otherwise a call from this thread would break a CUDA graph capture on another thread.
    if not torch.version.hip:
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED)))


class Allocator:
    """The totals of PyTorch's GPU allocator, which PyTorch keeps on the host.

    A read holds the GIL while it waits for the allocator's lock. A thread inside `cudaFree` holds that lock
    for as long as the GPU hangs. So once a job trains, only the training thread reads the totals.
    """

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._gauges: dict[str, float] = {}
        self._due_ns = 0
        self._is_training = False

    def observe(self, device: int | None) -> None:
        """Read the totals on the training thread, if that is due."""
        self._is_training = True
        self._read(device)

    def observe_if_overdue(self, device: int | None) -> None:
        """Read the totals between batches if backward passes have paused, as during an evaluation."""
        if self._is_training and monotonic_ns() > self._due_ns + _OVERDUE_NS:
            self._read(device)

    def take(self) -> dict[str, float]:
        """Return the totals as gauges, if there are new ones."""
        if not self._is_training:
            self._read(None)
        gauges, self._gauges = self._gauges, {}
        return gauges

    def _read(self, device: int | None) -> None:
        """If `device` is None, read the device with the most reserved memory."""
        cuda = self._torch.cuda
        if monotonic_ns() < self._due_ns or not cuda.is_initialized():
            return
        self._due_ns = monotonic_ns() + _ALLOCATOR_INTERVAL_NS
        devices = range(cuda.device_count()) if device is None else [device]
        totals = [
            (stats["reserved_bytes"]["all"]["current"], stats["allocated_bytes"]["all"]["current"])
            for stats in map(cuda.memory_stats_as_nested_dict, devices)
            if stats
        ]
        if totals:
            self._gauges = dict(zip(("gpu_reserved_bytes", "gpu_allocated_bytes"), max(totals)))


def is_capturing_graph(torch: Any) -> bool:
    """Return whether this thread is capturing a CUDA graph. Waiting for the GPU would break the capture."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def pinned_buffer(torch: Any, *shape: int) -> Any:
    """Return the process's only pinned tensor of this shape, filled with NaN.

    It is never freed. Freeing it would record an event on the job's stream, and break a graph capture.
    """
    if shape not in _pinned:
        _pinned[shape] = torch.empty(shape, dtype=torch.float32, device="cpu", pin_memory=True)
    return _pinned[shape].fill_(math.nan)


def is_plain_scalar(torch: Any, value: Any) -> bool:
    """Return whether `value` is a tensor of one float that can be read without running the job's code."""
    if type(value) is not torch.Tensor or value.numel() != 1:
        return False
    return value.is_floating_point() and not torch._C._functorch.is_functorch_wrapped_tensor(value)
