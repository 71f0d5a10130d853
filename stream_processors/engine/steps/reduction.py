"""Reduces the operations of some steps to a few figures for each rank and each channel.

An operation's `step` is the one in which it began: -1 before the first cut, and one too many after the last.
"""

import numpy as np

from rankwatch._internal.model.columns import Array, Columns
from rankwatch.v1.events_pb2 import Op, Timing
from stream_processors.engine.ingest.decoding import SHOWS_LATENESS
from stream_processors.engine.ingest.topology import Topology
from stream_processors.engine.steps.held_back import held_back
from stream_processors.engine.steps.matching import Collectives
from stream_processors.engine.support.arrays import clip, runs, select, widen


def rank_figures(
    operations: Columns,
    matched: Collectives | None,
    cuts: Array,
    topology: Topology,
    timing: Timing.ValueType,
    overlapped: Array,
    spans_stages: Array,
) -> Columns:
    """Return `own`, `outside`, `late` and `late_once` by step and rank. `StepWindow` says what they mean."""
    shape = (len(cuts) - 1, len(topology))
    length = (cuts[1:] - cuts[:-1])[:, None]
    if timing == Timing.TIMING_ENQUEUE:
        arrival, late = _host_lateness(operations, matched, shape, topology)
        unknown = np.full(shape, np.nan)
        return {"own": unknown, "outside": length + arrival, "late": late, "late_once": unknown}

    runs_beside = overlapped.take(operations["channel"]) & SHOWS_LATENESS.take(operations["op"])
    waits_in = ~runs_beside
    late, late_once = np.full((2, *shape), np.nan)
    if matched:
        # Of collectives that run beside the work, only the one with the longest wait held the step up.
        beside = overlapped[matched.channel]
        held_up = ~beside | _longest_wait(matched) if beside.any() else True
        counted = (held_up & matched.consistent)[matched.collective]
        waits_in[matched.row[counted]] = True
        # In a group across a pipeline, the first stage is always the last to arrive.
        counted &= ~widen(spans_stages, len(overlapped), False)[matched.channel][matched.collective]
        row, lateness = matched.row[counted], matched.lateness[counted]
        membership, step = operations["membership"][row], matched.step[matched.collective[counted]]
        cell = step * shape[1] + topology.memberships.rank[membership]
        np.fmax.at(late_once.ravel(), cell, lateness)
        by_membership = step * len(topology.memberships.rank) + membership
        np.fmax.at(late.ravel(), cell, np.bincount(by_membership, lateness)[by_membership])

    inside = _time_inside if timing != Timing.TIMING_DEVICE_DURATION else _durations
    outside = length - inside(operations, cuts, shape)
    own = outside if waits_in.all() else length - inside(select(operations, waits_in), cuts, shape)
    # Only a stream or a gather of weights holds a rank back.
    holds = (
        runs_beside
        if timing == Timing.TIMING_DEVICE
        else runs_beside & (operations["op"] == Op.OP_ALL_GATHER)
    )
    may_be_held = inside is _time_inside and holds.any()
    if may_be_held and matched and (held := held_back(operations, matched, runs_beside, shape)):
        # The longest wait is a lower bound, which holds also where times do not show who is held back.
        blocks, lost = held
        estimate = length - inside(select(operations, blocks), cuts, shape) - lost
        own = np.where(lost.any(axis=1, keepdims=True), np.minimum(own, estimate), own)
    folded = _by_start(operations, operations["folded"], shape) if operations["folded"].any() else 0.0
    own, outside = np.maximum(own - folded, 0), np.maximum(outside - folded, 0)
    return {"own": own, "outside": outside, "late": late, "late_once": late_once}


def channel_figures(matched: Collectives | None, steps: int, topology: Topology) -> Columns:
    """Return `transfer`, `size` and `count` by step and channel: NaN unless every member was seen."""
    sizes = topology.memberships.channel_size
    shape = (steps, len(sizes))
    if not matched:
        return {name: np.full(shape, np.nan) for name in ("transfer", "size", "count")}
    whole = matched.consistent & (matched.members >= sizes[matched.channel])
    step, channel = matched.step[whole], matched.channel[whole]
    count = _total(step, channel, None, shape)
    unseen = np.where(count > 0, 0.0, np.nan)
    return {
        "transfer": _total(step, channel, matched.transfer[whole], shape) + unseen,
        "size": _total(step, channel, matched.size[whole], shape) + unseen,
        "count": count + unseen,
    }


