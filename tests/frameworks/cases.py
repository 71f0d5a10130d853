"""Plants faults in a Trainer or Lightning job under `up --diagnose`, and waits for their diagnoses."""

import contextlib
import os
import time
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from tests.end_to_end.watching import watch, with_probe
from tests.jobs import FRAMEWORKS, Job
from tests.servers import start_up

WORKLOAD = Path(__file__).with_name("workload.py")


class Case(NamedTuple):
    fault: str
    rank: int | str
    kind: str

    @property
    def line(self):
        """The guilty line of workload.py."""
        lines = enumerate(WORKLOAD.read_text().splitlines(), 1)
        [number] = [number for number, line in lines if line.endswith(f"# Fault: {self.fault}")]
        return number

    def is_named_by(self, record):
        location = record.get("diagnosis", {}).get("location", {})
        return (location.get("file"), location.get("line")) == (str(WORKLOAD), self.line)


# The two stragglers are different ranks, so that in one job each is an anomaly of its own.
CASES = {
    "slow_collate": Case("slow_collate", 1, "straggler"),
    "slow_main": Case("slow_main", 0, "straggler"),
    "stuck_worker": Case("stuck_worker", 1, "hang"),
    "leak_one": Case("leak", 1, "memory_growth"),
    "leak_all": Case("leak", "all", "memory_growth"),
}


class Outcome(NamedTuple):
    record: dict
    # From the fault to the anomaly's `detected_at`, and from there until the API had the diagnosis.
    detection_s: float
    diagnosis_s: float


class DiagnosedJob:
    def __init__(self, up, job):
        self.up, self.job, self.watched = up, job, None
        self._planted_s = {}

    def plant(self, case):
        """Switch this fault alone on, and return since when it is."""
        self.job.plant(f"{case.fault} {case.rank}")
        return self._planted_s.setdefault(case, time.time())

    def diagnose(self, case):
        """Plant a fault, and return once an anomaly of its kind and rank has a verdict."""
        planted_s = self.plant(case)

        def concluded():
            for record in self.watched.anomalies(kind=case.kind):
                diagnosis = record.get("diagnosis", {})
                # A straggler that showed nothing is sampled again at once.
                again = case.kind == "straggler" and diagnosis.get("attempt") == 1
                if (
                    case.rank in ("all", *record["ranks"])
                    and diagnosis.get("state") in ("done", "failed", *["inconclusive"] * (not again))
                    and _seconds(diagnosis["updated_at"]) > planted_s
                ):
                    return record
            return None

        record = self.watched.wait(concluded, f"the diagnosis of {case}")
        detected_s = _seconds(record["detected_at"])
        return Outcome(record, detected_s - planted_s, time.time() - detected_s)

    def recover(self):
        self.job.plant()
        self.watched.wait(lambda: not self.watched.anomalies(state="open"), "the job to recover")


def _seconds(timestamp):
    return datetime.fromisoformat(timestamp).timestamp()


@contextlib.contextmanager
def diagnosed_job(folder, framework, *flags, probe=True, from_the_start=None):
    """Yield once the job has made healthy steps, or its first with a fault. `flags` are for `up`."""
    script, prefixes = FRAMEWORKS[framework], with_probe(folder) if probe else None
    with (
        start_up(folder, "--only-tree", os.getpid(), "--node", "here", *flags) as up,
        Job(folder / "job", "--log-every", 5, script=script, switched=True, prefixes=prefixes) as job,
    ):
        diagnosed = DiagnosedJob(up, job)
        if from_the_start:
            diagnosed.plant(from_the_start)
        diagnosed.watched = watch(up, job, script.stem)
        diagnosed.watched.wait_for_steps(0 if from_the_start else 50)
        yield diagnosed
