"""A connection to the probe. The job could send anything, so every message is limited and checked."""

import os
import select
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import msgspec

from edge_agent import attach
from edge_agent.captures.recorder.plan import ANSWER_S
from edge_agent.captures.recorder.processes import ProcessInfo, refusal
from edge_agent.probe import wire
from rankwatch.errors import RankwatchError

_RETRY_S = 0.1
_MAX_TEXT_LENGTH = 500

_T = TypeVar("_T")


class ProbeError(RankwatchError):
    """The probe cannot be reached, or has sent an invalid message."""


class ProbeClosedError(ProbeError):
    """The probe has closed the connection."""


class Message(NamedTuple):
    """The parts that `wire.split` returns."""

    kind: int
    text: bytes
    data: bytes

    def body(self, shape: type[_T]) -> _T:
        """Decode the JSON part, which must match `shape`."""
        try:
            return msgspec.json.decode(self.text, type=shape)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ProbeError(f"The probe sent a malformed message: {printable(str(error))}.") from error


def printable(text: str) -> str:
    """Return the job's text as one short line."""
    return "".join(each if each.isprintable() else " " for each in text[:_MAX_TEXT_LENGTH])


@dataclass
class ProbeConnection:
    """A probe that was attached only for a capture stays in the job while any connection is open."""

    sock: socket.socket

    def send(self, kind: wire.MessageKind, body: Mapping[str, object]) -> None:
        """Send a message. If the probe has gone, the next `receive` raises."""
        with suppress(OSError):
            self.sock.send(wire.encode(kind, body), socket.MSG_NOSIGNAL)

    def receive(self, timeout_s: float) -> Message | None:
        """Return the next message, or None if none comes in time."""
        poller = select.poll()
        poller.register(self.sock, select.POLLIN)
        if not poller.poll(timeout_s * 1000):
            return None
        try:
            message = self.sock.recv(wire.MAX_MESSAGE_BYTES + 1)
        except ConnectionResetError:
            # The probe closed with our message unread. This error comes once, and its last messages follow.
            return self.receive(timeout_s)
        except OSError as error:
            raise ProbeError(f"Cannot read from the probe: {error.strerror}.") from error
        if not message:
            raise ProbeClosedError("The probe hung up.")
        try:
            return Message(*wire.split(message))
        except ValueError as error:
            raise ProbeError(f"A message of the probe was refused: {error}.") from error

    def request(self, kind: wire.MessageKind, body: Mapping[str, object]) -> Message:
        """Send a message, and wait for the probe's answer."""
        self.send(kind, body)
        if (answer := self.receive(ANSWER_S)) is None:
            raise ProbeError(f"The probe did not answer in {ANSWER_S:g} s: a thread keeps holding the GIL.")
        return answer

    def close(self) -> None:
        """Close the connection, which ends whatever the probe was doing for it."""
        self.sock.close()


def connect_to_probe(process: ProcessInfo, *, may_attach: bool, remedy: str) -> ProbeConnection:
    """Connect to the probe. If there is none, attach one, which stays as long as it has connections."""
    target, pid = process.target, process.pid
    if os.geteuid() not in (0, target.uid):
        raise refusal(pid, remedy)
    if process.state == "stopped":
        raise RankwatchError(f"PID {pid} is stopped, and can do nothing until `kill -CONT {pid}`.")
    # The probe of the previous capture may be leaving, and has then closed its socket.
    until = time.monotonic() + ANSWER_S
    while time.monotonic() < until:
        if not target.has_probe():
            _attach(process, may_attach, remedy)
        if connection := attach.connect(target):
            return ProbeConnection(connection)
        time.sleep(_RETRY_S)
    raise RankwatchError(
        f"The probe in PID {pid} cannot be reached. From outside its network namespace that needs root, "
        "with CAP_SYS_ADMIN."
    )


def _attach(process: ProcessInfo, may_attach: bool, remedy: str) -> None:
    if not process.may_trace:
        raise refusal(process.pid, remedy)
    if not may_attach:
        raise RankwatchError(
            f"PID {process.pid} has no probe, and attaching is switched off: start the job with "
            "`rankwatch run -- COMMAND`."
        )
    try:
        attach.attach(process.pid, [], timeout_s=ANSWER_S)
    except attach.NotPermittedError as error:
        raise refusal(process.pid, remedy) from error
    except attach.UnansweredError as error:
        raise RankwatchError(
            f"PID {process.pid} ran no Python code for {ANSWER_S:g} s, so the probe could not start: it "
            "hangs, or waits in a long call. A job started with `rankwatch run -- COMMAND` can be recorded "
            "even then."
        ) from error
