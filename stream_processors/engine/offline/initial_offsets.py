"""Estimates each node's clock offset in a recording, which has no clock pings."""

from collections import defaultdict

import numpy as np

from rankwatch._internal.model.columns import Columns
from rankwatch.v1.events_pb2 import Clock, Op, Timing
from stream_processors.engine.ingest.decoding import SYNCHRONISES
from stream_processors.engine.offline.layout import RecordingLayout
from stream_processors.engine.support.arrays import medians_by, runs, select

# The first collectives only: the engine follows drift and jumps from there.
_FIRST = 32


def initial_offsets(layout: RecordingLayout) -> dict[str, Clock]:
    """Return what to add to each node's times to put them on the clock of the lowest rank's node."""
    ops = layout.operations
    ops = select(
        ops,
        ops["finished"]
        & (ops["seq"] >= 0)
        & np.isin(ops["timing"], (Timing.TIMING_BLOCKING, Timing.TIMING_DEVICE)),
    )
    if len(layout.nodes) < 2:
        return {}
    ops["node"] = layout.node_of(ops["rank"])
    shared = _by_collectives(select(ops, SYNCHRONISES[ops["op"]]))
    bounded = _by_round_trips(select(ops, ops["peer"] >= 0), layout)

    # First align nodes that share collectives. Then add the others by sends, which only bound a clock.
    clocks = {0: Clock(error_ns=0)}
    loose = {0: 0}
    frontier = [0]
    while frontier:
        for node in frontier:
            for other, ahead in shared[node].items():
                if other not in clocks:
                    clocks[other], loose[other] = (
                        Clock(utc_offset_ns=clocks[node].utc_offset_ns - ahead),
                        loose[node],
                    )
                    if loose[node]:
                        clocks[other].error_ns = loose[node]
                    frontier.append(other)
        links = [
            (loose[a] + error, b, a, ahead)
            for a in clocks
            for b, (ahead, error) in bounded[a].items()
            if b not in clocks
        ]
        frontier = []
        if links:
            error, other, node, ahead = min(links)
            clocks[other], loose[other] = (
                Clock(utc_offset_ns=clocks[node].utc_offset_ns - ahead, error_ns=error),
                error,
            )
            frontier = [other]
        elif unlinked := [node for node in range(len(layout.nodes)) if node not in clocks]:
            clocks[unlinked[0]], loose[unlinked[0]] = Clock(), 1 << 60
            frontier = unlinked[:1]
    for clock in clocks.values():
        if clock.error_ns >= 1 << 60:
            clock.ClearField("error_ns")
    return {layout.nodes[node]: clock for node, clock in clocks.items()}


def _by_collectives(ops: Columns) -> dict[int, dict[int, int]]:
    """Return how far each node's clock is ahead of another's, by the ends of collectives."""
    ahead: dict[int, dict[int, int]] = defaultdict(dict)
    key = (ops["group"] << 3 | ops["timing"]) << 40 | ops["seq"]
    order = np.lexsort((ops["node"], key))
    first, count = runs(key[order])
    hub = order[np.repeat(first, count)]
    apart = ops["node"][order] != ops["node"][hub]
    row, hub = order[apart], hub[apart]
    pair = ops["node"][hub] << 20 | ops["node"][row]
    order = np.lexsort((ops["end_ns"][hub], pair))
    early = order[np.arange(len(order)) - np.searchsorted(pair[order], pair[order]) < _FIRST]
    pairs, differences = medians_by(pair[early], ops["end_ns"][row[early]] - ops["end_ns"][hub[early]])
    for both, difference in zip(pairs.tolist(), differences.tolist(), strict=True):
        one, other = both >> 20, both & 0xFFFFF
        ahead[one][other], ahead[other][one] = int(difference), -int(difference)
    return ahead


def _by_round_trips(ops: Columns, layout: RecordingLayout) -> dict[int, dict[int, tuple[int, int]]]:
    """Return how far each clock is ahead, with an error bound. No receive can end before its send starts."""
    found: dict[int, dict[int, tuple[int, int]]] = defaultdict(dict)
    sends = ops["op"] == Op.OP_SEND
    own = layout.membership_group_rank[ops["membership"]]
    route = (ops["group"] << 20 | np.where(sends, own, ops["peer"])) << 20 | np.where(sends, ops["peer"], own)
    order = np.lexsort((~sends, ops["seq"], route))
    send, recv = order[:-1], order[1:]
    paired = (
        sends[send] & ~sends[recv] & (route[send] == route[recv]) & (ops["seq"][send] == ops["seq"][recv])
    )
    send, recv = send[paired], recv[paired]
    pairs, index = np.unique(ops["node"][send] << 20 | ops["node"][recv], return_inverse=True)
    fastest = np.full(len(pairs), np.iinfo(np.int64).max)
    np.minimum.at(fastest, index, ops["end_ns"][recv] - ops["start_ns"][send])
    trips = dict(zip(pairs.tolist(), fastest.tolist(), strict=True))
    for both, there in trips.items():
        one, other = both >> 20, both & 0xFFFFF
        if one != other and (back := trips.get(other << 20 | one)) is not None:
            # Drift over the recording makes the fastest round trip shorter than it was, even negative.
            span_ns = int(np.ptp(ops["end_ns"][ops["node"] == one]))
            found[one][other] = ((there - back) // 2, abs(there + back) // 2 + span_ns // 10_000)
    return found
