"""Chooses the rank whose operations set the ends of steps, by what the ranks do and not by their numbers.

Without step marks, two kinds of rank hide the length of a step. The last stage of a pipeline repeats itself
in every microbatch. A rank that logs or saves for the others repeats itself only from one save to the next.
"""

import numpy as np

from rankwatch._internal.model.columns import Array, Columns
from rankwatch.v1.events_pb2 import Op
from stream_processors.engine.support.arrays import median, runs, widen

# A rank is replaced only if it is this many times worse than another, so that the choice does not flap.
_MARGIN = 2.0


class ReferenceChooser:
    """Arrays by rank."""

    def __init__(self) -> None:
        # Its sends minus its receives: now, at most and at least. A first stage has the widest range.
        self._balance = np.zeros((3, 0))
        # The longest time between two of its operations, and the end of its last.
        self._longest_pause, self._last_end = np.zeros((2, 0))

    def add(self, operations: Columns, ranks: int) -> None:
        """Take in one evaluation's operations (rank, op, start, end)."""
        self._balance, self._longest_pause = (
            widen(self._balance, ranks, 0),
            widen(self._longest_pause, ranks, 0),
        )
        self._last_end = widen(self._last_end, ranks)
        if not operations or not len(operations["rank"]):
            return
        order = np.lexsort((operations["op"] != Op.OP_SEND, operations["start"], operations["rank"]))
        rank, op, start, end = (operations[name].take(order) for name in ("rank", "op", "start", "end"))
        first, count = runs(rank)
        seen, last = rank[first], first + count - 1

        change = (op == Op.OP_SEND).astype(np.int64) - (op == Op.OP_RECV)
        balance = change.cumsum()
        now, most, least = self._balance
        balance = balance + (now[seen] - (balance - change)[first]).repeat(count)
        now[seen] = balance[last]
        most[seen] = np.maximum(most[seen], np.maximum.reduceat(balance, first))
        least[seen] = np.minimum(least[seen], np.minimum.reduceat(balance, first))

        end_before = np.roll(end, 1)
        end_before[first] = self._last_end[seen]
        pauses = np.fmax.reduceat(start - end_before, first)
        self._longest_pause[seen], self._last_end[seen] = (
            np.fmax(self._longest_pause[seen], pauses),
            end[last],
        )

    def choose(self, active: Array, latest_start: Array) -> int:
        """Return an ordinary one of the suitable ranks: neither the earliest nor the latest."""
        ranks = self._first_stage(active)
        ranks = ranks[self._longest_pause[ranks] <= median(self._longest_pause[ranks], lower=True)]
        return int(ranks[latest_start[ranks].argsort(kind="stable")[(len(ranks) - 1) // 2]])

    def is_later_stage(self, rank: int, active: Array) -> bool:
        """Tell whether another rank runs much further ahead of its partners in a pipeline."""
        ahead = self._balance[1] - self._balance[2]
        return bool(max(_MARGIN * ahead[rank], _MARGIN) <= ahead[active].max())

    def pauses_alone(self, rank: int, active: Array, step_s: float) -> bool:
        """Tell whether a rank has paused for longer than a step, and for far longer than its like."""
        usual = float(median(self._longest_pause[self._first_stage(active)], lower=True))
        return bool(usual > 0 and self._longest_pause[rank] > np.fmax(_MARGIN * usual, step_s))

    def _first_stage(self, active: Array) -> Array:
        """Return the active ranks of a pipeline's first stage, or all of them if there is no pipeline."""
        ahead = self._balance[1] - self._balance[2]
        return np.flatnonzero(active & (ahead == ahead[active].max()))
