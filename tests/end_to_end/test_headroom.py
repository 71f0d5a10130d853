"""A real process that nearly fills its cgroup, under a real `rankwatch up`."""

import os
import subprocess
import sys

import pytest

from tests.frameworks.cgroups import JobCgroup, may_make_cgroups
from tests.jobs import wait_until
from tests.servers import start_up

HELD_BYTES = 600 * 10**6
FILL = f"""
import resource, sys, torch
resident, shared = map(int, open("/proc/self/statm").read().split()[1:3])
held = b"x" * ({HELD_BYTES} - (resident - shared) * resource.getpagesize())
sys.stdin.read()
"""
RANK = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}


@pytest.mark.live
@pytest.mark.skipif(not may_make_cgroups(), reason="needs root")
def test_a_process_near_the_limit_of_its_cgroup_has_no_headroom(tmp_path):
    # With the default of 2%, the kernel's own memory could get the process killed.
    (thresholds := tmp_path / "thresholds.toml").write_text("memory_headroom_ratio = 0.25")
    with JobCgroup() as cgroup:
        cgroup.limit(round(1.2 * HELD_BYTES))
        command = [*cgroup.prefix, sys.executable, "-c", FILL]
        with (
            subprocess.Popen(command, env=os.environ | RANK, stdin=subprocess.PIPE) as process,
            start_up(tmp_path, "--only-tree", process.pid, "--thresholds", thresholds) as up,
        ):
            [found] = wait_until(lambda: up.api("anomalies"), "the warning")
    assert (found["cause"], found["pool"], found["severity"]) == ("no_headroom", "cgroup", "warning")
    assert found["evidence"]["used_bytes"] == pytest.approx(HELD_BYTES, rel=0.1)
