"""One capture: a thread that talks to the caller, and cleans up however the capture ends."""

from __future__ import annotations

import _thread
import json
import select
import socket
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .. import capture_wire, wire
from ..always_on.hooks import Hooks
from ..capture_wire import Data, Record, Status
from .boundaries import StepBoundaries
from .budget import Pauses
from .schedule import Schedule
from .stages import CaptureStage, Remarks, stages_for

# Each poll takes the GIL from the job for a moment.
_POLL_S = 0.05
_STATUS_INTERVAL_S = 0.25
# A caller that reads nothing for this long is stopped or stuck.
_SEND_TIMEOUT_S = 20.0
# How long a capture that is cut short waits for the end of the step, where the profiler can be stopped.
_LAST_STEP_S = 3.0
# How long it then waits for any call of a module, in case the job has left its training loop.
_LAST_CALL_S = 1.0
# How long an exiting job is delayed so that its files can be sent.
_EXIT_WAIT_S = 10.0
# The probe reports four times a second.
_LAST_REPORT_S = 1.0
_MAX_REPORTS = 64


def is_record(body: Any) -> bool:
    """Return whether `body` is a well-formed `Record` request."""
    types = body.get("types") if isinstance(body, dict) else None
    is_listed = isinstance(types, list) and all(type(each) is str for each in types)
    return is_listed and type(body.get("limit_ns")) is type(body.get("max_events", 0)) is int


def _is_begin(body: Any) -> bool:
    numbers = ("steps", "span_ns", "start_ns", "number")
    is_valid = wire.has_integers(body, *numbers) and all(body[key] >= 0 for key in numbers)
    return is_valid and type(body.get("group")) is str and body["steps"] + body["span_ns"] > 0


