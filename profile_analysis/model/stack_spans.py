"""Python stacks over time, which a capture stores in a separate file beside the trace."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from profile_analysis.model.frames import Stack
from profile_analysis.model.waits import surely_waits
from rankwatch._internal.model.columns import Array


@dataclass(frozen=True)
class StackSpans:
    """One thread's stacks. Each row is a span with an unchanged stack. Rows are sorted and may have gaps."""

    path: Path
    pid: int
    # The thread's id in the trace, or 0 if it is unknown.
    tid: int
    name: str
    is_main: bool
    is_worker: bool
    stacks: list[Stack]
    # Unix time.
    start_ns: Array
    end_ns: Array
    # Indexes into `stacks`.
    stack: Array
    # The share of the span in which the thread ran or was ready to. NaN where that is not known.
    running_ratio: Array
    # True if the span is a traced call. The ends of a sampled span can be wrong by one sampling period.
    is_exact: Array

    def rows(self, chosen: Array) -> "StackSpans":
        return replace(self, **{column: getattr(self, column)[chosen] for column in _COLUMNS})

    def within(self, start_ns: int, end_ns: int) -> "StackSpans":
        cut = replace(self, start_ns=self.start_ns.clip(start_ns), end_ns=self.end_ns.clip(max=end_ns))
        return cut.rows(cut.end_ns > cut.start_ns)

    def with_calls(self, calls: "StackSpans") -> "StackSpans":
        """Return the spans with traced calls in place of samples, for the time when calls were traced."""
        parts = (
            self.within(0, calls.start_ns[0]),
            replace(calls, stack=calls.stack + len(self.stacks)),
            self.within(calls.end_ns[-1], 2**62),
        )
        columns: dict[str, Any] = {c: np.concatenate([getattr(part, c) for part in parts]) for c in _COLUMNS}
        return replace(self, stacks=self.stacks + calls.stacks, **columns)

    @property
    def is_waiting(self) -> Array:
        used, inverse = np.unique(self.stack, return_inverse=True)
        by_frames = np.array([surely_waits(self.stacks[number]) for number in used.tolist()], bool)
        return np.asarray(by_frames[inverse] | (self.running_ratio < 0.5))


_COLUMNS = ("start_ns", "end_ns", "stack", "running_ratio", "is_exact")
