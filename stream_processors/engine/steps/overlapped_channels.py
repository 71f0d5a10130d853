"""Learns which channels' collectives run while the ranks keep working, from their true start and end times.

Time inside such a collective is not waiting. A rank that is a little ahead would else seem to wait for the
same lead again in each gradient bucket or layer.
"""

import numpy as np

from rankwatch._internal.model.columns import Array, Columns
from rankwatch.v1.events_pb2 import Op, Timing
from stream_processors.engine.ingest.decoding import SHOWS_LATENESS
from stream_processors.engine.steps.matching import Collectives
from stream_processors.engine.support.arrays import distinct, order_in_time, runs, widen

# A channel overlaps its collectives with work if this share of them began before the one before had ended.
_OVERLAP_RATIO = 0.05
# With fewer collectives in a step, no wait can be counted twice.
_MIN_CALLS = 2
# In a sharded job, at least this share of the gathers come in rows of this many.
_IN_A_ROW_RATIO = 0.3
_MIN_GATHERS = 3
# About this share of the votes lies between those of blocking collectives (up to 0.25) and buckets (0.65).
_NEUTRAL_SHARE = 0.45
# The votes above that share are summed over the steps. Blocking collectives reach this sum in under 1% of
# jobs, and then fall back below zero.
_ENOUGH_VOTES = 1.5
# Learning ends after this many steps, or when the sums are this far from zero.
_LEARNING_STEPS = 48
_CERTAIN_VOTES = 3.0


