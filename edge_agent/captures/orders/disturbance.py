"""Tracks when a capture slows a rank, so that its batches say so and detectors ignore those steps.

`rankwatch capture PID` cannot call the agent, so it listens on an abstract socket that is named after the
process. That needs no shared folder, the kernel names the socket's owner, and it closes when the owner exits.
"""

import contextlib
import os
import socket
import struct
import time
from collections.abc import Collection, Iterable, Iterator

from edge_agent.captures.recorder.types import RECORDERS
from edge_agent.collector import Rank, Tick

# Steps that were under way when the capture ended are slow too.
_AFTERMATH_NS = 2_000_000_000
# Longer than the agent's tick.
_MIN_ANNOUNCED_S = 1.3
_CREDENTIALS = struct.Struct("iII")


def disturbs(types: Collection[str], *, native: bool) -> bool:
    """Return whether a capture may slow the job. If it cannot, the detectors go on judging its steps."""
    return native or any(name not in RECORDERS or RECORDERS[name].disturbs for name in types)


def _address(pid: int) -> str:
    return f"\0rankwatch-capturing-{pid}"


@contextlib.contextmanager
def announce_capture(pids: Iterable[int]) -> Iterator[None]:
    """Let the agents of this machine see that these processes are being captured."""
    until_s = time.monotonic() + _MIN_ANNOUNCED_S
    with contextlib.ExitStack() as markers:
        for pid in pids:
            marker = markers.enter_context(socket.socket(socket.AF_UNIX))
            # Another capture holds the address, so this capture is about to be refused.
            with contextlib.suppress(OSError):
                marker.bind(_address(pid))
                marker.listen()
        yield
        time.sleep(max(0.0, until_s - time.monotonic()))


class Disturbances:
    """Marks each tick that a capture touched."""

    def __init__(self) -> None:
        # A connection to each announced capture. It is never accepted, and closes when the capture ends.
        self._markers: dict[Rank, socket.socket] = {}
        self._until_ns: dict[Rank, int] = {}

    def note(self, ranks: Iterable[Rank]) -> None:
        """Note that a capture is running on these ranks now."""
        self._until_ns |= dict.fromkeys(ranks, time.monotonic_ns() + _AFTERMATH_NS)

    def mark(self, tick: Tick) -> None:
        self.note(list(self._markers))
        for rank, marker in list(self._markers.items()):
            if rank not in tick.ranks or not _is_open(marker):
                self._markers.pop(rank).close()
        for rank in tick.ranks.keys() - self._markers.keys():
            if found := _connect_to_marker(rank):
                self._markers[rank] = found
                self.note([rank])
        self._until_ns = {rank: end_ns for rank, end_ns in self._until_ns.items() if end_ns > tick.start_ns}
        for rank, reading in tick.ranks.items():
            reading.disturbed = rank in self._until_ns

    def close(self) -> None:
        while self._markers:
            self._markers.popitem()[1].close()


def _connect_to_marker(rank: Rank) -> socket.socket | None:
    with contextlib.ExitStack() as held, contextlib.suppress(OSError):
        marker = held.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK))
        if marker.connect_ex(_address(rank.pid)) == 0:
            peer = marker.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            _, uid, _ = _CREDENTIALS.unpack(peer)
            # Another user could not capture the rank, and must not be able to switch off its detectors.
            if uid in (0, rank.uid, os.geteuid()):
                held.pop_all()
                return marker
    return None


def _is_open(marker: socket.socket) -> bool:
    try:
        marker.recv(1)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
