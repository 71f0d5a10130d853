"""Measures how long Python's garbage collector pauses the process."""

from __future__ import annotations

import gc
import operator
import time
from collections import deque
from functools import partial
from typing import Any

# Far more collections than fit between two reports.
_MAX_STAMPS = 1 << 14


class GcPauses:
    """Adds up the pauses, with a callback that is built only from C functions.

    In a Python callback, the interpreter would run a pending signal handler and discard what the handler
    raises. The job would then miss a SIGTERM or Ctrl-C that came during a collection.
    """

    def __init__(self) -> None:
        # The start times of pauses are stored negated, and the end times as they are.
        self._stamps: deque[int] = deque(maxlen=_MAX_STAMPS)
        self._started_ns = 0
        self._total_ns = 0
        clock = iter(time.monotonic_ns, None)
        starts = map(self._stamps.append, map(operator.neg, clock))
        stops = map(self._stamps.append, clock)
        phases = {"start": property(partial(next, starts)), "stop": property(partial(next, stops))}
        # The collector calls this with ("start", info) and ("stop", info).
        self._callback: Any = partial(getattr, type("Phases", (), phases)())
        gc.callbacks.append(self._callback)

    def total_ns(self) -> int:
        while self._stamps:
            stamp = self._stamps.popleft()
            if stamp > 0 and self._started_ns:
                self._total_ns += stamp - self._started_ns
            self._started_ns = max(-stamp, 0)
        return self._total_ns

    def close(self) -> None:
        if self._callback in gc.callbacks:
            gc.callbacks.remove(self._callback)
