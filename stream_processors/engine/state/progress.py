"""Each membership's progress in its group, and whether any has just moved."""

import numpy as np

from rankwatch._internal.model.columns import Array, Columns
from stream_processors.engine.support.arrays import widen


class ProgressTable:
    """Arrays by membership, with the meanings of the `Progress` message."""

    def __init__(self) -> None:
        self._numbers = np.zeros((3, 0), np.int64)
        self.device_queue = np.zeros(0, np.uint8)
        # In job time.
        self.reported = np.zeros(0)
        self.moved = False

    @property
    def entered(self) -> Array:
        return np.asarray(self._numbers[0])

    @property
    def completed(self) -> Array:
        return np.asarray(self._numbers[1])

    @property
    def awaited_peer(self) -> Array:
        return np.asarray(self._numbers[2])

    def update(self, progress: Columns, memberships: int, now: float) -> None:
        self._numbers = widen(self._numbers, memberships, -1)
        self.reported = widen(self.reported, memberships, -np.inf)
        self.device_queue = widen(self.device_queue, memberships, 0)
        self.moved = False
        if progress:
            membership = progress["membership"]
            known = np.isfinite(self.reported.take(membership))
            for numbers, name in zip(self._numbers, ("entered", "completed", "awaited_peer"), strict=True):
                before = numbers.take(membership)
                changed = (before != progress[name]) & known
                if name == "completed":
                    # The probe looks this up only after a rank has stalled. A first value is not progress.
                    changed &= (before >= 0) & (progress[name] >= 0)
                self.moved = self.moved or bool(np.count_nonzero(changed))
                numbers[membership] = progress[name]
            self.device_queue[membership] = progress["device_queue"]
            self.reported[membership] = now
