"""From a fault in a real Trainer or Lightning job to its line. `bench_diagnosis` runs and times them all."""

import contextlib
import os
import subprocess
import sys

import pytest

from rankwatch.anomalies import Anomaly, to_dict
from rankwatch.client import CaptureRequest, Client
from tests.frameworks.cases import CASES, Case, diagnosed_job
from web_console.diagnosis.examine import examine

pytestmark = [pytest.mark.live, pytest.mark.quiet]

# A busy machine brings anomalies of its own, whose captures would be in the way.
RULES = ("--diagnose-rule=*=straggler,hang",)


@contextlib.contextmanager
def sharing_a_core(pid):
    """Keep a process on one core, beside another that never sleeps."""
    core = {min(os.sched_getaffinity(0))}
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as hog:
        try:
            for each in (hog.pid, pid):
                os.sched_setaffinity(each, core)
            yield
        finally:
            hog.kill()


def test_a_trainers_slow_collate_fn_and_then_its_stuck_worker(tmp_path):
    slow, stuck = CASES["slow_collate"], CASES["stuck_worker"]
    with diagnosed_job(tmp_path, "trainer", *RULES, from_the_start=slow) as job:
        record = job.diagnose(slow).record
        assert slow.is_named_by(record), record
        assert "GPU" not in str(record["advice"] + record["diagnosis"]["advice"])
        record = job.diagnose(stuck).record
        assert stuck.is_named_by(record), record
        assert "Rank 0 waits in" in record["diagnosis"]["summary"]


def test_lightnings_slow_code_clears_a_busy_node_and_then_a_leak_on_all_ranks_gets_its_line(tmp_path):
    slow, leak = CASES["slow_main"], CASES["leak_all"]
    with diagnosed_job(tmp_path, "lightning", *RULES, from_the_start=slow) as job:
        with sharing_a_core(job.job.pid(slow.rank)):
            record = job.diagnose(slow).record
        assert slow.is_named_by(record) and record["cause"] == "user_code", record
        assert job.up.api("nodes") == []

        # The anomaly would take over a minute to open, so this orders its capture.
        job.job.plant("leak all")
        with Client(job.up.http.removeprefix("http://")) as api:
            order = CaptureRequest(f"job={record['job_id']}", types=["memory"], seconds=6)
            capture = api.wait_for_capture(api.order_capture(order).id)
            api.download_capture(capture.id, tmp_path / "capture")
    growth = Anomaly(kind="memory_growth", pool="host", ranks=[0, 1])
    growth.evidence.update({"bytes_per_s": 4e6, "step_time_s": 0.1})
    diagnosis = examine(str(tmp_path / "capture"), to_dict(growth))
    assert leak.is_named_by({"diagnosis": diagnosis}), diagnosis


@pytest.mark.long
def test_a_rank_that_is_starved_of_cpu_does_not_clear_its_node(tmp_path):
    with diagnosed_job(tmp_path, "trainer", *RULES) as job, sharing_a_core(pid := job.job.pid(1)):
        os.setpriority(os.PRIO_PROCESS, pid, os.getpriority(os.PRIO_PROCESS, 0) + 14)
        record = job.diagnose(Case("none", 1, "straggler")).record
        assert (record["cause"], record["diagnosis"].get("cause")) == ("cpu_contention", None), record
        assert [node["name"] for node in job.up.api("nodes")] == ["here"]
