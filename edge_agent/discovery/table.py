"""The process table, kept current with as few reads as possible."""

import os
import re
from collections.abc import Collection, Container, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakSet

from edge_agent.collector import Roots
from edge_agent.discovery import commands, jax, procfs, ray
from edge_agent.discovery.environment import AssignedRank, assigned_rank, number, read_environment
from edge_agent.discovery.naming import Watch
from rankwatch.errors import RankwatchError

# Processes import their libraries early, so a process is checked again after this share of its age...
_RECHECK_AGE_RATIO = 0.1
# ...and at least this often, for a notebook or a pool's worker that turns into a job much later.
_MAX_RECHECK_S = 30.0
# Each of the libraries below maps more than this, so smaller processes need no reading of their maps.
_MIN_FRAMEWORK_BYTES = 64 << 20
_FRAMEWORKS = ("/libtorch_cpu.so", "/libnccl.so", "/librccl.so", *jax.LIBRARIES)
# The threads that torch and NCCL start for a process group. NCCL names its own only with
# NCCL_SET_THREAD_NAME=1, so a job that uses it without torch is mostly known by its GPU memory.
_GROUP_THREADS = ("gloo_tcp_loop", "pt_gloo_runloop", "pt_nccl_watchdg", "NCCL ")
# The names that a Python process has, before and after torch or Ray has renamed it.
_PYTHON_NAMES = ("python", "pt_", "ray::")
# A pattern of --watch also fits commands such as grep, which end sooner than this.
_MIN_NAMED_AGE_S = 2.0
DATA_WORKER = "pt_data_worker"
_UID = re.compile(r"^Uid:\s+(\d+)", re.MULTILINE)


@dataclass(eq=False)
class Process:
    """One program in one process. After an exec, or when a PID is reused, there is a new `Process`."""

    pid: int
    folder: str
    stat: procfs.Stat
    # It has the threads of a process group, but its libraries may not be read.
    is_unreadable: bool = False
    # It has loaded a framework, holds GPU memory or is named. The fields below are read only if this is true.
    recognised: bool = False
    holds_gpu: bool = False
    has_group: bool = False
    # It has loaded JAX and started gRPC, as a process of a multi-process job does.
    has_jax: bool = False
    # Its parent is a rank that started it as another rank, as Lightning's own launcher does.
    is_peer: bool = False
    named: Watch | None = None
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

    @property
    def network(self) -> str:
        """Its network namespace."""
        return procfs.link(f"{self.folder}/ns/net")

    def traits(self) -> tuple[object, ...]:
        """Return what may change as it runs, and decides whether it is a rank."""
        return self.is_unreadable, self.recognised, self.holds_gpu, self.has_group, self.named, self.arguments


