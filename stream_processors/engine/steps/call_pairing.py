"""Pairs the calls of two hosts by their order: sends with receives, and graph launches with each other.

These calls have no sequence numbers if the agent started after the job. A pairing can then be off by whole
steps. So only a change in lateness counts, after it has been scaled to the length of the step.
"""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rankwatch._internal.model.columns import Array, Columns
from rankwatch.v1.events_pb2 import Op
from stream_processors.engine.ingest.topology import Memberships
from stream_processors.engine.steps.step_window import WINDOW_STEPS
from stream_processors.engine.support.arrays import median_of_all, runs, select

# Calls are kept for this long, and for a window of steps.
_KEPT_S = 30.0
_MAX_CALLS = 1 << 20
# Two sides are lined up on this many steps.
_ALIGNING_STEPS = 4
# Of two pairings that fit alike, the one with the smaller lateness wins.
_NEARNESS_WEIGHT = 0.01


class StepTimeChange(NamedTuple):
    """Steps took `before_s` from `start` until `onset`, and `after_s` in the `steps` since then."""

    start: float
    onset: float
    before_s: float
    after_s: float
    steps: int


class RecentCalls:
    """The calls (membership, op, peer, start) of the last steps, in job time and with no hole."""

    def __init__(self) -> None:
        self._parts: deque[tuple[Array, Columns]] = deque()
        self._steps = self._calls = 0

    def __bool__(self) -> bool:
        return bool(self._parts)

    def add(self, cuts: Array, calls: Columns) -> None:
        self._parts.append((cuts, {name: calls[name] for name in ("membership", "op", "peer", "start")}))
        self._steps += len(cuts) - 1
        self._calls += len(calls["membership"])
        while self._calls > _MAX_CALLS or (
            self._steps > 2 * WINDOW_STEPS and cuts[-1] - self._parts[0][0][-1] > _KEPT_S
        ):
            old_cuts, old = self._parts.popleft()
            self._steps -= len(old_cuts) - 1
            self._calls -= len(old["membership"])

    def change(self, least_s: float, least_steps: int) -> StepTimeChange | None:
        start = np.concatenate([cuts[:-1] for cuts, _ in self._parts])
        length = np.concatenate([np.diff(cuts) for cuts, _ in self._parts])
        return find_change(start, length, least_s, least_steps)

    def _sides(self, wanted: Array) -> dict[tuple[int, int, int], Array]:
        """Return the times of each wanted membership's calls, by kind and peer."""
        rows = {name: np.concatenate([part[name] for _, part in self._parts]) for name in self._parts[0][1]}
        rows = select(rows, wanted[rows["membership"]])
        rows = select(rows, np.lexsort((rows["start"], rows["peer"], rows["op"], rows["membership"])))
        firsts, counts = runs((rows["membership"] << 8 | rows["op"]) << 21 | (rows["peer"] + 1))
        return {
            (int(rows["membership"][at]), int(rows["op"][at]), int(rows["peer"][at])): rows["start"][
                at : at + count
            ]
            for at, count in zip(firsts.tolist(), counts.tolist(), strict=True)
        }

    def messages(self, memberships: Memberships, ranks: Array) -> Iterator[tuple[int, int, Array, Array]]:
        """Yield each sender and receiver among some ranks, with the times of their sends and receives."""
        sides = self._sides(np.isin(memberships.rank, ranks))
        by_place = {
            (int(memberships.group[membership]), int(memberships.group_rank[membership]), op, peer): (
                int(memberships.rank[membership]),
                times,
            )
            for (membership, op, peer), times in sides.items()
        }
        for (group, place, op, peer), (sender, sends) in by_place.items():
            if op == Op.OP_SEND and (other := by_place.get((group, peer, Op.OP_RECV, place))):
                yield sender, other[0], sends, other[1]

    def launches(self, memberships: Memberships) -> dict[int, Array]:
        return {
            int(memberships.rank[membership]): times
            for (membership, _, _), times in self._sides(memberships.rank >= 0).items()
        }


def find_change(start: Array, length: Array, least_s: float, least_steps: int) -> StepTimeChange | None:
    """Return when steps became longer than `least_s`, if enough steps were seen before and after."""
    steps = _last_run(length > least_s)
    # An earlier fault must not be part of the past that this one is compared with.
    before = _last_run(length[:-steps] <= least_s) if steps < len(length) else 0
    if min(steps, before) < least_steps:
        return None
    past = slice(-steps - before, -steps)
    return StepTimeChange(
        float(start[past][0]),
        float(start[-steps]),
        median_of_all(length[past]),
        median_of_all(length[-steps:]),
        steps,
    )


def _last_run(chosen: Array) -> int:
    """Return the length of the final run of true entries, allowing for a few false ones."""
    return 1 + int(np.where(chosen, 1, -3)[::-1].cumsum().argmax())


def lateness(own: Array, other: Array, change: StepTimeChange) -> tuple[Array, Array] | None:
    """Return how long after its counterpart each call came: before the change, scaled, and after it."""
    own, other = own[own >= change.start], other[other >= change.start]
    earlier = [int(times.searchsorted(change.onset - change.before_s)) for times in (own, other)]
    if min(earlier) < 3:
        return None
    per_step = int(np.ceil(earlier[0] * change.before_s / max(own[earlier[0] - 1] - own[0], change.before_s)))
    # The sides of a pair make the same calls. Ranks that do not are not doing the same work.
    if abs(len(own) - len(other)) > 2 * per_step + 0.05 * len(own):
        return None

    def paired(offset: int) -> tuple[Array, Array]:
        ours, theirs = own[max(offset, 0) :], other[max(-offset, 0) :]
        count = min(len(ours), len(theirs))
        return ours[:count], ours[:count] - theirs[:count]

    def misfit(offset: int) -> float:
        late = paired(offset)[1][: _ALIGNING_STEPS * per_step]
        middle = median_of_all(late)
        return float(np.abs(late - middle).mean() + _NEARNESS_WEIGHT * abs(middle)) if len(late) else np.inf

    times, late = paired(min(range(-per_step, per_step + 1), key=misfit))
    before = late[times < change.onset - change.before_s] * change.after_s / change.before_s
    after = late[times > change.onset + change.after_s]
    return (before, after) if len(before) and len(after) else None
