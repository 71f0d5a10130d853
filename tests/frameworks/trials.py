"""Starts a framework's job under a running `rankwatch up`, and follows what the API says of it."""

import contextlib
import threading
import time
from typing import NamedTuple

from tests.frameworks.launchers import LaunchedJob
from tests.jobs import wait_until
from tests.servers import RANKWATCH, get

_POLL_S = 0.5
# From a job's first steps until the API lists it. It covers the agent's search and the engine's summaries.
_LISTED_WITHIN_S = 30
# Ray needs a minute on two cores that are busy.
_START_S = 400
# A start keeps all cores busy, so jobs that run go before it. Those whose pace is judged also go before jobs
# that exit or restart.
_RUNNING_WEIGHT, _TIMED_WEIGHT = 8, 64


class Report(NamedTuple):
    """A revision of an anomaly, and when the API first gave it."""

    record: dict
    seen_s: float


class Trial:
    """A running job, and the jobs that the API has made of it. There should be exactly one."""

    def __init__(self, up, job, job_ids):
        self.up, self.job, self.job_ids = up, job, job_ids
        # By anomaly id.
        self._latest = {}

    def listed(self):
        return [each for each in self.up.api("jobs") if each["id"] in self.job_ids]

    def open_anomalies(self):
        return [record for record in self._latest.values() if record["state"] == "open"]

    def news(self):
        """Return the revisions since the last call, except those that only resolve a known anomaly."""
        reports = []
        for latest in (each for job_id in self.job_ids for each in self.up.api("anomalies", job=job_id)):
            seen = self._latest.get(latest["id"], {}).get("revision", 0)
            if latest["revision"] == seen:
                continue
            revisions = get(f"{self.up.http}/api/v1/anomalies/{latest['id']}/revisions").json()["revisions"]
            for record in sorted(revisions, key=lambda each: each["revision"]):
                if record["revision"] > seen:
                    if record["state"] == "open" or record["id"] not in self._latest:
                        reports.append(Report(record, time.time()))
                    self._latest[record["id"]] = record
        return reports

    def follow(self, reports, until, timeout_s):
        """Add the news to `reports` until a condition holds or the time is up. Return whether it held."""
        deadline_s = time.monotonic() + timeout_s
        while True:
            reports += self.news()
            if until():
                return True
            if time.monotonic() > deadline_s:
                return False
            time.sleep(_POLL_S)


class Trials:
    """Starts jobs one at a time, from any thread. The jobs that the API gains meanwhile are that one's."""

    def __init__(self, up, data_dir):
        self._up, self._data_dir = up, data_dir
        self._starting = threading.Lock()
        self._claimed = set()

    def unclaimed(self):
        """Return the API's jobs that belong to no trial."""
        return [each for each in self._up.api("jobs") if each["id"] not in self._claimed]

    @contextlib.contextmanager
    def start(self, folder, framework, *arguments, ranks, probe=False, timed=False):
        prefix = (*RANKWATCH, "run", "--data-dir", self._data_dir, "--") if probe else ()
        with contextlib.ExitStack() as running:
            with self._starting:
                before = {each["id"] for each in self._up.api("jobs")}

                def gained():
                    return [each for each in self._up.api("jobs") if each["id"] not in before]

                job = running.enter_context(
                    LaunchedJob(folder, framework, *arguments, ranks=ranks, prefix=prefix)
                )
                job.wait_for_steps(timeout_s=_START_S)
                job.cgroup.favour(_TIMED_WEIGHT if timed else _RUNNING_WEIGHT)
                with contextlib.suppress(TimeoutError):
                    wait_until(
                        lambda: sum(each["coverage"]["ranks_reporting"] for each in gained()) >= ranks,
                        "the job to be listed",
                        _LISTED_WITHIN_S,
                    )
                job_ids = {each["id"] for each in gained()}
                self._claimed |= job_ids
            yield Trial(self._up, job, job_ids)
