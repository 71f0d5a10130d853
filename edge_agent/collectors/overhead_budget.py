"""Keeps a job's probes inside the overhead budget, by having them attached only part of the time.

A hit costs the job the same whether or not its event is kept, so only detaching saves anything. Windows and
periods are powers of two and start at multiples of the period in UTC. So nodes need not talk to agree:
whenever the node that watches least is watching, all are.
"""

import math
from collections import deque
from typing import NamedTuple

from edge_agent.support.clock import NS_PER_S

_MIN_WINDOW_S = 8
_MAX_WINDOW_S = 256
# Enough for a verdict from a single window.
_STEPS_PER_WINDOW = 12
# Without DDP's mark, steps show only as backward passes, and a step may have many.
_BACKWARD_PASSES_PER_WINDOW = 64
# Probes go on a second early, and take some moments to come off.
_LEAD_S = 1
_LAG_S = 0.25


class Load(NamedTuple):
    """What a span of watching cost the job's busiest rank on this node, and what it showed."""

    span_ns: int
    cost_ns: float
    steps: int
    backward_passes: int


def _power_of_two(at_least: float) -> int:
    return 1 << max(math.ceil(math.log2(at_least)), 0)


class Governor:
    """The schedule of one job on this node."""

    def __init__(self, budget_ratio: float) -> None:
        self._budget_ratio = budget_ratio
        self._loads: deque[Load] = deque(maxlen=_MAX_WINDOW_S)
        # The share of a rank's time that the probes take while they are attached.
        self.cost_ratio = 0.0
        self.window_s = self.period_s = _MIN_WINDOW_S

    @property
    def shedding(self) -> bool:
        """Whether the probes are ever off."""
        return self.period_s > self.window_s

    def observe(self, load: Load) -> None:
        """Take in a tick during which the probes were attached throughout."""
        self._loads.append(load)
        span_ns, _, steps, backward_passes = map(sum, zip(*self._loads, strict=True))
        if steps:
            wanted = _STEPS_PER_WINDOW / steps
        else:
            wanted = _BACKWARD_PASSES_PER_WINDOW / (backward_passes or math.inf)
        window_s = min(max(wanted * span_ns / NS_PER_S, _MIN_WINDOW_S), _MAX_WINDOW_S)
        self.window_s = self.period_s = _power_of_two(window_s)

        recent = list(self._loads)[-self.window_s :]
        cost_ns = sum(load.cost_ns for load in recent)
        self.cost_ratio = cost_ns / max(sum(load.span_ns for load in recent), 1)
        # A burst is let through until it has spent a whole window's budget.
        if self.cost_ratio > self._budget_ratio and cost_ns > self._budget_ratio * self.window_s * NS_PER_S:
            attached_s = self.window_s + _LEAD_S + _LAG_S
            self.period_s = _power_of_two(attached_s * self.cost_ratio / self._budget_ratio)

    def attached(self, utc_s: int) -> bool:
        """Say whether the probes are to be on during the second that starts then."""
        return (utc_s + _LEAD_S) % self.period_s < self.window_s + _LEAD_S
