"""The agent's connection with the probe in one rank."""

import socket
import time
from collections.abc import Mapping

from edge_agent.collector import Rank, RankReading, Roots
from edge_agent.collectors.collectives.probe_reports import ProbeReports
from edge_agent.probe import wire
from edge_agent.support.clock import namespace_offset_ns

# A probe sends five messages a second. Messages beyond these limits wait in the probe's send buffer.
_MAX_MESSAGES_PER_TICK = 32
_MAX_BYTES_PER_TICK = 1 << 20


class Link:
    """No method blocks."""

    def __init__(self, connection: socket.socket, rank: Rank, roots: Roots) -> None:
        connection.setblocking(False)
        self.connection = connection
        self.reports = ProbeReports(namespace_offset_ns(roots.proc / str(rank.pid)) - namespace_offset_ns())

    def order(self, kind: wire.MessageKind, body: Mapping[str, object] | None = None) -> bool:
        """Send an order, and return whether it could be sent."""
        try:
            self.connection.send(wire.encode(kind, body or {}), socket.MSG_NOSIGNAL)
        except OSError:
            return False
        return True

    def read(self, reading: RankReading) -> bool:
        """Read the waiting messages, and return whether the probe is still connected. Raises `ValueError`."""
        room = _MAX_BYTES_PER_TICK
        for _ in range(_MAX_MESSAGES_PER_TICK):
            try:
                message = self.connection.recv(wire.MAX_MESSAGE_BYTES + 1)
            except BlockingIOError:
                break
            except ConnectionResetError:
                # The probe closed without reading an order. Its last reports can be read after this error.
                continue
            if not message:
                return False
            kind, text, rows = wire.split(message)
            if kind == wire.MessageKind.REPORT:
                self.reports.add(text, rows, reading, time.monotonic_ns())
            elif kind == wire.MessageKind.DEVICE_TIMES:
                self.reports.add_device_times(text, rows, reading, time.monotonic_ns())
            elif kind == wire.MessageKind.FAILURE:
                self.reports.add_failure(text, reading, time.monotonic_ns())
            if (room := room - len(message)) <= 0:
                break
        return True
