"""A CUDA and NCCL job on timed GPUs, a `rankwatch up` that is started after it, and faults to plant."""

import os
import time
from contextlib import contextmanager, suppress
from statistics import median
from typing import NamedTuple

from tests.end_to_end.watching import Watched
from tests.jobs import wait_until
from tests.servers import RANKWATCH, start_up
from tests.timed_gpu import TimedJob

# Not the first or the last rank, which jobs treat apart.
CULPRIT = 2
# What a user does: nothing, `up --diagnose`, or `run --device-timing`.
OUTSIDE, DIAGNOSE, DEVICE_TIMING = MODES = "outside", "diagnose", "device-timing"


class Verdict(NamedTuple):
    """An anomaly, or None, and how long after the fault it was there."""

    record: dict | None
    after_s: float
    after_steps: int


class WatchedGpuJob(Watched):
    """`ranks` is the running job itself."""

    def __init__(self, service, job_id, ranks):
        super().__init__(service, job_id)
        self.ranks = ranks
        self.http = service.http

    def named(self):
        """Return each (kind, rank) that any revision has blamed."""
        return {
            (revision["kind"], rank)
            for anomaly in self.anomalies()
            for revision in self.revisions(anomaly["id"])
            for rank in revision["ranks"]
        }

    def step_time_error(self):
        """Return by what share the reported step time differs from the job's own."""
        true_s = median(step.duration_ms for step in self.ranks.steps(0)[-16:]) / 1000
        return (self.job()["step_time_s"] or 0) / true_s - 1

    def verdict(self, kind, ranks=None, timeout_s=150):
        """Wait for an open anomaly of that kind, with those culprits if any are given."""
        since_s, steps = time.monotonic(), len(self.ranks.steps(0))

        def found():
            return [
                each for each in self.anomalies(kind=kind, state="open") if ranks in (None, each["ranks"])
            ]

        record = None
        with suppress(TimeoutError):
            [record, *_] = wait_until(found, kind, timeout_s)
        return Verdict(record, time.monotonic() - since_s, len(self.ranks.steps(0)) - steps)

    def recovers(self, timeout_s=150):
        """Wait until no anomaly is open, and tell whether that came."""
        with suppress(TimeoutError):
            return wait_until(lambda: not self.anomalies(state="open"), "recovery", timeout_s)
        return False

    def wait_for_timing(self, timing, timeout_s=150):
        with suppress(TimeoutError):
            return wait_until(lambda: self.job()["coverage"]["timing"] == timing, timing, timeout_s)
        return False


@contextmanager
def started(folder, layout, mode, *arguments, **options):
    """Yield a job that has begun to step."""
    prefix = (*RANKWATCH, "run", "--data-dir", folder / "data", "--device-timing", "--")
    with TimedJob(
        folder, layout, *arguments, prefix=prefix if mode == DEVICE_TIMING else (), **options
    ) as job:
        job.wait_for_steps(3)
        yield job


@contextmanager
def watched(folder, job, mode):
    """Start `rankwatch up`, and yield the job once all its ranks report."""
    flags = ["--diagnose"] * (mode == DIAGNOSE)
    with start_up(folder, "--only-tree", os.getpid(), *flags, **job.agent_environment) as up:

        def found():
            return [each["id"] for each in up.api("jobs") if each["coverage"]["ranks_reporting"] == job.ranks]

        [job_id] = wait_until(found, "the job")
        yield WatchedGpuJob(up, job_id, job)
