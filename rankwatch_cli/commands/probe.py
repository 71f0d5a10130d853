"""Put the in-process probe into a running job, or take it out."""

import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from edge_agent import attach as attaching
from rankwatch.errors import RankwatchError
from rankwatch_cli.options.probe import AgentDataDir, DeviceTiming, agent_sockets
from rankwatch_cli.output.terminal import plain

command = typer.Typer(help=__doc__)

Pid = Annotated[int, typer.Argument(metavar="PID", min=1, help="A rank's own process, not its launcher.")]


@command.command()
def attach(pid: Pid, data_dir: AgentDataDir = None, device_timing: DeviceTiming = False) -> None:
    """Start the probe in a running Python process."""
    sockets = agent_sockets(data_dir)
    listening = [path for path in sockets if os.path.exists(path)]  # noqa: PTH110
    # Root has another default folder, so the command for root spells out this user's.
    folder = Path((listening or sockets)[0]).parents[1]
    with _suggesting_fix("attach", str(pid), "--data-dir", str(folder), *["--device-timing"] * device_timing):
        is_new = attaching.attach(pid, sockets, device_timing=device_timing)
    print(f"The probe is running in PID {pid}." if is_new else f"PID {pid} has the probe already.")
    if is_new and not listening:
        print(plain(f"It will report once an agent runs with --data-dir {folder}."))


@command.command()
def remove(pid: Pid) -> None:
    """Take the probe out of a process, however it got there."""
    with _suggesting_fix("remove", str(pid)):
        was_there = attaching.remove(pid)
    print(f"The probe has left PID {pid}." if was_there else f"PID {pid} has no probe.")


@contextmanager
def _suggesting_fix(*arguments: str) -> Iterator[None]:
    try:
        yield
    except attaching.NotPermittedError as error:
        if os.geteuid() == 0:
            remedy = (
                "Root needs CAP_SYS_PTRACE, and kernel.yama.ptrace_scope under 3. "
                "Neither is needed for a job started with `rankwatch run -- COMMAND`."
            )
        else:
            # sudo has a PATH of its own.
            program = Path(sys.executable).with_name("rankwatch")
            remedy = f"Run: {shlex.join(['sudo', str(program), 'probe', *arguments])}"
        raise RankwatchError(f"{error} {remedy}") from error
