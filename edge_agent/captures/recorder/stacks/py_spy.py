"""Runs py-spy, which reads a process's memory from outside, within the agent's memory limits."""

import os
import re
import select
import shutil
import signal
import subprocess
import sys
import sysconfig
import threading
import time
from concurrent.futures import Future
from datetime import datetime
from functools import cache
from typing import IO, NamedTuple

from edge_agent.captures.recorder.in_process.connection import printable
from edge_agent.captures.recorder.stacks import confine
from edge_agent.collectors.host.cgroup_files import cgroups_of
from edge_agent.discovery import procfs
from edge_agent.support.clock import NS_PER_S
from rankwatch.errors import RankwatchError

# py-spy attaches within a second, but with `--native` it first reads each library's symbols.
_START_S = 10.0
_END_S = 20.0
# The memory limit for all runs together. Half of this process's own limit is used instead, if that is less.
_MAX_TOTAL_BYTES = 4 << 30
# The limit for one run: py-spy allocates whatever sizes it reads in the job. Only `--native` needs more.
_MAX_BYTES = 256 << 20
# py-spy keeps its samples until it ends, so a run is ended when it holds this much.
_MAX_SAMPLES_BYTES = 24 << 20
# py-spy needs this many times more memory to write the samples: it copies them and builds their JSON.
_WRITING_RATIO = 4
# Its memory is checked once in so many samples.
_SAMPLES_PER_CHECK = 5
# py-spy logs its settings just before it starts the clock that its timestamps count from.
_LOGGED_AT = re.compile(rb"\[(\d{4}-\d\d-\d\dT[\d:.]+Z) INFO")

# The memory of each run of `record` that is under way.
_used_bytes: dict["PySpyRun", int] = {}


