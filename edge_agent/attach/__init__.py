"""Loads the probe into a running Python process, and removes it again."""

import os
import platform
import socket
import stat
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from edge_agent.attach import aarch64, payload, x86_64
from edge_agent.attach.injection import SignalFrame, inject
from edge_agent.attach.target import NotPermittedError, Target
from edge_agent.probe import wire
from edge_agent.support.namespaces import socket_in
from rankwatch.errors import RankwatchError

__all__ = ["NotPermittedError", "UnansweredError", "attach", "connect", "remove"]

# A pending call waits for the main thread, which may be in a long collective.
DEFAULT_TIMEOUT_S = 30.0
_POLL_S = 0.002
_MACHINES: dict[str, type[SignalFrame]] = {"x86_64": x86_64.X86Frame, "aarch64": aarch64.ArmFrame}
_REMOTE_EXEC = "import sys; sys.remote_exec(int(sys.argv[1]), sys.argv[2])"
_FIRST_WITH_REMOTE_EXEC = (3, 14)


class UnansweredError(RankwatchError):
    """The request is queued, but the target's main thread has not run it yet."""


def attach(
    pid: int, sockets: Sequence[str], *, device_timing: bool = False, timeout_s: float = DEFAULT_TIMEOUT_S
) -> bool:
    """Start the probe in a process. It reports to the first of the sockets that accepts a connection.

    With no sockets, the probe stays only while it has local callers. Return False if it was already running.
    """
    target = Target(pid)
    if target.has_probe():
        return False
    is_in_container = sockets and not target.shares_namespace("mnt")
    if is_in_container and not any(target.has_folder(Path(path).parent) for path in sockets):
        folder = Path(sockets[-1]).parent
        raise RankwatchError(
            f"PID {pid} is in a container that cannot see {folder}, where the agent listens. Mount that "
            "folder in the container, and give --data-dir the folder above it as the container sees it."
        )
    _run_in(target, payload.starting(sockets, device_timing))
    _wait(target, target.has_probe, timeout_s, "start")
    return True


def remove(pid: int, *, timeout_s: float = DEFAULT_TIMEOUT_S) -> bool:
    """Remove the probe from a process. Return False if the process had no probe."""
    target = Target(pid)
    if not target.has_probe():
        return False
    if not _request_removal(target):
        _run_in(target, "stop()")
    _wait(target, lambda: not target.has_probe(), timeout_s, "stop")
    return True


def connect(target: Target) -> socket.socket | None:
    """Return a connection to the probe's own socket, which needs no ptrace and no main thread."""
    if os.geteuid() not in (0, target.uid):
        return None
    try:
        pid_namespace, shares_network = target.namespace("pid"), target.shares_namespace("net")
    except NotPermittedError:
        # A non-dumpable process hides its namespaces. They may still be the same as ours, so try ours.
        pid_namespace, shares_network = Target(os.getpid()).namespace("pid"), True
    network = f"/proc/{target.pid}/ns/net"
    address = wire.control_address(pid_namespace, target.own_pid)
    try:
        connection = wire.new_socket() if shares_network else socket_in(network, wire.new_socket)
    except OSError:
        return None
    # Any process can bind an abstract address, so check which process is listening.
    if connection.connect_ex(address) or wire.peer_of(connection)[0] != target.pid:
        connection.close()
        return None
    return connection


def _request_removal(target: Target) -> bool:
    if (connection := connect(target)) is None:
        return False
    with connection, suppress(OSError):
        connection.send(wire.encode(wire.MessageKind.REMOVE, {}), socket.MSG_NOSIGNAL)
        return True
    return False


def _run_in(target: Target, code: str) -> None:
    target.check_running()
    interpreter = target.interpreter()
    if interpreter.version >= _FIRST_WITH_REMOTE_EXEC and _remote_exec(target, code):
        return
    machine = _MACHINES.get(platform.machine())
    if machine is None:
        raise RankwatchError(
            f"Attaching works on x86-64 and aarch64, not {platform.machine()}: "
            "start the job with `rankwatch run -- COMMAND`."
        )
    inject(target, interpreter, machine, code)


def _remote_exec(target: Target, code: str) -> bool:
    """Use `sys.remote_exec`. Only the same Python release can call it, so this runs the job's interpreter.

    The job chooses that program, so it is never run for another user or from a container. A set-user-ID
    program lets any process appear to be root's for a moment, so only we or root may be able to write the
    file.
    """
    program = target.program()
    is_ours = target.uid == os.geteuid() and all(map(target.shares_namespace, ("mnt", "user")))
    if not is_ours or not program.name.startswith("python") or not _is_closed_to_others(program):
        return False
    descriptor, script = tempfile.mkstemp(".py", "rankwatch-")
    with os.fdopen(descriptor, "w") as file:
        file.write(payload.from_file(code, script))
    try:
        command = [str(program), "-I", "-S", "-c", _REMOTE_EXEC, str(target.pid), script]
        subprocess.run(command, capture_output=True, check=True, timeout=DEFAULT_TIMEOUT_S)
    except (OSError, subprocess.SubprocessError):
        Path(script).unlink(missing_ok=True)
        return False
    return True


def _is_closed_to_others(path: Path) -> bool:
    """Return whether only root and this user can change or replace the file."""
    try:
        steps = [each.lstat() for each in (path, *path.parents)]
    except OSError:
        return False
    for step in steps:
        is_sticky_folder = stat.S_ISDIR(step.st_mode) and step.st_mode & stat.S_ISVTX
        is_shared = step.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not is_sticky_folder
        if is_shared or step.st_uid not in (0, os.geteuid()):
            return False
    return True


def _wait(target: Target, condition: Callable[[], bool], timeout_s: float, verb: str) -> None:
    deadline = time.monotonic() + timeout_s
    while not condition():
        target.check_alive()
        if time.monotonic() > deadline:
            raise UnansweredError(
                f"The probe in PID {target.pid} did not {verb} within {timeout_s:g} s. The request stays "
                "queued until its main thread next runs Python code; any failure goes to the job's stderr."
            )
        time.sleep(_POLL_S)
