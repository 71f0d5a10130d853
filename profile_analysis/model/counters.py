"""Summaries of a capture's device counters, network counters and collectives."""

from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np

from profile_analysis.model.series import MetricSeries
from profile_analysis.support.rank_from_path import owner_label
from rankwatch._internal.formatting import duration_us, percent, precise_size


@dataclass(frozen=True)
class Traffic:
    """One rank's calls of one operation in one group. Times are None if no call's end was recorded."""

    file: Path
    rank: int
    group: str
    op: str
    count: int
    bytes: int
    total_us: float | None
    median_us: float | None
    max_us: float | None

    @staticmethod
    def of(file: Path, rank: int, group: str, op: str, calls: list[tuple[int, float | None]]) -> "Traffic":
        lengths = [length_s * 1e6 for _, length_s in calls if length_s is not None]
        total, middle, longest = (sum(lengths), median(lengths), max(lengths)) if lengths else (None,) * 3
        return Traffic(file, rank, group, op, len(calls), sum(b for b, _ in calls), total, middle, longest)


@dataclass(frozen=True)
class CounterSummary:
    """The minimum, mean and maximum of one time series."""

    file: Path
    rank: int | None
    name: str
    label: str
    count: int
    min: float
    mean: float
    max: float

    @property
    def owner(self) -> str:
        return owner_label(self.file)

    def format_value(self, value: float) -> str:
        """Format a value in the unit that the counter's name ends with."""
        name = self.name
        if name.endswith("_bytes_per_s"):
            return f"{precise_size(value)}/s"
        if name.endswith("_s") and not name.endswith("_per_s"):
            return duration_us(value * 1e6)
        by_unit = {"bytes": precise_size(value), "ratio": percent(value), "hz": f"{value / 1e6:,.0f} MHz"}
        return by_unit.get(name.rpartition("_")[2], f"{value:.4g}")


def counters_of(series: list[MetricSeries]) -> list[CounterSummary]:
    summaries = []
    for one in series:
        values = one.values[np.isfinite(one.values)]
        if one.path and one.time_ns is not None and len(values):
            figures = float(values.min()), float(values.mean()), float(values.max())
            summaries.append(CounterSummary(one.path, one.rank, one.name, one.label, len(values), *figures))
    return summaries
