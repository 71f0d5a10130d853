"""From files to findings: the entry point of `rankwatch analyze`."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from profile_analysis.cross_rank.alignment import Cohort, form_cohorts
from profile_analysis.cross_rank.stack_groups import StackGroup, group_dumps
from profile_analysis.findings import compute, host, memory, ranks, steps
from profile_analysis.findings.finding import Finding, ranked
from profile_analysis.findings.python import loader_wait, sampled_findings
from profile_analysis.findings.serving import service_findings
from profile_analysis.model.counters import CounterSummary, Traffic, counters_of
from profile_analysis.model.memory import Pool
from profile_analysis.model.samples import Samples
from profile_analysis.model.series import GPU_UTILIZATION, MetricSeries
from profile_analysis.model.services import GpuUse, ServiceProfile
from profile_analysis.model.trace import Trace
from profile_analysis.per_rank.rank import RankProfile
from profile_analysis.readers.inputs import Inputs, ProgressCallback, read_inputs
from profile_analysis.readers.otlp import Requests
from rankwatch._internal.formatting import counted
from rankwatch.anomalies import Anomaly


@dataclass(frozen=True)
class Analysis:
    # By rank, then by file.
    profiles: list[RankProfile]
    cohorts: list[Cohort]
    # Those of snapshots, then those of traces.
    pools: list[Pool]
    samples: list[Samples]
    requests: Requests
    services: list[ServiceProfile]
    findings: list[Finding]
    warnings: list[str]
    # Why each file that should have been read was not.
    refusals: list[str]
    counters: list[CounterSummary]
    traffic: list[Traffic]

    @property
    def files(self) -> list[Path]:
        paths = [profile.trace.path for profile in self.profiles] + [one.path for one in self.pools]
        paths += [*(one.path for one in self.samples), *self.requests.paths]
        return list(dict.fromkeys(paths or [one.file for one in self.counters]))

    @cached_property
    def stack_groups(self) -> list[StackGroup]:
        return group_dumps(self.samples)

    @property
    def has_only_dumps(self) -> bool:
        """A dump shows where threads are and not what takes time, so having no findings says nothing."""
        return self.files == [samples.path for samples in self.samples if samples.instant]

    @property
    def anomalies(self) -> list[Anomaly]:
        return [anomaly for cohort in self.cohorts for anomaly in cohort.anomalies]


def profiles_of(inputs: Inputs) -> list[RankProfile]:
    traces = sorted(inputs.of(Trace), key=lambda trace: (trace.rank is None, trace.rank or 0, trace.path))
    series = inputs.of(MetricSeries)
    return [RankProfile(trace, series, inputs.spans_beside(trace.path)) for trace in traces]


def analyze(paths: Iterable[Path], on_progress: ProgressCallback | None = None) -> Analysis:
    """Analyse files and folders together. Raises `RankwatchError` if none of them can be read."""
    inputs = read_inputs(paths, on_progress)
    profiles, warnings = profiles_of(inputs), inputs.warnings
    lacking: dict[str, list[Path]] = {}
    for profile in profiles:
        for lack in profile.gaps_in_the_record():
            lacking.setdefault(lack, []).append(profile.trace.path)
    for lack, (first, *others) in lacking.items():
        warnings.append(
            f"{first} and {counted(len(others), 'other trace')} have {lack}."
            if others
            else f"{first} has {lack}."
        )
    warnings += [
        f"{samples.path} holds only stacks that held the GIL; for its share of the time, add a recording "
        "made with --idle --threads under the same name without `gil`."
        for samples in inputs.samples
        if samples.gil_only
    ]
    cohorts = form_cohorts(profiles, warnings)
    pools = inputs.pools + [pool for profile in profiles for pool in profile.pools]
    findings = [
        f for profile in profiles for rule in host.RULES + compute.RULES + steps.RULES for f in rule(profile)
    ]
    findings += [finding for cohort in cohorts for rule in ranks.RULES for finding in rule(cohort)]
    findings += [finding for pool in pools for rule in memory.RULES for finding in rule(pool)]
    # A trace has the loader's exact time, and whether a GPU stood idle for it.
    traced = {profile.trace.path.parent for profile in profiles if profile.stacks.spans}
    for samples in inputs.samples:
        findings += sampled_findings(samples) + (
            [] if samples.path.parent in traced else loader_wait(samples)
        )
    requests = inputs.joined_requests()
    warnings += requests.warnings
    services = requests.services(_gpu_use(inputs, profiles)) if requests.paths else []
    if requests.judged:
        found = (finding for service in services for finding in service_findings(service))
        findings += [replace(finding, files=requests.paths) for finding in found]
    return Analysis(
        profiles,
        cohorts,
        pools,
        inputs.samples,
        requests,
        services,
        ranked(findings),
        warnings,
        inputs.refusals,
        counters_of(inputs.of(MetricSeries)),
        inputs.of(Traffic),
    )


def _gpu_use(inputs: Inputs, profiles: list[RankProfile]) -> GpuUse | None:
    """From the kernels of the traces, or else from samples of the GPU."""

    def sampled(name: str) -> list[MetricSeries]:
        return [
            s
            for s in inputs.of(MetricSeries)
            if s.name == name and s.time_ns is not None and np.isfinite(s.values).any()
        ]

    held = max((float(np.nanmax(series.values)) for series in sampled("gpu_memory_used_bytes")), default=None)
    if traced := [profile for profile in profiles if profile.activity.on_gpu]:
        spans_us = [profile.trace.extent.total for profile in traced]
        busy_us = sum(profile.activity.gpu_busy.total for profile in traced)
        return GpuUse(busy_us / max(sum(spans_us), 1), held, max(spans_us) / 1e6)
    if loads := sampled(GPU_UTILIZATION):
        # A log of a whole node has GPUs that others hold, so the busiest stands for the service's.
        load = max(loads, key=lambda series: float(np.nanmean(series.values)))
        return GpuUse(float(np.nanmean(load.values)), held, float(np.ptp(np.asarray(load.time_ns))) / 1e9)
    return None