class ProcessTable:
    """All processes, or one process and its descendants."""

    def __init__(self, roots: Roots, only_tree: int | None, watches: Collection[Watch] = ()) -> None:
        self._proc = str(roots.proc)
        self._only_tree = only_tree
        self._seeds = set() if only_tree is None else {only_tree}
        self._gpu_pids: frozenset[int] = frozenset()
        self._grouped: WeakSet[Process] = WeakSet()
        self.processes: dict[int, Process] = {}
        self.now_s = 0.0
        self._patterns = [watch for watch in watches if not watch.pid]
        self._named_pids = {watch.pid: watch for watch in watches if watch.pid}
        # When each named PID's process started, or None if there was none. A PID may be reused.
        self.named_starts: dict[int, int | None] = {}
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
        for pid in self._named_pids:
            self.named_starts.setdefault(pid, None)
        touched += self._inspect_relatives([process for process in touched if process.has_group])
        for process in touched:
            if process.assigned or "LOCAL_RANK" in process.environment:
                self._compare_with_parent(process)
        touched += (process for pid, process in before.items() if self.processes.get(pid) is not process)
        return any(
            process.recognised
            or process.is_unreadable
            or any(ancestor.recognised for ancestor in self.ancestors(process))
            for process in touched
        )

    def _inspect_relatives(self, grouped: list[Process]) -> list[Process]:
        """Peers form their group at the same moment, so look at once at those that may be peers."""
        fresh = [process for process in grouped if process not in self._grouped]
        self._grouped.update(fresh)
        parents, pids = {process.stat.parent for process in fresh}, {process.pid for process in fresh}
        near = parents | pids
        changed = [
            process
            for process in (self.processes.values() if fresh else ())
            if (process.stat.parent in near or process.pid in parents) and not process.has_group
            if self._restat(process.pid, process, may_be_new=False) is process and self._inspect(process)
        ]
        self._grouped.update(process for process in changed if process.has_group)
        return changed

    def _compare_with_parent(self, process: Process) -> None:
        """Tell a rank that was given to this process from one that it only inherited."""
        parent, own = self.processes.get(process.stat.parent), process.environment
        if parent and ray.is_worker(process.arguments):
            # Workers inherit the rank of a raylet that srun or a PyTorchJob started.
            # Older verl gives its rank 0 no master.
            if "MASTER_ADDR" not in own or process.assigned == assigned_rank(
                read_environment(parent.folder) or {}
            ):
                process.assigned = None
        elif parent and parent.recognised and not commands.is_launcher(parent.arguments):
            given = parent.environment
            is_copy = "LOCAL_RANK" not in given and own.get("RANK") == given.get("RANK")
            if is_copy and number(own, "LOCAL_RANK") and number(own, "WORLD_SIZE"):
                process.is_peer, process.assigned = True, parent.assigned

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
        before = process.traits()
        process.named = process.named or self._watch_of(process)
        process.holds_gpu |= process.pid in self._gpu_pids
        if not process.recognised and (process.holds_gpu or process.named or self._has_framework(process)):
            self._recognise(process)
        if process.recognised:
            if arguments := read_arguments(process):
                process.retitled |= process.arguments not in ((), arguments) or "::" in arguments[0]
                process.arguments = arguments
            process.has_group = process.has_group or _has_group(process)
        return before != process.traits()

    def _watch_of(self, process: Process) -> Watch | None:
        pid, start = process.pid, process.stat.start_ticks
        if pid in self._named_pids and self.named_starts.setdefault(pid, start) == start:
            return self._named_pids[pid]
        if not self._patterns or self.age_s(process) < _MIN_NAMED_AGE_S or pid == os.getpid():
            return None
        arguments = read_arguments(process)
        return next((watch for watch in self._patterns if watch.matches(arguments)), None)

    def _has_framework(self, process: Process) -> bool:
        size = process.stat.virtual_bytes
        if size < _MIN_FRAMEWORK_BYTES or size == process.searched_at_bytes:
            return False
        process.searched_at_bytes = size
        maps = procfs.read_text(f"{process.folder}/maps")
        if not maps and process.stat.name.startswith(_PYTHON_NAMES) and not process.is_unreadable:
            # Anyone may read the names of a process's threads.
            process.is_unreadable = any(name.startswith(_GROUP_THREADS) for name in _thread_names(process))
            process.uid = _read_uid(process) or 0
        return any(library in maps for library in _FRAMEWORKS)

    def _recognise(self, process: Process) -> None:
        if (uid := _read_uid(process)) is not None:
            process.recognised = True
            process.uid = uid
            environment = read_environment(process.folder)
            process.retitled = environment is None
            process.environment = environment or {}
            process.assigned = assigned_rank(process.environment)


def read_arguments(process: Process) -> tuple[str, ...]:
    """Return the command line, or the title that has replaced it."""
    return tuple(filter(None, procfs.read_text(f"{process.folder}/cmdline").split("\0")))


def _read_uid(process: Process) -> int | None:
    found = _UID.search(procfs.read_text(f"{process.folder}/status"))
    return int(found[1]) if found else None


def _thread_names(process: Process) -> Iterator[str]:
    tasks = f"{process.folder}/task"
    for thread in procfs.names(tasks) if process.stat.threads > 1 else ():
        yield procfs.read_text(f"{tasks}/{thread}/comm")


def _has_group(process: Process) -> bool:
    """Return whether it has joined torch's, NCCL's or JAX's group, or is a worker of Ray Train."""
    has_grpc = False
    for name in _thread_names(process):
        if name.startswith(_GROUP_THREADS):
            return True
        has_grpc |= name.startswith(jax.GRPC_THREAD)
    if not has_grpc:
        return False
    if ray.is_worker(process.arguments):
        # All of Ray's many workers run gRPC, and reading the maps of each would cost too much.
        process.has_jax = bool(jax.probe_note(process.folder))
        return process.has_jax or bool(ray.read_train_log(process.folder, process.uid))
    maps = procfs.read_text(f"{process.folder}/maps")
    process.has_jax = any(library in maps for library in jax.LIBRARIES)
    return process.has_jax and jax.has_coordinator(process.folder, maps)
