"""Real servers for one measurement."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

import psutil

from tests.servers import rankwatch

_LOWEST_PRIORITY = 19


@contextlib.contextmanager
def fresh_stack() -> Iterator[SimpleNamespace]:
    """Yield a Kafka and an InfluxDB that hold nothing."""
    with tempfile.TemporaryDirectory(prefix="rankwatch-bench-") as folder:
        started = rankwatch("stack", "up", "--json", XDG_STATE_HOME=folder)
        try:
            if started.returncode:
                raise SystemExit(started.stderr)
            _make_influx_yield(folder)
            # Services get a separate folder, so that the stack's Prometheus does not scrape them.
            yield SimpleNamespace(folder=Path(folder, "services"), **json.loads(started.stdout))
        finally:
            rankwatch("stack", "down", XDG_STATE_HOME=folder)


def _make_influx_yield(folder: str) -> None:
    """Give InfluxDB the lowest priority. Its bursts take every core, and in a fleet it has its own host."""
    for process in psutil.process_iter(["name", "cmdline"]):
        if process.info["name"] == "influxd" and any(folder in word for word in process.info["cmdline"]):
            for thread in process.threads():
                os.setpriority(os.PRIO_PROCESS, thread.id, _LOWEST_PRIORITY)
            # Where the kernel groups by session, only the group's priority counts.
            with contextlib.suppress(OSError):
                Path(f"/proc/{process.pid}/autogroup").write_text(str(_LOWEST_PRIORITY))


def cpu_s(pid: int) -> float:
    """Return the CPU time of all of a process's threads, in user space and in the kernel."""
    times = psutil.Process(pid).cpu_times()
    return times.user + times.system


def peak_bytes(pid: int) -> int:
    """Return the most memory that a process has had resident."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024
