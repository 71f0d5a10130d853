"""Tracks each job's GPU use from the agents' readings, for the service that has the job's name."""

import time
from collections import deque
from collections.abc import Callable, Collection, Sequence

import numpy as np

from profile_analysis.model.services import GpuUse
from rankwatch.v1.summary_pb2 import Summary
from sinks.base import Result

_WATCHED_NS = 15 * 60 * 10**9
# Loading a model, or a lull between requests, leaves a GPU idle for a few minutes.
_MIN_WATCHED_NS = 10 * 60 * 10**9


def is_named(job: str, name: str) -> bool:
    """Return whether a job has this name. The job `team/chat-x2k9q` matches the pod `chat-5d8f-x2k9q`."""
    title = job.rpartition("/")[2]
    stem, _, suffix = title.rpartition("-")
    return name in (job, title) or bool(stem and name.startswith(f"{stem}-") and name.endswith(suffix))


def is_replica(job: str, name: str) -> bool:
    """Return whether a job is one run of a program, or one pod of a Deployment, of that name."""
    return job.rpartition("/")[2].rpartition("-")[0] == name


class GpuWatch:
    """A sink that remembers, for each job, a mean over its ranks every 10 s."""

    def __init__(self, clock: Callable[[], int] = time.time_ns) -> None:
        self._clock = clock
        # By the job's name and id: the time, the utilisation, and the memory that a rank holds.
        self._jobs: dict[tuple[str, str], deque[tuple[int, float, float]]] = {}

    async def write(self, results: Sequence[Result]) -> None:
        oldest_ns = self._clock() - _WATCHED_NS
        for result in results:
            if isinstance(result, Summary) and result.time_utc_ns > oldest_ns:
                self._note(result, oldest_ns)

    def _note(self, summary: Summary, oldest_ns: int) -> None:
        def mean(name: str) -> float:
            values = np.array(figures[name].values if name in figures else ())
            return float(np.nanmean(values)) if np.isfinite(values).any() else np.nan

        figures, key = summary.ranks.figures, (summary.ranks.job_name, summary.ranks.job_id)
        if np.isnan(utilization := mean("gpu_utilization_ratio")):
            return
        if key not in self._jobs:
            self._jobs = {job: kept for job, kept in self._jobs.items() if kept[-1][0] > oldest_ns}
        readings = self._jobs.setdefault(key, deque())
        if not readings or summary.time_utc_ns > readings[-1][0]:
            readings.append((summary.time_utc_ns, utilization, mean("gpu_memory_bytes")))
        while readings[0][0] <= oldest_ns:
            readings.popleft()

    def use(self, names: Collection[str]) -> GpuUse | None:
        """Return the GPU use of the jobs with any of these names, or None if watched too briefly."""
        oldest_ns = self._clock() - _WATCHED_NS
        rows = [
            row
            for (job, _), readings in self._jobs.items()
            if any(is_named(job, name) or is_replica(job, name) for name in names)
            for row in readings
            if row[0] > oldest_ns
        ]
        times, utilization, held = np.array(rows).reshape(-1, 3).T
        if not rows or np.ptp(times) < _MIN_WATCHED_NS:
            return None
        held_bytes = float(np.nanmean(held)) if np.isfinite(held).any() else None
        return GpuUse(float(utilization.mean()), held_bytes, float(np.ptp(times)) / 1e9)
