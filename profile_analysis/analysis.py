"""The entry point of `rankwatch analyze`: reads files and runs every analysis on them."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from profile_analysis.cross_rank.alignment import form_cohorts
from profile_analysis.cross_rank.stack_groups import StackGroup, group_dumps
from profile_analysis.findings import compute, host, memory, ranks, steps
from profile_analysis.findings.finding import Finding, ranked
from profile_analysis.findings.python import loader_wait, sampled_findings
from profile_analysis.findings.serving import service_findings
from profile_analysis.model.counters import Traffic, counters_of
from profile_analysis.model.samples import Samples
from profile_analysis.model.series import GPU_UTILIZATION, MetricSeries
from profile_analysis.model.services import GpuUse
from profile_analysis.model.trace import Trace
from profile_analysis.per_rank.rank import RankProfile
from profile_analysis.readers.inputs import Inputs, ProgressCallback, read_inputs
from rankwatch._internal.formatting import counted
from rankwatch.anomalies import Anomaly


class Analysis:
    """The results for a set of files. `refusals` has the error of each file that could not be read."""

    def __init__(self, inputs: Inputs) -> None:
        self.profiles = profiles_of(inputs)
        self.samples = inputs.samples
        self.pools = inputs.pools + [pool for profile in self.profiles for pool in profile.pools]
        self.counters = counters_of(inputs.of(MetricSeries))
        self.traffic = inputs.of(Traffic)
        self.refusals = inputs.refusals
        self.warnings = inputs.warnings + _missing_data(self.profiles, self.samples)
        self.cohorts = form_cohorts(self.profiles, self.warnings)
        self.requests = inputs.joined_requests()
        self.warnings += self.requests.warnings
        self.services = self.requests.services(_gpu_use(inputs, self.profiles)) if self.requests.paths else []
        self.findings = ranked(self._findings())

    def _findings(self) -> list[Finding]:
        profile_rules = host.RULES + compute.RULES + steps.RULES
        found = [each for profile in self.profiles for rule in profile_rules for each in rule(profile)]
        found += [each for cohort in self.cohorts for rule in ranks.RULES for each in rule(cohort)]
        found += [each for pool in self.pools for rule in memory.RULES for each in rule(pool)]
        # A trace is the better source for loader waits: it has their exact time, and shows an idle GPU.
        traced = {profile.trace.path.parent for profile in self.profiles if profile.stacks.spans}
        for samples in self.samples:
            found += sampled_findings(samples)
            if samples.path.parent not in traced:
                found += loader_wait(samples)
        for service in self.services if self.requests.judged else []:
            found += [replace(each, files=self.requests.paths) for each in service_findings(service)]
        return found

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
        """A dump shows where threads are, not what takes time, so a lack of findings proves nothing."""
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
    return Analysis(read_inputs(paths, on_progress))


def _missing_data(profiles: list[RankProfile], recordings: list[Samples]) -> list[str]:
    """Return a warning for each kind of data that some of the files lack."""
    lacking: dict[str, list[Path]] = {}
    for profile in profiles:
        for missing in profile.missing_data():
            lacking.setdefault(missing, []).append(profile.trace.path)
    warnings = []
    for missing, (first, *others) in lacking.items():
        subject = f"{first} and {counted(len(others), 'other trace')} have" if others else f"{first} has"
        warnings.append(f"{subject} {missing}.")
    return warnings + [
        f"{samples.path} holds only stacks that held the GIL. To measure the GIL's share of the time, record "
        "again with `py-spy record --idle --threads`, and use the same file name without `gil`."
        for samples in recordings
        if samples.gil_only
    ]


def _gpu_use(inputs: Inputs, profiles: list[RankProfile]) -> GpuUse | None:
    """Return how busy the GPU was, from the kernels in the traces or else from samples of the GPU."""
    timed = [s for s in inputs.of(MetricSeries) if s.time_ns is not None and np.isfinite(s.values).any()]
    held = max((float(np.nanmax(s.values)) for s in timed if s.name == "gpu_memory_used_bytes"), default=None)
    if traced := [profile for profile in profiles if profile.activity.on_gpu]:
        spans_us = [profile.trace.extent.total for profile in traced]
        busy_us = sum(profile.activity.gpu_busy.total for profile in traced)
        return GpuUse(busy_us / max(sum(spans_us), 1), held, max(spans_us) / 1e6)
    if loads := [series for series in timed if series.name == GPU_UTILIZATION]:
        # A log of a whole node includes the GPUs of other jobs, so assume that the service has the busiest.
        load = max(loads, key=lambda series: float(np.nanmean(series.values)))
        return GpuUse(float(np.nanmean(load.values)), held, float(np.ptp(np.asarray(load.time_ns))) / 1e9)
    return None
