"""The capture of one process, from getting ready to its outcome."""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from edge_agent.captures.recorder.capture_run import Course
from edge_agent.captures.recorder.counters import Counters
from edge_agent.captures.recorder.files import Files
from edge_agent.captures.recorder.in_process.connection import printable
from edge_agent.captures.recorder.in_process.follower import Follower
from edge_agent.captures.recorder.in_process.probe_access import ProbeAccess
from edge_agent.captures.recorder.in_process.session import PAUSES_FILE
from edge_agent.captures.recorder.outcomes import Outcome, Progress, TypeOutcome
from edge_agent.captures.recorder.plan import Plan
from edge_agent.captures.recorder.processes import ProcessInfo, ProcessRef
from edge_agent.captures.recorder.stacks import dumps
from edge_agent.captures.recorder.starts import Start
from edge_agent.captures.recorder.types import RECORDERS
from edge_agent.captures.recorder.types.base import ProbeRecorder, TypeRecorder
from edge_agent.probe.capture_wire import DONE, FAILED, OK, PARTIAL, PREPARING, SAVING, SKIPPED, LatestStep
from rankwatch.errors import RankwatchError

_CANCELLED = "The capture was cancelled."


class Recording:
    """Call `prepare`, `pace`, `run` and `close` in turn. Whatever befalls the process ends in the outcome."""

    def __init__(
        self,
        ref: ProcessRef,
        plan: Plan,
        folder: Path,
        on_progress: Callable[[Progress], None],
        cancel: threading.Event,
    ) -> None:
        self._ref = ref
        self._plan = plan
        self._files = Files(folder / ref.folder, plan.max_bytes)
        self._on_progress = on_progress
        self._cancel = cancel
        # Without a process there is no course, and `_absence` says why.
        self._course: Course | None = None
        self._absence = ""
        self._probe: ProbeAccess | None = None
        self._recorders: dict[str, TypeRecorder] = {}
        self._told: Progress | None = None

    def prepare(self, counters: Mapping[str, Counters]) -> None:
        """Reach the probe where it is needed, and learn the pace of the steps. `counters` are by type."""
        plan = self._plan
        self._tell(PREPARING, 0)
        try:
            process = ProcessInfo(self._ref)
        except RankwatchError as error:
            self._absence = str(error)
            return
        alone = [RECORDERS[name].has_own_window for name in plan.types]
        windows = sum(alone) + (not all(alone))
        course = self._course = Course(process, plan, self._files, self._cancel, windows)
        self._recorders = {
            name: RECORDERS[name](course, counters[name])
            for name in plan.types
            if process.is_python or not RECORDERS[name].needs_python
        }
        recorders, counts_steps = self._recorders.values(), plan.steps and process.has_torch
        if process.is_python and (counts_steps or any(each.wants_probe() for each in recorders)):
            in_job = [each for each in recorders if isinstance(each, ProbeRecorder)]
            self._probe = ProbeAccess(course)
            self._probe.open({file: each.receive_part for each in in_job for file in each.probe_files})
        if plan.steps and not course.by_steps and not self._cancel.is_set() and process.is_alive:
            why = (
                "made no step" if course.session and process.has_torch else "has no steps that can be counted"
            )
            course.notes.append(f"It {why}, so {plan.span_s(False):g} s were recorded instead.")
        is_stuck = (counts_steps and not course.by_steps) or course.probe_problem
        if is_stuck and process.is_python and not self._cancel.is_set():
            _note_stack(course)

    def pace(self) -> LatestStep | None:
        """Return the latest step, if the capture goes by steps."""
        course = self._course
        if not (course and course.session and course.by_steps):
            return None
        try:
            # Statuses have piled up while slower ranks got ready.
            for _ in range(16):
                if not course.session.listen(0):
                    break
        except RankwatchError as error:
            course.lose_probe(error)
            return None
        return course.session.pace

    def run(self, start: Start, utc_correction_ns: int) -> Outcome:
        """Record from the start, which is on this node's clock."""
        course, began_ns = self._course, time.time_ns() + utc_correction_ns
        if course:
            Follower(course, list(self._recorders.values()), self._tell).follow(start)
        cut = _CANCELLED if self._cancel.is_set() else ""
        self._tell(SAVING, 1)
        if course:
            course.cut = course.cut or cut
            outcome = _outcome(course, tuple(self._save(course, name) for name in self._plan.types))
        else:
            types = tuple(TypeOutcome(name, FAILED, self._absence) for name in self._plan.types)
            outcome = Outcome(self._ref, types, message=f"{self._absence} {cut}".strip())
        return replace(outcome, start_utc_ns=began_ns, end_utc_ns=time.time_ns() + utc_correction_ns)

    def close(self) -> None:
        """Let the probe go."""
        if self._probe:
            self._probe.close()
        self._tell(DONE, 1)

    def _save(self, course: Course, name: str) -> TypeOutcome:
        if (recorder := self._recorders.get(name)) is None:
            return TypeOutcome(name, SKIPPED, f"PID {course.process.pid} is not a Python process.")
        try:
            outcome = recorder.save()
        except RankwatchError as error:
            return TypeOutcome(name, FAILED, str(error))
        if outcome.state == OK and course.cut and (recorder.has_own_window or not course.is_whole):
            return replace(outcome, state=PARTIAL, message=f"{course.cut} {outcome.message}".strip())
        return outcome

    def _tell(self, phase: str, done_ratio: float) -> None:
        progress = Progress(self._ref, phase, round(done_ratio * 20) / 20)
        if progress != self._told:
            self._told = progress
            self._on_progress(progress)


def _note_stack(course: Course) -> None:
    """Whether it hangs or only waits for work is for the reader to tell, from where it stands."""
    with suppress(RankwatchError):
        dump = dumps.dump_stacks(course.process.ref)
        course.files.write(dumps.FILE, dump.contents())
        for frame in dump.threads[0].frames[:1] if dump.threads else ():
            course.notes.append(f"Its main thread is in {frame.function} ({frame.file}:{frame.line}).")


def _outcome(course: Course, types: tuple[TypeOutcome, ...]) -> Outcome:
    """Add what the probe says of the whole capture."""
    plan, steps, number, notes = course.plan, 0, -1, [course.cut, *course.notes]
    if session := course.session:
        if course.files.names and (pauses := session.pauses()):
            with suppress(RankwatchError):
                course.files.write(PAUSES_FILE, pauses)
        for window in session.status["windows"][:1]:
            steps, number = min(window["steps"], plan.steps), window["number"]
        notes.append(printable(session.status["note"]))
    if course.by_steps and steps < plan.steps and not course.cut:
        notes.append(f"{steps:,} of {plan.steps:,} steps fitted in {plan.span_s(True):g} s.")
    message = " ".join(filter(None, notes))
    return Outcome(
        course.process.ref, types, steps, first_collective=number if number >= 0 else None, message=message
    )
