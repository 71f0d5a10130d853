"""The detectors' thresholds, and the TOML file that overrides them for all jobs or for some."""

import difflib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from rankwatch._internal.io.text import read_toml
from rankwatch.anomalies import Kind, Severity
from rankwatch.errors import RankwatchError

OFF = "off"


def _setting(default: float, why: str, *, least: float = 0.0) -> Any:
    return field(default=default, metadata={"why": why, "least": least})


@dataclass(frozen=True)
class Thresholds:
    """Copy each setting's reason into `docs/reference/thresholds.md`. A test checks that they match."""

    interval_s: float = _setting(
        1.0, "Event time between evaluations. Agents send once a second, so less gains nothing.", least=0.01
    )
    calm_interval_s: float = _setting(
        10.0,
        "The same for a quiet job in an overloaded partition. With this, 1,000 small jobs fit in one core.",
    )
    lateness_s: float = _setting(
        3.0,
        "How late a batch may be and still be evaluated with its peers. It covers a tick and a reconnect.",
    )
    silent_after_s: float = _setting(
        10.0, "A node with no batch for this long is silent. An agent restarts in less time."
    )
    lost_after_s: float = _setting(
        300.0, "With no evidence for this long, an incident is resolved as `data_lost` and a job forgotten."
    )
    resolve_after_s: float = _setting(5.0, "How long recovery must last, so a short pause resolves nothing.")
    reopen_within_s: float = _setting(900.0, "A fault that returns within this time keeps its id.")
    update_every_s: float = _setting(60.0, "An open incident's figures are published this often.")

    straggler_excess_ratio: float = _setting(
        0.04, "Least excess of own time over peers. Healthy GPUs differ by less, and a 5% fault is above it."
    )
    straggler_share_ratio: float = _setting(
        0.25,
        "Least share of its steps in which a rank is slow. Logging and saving make rank 0 slow in fewer.",
    )
    straggler_evidence_nats: float = _setting(
        18.0, "Log evidence needed to blame a rank. Noise alone reaches it in under e^-18 of a job's steps."
    )
    straggler_persist_s: float = _setting(
        4.0, "A rank must be slow for this long. Hosts have hiccups of a second or two."
    )
    stage_excess_ratio: float = _setting(
        0.2, "Least excess of a pipeline stage. The one that computes the loss is often a tenth heavier."
    )
    uneven_cost_ratio: float = _setting(
        0.25, "Share of a step lost to a different rank each step. Noise alone costs a large job up to 0.2."
    )
    slowdown_ratio: float = _setting(
        0.15, "Least rise of step time over the job's own past. Shared storage and networks move it by 0.1."
    )
    slowdown_persist_s: float = _setting(
        30.0,
        "How long a slowdown, an imbalance or a slow transfer must last. Saving a model is shorter.",
    )
    network_transfer_ratio: float = _setting(
        1.5, "Least transfer time over the group's own past. Losing one of two links doubles it.", least=1.0
    )
    network_cost_ratio: float = _setting(0.08, "Least share of a step that slower transfers must cost.")
    hang_after_s: float = _setting(
        15.0, "A stall is a hang after this long if a rank is stopped, gone, stuck or absent and idle."
    )
    hang_idle_after_s: float = _setting(
        60.0, "The wait when all ranks wait for data. If all are idle for no known reason, 1.5 times this."
    )
    hang_busy_after_s: float = _setting(
        180.0, "The wait when the absent rank may be saving the model. NCCL gives up after 600 s."
    )
    hang_working_after_s: float = _setting(
        1800.0, "The wait when the absent rank moves data or uses its GPU. Gloo gives up after this long."
    )
    crash_recovered_after_s: float = _setting(
        120.0, "A job that runs this long after a restart has recovered. Most restart loops fail sooner."
    )
    crash_restart_within_s: float = _setting(
        600.0, "How long a crash stays open if its job is gone. Kubernetes may wait 300 s before a restart."
    )
    memory_growth_ratio: float = _setting(
        0.03, "Least rise of the memory floor over six time buckets. Real steady jobs stay below it."
    )
    memory_fast_growth_ratio: float = _setting(
        0.1, "The same for 10 s buckets, in which caches and allocators move more."
    )
    gpu_growth_bytes: float = _setting(8e6, "Least rise on a GPU: a few of the allocator's small blocks.")
    host_growth_bytes: float = _setting(
        32e6, "Least rise on the host, where Python's and malloc's arenas grow slowly."
    )
    memory_headroom_ratio: float = _setting(
        0.02, "Share of a GPU's or container's memory that must stay free. One long batch can take that much."
    )
    loss_not_finite_s: float = _setting(
        5.0, "How long the loss must be NaN or infinite. A job gets over a skipped batch or step sooner."
    )
    loss_spike_ratio: float = _setting(
        3.0,
        "Least loss over the top of the job's recent past. A loss scale that grows doubles it.",
        least=1.0,
    )
    loss_spike_rise: float = _setting(
        0.1, "Least rise, in the loss's own unit. A loss near zero changes many times over by chance."
    )
    loss_spike_persist_s: float = _setting(8.0, "How long a spike must stay. A few hard batches pass sooner.")

    warning_cost_ratio: float = _setting(0.03, "Share of step time lost from which severity is `warning`.")
    critical_cost_ratio: float = _setting(0.25, "Share of step time lost from which it is `critical`.")
    warning_oom_s: float = _setting(
        7 * 86400.0, "Running out of memory within this time, the length of a long run, is a `warning`."
    )
    critical_oom_s: float = _setting(3600.0, "Within this time it is `critical`: someone must act now.")

    # A fixed severity for a kind of anomaly, or `off`.
    severity: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ThresholdPolicy:
    """Thresholds for every job, and overrides for those whose name matches a pattern."""

    defaults: Thresholds = field(default_factory=Thresholds)
    overrides: tuple[tuple[str, Mapping[str, Any]], ...] = ()

    def for_job(self, name: str) -> Thresholds:
        """Apply every matching override, later ones over earlier ones."""
        thresholds = self.defaults
        for pattern, values in self.overrides:
            if fnmatchcase(name, pattern):
                thresholds = _apply(thresholds, values)
        return thresholds


