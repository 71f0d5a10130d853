"""Start the example jobs from tests and benchmarks, follow their logs, and stop them."""

import asyncio
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

EXAMPLES = Path(__file__).parent.parent / "examples"
# Jobs written with other people's frameworks: give `Job` one of these as its `script`.
FRAMEWORKS = {name: Path(__file__).parent / f"frameworks/{name}_job.py" for name in ("trainer", "lightning")}

# A prefix that runs a command in a new network namespace, which has only loopback. It needs root.
OWN_NETWORK = ("unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")

# Importing torch in several ranks at once takes long on a busy machine.
DEADLINE_S = 180

_STEP_LINE = re.compile(r"^rank=\d+ step=(\d+) loss=(\S+) step_ms=(\S+)\n", re.MULTILINE)


class Step(NamedTuple):
    number: int
    loss: float
    duration_ms: float


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_until(condition, what, timeout_s=DEADLINE_S):
    """Poll until the condition gives something true, and return that."""
    started = time.monotonic()
    while not (result := condition()):
        waited_s = time.monotonic() - started
        if waited_s > timeout_s:
            raise TimeoutError(f"Waited {timeout_s} s for {what}")
        time.sleep(min(0.05 + waited_s / 20, 0.5))
    return result


async def soon(condition, what):
    """As `wait_until`, while the event loop goes on."""
    return await asyncio.to_thread(wait_until, condition, what)


class Job:
    """A running job with plain RANK and WORLD_SIZE. Use it in a `with` block.

    `script` is a file of examples/ or a path. Each rank has a parent of its own, so
    `--only-tree job.tree(rank)` sees that rank alone. `prefixes` maps a rank to a command to run it under,
    such as `unshare --time --fork` or `ip netns exec NAME`; `rank_environments` to variables for it alone.
    Faults named in `arguments` are on from the start, unless `switched`: then `set_faults` turns them on.
    """

    def __init__(
        self,
        folder,
        *arguments,
        script="train_ddp.py",
        ranks=2,
        switched=False,
        prefixes=None,
        environment=None,
        rank_environments=None,
        python=sys.executable,
    ):
        self.ranks = ranks
        self._folder = Path(folder)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._switch = self._folder / "faults-on"
        self._command = [str(python), str(EXAMPLES / script), *map(str, arguments)]
        if switched:
            self._command += ["--faults-while", str(self._switch)]
        shared = {
            **os.environ,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "WORLD_SIZE": str(ranks),
            "GLOO_SOCKET_IFNAME": "lo",
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": "1",
            **(environment or {}),
        }
        self._parents = []
        for rank in range(ranks):
            # The shell stays as the parent, and only its child has RANK.
            shell = ["sh", "-c", f'RANK={rank} LOCAL_RANK={rank} "$@"; exit $?', "sh"]
            with self._log_path(rank).open("w") as log:
                parent = subprocess.Popen(
                    [*map(str, (prefixes or {}).get(rank, ())), *shell, *self._command],
                    env=shared | (rank_environments or {}).get(rank, {}),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=subprocess.STDOUT,
                    process_group=0,
                )
            self._parents.append(parent)
        # Its input ends when this process does, even if that is killed.
        groups = " ".join(f"-{parent.pid}" for parent in self._parents)
        self._reaper = subprocess.Popen(
            ["sh", "-c", f"read line; kill -9 {groups}"], stdin=subprocess.PIPE, process_group=0
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def _log_path(self, rank):
        return self._folder / f"rank{rank}.log"

    def tree(self, rank):
        """The PID under which this rank, and no other, runs."""
        return self._parents[rank].pid

    def pid(self, rank):
        """The PID of the rank itself."""

        def find():
            for process in psutil.Process(self.tree(rank)).children(recursive=True):
                with suppress(psutil.Error):
                    if process.cmdline() == self._command:
                        return process.pid
            return None

        return wait_until(find, f"rank {rank} to start")

    def log(self, rank):
        return self._log_path(rank).read_text()

    def steps(self, rank=0):
        """The steps that the rank has logged: every 20th, unless `--log-every` says otherwise."""
        return [Step(int(n), float(loss), float(ms)) for n, loss, ms in _STEP_LINE.findall(self.log(rank))]

    def wait_for_steps(self, lines=1):
        """Wait until every rank has logged that many more steps."""
        wanted = [len(self.steps(rank)) + lines for rank in range(self.ranks)]

        def reached():
            ended = [parent.poll() is not None for parent in self._parents]
            behind = [rank for rank in range(self.ranks) if len(self.steps(rank)) < wanted[rank]]
            for rank in behind:
                assert not ended[rank], f"Rank {rank} ended:\n{self.log(rank)}"
            return not behind

        wait_until(reached, "the job to make steps")

    def set_faults(self, on):
        if on:
            self._switch.touch()
        else:
            self._switch.unlink(missing_ok=True)

    def plant(self, *faults):
        """Switch these faults of a job of `FRAMEWORKS` on, such as "leak all", and all others off."""
        self._switch.write_text("\n".join(faults))

    def running(self):
        return all(parent.poll() is None for parent in self._parents)

    def wait(self, rank):
        """Wait for the rank to end, and return its exit status: 128 plus the signal if one killed it."""
        return self._parents[rank].wait(DEADLINE_S)

    def stop(self):
        with self._reaper:
            self._reaper.kill()
        for parent in self._parents:
            if parent.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(parent.pid, signal.SIGKILL)
        for parent in self._parents:
            parent.wait()
