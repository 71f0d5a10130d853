"""Finds the lateness that a host gains between a collective and its next call.

Megatron and DeepSpeed wait for the GPU several times in a step, and after each wait no host is late.
A host that sleeps at the start of a step is then late for a few calls only, which a mean over the step hides.
"""

import numpy as np

from rankwatch._internal.model.columns import Array, Columns
from stream_processors.engine.ingest.decoding import POINT_TO_POINT
from stream_processors.engine.steps.matching import Collectives
from stream_processors.engine.steps.step_window import WINDOW_STEPS, StepWindow
from stream_processors.engine.support.arrays import mean_of_others, order_by, order_in_time

# Computing it for every step would add 50% to the engine's time. So it is computed for steps that are this
# much longer than usual, and for a sample of the others as their baseline.
_LONGER_RATIO = 1.03
_ONE_STEP_IN = 10


def needs_gained_lateness(window: StepWindow, length: Array) -> bool:
    if len(window) < _ONE_STEP_IN or length.max() >= _LONGER_RATIO * window.step_time(WINDOW_STEPS):
        return True
    return bool(np.isnan(window["gained"][1 - _ONE_STEP_IN :]).all())


def gained_lateness(
    operations: Columns, matched: Collectives | None, shape: tuple[int, int], role: Array
) -> Array:
    """Return by step and rank the most lateness gained, relative to the same role. NaN if unknown."""
    gained = np.full(shape, np.nan)
    if not matched or len(role) != shape[1]:
        return gained
    rank, start, row, collective = operations["rank"], operations["start"], matched.row, matched.collective
    order, same = order_in_time(rank, start)
    following = np.full(len(start), np.nan)
    following[order[:-1]] = np.where(same, start.take(order[1:]), np.nan)

    # A host may be waiting for any operation that it has queued, until the last member has queued it too.
    free = start - start.min()
    first = np.cumsum(matched.members) - matched.members
    free[row] = np.maximum.reduceat(free.take(row), first).take(collective)
    lane = rank.take(order) * (free.max() + 1)
    free[order] = np.maximum.accumulate(free.take(order) + lane) - lane

    members = rank.take(row)
    group = collective
    if role.min() < role.max():
        roles = role.take(members)
        by_role = order_by(roles, collective)
        begins = np.diff(collective.take(by_role), prepend=0) | np.diff(roles.take(by_role), prepend=0)
        group = np.empty_like(collective)
        group[by_role] = np.cumsum(begins != 0)
    queued, next_call = start.take(row), following.take(row)
    late = _after_others(next_call, group)
    # Lateness at the collective is carried over, unless the others' next calls waited for it.
    carried = np.where(next_call - late < queued, _after_others(queued, group), 0)
    late -= np.maximum(np.maximum(_after_others(free.take(row), group), carried), 0)
    late[_may_await_message(operations, order, role).take(row)] = np.nan
    # A host that makes up for lateness must not make its peers look as if they gained some.
    np.fmax.at(gained.ravel(), matched.step.take(collective) * shape[1] + members, np.maximum(late, 0))
    return gained


def _may_await_message(operations: Columns, order: Array, role: Array) -> Array:
    """Tell for each call whether a send or receive came before it, and no collective across stages since.

    Nothing shows when the other side of a message was queued, so a host may be waiting for that.
    """
    is_message, channel = POINT_TO_POINT.take(operations["op"]), operations["channel"]
    if not is_message.any():
        return np.asarray(is_message)
    roles = role.take(operations["rank"])
    some_role = np.zeros(channel.max() + 1, np.int64)
    some_role[channel] = roles
    spans = np.bincount(channel, roles != some_role.take(channel)) > 0
    # What came before a rank's first call is unknown.
    begins = np.diff(operations["rank"].take(order), prepend=-1) != 0
    levels = (spans.take(channel) & ~is_message).take(order)
    last = np.maximum.accumulate(np.arange(len(order)) * (levels | begins | is_message.take(order)))
    found = np.empty(len(order), bool)
    found[order] = ~levels.take(last)
    return found


def _after_others(times: Array, group: Array) -> Array:
    return np.asarray(times - mean_of_others(times, group))
