"""The agent's profiling settings: which workloads are profiled, when, and within which limits."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from edge_agent.collector import Rank
from edge_agent.kubernetes.annotations import Profiling
from rankwatch._internal.captures.model import DEFAULT_TYPES, CaptureType, Mode, parse_types
from rankwatch.errors import RankwatchError


class ProfilingPolicy(NamedTuple):
    """A workload's mode, and the types of its periodic captures."""

    mode: Mode = Mode.ONDEMAND
    types: tuple[CaptureType, ...] = DEFAULT_TYPES


OFF = ProfilingPolicy(Mode.OFF)


class ProfilingRule(NamedTuple):
    """The policy of jobs whose name matches a shell pattern."""

    pattern: str
    mode: Mode
    types: tuple[CaptureType, ...] = ()

    @classmethod
    def parse(cls, text: str, flag: str) -> "ProfilingRule":
        """Read `PATTERN=MODE` or `PATTERN=MODE:TYPES`."""
        pattern, _, policy = text.rpartition("=")
        mode, colon, types = policy.strip().lower().partition(":")
        if not pattern.strip() or mode not in set(Mode):
            raise RankwatchError(
                f"{flag} takes PATTERN=MODE or PATTERN=MODE:TYPES, and is {text!r}. "
                f"The modes are {', '.join(Mode)}."
            )
        return cls(pattern.strip(), Mode(mode), tuple(parse_types(types, flag)) if colon else ())


@dataclass(frozen=True)
class CaptureSettings:
    """The agent's flags for profiling."""

    default: ProfilingPolicy = ProfilingPolicy()  # noqa: RUF009
    rules: Sequence[ProfilingRule] = ()
    # Capturing ten steps every half hour has no measurable cost for a job.
    interval_s: float = 1800.0
    # Long enough for someone who was paged to look at what led up to it.
    keep_stacks_s: float = 1800.0
    # Room for eight ranks that each write the largest allowed capture.
    disk_bytes: int = 4_000_000_000

    def policy(self, rank: Rank, pod: Profiling) -> ProfilingPolicy:
        """Pod annotations override the first matching rule, unless the agent's flags say `off`."""
        rule = next((rule for rule in self.rules if fnmatchcase(rank.job.name, rule.pattern)), None)
        mode, types = (rule.mode, rule.types or self.default.types) if rule else self.default
        if mode == Mode.OFF or pod.enabled is False:
            return OFF
        if pod.mode:
            mode = Mode(pod.mode)
        elif pod.enabled and mode == Mode.ONDEMAND:
            mode = Mode.CONTINUOUS
        return ProfilingPolicy(mode, tuple(map(CaptureType, pod.types)) or types)
