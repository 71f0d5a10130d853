"""When a partition saves a checkpoint."""

import time

# Limits the work that is repeated after a crash. The urgent interval applies once an incident opens or ends.
_INTERVAL_S = 10.0
_URGENT_INTERVAL_S = 1.0
_LONGEST_INTERVAL_S = 60.0
# A large state is saved less often, so that a dozen partitions spend 3% of a core on it.
_COST_RATIO = 0.0025


class CheckpointSchedule:
    """No checkpoint is due until something has changed."""

    def __init__(self) -> None:
        self._saved_s = time.monotonic()
        self._interval_s = _INTERVAL_S
        self._changed = self._urgent = False

    def changed(self, *, urgent: bool = False) -> None:
        """Note that the last checkpoint is out of date."""
        self._changed = True
        self._urgent |= urgent

    def is_due(self, *, final: bool) -> bool:
        interval_s = self._interval_s * (_URGENT_INTERVAL_S / _INTERVAL_S if self._urgent else 1)
        return self._changed and (final or time.monotonic() >= self._saved_s + interval_s)

    def saved(self, cost_s: float) -> None:
        """Note a checkpoint, and the CPU time that making it took."""
        self._saved_s = time.monotonic()
        self._interval_s = min(max(_INTERVAL_S, cost_s / _COST_RATIO), _LONGEST_INTERVAL_S)
        self._changed = self._urgent = False
