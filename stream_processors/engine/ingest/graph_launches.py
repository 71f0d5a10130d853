"""Turns launches of CUDA graphs into operations of their own timing source, so that they can give steps."""

import numpy as np

from rankwatch._internal.model.columns import Columns
from rankwatch.v1.events_pb2 import Mark, Op, Timing
from stream_processors.engine.ingest.topology import Channel, TimingSource, Topology
from stream_processors.engine.support.arrays import append, distinct, select, widen

GRAPH_SOURCE = TimingSource("graph launches", Timing.TIMING_ENQUEUE)
_CHANNEL = Channel(GRAPH_SOURCE, "all ranks", "")
# A job has left eager mode once it has made no other mark for this long, and for three of their longest gaps.
_EAGER_S = 4.0
_EAGER_GAPS = 3
# Compiling or capturing makes one long gap, which must not be remembered for long.
_GAP_DECAY = 0.5


class GraphLaunches:
    """Tracks the graph launches of a job since its last restart."""

    def __init__(self) -> None:
        # By rank, -1 before its first launch.
        self._membership = np.zeros(0, np.int64)
        # In job time.
        self._marked = -np.inf
        self._gap_s = 0.0

    @property
    def trains(self) -> bool:
        """Whether a step or a backward pass has been seen, which a server never has."""
        return self._marked > -np.inf

    def is_eager(self, now: float) -> bool:
        """Tell whether steps or backward passes still run outside graphs."""
        return now - self._marked <= max(_EAGER_S, _EAGER_GAPS * self._gap_s)

    def add_launches(self, operations: Columns, marks: Columns, topology: Topology, now: float) -> Columns:
        """Return the operations, with a row for each launch among the marks."""
        if not marks:
            return operations
        is_launch = marks["mark"] == Mark.MARK_GRAPH_LAUNCH
        count = np.count_nonzero(is_launch)
        if count < len(is_launch):
            if self.trains:
                self._gap_s = max(now - self._marked, _GAP_DECAY * self._gap_s)
            self._marked = now
        if not count:
            return operations
        launches = select(marks, is_launch)
        self._membership = widen(self._membership, len(topology), -1)
        for rank in distinct(launches["rank"][self._membership[launches["rank"]] < 0]).tolist():
            self._membership[rank] = topology.memberships.add(rank, _CHANNEL, int(topology.rank[rank]), 0)
        topology.memberships.refresh()
        rows = {
            "membership": self._membership[launches["rank"]],
            "op": np.full(count, Op.OP_UNSPECIFIED),
            "seq": np.full(count, -1),
            "start": launches["time"],
            "end": launches["time"],
            "peer": np.full(count, -1, np.int32),
            "size": np.zeros(count, np.int64),
            "folded": np.zeros(count),
        }
        operations = append(operations, select(rows, rows["membership"] >= 0))
        return operations if len(operations["membership"]) else {}
