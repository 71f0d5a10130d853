"""Finds the processes to capture from a PID, and checks what can be done with each."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from edge_agent.attach.target import NotPermittedError, Target
from edge_agent.collector import Roots
from edge_agent.discovery import Discovery, commands, procfs
from edge_agent.discovery.process_state import is_stopped
from edge_agent.discovery.table import Process, ProcessTable, read_arguments
from rankwatch.errors import RankwatchError

_FOLDER = re.compile(r"[A-Za-z0-9][\w.-]{0,99}", re.ASCII)
_PYTHON = re.compile(r"/(lib)?python[23]?[^/\s]*( \(deleted\))?$", re.MULTILINE)
# Helper processes of Python and PyTorch. They are never captured.
_HELPERS = ("resource_tracker", "compile_worker", "torch_shm_manager")


@dataclass(frozen=True)
class ProcessRef:
    """A process to record."""

    pid: int
    rank: int | None = None
    name: str = ""

    def __post_init__(self) -> None:
        if self.name and not _FOLDER.fullmatch(self.name):
            raise RankwatchError(f"{self.name!r} cannot name a folder: use letters, digits, `.`, `_` or `-`.")

    @property
    def folder(self) -> str:
        return self.name or (f"pid{self.pid}" if self.rank is None else f"rank{self.rank}")


def find_processes(pid: int) -> list[ProcessRef]:
    """Return the PID if it is a rank, else its workers, else the PID alone. Scans only that PID's tree."""
    Target(pid).check_alive()
    ranks = Discovery(Roots(), node="", only_tree=pid).scan()
    if ranks and all(rank.pid != pid for rank in ranks):
        found = [ProcessRef(rank.pid, rank.rank) for rank in ranks]
    else:
        table = ProcessTable(Roots(), pid)
        table.refresh(frozenset(), ())
        chosen = [p for p in table.processes.values() if p.pid == pid] if ranks else _workers(table, pid)
        # A worker's index among its siblings cannot be found from inside its own process tree.
        found = [ProcessRef(p.pid, p.assigned.rank if p.assigned else None) for p in chosen]
        found = found or [ProcessRef(pid)]
    numbers = [ref.rank for ref in found]
    return [each if numbers.count(each.rank) == 1 else ProcessRef(each.pid) for each in found]


def _workers(table: ProcessTable, pid: int) -> list[Process]:
    """In a tree without ranks, return the processes that loaded torch, or else all Python processes."""

    def is_worker(process: Process) -> bool:
        arguments = read_arguments(process)
        is_helper = any(name in word for word in arguments for name in _HELPERS)
        return not (process.loads_data or is_helper or commands.is_launcher(arguments))

    candidates = sorted(filter(is_worker, table.processes.values()), key=lambda process: process.pid)
    if with_torch := [process for process in candidates if process.recognised]:
        return with_torch
    return [process for process in candidates if _PYTHON.search(procfs.read_text(f"{process.folder}/maps"))]


class ProcessInfo:
    """The current facts about a process. The constructor raises `RankwatchError` if it does not exist."""

    def __init__(self, ref: ProcessRef) -> None:
        self.ref = ref
        self.pid = ref.pid
        self.target = Target(ref.pid)
        self.target.check_alive()
        self._folder = f"/proc/{ref.pid}"
        with self.target.translate_errors():
            self._start_ticks = procfs.read_stat(self._folder).start_ticks
        maps = procfs.read_text(f"{self._folder}/maps")
        self.may_trace = False
        with suppress(OSError), Path(self._folder, "mem").open("rb"):
            self.may_trace = True
        # If the maps are unreadable, assume Python and torch. The capture then fails with advice on
        # privileges.
        self.has_torch = "/libtorch_cpu.so" in maps or not maps
        self.is_python = bool(_PYTHON.search(maps)) or not maps or self._embeds_python()

    @property
    def is_alive(self) -> bool:
        """Whether the process still runs, and its PID has not been reused."""
        try:
            stat = procfs.read_stat(self._folder)
        except OSError:
            return False
        return not stat.dead and stat.start_ticks == self._start_ticks

    @property
    def state(self) -> str:
        """What its main thread is doing: `running`, `sleeping`, `stopped` or `disk_wait`."""
        if is_stopped(Roots(), self.pid):
            return "stopped"
        letter = procfs.read_text(f"{self._folder}/stat").rpartition(") ")[2][:1]
        return {"R": "running", "D": "disk_wait"}.get(letter, "sleeping")

    def _embeds_python(self) -> bool:
        try:
            self.target.interpreter()
        except RankwatchError as error:
            return isinstance(error, NotPermittedError)
        return True


def refusal(pid: int, remedy: str) -> RankwatchError:
    """Return the error for a process that this user may not trace, with the command that would work."""
    if os.geteuid() == 0:
        advice = "Root needs CAP_SYS_PTRACE, and kernel.yama.ptrace_scope under 3."
    else:
        advice = f"Run: {remedy}" if remedy else "Run this as root."
    return NotPermittedError(
        f"This user may not trace PID {pid}. A job of your own that was started with "
        f"`rankwatch run -- COMMAND` needs no privileges. {advice}"
    )
