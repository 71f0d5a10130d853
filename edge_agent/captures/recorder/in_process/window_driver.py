"""Waits through a capture's windows, and starts and stops its types."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from edge_agent.captures.recorder.capture_run import POLL_S, CaptureRun
from edge_agent.captures.recorder.in_process.connection import printable
from edge_agent.captures.recorder.in_process.session import ProbeSession
from edge_agent.captures.recorder.starts import StartPoint
from edge_agent.captures.recorder.types import RECORDERS
from edge_agent.captures.recorder.types.base import TypeRecorder
from edge_agent.probe.capture_wire import DONE, RECORDING, WAITING, Begin
from edge_agent.probe.wire import MessageKind
from edge_agent.support.clock import NS_PER_S
from rankwatch.errors import RankwatchError

# py-spy takes about this long to attach to a process.
_LEAD_NS = 300_000_000
# How long a cancelled capture may take to finish its step and send its files.
_CANCEL_S = 15.0


@dataclass
class WindowDriver:
    """Sets the run's window and `early_stop`. `report_progress` gets the phase and the share that is done."""

    run: CaptureRun
    recorders: Sequence[TypeRecorder]
    report_progress: Callable[[str, float], None]

    def __post_init__(self) -> None:
        self._to_start, self._to_stop = list(self.recorders), list(self.recorders)

    def drive(self, start: StartPoint) -> None:
        """Block until the windows are over. The probe says when, or the clock does if there is no probe."""
        try:
            if self.run.session and not self.run.probe_problem:
                self._follow_probe(self.run.session, start)
            else:
                self._follow_clock(start)
        finally:
            self._stop_types()

    def _start_types(self) -> None:
        while self._to_start:
            self._to_start.pop(0).start()

    def _stop_types(self) -> None:
        self._to_start.clear()
        while self._to_stop:
            self._to_stop.pop(0).stop()

    def _follow_probe(self, session: ProbeSession, start: StartPoint) -> None:
        run, plan = self.run, self.run.plan
        steps, span_ns = plan.steps * run.by_steps, round(plan.span_s(run.by_steps) * NS_PER_S)
        group, number = start.group, start.number
        begin = Begin(steps=steps, span_ns=span_ns, start_ns=start.utc_ns, group=group, number=number)
        session.connection.send(MessageKind.BEGIN, begin)
        wait_s = max(start.utc_ns - time.time_ns(), 0) / NS_PER_S
        deadline = time.monotonic() + wait_s + plan.running_s(run.by_steps, run.windows)
        shared = (each for each in plan.types if session.window(each) and not RECORDERS[each].has_own_window)
        timed, is_cancelled = next(shared, ""), False
        try:
            while session.status["phase"] != DONE:
                if run.cancel.is_set() and not is_cancelled:
                    session.connection.send(MessageKind.STOP, {})
                    deadline, is_cancelled = time.monotonic() + _CANCEL_S, True
                if time.monotonic() > deadline:
                    raise _overdue(session)
                if self._is_stopped():
                    raise RankwatchError(f"PID {run.process.pid} was stopped during the capture.")
                session.listen(POLL_S)
                if window := session.window(timed):
                    run.start_ns, run.end_ns = window["start_ns"], window["end_ns"]
                # The probe says nothing while it waits for a trace to be written.
                is_over = run.start_ns and not steps and time.time_ns() > run.start_ns + span_ns
                if run.end_ns or is_over or is_cancelled:
                    self._stop_types()
                elif run.start_ns or time.time_ns() >= start.utc_ns - _LEAD_NS:
                    self._start_types()
                if session.status["phase"] != DONE:
                    self.report_progress(session.status["phase"], session.status["done_ratio"])
            run.early_stop = printable(session.status["cut"])
        except RankwatchError as error:
            run.lose_probe(error)
            run.early_stop = run.probe_problem
        run.window_finished = bool(run.end_ns) and any(w["start_ns"] for w in session.status["windows"][1:])
        run.start_ns, run.end_ns = run.start_ns or start.utc_ns, run.end_ns or time.time_ns()

    def _is_stopped(self) -> bool:
        """Check repeatedly, because py-spy also stops the process for short moments."""
        for _ in range(10):
            if self.run.process.state != "stopped":
                return False
            time.sleep(POLL_S * 4)
        return True

    def _follow_clock(self, start: StartPoint) -> None:
        run, plan = self.run, self.run.plan
        has_work = any(not RECORDERS[each].probe_files for each in plan.types)
        run.start_ns = max(start.utc_ns, time.time_ns())
        span_ns = round(plan.span_s(False) * NS_PER_S) * has_work
        # The wall clock may be set back.
        deadline = time.monotonic() + (run.start_ns + span_ns - time.time_ns()) / NS_PER_S
        while (left_s := deadline - time.monotonic()) > 0 and has_work and not run.cancel.is_set():
            if not run.process.is_alive:
                run.early_stop = f"PID {run.process.pid} exited during the capture."
                break
            done_ns = span_ns - left_s * NS_PER_S
            if done_ns >= -_LEAD_NS:
                self._start_types()
            self.report_progress(RECORDING if done_ns >= 0 else WAITING, max(done_ns / span_ns, 0))
            run.cancel.wait(min(POLL_S, left_s))
        run.end_ns = time.time_ns()


def _overdue(session: ProbeSession) -> RankwatchError:
    """Return the timeout error. If a type has started inside the job, the capture may be the cause."""
    in_job = {name for name, kind in RECORDERS.items() if kind.probe_files}
    if any(window["start_ns"] and in_job & set(window["types"]) for window in session.status["windows"]):
        return RankwatchError(
            "The capture did not finish in time, and may itself have held the job up: record fewer events."
        )
    return RankwatchError("The probe did not finish in time: a thread keeps holding the GIL.")
