"""A real gloo job, watched from outside, that uploads, loses its data, or makes an extra call."""

import os
from pathlib import Path

import pytest

from tests.edge_agent.ebpf.watching import need_uprobes
from tests.end_to_end.watching import watch
from tests.jobs import Job
from tests.servers import start_up

pytestmark = pytest.mark.live


@pytest.fixture
def running(tmp_path):
    need_uprobes()
    thresholds = tmp_path / "thresholds.toml"
    thresholds.write_text("hang_after_s = 8\nhang_idle_after_s = 8\nresolve_after_s = 0\n")
    flags = "--only-tree", os.getpid(), "--thresholds", thresholds
    script = Path(__file__).with_name("stalling_job.py")
    with Job(tmp_path / "job", script=script, switched=True) as job, start_up(tmp_path, *flags) as up:
        watched = watch(up, job, "stalling_job")
        watched.wait_for_steps(20)
        yield job, watched


@pytest.mark.long
def test_an_upload_is_no_hang(running, tmp_path):
    job, watched = running
    os.mkfifo(network := tmp_path / "job/network")
    job.plant("upload")
    watched.wait(lambda: watched.job()["state"] == "stalled", "the state to show the pause")
    assert "child process" in watched.job()["warnings"][0]
    job.plant()
    network.write_text("done")
    watched.wait_for_steps(20)
    assert watched.anomalies(kind="hang") == []


def test_blocked_loaders_and_an_extra_call_are_hangs(running):
    job, watched = running
    job.plant("no data")
    hang = watched.wait_for("hang")
    assert (hang["cause"], hang["ranks"], hang["victims"]) == ("data_loading", [], [0, 1])

    job.plant("extra call")
    hang = watched.wait_for("hang", cause="collective_mismatch")
    assert hang["ranks"] == [1]
    assert (hang["evidence"]["operation"], hang["evidence"]["peer_operation"]) == (
        "barrier",
        "all_reduce",
    )
