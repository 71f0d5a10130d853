"""Estimates how long collectives that run beside the work have held a faster rank back.

A rank can run only so far ahead of its peers: FSDP needs the next layer's weights, and a stream starts a
collective only after the one before. Its calls then start just as earlier ones end, and show the slowest
rank's pace instead of its own. Its own pace is taken from the calls that it made freely.
"""

import numpy as np

from rankwatch._internal.model.columns import Array, Columns
from rankwatch.v1.events_pb2 import Op
from stream_processors.engine.steps.matching import Collectives
from stream_processors.engine.support.arrays import medians_by, or_zero, order_in_time

# A call was held back if it starts this soon after an end, as a share of the time since the rank's last call.
_AT_END_RATIO = 0.05
_ROUNDING_S = 1e-6
# A stretch of work shows a rank's pace if it is at least this share of the longest.
_MIN_STRETCH_RATIO = 0.05


def held_back(
    operations: Columns, matched: Collectives, beside: Array, shape: tuple[int, int]
) -> tuple[Array, Array] | None:
    """Return which operations ranks wait in, and by step and rank how much longer they were held back.

    `beside` marks the operations that run beside the work. A rank waits only in its last of each step.
    Return None if no rank was held back.
    """
    order, same = order_in_time(operations["rank"], operations["start"])
    rank, op, step, start, end = (
        operations[name].take(order) for name in ("rank", "op", "step", "start", "end")
    )
    rows = beside.take(order).nonzero()[0]
    is_last = np.zeros(len(order), bool)
    is_last[rows[np.append((np.diff(rank[rows]) != 0) | (np.diff(step[rows]) != 0), True)]] = True
    blocks = is_last | ~beside.take(order)
    # Give each rank its own stretch of one time axis, so that running maximums serve all ranks.
    lane = rank * (end.max() - start.min() + 1) - start.min()
    start, end = start + lane, end + lane
    began = _before(np.maximum.accumulate(np.where(blocks, end, start)))
    stretch = np.where(np.append(False, same), np.maximum(start - began, 0), np.nan)

    near = _AT_END_RATIO * stretch + _ROUNDING_S
    gathered = np.append(-np.inf, np.sort(end[(op == Op.OP_ALL_GATHER) & ~blocks]))
    awaits_weights = start - gathered[gathered.searchsorted(start + _ROUNDING_S) - 1] <= near
    is_queued = np.zeros(len(order), bool)
    is_queued[rows] = (np.abs(start[rows] - _before(end[rows])) <= near[rows]) & ~awaits_weights[rows]
    is_held = awaits_weights | is_queued
    # A rank works on while a call is queued. It has lost that time only if it then has to wait.
    ends_queue = np.append(np.flatnonzero(~is_queued | is_last), len(order) - 1)
    waits = (awaits_weights | is_last)[ends_queue[ends_queue.searchsorted(np.arange(len(order)))]]
    is_lost = is_held & waits & (stretch > _ROUNDING_S)
    if not is_lost.any():
        return None

    place = np.empty_like(order)
    place[order] = np.arange(len(order))
    row = place.take(matched.row)
    is_free = (~is_held & ~np.roll(is_queued & ~is_last, 1)).take(row)
    stretch, is_held = stretch.take(row), is_held.take(row)
    # The slowest member's stretch is all work. If all were held back, the shortest has the least waiting.
    first = np.cumsum(matched.members) - matched.members
    slowest = np.fmax.reduceat(np.where(is_held, np.nan, stretch), first)
    slowest = np.where(np.isnan(slowest), np.fmin.reduceat(stretch, first), slowest).take(matched.collective)

    cell = matched.step.take(matched.collective) * shape[1] + rank.take(row)
    pace = np.ones(shape[0] * shape[1])
    is_free &= (stretch > 0) & (slowest > _MIN_STRETCH_RATIO * np.nanmax(slowest, initial=0))
    if is_free.any():
        cells, ratios = medians_by(cell[is_free], stretch[is_free] / slowest[is_free])
        pace[cells] = ratios
    lost = np.where(is_lost.take(row), or_zero(stretch - slowest * pace.take(cell)), 0)
    return blocks.take(place), np.maximum(np.bincount(cell, lost, len(pace)), 0).reshape(shape)


def _before(values: Array) -> Array:
    return np.append(-np.inf, values[:-1])
