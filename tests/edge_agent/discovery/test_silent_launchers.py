"""Real jobs whose ranks start with no rank in their environment, under the agent's own observer."""

import os
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from edge_agent.attach.live_environment import read_live_environment
from edge_agent.observer import COLLECTORS, Observer
from edge_agent.settings import AgentSettings
from rankwatch._internal.net.grpc_channel import Endpoint
from tests.edge_agent.collectors.ticks import need_root, puppet
from tests.edge_agent.ebpf.watching import need_uprobes
from tests.frameworks.launchers import LaunchedJob
from tests.frameworks.packages import installed
from tests.jobs import DEADLINE_S, OWN_NETWORK, wait_until

SCRIPT = f"{sys.executable} {Path(__file__).with_name('silent_job.py')}"


def observer_of(tree, folder, *collectors):
    disabled = COLLECTORS.keys() - {*collectors}
    settings = AgentSettings(Endpoint(""), folder / "data", only_tree=tree, disabled_collectors=disabled)
    # On a busy machine, compiling the uprobes alone can take longer than the usual hold.
    return closing(Observer(settings, hold_s=DEADLINE_S))


def found(observer, pids):
    """Wait until the ranks are those that `pids` gives by number. Return all that were sent until then."""
    sent = {}

    def agrees():
        time.sleep(0.3)
        ranks = observer.observe().tick.ranks
        sent.update({(rank.pid, rank.rank, rank.job): None for rank in ranks})
        return len(ranks) == 2 and {rank.rank: rank.pid for rank in ranks} == pids()

    wait_until(agrees, "the ranks that the job reports")
    return list(sent)


def sole_job(sent):
    (job,) = {job for *_, job in sent}
    assert (len(sent), job.world_size) == (2, 2)
    return job


@contextmanager
def silent_job(folder, kind, *, probe=False, copies=("1 29500", "0 29500")):
    """Rank 1 starts first, so the order of starts gives the wrong numbers."""
    need_root()
    run = f"{sys.executable} -m rankwatch_cli run --data-dir {folder}/data --" if probe else ""
    script = "".join(f"{run} {SCRIPT} {kind} {folder} {each} & sleep 0.1; " for each in copies) + "wait"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu"}
    environment["CUDA_VISIBLE_DEVICES"] = ""
    if kind == "jax_process":
        environment["PYTHONPATH"] = f"{installed('jax')}:{os.environ.get('PYTHONPATH', '')}"
    with subprocess.Popen([*OWN_NETWORK, "sh", "-c", script], env=environment, process_group=0) as shell:
        try:
            yield shell.pid, lambda: {int(path.stem): int(path.suffix[1:]) for path in folder.glob("?.*")}
        finally:
            os.killpg(shell.pid, signal.SIGKILL)


@pytest.mark.live
@pytest.mark.parametrize(
    ("kind", "source"),
    [
        ("by_hand", "probe"),
        ("jax_process", "probe"),
        pytest.param("jax_process", "uprobes", marks=pytest.mark.long),
        pytest.param("by_hand", "uprobes", marks=pytest.mark.long),
    ],
)
def test_processes_that_pass_their_rank_as_an_argument(tmp_path, kind, source):
    if source == "uprobes":
        need_uprobes()
    with (
        silent_job(tmp_path, kind, probe=source == "probe") as (tree, pids),
        observer_of(tree, tmp_path, source) as observer,
    ):
        assert sole_job(found(observer, pids)).name.startswith("root/silent_job-")


@pytest.mark.long
def test_lightnings_ddp_spawn(tmp_path):
    with (
        silent_job(tmp_path, "lightning_spawn", probe=True, copies=[""]) as (tree, pids),
        observer_of(tree, tmp_path, "probe") as observer,
    ):
        sole_job(found(observer, pids))


@pytest.mark.long
def test_lightnings_own_launcher_needs_no_collector(tmp_path):
    need_root()
    with LaunchedJob(tmp_path, "lightning", ranks=2) as job, observer_of(job.tree(), tmp_path) as observer:
        sole_job(found(observer, lambda: {note.rank: note.pid for note in job.notes("step")}))
        assert observer.observe().unwatched == []


@pytest.mark.long
def test_ray_train_stays_one_job_when_it_replaces_its_workers(tmp_path):
    need_root()
    with (
        LaunchedJob(tmp_path, "ray", "--restarts", 1, ranks=2) as job,
        observer_of(job.tree(), tmp_path) as observer,
    ):

        def stepping():
            return {note.rank: note.pid for note in job.notes("step")}

        first = sole_job(found(observer, stepping))
        assert observer.observe().unwatched == []
        old = set(stepping().values())
        os.kill(job.pid(1), signal.SIGKILL)
        sent = found(observer, lambda: old.isdisjoint(stepping().values()) and stepping())
    assert sole_job([each for each in sent if each[0] not in old]) == first


def test_variables_set_after_the_start_are_read_from_memory_even_behind_a_title():
    with puppet(["env", "MASTER_ADDR=head", "HF_TOKEN=secret"]) as process:
        process.run(f"sys.path[:] = {sys.path}; import setproctitle; setproctitle.setproctitle('x' * 200)")
        process.run("os.environ.update(RANK='3', WORLD_SIZE='4', MASTER_PORT='9' * 5000)")
        variables = read_live_environment(f"/proc/{process.pid}")
    assert variables.items() >= {"MASTER_ADDR": "head", "RANK": "3", "WORLD_SIZE": "4"}.items()
    assert variables.keys().isdisjoint({"HF_TOKEN", "MASTER_PORT"})
    assert read_live_environment(f"/proc/{process.pid}") == {}
