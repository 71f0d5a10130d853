"""The probe's sockets: one to the agent, and one at which it listens for local orders. Nothing blocks."""

from __future__ import annotations

import json
import os
import select
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from . import wire

# The agent reads once a second. The kernel lowers this to twice `net.core.wmem_max`.
_SEND_BUFFER_BYTES = 1 << 20
# More local callers than this at once are turned away.
_MAX_CALLERS = 8


class Request(NamedTuple):
    """A message, with its connection if that is a local caller's and not the agent's."""

    kind: int
    body: Any
    caller: socket.socket | None


class Channel:
    """Used by the probe's thread alone, but for `wake`."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = paths
        self._agent: socket.socket | None = None
        self.callers: list[socket.socket] = []
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._listener = wire.new_socket()
        self._listeners: list[socket.socket] = []
        # Without it the probe can still be removed, by the agent or through ptrace.
        with suppress(OSError):
            self._listener.bind(wire.control_address(Path("/proc/self/ns/pid").stat().st_ino, os.getpid()))
            self._listener.listen(_MAX_CALLERS)
            self._listeners.append(self._listener)

    @property
    def connected(self) -> bool:
        """Whether an agent's socket has taken the connection."""
        return self._agent is not None

    def answer(self, caller: socket.socket, message: bytes) -> None:
        """Send a caller a message, if there is room for it now."""
        with suppress(OSError):
            caller.send(message, socket.MSG_NOSIGNAL)

    def connect(self) -> None:
        """Try each agent's socket once."""
        for path in self._paths:
            attempt = wire.new_socket()
            try:
                attempt.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
                with wire.short_address(path) as address:
                    attempt.connect(address)
            except OSError:
                attempt.close()
            else:
                self._agent = attempt
                return

    def send(self, message: bytes) -> bool:
        """Hand a message to the agent if there is room for it now."""
        if self._agent is None:
            return False
        try:
            # A job may have restored the default for SIGPIPE, which kills.
            self._agent.send(message, socket.MSG_NOSIGNAL)
        except OSError:
            return False
        return True

    def wait_for_requests(self, timeout_s: float) -> list[Request]:
        """Return each order, as soon as there is one or the time is up."""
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
        """End the wait for orders, now and from now on."""
        with suppress(OSError):
            self._wake_writer.send(b"!", socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def close(self) -> None:
        """Close this process's descriptors. After a fork, the parent's stay as they are."""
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
            connection.close()
            if connection is self._agent:
                self._agent = None
            else:
                self.callers.remove(connection)
            return None
