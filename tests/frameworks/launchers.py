"""Start a job of each framework as its users do. It needs root.

    with LaunchedJob(tmp_path, "ray", ranks=2) as job:
        job.wait_for_steps(10)
        job.plant("stuck_worker 1")

Launchers listen on every interface, so each job has a network namespace of its own, with only loopback.
"""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from tests.frameworks.cgroups import JobCgroup
from tests.frameworks.packages import PACKAGES, installed
from tests.jobs import DEADLINE_S, OWN_NETWORK, free_port, wait_until

STEP_MS = 300
_HERE = Path(__file__).parent
_TORCHRUN = (sys.executable, "-m", "torch.distributed.run")
_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    # Otherwise gloo often reads its peers' old addresses after an elastic restart, and fails again.
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    "DS_ACCELERATOR": "cpu",
    "JAX_PLATFORMS": "cpu",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray then uses loopback, and does not look for the address that leads to the internet.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def _torchrun(script, ranks):
    return [[*_TORCHRUN, f"--nproc-per-node={ranks}", f"--master-port={free_port()}", *script]]


def _itself(script, ranks):
    return [[sys.executable, *script, "--ranks", ranks]]


def _deepspeed(script, ranks):
    launcher = installed("deepspeed") / "bin/deepspeed"
    return [
        [sys.executable, launcher, f"--num_accelerators={ranks}", f"--master_port={free_port()}", *script]
    ]


def _elastic(script, ranks):
    """One torchrun for each rank, as on that many nodes. The job goes on if one of them is lost."""
    flags = [f"--nnodes={max(ranks - 1, 2)}:{ranks}", "--max-restarts=3", "--local-addr=127.0.0.1"]
    flags += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--rdzv-id=elastic"]
    return [[*_TORCHRUN, *flags, f"--rdzv-conf=is_host={int(node == 0)}", *script] for node in range(ranks)]


def _jax(script, ranks):
    flags = ["--ranks", ranks, "--coordinator", f"127.0.0.1:{free_port()}"]
    return [[sys.executable, *script, *flags, "--process-id", rank] for rank in range(ranks)]


class Framework(NamedTuple):
    title: str
    # The distribution whose version is the framework's.
    distribution: str
    # From the script with its arguments and the number of ranks, to the commands that run side by side.
    commands: Callable


LAUNCHERS = {
    "trainer": Framework("Hugging Face Trainer", "transformers", _torchrun),
    "lightning": Framework("Lightning", "lightning", _itself),
    "deepspeed": Framework("DeepSpeed", "deepspeed", _deepspeed),
    "ray": Framework("Ray Train", "ray", _itself),
    "fsdp": Framework("FSDP2", "torch", _torchrun),
    "pipelining": Framework("Pipelining", "torch", _torchrun),
    "elastic": Framework("Elastic torchrun", "torch", _elastic),
    "jax": Framework("JAX", "jax", _jax),
}


class Note(NamedTuple):
    """What a rank wrote down with `Routine.note`."""

    time_s: float
    rank: int
    pid: int
    event: str
    value: str


class LaunchedJob:
    """A running job of one of LAUNCHERS, for a `with` block. routine.py has its `arguments` and faults.

    `prefix` is a command to run the launcher under, such as `rankwatch run --`.
    """

    def __init__(self, folder, framework, *arguments, ranks=3, prefix=()):
        self.framework, self.ranks, self.folder = framework, ranks, Path(folder).absolute()
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "notes").touch()
        self._notes, self._read_bytes = [], 0
        script = [_HERE / f"{framework}_job.py", "--step-ms", STEP_MS, "--folder", self.folder]
        script += ["--faults-while", self.folder / "faults-on", *arguments]
        commands = [[*prefix, *command] for command in LAUNCHERS[framework].commands(script, ranks)]
        with ExitStack() as cleanup:
            environment = self._environment(cleanup)
            self.cgroup = cleanup.enter_context(JobCgroup())
            with (self.folder / "job.log").open("w") as log:
                self._shell = subprocess.Popen(
                    [*self.cgroup.prefix, *OWN_NETWORK, "sh", "-c", _side_by_side(commands)],
                    cwd=self.folder,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=subprocess.STDOUT,
                    process_group=0,
                )
            self._cleanup = cleanup.pop_all()

    def _environment(self, cleanup):
        # Ray's sockets go in this folder, and their paths must be short.
        home = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="job", ignore_cleanup_errors=True))
        # Without this file Ray asks the clouds' metadata servers where it runs, even with usage stats off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        paths = [_HERE, installed(self.framework) if self.framework in PACKAGES else None]
        paths.append(os.environ.get("PYTHONPATH"))
        own = {"HOME": home, "TMPDIR": home, "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}
        return os.environ | _ENVIRONMENT | own

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def tree(self):
        """The PID under which the whole job runs."""
        return self._shell.pid

    def log(self):
        return (self.folder / "job.log").read_text(errors="replace")

    def notes(self, event, since_s=0):
        with (self.folder / "notes").open("rb") as file:
            file.seek(self._read_bytes)
            for line in file:
                if line.endswith(b"\n"):
                    self._read_bytes += len(line)
                    time_s, rank, pid, *rest = line.decode().rstrip().split(",")
                    self._notes.append(Note(float(time_s), int(rank), int(pid), *rest))
        return [note for note in self._notes if note.event == event and note.time_s >= since_s]

    def pid(self, rank):
        """The process that made the rank's latest step."""
        return [note.pid for note in self.notes("step") if note.rank == rank][-1]

    def wait_for(self, event, count=1, since_s=0, timeout_s=DEADLINE_S):
        """Wait until the job has noted an event that often, and return those notes."""

        def noted():
            running, notes = self.running(), self.notes(event, since_s)
            assert running or len(notes) >= count, f"The job ended before its {event}:\n{self.log()[-4000:]}"
            return notes if len(notes) >= count else None

        return wait_until(noted, f"{count} of {event} in {self.folder}", timeout_s)

    def wait_for_steps(self, count=1, timeout_s=DEADLINE_S):
        """Wait until the ranks have made that many more steps."""
        self.wait_for("step", len(self.notes("step")) + count * self.ranks, timeout_s=timeout_s)

    def plant(self, *faults):
        """Switch these faults on, such as "leak 1", and all others off."""
        (self.folder / "faults-next").write_text("\n".join(faults))
        (self.folder / "faults-next").replace(self.folder / "faults-on")

    def running(self):
        return self._shell.poll() is None

    def wait(self):
        """Wait for the launchers to end, and return 0 if all of them succeeded."""
        return self._shell.wait(DEADLINE_S)

    def cancel(self, grace_s=30):
        """End the job as Slurm does: SIGTERM to each process, and SIGKILL to those left after a while."""
        self.cgroup.signal(signal.SIGTERM)
        with suppress(TimeoutError):
            wait_until(lambda: not self.cgroup.pids(), "the job to end", grace_s)
        self.cgroup.signal(signal.SIGKILL)

    def stop(self):
        self._shell.kill()
        self._shell.wait()
        self._cleanup.close()


def _side_by_side(commands):
    """Return a shell script that runs the commands at once, and fails if any of them does."""
    starts = "".join(f'{shlex.join(map(str, command))} & pids="$pids $!"\n' for command in commands)
    return f"pids= status=0\n{starts}for pid in $pids; do wait $pid || status=$?; done; exit $status"
