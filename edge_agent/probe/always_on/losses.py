"""Reads the loss of each backward pass. Nothing here waits for the GPU."""

from __future__ import annotations

import ctypes
import math
from collections import deque
from typing import Any

from .. import wire
from ..support.cuda_readings import is_plain_scalar, pinned_buffer, prepare_thread
from .event_queue import EventQueue

# The most losses read for one report. Starting a copy from a GPU takes a busy host up to 90 µs, and reading a
# loss on the CPU up to 20 µs. So each limit keeps the cost under 0.3% of the job's time.
_MAX_COPIES = 8
_MAX_READINGS = 32
# A cell holds this until its copy has arrived. It is exact as a float32, and no loss has this value.
_NOT_COPIED = -12_345 * 2.0**-120


class Losses:
    """The training thread calls `begin_step` and `observe`, and the probe's thread calls `take`."""

    def __init__(self, torch: Any, events: EventQueue) -> None:
        self.device: int | None = None
        self._torch = torch
        self._events = events
        self._step = self._step_began_ns = 0
        self._unread_step = self._not_finite_step = -2
        self._has_been_finite = self._has_been_nan = False
        # The step, when it began (0 if a loss just before was not read), and the value or the cell for it.
        self._readings: deque[tuple[int, int, float | None, int]] = deque()
        # Pinned memory, as one tensor for each cell and as an array that is read with no call into torch.
        self._targets: list[Any] = []
        self._cells: Any = None
        self._copies = 0

    def begin_step(self, now_ns: int) -> None:
        """Call this when a step has ended. The ranks leave their last collective at nearly the same time."""
        self._step, self._step_began_ns = self._step + 1, now_ns

    def observe(self, loss: Any, now_ns: int) -> None:
        """Read the scalar from which a backward pass begins, or start to copy it from the GPU."""
        if type(loss).__name__ == "DTensor":
            loss = loss._local_tensor
        if not is_plain_scalar(self._torch, loss):
            return
        if not self._step_began_ns:
            # Until a step is seen, each pass counts as one.
            self._step += 1
        began_ns = (self._step_began_ns or now_ns) if self._unread_step < self._step - 1 else 0
        if loss.is_cpu and len(self._readings) < _MAX_READINGS:
            self._readings.append((self._step, began_ns, loss.item(), 0))
        elif loss.is_cuda and (cell := self._start_copy(loss)) is not None:
            self._readings.append((self._step, began_ns, None, cell))
        else:
            self._unread_step = self._step

    def take(self) -> dict[str, float]:
        """Return as gauges how many losses were read and were not finite, and the latest if it is finite."""
        if self.device is not None and not self._targets:
            self._pin()
        values = []
        for _ in range(len(self._readings)):
            step, began_ns, value, cell = self._readings[0]
            if value is None:
                if (value := self._cells[cell]) == _NOT_COPIED:
                    break
                self._cells[cell] = _NOT_COPIED
            self._readings.popleft()
            if self._note(step, began_ns, value):
                values.append(value)
        if not values:
            return {}
        counts = {"losses": len(values), "losses_not_finite": len(values) - sum(map(math.isfinite, values))}
        return {**counts, "loss": values[-1]} if math.isfinite(values[-1]) else {**counts}

    def _note(self, step: int, began_ns: int, value: float) -> bool:
        """Mark the step in which the loss stops being finite. Return whether the value counts."""
        if math.isfinite(value):
            self._has_been_finite = True
            return True
        if began_ns and self._has_been_finite and self._not_finite_step < step - 1:
            self._events.mark(wire.LOSS_NOT_FINITE, began_ns)
        self._not_finite_step = step
        self._has_been_nan |= math.isnan(value)
        # A loss scale starts too high on purpose, so a scaled loss can be infinite for the first many steps.
        return self._has_been_finite or self._has_been_nan

    def _start_copy(self, loss: Any) -> int | None:
        self.device = loss.get_device()
        has_room = self._targets and len(self._readings) < _MAX_COPIES
        if not has_room or self._torch.cuda.is_current_stream_capturing():
            return None
        self._copies += 1
        cell = self._copies % _MAX_COPIES
        # A copy into pinned memory does not wait for the GPU, as long as both sides have the same type.
        self._targets[cell].copy_(loss.detach().reshape(()).float(), non_blocking=True)
        return cell

    def _pin(self) -> None:
        """Pinning memory can wait for the GPU, which must not hold up the training thread."""
        prepare_thread(self._torch)
        buffer = pinned_buffer(self._torch, _MAX_COPIES)
        self._cells = (ctypes.c_float * _MAX_COPIES).from_address(buffer.data_ptr())
        self._cells[:] = [_NOT_COPIED] * _MAX_COPIES
        self._targets = [buffer[cell] for cell in range(_MAX_COPIES)]
