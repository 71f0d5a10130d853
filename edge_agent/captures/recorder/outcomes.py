"""The progress and the outcome of one process's capture."""

from dataclasses import dataclass

from edge_agent.captures.recorder.processes import ProcessRef
from edge_agent.probe.capture_wire import FAILED, OK, PARTIAL


@dataclass(frozen=True)
class Progress:
    """`phase` is `preparing`, `waiting`, `recording`, `saving` or `done`."""

    process: ProcessRef
    phase: str
    done_ratio: float


@dataclass(frozen=True)
class TypeOutcome:
    """`state` is `ok`, `partial`, `failed`, or `skipped` where the type does not apply to the process."""

    type: str
    state: str
    message: str = ""
    # File names within the process's folder.
    files: tuple[str, ...] = ()


@dataclass(frozen=True)
class Outcome:
    """The two times cover the period in which the process may have been slowed, in the gateway's UTC."""

    process: ProcessRef
    types: tuple[TypeOutcome, ...]
    steps: int = 0
    start_utc_ns: int = 0
    end_utc_ns: int = 0
    # The number of the last collective before the first step: equal on ranks that recorded the same steps.
    first_collective: int | None = None
    message: str = ""

    @property
    def state(self) -> str:
        """`failed` if there is no file at all, and `partial` if anything that applies is missing."""
        if not any(each.files for each in self.types):
            return FAILED
        return PARTIAL if any(each.state in (PARTIAL, FAILED) for each in self.types) else OK
