"""Records the loss and the gradient norm of each step of a capture. Nothing here waits for the GPU."""

from __future__ import annotations

import json
import math
import time
from typing import Any

from ..support.cuda_readings import is_plain_scalar, pinned_buffer
from ..support.patches import Function, Patches, compile_check

_MAX_READINGS = 8192
# The probe computes the norm of at most this many elements: about 2 ms on a core, and 1 ms on a GPU.
_MAX_ELEMENTS = {"cpu": 1 << 22, "cuda": 1 << 28}


class Scalars:
    """Only the training thread uses this class, until the capture's thread calls `contents`."""

    def __init__(self, torch: Any) -> None:
        self.patches = Patches("gradient norms")
        # The current step, or None in a capture by the clock.
        self.step: int | None = None
        self._torch = torch
        self._compiling = compile_check(torch)
        # Name, step, time and value. A value of None is being copied to the same row of `_pinned_copy`.
        self._readings: list[tuple[str, int | None, int, float | None]] = []
        self._pinned_copy: Any = None
        self._has_norm = False
        # Jobs import the first by name. Since torch 2.6 it calls the second.
        self.patches.wrap(torch.nn.utils, "clip_grad_norm_", self._clipping)
        self.patches.wrap(torch.nn.utils.clip_grad, "_get_total_norm", self._clipping)

    def read(self, name: str, tensor: Any) -> None:
        torch, row = self._torch, len(self._readings)
        if row >= _MAX_READINGS or not is_plain_scalar(torch, tensor):
            return
        if tensor.is_cpu:
            self._readings.append((name, self.step, time.time_ns(), tensor.item()))
        elif tensor.is_cuda and not torch.cuda.is_current_stream_capturing():
            if self._pinned_copy is None:
                self._pinned_copy = pinned_buffer(torch, _MAX_READINGS)
            self._pinned_copy[row].copy_(tensor.detach().reshape(()).float(), non_blocking=True)
            self._readings.append((name, self.step, time.time_ns(), None))

    def end_step(self, optimizer: Any) -> None:
        """Compute the gradient norm, unless the job has computed it or it would cost too much."""
        has_norm, self._has_norm = self._has_norm, False
        if has_norm or optimizer is None:
            return
        torch = self._torch
        grads = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        if not grads or any(type(g) is not torch.Tensor or g.layout != torch.strided for g in grads):
            return
        devices = {grad.device for grad in grads}
        if len(devices) == 1 and sum(g.numel() for g in grads) <= _MAX_ELEMENTS.get(devices.pop().type, 0):
            with torch.no_grad():
                norms = [norm.float() for norm in torch._foreach_norm(grads)]
                self.read("grad_norm", torch.linalg.vector_norm(torch.stack(norms)))

    def contents(self) -> bytes:
        """Return the series file. The losses of a step's backward passes are added up."""
        copied = [] if self._pinned_copy is None else self._pinned_copy.tolist()
        series: dict[str, dict[int, float]] = {}
        for row, (name, step, time_ns, value) in enumerate(self._readings):
            values, key = series.setdefault(name, {}), time_ns if step is None else step
            earlier = values.get(key, 0.0) if name == "loss" else 0.0
            values[key] = earlier + (copied[row] if value is None else value)
        axis = "time_ns" if self.step is None else "step"
        entries = []
        for name, values in series.items():
            # JSON has no NaN or infinity.
            written = [value if math.isfinite(value) else str(value) for value in values.values()]
            entries.append({"name": name, axis: list(values), "values": written})
        document = {"format": "rankwatch.series", "version": 1, "series": entries}
        return json.dumps(document).encode() if entries else b""

    def _clipping(self, original: Function) -> Function:
        def clip(*args: Any, **kwargs: Any) -> Any:
            norm = original(*args, **kwargs)
            if not self._compiling():
                self._has_norm = True
                self.patches.attempt(self.read, "grad_norm", norm)
            return norm

        return clip
