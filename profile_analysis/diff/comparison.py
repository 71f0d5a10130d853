"""What changed between runs: the JSON document of `rankwatch diff`."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from profile_analysis.diff.request_changes import (
    largest_changes,
    request_change,
    request_figures,
    stage_changes,
)
from profile_analysis.diff.runs import RunSummary, read_run
from profile_analysis.diff.significance import MIN_STEPS, shift
from profile_analysis.export.document import TOP, Document, json_document
from profile_analysis.model.frames import Stack
from profile_analysis.readers.inputs import ProgressCallback
from rankwatch._internal.formatting import duration_us, percent, precise_size
from rankwatch._internal.model.columns import Array
from rankwatch.errors import RankwatchError

FORMAT_VERSION = 1
# A kernel or operator is listed only if its change is at least this share of a step.
_MIN_PART_RATIO = 0.01
# With a few hundred samples, a function's share is uncertain by about this much.
_MIN_SAMPLE_CHANGE_RATIO = 0.05
# The least growth that fails a comparison. A host's peak may be a few bytes, which any change would double.
_MIN_GROWTH_BYTES = 1 << 20


class Figure(NamedTuple):
    title: str
    show: Callable[[Any], str]


FIGURES = {
    "step_median_us": Figure("Median step", duration_us),
    "step_p99_us": Figure("p99 step", duration_us),
    "steps_per_s": Figure("Steps/s", "{:,.2f}".format),
    "batch_size": Figure("Batch", str),
    "samples_per_s": Figure("Samples/s", "{:,.1f}".format),
    "request_median_us": Figure("Median request", duration_us),
    "request_p99_us": Figure("p99 request", duration_us),
    "requests_per_s": Figure("Requests/s", "{:,.1f}".format),
    "request_error_ratio": Figure("Failed", "{:.1%}".format),
    "request_batch_size": Figure("Mean batch", "{:.1f}".format),
    "utilization_ratio": Figure("Utilisation", percent),
    "peak_bytes": Figure("Peak memory", precise_size),
}
VERDICTS = {
    "slower": "steps are slower",
    "faster": "steps are faster",
    "noise": "no change beyond noise",
    "unproven": "too few steps to tell change from noise",
}


def compare(
    paths: Sequence[Path], fail_over_ratio: float | None = None, on_progress: ProgressCallback | None = None
) -> Document:
    """Compare each later path with the first. `passed` is false if one regressed by more than the limit."""
    base, *others = runs = [read_run(path, on_progress) for path in paths]
    labels = _labels(paths)
    warnings = [warning for run in runs for warning in run.warnings]
    changes = [
        {"label": label} | _change(base, run, fail_over_ratio, warnings)
        for label, run in zip(labels[1:], others, strict=True)
    ]
    return json_document(
        {
            "format_version": FORMAT_VERSION,
            "profiles": [{"label": label} | _figures(run) for label, run in zip(labels, runs, strict=True)],
            "changes": changes,
            "fail_over_ratio": fail_over_ratio,
            "passed": not any(change["failures"] for change in changes),
            "warnings": list(dict.fromkeys(warnings)),
        }
    )


def _labels(paths: Sequence[Path]) -> list[str]:
    """Return the paths without the folders that they share."""
    whole = [path.absolute() for path in paths]
    shared = Path(os.path.commonpath([path.parent for path in whole]))
    return [str(path.relative_to(shared)) for path in whole]


def _figures(run: RunSummary) -> Document:
    median_us, p99_us = np.quantile(run.step_us, [0.5, 0.99]) if len(run.step_us) else (None, None)
    steps_per_s = 1e6 / run.step_us.mean() if run.step_us.any() else None
    return {
        "path": run.path,
        "steps": len(run.step_us),
        "step_median_us": median_us,
        "step_p99_us": p99_us,
        "steps_per_s": steps_per_s,
        "batch_size": run.batch_size,
        "samples_per_s": steps_per_s * run.batch_size if steps_per_s and run.batch_size else None,
        **request_figures(run.served),
        "utilization_ratio": run.utilization_ratio,
        "peak_bytes": run.peak_bytes,
    }


def _ratio(base: float | None, new: float | None) -> float | None:
    return new / base - 1 if base and new is not None else None


def _change(base: RunSummary, new: RunSummary, limit: float | None, warnings: list[str]) -> Document:
    before, after = _figures(base), _figures(new)
    ratios = {key: _ratio(before[key], after[key]) for key in FIGURES}
    step_ratio, peak_ratio = ratios["step_median_us"], ratios["peak_bytes"]
    timed, sampled = step_ratio is not None, base.functions and new.functions
    # Shares of samples can be shown, but cannot be checked against a regression limit.
    if not (timed or peak_ratio is not None or (base.served and new.served) or (sampled and limit is None)):
        raise RankwatchError(
            f"{base.path} and {new.path} have neither steps nor memory in common: compare traces with "
            "traces, snapshots with snapshots, or requests with requests"
        )
    if timed and base.has_steps != new.has_steps:
        split, whole = (base, new) if base.has_steps else (new, base)
        raise RankwatchError(
            f"{split.path} has steps and {whole.path} has none, so their times cannot be compared: record "
            "both with a schedule, and call the profiler's step()"
        )
    if timed and base.on_gpu != new.on_gpu:
        warnings.append(f"Only one of {base.path} and {new.path} has GPU events.")
    if ratios["batch_size"]:
        warnings.append("The batch sizes differ: samples a second say more than the time of a step.")
    verdict, failures = None, []
    if step_ratio is not None:
        real = shift(base.step_us, new.step_us).real
        verdict = "noise" if not real else "slower" if step_ratio > 0 else "faster"
        if real is None:
            verdict = "unproven"
            warnings.append(
                f"With fewer than {MIN_STEPS} steps on a side, noise cannot be told from change, and the "
                "gate trusts the figures: profile more steps."
            )
        if limit is not None and step_ratio > limit and real is not False:
            failures.append(f"The median step takes {step_ratio:.1%} longer.")
        elif limit is not None and step_ratio > limit:
            warnings.append(
                f"The median step of {new.path} is {step_ratio:.1%} longer, which is within its noise: "
                "profile more steps, or on a quieter machine."
            )
    has_grown = (new.peak_bytes or 0) - (base.peak_bytes or 0) >= _MIN_GROWTH_BYTES
    if has_grown and limit is not None and peak_ratio is not None and peak_ratio > limit:
        failures.append(f"Peak memory is {peak_ratio:.1%} higher.")
    request_verdict = None
    if base.served and new.served:
        request_verdict, more = request_change(base.served, new.served, ratios, limit, warnings)
        failures += more
    kernels = _parts(base, new, base.kernels, new.kernels) if timed else []
    operators = base.kernel_operators | new.kernel_operators
    return {
        "verdict": verdict,
        "request_verdict": request_verdict,
        "change_ratios": ratios,
        "stages": stage_changes(base.served, new.served) if base.served and new.served else [],
        "kernels": [part | {"operator": operators.get(part["name"])} for part in kernels],
        "operators": _parts(base, new, base.operators, new.operators) if timed else [],
        "memory": _memory(base.peak_by_stack, new.peak_by_stack) if peak_ratio is not None else [],
        "functions": _functions(base.functions, new.functions) if sampled else [],
        "failures": failures,
    }


def _parts(
    base: RunSummary, new: RunSummary, before: dict[str, Array], after: dict[str, Array]
) -> list[Document]:
    """Return the names whose time in a step changed by more than noise, the largest change first."""
    least_us = _MIN_PART_RATIO * float(np.median(base.step_us))
    parts: list[Document] = []
    for name in before | after:
        old, now = before.get(name, np.zeros(len(base.step_us))), after.get(name, np.zeros(len(new.step_us)))
        if max(old.max(), now.max()) < least_us:
            continue
        change_us, real = shift(old, now)
        if abs(change_us) >= least_us and real is not False:
            figures = {"base_us": np.median(old), "new_us": np.median(now), "change_us": change_us}
            parts.append({"name": name} | figures)
    return largest_changes(parts, "change_us")


def _memory(before: dict[Stack, int], after: dict[Stack, int]) -> list[Document]:
    """Compare memory by stack, without line numbers and folders, which edits and checkouts change."""
    totals: dict[object, Document] = {}
    for side, holdings in (("new_bytes", after), ("base_bytes", before)):
        for stack, size_bytes in holdings.items():
            key = tuple((frame.file.rpartition("/")[2], frame.function) for frame in stack)
            totals.setdefault(key, {"base_bytes": 0, "new_bytes": 0, "stack": stack})[side] += size_bytes
    rows = [row | {"change_bytes": row["new_bytes"] - row["base_bytes"]} for row in totals.values()]
    return largest_changes([row for row in rows if row["change_bytes"]], "change_bytes")


def _functions(before: dict[str, float], after: dict[str, float]) -> list[Document]:
    changes = {name: after.get(name, 0) - before.get(name, 0) for name in before | after}
    return [
        {"name": name, "base_ratio": before.get(name, 0), "new_ratio": after.get(name, 0)}
        for name in sorted(changes, key=lambda name: -abs(changes[name]))[:TOP]
        if abs(changes[name]) >= _MIN_SAMPLE_CHANGE_RATIO
    ]
