"""Runs a capture's stages one after another: by steps on the training thread, or by the clock."""

from __future__ import annotations

import _thread
import time
from collections import deque
from typing import Any

from ..capture_wire import PREPARING, RECORDING, SAVING, WAITING, Begin
from .boundaries import StepBoundaries
from .stages import SNAPSHOTS, CaptureStage

# A job has stalled when a step takes both this long and this many times as long as the step before.
_STALL_NS = 10 * 10**9
_STALL_STEPS = 5
# In a capture by the clock, arm a stage this early, so that it sees the memory blocks in regular use.
_WARM_UP_NS = 200_000_000


class Schedule:
    """The training thread calls `on_loss` and `on_boundary`, any thread `halt`, and the session the rest."""

    def __init__(self, stages: list[CaptureStage]) -> None:
        self.stages = stages
        self.boundaries: StepBoundaries | None = None
        # Stages that have ended, and whose files have not been taken.
        self.ended: deque[CaptureStage] = deque()
        # Why it was cut short.
        self.cut = ""
        self.was_late = False
        self._request: Begin | None = None
        self._pending = deque(stages)
        self._done = 0
        self._is_armed = False
        self._boundaries_armed = 0
        self._start_ns = 0
        self._moved_ns = 0
        # Held while a stage changes. Reentrant, because an exiting signal handler may interrupt the holder.
        self._lock = _thread.RLock()

    @property
    def phase(self) -> str:
        if not self._pending:
            return SAVING
        if self._request is None:
            return PREPARING
        return RECORDING if self.stages[0].window["start_ns"] else WAITING

    @property
    def done_ratio(self) -> float:
        """The share of all windows that has passed."""
        total = (self._request and self._request["steps"]) or SNAPSHOTS
        return min((len(self.stages) - len(self._pending) + self._done / total) / max(len(self.stages), 1), 1)

    def begin(self, request: Begin) -> None:
        if self._request is None and self._pending:
            self._arm()
            self._start_ns = self._moved_ns = request["start_ns"]
            if not request["steps"] and len(self.stages) == 1:
                self._start_ns = max(self._start_ns, time.time_ns() + _WARM_UP_NS)
            self._request = request

    def on_loss(self, loss: Any) -> None:
        if self.stages and self.stages[0].window["start_ns"]:
            self.stages[0].on_loss(loss)

    def on_boundary(self, optimizer: Any) -> None:
        """Advance a capture by steps, at the end of a step."""
        request = self._request
        if request is None or not request["steps"]:
            return
        with self._lock:
            if not self._pending:
                self.halt()
            elif self._pending[0].window["start_ns"]:
                window = self._pending[0].window
                window["steps"] += 1
                is_over = 0 < request["span_ns"] <= time.time_ns() - window["start_ns"] or self.cut
                self._advance(window["steps"] if is_over else request["steps"], optimizer)
            elif not self.cut and self._is_armed and self._is_due(request):
                self._pending[0].window["number"] = self._number(request["group"])
                self._pending[0].begin(by_steps=True)
            self._moved_ns = max(time.time_ns(), self._start_ns)

    def tick(self) -> None:
        """Advance a capture by the clock, and check the limits of any capture."""
        request, now_ns = self._request, time.time_ns()
        for stage in list(self._pending)[:1]:
            stage.observe()
        if request is None:
            if self.boundaries:
                self.boundaries.check_fallback()
            return
        # If the training thread holds the lock, it has not stalled.
        if not self._lock.acquire(False):
            return
        try:
            if self._pending:
                self.cut = self.cut or self._pending[0].limit_reached() or self._stall(request, now_ns)
            # Wait for the previous stage's files: writing its trace would show in this stage's memory.
            if self._pending and not self._is_armed and not self.ended and not self.cut:
                self._arm()
                self._start_ns = time.time_ns() + _WARM_UP_NS
            if self._pending and self._is_armed and not request["steps"] and not self.cut:
                self._follow_clock(request, now_ns)
        finally:
            self._lock.release()

    def reset_stall_timer(self) -> None:
        """Called after saving files. Saving may hold the GIL, which must not count as a stall of the job."""
        self._moved_ns = max(self._moved_ns, time.time_ns())

    def can_end_at_a_step(self) -> bool:
        """Return whether a stage is recording by steps, so that the training thread should end it."""
        is_begun = any(stage.window["start_ns"] for stage in list(self._pending)[:1])
        return is_begun and self._request is not None and self._request["steps"] > 0

    def is_still_recording(self) -> bool:
        return any(stage.is_still_recording for stage in self.stages)

    def halt(self) -> None:
        """End the current stage as far as the calling thread can, and begin no further stage."""
        with self._lock:
            for stage in self.stages:
                if stage.is_still_recording and stage not in self._pending:
                    stage.end()
            while self._pending:
                stage = self._pending.popleft()
                if stage.window["start_ns"]:
                    stage.end()
                    self.ended.append(stage)

    def _follow_clock(self, request: Begin, now_ns: int) -> None:
        stage = self._pending[0]
        if not stage.window["start_ns"]:
            if now_ns >= self._start_ns:
                stage.begin(by_steps=False)
        elif (due := (now_ns - stage.window["start_ns"]) * SNAPSHOTS // request["span_ns"]) > self._done:
            # Skip any time slices that were missed.
            self._done = min(due, SNAPSHOTS) - 1
            self._advance(SNAPSHOTS, None)

    def _advance(self, total: int, optimizer: Any) -> None:
        stage = self._pending[0]
        self._done += 1
        stage.between(self._done, total, optimizer)
        if self._done >= total:
            stage.end()
            self.ended.append(stage)
            self._pending.popleft()
            self._done, self._is_armed = 0, False
            if self.cut:
                self._pending.clear()

    def _arm(self) -> None:
        self._pending[0].arm()
        self._is_armed, self._boundaries_armed = True, 0

    def _number(self, group: str, back: int = 0) -> int:
        return self.boundaries.number(group, back) if self.boundaries and group else -1

    def _is_due(self, request: Begin) -> bool:
        if self._pending[0] is not self.stages[0]:
            # Wait for a whole step, so that the stage has seen the blocks that each step allocates anew.
            self._boundaries_armed += 1
            return self._boundaries_armed > 1
        if (number := self._number(request["group"])) < 0:
            return time.time_ns() >= request["start_ns"]
        self.was_late = self._number(request["group"], back=1) >= request["number"]
        return number >= request["number"]

    def _stall(self, request: Begin, now_ns: int) -> str:
        if not request["steps"] or not self.boundaries:
            return ""
        step_ns = max((pace["step_ns"] for pace in self.boundaries.pace()), default=0)
        waited_ns = now_ns - self._moved_ns
        if waited_ns > max(_STALL_NS, _STALL_STEPS * step_ns):
            return f"The process made no step for {waited_ns / 1e9:.0f} s: it hangs, or has left its loop."
        return self.boundaries.patches.fault and f"The {self.boundaries.patches.fault}."