class CaptureSession:
    """Takes over the caller's connection, and closes it at the end."""

    def __init__(self, connection: socket.socket, request: Record, hooks: Hooks | None) -> None:
        self.has_ended = False
        # While true, the probe times each collective and leaves its reports in `reports`.
        self.wants_reports = capture_wire.NETWORK in request["types"] and hooks is not None
        self.reports: deque[bytes] = deque(maxlen=_MAX_REPORTS)
        self._connection = connection
        self._hooks = hooks
        self._deadline = time.monotonic() + request["limit_ns"] / 1e9
        self._remarks: Remarks = {}
        self._pauses = Pauses()
        self._schedule = Schedule(stages_for(request, hooks and hooks.torch, self._remarks, self._pauses))
        self._last_status = (0.0, "", 0)
        self._forwarded = 0
        self._connected = _thread.allocate_lock()
        self._connected.acquire()
        _thread.start_new_thread(self._run, ())

    def cut_short(self, reason: str) -> None:
        """End the capture and wait for its files to be sent. The training thread also stops the profiler."""
        if self.has_ended:
            return
        self._schedule.cut = self._schedule.cut or reason
        self._schedule.halt()
        stages = list(self._schedule.stages)
        if self._connected.acquire(timeout=_EXIT_WAIT_S):
            self._connected.release()
        # A process aborts if it exits while a thread is inside PyTorch's C++ code.
        for stage in stages:
            stage.wait()

    def after_fork(self) -> None:
        """In a forked child, release everything that was inherited."""
        self._connection.close()
        if self._schedule.boundaries:
            self._schedule.boundaries.close()
        for stage in self._schedule.stages:
            stage.after_fork()

    def _run(self) -> None:
        schedule, hooks = self._schedule, self._hooks
        try:
            # Rename this thread. The profiler's own thread inherits the name, and would look like a probe.
            wire.name_thread("rankwatch-work")
            self._connection.settimeout(_SEND_TIMEOUT_S)
            if hooks and hooks.steps:
                schedule.boundaries = StepBoundaries(
                    hooks.torch, hooks.steps, hooks.known_groups, schedule.on_loss, schedule.on_boundary
                )
            self._record()
        except (OSError, EOFError):
            pass
        except Exception as error:
            print(f"rankwatch: a capture has failed, and the job goes on: {error!r}", file=sys.stderr)
        finally:
            with suppress(Exception):
                self._clean_up()
            self.has_ended = True

    def _record(self) -> None:
        schedule = self._schedule
        while schedule.phase != capture_wire.SAVING and not schedule.cut:
            self._poll()
            schedule.tick()
            self._deliver()
            if time.monotonic() > self._deadline:
                schedule.cut = schedule.cut or "The capture reached its time limit."
        self._poll_while(schedule.can_end_at_a_step, _LAST_STEP_S)
        schedule.halt()
        self._poll_while(schedule.is_still_recording, _LAST_CALL_S)
        self._deliver()
        # A report may have been in progress at the end, so the last collectives can be in the next report.
        wanted = self._forwarded + len(self.reports) + 2
        if self.wants_reports:
            self._poll_while(lambda: self._forwarded < wanted and not schedule.cut, _LAST_REPORT_S)
        self._forward()
        self._send(wire.MessageKind.STATUS, self._status(capture_wire.DONE))

    def _clean_up(self) -> None:
        schedule = self._schedule
        try:
            self.wants_reports = False
            schedule.cut = schedule.cut or "The capture is over."
            schedule.halt()
            for stage in schedule.stages:
                stage.close()
            while schedule.is_still_recording():
                self._disconnect()
                time.sleep(_POLL_S)
        finally:
            if schedule.boundaries:
                schedule.boundaries.close()
            schedule.stages.clear()
            schedule.ended.clear()
            # When the connection closes, the caller assumes that another capture may begin.
            self.has_ended = True
            self._disconnect()

    def _disconnect(self) -> None:
        if self._connection.fileno() >= 0:
            self._connection.close()
            self._connected.release()

    def _poll_while(self, condition: Callable[[], bool], timeout_s: float) -> None:
        until = time.monotonic() + timeout_s
        while condition() and time.monotonic() < until:
            self._poll()

    def _poll(self) -> None:
        self._send_status()
        self._forward()
        poller = select.poll()
        poller.register(self._connection, select.POLLIN)
        if not poller.poll(_POLL_S * 1000):
            return
        message = self._connection.recv(wire.MAX_ORDER_BYTES)
        if not message:
            raise EOFError
        kind, text, _ = wire.split(message)
        if kind == wire.MessageKind.BEGIN and _is_begin(body := json.loads(text)):
            self._schedule.begin(body)
        elif kind == wire.MessageKind.STOP:
            self._schedule.cut = self._schedule.cut or "The capture was cancelled."

    def _send_status(self) -> None:
        now, phase, ended = time.monotonic(), self._schedule.phase, len(self._schedule.ended)
        if now - self._last_status[0] > _STATUS_INTERVAL_S or (phase, ended) != self._last_status[1:]:
            self._last_status = now, phase, ended
            self._send(wire.MessageKind.STATUS, self._status(phase))

    def _forward(self) -> None:
        while self.reports:
            self._connection.send(self.reports.popleft(), socket.MSG_NOSIGNAL)
            self._forwarded += 1

    def _deliver(self) -> None:
        while self._schedule.ended:
            self._send_status()
            self._send_files(self._schedule.ended[0])
            self._schedule.ended.popleft().close()
            self._schedule.reset_stall_timer()

    def _send_files(self, stage: CaptureStage) -> None:
        size = capture_wire.CHUNK_BYTES
        for name, data, is_last in stage.parts():
            for start in range(0, max(len(data), 1), size):
                self._send(wire.MessageKind.DATA, Data(file=name, whole=is_last), data[start : start + size])
            self._forward()

    def _send(self, kind: wire.MessageKind, body: Status | Data, data: bytes = b"") -> None:
        self._connection.send(wire.encode(kind, body, data), socket.MSG_NOSIGNAL)

    def _status(self, phase: str) -> Status:
        schedule, boundaries = self._schedule, self._schedule.boundaries
        notes = []
        if boundaries and boundaries.by_backward:
            notes.append("No optimizer step was seen, so each backward pass counts as a step.")
        if schedule.was_late:
            notes.append("The request to start came late, so its steps may differ from the other ranks'.")
        return Status(
            phase=phase,
            done_ratio=schedule.done_ratio,
            has_torch=self._hooks is not None,
            backward_passes=boundaries.backward_passes if boundaries else 0,
            pace=boundaries.pace() if boundaries else [],
            windows=[stage.window for stage in schedule.stages],
            remarks=self._remarks.copy(),
            pauses=self._pauses.spans,
            cut=schedule.cut,
            note=" ".join(notes),
        )
