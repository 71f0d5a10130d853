"""The probe's sockets: one connects to the agent, and one listens for local callers. They never block."""

from __future__ import annotations

import json
import os
import select
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from . import wire

# The agent reads once a second. The kernel lowers this to twice `net.core.wmem_max`.
_SEND_BUFFER_BYTES = 1 << 20
# Connections beyond this number are closed at once.
_MAX_CALLERS = 8


class Request(NamedTuple):
    """A message to the probe. `caller` is the local caller's connection, or None if the agent sent it."""

    kind: int
    body: Any
    caller: socket.socket | None


class ProbeSockets:
    """Only the probe's thread uses this class, except that any thread may call `send` and `wake`."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = paths
        self._agent: socket.socket | None = None
        # Keeps the agent's descriptor from being closed, and used for another file, during a send.
        self._sending = threading.RLock()
        self.callers: list[socket.socket] = []
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._listener = wire.new_socket()
        self._listeners: list[socket.socket] = []
        # If this fails, the probe can still be removed by the agent or through ptrace.
        with suppress(OSError):
            self._listener.bind(wire.control_address(Path("/proc/self/ns/pid").stat().st_ino, os.getpid()))
            self._listener.listen(_MAX_CALLERS)
            self._listeners.append(self._listener)

    @property
    def connected(self) -> bool:
        return self._agent is not None

    def answer(self, caller: socket.socket, message: bytes) -> None:
        """Send a message to a local caller, or drop the message if the socket is full."""
        _send(caller, message)

    def connect(self) -> None:
        """Try each agent's socket once."""
        self._agent = _connect(self._paths)

    def send(self, message: bytes) -> bool:
        """Send a message to the agent. Return False if there is no agent, or if the socket is full."""
        with self._sending:
            return self._agent is not None and _send(self._agent, message)

    def wait_for_requests(self, timeout_s: float) -> list[Request]:
        """Wait until a request arrives or the timeout passes, and return the requests."""
        connections = self.callers + ([self._agent] if self._agent else [])
        poller = select.poll()
        for each in (self._wake_reader, *self._listeners, *connections):
            poller.register(each, select.POLLIN)
        ready = dict(poller.poll(max(timeout_s, 0) * 1000))
        if self._listener.fileno() in ready:
            self._accept()
        requests = (self._read(each) for each in connections if each.fileno() in ready)
        return [request for request in requests if request]

    def wake(self) -> None:
        """Make `wait_for_requests` return at once, now and in all later calls."""
        with suppress(OSError):
            self._wake_writer.send(b"!", socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def close(self) -> None:
        """Close this process's descriptors. In a forked child, this does not affect the parent."""
        for each in (self._agent, self._listener, self._wake_reader, self._wake_writer, *self.callers):
            if each is not None:
                with suppress(OSError):
                    each.close()

    def _accept(self) -> None:
        try:
            caller, _ = self._listener.accept()
        except OSError:
            return
        if len(self.callers) < _MAX_CALLERS and wire.peer_of(caller)[1] in (0, os.geteuid()):
            caller.setblocking(False)
            self.callers.append(caller)
        else:
            caller.close()

    def _read(self, connection: socket.socket) -> Request | None:
        try:
            kind, text, _ = wire.split(connection.recv(wire.MAX_ORDER_BYTES))
            return Request(kind, json.loads(text), None if connection is self._agent else connection)
        except (BlockingIOError, ConnectionResetError):
            # A reset means that the other end left reports unread. Its last request may still be queued.
            return None
        except (OSError, ValueError):
            with self._sending:
                connection.close()
            if connection is self._agent:
                self._agent = None
            else:
                self.callers.remove(connection)
            return None


def send_once(paths: Sequence[str], message: bytes) -> None:
    """Send a message on a connection of its own. The agent can read it after this process has ended."""
    with suppress(OSError):
        if (agent := _connect(paths)) is not None:
            with agent:
                _send(agent, message)


def _connect(paths: Sequence[str]) -> socket.socket | None:
    for path in paths:
        attempt = wire.new_socket()
        try:
            attempt.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
            with wire.short_address(path) as address:
                attempt.connect(address)
        except OSError:
            attempt.close()
        else:
            return attempt
    return None


def _send(connection: socket.socket, message: bytes) -> bool:
    try:
        # The job may have restored the default action of SIGPIPE, which kills the process.
        connection.send(message, socket.MSG_NOSIGNAL)
    except OSError:
        return False
    return True