def operation_counts(operations: Columns, cuts: Array, ranks: int) -> Array:
    return _by_start(operations, None, (len(cuts) - 1, ranks))


def longest_stretch(operations: Columns, cuts: Array, rank: int) -> Array:
    """Return for each step the longest time for which a rank worked between two operations."""
    rows = np.flatnonzero(operations["rank"] == rank)
    rows = rows[np.argsort(operations["start"][rows])]
    start = operations["start"][rows]
    free_since = np.maximum.accumulate(np.concatenate([cuts[:1], operations["end"][rows]]))[:-1]
    longest = np.zeros(len(cuts) + 1)
    np.maximum.at(longest, np.searchsorted(cuts, start, "left"), start - free_since)
    return longest[1:-1]


def _total(step: Array, subject: Array, values: Array | None, shape: tuple[int, ...]) -> Array:
    return np.bincount(step * shape[1] + subject, values, shape[0] * shape[1]).reshape(shape)


def _by_start(operations: Columns, values: Array | None, shape: tuple[int, int]) -> Array:
    return _total(operations["step"] + 1, operations["rank"], values, (shape[0] + 2, shape[1]))[1:-1]


def _durations(operations: Columns, _cuts: Array, shape: tuple[int, int]) -> Array:
    return _by_start(operations, operations["end"] - operations["start"], shape)


def _time_inside(operations: Columns, cuts: Array, shape: tuple[int, int]) -> Array:
    """Return the length of the union of each rank's operations within each step."""
    if not len(operations["rank"]):
        return np.zeros(shape)
    # Give each rank its own stretch of one time axis, so that one running sum serves all ranks.
    span = cuts[-1] - cuts[0]
    lane = operations["rank"] * (span + 1)
    start = clip(operations["start"] - cuts[0], 0, span) + lane
    reach = clip(operations["end"] - cuts[0], 0, span) + lane
    # The union is the same whichever start goes with which end, and two sorts beat one `argsort`.
    start.sort()
    reach.sort()
    covered = (reach - np.maximum(start, np.concatenate([start[:1], reach[:-1]]))).cumsum()
    at = (cuts - cuts[0])[:, None] + np.arange(shape[1]) * (span + 1)
    before = start.searchsorted(at, "right") - 1
    total = np.where(before >= 0, covered[before] - np.maximum(reach[before] - at, 0), 0.0)
    return np.asarray(total[1:] - total[:-1])


def _longest_wait(matched: Collectives) -> Array:
    key = matched.step * (matched.channel.max() + 1) + matched.channel
    order = np.lexsort((matched.wait, key))
    first, count = runs(key[order])
    longest = np.zeros(len(key), bool)
    longest[order[first + count - 1]] = True
    return longest


def _host_lateness(
    operations: Columns, matched: Collectives | None, shape: tuple[int, int], topology: Topology
) -> tuple[Array, Array]:
    """Return each rank's mean lateness in the group where it is greatest, and in that where it is least."""
    most, least = np.full(shape, np.nan), np.full(shape, np.nan)
    if not matched:
        return most, least
    memberships = topology.memberships
    by_membership = (shape[0], len(memberships.rank))
    step, membership = matched.step[matched.collective], operations["membership"][matched.row]
    count = _total(step, membership, None, by_membership)
    lateness = _total(step, membership, matched.lateness, by_membership) / np.maximum(count, 1)
    step, membership = np.nonzero(count)
    np.fmax.at(most, (step, memberships.rank[membership]), lateness[step, membership])
    np.fmin.at(least, (step, memberships.rank[membership]), lateness[step, membership])
    # A rank may be waiting for a member of its group that has no agent.
    active = (
        np.bincount(operations["membership"][SHOWS_LATENESS[operations["op"]]], minlength=by_membership[1])
        > 0
    )
    alone = active & ~count.any(axis=0) & (memberships.channel_size[memberships.channel] > 1)
    least[:, memberships.rank[alone]] = 0.0
    return most, least
