"""Real gloo jobs under torchrun die, finish and are stopped, under a real `rankwatch up`."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.edge_agent.ebpf.watching import need_uprobes
from tests.end_to_end.watching import Watched
from tests.frameworks.cgroups import JobCgroup
from tests.jobs import DEADLINE_S, OWN_NETWORK, free_port, wait_until
from tests.servers import RANKWATCH, start_up

pytestmark = pytest.mark.live

SCRIPT = Path(__file__).with_name("dying_job.py")
WITHOUT_BPF = ("setpriv", "--bounding-set=-bpf,-sys_admin,-perfmon")
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def up(tmp_path_factory, request):
    need_uprobes()
    folder = tmp_path_factory.mktemp("up")
    prefix = getattr(request, "param", ())
    with start_up(folder, "--only-tree", os.getpid(), "--node", "here", prefix=prefix) as service:
        service.data_dir = folder / "data"
        yield service.ready()
        assert "Traceback" not in service.log()


class Torchrun(Watched):
    def __init__(self, up, folder, ranks, launcher, cgroup):
        self._folder, self._ranks, self.launcher, self.cgroup = folder, ranks, launcher, cgroup
        name = f"/{folder.name}-"
        [job] = wait_until(lambda: [each for each in up.api("jobs") if name in each["name"]], "the job")
        super().__init__(up, job["id"])

    def wait_for_attempt(self, restarts=0):
        def is_measured():
            job = self.job()
            return (job["restarts"], job["coverage"]["ranks_reporting"]) == (restarts, self._ranks)

        self.wait(is_measured, "all ranks")
        self.wait_for_steps(25)

    def pids(self):
        return [int((self._folder / f"pid-{rank}").read_text()) for rank in range(self._ranks)]

    def plant(self, fault):
        (self._folder / "fault").write_text(fault)

    def end(self):
        """Wait until the job is seen to have ended, and return its crashes."""
        self.launcher.wait(DEADLINE_S)
        self.wait(lambda: self.job()["state"] == "ended", "the end of the job")
        assert self.anomalies(kind="hang") == []
        return self.anomalies(kind="crash")


@contextmanager
def torchrun(up, folder, *arguments, ranks=3, restarts=0, probe=False):
    # A job is named after its script.
    (script := folder / f"{folder.name}.py").symlink_to(SCRIPT)
    (folder / "fault").touch()
    run = [*RANKWATCH, "run", "--data-dir", up.data_dir, "--"] if probe else []
    flags = [f"--nproc-per-node={ranks}", f"--max-restarts={restarts}", f"--master-port={free_port()}"]
    command = [*run, sys.executable, "-m", "torch.distributed.run", *flags, script, folder, *arguments]
    with JobCgroup() as cgroup, (folder / "job.log").open("w") as log:
        launcher = subprocess.Popen(
            [*cgroup.prefix, *OWN_NETWORK, *command],
            env=os.environ | ENVIRONMENT,
            stdout=log,
            stderr=log,
            process_group=0,
        )
        try:
            job = Torchrun(up, folder, ranks, launcher, cgroup)
            job.wait_for_attempt()
            yield job
        finally:
            launcher.kill()
            launcher.wait()


def test_a_job_that_crashes_again_after_its_restart_is_one_incident(up, tmp_path):
    with torchrun(up, tmp_path, ranks=2, restarts=1, probe=True) as job:
        job.plant("raise 1")
        first = job.wait_for("crash")
        assert (first["ranks"], first["cause"], first["victims"]) == ([1], "exception", [0])
        file, line = first["evidence"]["location"].rsplit(":", 1)
        assert "raise ValueError" in Path(file).read_text().splitlines()[int(line) - 1]
        job.wait_for_attempt(1)
        job.plant("kill 0")
        job.wait_for("crash", id=first["id"], ranks=[0], cause="signal")
        [last] = job.end()
    assert (last["state"], last["evidence"]["crashes"], last["evidence"]["signal"]) == ("open", 2, "SIGKILL")


@pytest.mark.long
@pytest.mark.parametrize("probe", [False, True])
@pytest.mark.parametrize(
    ("fault", "ranks", "cause"),
    [
        ("raise 1", [1], "exception"),
        ("kill 2", [2], "signal"),
        ("segfault 0", [0], "signal"),
        ("allocate 1", [1], "oom_killer"),
    ],
)
def test_the_first_rank_to_die_is_named(up, tmp_path, fault, ranks, cause, probe):
    with torchrun(up, tmp_path, probe=probe) as job:
        job.cgroup.limit(300_000_000)
        job.plant(fault)
        [crash] = job.end()
    # Without the probe, the rank may still be exiting when torchrun stops it.
    causes = ("exit_status", "unknown") if cause == "exception" and not probe else (cause,)
    assert (crash["ranks"], crash["state"]) == (ranks, "open") and crash["cause"] in causes


@pytest.mark.long
def test_an_error_on_every_rank_blames_none(up, tmp_path):
    with torchrun(up, tmp_path, probe=True) as job:
        for pid in job.pids():
            os.kill(pid, signal.SIGSTOP)
        job.plant("raise all")
        for pid in job.pids():
            os.kill(pid, signal.SIGCONT)
        [crash] = job.end()
    assert crash["summary"].startswith("All 3 ranks raised ValueError at once")


@pytest.mark.long
@pytest.mark.parametrize("up", [WITHOUT_BPF], indirect=True, ids=["no_bpf"])
@pytest.mark.parametrize(("fault", "found"), [("kill 2", [[2]]), ("raise 1", [[1]]), ("", [])])
def test_an_agent_without_bpf_tells_a_crash_from_a_cancellation(up, tmp_path, fault, found):
    with torchrun(up, tmp_path, probe=True) as job:
        assert any("exits: not allowed to use BPF" in warning for warning in job.job()["warnings"])
        job.plant(fault) if fault else os.kill(job.pids()[1], signal.SIGTERM)
        assert [crash["ranks"] for crash in job.end()] == found


ENDS = {
    "finish": lambda job: job.plant("finish"),
    "SIGINT": lambda job: job.launcher.send_signal(signal.SIGINT),
    "SIGTERM": lambda job: job.launcher.terminate(),
    "scancel": lambda job: job.cgroup.signal(signal.SIGTERM),
    "SIGKILL": lambda job: job.cgroup.signal(signal.SIGKILL),
    "preemption": lambda job: [os.kill(pid, signal.SIGUSR1) for pid in job.pids()],
}


@pytest.mark.long
@pytest.mark.parametrize("probe", [False, True])
@pytest.mark.parametrize("end", ENDS)
def test_an_end_that_someone_wanted_is_no_crash(up, tmp_path, end, probe):
    with torchrun(up, tmp_path, *["--handle-signals"] * (end == "preemption"), probe=probe) as job:
        ENDS[end](job)
        assert job.end() == []
