"""The contract between a capture and its types. To add a type:

1. Add a line to `CaptureType`. Flags, annotations, the API and the pages read that.
2. Write `NAME.py` in this folder, with a subclass of `TypeRecorder` whose `name` is NAME.
3. Only if it needs code inside the job: subclass `ProbeRecorder` instead, and add a `CaptureStage` to
   `edge_agent/probe/capture/stages.py`.
"""

from abc import ABC, abstractmethod
from typing import ClassVar

from edge_agent.captures.recorder.capture_run import CaptureRun
from edge_agent.captures.recorder.counters import Counters
from edge_agent.captures.recorder.outcomes import TypeOutcome
from edge_agent.probe.capture_wire import FAILED, OK, PARTIAL, SKIPPED
from rankwatch.errors import RankwatchError

# By type name. Each subclass registers itself.
RECORDERS: dict[str, type["TypeRecorder"]] = {}


class TypeRecorder(ABC):
    """Records one type for one process, in one capture.

    `ProcessCapture` builds it, and calls `wants_probe`, `start`, `stop` and `save` in order, at most once
    each. The calls come on the capture's threads, never two at once. Only `save` may block or raise.
    """

    name: ClassVar[str]
    # If true, the type is skipped for a process that is not Python.
    needs_python: ClassVar[bool] = False
    # If true, the type may slow the job, so detectors ignore the steps that it records.
    disturbs: ClassVar[bool] = True
    # The files that the probe sends for it, if it is recorded inside the job.
    probe_files: ClassVar[tuple[str, ...]] = ()
    # If true, it is recorded alone, after the window that the other types share. Its `CaptureStage` must
    # agree.
    has_own_window: ClassVar[bool] = False
    # One instance samples the node's devices throughout the capture, for all processes together.
    counters_class: ClassVar[type[Counters]] = Counters

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            RECORDERS[cls.name] = cls

    def __init__(self, run: CaptureRun, counters: Counters) -> None:
        self.run = run
        self.counters = counters

    def wants_probe(self) -> bool:
        """Return whether to connect to the probe, attaching it if needed. It is then in `run.session`."""
        return False

    def start(self) -> None:  # noqa: B027
        """Start, up to 0.3 s before the shared window. It is not called if the capture ends before that."""

    def stop(self) -> None:  # noqa: B027
        """Stop, at the end of that window. It is called however the capture ends, even without `start`."""

    @abstractmethod
    def save(self) -> TypeOutcome:
        """Write to `run.files`, and say how it went. A `RankwatchError` fails this type alone."""


class ProbeRecorder(TypeRecorder):
    """A type that a `CaptureStage` records inside the job. A subclass needs only `name` and `probe_files`."""

    needs_python = True
    has_own_window = True
    # Why a file from the probe was not stored.
    _write_error = ""

    def wants_probe(self) -> bool:
        return True

    def receive_part(self, name: str, data: bytes, is_last: bool) -> None:
        """Store a part of one of `probe_files`. It is called as the parts arrive, before `save`."""
        if not self._write_error:
            try:
                self.run.files.append(name, data, is_last=is_last)
            except RankwatchError as error:
                self._write_error = str(error)

    def save(self) -> TypeOutcome:
        run = self.run
        if run.session is None:
            return TypeOutcome(self.name, FAILED, run.probe_problem)
        files = tuple(name for name in self.probe_files if name in run.files.names)
        state, message = run.session.remark(self.name) or (OK, "")
        if self._write_error:
            state, message = FAILED, self._write_error
        if files:
            return TypeOutcome(self.name, PARTIAL if state == FAILED else state, message, files)
        if state in (FAILED, SKIPPED):
            return TypeOutcome(self.name, state, message)
        if reason := run.probe_problem or run.early_stop:
            return TypeOutcome(self.name, FAILED, reason)
        return self.without_file()

    def without_file(self) -> TypeOutcome:
        """Return the outcome when no file has arrived and no reason is known."""
        return TypeOutcome(self.name, FAILED, "The probe sent no file.")
