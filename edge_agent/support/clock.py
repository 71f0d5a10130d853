"""Converts between the agent's monotonic clock, the kernel's monotonic clock and the gateway's UTC."""

import time
from pathlib import Path
from typing import NamedTuple

from rankwatch.v1.events_pb2 import Clock

NS_PER_S = 1_000_000_000

# Server crystals drift by up to 50 ppm. With NTP, the monotonic clock drifts far less.
_DRIFT_RATIO = 50e-6


def node_utc_offset_ns() -> int:
    """Return this node's own UTC minus the monotonic clock."""
    return time.time_ns() - time.monotonic_ns()


def namespace_offset_ns(process: Path = Path("/proc/self")) -> int:
    """Return a process's monotonic clock minus the kernel's. BPF reads the kernel's clock."""
    try:
        lines = (process / "timens_offsets").read_text().splitlines()
    except OSError:
        return 0
    # Linux 5.6 numbered the clocks instead of naming them.
    offsets = (line.split() for line in lines)
    return sum(int(s) * NS_PER_S + int(ns) for clock, s, ns in offsets if clock in ("monotonic", "1"))


class _RoundTrip(NamedTuple):
    time_ns: int
    offset_ns: int
    error_ns: int

    def error_at(self, now_ns: int) -> int:
        return self.error_ns + round(abs(now_ns - self.time_ns) * _DRIFT_RATIO)


class GatewayClock:
    """Maps monotonic time to the gateway's UTC, using the round trip with the smallest error bound."""

    def __init__(self) -> None:
        self._best: _RoundTrip | None = None

    def add(self, sent_ns: int, gateway_utc_ns: int, received_ns: int) -> None:
        """Record a round trip. The gateway read its clock at some moment between the other two times."""
        half_ns = (received_ns - sent_ns + 1) // 2
        trip = _RoundTrip(received_ns, gateway_utc_ns - sent_ns - half_ns, half_ns)
        if self._best is not None:
            best_error_ns = self._best.error_at(received_ns)
            # If the two intervals do not overlap, the gateway's clock was set or this is another gateway.
            agrees = abs(trip.offset_ns - self._best.offset_ns) <= trip.error_ns + best_error_ns
            if agrees and best_error_ns < trip.error_ns:
                return
        self._best = trip

    def read(self, now_ns: int) -> Clock:
        """Return the current mapping. Before the first round trip, it uses the node's own UTC."""
        if (best := self._best) is None:
            return Clock(utc_offset_ns=node_utc_offset_ns())
        return Clock(utc_offset_ns=best.offset_ns, error_ns=best.error_at(now_ns))
