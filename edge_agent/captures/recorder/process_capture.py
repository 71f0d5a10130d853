"""The capture of one process, from getting ready to its outcome."""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from edge_agent.captures.recorder.capture_run import CaptureRun
from edge_agent.captures.recorder.counters import Counters
from edge_agent.captures.recorder.files import CaptureFiles
from edge_agent.captures.recorder.in_process.connection import printable
from edge_agent.captures.recorder.in_process.probe_access import ProbeAccess
from edge_agent.captures.recorder.in_process.session import PAUSES_FILE
from edge_agent.captures.recorder.in_process.window_driver import WindowDriver
from edge_agent.captures.recorder.outcomes import Outcome, Progress, TypeOutcome
from edge_agent.captures.recorder.plan import Plan
from edge_agent.captures.recorder.processes import ProcessInfo, ProcessRef
from edge_agent.captures.recorder.stacks import dumps
from edge_agent.captures.recorder.starts import StartPoint
from edge_agent.captures.recorder.types import RECORDERS
from edge_agent.captures.recorder.types.base import ProbeRecorder, TypeRecorder
from edge_agent.probe.capture_wire import DONE, FAILED, OK, PARTIAL, PREPARING, SAVING, SKIPPED, LatestStep
from rankwatch.errors import RankwatchError

_CANCELLED = "The capture was cancelled."


@dataclass
class ProcessCapture:
    """Call `prepare`, `latest_step`, `record` and `close` in order. Failures become part of the outcome."""

    ref: ProcessRef
    plan: Plan
    folder: Path
    on_progress: Callable[[Progress], None]
    cancel: threading.Event

    def __post_init__(self) -> None:
        # If the process does not exist there is no run, and `_why_missing` says why.
        self._run: CaptureRun | None = None
        self._why_missing = ""
        self._probe: ProbeAccess | None = None
        self._recorders: dict[str, TypeRecorder] = {}
        self._last_progress: Progress | None = None

    def prepare(self, counters: Mapping[str, Counters]) -> None:
        """Connect to the probe if it is needed, and wait for a step. `counters` is keyed by capture type."""
        plan = self.plan
        self._report_progress(PREPARING, 0)
        try:
            process = ProcessInfo(self.ref)
        except RankwatchError as error:
            self._why_missing = str(error)
            return
        alone = [RECORDERS[name].has_own_window for name in plan.types]
        windows = sum(alone) + (not all(alone))
        files = CaptureFiles(self.folder / self.ref.folder, plan.max_bytes)
        run = self._run = CaptureRun(process, plan, files, self.cancel, windows)
        self._recorders = {
            name: RECORDERS[name](run, counters[name])
            for name in plan.types
            if process.is_python or not RECORDERS[name].needs_python
        }
        recorders, counts_steps = self._recorders.values(), plan.steps and process.has_torch
        if process.is_python and (counts_steps or any(each.wants_probe() for each in recorders)):
            in_job = [each for each in recorders if isinstance(each, ProbeRecorder)]
            self._probe = ProbeAccess(run)
            self._probe.open({file: each.receive_part for each in in_job for file in each.probe_files})
        if plan.steps and not run.by_steps and not self.cancel.is_set() and process.is_alive:
            why = "made no step" if run.session and process.has_torch else "has no steps that can be counted"
            run.notes.append(f"It {why}, so {plan.span_s(False):g} s were recorded instead.")
        is_stuck = (counts_steps and not run.by_steps) or run.probe_problem
        if is_stuck and process.is_python and not self.cancel.is_set():
            _note_stack(run)

    def latest_step(self) -> LatestStep | None:
        """Return the latest step, if the capture counts steps."""
        run = self._run
        if not (run and run.session and run.by_steps):
            return None
        try:
            # Statuses have piled up while slower ranks got ready.
            for _ in range(16):
                if not run.session.listen(0):
                    break
        except RankwatchError as error:
            run.lose_probe(error)
            return None
        return run.session.latest_step

    def record(self, start: StartPoint, utc_correction_ns: int) -> Outcome:
        """Record from the start, which is on this node's clock."""
        run, began_ns = self._run, time.time_ns() + utc_correction_ns
        if run:
            WindowDriver(run, list(self._recorders.values()), self._report_progress).drive(start)
        cut = _CANCELLED if self.cancel.is_set() else ""
        self._report_progress(SAVING, 1)
        if run:
            run.early_stop = run.early_stop or cut
            outcome = _outcome(run, tuple(self._save(run, name) for name in self.plan.types))
        else:
            types = tuple(TypeOutcome(name, FAILED, self._why_missing) for name in self.plan.types)
            outcome = Outcome(self.ref, types, message=f"{self._why_missing} {cut}".strip())
        return replace(outcome, start_utc_ns=began_ns, end_utc_ns=time.time_ns() + utc_correction_ns)

    def close(self) -> None:
        if self._probe:
            self._probe.close()
        self._report_progress(DONE, 1)

    def _save(self, run: CaptureRun, name: str) -> TypeOutcome:
        if (recorder := self._recorders.get(name)) is None:
            return TypeOutcome(name, SKIPPED, f"PID {run.process.pid} is not a Python process.")
        try:
            outcome = recorder.save()
        except RankwatchError as error:
            return TypeOutcome(name, FAILED, str(error))
        if outcome.state == OK and run.early_stop and (recorder.has_own_window or not run.window_finished):
            return replace(outcome, state=PARTIAL, message=f"{run.early_stop} {outcome.message}".strip())
        return outcome

    def _report_progress(self, phase: str, done_ratio: float) -> None:
        progress = Progress(self.ref, phase, round(done_ratio * 20) / 20)
        if progress != self._last_progress:
            self._last_progress = progress
            self.on_progress(progress)


def _note_stack(run: CaptureRun) -> None:
    """Add a stack dump, from which the user can tell whether the process hangs or only waits for work."""
    with suppress(RankwatchError):
        dump = dumps.dump_stacks(run.process.ref)
        run.files.write(dumps.FILE, dump.contents())
        for frame in dump.threads[0].frames[:1] if dump.threads else ():
            run.notes.append(f"Its main thread is in {frame.function} ({frame.file}:{frame.line}).")


def _outcome(run: CaptureRun, types: tuple[TypeOutcome, ...]) -> Outcome:
    """Return the outcome, with what the probe reports about the whole capture."""
    plan, steps, number, notes = run.plan, 0, -1, [run.early_stop, *run.notes]
    if session := run.session:
        if run.files.names and (pauses := session.pauses()):
            with suppress(RankwatchError):
                run.files.write(PAUSES_FILE, pauses)
        for window in session.status["windows"][:1]:
            steps, number = min(window["steps"], plan.steps), window["number"]
        notes.append(printable(session.status["note"]))
    if run.by_steps and steps < plan.steps and not run.early_stop:
        notes.append(f"{steps:,} of {plan.steps:,} steps fitted in {plan.span_s(True):g} s.")
    message = " ".join(filter(None, notes))
    first_collective = number if number >= 0 else None
    return Outcome(run.process.ref, types, steps, first_collective=first_collective, message=message)
