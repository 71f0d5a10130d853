"""Real faults in four real gloo jobs, side by side under one `rankwatch up`. The GPUs are a stand-in."""

import contextlib
import os
import signal
import subprocess
from types import SimpleNamespace

import pytest

from tests.edge_agent.collectors.nvml_stand_in import StandIn, recorded_capture
from tests.edge_agent.ebpf.watching import need_uprobes
from tests.end_to_end.watching import watch, with_probe
from tests.jobs import EXAMPLES, Job
from tests.servers import start_up

pytestmark = pytest.mark.live

SLOW_LINK = "tc qdisc add dev wire root tbf rate 100mbit burst 16k limit 20k"


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


@pytest.fixture(scope="module")
def hosts():
    """Two network namespaces, joined by a link that is `wire` at both ends."""
    need_uprobes()
    names = [f"rankwatch-test-{os.getpid()}-{number}" for number in (0, 1)]
    with contextlib.ExitStack() as cleanup:
        for name in names:
            ip("netns", "add", name)
            cleanup.callback(ip, "netns", "delete", name)
        ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", names[1])
        for number, name in enumerate(names, 1):
            ip("-n", name, "address", "add", f"10.0.0.{number}/24", "dev", "wire")
            for device in ("wire", "lo"):
                ip("-n", name, "link", "set", device, "up")
        yield names


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, hosts, data):
    """Each job has been seen healthy, and then got its fault."""
    folder = tmp_path_factory.mktemp("fleet")
    jobs = {}
    with contextlib.ExitStack() as running:

        def start(name, *arguments, script="train_ddp.py", **keywords):
            # A job is named after its script.
            (folder / f"{name}.py").symlink_to(EXAMPLES / script)
            job = Job(folder / name, *arguments, script=folder / f"{name}.py", switched=True, **keywords)
            jobs[name] = running.enter_context(job)

        start("hot", "--slow-rank", 1)
        start("pipeline", "--slow-rank", 2, "--slow-ratio", 0.5, script="train_pipeline.py", ranks=4)
        start("loader", "--slow-loader-rank", 1, prefixes=with_probe(folder))
        start(
            "link",
            *("--payload-mb", 0.5),
            prefixes={rank: ["ip", "netns", "exec", name] for rank, name in enumerate(hosts)},
            environment={"MASTER_ADDR": "10.0.0.1", "GLOO_SOCKET_IFNAME": "wire"},
        )
        gpus = StandIn(folder, [recorded_capture(data)] * 2)
        for rank in (0, 1):
            gpus.set_processes(rank, {jobs["hot"].pid(rank): 2 << 30})
        for job in jobs.values():
            job.wait_for_steps()
        up = start_up(folder, "--only-tree", os.getpid(), "--node", "here", **gpus.environment)
        running.enter_context(up)
        watched = {name: watch(up, job, name) for name, job in jobs.items()}
        watched["link"].wait_for_steps(200)
        gpus.overheat(1)
        ip("netns", "exec", hosts[1], *SLOW_LINK.split())
        for job in jobs.values():
            job.set_faults(True)
        yield SimpleNamespace(jobs=jobs, gpus=gpus, **watched)
        assert up.stop() == 0
        assert "Traceback" not in up.log()


def test_a_throttled_gpu_is_the_cause_of_its_slow_rank(fleet):
    straggler = fleet.hot.wait_for("straggler", cause="gpu_thermal")
    assert (straggler["ranks"], straggler["nodes"], straggler["victims"]) == ([1], ["here"], [0])
    assert straggler["labels"]["gpu_uuid"] == fleet.gpus.uuid(1)


def test_a_slow_data_loader_is_the_cause_of_its_slow_rank(fleet):
    fleet.loader.wait_for("straggler", cause="data_loading")
    assert fleet.loader.blamed() == {("straggler", 1)}


def test_a_stopped_rank_is_a_hang_until_it_goes_on(fleet):
    stopped = fleet.jobs["hot"].pid(0)
    os.kill(stopped, signal.SIGSTOP)
    hang = fleet.hot.wait_for("hang")
    os.kill(stopped, signal.SIGCONT)
    assert (hang["ranks"], hang["cause"]) == ([0], "process_stopped")
    fleet.hot.wait_for("hang", id=hang["id"], state="resolved", reason="recovered")
    assert fleet.hot.blamed() <= {("straggler", 1), ("hang", 0)}


def test_a_pipeline_blames_only_its_slow_rank_and_its_end_resolves_that(fleet):
    fleet.pipeline.wait(fleet.pipeline.blamed, "a rank to be blamed")
    fleet.jobs["pipeline"].stop()
    fleet.pipeline.wait(lambda: fleet.pipeline.job()["state"] == "ended", "the end of the job")
    assert {rank for _, rank in fleet.pipeline.blamed()} == {2}
    assert fleet.pipeline.anomalies(state="open") == []


def test_a_rate_limited_link_is_a_network_fault_and_no_straggler(fleet):
    fleet.link.wait_for("network_fault", cause="network")
    assert fleet.link.anomalies(kind="straggler") == []
