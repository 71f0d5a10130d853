"""Converts a request to the recorder's plan, and the recorder's progress and outcomes to statuses."""

import contextlib
import time
from collections.abc import Sequence
from pathlib import Path

from edge_agent.captures.recorder.outcomes import Outcome, Progress
from edge_agent.captures.recorder.plan import Plan
from edge_agent.captures.recorder.processes import ProcessInfo, ProcessRef
from edge_agent.captures.recorder.stacks.dumps import dump_stacks
from edge_agent.captures.recorder.starts import StartPoint
from edge_agent.captures.recorder.types import WITHOUT_PYTHON
from rankwatch._internal.captures.model import MAX_EVENTS, CaptureRequest, RankState
from rankwatch._internal.io.text import encodable
from rankwatch.errors import RankwatchError
from rankwatch.v1.capture_pb2 import Start, Status

_PHASES = {
    "preparing": (RankState.WAITING, "Getting ready."),
    "waiting": (RankState.WAITING, "Waiting for the first step."),
    "recording": (RankState.RECORDING, ""),
}
_STATES = {"ok": RankState.DONE, "partial": RankState.PARTIAL, "failed": RankState.FAILED}


def failure(label: str, message: str) -> Status:
    return Status(label=label, state=RankState.FAILED, message=_text(message))


def plan_for(request: CaptureRequest | Start, processes: Sequence[ProcessRef], remedy: str) -> Plan:
    """Return the recorder's plan. If no process is Python, add the types that work without Python."""
    types: list[str] = list(request.types)
    with contextlib.suppress(RankwatchError):
        if not (set(types) & set(WITHOUT_PYTHON) or any(ProcessInfo(each).is_python for each in processes)):
            types += WITHOUT_PYTHON
    return Plan(
        types,
        request.steps or 0,
        request.seconds or 0,
        request.native,
        remedy=remedy,
        max_events=min(request.max_events or 0, MAX_EVENTS),
        python_calls=request.python_calls,
    )


def by_the_clock(start: StartPoint) -> StartPoint:
    """Return the start as a time only. Several jobs cannot share a sequence number: each counts its own."""
    return StartPoint(start.utc_ns)


def progress_status(progress: Progress) -> Status:
    state, message = _PHASES.get(progress.phase, (RankState.RECORDING, "Saving."))
    label = progress.process.folder
    return Status(label=label, state=state, message=message, progress_ratio=progress.done_ratio)


def outcome_status(outcome: Outcome) -> Status:
    """Return the status, with a note for each distinct message. A failure's note becomes its `message`."""
    types_by_message: dict[str, list[str]] = {}
    for each in sorted(outcome.types, key=lambda each: each.state not in ("failed", "partial")):
        if each.message:
            types_by_message.setdefault(each.message, []).append(each.type)
    notes = [f"{', '.join(types)}: {message}" for message, types in types_by_message.items()]
    if not any(outcome.message in message for message in types_by_message) and outcome.message:
        notes.append(outcome.message)
    message = notes.pop(0) if notes and outcome.state != "ok" else ""
    return Status(
        label=outcome.process.folder,
        state=_STATES[outcome.state],
        message=_text(message),
        progress_ratio=float(outcome.state != "failed"),
        steps=outcome.steps,
        started_utc_ns=outcome.start_utc_ns,
        ended_utc_ns=outcome.end_utc_ns,
        notes=map(_text, notes),
        failed_types=[each.type for each in outcome.types if each.state == "failed"],
    )


def dump_status(process: ProcessRef, folder: Path, remedy: str, utc_correction_ns: int = 0) -> Status:
    now_ns = time.time_ns() + utc_correction_ns
    try:
        dump_stacks(process, folder, remedy=remedy)
    except (RankwatchError, OSError) as error:
        return failure(process.folder, str(error))
    return Status(
        label=process.folder,
        state=RankState.DONE,
        progress_ratio=1,
        started_utc_ns=now_ns,
        ended_utc_ns=now_ns,
    )


def _text(message: str) -> str:
    """A message may quote a file name that is not UTF-8."""
    return encodable(message, "backslashreplace")
