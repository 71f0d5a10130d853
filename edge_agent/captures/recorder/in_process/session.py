"""The recorder's side of a capture that the probe runs inside a process."""

import json
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from edge_agent.captures.recorder.files import CaptureFiles
from edge_agent.captures.recorder.in_process.collectives import Collectives
from edge_agent.captures.recorder.in_process.connection import Message, ProbeConnection, ProbeError, printable
from edge_agent.captures.recorder.plan import ANSWER_S, WHOLE_STEP_S, Plan
from edge_agent.captures.recorder.processes import ProcessRef
from edge_agent.probe import capture_wire as names
from edge_agent.probe import wire
from edge_agent.probe.capture_wire import Data, LatestStep, Record, Status, Window
from edge_agent.support.clock import NS_PER_S
from rankwatch._internal.model.batches import MAX_NAME_LENGTH, MAX_SEQ, MAX_TIME_NS
from rankwatch.errors import RankwatchError

PAUSES_FILE = "pauses.json"

_STATES = names.OK, names.PARTIAL, names.SKIPPED, names.FAILED
# A flood of messages must not keep the caller from its deadlines.
_MAX_MESSAGES_AT_ONCE = 64

# Gets a file's name, some of its bytes, and whether they are the last.
PartReceiver = Callable[[str, bytes, bool], None]


@dataclass
class ProbeSession:
    """Owns the connection. Methods raise `RankwatchError` once the probe is unreachable."""

    connection: ProbeConnection
    process: ProcessRef
    plan: Plan
    windows: int
    files: CaptureFiles
    receivers: Mapping[str, PartReceiver]

    def __post_init__(self) -> None:
        plan, pid = self.plan, self.process.pid
        self.collectives = Collectives(self.process)
        order = Record(
            types=list(plan.types),
            limit_ns=round(plan.limit_s(self.windows) * NS_PER_S),
            max_events=plan.max_events,
            python_calls=plan.python_calls,
        )
        first = self.connection.request(wire.MessageKind.RECORD, order)
        if first.kind == wire.MessageKind.BUSY:
            raise RankwatchError(f"Another capture of PID {pid} is under way: wait for it to end.")
        self.status = _checked(first)
        if "pauses" not in self.status and self.receivers:
            raise RankwatchError(
                f"PID {pid} has loaded the probe of an older rankwatch, whose traces can freeze a "
                f"job. Take it out with `rankwatch probe remove {pid}`, or restart the job."
            )

    @property
    def latest_step(self) -> LatestStep | None:
        """The latest step, if a whole one has been seen."""
        return next(iter(self.status["pace"]), None)

    def window(self, kind: str) -> Window | None:
        return next((window for window in self.status["windows"] if kind in window["types"]), None)

    def remark(self, kind: str) -> tuple[str, str] | None:
        """Return the state and the reason that the probe gives for a type."""
        state, text = self.status["remarks"].get(kind, ("", ""))
        return (state, printable(text)) if state in _STATES else None

    def pauses(self) -> bytes:
        """Return the file that says when the capture held the job up, or nothing if it has not."""
        spans = [
            {"start_ns": start_ns, "end_ns": end_ns, "reason": printable(reason)}
            for start_ns, end_ns, reason in self.status.get("pauses", [])
        ]
        document = {"format": "rankwatch.pauses", "version": 1, "pauses": spans}
        return json.dumps(document).encode() if spans else b""

    def listen(self, timeout_s: float) -> bool:
        """Handle new messages, waiting up to `timeout_s` for one. Return whether more may wait."""
        for count in range(_MAX_MESSAGES_AT_ONCE):
            if self.status["phase"] == names.DONE:
                return False
            if (message := self.connection.receive(0 if count else timeout_s)) is None:
                return False
            if message.kind == wire.MessageKind.STATUS:
                self.status = _checked(message)
            elif message.kind == wire.MessageKind.REPORT:
                self.collectives.add(message)
            elif message.kind == wire.MessageKind.DATA:
                self._store(message.body(Data), message.data)
        return True

    def close(self) -> None:
        """Close the connection. After a finished capture, wait until the probe is ready for the next."""
        until = time.monotonic() + ANSWER_S
        with suppress(ProbeError):
            while self.status["phase"] == names.DONE and time.monotonic() < until:
                self.connection.receive(ANSWER_S)
        self.connection.close()
        self.files.discard()

    def _store(self, part: Data, data: bytes) -> None:
        name = part["file"]
        if name not in self.receivers or name in self.files.names:
            raise ProbeError(f"The probe in PID {self.process.pid} sent a file that was not asked for.")
        self.receivers[name](name, data, part["whole"])


def _checked(message: Message) -> Status:
    status = message.body(Status)
    now_ns = time.time_ns()
    times = [window[key] for window in status["windows"] for key in ("start_ns", "end_ns", "steps")]
    times += [each for pause in status.get("pauses", []) for each in pause[:2]]
    is_valid = (
        status["phase"] in names.PHASES
        and 0 <= status["done_ratio"] <= 1
        and all(0 <= each < MAX_TIME_NS for each in times)
        and all(-1 <= window["number"] < MAX_SEQ for window in status["windows"])
    )
    if not is_valid:
        raise ProbeError("The probe sent an impossible status.")
    # One rank's report sets the start for all, so ignore a step that would put the start far away.
    limit_ns = round(WHOLE_STEP_S * NS_PER_S)
    status["pace"] = [
        step
        for step in status["pace"][:1]
        if 0 < step["step_ns"] <= limit_ns
        and now_ns - 4 * limit_ns <= step["end_ns"] <= now_ns + NS_PER_S
        and all(
            len(name) <= MAX_NAME_LENGTH and name.isprintable() and 0 <= rise <= number < MAX_SEQ
            for name, (number, rise, _) in step["groups"].items()
        )
    ]
    return status
