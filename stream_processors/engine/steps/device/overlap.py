"""Tells which collectives hold up a GPU's work and which run beside it, from the order of the host's calls.

Durations alone cannot: peers that are a little ahead wait that little in every gradient bucket, just as they
would in every all-reduce of a tensor group. But gradients are reduced only in the backward pass, and a
collective of the forward pass is needed at once, unless it gathers weights ahead of their use.
"""

import numpy as np

from rankwatch._internal.model.columns import Array, Columns
from rankwatch.v1.events_pb2 import Mark, Op
from stream_processors.engine.ingest.topology import Memberships
from stream_processors.engine.support.arrays import runs, select, widen

BLOCKING, GRADIENTS, PREFETCH = range(3)
_REDUCTIONS = (Op.OP_ALL_REDUCE, Op.OP_REDUCE_SCATTER)
# A job may reduce its loss and a metric before the next backward pass. Layers make more calls than that,
# or this share of the step's.
_FORWARD_CALLS = 3
_FORWARD_RATIO = 0.3
# Losses and metrics are small, too. A pipeline stage of one layer makes only two calls, each of full size.
_FULL_SIZED_CALLS = 2
# The pause at the end of a step is at least this share of the longest, and this many usual ones.
_PAUSE_RATIO = 0.25
_USUAL_PAUSES = 3.0


class Overlap:
    """Looks at the calls of one member of each channel. Each look at them is one vote."""

    def __init__(self) -> None:
        # By kind of reduction and channel: how often it was seen in a forward pass, and how often not.
        self._votes = np.zeros((2, len(_REDUCTIONS), 0))
        # By channel: it carries DDP's buckets; it has reduce-scatters.
        self._ddp = self._scatters = np.zeros(0, bool)
        # Whether a step is known to have a single backward pass.
        self.single_pass = False

    def learn(self, operations: Columns, marks: Columns, memberships: Memberships, step_s: float) -> None:
        """Learn from over a step of operations (membership, op, size, start) and marks (rank, mark, time)."""
        channels = len(memberships.channels)
        self._votes = widen(self._votes, channels, 0)
        self._ddp, self._scatters = widen(self._ddp, channels, False), widen(self._scatters, channels, False)
        rows = select(operations, np.isin(operations["op"], _REDUCTIONS))
        channel = memberships.channel[rows["membership"]]
        self._scatters[channel[rows["op"] == Op.OP_REDUCE_SCATTER]] = True
        if not marks or not len(channel):
            return
        asked = np.zeros(channels, np.int64)
        asked[channel] = rows["membership"]
        rows = select(rows, rows["membership"] == asked[channel])
        rows = select(rows, np.lexsort((rows["start"], rows["op"], rows["membership"])))
        marks = select(marks, np.lexsort((marks["time"], marks["rank"])))
        passes = select(marks, marks["mark"] == Mark.MARK_BACKWARD)
        if len(gaps := np.diff(passes["time"])[np.diff(passes["rank"]) == 0]):
            self.single_pass = bool(np.quantile(gaps, 0.25) > 0.75 * step_s)
        for first, count in zip(*runs(rows["membership"] << 8 | rows["op"]), strict=True):
            membership, op, calls = rows["membership"][first], rows["op"][first], slice(first, first + count)
            own = slice(
                *marks["rank"].searchsorted([memberships.rank[membership], memberships.rank[membership] + 1])
            )
            time, mark = marks["time"][own], marks["mark"][own]
            forward = _in_forward_pass(
                rows["start"][calls], rows["size"][calls], time[mark == Mark.MARK_BACKWARD], step_s
            )
            if forward is not None:
                self._votes[int(not forward), _REDUCTIONS.index(op), memberships.channel[membership]] += 1
        self._find_buckets(
            operations, select(marks, marks["mark"] == Mark.MARK_GRADIENTS_QUEUED), memberships
        )

    def _find_buckets(self, operations: Columns, marks: Columns, memberships: Memberships) -> None:
        """Note the channel of each rank's last all-reduce before DDP's mark."""
        rows = select(operations, operations["op"] == Op.OP_ALL_REDUCE)
        if not (len(marks["time"]) and len(rows["start"])):
            return
        # Give each rank its own stretch of one time axis, so that one search serves all ranks.
        span = 2 * max(np.abs(rows["start"]).max(), np.abs(marks["time"]).max()) + 1
        rank = memberships.rank[rows["membership"]]
        order = np.lexsort((rows["start"], rank))
        after = (rank * span + rows["start"])[order].searchsorted(
            marks["rank"] * span + marks["time"], "right"
        )
        # Only a later row of that rank proves that all before the mark have been reported.
        rank = np.concatenate([[-1], rank[order], [-1]])
        known = (rank[after] == marks["rank"]) & (rank[after + 1] == marks["rank"])
        self._ddp[memberships.channel[rows["membership"][order[after[known] - 1]]]] = True

    def kinds(self, channel: Array, op: Array, memberships: Memberships) -> Array:
        """Return BLOCKING, GRADIENTS or PREFETCH for operations of these kinds in these channels."""
        channels = len(memberships.channels)
        yes, no = widen(self._votes, channels, 0)
        reduces_layers, scatters_layers = yes > no
        # With no marks, a group that is smaller than the job is taken for a tensor group.
        reduces_layers |= (yes + no == 0)[0] & (memberships.channel_size <= memberships.rank.max())
        reduces_layers &= ~widen(self._ddp, channels, False)
        # Sequence parallelism scatters what it gathers in every layer. Sharding scatters only gradients.
        return np.select(
            [
                (op == Op.OP_ALL_REDUCE) & ~reduces_layers[channel],
                (op == Op.OP_REDUCE_SCATTER) & ~scatters_layers[channel],
                (op == Op.OP_ALL_GATHER)
                & (widen(self._scatters, channels, False) & ~scatters_layers)[channel],
            ],
            [GRADIENTS, GRADIENTS, PREFETCH],
            BLOCKING,
        )


def _in_forward_pass(starts: Array, sizes: Array, backward: Array, step_s: float) -> bool | None:
    """Tell whether calls come between the end of a step and its next backward pass. None if it is unknown."""
    before = starts.searchsorted(backward)
    before = before[(before > 0) & (before < len(starts))]
    span = starts[-1] - starts[0]
    if not len(before) or span < step_s:
        return None
    pauses = np.diff(starts)
    plain = pauses.copy()
    plain[before - 1] = 0
    step_end = int(plain.argmax())
    if plain[step_end] < max(_PAUSE_RATIO * pauses.max(), _USUAL_PAUSES * float(np.median(pauses))):
        return False
    later = before[before > step_end]
    if not len(later):
        return None
    calls_a_step = len(starts) / np.ceil(span / step_s)
    forward, usual = sizes[step_end + 1 : later[0]], np.median(sizes)
    return bool(
        len(forward) >= min(_FORWARD_CALLS, _FORWARD_RATIO * calls_a_step)
        or (usual > 0 and np.count_nonzero(forward == usual) >= _FULL_SIZED_CALLS)
    )