class OverlappedChannels:
    """Arrays by channel."""

    def __init__(self) -> None:
        # Whether something has proved it, and whether the votes say so.
        self._proved = self._voted = np.zeros(0, bool)
        self._votes = self._steps = np.zeros(0)
        # For the whole job: whether its device times have shown sharding.
        self.is_sharded = False
        # Of the last step's collectives: channel and place as one key, and the times to the ranks' next call.
        self._last = (np.zeros(0, np.int64), np.zeros((2, 0)))

    @property
    def found(self) -> Array:
        return np.asarray(self._proved | self._voted)

    @property
    def is_undecided(self) -> bool:
        """Whether a channel that counts as blocking may yet turn out to run beside the work."""
        return bool(np.any((self._steps > 0) & (self._votes > -_ENOUGH_VOTES / 2) & ~self.found))

    def update(
        self,
        operations: Columns,
        matched: Collectives | None,
        timing: Timing.ValueType,
        known: list[int],
        channels: int,
    ) -> bool:
        """Learn from some steps. Return whether the figures of earlier steps counted waits wrongly.

        `known` has the reference rank's channels that were under way at DDP's mark.
        """
        self._proved, self._voted = (widen(each, channels, False) for each in (self._proved, self._voted))
        self._votes, self._steps = (widen(each, channels, 0) for each in (self._votes, self._steps))
        self._proved[known] = True
        if timing not in (Timing.TIMING_BLOCKING, Timing.TIMING_DEVICE) or self._proved.all():
            return False
        self._prove(operations, on_device=timing == Timing.TIMING_DEVICE)
        before = self._voted.copy()
        if matched:
            self._vote(operations, matched)
            if known:
                self._proved |= _alike(matched, known, channels)
        return bool(np.any(before != self._voted))

    def _prove(self, operations: Columns, *, on_device: bool) -> None:
        rows = (SHOWS_LATENESS.take(operations["op"]) & ~self._proved.take(operations["channel"])).nonzero()[
            0
        ]
        rank, group, channels = (
            operations["rank"].take(rows),
            operations["group"].take(rows),
            len(self._proved),
        )
        order, same = order_in_time(rank * (group.max(initial=0) + 1) + group, operations["start"].take(rows))
        rows = rows.take(order)
        start, end, channel, op = (operations[name].take(rows) for name in ("start", "end", "channel", "op"))
        # The overlap must be larger than the rounding of times in a table.
        early = same & (start[1:] < end[:-1] - 0.1 * (end - start)[:-1] - 1e-5)
        overlaps = np.bincount(channel[:-1][early], minlength=channels)
        self._proved |= overlaps > _OVERLAP_RATIO * np.bincount(channel, minlength=channels)
        if on_device and (scatters := op == Op.OP_REDUCE_SCATTER).any():
            # A stream runs one collective at a time, so device times never overlap. But sharding gathers all
            # layers' weights in a row and ahead of their use. Sequence parallelism scatters in between.
            gathers = op == Op.OP_ALL_GATHER
            first, count = runs(np.append(0, (~(same & gathers[1:] & gathers[:-1])).cumsum()))
            in_a_row = np.bincount(channel[first], count * (count >= _MIN_GATHERS), channels)
            is_sharded = in_a_row > _IN_A_ROW_RATIO * np.bincount(channel[gathers], minlength=channels)
            is_sharded &= np.bincount(channel[scatters], minlength=channels) > 0
            self._proved |= is_sharded
            self.is_sharded |= bool(is_sharded.any())

    def _vote(self, operations: Columns, matched: Collectives) -> None:
        """Ask what the ranks' next calls keep their distance from, step after step: the start or the end."""
        learning = ~self._proved & (self._steps < _LEARNING_STEPS) & (np.abs(self._votes) < _CERTAIN_VOTES)
        calls = np.bincount(matched.channel, minlength=len(learning)) / len(distinct(matched.step))
        asked = (learning & (calls >= _MIN_CALLS)).take(matched.channel)
        if not asked.any():
            return
        first = np.cumsum(matched.members) - matched.members
        start, end = operations["start"], operations["end"]
        order, same = order_in_time(operations["rank"], start)
        following = np.full(len(start), np.nan)
        following[order[:-1]] = np.where(same, start.take(order[1:]), np.nan)
        # The next step's calls may not have been reported yet.
        following[order[:-1][np.diff(operations["step"].take(order)) != 0]] = np.nan
        after_start, after_end = (following - start)[matched.row], (following - end)[matched.row]
        gaps = np.add.reduceat([after_start, after_end], first, axis=1) / matched.members
        # A rank that is far ahead has its next call queued already, while a late one has work to do first.
        soonest, latest = np.minimum.reduceat(after_end, first), np.maximum.reduceat(after_end, first)
        some_queued = soonest < 0.01 * latest
        some_queued &= latest - soonest > 0.1 * matched.transfer

        for step in distinct(matched.step[asked]).tolist():
            chosen = np.flatnonzero(asked & (matched.step == step))
            channel = matched.channel[chosen]
            begins, count = runs(channel)
            key = channel << 32 | (np.arange(len(chosen)) - begins.repeat(count))
            _, now, before = np.intersect1d(key, self._last[0], assume_unique=True, return_indices=True)
            change = np.abs(gaps[:, chosen[now]] - self._last[1][:, before])
            self._last = (key, gaps[:, chosen])
            counts = np.isfinite(change[0])
            votes = ((change[1] > 2 * change[0]) | some_queued[chosen[now]])[counts]
            cast = np.bincount(channel[now][counts], minlength=len(learning))
            self._votes += np.bincount(channel[now][counts], votes - _NEUTRAL_SHARE, len(cast)) / np.maximum(
                cast, 1
            )
            self._steps[channel[begins]] += 1
            self._voted = self._votes > np.where(self._voted, 0, _ENOUGH_VOTES)


def _alike(matched: Collectives, known: list[int], channels: int) -> Array:
    """Tell which channels have as many members and calls, and the same payload, as one of some channels."""
    figures = np.array(
        [np.bincount(matched.channel, each, channels) for each in (None, matched.members, matched.size)]
    )
    return np.asarray((figures[:, :, None] == figures[:, None, known]).all(0).any(1) & (figures[2] > 0))
