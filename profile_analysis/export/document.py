"""An analysis as the JSON document of `rankwatch analyze --json`."""

import math
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from profile_analysis.analysis import Analysis
from profile_analysis.cross_rank.stack_groups import StackGroup, conclusion, in_reading_order
from profile_analysis.model.frames import StackFrame
from profile_analysis.model.memory import Burst, Holding, Pool
from profile_analysis.model.samples import SampledStack, Samples
from profile_analysis.model.series import GRAD_NORM, LOSS
from profile_analysis.per_rank.rank import RankProfile
from rankwatch._internal.io.text import encodable
from rankwatch.anomalies import to_dict

FORMAT_VERSION = 1
# Rows of each ranked list: kernels, operators, stacks, bursts, functions.
TOP = 25

Document = dict[str, Any]


def json_document(document: Document) -> Document:
    """Return the document in plain JSON values: no NumPy types, no NaN, no digits from rounding errors."""
    return {str(key): _json_value(value) for key, value in document.items()}


def _json_value(value: Any) -> Any:
    if isinstance(value, StackFrame):
        return value._asdict()
    if isinstance(value, dict):
        return json_document(value)
    if isinstance(value, list | tuple):
        return [_json_value(item) for item in value]
    if isinstance(value, float | np.floating):
        return float(f"{value:.10g}") if math.isfinite(value) else None
    if isinstance(value, Path):
        return encodable(str(value))
    return value.item() if isinstance(value, np.generic) else value


def analysis_document(analysis: Analysis) -> Document:
    clocks = [
        {"node": clock.node, "offset_s": clock.offset_s, "drift_ppm": clock.drift_ppm}
        | {"error_s": clock.error_s if clock.HasField("error_s") else None}
        for cohort in analysis.cohorts
        for clock in cohort.clocks
    ]
    return json_document(
        {
            "format_version": FORMAT_VERSION,
            "ranks": [_rank(profile) for profile in analysis.profiles],
            "memory": [_pool(pool) for pool in analysis.pools],
            "cpu": [_samples(samples) for samples in analysis.samples],
            "stack_groups": [_group(*each) for each in in_reading_order(analysis.stack_groups)],
            "stack_conclusion": conclusion(analysis.stack_groups) if analysis.stack_groups else None,
            "services": [service.document() for service in analysis.services],
            "counters": [asdict(counter) for counter in analysis.counters],
            "collectives": [asdict(traffic) for traffic in analysis.traffic],
            "findings": [asdict(finding) for finding in analysis.findings],
            "anomalies": [to_dict(anomaly) for anomaly in analysis.anomalies],
            "clocks": clocks,
            "warnings": analysis.refusals + analysis.warnings,
        }
    )


def _rank(profile: RankProfile) -> Document:
    trace, activity = profile.trace, profile.activity
    idle_us = profile.idle_us_by_cause(activity.gpu_busy.hull())
    return {
        "file": trace.path,
        "rank": trace.rank,
        "gpu": trace.gpu_name if activity.on_gpu else None,
        "gpu_span_us": activity.gpu_span_us,
        "idle_us": activity.idle_us,
        "compute_us": activity.compute.total,
        "comm_us": activity.comm.total,
        "comm_overlapped_pct": activity.comm_overlapped_pct,
        "copies": [_in_bytes(asdict(copies)) for copies in activity.copies],
        "idle_causes": [{"cause": cause, "idle_us": us} for cause, us in idle_us.items()],
        "longest_gaps": [asdict(gap) for gap in profile.gaps],
        "top_kernels": [asdict(kernel) for kernel in profile.kernels[:TOP]],
        "top_operators": [asdict(operator) for operator in profile.operators[:TOP]],
        "malloc_bursts": _bursts(profile.bursts),
        "step_source": profile.steps.source,
        "steps": steps_document(profile),
    }


def steps_document(profile: RankProfile) -> list[Document]:
    steps, scalars = profile.steps, profile.scalars
    columns = steps.number, steps.duration, steps.compute_us, steps.comm_us
    rows = zip(*(column.tolist() for column in columns), scalars[LOSS], scalars[GRAD_NORM], strict=True)
    keys = "step", "duration_us", "compute_us", "comm_us", "loss", "grad_norm"
    documents = [dict(zip(keys, row, strict=True), outlier=False) for row in rows]
    for row, outlier in profile.outliers.items():
        documents[row] |= asdict(outlier) | {"outlier": True}
    return documents


def _in_bytes(fields: Document) -> Document:
    return {"bytes" if key == "size_bytes" else key: value for key, value in fields.items()}


def _bursts(bursts: tuple[Burst, ...]) -> list[Document]:
    return [_in_bytes(burst._asdict()) for burst in bursts[:TOP]]


def _holdings(holdings: list[Holding]) -> list[Document]:
    return [{"bytes": one.size_bytes, "count": one.blocks, "stack": one.stack} for one in holdings[:TOP]]


def _pool(pool: Pool) -> Document:
    return {
        "file": pool.path,
        "rank": pool.rank,
        "device": pool.device,
        "reserved_bytes": pool.reserved_bytes,
        "allocated_bytes": pool.allocated_bytes,
        "peak_allocated_bytes": pool.peak_bytes,
        "largest_inactive_block_bytes": pool.largest_inactive_block_bytes,
        "growth": _holdings(pool.growth),
        "at_peak": _holdings(pool.at_peak),
        "malloc_bursts": _bursts(pool.bursts),
    }


def _by_function(stacks: dict[SampledStack, float]) -> defaultdict[str, float]:
    totals: defaultdict[str, float] = defaultdict(float)
    for stack, seconds in stacks.items():
        totals[stack.frames[-1]] += seconds
    return totals


def top_functions(samples: Samples) -> list[Document]:
    """Return the functions that work most. Idle threads have the most samples, so they come last."""
    own, held = _by_function(samples.seconds), _by_function(samples.gil_seconds or {})
    working = _by_function(samples.working_seconds)
    return [
        {
            "name": name,
            "self_s": own[name],
            "working_s": working[name],
            "gil_s": None if samples.gil_seconds is None else held[name],
        }
        for name in sorted(own, key=lambda name: (-working[name], -own[name]))[:TOP]
    ]


def _samples(samples: Samples) -> Document:
    return {
        "file": samples.path,
        "rank": samples.rank,
        "sampled_s": samples.total_s,
        "gil_ratio": samples.gil_ratio,
        "top_functions": top_functions(samples),
        "workers": [
            {"pid": each.worker_pid, "sampled_s": each.total_s, "top_functions": top_functions(each)}
            for each in samples.workers
        ],
    }


def _group(group: StackGroup, stands_apart: bool) -> Document:
    return {
        "summary": group.sentence(),
        "count": len(group.members),
        "ranks": group.ranks,
        "processes": [member for member in group.members if isinstance(member, str)],
        "stands_apart": stands_apart,
        "waits_for": group.position.wait,
        "stack": group.position.stack,
        "worker_stack": group.position.worker_stack,
    }
