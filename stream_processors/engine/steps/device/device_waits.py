"""Computes how long each rank worked and waited in each step, from the durations of operations on the GPU.

All members leave a collective together. So a member's wait is its duration minus the shortest duration.
"""

import numpy as np

from rankwatch._internal.model.columns import Array, Columns
from rankwatch.v1.events_pb2 import Op
from stream_processors.engine.ingest.decoding import POINT_TO_POINT, SHOWS_LATENESS, collective_key
from stream_processors.engine.ingest.topology import Memberships
from stream_processors.engine.steps.device.overlap import BLOCKING, GRADIENTS, PREFETCH, Overlap
from stream_processors.engine.support.arrays import mean_of_others, runs, select

# A member counts as waiting if its wait is at least this share of the longest in its group.
_WAITS_ALIKE_RATIO = 0.75


def match_durations(operations: Columns, memberships: Memberships) -> Columns:
    """Add columns to operations (membership, op, seq, start, duration) from the other members' rows.

    `time` is the last member's start. `members` counts the rows, and is 0 for operations that show no
    lateness. `transfer` is the shortest duration. `host_late` is how long after the others the host queued
    it.
    """
    start, duration = operations["start"], operations["duration"]
    added = {
        "time": start.copy(),
        "members": np.zeros(len(start), np.int64),
        "transfer": np.zeros(len(start)),
        "host_late": np.full(len(start), np.nan),
    }
    rows = np.flatnonzero(SHOWS_LATENESS[operations["op"]] & (operations["seq"] >= 0))
    if len(rows):
        key = collective_key(memberships.channel[operations["membership"][rows]], operations["seq"][rows])
        order = key.argsort(kind="stable")
        rows = rows[order]
        first, count = runs(key[order])
        members = count.repeat(count)
        others = np.add.reduceat(start[rows], first).repeat(count) - start[rows]
        added["time"][rows] = np.maximum.reduceat(start[rows], first).repeat(count)
        added["members"][rows] = members
        added["transfer"][rows] = np.minimum.reduceat(duration[rows], first).repeat(count)
        added["host_late"][rows] = start[rows] - others / np.where(members > 1, members - 1, np.nan)
    return {**operations, **added}


def rank_figures(
    operations: Columns, memberships: Memberships, shape: tuple[int, int], overlap: Overlap, role: Array
) -> Columns:
    """Return the figures by step and rank that `DeviceSegmenter` describes, with `inside` in place of `own`.

    The operations are those of `match_durations`, with their `step`, and the `weight` of a sampled row.
    """
    size = shape[0] * shape[1]
    cell = operations["step"] * shape[1] + memberships.rank[operations["membership"]]
    inside = operations["duration"] * operations["weight"]
    figures = {name: np.zeros(size) for name in ("late", "waited", "overlapped_transfer")}
    figures["host_late"] = np.full(size, np.nan)
    np.fmax.at(figures["host_late"], cell, operations["host_late"])
    beside = np.zeros(size)

    rows = np.flatnonzero(operations["members"] > 1)
    if len(rows):
        wait = (operations["duration"] - operations["transfer"])[rows]
        # A run is one rank's collectives of one kind, in one channel and step, from the shortest wait up.
        key = (
            operations["step"][rows] * len(memberships.rank) + operations["membership"][rows]
        ) << 8 | operations["op"][rows]
        order = np.lexsort((wait, key))
        rows, wait = rows[order], wait[order]
        first, count = runs(key[order])
        run = select({**operations, "cell": cell}, rows[first])
        channel = memberships.channel[run["membership"]]
        kind = np.where(count * run["weight"] > 1, overlap.kinds(channel, run["op"], memberships), BLOCKING)
        total = np.add.reduceat(wait, first) * run["weight"]
        lead = wait[first + count - 1]
        # Rows that were thinned out at random leave wider gaps, by this much on average.
        gained = np.where(kind == PREFETCH, _lead_gained(wait, first, count) / (2 - 1 / run["weight"]), 0)
        if overlap.single_pass:
            complete = (kind == GRADIENTS) & (run["weight"] == 1)
            gained += complete * _lead_at_last_bucket(select(operations, rows), first, count)
        lead = np.maximum(lead, gained)
        delay = np.where(kind == BLOCKING, total, np.minimum(lead, total))

        overlapped = kind != BLOCKING
        inside[rows[overlapped.repeat(count)]] = 0
        # Each overlapped run shows the same lead again, so take the largest and not the sum.
        np.maximum.at(beside, run["cell"][overlapped], delay[overlapped])
        moving = np.add.reduceat(operations["transfer"][rows], first) * run["weight"]
        np.add.at(figures["overlapped_transfer"], run["cell"][overlapped], moving[overlapped])

        _, group = np.unique(
            (run["step"] * len(memberships.channels) + channel) << 8 | run["op"], return_inverse=True
        )
        np.maximum.at(figures["late"], run["cell"], mean_of_others(delay, group, 0) - delay)
        least, most = _extremes(total, group)
        # In a group that spans a pipeline, the last stages always wait for the first.
        one_role = np.equal(*_extremes(role[memberships.rank[run["membership"]]], group))
        alike = one_role & (total >= _WAITS_ALIKE_RATIO * most) & (total >= 2 * least)
        np.maximum.at(figures["waited"], run["cell"][alike], total[alike])
        layers = one_role & (kind == BLOCKING)
        delayed = _message_delay(operations, cell, size, run["cell"], group) * count * run["weight"]
        np.maximum.at(figures["waited"], run["cell"][layers], delayed[layers])
    figures["inside"] = np.bincount(cell, inside, size) + beside
    return {name: values.reshape(shape) for name, values in figures.items()}


