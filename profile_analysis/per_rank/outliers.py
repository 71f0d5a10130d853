"""Steps that stand out, and what they did differently from a typical one."""

import math
from dataclasses import dataclass

import numpy as np

from profile_analysis.per_rank.steps import TraceSteps
from rankwatch._internal.model.columns import Array

# With fewer steps, the median is not a reliable typical value.
_MIN_STEPS = 4
# Standard deviations above the median. Step times have a long tail, so three would flag healthy runs.
_SIGMAS = 6
# However steady the other steps are, an outlier must exceed the median by this share of a step.
_MIN_EXCESS_RATIO = 0.25
# A loss or gradient norm must also rise by this share of its neighbours' level.
_MIN_RISE_RATIO = 0.5
# The local level of a falling loss is the median over this many steps on either side.
_NEIGHBOURS = 4
_DIFFERENCES = 5
# A kernel or operator that adds less than this share of the step does not explain an outlier.
_MIN_DIFFERENCE_RATIO = 0.02
_MAD_TO_SIGMA = 1.4826


@dataclass(frozen=True)
class Difference:
    name: str
    # `gpu` or `host`.
    where: str
    time_us: float
    typical_us: float


@dataclass(frozen=True)
class Outlier:
    # Any of `slow`, `comm_spike`, `loss_spike`, `loss_not_finite`, `grad_norm_spike`, `grad_norm_not_finite`.
    reasons: list[str]
    differences: list[Difference]


def _robust_std(values: Array) -> float:
    """Estimate the standard deviation from the median absolute deviation, which ignores outliers."""
    return _MAD_TO_SIGMA * float(np.median(np.abs(values - np.median(values))))


def find_outliers(steps: TraceSteps, scalars: dict[str, list[float | None]]) -> dict[int, Outlier]:
    """Return the outliers by their row in `steps`."""
    flags = {}
    if len(steps) >= _MIN_STEPS:
        least = _MIN_EXCESS_RATIO * float(np.median(steps.duration))
        for reason, times in (("slow", steps.duration), ("comm_spike", steps.comm_us)):
            flags[reason] = times - np.median(times) > max(_SIGMAS * _robust_std(times), least)
    for name, values in scalars.items():
        flags[f"{name}_not_finite"] = np.array([v is not None and not math.isfinite(v) for v in values], bool)
        flags[f"{name}_spike"] = _spikes(np.array(values, float))
    rows = np.flatnonzero(np.any(list(flags.values()), axis=0)).tolist()
    if not rows:
        return {}
    costs_by_side = {"gpu": steps.kernel_costs, "host": steps.host_costs}
    tables = [(where, costs, np.median(costs.time_us, axis=0)) for where, costs in costs_by_side.items()]
    outliers = {}
    for row in rows:
        differences = [
            Difference(costs.names[column], where, float(costs.time_us[row, column]), float(typical[column]))
            for where, costs, typical in tables
            for column in np.argsort(typical - costs.time_us[row])[:_DIFFERENCES]
            if costs.time_us[row, column] - typical[column] > _MIN_DIFFERENCE_RATIO * steps.duration[row]
        ]
        differences.sort(key=lambda difference: difference.typical_us - difference.time_us)
        reasons = [reason for reason, flag in flags.items() if flag[row]]
        outliers[row] = Outlier(reasons, differences[:_DIFFERENCES])
    return outliers


def _spikes(values: Array) -> Array:
    rows = np.flatnonzero(np.isfinite(values))
    spikes = np.zeros(len(values), bool)
    if len(rows) < _MIN_STEPS:
        return spikes
    known = values[rows]
    padded = np.pad(known, _NEIGHBOURS, "reflect")
    level = np.median(np.lib.stride_tricks.sliding_window_view(padded, 2 * _NEIGHBOURS + 1), axis=1)
    least = np.maximum(_SIGMAS * _robust_std(np.diff(known)) / math.sqrt(2), _MIN_RISE_RATIO * np.abs(level))
    # A spike must also exceed earlier values, or the first steps of a steep descent would count.
    spikes[rows] = (known - level > least) & (known - np.minimum.accumulate(known) > least)
    return spikes
