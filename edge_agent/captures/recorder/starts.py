"""Chooses a start at which all ranks are between the same two steps."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from edge_agent.probe.capture_wire import LatestStep
from edge_agent.support.clock import NS_PER_S


@dataclass(frozen=True)
class StartPoint:
    """Start at the first step end at which `group` has reached `number`. With no group, after `utc_ns`."""

    utc_ns: int
    group: str = ""
    number: int = 0


def latest(proposals: Iterable[StartPoint]) -> StartPoint:
    """Return a start that is still in the future for everyone who proposed one."""
    proposals = list(proposals)
    utc_ns = max(each.utc_ns for each in proposals)
    if len({each.group for each in proposals}) > 1:
        return StartPoint(utc_ns)
    return StartPoint(utc_ns, proposals[0].group, max(each.number for each in proposals))


def propose(latest_steps: Sequence[LatestStep], now_ns: int, start_delay_s: float) -> StartPoint:
    """Return a start that is `start_delay_s` and a whole step ahead of each of these ranks."""
    soonest_ns = now_ns + round(start_delay_s * NS_PER_S)
    if not latest_steps:
        return StartPoint(soonest_ns)
    shared = set.intersection(*(set(step["groups"]) for step in latest_steps))
    # Ranks on other nodes are most likely to be in the largest group too.
    group = min(shared, key=lambda name: (-latest_steps[0]["groups"][name][2], len(name), name), default="")
    starts = []
    for step in latest_steps:
        steps = max(math.ceil((soonest_ns - step["end_ns"]) / step["step_ns"]), 1) + 1
        number, per_step, _ = step["groups"][group] if group else (0, 0, 0)
        # Aim at the middle of a step, so that ranks with different clocks agree on which step ends next.
        utc_ns = step["end_ns"] + steps * step["step_ns"] - step["step_ns"] // 2
        starts.append(StartPoint(utc_ns, group, number + steps * per_step))
    return latest(starts)
