"""Matches the operations of different ranks into collectives, and checks the match."""

from dataclasses import dataclass

import numpy as np

from rankwatch._internal.model.columns import Array, Columns
from rankwatch.v1.events_pb2 import Timing
from stream_processors.engine.ingest.decoding import SHOWS_LATENESS, SYNCHRONISES, collective_key
from stream_processors.engine.support.arrays import order_by, runs, sort_runs

# Timestamps are taken a little before and after what they mark.
_SLACK_S = 1e-3


@dataclass(frozen=True)
class Collectives:
    """The collectives that fall in some steps, and that every reporting member took part in."""

    # For each member of each collective: its row among the operations, and its collective.
    row: Array
    collective: Array
    # How long after the group's median it arrived.
    lateness: Array
    # For each collective.
    channel: Array
    step: Array
    members: Array
    # The time that the last to arrive spent inside, and that the others spent waiting for it on average.
    transfer: Array
    wait: Array
    size: Array
    # False where one member ended before another began: the numbers or the clocks are wrong.
    consistent: Array


def needed_rows(operations: Columns, until: float, channels: int) -> Array:
    """Tell which operations (channel, seq, start) began by a time, or may share a collective with those."""
    begun = operations["start"] <= until
    highest = np.full(channels, -1)
    np.maximum.at(highest, operations["channel"], np.where(begun, operations["seq"], -1))
    return np.asarray(
        begun | ((operations["seq"] >= 0) & (operations["seq"] <= highest.take(operations["channel"])))
    )


def match(operations: Columns, cuts: Array, timing: Timing.ValueType) -> Collectives | None:
    """Match operations (channel, op, seq, size, start and end in job time, error) within the cuts."""
    rows = (SHOWS_LATENESS.take(operations["op"]) & (operations["seq"] >= 0)).nonzero()[0]
    if not len(rows):
        return None
    channel, seq = operations["channel"].take(rows), operations["seq"].take(rows)
    order = order_by(seq, channel)
    rows = rows.take(order)
    first, members = runs(collective_key(channel, seq).take(order))
    channel = channel[order[first]]
    start, end = operations["start"].take(rows), operations["end"].take(rows)
    # Members leave together, so the shortest duration marks the latest arrival. That needs no clock.
    enqueued = timing == Timing.TIMING_ENQUEUE
    arrival = start if enqueued else start - end
    in_order = sort_runs(arrival, first, members)
    latest = in_order[first + members - 1]

    latest_start = np.maximum.reduceat(start, first)
    step = cuts.searchsorted(latest_start) - 1
    within = (step >= 0) & (step < len(cuts) - 1)
    reporting = np.zeros(channel.max() + 1, np.int64)
    np.maximum.at(reporting, channel[within], members[within])
    kept = within & (members >= 2) & (members == reporting[channel])
    if not kept.any():
        return None

    consistent = np.full(len(first), True)
    if timing in (Timing.TIMING_BLOCKING, Timing.TIMING_DEVICE):
        slack = _SLACK_S + 2 * np.maximum.reduceat(operations["error"].take(rows), first)
        too_early = np.minimum.reduceat(end, first) + slack < latest_start
        consistent = ~(too_early & SYNCHRONISES[operations["op"][rows[first]]])

    middle = in_order[first + (members - 1) // 2]
    if enqueued:
        middle = (middle + in_order[first + members // 2]) / 2
    member_kept = kept.repeat(members)
    return Collectives(
        row=rows[member_kept],
        collective=np.arange(np.count_nonzero(kept)).repeat(members[kept]),
        lateness=(arrival - middle.repeat(members))[member_kept],
        channel=channel[kept],
        step=step[kept],
        members=members[kept],
        transfer=np.minimum.reduceat(end - start, first)[kept],
        wait=(latest - np.add.reduceat(in_order, first) / members)[kept],
        size=np.maximum.reduceat(operations["size"].take(rows), first)[kept],
        consistent=consistent[kept],
    )
