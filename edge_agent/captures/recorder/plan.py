"""What to record, for how long, and the limits on that."""

from collections.abc import Sequence
from dataclasses import dataclass

from rankwatch._internal.captures.model import MAX_SECONDS, MAX_STEPS, CaptureType
from rankwatch.errors import RankwatchError

TYPES = tuple(each.value for each in CaptureType)
DEFAULT_SECONDS = 5.0

# For the probe to start or to answer: a rank may be in a long collective, or its machine overloaded.
ANSWER_S = 12.0
# For the first sign of training. A process that shows none is recorded by the clock.
FIRST_STEP_S = 10.0
# For a whole step to be seen, once there is such a sign.
WHOLE_STEP_S = 120.0
# For other nodes to name their start.
AGREE_S = 20.0
# For the job to write a large trace and send it.
_SAVE_S = 90.0
_MAX_LEAD_S = 60


@dataclass(frozen=True)
class Plan:
    """With both `steps` and `seconds`, whichever ends first."""

    types: Sequence[str]
    steps: int = 0
    seconds: float = 0
    # C and C++ frames too, for which py-spy has to pause the process.
    native: bool = False
    # For each process.
    max_bytes: int = 512 << 20
    # Otherwise only a probe that is there already is used.
    may_attach: bool = True
    # How far ahead the start lies, for the order to reach every rank.
    lead_s: float = 0.5
    # The command that would work with privileges.
    remedy: str = ""
    # The budget of a trace, or 0 for the probe's own.
    max_events: int = 0
    # With a trace, every call of Python too.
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
        if self.max_bytes <= 0 or not 0 <= self.lead_s <= _MAX_LEAD_S:
            raise RankwatchError(f"A capture needs room for its files, and starts within {_MAX_LEAD_S} s.")
        object.__setattr__(self, "types", tuple(dict.fromkeys(self.types)))

    def span_s(self, by_steps: bool) -> float:
        """Return the length of a window, or by steps the most that it may have."""
        return self.seconds or (MAX_SECONDS if by_steps else DEFAULT_SECONDS)

    def running_s(self, by_steps: bool, windows: int) -> float:
        """Return the most time from the agreed start until the files are in."""
        return windows * (self.span_s(by_steps) + WHOLE_STEP_S * by_steps) + _SAVE_S

    def limit_s(self, windows: int) -> float:
        """Return the most time that recording it can take."""
        preparing_s = 2 * ANSWER_S + WHOLE_STEP_S * bool(self.steps)
        return preparing_s + AGREE_S + self.lead_s + self.running_s(bool(self.steps), windows)
