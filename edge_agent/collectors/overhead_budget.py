"""The governor, which keeps a job's overhead inside the budget by watching it only part of the time.

A uprobe hit costs the job the same whether or not its event is kept, so only detaching saves time. Windows
and periods are powers of two, and start at multiples of the period in UTC. So nodes agree without talking:
whenever the node with the longest period is watching, all nodes are.
"""

import math
from collections import deque
from typing import NamedTuple

from edge_agent.support.clock import NS_PER_S

_MIN_WINDOW_S = 8
_MAX_WINDOW_S = 256
# Enough for a verdict from a single window.
_STEPS_PER_WINDOW = 12
# Without DDP's mark, only backward passes can be counted, and one step may have many of them.
_BACKWARD_PASSES_PER_WINDOW = 64
# Uprobes are attached a second early, and detaching them takes a moment.
_LEAD_S = 1
_LAG_S = 0.25


class Load(NamedTuple):
    """What watching cost the job's busiest rank on this node in a time span, and how much work it saw."""

    span_ns: int
    cost_ns: float
    steps: int
    backward_passes: int


def _power_of_two(at_least: float) -> int:
    return 1 << max(math.ceil(math.log2(at_least)), 0)


class Governor:
    """Decides when one job is watched on this node: for `window_s` in every `period_s`."""

    def __init__(self, budget_ratio: float) -> None:
        self._budget_ratio = budget_ratio
        self._loads: deque[Load] = deque(maxlen=_MAX_WINDOW_S)
        # The share of a rank's time that watching costs while it is on.
        self.cost_ratio = 0.0
        self.window_s = self.period_s = _MIN_WINDOW_S

    @property
    def shedding(self) -> bool:
        """Whether the job is watched only part of the time."""
        return self.period_s > self.window_s

    def observe(self, load: Load) -> None:
        """Update the schedule from a tick that was watched from start to end."""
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
        # A short burst is allowed until it has spent the budget of a whole window.
        if self.cost_ratio > self._budget_ratio and cost_ns > self._budget_ratio * self.window_s * NS_PER_S:
            attached_s = self.window_s + _LEAD_S + _LAG_S
            self.period_s = _power_of_two(attached_s * self.cost_ratio / self._budget_ratio)

    def attached(self, utc_s: int) -> bool:
        """Return whether to watch the job during the second that starts at `utc_s`."""
        return (utc_s + _LEAD_S) % self.period_s < self.window_s + _LEAD_S
