"""The thread that compiles, reads libraries, attaches and detaches, so that no tick waits for these."""

import logging
import os
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from edge_agent.collector import Health, Roots
from edge_agent.ebpf.plan import Plan
from edge_agent.ebpf.session import UprobeSession
from edge_agent.ebpf.toolchain import Programs, UnavailableError, compile_programs, plan_library
from rankwatch.v1.events_pb2 import COLLECTOR_STATE_FAILED, COLLECTOR_STATE_UNAVAILABLE

# Closing a uprobe is mostly waiting for the kernel, which several can do at once.
_CLOSERS = 32
# Each job may bring libraries of its own. A plan is a few hundred bytes.
_MAX_PLANS = 256

_log = logging.getLogger(__name__)


class Attacher:
    """Runs requests in order on its own thread. Only `stop` blocks."""

    def __init__(self, roots: Roots) -> None:
        self._roots = roots
        self._programs: Programs | None = None
        self._plans: dict[tuple[object, ...], Plan] = {}
        self._closers = ThreadPoolExecutor(_CLOSERS, "detach")
        self._requests: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._requests.put(self._compile)
        self._stopping = False
        # None until compiling has succeeded or failed.
        self.health: Health | None = None
        self._thread = threading.Thread(target=self._serve, name="attach", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        while request := self._requests.get():
            try:
                request()
            except Exception as error:
                _log.exception("Attaching uprobes failed")
                self.health = Health(COLLECTOR_STATE_FAILED, f"{type(error).__name__}: {error}")
        self._closers.shutdown()

    def _compile(self) -> None:
        try:
            self._programs = compile_programs(self._roots)
            self.health = Health()
        except UnavailableError as error:
            self.health = Health(COLLECTOR_STATE_UNAVAILABLE, str(error))

    def _plan(self, descriptor: int, kind: str) -> Plan:
        status = os.fstat(descriptor)
        key = (kind, status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)
        if key not in self._plans:
            if len(self._plans) == _MAX_PLANS:
                self._plans.clear()
            self._plans[key] = plan_library(descriptor, kind)
        return self._plans[key]

    def _reconcile(self, session: UprobeSession) -> None:
        if self._programs and not self._stopping and not session.failed:
            try:
                session.reconcile(self._programs, self._plan, self._closers)
            except Exception as error:
                _log.exception("Attaching uprobes to a rank failed")
                session.fail(error, self._closers)

    def reconcile(self, session: UprobeSession) -> None:
        """Attach and detach a session's uprobes, to match its last `want`."""
        self._requests.put(partial(self._reconcile, session))

    def release(self, sessions: Sequence[UprobeSession]) -> None:
        """Close sessions, which must not be read again. Busy uprobes go first, as the kernel may be slow."""
        for step in (UprobeSession.detach_hot, UprobeSession.close):
            for session in sessions:
                self._requests.put(partial(step, session, self._closers))

    def stop(self) -> None:
        """Attach nothing more, and wait until the released sessions are closed."""
        self._stopping = True
        self._requests.put(None)
        self._thread.join()
