"""Where a check runs: a real GPU that all ranks share or timed GPUs, with a `rankwatch up` to watch them."""

import contextlib
import itertools
import json
import os
import statistics
from functools import cached_property

from tests.end_to_end.watching import Watched
from tests.gpu_checks.events import Journal, RankEvents
from tests.jobs import wait_until
from tests.servers import RANKWATCH, rankwatch, start_up
from tests.timed_gpu import SharedGpuJob, TimedGpus, TimedJob

MAX_RANKS = 4
# About 3 GB for each rank, and gradients that cross a loopback socket in some tens of milliseconds.
_SMALL_MODEL = "--width", 2048, "--layers", 4, "--step-s", 0.2
# The checks are about what is seen, and need not sit out the waits that guard against false alarms.
_THRESHOLDS = "hang_after_s = 5\n"


def note(text):
    """Put a line in the run's summary."""
    print(f"\nnote: {text}", flush=True)


def step_s(job, last=5):
    return statistics.median(step.duration_ms for step in job.steps(0)[-last:]) / 1000


class Rig(contextlib.ExitStack):
    def __init__(self, folder, real):
        super().__init__()
        self.folder = folder
        self.real = real
        self.gpus = None if real else TimedGpus(folder, MAX_RANKS)
        # For rankwatch's own processes.
        self.environment = {} if real else self.gpus.nvml.environment
        self._numbers = itertools.count(1)

    def job(self, layout, *arguments, ranks=2, run=None):
        """Start a job. `run` holds the flags of a `rankwatch run` to start it under."""
        folder = self.folder / f"{next(self._numbers)}-{layout}"
        prefix = () if run is None else (*RANKWATCH, "run", "--data-dir", self.folder / "data", *run, "--")
        arguments = folder, layout, *_SMALL_MODEL, *arguments
        if self.real:
            return SharedGpuJob(*arguments, ranks=ranks, prefix=prefix)
        return TimedJob(*arguments, ranks=ranks, prefix=prefix, gpus=self.gpus)

    def rankwatch(self, *arguments):
        """Run a command that must succeed, and return its JSON."""
        done = rankwatch(*arguments, "--json", **self.environment)
        (self.folder / f"{next(self._numbers)}-{arguments[0]}.log").write_text(done.stdout + done.stderr)
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout)

    @cached_property
    def service(self):
        thresholds = self.folder / "thresholds.toml"
        thresholds.write_text(_THRESHOLDS)
        flags = "--only-tree", os.getpid(), "--thresholds", thresholds
        service = self.enter_context(start_up(self.folder, *flags, **self.environment)).ready()
        self._journal = Journal(self.folder / "data", self.folder)
        self.callback(self._save, service)
        return service

    def _save(self, service):
        self._journal.batches()
        for route in ("jobs", "anomalies"):
            (self.folder / f"{route}.json").write_text(json.dumps(service.api(route), indent=1))

    def watch(self, job):
        """Wait until the agent follows the job, and return its API entries and each rank's events."""
        service = self.service
        job.wait_for_steps(2)
        ranks = [RankEvents(self._journal, job.pid(rank)) for rank in range(job.ranks)]

        def followed():
            return all(each.batches() and not each.batches()[-1][0].partial for each in ranks)

        wait_until(followed, "the agent to follow every rank")
        job_id = ranks[0].batches()[-1][0].job.id
        wait_until(lambda: any(each["id"] == job_id for each in service.api("jobs")), "the job to be listed")
        for each in ranks:
            each.forget()
        return Watched(service, job_id), ranks
