"""The agent's flags for when it profiles a workload."""

from dataclasses import dataclass
from typing import Annotated

from edge_agent.captures.settings import CaptureSettings, ProfilingPolicy, ProfilingRule
from rankwatch._internal.captures.model import DEFAULT_TYPES, MAX_PAST_S, Mode, parse_types
from rankwatch.errors import RankwatchError
from rankwatch_cli.options.groups import options_in

_MB = 1_000_000
_DEFAULT_TYPES = ",".join(DEFAULT_TYPES)
_MAX_MINUTES = MAX_PAST_S // 60

_option = options_in("Profiling")


@dataclass(frozen=True)
class ProfilingOptions:
    """A pod's annotations override these flags, unless the flags say `off`."""

    profiling_mode: Annotated[
        Mode, _option("When to profile a job that no rule names.", case_sensitive=False)
    ] = Mode.ONDEMAND
    profiling_types: Annotated[str, _option("The types of periodic captures.", "LIST")] = _DEFAULT_TYPES
    profiling_rule: Annotated[
        list[str] | None,
        _option("PATTERN=MODE or PATTERN=MODE:TYPES, for jobs by name. May be repeated.", "RULE"),
    ] = None
    profiling_interval_minutes: Annotated[
        float, _option("The time between a job's periodic captures.", "MINUTES")
    ] = CaptureSettings.interval_s / 60
    stacks_minutes: Annotated[
        float, _option("How long the stacks of the continuous mode are kept.", "MINUTES")
    ] = CaptureSettings.keep_stacks_s / 60
    agent_captures_mb: Annotated[
        int, _option("Disk for captures that the console does not have yet.", "MB", min=1)
    ] = CaptureSettings.disk_bytes // _MB

    def settings(self) -> CaptureSettings:
        times = {
            "--profiling-interval-minutes": self.profiling_interval_minutes,
            "--stacks-minutes": self.stacks_minutes,
        }
        for flag, minutes in times.items():
            if not 0.1 <= minutes <= _MAX_MINUTES:
                raise RankwatchError(f"{flag} must be from 0.1 to {_MAX_MINUTES:,}.")
        types = tuple(parse_types(self.profiling_types, "--profiling-types"))
        return CaptureSettings(
            default=ProfilingPolicy(self.profiling_mode, types),
            rules=[ProfilingRule.parse(text, "--profiling-rule") for text in self.profiling_rule or ()],
            interval_s=60 * self.profiling_interval_minutes,
            keep_stacks_s=60 * self.stacks_minutes,
            disk_bytes=self.agent_captures_mb * _MB,
        )
