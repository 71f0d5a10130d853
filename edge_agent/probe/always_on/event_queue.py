"""The queue that carries events from the job's threads to the probe's thread. A deque needs no lock."""

from __future__ import annotations

from collections import deque

from .. import wire

# The limits of one report: 118 KB of rows and 12 KB of marks. Further events are dropped and counted.
MAX_ROWS = 2800
MAX_MARKS = 512


class EventQueue:
    """Operations and marks that have not been reported yet."""

    def __init__(self) -> None:
        self._rows: deque[bytes] = deque()
        self._marks: deque[tuple[int, int]] = deque()
        self.dropped = 0

    def operation(
        self, group: int, timing: int, op: int, number: int, start: int, end: int, peer: int, size: int
    ) -> None:
        if len(self._rows) < MAX_ROWS:
            self._rows.append(wire.ROW.pack(group, timing, op, number, start, end, peer, size))
        else:
            self.dropped += 1

    def mark(self, mark: int, time_ns: int) -> None:
        if len(self._marks) < MAX_MARKS:
            self._marks.append((mark, time_ns))
        else:
            self.dropped += 1

    def take(self) -> tuple[list[bytes], list[tuple[int, int]]]:
        """Remove and return the rows and marks."""
        rows = [self._rows.popleft() for _ in range(len(self._rows))]
        marks = [self._marks.popleft() for _ in range(len(self._marks))]
        return rows, marks