def _apply(thresholds: Thresholds, values: Mapping[str, Any]) -> Thresholds:
    severity = {**thresholds.severity, **values.get("severity", {})}
    return replace(thresholds, **{**values, "severity": severity})


def load_policy(path: Path | None) -> ThresholdPolicy:
    """Read a thresholds file. Without a path, return the defaults."""
    if path is None:
        return ThresholdPolicy()
    document = read_toml(path, "the thresholds file")
    jobs = document.pop("job", [])
    if not isinstance(jobs, list) or not all(isinstance(job, dict) for job in jobs):
        raise RankwatchError(f"{path}: write each job's overrides under [[job]], with double brackets.")
    overrides = []
    for number, job in enumerate(jobs, 1):
        where = f"[[job]] number {number}"
        if not isinstance(pattern := job.pop("match", None), str):
            raise RankwatchError(f'{path}: {where} needs a pattern, as in match = "team-a/*".')
        overrides.append((pattern, _checked(job, f"{path}, {where}")))
    return ThresholdPolicy(_apply(Thresholds(), _checked(document, str(path))), tuple(overrides))


def _checked(values: dict[str, Any], where: str) -> dict[str, Any]:
    known = {setting.name: setting for setting in fields(Thresholds)}
    for name, value in values.items():
        if name not in known:
            near = difflib.get_close_matches(name, known, 1)
            hint = f"Did you mean {near[0]}?" if near else "docs/reference/thresholds.md lists them."
            raise RankwatchError(f"{where}: there is no setting {name!r}. {hint}")
        if name == "severity":
            _check_severities(value, where)
            continue
        least = known[name].metadata["least"]
        if type(value) not in (int, float) or not least <= value < math.inf:
            raise RankwatchError(f"{where}: {name} must be a number of at least {least:g}, not {value!r}.")
    return values


def _check_severities(value: object, where: str) -> None:
    if not isinstance(value, dict):
        raise RankwatchError(f'{where}: severity is set by kind, as in severity.imbalance = "off".')
    for kind, severity in value.items():
        if kind not in list(Kind):
            raise RankwatchError(f"{where}: there is no kind {kind!r}. The kinds are {', '.join(Kind)}.")
        if severity not in [*Severity, OFF]:
            choices = ", ".join([*Severity, OFF])
            raise RankwatchError(f"{where}: severity.{kind} must be one of {choices}, not {severity!r}.")