def _message_delay(operations: Columns, cell: Array, cells: int, run_cell: Array, group: Array) -> Array:
    """Return by how much each run's rank gets a message later than the other members of its group do.

    A slow rank's sends are late, so its neighbour in the pipeline starts behind its own tensor group.
    Megatron runs the backward pass's all-reduces beside the work, so the group waits that long in each layer.
    """
    messages = POINT_TO_POINT[operations["op"]]
    if not messages.any():
        return np.zeros(len(run_cell))
    waited = np.bincount(cell[messages], operations["duration"][messages], cells)[run_cell]
    receives = np.bincount(cell[operations["op"] == Op.OP_RECV], minlength=cells)[run_cell]
    return np.asarray((waited - mean_of_others(waited, group, 0)) / np.maximum(receives, 1))


def _extremes(values: Array, group: Array) -> tuple[Array, Array]:
    least, most = np.full(group.max() + 1, np.inf), np.full(group.max() + 1, -np.inf)
    np.minimum.at(least, group, values)
    np.maximum.at(most, group, values)
    return least[group], most[group]


def _lead_at_last_bucket(rows: Columns, first: Array, count: Array) -> Array:
    """Return the least by which each run's rank is ahead at the end of a step with one backward pass.

    Only the wait at the first bucket shows all of its lead so far: later buckets queue behind each other.
    The backward pass is at least as long as the forward pass, so a faster GPU gains that much again.
    """
    earliest = rows["seq"] == np.minimum.reduceat(rows["seq"], first).repeat(count)
    wait = rows["duration"] - rows["transfer"]
    for_gpu = np.maximum(wait - (rows["time"] - rows["start"]), 0)
    return np.asarray(np.maximum.reduceat(np.where(earliest, wait + for_gpu, 0), first))


def _lead_gained(wait: Array, first: Array, count: Array) -> Array:
    """Return how far each run's rank would have got ahead in the step, had nothing held it back.

    Where weights are gathered ahead, a faster rank gains a little in each layer until it is a layer or two
    ahead, and then waits that long in every layer, however little faster it is. So the size of the waits
    says nothing, and how quickly they grow does: the gaps between them are its gain in one layer.
    """
    place = np.arange(len(wait)) - first.repeat(count)
    gaps = np.where(place > 0, np.diff(wait, prepend=0), wait)
    # The longest waits follow the largest layers, such as the output's.
    gaps[place >= 0.75 * count.repeat(count)] = 0
    gain = np.add.reduceat(gaps**2, first) / np.maximum(np.add.reduceat(gaps, first), 1e-12)
    return np.asarray(gain * count)


def channel_figures(operations: Columns, memberships: Memberships, steps: int) -> Columns:
    """Return `transfer`, `size` and `count` by step and channel: NaN unless every member was seen."""
    channel, shape = memberships.channel[operations["membership"]], (steps, len(memberships.channels))
    whole = operations["members"] >= np.maximum(memberships.channel_size[channel], 2)
    rows = select({**operations, "channel": channel}, whole)
    cell, share = rows["step"] * shape[1] + rows["channel"], rows["weight"] / rows["members"]
    totals = {
        name: np.bincount(cell, values * share, steps * shape[1]).reshape(shape)
        for name, values in (("transfer", rows["transfer"]), ("size", rows["size"]), ("count", 1))
    }
    return {name: np.where(totals["count"] > 0, values, np.nan) for name, values in totals.items()}
