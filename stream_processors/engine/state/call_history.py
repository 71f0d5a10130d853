"""The latest operations of a job. They are only looked at once it has stalled."""

from collections import deque

import numpy as np

from rankwatch._internal.model.columns import Columns

# A few steps of most jobs. A row takes 40 bytes.
_ROWS_PER_MEMBERSHIP = 128
_MAX_ROWS = 500_000
# The ranks' rows of one collective may come in two evaluations.
_MIN_EVALUATIONS = 2
_COLUMNS = ("membership", "op", "seq", "size", "start")


class CallHistory:
    """Keeps references to the decoded operations, so that a healthy job pays for no copy."""

    def __init__(self) -> None:
        self._parts: deque[Columns] = deque()
        self._rows = 0

    def add(self, operations: Columns, memberships: int) -> None:
        if not operations:
            return
        parts = self._parts
        parts.append({name: operations[name] for name in _COLUMNS})
        self._rows += len(operations["op"])
        wanted = min(_ROWS_PER_MEMBERSHIP * memberships, _MAX_ROWS)
        while len(parts) > _MIN_EVALUATIONS and self._rows - len(parts[0]["op"]) >= wanted:
            self._rows -= len(parts.popleft()["op"])

    def rows(self) -> Columns:
        """Return membership, op, seq, size and start. Each has no rows if nothing was kept."""
        none = np.zeros(0, np.int64)
        return {name: np.concatenate([none, *(part[name] for part in self._parts)]) for name in _COLUMNS}