@cache
def _allowance_bytes() -> int:
    own = cgroups_of(procfs.read_text("/proc/self/cgroup"), "/sys/fs/cgroup").get("memory")
    limits = [each.memory_limit_bytes() for each in own.lineage()] if own else []
    return min([_MAX_TOTAL_BYTES, *(limit // 2 for limit in limits if limit)])


def has_room() -> bool:
    """Return whether there is enough memory left for an optional sampler."""
    # A sampler that has just started has not grown yet.
    return sum(max(each, 2 << 20) for each in list(_used_bytes.values())) < _allowance_bytes() // 3


def _command(verb: str, pid: int, *flags: str) -> list[str]:
    # sudo and systemd have a PATH of their own.
    program = shutil.which("py-spy", path=sysconfig.get_path("scripts")) or shutil.which("py-spy")
    if program is None:
        raise RankwatchError("py-spy is not installed: run `pip install 'rankwatch[agent]'`.")
    max_bytes = _allowance_bytes() if "--native" in flags else min(_MAX_BYTES, _allowance_bytes())
    confined = [sys.executable, "-I", "-S", confine.__file__, str(os.getpid()), str(pid), str(max_bytes)]
    return [*confined, program, verb, "--pid", str(pid), "--full-filenames", *flags]


def _environment() -> dict[str, str]:
    """The job's user can read this, so pass no tokens: only the library path, which some Pythons need."""
    inherited = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
    return inherited | {"RUST_LOG": "py_spy::config=info"}


def _failure(pid: int, output: bytes) -> RankwatchError:
    lines = output.decode(errors="replace").splitlines()
    reason = next((line for line in lines if line.startswith(("Error", "memory allocation"))), "it was ended")
    return RankwatchError(f"py-spy cannot read PID {pid}: {printable(reason.removeprefix('Error: '))}.")


def dump(pid: int) -> bytes:
    """Return py-spy's JSON of all stacks. It does not pause the process, so a stopped one works too."""
    command = _command("dump", pid, "--json", "--nonblocking")
    # Unlike a pipe, a file is subject to the size limit that `confine.py` sets.
    with os.fdopen(os.memfd_create("stacks"), "rb") as output:
        try:
            done = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.PIPE,
                env=_environment(),
                timeout=_START_S,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise RankwatchError(f"py-spy did not read PID {pid} within {_START_S:g} s.") from None
        if done.returncode:
            raise _failure(pid, done.stderr)
        output.seek(0)
        return output.read()


class Output(NamedTuple):
    """The file that a run wrote, and the Unix time from which its timestamps count."""

    contents: bytes
    origin_ns: int


class PySpyRun:
    """One run of `py-spy record`, from construction until `stop` or until it has used up its memory."""

    def __init__(self, pid: int, rate_hz: int, *flags: str) -> None:
        self.rate_hz = rate_hz
        # Whether the run ended because it held the most samples allowed.
        self.is_full = False
        # For how long it has sampled, and the CPU time that took.
        self.sampled_s = self.cpu_s = 0.0
        self._pid = pid
        self._is_stopping = False
        self._process: subprocess.Popen[bytes] | None = None
        self._sampling = threading.Event()
        self._interrupt = threading.Lock()
        self._result: Future[Output] = Future()
        command = _command("record", pid, "--threads", "--rate", str(rate_hz), *flags)
        _used_bytes[self] = 0
        threading.Thread(target=self._watch, args=(command,), daemon=True).start()

    @property
    def has_ended(self) -> bool:
        return self._result.done()

    def stop(self) -> None:
        """Ask py-spy to end, without waiting."""
        self._is_stopping = True
        if self._sampling.is_set() and self._process and self._interrupt.acquire(blocking=False):
            self._process.send_signal(signal.SIGINT)

    def result(self) -> Output:
        """Stop, and return what it wrote."""
        self.stop()
        try:
            return self._result.result(_END_S)
        except TimeoutError:
            if self._process:
                self._process.kill()
            raise RankwatchError(f"py-spy did not finish with PID {self._pid} in {_END_S:g} s.") from None

    def _watch(self, command: list[str]) -> None:
        try:
            self._result.set_result(self._run(command))
        except RankwatchError as error:
            self._result.set_exception(error)
        except OSError as error:
            self._result.set_exception(RankwatchError(f"py-spy cannot be started: {error.strerror}."))
        finally:
            del _used_bytes[self]

    def _run(self, command: list[str]) -> Output:
        origin_ns = time.time_ns()
        with (
            os.fdopen(os.memfd_create("stacks"), "rb") as output,
            subprocess.Popen(
                [*command, "--output", f"/proc/self/fd/{output.fileno()}"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=_environment(),
                pass_fds=[output.fileno()],
                # Keep Ctrl-C away from py-spy. The capture handles it, and then stops py-spy.
                process_group=0,
            ) as process,
        ):
            self._process = process
            output_start = self._supervise(process, process.stdout) if process.stdout else b""
            process.wait()
            contents = output.read(confine.MAX_OUTPUT_BYTES)
        if process.returncode:
            raise _failure(self._pid, output_start)
        if logged := _LOGGED_AT.search(output_start):
            origin_ns = round(datetime.fromisoformat(logged[1].decode()).timestamp() * NS_PER_S)
        return Output(contents, origin_ns)

    def _supervise(self, process: subprocess.Popen[bytes], pipe: IO[bytes]) -> bytes:
        """Enforce the memory limits until py-spy ends, and return the start of its console output."""
        output_start, poller = b"", select.poll()
        poller.register(pipe, select.POLLIN)
        began: tuple[float, float, int] | None = None
        while True:
            if poller.poll(1000 * _SAMPLES_PER_CHECK / self.rate_hz if self._sampling.is_set() else 50):
                if not (more := os.read(pipe.fileno(), 1 << 16)):
                    return output_start
                output_start = (output_start + more)[: 1 << 14]
                continue
            cpu_s, used_bytes = _usage(process.pid)
            _used_bytes[self] = used_bytes
            all_bytes = list(_used_bytes.values())
            if sum(all_bytes) > _allowance_bytes() and used_bytes == max(all_bytes):
                process.kill()
                raise RankwatchError(
                    f"py-spy needs more memory for PID {self._pid} than the {_allowance_bytes() >> 20} MiB "
                    "that all samplers may use, which is half of the agent's limit."
                )
            # py-spy installs its SIGINT handler just after this message. An earlier interrupt would kill it.
            if b"Sampling process" in output_start and _catches_interrupts(process.pid):
                began = began or (time.monotonic(), cpu_s, used_bytes)
                self._sampling.set()
                self.sampled_s, self.cpu_s = time.monotonic() - began[0], cpu_s - began[1]
                share_bytes = _allowance_bytes() // (2 * _WRITING_RATIO * len(all_bytes))
                self.is_full |= used_bytes - began[2] > min(_MAX_SAMPLES_BYTES, share_bytes)
                if self.is_full or self._is_stopping:
                    self.stop()


def _usage(pid: int) -> tuple[float, int]:
    """Return a child's CPU time, and its memory without the files that it maps."""
    status = procfs.read(f"/proc/{pid}/status")
    cpu_s = procfs.read_stat(f"/proc/{pid}").cpu_ticks / procfs.TICKS_PER_S
    return cpu_s, (procfs.field(status, b"RssAnon:") or 0) << 10


def _catches_interrupts(pid: int) -> bool:
    caught = re.search(r"^SigCgt:\s+(\w+)", procfs.read_text(f"/proc/{pid}/status"), re.MULTILINE)
    return not caught or bool(int(caught[1], 16) >> (signal.SIGINT - 1) & 1)
