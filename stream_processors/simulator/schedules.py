"""The order in which each stage of a pipeline runs its passes."""

from typing import NamedTuple

from stream_processors.simulator.scenario import Schedule

FORWARD, BACKWARD = 1, -1


class Pass(NamedTuple):
    """One microbatch going through one part of the model, forward or backward."""

    direction: int
    part: int
    microbatch: int

    def before(self, parts: int) -> "Pass | None":
        """Return the pass whose result this one needs."""
        if self.direction == BACKWARD and self.part == parts - 1:
            return self._replace(direction=FORWARD)
        return self._replace(part=self.part - self.direction) if self.part >= self.direction else None


def placement(schedule: str, stages: int) -> list[int]:
    """Return the stage that holds each part of the model."""
    down = list(range(stages))
    if schedule == Schedule.INTERLEAVED:
        return down + down
    return down + down[::-1] if schedule == Schedule.V_SHAPED else down


def passes(schedule: str, stages: int, microbatches: int) -> list[list[Pass]]:
    """Return each stage's passes in order. The microbatches must be a multiple of the stages."""
    if schedule == Schedule.V_SHAPED:
        return _earliest_first(placement(schedule, stages), microbatches)
    return [_alternating(schedule, stage, stages, microbatches) for stage in range(stages)]


def _alternating(schedule: str, stage: int, stages: int, microbatches: int) -> list[Pass]:
    """Run some forward passes ahead, then one forward and one backward in turn, as Megatron does."""
    parts = [part for part, holder in enumerate(placement(schedule, stages)) if holder == stage]
    forward, backward = (
        [
            Pass(direction, part, microbatch)
            for first in range(0, microbatches, stages)
            for part in parts[::direction]
            for microbatch in range(first, first + stages)
        ]
        for direction in (FORWARD, BACKWARD)
    )
    ahead = stages - 1 - stage
    if schedule == Schedule.INTERLEAVED:
        ahead = 2 * ahead + stages
    elif schedule == Schedule.GPIPE:
        ahead = len(forward)
    steady = [each for pair in zip(forward[ahead:], backward, strict=False) for each in pair]
    return forward[:ahead] + steady + backward[len(steady) // 2 :]


def _earliest_first(holders: list[int], microbatches: int) -> list[list[Pass]]:
    """Plan for backward passes that take twice as long: a free stage takes its oldest ready microbatch."""
    parts = range(len(holders))
    route = [(FORWARD, part) for part in parts] + [(BACKWARD, part) for part in reversed(parts)]
    orders: list[list[Pass]] = [[] for _ in set(holders)]
    free = [0] * len(orders)
    # By unfinished microbatch: its place on the route, and when it got there.
    waiting = dict.fromkeys(range(microbatches), (0, 0))
    while waiting:
        start, microbatch = min(
            (max(since, free[holders[route[place][1]]]), number) for number, (place, since) in waiting.items()
        )
        place = waiting.pop(microbatch)[0]
        direction, part = route[place]
        orders[holders[part]].append(Pass(direction, part, microbatch))
        free[holders[part]] = end = start + (1 if direction == FORWARD else 2)
        if place + 1 < len(route):
            waiting[microbatch] = (place + 1, end)
    return orders
