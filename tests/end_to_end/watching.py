"""A real job under a real `rankwatch up`, and what the API says of it."""

import contextlib
import json

from tests.jobs import wait_until
from tests.servers import RANKWATCH, get

# Enough for the engine to know the job's own noise and pace.
HEALTHY_STEPS = 100


def with_probe(folder):
    """Return `prefixes` that start two ranks through `rankwatch run`, reporting to `start_up(folder)`."""
    return dict.fromkeys((0, 1), (*RANKWATCH, "run", "--data-dir", folder / "data", "--"))


class Watched:
    """One job's entries in the API of a service."""

    def __init__(self, service, job_id):
        self._service = service
        self.job_id = job_id

    def job(self):
        [job] = [each for each in self._service.api("jobs") if each["id"] == self.job_id]
        return job

    def anomalies(self, **parameters):
        return self._service.api("anomalies", job=self.job_id, **parameters)

    def revisions(self, anomaly_id):
        return get(f"{self._service.http}/api/v1/anomalies/{anomaly_id}/revisions").json()["revisions"]

    def wait(self, condition, what):
        try:
            return wait_until(condition, what, timeout_s=150)
        except TimeoutError as error:
            seen = json.dumps([self.job(), self.anomalies()], indent=1)
            raise AssertionError(f"{error}\n{seen}\n{self._service.log()}") from None

    def wait_for_steps(self, count=HEALTHY_STEPS):
        wanted = self.job()["steps"] + count
        self.wait(lambda: self.job()["steps"] >= wanted, f"{count} steps")

    def wait_for(self, kind, **fields):
        """Return the first anomaly of that kind once it has those fields."""

        def matching():
            return [each for each in self.anomalies(kind=kind) if fields.items() <= each.items()]

        return self.wait(matching, f"{kind} with {fields}")[0]

    def blamed(self):
        """Return every (kind, rank) that was ever named."""
        return {(each["kind"], rank) for each in self.anomalies() for rank in each["ranks"]}


def watch(service, job, script="train_ddp"):
    """Wait until the service measures the job that runs this script, on all its ranks."""
    job.wait_for_steps()

    def measured():
        return [
            each["id"]
            for each in service.api("jobs")
            if f"/{script}-" in each["name"]
            and each["steps"]
            and each["coverage"]["ranks_reporting"] == job.ranks
        ]

    with contextlib.suppress(TimeoutError):
        [job_id] = wait_until(measured, "the job")
        return Watched(service, job_id)
    raise AssertionError(f"The job was not measured: {service.api('jobs')}\n{service.log()}")
