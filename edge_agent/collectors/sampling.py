"""Helpers for collectors: rates from counters, and a schedule for slow reads."""

import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from edge_agent.support.clock import NS_PER_S
from rankwatch.v1.measures_pb2 import Measure

Samples = dict[Measure.ValueType, float]

# Ticks come a little early or late. An early tick must not delay a reading by a whole tick.
_TICK_JITTER_NS = 200_000_000


def present(values: dict[Measure.ValueType, float | None]) -> Samples:
    """Leave out the readings that failed."""
    return {measure: value for measure, value in values.items() if value is not None}


class Rates:
    """Turns counters into rates, one round of reads at a time. A counter that misses a round is forgotten."""

    def __init__(self) -> None:
        self._before: dict[Hashable, float] = {}
        self._now: dict[Hashable, float] = {}
        self._now_ns = 0
        self._elapsed_s = 0.0

    def begin(self, now_ns: int) -> None:
        self._before, self._now = self._now, {}
        self._elapsed_s, self._now_ns = (now_ns - self._now_ns) / NS_PER_S, now_ns

    def per_s(self, key: Hashable, count: float | None) -> float | None:
        """Return the rise per second since the last round, or None for a new, unread or reset counter."""
        if count is None:
            return None
        self._now[key] = count
        before = self._before.get(key)
        if before is None or count < before or self._elapsed_s <= 0:
            return None
        return (count - before) / self._elapsed_s


class ReadSchedule:
    """Allows a read once in a period, or less often if reading would exceed `cpu_ratio` of a core."""

    def __init__(self, period_s: float, cpu_ratio: float) -> None:
        self._period_ns = int(period_s * NS_PER_S)
        self._cpu_ratio = cpu_ratio
        self._next_ns: int | None = None

    def due(self, now_ns: int) -> bool:
        return self._next_ns is None or now_ns + _TICK_JITTER_NS >= self._next_ns

    @contextmanager
    def charging(self, now_ns: int) -> Iterator[None]:
        """Measure the calling thread's CPU time in the block, and schedule the next read from it."""
        started_ns = time.thread_time_ns()
        try:
            yield
        finally:
            cost_ns = time.thread_time_ns() - started_ns
            self._next_ns = now_ns + max(self._period_ns, int(cost_ns / self._cpu_ratio))
