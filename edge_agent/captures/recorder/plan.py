"""The plan of a capture: what to record, for how long, and the time limits."""

from collections.abc import Sequence
from dataclasses import dataclass

from rankwatch._internal.captures.model import MAX_SECONDS, MAX_STEPS, CaptureType
from rankwatch.errors import RankwatchError

TYPES = tuple(each.value for each in CaptureType)
DEFAULT_SECONDS = 5.0

# How long the probe may take to start or answer. A rank may be in a long collective, or its node overloaded.
ANSWER_S = 12.0
# How long to wait for a sign of training. Without one, the process is recorded for a fixed time.
FIRST_STEP_S = 10.0
# How long to wait for a whole step after that sign.
WHOLE_STEP_S = 120.0
# How long to wait for other nodes to propose a start.
AGREE_S = 20.0
# How long the job may take to write a large trace and send it.
_SAVE_S = 90.0
_MAX_START_DELAY_S = 60


@dataclass(frozen=True)
class Plan:
    """If both `steps` and `seconds` are given, the capture ends at the first limit that it reaches."""

    types: Sequence[str]
    steps: int = 0
    seconds: float = 0
    # C and C++ frames too, for which py-spy has to pause the process.
    native: bool = False
    # For each process.
    max_bytes: int = 512 << 20
    # If false, only a probe that is already in the job is used.
    may_attach: bool = True
    # How far in the future the start is, so that the order reaches every rank in time.
    start_delay_s: float = 0.5
    # The command that would work with privileges.
    remedy: str = ""
    # The most events in a trace, or 0 for the probe's default.
    max_events: int = 0
    # Also record every Python call in the trace.
    python_calls: bool = False

    def __post_init__(self) -> None:
        if unknown := [each for each in self.types if each not in TYPES]:
            raise RankwatchError(f"There is no type {unknown[0]!r}. They are: {', '.join(TYPES)}.")
        if not self.types:
            raise RankwatchError(f"Name at least one type of: {', '.join(TYPES)}.")
        if not 0 <= self.steps <= MAX_STEPS:
            raise RankwatchError(f"A capture takes 1 to {MAX_STEPS:,} steps, not {self.steps:,}.")
        if not 0 <= self.seconds <= MAX_SECONDS:
            raise RankwatchError(f"A capture takes up to {MAX_SECONDS} seconds, not {self.seconds:g}.")
        if self.max_bytes <= 0 or not 0 <= self.start_delay_s <= _MAX_START_DELAY_S:
            raise RankwatchError(
                f"A capture needs room for its files, and starts within {_MAX_START_DELAY_S} s."
            )
        object.__setattr__(self, "types", tuple(dict.fromkeys(self.types)))

    def span_s(self, by_steps: bool) -> float:
        """Return the length of a window, or its maximum length if the capture counts steps."""
        return self.seconds or (MAX_SECONDS if by_steps else DEFAULT_SECONDS)

    def running_s(self, by_steps: bool, windows: int) -> float:
        """Return the maximum time from the agreed start until all files have arrived."""
        return windows * (self.span_s(by_steps) + WHOLE_STEP_S * by_steps) + _SAVE_S

    def limit_s(self, windows: int) -> float:
        """Return the maximum time for the whole capture."""
        preparing_s = 2 * ANSWER_S + WHOLE_STEP_S * bool(self.steps)
        return preparing_s + AGREE_S + self.start_delay_s + self.running_s(bool(self.steps), windows)
