"""The process table, kept current with as few reads as possible."""

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from edge_agent.collector import Roots
from edge_agent.discovery import procfs
from edge_agent.discovery.environment import AssignedRank, assigned_rank, read_environment
from rankwatch.errors import RankwatchError

# Processes import their libraries early, so a process is checked again after this share of its age...
_RECHECK_AGE_RATIO = 0.1
# ...and at least this often, for a notebook or a pool's worker that turns into a job much later.
_MAX_RECHECK_S = 30.0
# Each of the libraries below maps more than this, so smaller processes need no reading of their maps.
_MIN_FRAMEWORK_BYTES = 64 << 20
_FRAMEWORKS = ("/libtorch_cpu.so", "/libnccl.so", "/librccl.so")
# The threads that torch and NCCL start for a process group. NCCL names its own only with
# NCCL_SET_THREAD_NAME=1, so a job that uses it without torch is mostly known by its GPU memory.
_GROUP_THREADS = ("gloo_tcp_loop", "pt_gloo_runloop", "pt_nccl_watchdg", "NCCL ")
DATA_WORKER = "pt_data_worker"
_UID = re.compile(r"^Uid:\s+(\d+)", re.MULTILINE)


@dataclass(eq=False)
class Process:
    """One program in one process. After an exec, or when a PID is reused, there is a new `Process`."""

    pid: int
    folder: str
    stat: procfs.Stat
    # It has loaded a framework or holds GPU memory. The fields below are read only if this is true.
    recognised: bool = False
    holds_gpu: bool = False
    has_group: bool = False
    arguments: tuple[str, ...] = ()
    retitled: bool = False
    uid: int = 0
    environment: dict[str, str] = field(default_factory=dict)
    assigned: AssignedRank | None = None
    recheck_at_s: float = 0.0
    searched_at_bytes: int = 0

    @property
    def loads_data(self) -> bool:
        """Whether torch has named it as a data-loader worker."""
        return self.stat.name == DATA_WORKER


class ProcessTable:
    """All processes, or one process and its descendants."""

    def __init__(self, roots: Roots, only_tree: int | None) -> None:
        self._proc = str(roots.proc)
        self._only_tree = only_tree
        self._seeds = set() if only_tree is None else {only_tree}
        self._gpu_pids: frozenset[int] = frozenset()
        self.processes: dict[int, Process] = {}
        self.now_s = 0.0
        if only_tree is not None:
            folder = Path(self._proc, str(only_tree), "task", str(only_tree))
            if folder.exists() and not (folder / "children").exists():
                raise RankwatchError("--only-tree needs a kernel built with CONFIG_PROC_CHILDREN")

    def age_s(self, process: Process) -> float:
        return self.now_s - process.stat.start_ticks / procfs.TICKS_PER_S

    def ancestors(self, process: Process) -> Iterator[Process]:
        """Yield the parent, its parent and so on, as far as they are in the table."""
        seen = {process.pid}
        while (parent := self.processes.get(process.stat.parent)) and parent.pid not in seen:
            seen.add(parent.pid)
            yield parent
            process = parent

    def refresh(self, gpu_pids: frozenset[int], ranks: Container[Process]) -> bool:
        """Update the table, and return whether any change affects a job."""
        self.now_s = float(procfs.read(f"{self._proc}/uptime").split()[0])
        fresh_gpu_pids, self._gpu_pids = gpu_pids - self._gpu_pids, gpu_pids
        before, self.processes = self.processes, {}
        touched: list[Process] = []
        if self._only_tree is None:
            pending = [int(name) for name in reversed(procfs.names(self._proc)) if name.isdigit()]
        else:
            # An orphan stays in the tree in which it was started.
            pending, self._seeds = [*reversed(before), *self._seeds], set()
        started: set[int] = set() if before else set(pending)
        while pending:
            pid = pending.pop()
            if pid in self.processes:
                continue
            process = known = before.get(pid)
            due = known is None or known.recheck_at_s <= self.now_s or pid in fresh_gpu_pids
            if due or known in ranks or (known and self._only_tree is not None):
                process = self._restat(pid, known, may_be_new=self._only_tree is None or pid in started)
            if process is None:
                continue
            self.processes[pid] = process
            due = due or process is not known
            if due and (self._inspect(process) or process is not known):
                touched.append(process)
            if self._only_tree is not None:
                all_threads = (due or not process.recognised) and process.stat.threads > 1
                children = procfs.children(process.folder, None if all_threads else [str(pid)])
                started.update(children)
                pending += children
        touched += (process for pid, process in before.items() if self.processes.get(pid) is not process)
        return any(
            process.recognised or any(ancestor.recognised for ancestor in self.ancestors(process))
            for process in touched
        )

    def _restat(self, pid: int, known: Process | None, *, may_be_new: bool) -> Process | None:
        folder = f"{self._proc}/{pid}"
        try:
            stat = procfs.read_stat(folder)
        except OSError:
            return None
        if stat.dead:
            return None
        if known is None or known.stat.start_ticks != stat.start_ticks:
            return Process(pid, folder, stat) if may_be_new else None
        # An exiting process has no image any more. That must not look like an exec.
        if stat.virtual_bytes:
            if known.stat.image != stat.image:
                return Process(pid, folder, stat)
            known.stat = stat
        return known

    def _inspect(self, process: Process) -> bool:
        """Read what the process has loaded and started by now, and return whether that has changed."""
        process.recheck_at_s = self.now_s + min(self.age_s(process) * _RECHECK_AGE_RATIO, _MAX_RECHECK_S)
        if not process.stat.virtual_bytes or process.loads_data:
            return False
        before = (process.recognised, process.holds_gpu, process.has_group, process.arguments)
        process.holds_gpu |= process.pid in self._gpu_pids
        if not process.recognised and (process.holds_gpu or self._has_framework(process)):
            self._recognise(process)
        if process.recognised:
            if arguments := read_arguments(process):
                process.retitled |= process.arguments not in ((), arguments) or "::" in arguments[0]
                process.arguments = arguments
            process.has_group = process.has_group or _has_group_threads(process)
        return before != (process.recognised, process.holds_gpu, process.has_group, process.arguments)

    def _has_framework(self, process: Process) -> bool:
        size = process.stat.virtual_bytes
        if size < _MIN_FRAMEWORK_BYTES or size == process.searched_at_bytes:
            return False
        process.searched_at_bytes = size
        maps = procfs.read_text(f"{process.folder}/maps")
        return any(library in maps for library in _FRAMEWORKS)

    def _recognise(self, process: Process) -> None:
        if uid := _UID.search(procfs.read_text(f"{process.folder}/status")):
            process.recognised = True
            process.uid = int(uid[1])
            environment = read_environment(process.folder)
            process.retitled = environment is None
            process.environment = environment or {}
            process.assigned = assigned_rank(process.environment)


def read_arguments(process: Process) -> tuple[str, ...]:
    """Return the command line, or the title that has replaced it."""
    return tuple(filter(None, procfs.read_text(f"{process.folder}/cmdline").split("\0")))


def _has_group_threads(process: Process) -> bool:
    tasks = f"{process.folder}/task"
    return process.stat.threads > 1 and any(
        procfs.read_text(f"{tasks}/{tid}/comm").startswith(_GROUP_THREADS) for tid in procfs.names(tasks)
    )
