"""Waits for processes to end, with no privilege."""

import fcntl
import os
import select
import struct
import threading
import time
from contextlib import suppress

from edge_agent.collectors.host.exits import process_status
from edge_agent.collectors.host.exits.process_status import Ended, Watched

# From linux/pidfd.h. The structure starts with a mask of what is wanted, and ends with the exit code.
_GET_INFO, _INFO_EXIT = 0xC040FF0B, 1 << 3
_INFO = struct.Struct("=Q52xi")
# A pidfd is ready only after the process has closed its sockets and its GPU, which its peers notice first.
_ERROR_NS = 250_000_000


class Pidfds:
    """A thread sleeps until a process ends, and then tries to read its code before the parent reaps it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # None for a process that could not be opened.
        self._descriptors: dict[Watched, int | None] = {}
        self._ended: dict[Watched, Ended] = {}
        self._poll: select.epoll | None = None
        self._wake = -1

    def watch(self, processes: set[Watched]) -> None:
        """Watch exactly these processes from now on."""
        with self._lock:
            for process in self._descriptors.keys() - processes:
                self._ended.pop(process, None)
                if (descriptor := self._descriptors.pop(process)) is not None:
                    os.close(descriptor)
            for process in processes - self._descriptors.keys():
                self._descriptors[process] = None
                # An old kernel has no pidfds, and a Python that was built for one has no such function.
                with suppress(OSError, AttributeError):
                    self._descriptors[process] = descriptor = os.pidfd_open(process.pid)
                    self._started().register(descriptor, select.EPOLLIN | select.EPOLLONESHOT)

    def _started(self) -> select.epoll:
        if self._poll is None:
            self._wake, self._poll = os.eventfd(0), select.epoll()
            self._poll.register(self._wake, select.EPOLLIN)
            threading.Thread(target=self._wait, args=[self._poll], name="exit waiter", daemon=True).start()
        return self._poll

    def _wait(self, poll: select.epoll) -> None:
        with poll:
            while self._wake not in (ready := dict(poll.poll())):
                now_ns = time.monotonic_ns()
                with self._lock:
                    for process, descriptor in self._descriptors.items():
                        if descriptor in ready and (status := process_status.read(process)).is_gone:
                            self._ended[process] = Ended(now_ns, _ERROR_NS, status.code)
        os.close(self._wake)

    def read(self, process: Watched) -> Ended | None:
        """Return how a process ended, if it has."""
        with self._lock:
            ended, descriptor = self._ended.get(process), self._descriptors.get(process)
        if descriptor is None or (ended and ended.code is not None):
            return ended
        if (code := _reaped_code(descriptor)) is None:
            return ended
        return Ended(ended.time_ns if ended else time.monotonic_ns(), _ERROR_NS, code)

    def close(self) -> None:
        self.watch(set())
        if self._poll:
            self._poll = None
            os.eventfd_write(self._wake, 1)


def _reaped_code(descriptor: int) -> int | None:
    """Return the exit code of a process that has been reaped. The kernel keeps it from Linux 6.15."""
    try:
        mask, code = _INFO.unpack(fcntl.ioctl(descriptor, _GET_INFO, _INFO.pack(_INFO_EXIT, 0)))
    except OSError:
        return None
    return int(code) if mask & _INFO_EXIT else None
