"""The request statistics of one model server, from the live store or from a file of spans."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from rankwatch._internal.formatting import counted, percent
from rankwatch._internal.spans.tallies import MAX_STAGES, OTHER_STAGES, StageTally, Tally
from rankwatch.v1.services_pb2 import ServiceWindow, Waterfall

QUANTILES = {"p50_s": 0.5, "p90_s": 0.9, "p99_s": 0.99}
# Warn only if this share of spans is late or orphaned. Some are lost at every restart and at a file's ends.
_MIN_NOTED_RATIO = 0.05


class GpuUse(NamedTuple):
    """How much a service uses the GPUs that it holds."""

    utilization_ratio: float
    held_bytes: float | None
    # How long the GPU was observed.
    seconds: float


def add_up(service: str, windows: Iterable[ServiceWindow], step_ns: int) -> list[Tally]:
    """Return one tally for each period of `step_ns` that has windows. The windows must be sorted by time."""
    steps = itertools.groupby(windows, lambda window: window.start_utc_ns - window.start_utc_ns % step_ns)
    return [Tally.of(service, some, start_ns) for start_ns, some in steps]


def quantile_s(stage: StageTally, share: float) -> float:
    """Return a quantile of the stage's durations, or zero if it has none."""
    return stage.latencies.quantiles_s([share])[0] or 0.0


def figures(stage: StageTally, seconds: float) -> dict[str, Any]:
    """Return the figures that requests and stages both have."""
    return {
        "count": stage.count,
        "errors": stage.errors,
        "error_ratio": stage.errors / stage.count if stage.count else None,
        "rate_per_s": stage.count / seconds,
        **dict(zip(QUANTILES, stage.latencies.quantiles_s(list(QUANTILES.values())), strict=True)),
    }


@dataclass(frozen=True)
class ServiceProfile:
    name: str
    # Oldest first.
    windows: Sequence[ServiceWindow]
    step_ns: int
    slowest: Sequence[Waterfall]
    gpu: GpuUse | None = None
    # Rates are computed up to this time, if it is later than the last span.
    until_ns: int = 0

    @cached_property
    def total(self) -> Tally:
        return Tally.of(self.name, self.windows)

    @cached_property
    def steps(self) -> list[Tally]:
        """One tally for each period of `step_ns` that has requests."""
        return [step for step in add_up(self.name, self.windows, self.step_ns) if step.requests.count]

    def seconds(self, stage: StageTally) -> float:
        """Return the time span for a stage's rate. Requests are counted later, so their span differs."""
        stages = [stage] if stage is self.total.requests else list(self.total.stages.values())
        first_ns, last_ns = min(each.first_ns for each in stages), max(each.last_ns for each in stages)
        return max((max(last_ns, self.until_ns) - first_ns) / 1e9, 1.0)

    def document(self) -> dict[str, Any]:
        total, own_s = self.total, self.total.own_s

        def share(stage: StageTally) -> dict[str, Any]:
            ratio = stage.own_s / own_s if own_s else None
            return {"name": stage.name, "role": stage.role.value, "own_s": stage.own_s, "share_ratio": ratio}

        def described(stage: StageTally) -> dict[str, Any]:
            mean_s = stage.total_s / stage.count if stage.count else None
            more = {"mean_s": mean_s, "batch_size": stage.batch_size}
            return share(stage) | figures(stage, self.seconds(stage)) | more

        parts = total.parts
        return {
            "name": self.name,
            **figures(total.requests, self.seconds(total.requests)),
            "bottleneck": {"service": parts[0].service, **share(parts[0])} if own_s else None,
            "stages": [described(stage) for stage in parts if stage.service == self.name],
            "downstream": [{"service": s.service, **share(s)} for s in parts if s.service != self.name],
            "warnings": self._warnings(),
        }

    def _warnings(self) -> list[str]:
        total, warnings = self.total, []
        spans = max(sum(stage.count for stage in total.stages.values()), 1)
        if total.orphans >= _MIN_NOTED_RATIO * spans:
            warnings.append(
                f"The parent of {counted(total.orphans, 'span')} never came, so shares may be wrong. Look "
                "for spans that the SDK dropped, and for processes that sample on their own."
            )
        if total.late >= _MIN_NOTED_RATIO * spans:
            warnings.append(
                f"{percent(total.late / spans)} of the spans came over a minute late or from a clock that is "
                "off, and are counted at the time when they came."
            )
        if OTHER_STAGES in total.stages:
            warnings.append(
                f"There are too many span names (at most {MAX_STAGES} a service), and the rest are counted "
                f"as {OTHER_STAGES}. Put ids in attributes, not in names."
            )
        return warnings
