"""Jobs on the timed GPU that leak or fragment the real caching allocator, under one `up` that diagnoses."""

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from tests import timed_gpu
from tests.end_to_end.diagnosed.faulty_jobs import diagnosis_of
from tests.end_to_end.watching import Watched, with_probe
from tests.jobs import wait_until
from tests.servers import start_up

SCRIPT = Path(timed_gpu.__file__).parent / "jobs/wasteful.py"
STEP_S = 0.25


class Case(NamedTuple):
    fault: str
    # `run` or `plain`.
    start: str
    bytes_per_s: float
    ranks: int = 1

    @property
    def name(self):
        return f"{self.fault}_{self.start}"

    @property
    def line(self):
        """The number of the guilty line."""
        lines = enumerate(SCRIPT.read_text().splitlines(), 1)
        [number] = [number for number, line in lines if line.endswith(f"# the {self.fault}")]
        return number


class Outcome(NamedTuple):
    record: dict
    # In Unix seconds.
    onset_s: float
    steps: list


def diagnose(folder, cases, healthy_s=0):
    """Run the cases side by side, and return each one's outcome once all have been diagnosed."""
    gpus = timed_gpu.TimedGpus(folder, sum(case.ranks for case in cases))
    arguments = ("--only-tree", os.getpid(), "--diagnose-rule=*=memory_growth")
    with contextlib.ExitStack() as running:
        up = running.enter_context(start_up(folder, *arguments, **gpus.nvml.environment))
        jobs, first_gpu = {}, 0
        for case in cases:
            # A job is named after its script.
            (script := folder / f"{case.name}.py").symlink_to(SCRIPT)
            options = ("--step-s", STEP_S, "--fault", case.fault, "--bytes-per-s", case.bytes_per_s)
            options += ("--healthy-steps", round(healthy_s / STEP_S))
            prefix = with_probe(folder)[0] if case.start == "run" else ()
            job = timed_gpu.TimedJob(
                folder / case.name,
                script,
                *options,
                ranks=case.ranks,
                gpus=gpus,
                first_gpu=first_gpu,
                prefix=prefix,
            )
            jobs[case], first_gpu = running.enter_context(job), first_gpu + case.ranks
        return {case: _outcome(up, case, job) for case, job in jobs.items()}


def _outcome(up, case, job):
    job.wait_for_steps()
    [found] = wait_until(
        lambda: [each for each in up.api("jobs") if f"/{case.name}-" in each["name"]], "the job"
    )
    record = diagnosis_of(Watched(up, found["id"]), "memory_growth", pool="gpu")
    rank = case.ranks - 1
    return Outcome(record, float(re.search(r"onset_s=(\S+)", job.log(rank))[1]), job.steps(rank))
