"""What /proc shows of a process that is exiting, or that its parent has not yet reaped."""

import signal
import time
from typing import NamedTuple

from edge_agent.collector import Roots, Tick
from edge_agent.discovery import procfs

# What a user, a launcher or a scheduler sends to a job that may handle it, save its model and exit.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
# Python always handles SIGINT, and then ends by that same signal.
_HANDLED_MASK = sum(1 << (number - 1) for number in STOP_SIGNALS if number != signal.SIGINT)
_PF_EXITING = 0x4
# Places in /proc/PID/stat, counted from the field after the name.
_STATE, _FLAGS, _THREADS, _START, _STACK, _EXIT_CODE = 0, 6, 17, 19, 25, 49


class Watched(NamedTuple):
    """One process. A later process with the same PID has another start time."""

    pid: int
    folder: str
    start: bytes
    # Without the right to read a process, the kernel shows 0 for its stack's address and its exit code.
    is_readable: bool
    is_ray_worker: bool = False


class Status(NamedTuple):
    is_gone: bool
    is_exiting: bool
    # As `wait` gives it. None if it is not known.
    code: int | None


class Ended(NamedTuple):
    """One source's sighting of an exit. The times are those of the `Exit` message."""

    time_ns: int
    error_ns: int
    code: int | None
    killed_by_kernel: bool = False


def _fields(folder: str) -> list[bytes]:
    try:
        return procfs.read(f"{folder}/stat").rpartition(b") ")[2].split()
    except OSError:
        return []


def find(roots: Roots, pid: int) -> Watched:
    folder = f"{roots.proc}/{pid}"
    fields = _fields(folder)
    if len(fields) <= _STACK:
        return Watched(pid, folder, b"", False)
    return Watched(
        pid,
        folder,
        fields[_START],
        fields[_STACK] != b"0",
        procfs.read_text(f"{folder}/comm").startswith("ray::"),
    )


def read(process: Watched) -> Status:
    fields = _fields(process.folder)
    if len(fields) <= _START or fields[_START] != process.start:
        return Status(True, True, None)
    is_gone = fields[_STATE] in b"ZX" and int(fields[_THREADS]) <= 1
    is_exiting = is_gone or bool(int(fields[_FLAGS]) & _PF_EXITING)
    code = int(fields[_EXIT_CODE]) if is_exiting and process.is_readable and fields[_EXIT_CODE:] else None
    # The code is also 0 just before it is set, and if only the main thread has ended.
    return Status(is_gone, is_exiting, code if is_gone else code or None)


def ended_within(tick: Tick, code: int | None) -> Ended:
    """Return the sighting of an exit that was noticed only now, while the tick's collectors run."""
    now_ns = time.monotonic_ns()
    return Ended(now_ns, now_ns - tick.start_ns, code)


def handles_stop_signal(process: Watched) -> bool:
    """Tell whether a stop signal would run a handler and not end the process. Raises `OSError`."""
    caught = procfs.read(f"{process.folder}/status").partition(b"\nSigCgt:")[2].split(None, 1)
    return bool(caught and int(caught[0], 16) & _HANDLED_MASK)
