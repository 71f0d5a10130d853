"""Runs a collector or a slow read on its own thread, so that an error or a hang cannot stop the others."""

import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from edge_agent.collector import Health
from edge_agent.support.clock import NS_PER_S
from rankwatch._internal.io.text import encodable
from rankwatch.v1.events_pb2 import CollectorHealth, CollectorState

# A faulty GPU blocks NVML, and a rank stuck in the kernel blocks reads of its /proc files. The node must keep
# reporting then, but a collector that is only short of CPU should have time to finish.
DEADLINE_S = 3.0

_T = TypeVar("_T")
_log = logging.getLogger(__name__)


class DeadlineThread:
    """Runs calls that may never return, one at a time. Only one thread may call its methods.

    While a call is running, later calls are dropped, so that they do not pile up behind a call that hangs.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._future: Future[Any] | None = None
        self._started_ns = 0
        self._logged: type[BaseException] | None = None
        # An executor is not used, because Python joins its threads at exit and would hang.
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    @property
    def busy(self) -> bool:
        """Whether `poll` has started a call, and has not yet returned its result."""
        return self._future is not None

    def waited_s(self, now_ns: int) -> float:
        """Return how long the current call has been running, or 0 if there is none."""
        return (now_ns - self._started_ns) / NS_PER_S if self.busy else 0.0

    def poll(self, read: Callable[[int], _T], now_ns: int, wait_s: float) -> _T | None:
        """Start `read(now_ns)` and wait. On a timeout return None, and a later `poll` gets the result."""
        if self._future is None:
            self._future, self._started_ns = self._submit(lambda: read(now_ns)), now_ns
            wait([self._future], wait_s)
        if not self._future.done():
            return None
        future: Future[_T] = self._future
        self._future = None
        return future.result()

    def call(self, function: Callable[[], _T], deadline_s: float = DEADLINE_S) -> _T | Health:
        """Return the function's result, or a failed health if it raises or is late. A late result is lost."""
        if self._future is None or self._future.done():
            self._future = future = self._submit(function)
            future.add_done_callback(self._log_failure)
            if wait([future], deadline_s).done:
                if error := future.exception():
                    return Health.failed(f"{type(error).__name__}: {error}")
                return future.result()
        return Health.failed(f"a call has not returned within {deadline_s:g} s")

    def close(self, function: Callable[[], None] = lambda: None) -> Future[None]:
        """Run a last call after the current call has returned, and end the thread."""
        future = self._submit(function)
        future.add_done_callback(self._log_failure)
        self._calls.put(None)
        return future

    def _submit(self, function: Callable[[], _T]) -> Future[_T]:
        future: Future[_T] = Future()
        self._calls.put((function, future))
        return future

    def _serve(self) -> None:
        while item := self._calls.get():
            function, future = item
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

    def _log_failure(self, future: Future[Any]) -> None:
        if (error := future.exception()) and type(error) is not self._logged:
            self._logged = type(error)
            _log.error("%s failed", self._name, exc_info=error)


def report(name: str, health: Health, duration_ns: int = 0) -> CollectorHealth:
    """Convert a health to its protobuf message. The detail may quote file names that are not UTF-8."""
    detail = encodable(health.detail, "backslashreplace")
    return CollectorHealth(name=name, state=health.state, detail=detail, duration_ns=duration_ns)


def state_word(health: CollectorHealth) -> str:
    """Return ok, degraded, unavailable or failed."""
    return CollectorState.Name(health.state).removeprefix("COLLECTOR_STATE_").lower()
