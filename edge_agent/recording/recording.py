"""The capture of one process, from getting ready to its outcome."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from edge_agent.clock import NS_PER_S
from edge_agent.probe import capture_wire as names
from edge_agent.probe.capture_wire import CPU, GPU_KERNEL, MEMORY, NETWORK, Begin, Pace
from edge_agent.recording import dumps
from edge_agent.recording.counters import Counters
from edge_agent.recording.cpu import CpuRecording
from edge_agent.recording.files import Files
from edge_agent.recording.inside import PAUSES_FILE, Inside
from edge_agent.recording.line import HangUpError, Line, open_line, printable
from edge_agent.recording.outcomes import Outcome, Progress
from edge_agent.recording.plan import FIRST_STEP_S, WHOLE_STEP_S, Plan
from edge_agent.recording.starts import Start
from edge_agent.recording.subjects import Examined, Subject
from edge_agent.recording.verdicts import Course, verdict
from rankwatch.errors import RankwatchError

_POLL_S = 0.05
# py-spy takes about this long to find its way into a process.
_SPY_LEAD_NS = 300_000_000
# For a cancelled capture to reach the end of a step and send its files.
_CANCEL_S = 15.0
# A dying process closes its sockets before the kernel shows it as ended.
_DYING_S = 1.0
# For a probe that came for this capture to leave.
_LEAVE_S = 2.0


class Recording:
    """Call `prepare`, `pace`, `run` and `close` in turn. Whatever befalls the process ends in the outcome."""

    def __init__(
        self,
        subject: Subject,
        plan: Plan,
        folder: Path,
        on_progress: Callable[[Progress], None],
        cancel: threading.Event,
    ) -> None:
        self._plan = plan
        self._on_progress = on_progress
        self._cancel = cancel
        self._course = Course(subject, Files(folder / subject.folder, plan.max_bytes))
        self._process: Examined | None = None
        # Keeps an attached probe in place until the end, whatever becomes of the capture's own line.
        self._anchor: Line | None = None
        self._has_attached = False
        self._by_steps = False
        self._told: Progress | None = None

    def prepare(self) -> None:
        """Reach the probe where it is needed, and learn the pace of the steps."""
        course, plan = self._course, self._plan
        self._tell(names.PREPARING, 0)
        try:
            process = self._process = Examined(course.subject)
        except RankwatchError as error:
            course.absence = str(error)
            return
        course.is_python, course.has_torch = process.is_python, process.has_torch
        needs_torch = plan.steps or GPU_KERNEL in plan.types or NETWORK in plan.types
        if process.is_python and (MEMORY in plan.types or (process.has_torch and needs_torch)):
            try:
                self._reach_probe(process)
                self._await_steps()
            except RankwatchError as error:
                self._lose_probe(error)
        if plan.steps and not self._by_steps and not self._cancel.is_set() and process.is_alive:
            why = (
                "made no step" if course.inside and process.has_torch else "has no steps that can be counted"
            )
            course.notes.append(f"It {why}, so {plan.span_s(False):g} s were recorded instead.")
        is_stuck = (plan.steps and not self._by_steps and process.has_torch) or course.probe_problem
        if is_stuck and process.is_python and not self._cancel.is_set():
            self._note_stack()

    def pace(self) -> Pace | None:
        """Return the latest step, if the capture goes by steps."""
        inside = self._course.inside
        try:
            # Statuses have piled up while slower ranks got ready.
            for _ in range(16):
                if not (inside and self._by_steps and inside.listen(0)):
                    break
        except RankwatchError as error:
            self._lose_probe(error)
        return inside.pace if inside and self._by_steps else None

    def run(self, start: Start, counters: Counters, utc_correction_ns: int) -> Outcome:
        """Record from the start, which is on this node's clock."""
        course, plan, process = self._course, self._plan, self._process
        # A trace gets its Python from the samples.
        is_sampled = CPU in plan.types or (GPU_KERNEL in plan.types and course.has_torch and course.inside)
        cpu = CpuRecording(process, plan) if process and process.is_python and is_sampled else None
        began_ns = time.time_ns()
        try:
            if process and course.inside and not course.probe_problem:
                self._follow_probe(course.inside, start, cpu)
            elif process:
                self._follow_clock(process, start, cpu)
        finally:
            if cpu:
                cpu.stop()
        if self._cancel.is_set():
            course.cut = course.cut or "The capture was cancelled."
        self._tell(names.SAVING, 1)
        types = tuple(verdict(each, course, cpu, counters) for each in plan.types)
        if course.inside and course.files.names and (pauses := course.inside.pauses()):
            with suppress(RankwatchError):
                course.files.write(PAUSES_FILE, pauses)
        windows = course.inside.status["windows"] if course.inside else []
        steps = min(windows[0]["steps"], plan.steps) if windows else 0
        number = windows[0]["number"] if windows else -1
        notes = [course.absence, course.cut, *course.notes]
        if course.inside:
            notes.append(printable(course.inside.status["note"]))
        if self._by_steps and steps < plan.steps and not course.cut:
            notes.append(f"{steps:,} of {plan.steps:,} steps fitted in {plan.span_s(True):g} s.")
        return Outcome(
            course.subject,
            types,
            steps,
            began_ns + utc_correction_ns,
            time.time_ns() + utc_correction_ns,
            number if number >= 0 else None,
            " ".join(filter(None, notes)),
        )

    def close(self) -> None:
        """Hang up, and see an attached probe off."""
        if self._course.inside:
            self._course.inside.close()
        if self._anchor:
            self._anchor.close()
        until = time.monotonic() + _LEAVE_S
        while self._has_attached and self._process and self._process.target.has_probe():
            if time.monotonic() > until:
                break
            time.sleep(_POLL_S)
        self._tell(names.DONE, 1)

    def _reach_probe(self, process: Examined, may_retry: bool = True) -> None:
        course, plan = self._course, self._plan
        self._has_attached = not process.target.has_probe()
        self._anchor = open_line(process, may_attach=plan.may_attach, remedy=plan.remedy)
        with ExitStack() as lines:
            line = open_line(process, may_attach=plan.may_attach, remedy=plan.remedy)
            lines.callback(line.close)
            try:
                course.inside = Inside(line, course.subject, plan, course.files)
            except HangUpError:
                # The probe of the capture before was about to leave.
                if not may_retry:
                    raise
                self._anchor.close()
                self._reach_probe(process, may_retry=False)
            else:
                lines.pop_all()

    def _await_steps(self) -> None:
        inside, began = self._course.inside, time.monotonic()
        while inside and self._plan.steps and inside.status["has_torch"] and not self._cancel.is_set():
            self._by_steps = inside.pace is not None
            patience_s = WHOLE_STEP_S if inside.status["backward_passes"] else FIRST_STEP_S
            if (
                self._by_steps
                or time.monotonic() - began > patience_s
                or inside.status["phase"] == names.DONE
            ):
                return
            inside.listen(_POLL_S)

    def _lose_probe(self, error: RankwatchError) -> None:
        course, until = self._course, time.monotonic() + _DYING_S
        self._by_steps = False
        while course.inside and self._process and self._process.is_alive and time.monotonic() < until:
            time.sleep(_POLL_S)
        if self._process and self._process.is_alive:
            course.probe_problem = str(error)
        else:
            course.probe_problem = course.cut = f"PID {course.subject.pid} exited during the capture."

    def _note_stack(self) -> None:
        """Whether it hangs or only waits for work is for the reader to tell, from where it stands."""
        course = self._course
        with suppress(RankwatchError):
            dump = dumps.dump_stacks(course.subject)
            course.files.write(dumps.FILE, dump.contents())
            for frame in dump.threads[0].frames[:1] if dump.threads else ():
                course.notes.append(f"Its main thread is in {frame.function} ({frame.file}:{frame.line}).")

    def _follow_probe(self, inside: Inside, start: Start, cpu: CpuRecording | None) -> None:
        course, plan = self._course, self._plan
        steps, span_ns = plan.steps * self._by_steps, round(plan.span_s(self._by_steps) * NS_PER_S)
        inside.begin(
            Begin(steps=steps, span_ns=span_ns, start_ns=start.utc_ns, group=start.group, number=start.number)
        )
        wait_s = max(start.utc_ns - time.time_ns(), 0) / NS_PER_S
        deadline, is_cancelled = time.monotonic() + wait_s + plan.running_s(self._by_steps), False
        timed = next((each for each in plan.types if inside.window(each) and each != MEMORY), "")
        try:
            while inside.status["phase"] != names.DONE:
                if self._cancel.is_set() and not is_cancelled:
                    inside.stop()
                    deadline, is_cancelled = time.monotonic() + _CANCEL_S, True
                if time.monotonic() > deadline:
                    raise _overdue(inside)
                if self._is_stopped():
                    raise RankwatchError(f"PID {course.subject.pid} was stopped during the capture.")
                inside.listen(_POLL_S)
                if window := inside.window(timed):
                    course.start_ns, course.end_ns = window["start_ns"], window["end_ns"]
                # The probe says nothing while it waits for a trace to be written.
                is_over = course.start_ns and not steps and time.time_ns() > course.start_ns + span_ns
                if cpu and (course.end_ns or is_over or is_cancelled):
                    cpu.stop()
                elif cpu and (course.start_ns or time.time_ns() >= start.utc_ns - _SPY_LEAD_NS):
                    cpu.start()
                if inside.status["phase"] != names.DONE:
                    self._tell(inside.status["phase"], inside.status["done_ratio"])
            course.cut = printable(inside.status["cut"])
        except RankwatchError as error:
            self._lose_probe(error)
            course.cut = course.probe_problem
        course.is_whole = bool(course.end_ns) and any(w["start_ns"] for w in inside.status["windows"][1:])
        course.start_ns, course.end_ns = course.start_ns or start.utc_ns, course.end_ns or time.time_ns()

    def _is_stopped(self) -> bool:
        """py-spy's own pauses are too short to be seen again and again."""
        for _ in range(10):
            if not self._process or self._process.state != "stopped":
                return False
            time.sleep(_POLL_S * 4)
        return True

    def _follow_clock(self, process: Examined, start: Start, cpu: CpuRecording | None) -> None:
        course, plan = self._course, self._plan
        has_work = any(each not in (GPU_KERNEL, MEMORY) for each in plan.types)
        course.start_ns = max(start.utc_ns, time.time_ns())
        span_ns = round(plan.span_s(False) * NS_PER_S) * has_work
        # The wall clock may be set back.
        deadline = time.monotonic() + (course.start_ns + span_ns - time.time_ns()) / NS_PER_S
        while (left_s := deadline - time.monotonic()) > 0 and has_work and not self._cancel.is_set():
            if not process.is_alive:
                course.cut = f"PID {process.pid} exited during the capture."
                break
            done_ns = span_ns - left_s * NS_PER_S
            if cpu and done_ns >= -_SPY_LEAD_NS:
                cpu.start()
            self._tell(names.RECORDING if done_ns >= 0 else names.WAITING, max(done_ns / span_ns, 0))
            self._cancel.wait(min(_POLL_S, left_s))
        course.end_ns = time.time_ns()

    def _tell(self, phase: str, done_ratio: float) -> None:
        progress = Progress(self._course.subject, phase, round(done_ratio * 20) / 20)
        if progress != self._told:
            self._told = progress
            self._on_progress(progress)


def _overdue(inside: Inside) -> RankwatchError:
    """Once the profiler or the tracing has begun, the silence may be the capture's own doing."""
    if any(
        window["start_ns"] and {GPU_KERNEL, MEMORY} & set(window["types"])
        for window in inside.status["windows"]
    ):
        return RankwatchError(
            "The capture did not finish in time, and may itself have held the job up: record fewer events."
        )
    return RankwatchError("The probe did not finish in time: a thread holds the GIL and keeps it.")
