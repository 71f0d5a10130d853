"""Puts the stages of a pipeline in order by their messages. Rank numbers say nothing about that order.

Messages link the stages into a chain. An interleaved schedule closes the chain into a ring, but the closing
link carries the fewest messages. Of the two ends, the first stage has more microbatches in flight. In GPipe
both have all of them in flight, but the first stage sends after a forward pass, which is the shorter one.
Evaluation has only forward passes. There, the first stage is the one whose sends are never answered.
None of this needs a common clock, or to know where a step begins.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rankwatch._internal.model.columns import Array, Columns
from rankwatch.v1.events_pb2 import Op
from stream_processors.engine.support.arrays import medians_by, runs, select


class Traffic(NamedTuple):
    """How ranks use their links. A link is one rank's side of its exchange with one partner."""

    # By link.
    messages: Array
    # By rank: the most messages that are unanswered on one of its links.
    in_flight: Array
    # By rank, from -1 to 1. Positive if it usually works for less time before a send than before a receive.
    sends_sooner: Array
    # By rank: 1 if it sends far more than it receives, -1 if it receives far more, else 0.
    surplus: Array

    def lead(self, ranks: list[int]) -> float:
        """Return a number that is higher for a pipeline's first stage than for its last."""
        # One-way traffic spoils the other two signs, so it outweighs them.
        one_way = self.surplus[ranks] * (self.in_flight.max() + 1)
        return float(np.mean(one_way + self.in_flight[ranks] + self.sends_sooner[ranks] / 4))


def traffic(messages: Columns, links: int, ranks: int) -> Traffic:
    """Measure the sends and receives (rank, link, op, start, end) of at least one step."""
    # A send and a receive that are issued together start together. The receive is for later work.
    messages = select(
        messages, np.lexsort((messages["op"] != Op.OP_SEND, messages["start"], messages["rank"]))
    )
    rank, link, is_send = messages["rank"], messages["link"], messages["op"] == Op.OP_SEND
    in_flight, worked = np.zeros(ranks), np.zeros(2 * ranks)
    if len(rank):
        by_link = link.argsort(kind="stable")
        change = np.where(is_send[by_link], 1, -1)
        after, first = change.cumsum(), runs(link[by_link])[0]
        highest = np.maximum.reduceat(np.maximum(after, after - change), first)
        lowest = np.minimum.reduceat(np.minimum(after, after - change), first)
        np.maximum.at(in_flight, rank[by_link[first]], highest - lowest)
    if (follows := rank[1:] == rank[:-1]).any():
        gaps = np.maximum(messages["start"][1:] - messages["end"][:-1], 0)
        kinds, medians = medians_by((2 * rank + is_send)[1:][follows], gaps[follows])
        worked[kinds] = medians
    before_receive, before_send = worked[::2], worked[1::2]
    sends_sooner = (before_receive - before_send) / np.maximum(before_receive + before_send, 1e-9)
    surplus = _surplus(rank, is_send, ranks)
    sends_sooner = np.where(surplus, surplus, sends_sooner)
    return Traffic(np.bincount(link, minlength=links), in_flight, sends_sooner, surplus)


def _surplus(rank: Array, is_send: Array, ranks: int) -> Array:
    """Compare the largest rise of each rank's sends minus receives with the largest fall. Rows are by rank.

    In training they are equal, though one may be cut in half where the rows begin in mid-step. The last rows
    are incomplete, so the limit comes from the rank that runs furthest ahead.
    """
    change = np.where(is_send, 1, -1)
    rise, fall = np.zeros((2, ranks))
    for largest, moves in ((rise, change), (fall, -change)):
        # Each rank lies below all earlier ones, so that one running minimum serves all.
        after = moves.cumsum() - rank * 2 * len(rank)
        np.maximum.at(largest, rank, after - np.minimum.accumulate(after - moves))
    in_training = 2 * np.minimum(rise, fall).max(initial=0) + 1
    return np.asarray((rise > in_training).astype(np.int64) - (fall > in_training))


def chains(neighbours: Mapping[int, Mapping[int, float]], lead: Mapping[int, float]) -> list[list[int]]:
    """Return each set of linked stages from first to last. `neighbours` has the messages on each link."""
    found: list[list[int]] = []
    placed: set[int] = set()
    for some in neighbours:
        if some in placed:
            continue
        stages = _walk(some, neighbours)
        placed.update(stages)
        ends = [stage for stage in stages if len(neighbours[stage]) < 2]
        links = {stage: dict(neighbours[stage]) for stage in stages}
        if not ends:
            _, *ends = min((count, one, other) for one in stages for other, count in links[one].items())
            links[ends[0]].pop(ends[1])
            links[ends[1]].pop(ends[0])
        found.append(_walk(max(ends, key=lead.__getitem__), links))
    # Unmeasured stages break a pipeline into pieces.
    return sorted(found, key=lambda chain: -lead[chain[0]])


def _walk(start: int, neighbours: Mapping[int, Mapping[int, float]]) -> list[int]:
    """Return the stages that can be reached from one, the nearest first."""
    order, seen = [start], {start}
    for stage in order:
        order += [other for other in neighbours[stage] if other not in seen]
        seen.update(neighbours[stage])
    return order
