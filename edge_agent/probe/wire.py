"""The messages between the probe and its clients, sent over Unix sockets that keep message boundaries.

A message has a header, a JSON object whose shape depends on the kind, and for a report or a file, raw bytes.
Readers ignore kinds and keys that they do not know, so only a change of meaning needs a new version.
"""

from __future__ import annotations

import enum
import json
import os
import socket
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Optional, TypedDict

VERSION = 1
# Under the smallest send buffer that Linux gives by default, 208 KiB.
MAX_MESSAGE_BYTES = 192 * 1024
# A request holds only a few numbers.
MAX_ORDER_BYTES = 16 * 1024
# The longest message of an exception, or path of a file, that a batch may hold.
MAX_TEXT_LENGTH = 1024
# The name that `ps -T` shows. A process has the probe if it has a thread with this name.
THREAD_NAME = "rankwatch-probe"

_UCRED = struct.Struct("iII")
# Version, kind, length of the JSON.
_HEADER = struct.Struct("<HHI")
# Group id, timing, op, number, start, end, peer, size. Times are on the job's monotonic clock.
ROW = struct.Struct("<IBBqqqiq")

# The values of `Timing`, `Op`, `Mark` and `DeviceQueue` in events.proto.
BLOCKING, ENQUEUE, DEVICE_DURATION = 1, 3, 4
ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, BROADCAST, BARRIER = range(1, 7)
SEND, RECV, REDUCE, GATHER, SCATTER = range(7, 12)
STEP, BACKWARD, GRADIENTS_QUEUED, GRAPH_LAUNCH, LOSS_NOT_FINITE = range(1, 6)
QUEUE_UNSPECIFIED, QUEUE_EMPTY, QUEUE_PENDING, QUEUE_NOT_STARTED, QUEUE_STARTED = range(5)

# File, line and function.
Location = tuple[str, int, str]


class MessageKind(enum.IntEnum):
    """`capture_wire` describes the kinds from `RECORD` to `BUSY`."""

    REPORT = 1
    WATCH = 2
    REMOVE = 3
    RECORD = 4
    BEGIN = 5
    STOP = 6
    STATUS = 7
    DATA = 8
    STACKS = 9
    BUSY = 10
    TIME_ON_DEVICE = 20
    DEVICE_TIMES = 21
    FAILURE = 22


class Watch(TypedDict):
    """Start reporting, and time each collective while `UTC % period_ns < open_ns`."""

    period_ns: int
    open_ns: int
    # The gateway's UTC minus the node's UTC.
    utc_correction_ns: int


class TimeOnDevice(TypedDict):
    """Asks the probe to time NCCL's operations on the GPU, and to send `DeviceTimes` to the sender."""

    seconds: float


class GroupMembership(TypedDict):
    """The rank's place in one group, on one backend."""

    id: int
    name: str
    rank: int
    size: int


class DeviceTimes(TypedDict):
    """Followed by a row for each operation that has ended on the GPU since the previous message."""

    groups: list[GroupMembership]
    # Why nothing is timed.
    fault: str


class UncaughtException(TypedDict):
    """The fields of the message of that name in events.proto."""

    time_ns: int
    type: str
    message: str
    location: Optional[Location]  # noqa: UP045


class Failure(TypedDict):
    """Sent when an exception has ended the training, and then with each report. None withdraws it."""

    exception: Optional[UncaughtException]  # noqa: UP045


class WaitingCall(TypedDict):
    """The oldest unfinished collective of a stalled group. `base` is not subtracted from `number`."""

    group: int
    number: int
    op: int
    size_bytes: int
    location: Optional[Location]  # noqa: UP045


class _QueueState(TypedDict, total=False):
    # The first release's probe does not send it.
    device_queue: int


class GroupState(GroupMembership, _QueueState):
    """The rank's progress in one group."""

    counter: str
    timing: int
    # Subtract this from a collective's number to get the number that all ranks share. Negative if unknown.
    base: int
    entered: int
    completed: int
    awaited_peer: int


class _Stalls(TypedDict, total=False):
    # The first release's probe does not send it.
    waiting_calls: list[WaitingCall]


class Report(_Stalls):
    """Everything that happened since the previous report."""

    time_ns: int
    # Whether each collective since that report was timed.
    watched: bool
    # Running totals, so a lost report loses no counts: timed calls, all sends and receives, dropped events.
    calls: int
    messages: int
    dropped: int
    # Each phase's running total, and the time up to which it has been added up.
    phases: dict[str, tuple[int, int]]
    gauges: dict[str, float]
    marks: list[tuple[int, int]]
    groups: list[GroupState]
    # What the probe has had to switch off, and why.
    faults: list[str]


def encode(kind: MessageKind, body: Mapping[str, object], rows: bytes = b"") -> bytes:
    text = json.dumps(body, separators=(",", ":")).encode()
    return _HEADER.pack(VERSION, kind, len(text)) + text + rows


def split(message: bytes) -> tuple[int, bytes, bytes]:
    """Return a message's kind, JSON and rows. `ValueError` says what is wrong with it."""
    if not _HEADER.size <= len(message) <= MAX_MESSAGE_BYTES:
        raise ValueError(f"a message must have {_HEADER.size} to {MAX_MESSAGE_BYTES:,} bytes")
    version, kind, length = _HEADER.unpack_from(message)
    if version != VERSION:
        raise ValueError(f"it has format {version} and this release reads {VERSION}: upgrade the older side")
    end = _HEADER.size + length
    if end > len(message) or (kind != MessageKind.DATA and (len(message) - end) % ROW.size):
        raise ValueError("the message is cut short")
    return kind, message[_HEADER.size : end], message[end:]


def as_text(text: str) -> str:
    """Cut a job's text to the limit. Undecodable bytes, as in a file's name, become question marks."""
    return text[:MAX_TEXT_LENGTH].encode(errors="replace").decode()


def has_integers(body: object, *keys: str) -> bool:
    """Return whether `body` is a JSON object with an integer under each key."""
    return isinstance(body, dict) and all(type(body.get(key)) is int for key in keys)


def name_thread(name: str) -> None:
    """Set the calling thread's name for `ps`. Threads that it starts inherit that."""
    with suppress(OSError):
        Path("/proc/thread-self/comm").write_text(name)


def socket_path(data_dir: Path) -> Path:
    """Return the socket of the agent with this data folder. Mount the socket's folder in containers."""
    return data_dir.absolute() / "probe" / "agent.sock"


def new_socket() -> socket.socket:
    """Return a non-blocking socket of the type that the probe uses."""
    made = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    made.setblocking(False)
    return made


@contextmanager
def short_address(path: str) -> Iterator[str]:
    """Yield an address for a socket file that fits the limit of 107 bytes, however long its path is."""
    folder, name = os.path.split(path)
    descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/{name}"
    finally:
        os.close(descriptor)


def control_address(pid_namespace: int, pid: int) -> str:
    """Return the abstract socket address where a probe takes requests from its own user and from root."""
    return f"\0{THREAD_NAME}/{pid_namespace}/{pid}"


def peer_of(connection: socket.socket) -> tuple[int, int]:
    """Return the PID and user id of the other end, as the kernel reports them."""
    pid, uid, _ = _UCRED.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size))
    return pid, uid
