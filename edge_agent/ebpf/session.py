"""One rank's uprobes: its ring buffer, the programs for each of its libraries, and what is attached."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from edge_agent.collector import Membership
from edge_agent.discovery import procfs
from edge_agent.ebpf import events, kernel
from edge_agent.ebpf.events import Event
from edge_agent.ebpf.libraries import Mapped, mapped_libraries, open_library
from edge_agent.ebpf.plan import PROCESS_GROUP_SITES, Field, Plan, Site, Uprobe
from edge_agent.ebpf.process_memory import Memory
from edge_agent.ebpf.toolchain import Programs
from edge_agent.ebpf.tracking.process_groups import GroupMemory

# 12,000 events: more than a second's worth at rates far beyond the overhead budget.
_RING_BYTES = 1 << 20
# A counter that seems to have moved further than this was read from memory that has been freed.
_MAX_COUNTER_ADVANCE = 1 << 24
# ProcessGroupNCCL's base classes and its tensors are laid out in libtorch_cpu.
_INHERITED = (Field.GROUP_RANK, Field.GROUP_NAME, Field.WORK_OP, Field.TENSOR_NUMEL)

# Returns the plan for an open library of a kind.
Planner = Callable[[int, str], Plan]


@dataclass
class _Library:
    name: str
    plan: Plan
    descriptor: int
    layout: kernel.ArrayMap
    programs: dict[Site, int] = field(default_factory=dict)
    attached: dict[Uprobe, int] = field(default_factory=dict)


class UprobeSession:
    """The collector calls `want`, `take` and `read_counter`. The attacher's thread calls the slow methods."""

    def __init__(self, proc: Path, pid: int) -> None:
        self._pid = pid
        self._folder = f"{proc}/{pid}"
        self._resources = ExitStack()
        self._ring: kernel.RingBuffer | None = None
        self._libraries: list[_Library] = []
        self._seen_files: set[tuple[bytes, int]] = set()
        self._code_kib: int | None = None
        self._stale = False
        self._lost = 0
        # Keeps `want` from changing the request while `reconcile` records that the request is met.
        self._lock = threading.Lock()
        self._paused: frozenset[int] = frozenset()
        # Sites that are detached now because their calls are seen elsewhere, and sites that ever were.
        self._redundant: frozenset[int] = frozenset()
        self._ever_redundant: frozenset[int] = frozenset()
        self._torch_offsets: dict[Field, int] | None = None
        self.memory = Memory(self._folder)
        self.group_memory: GroupMemory | None = None
        # The addresses of libtorch_cuda's code and NCCL's. A call of NCCL from there is not the job's own.
        self.library_code: list[range] = []
        # Since when all uprobes have been attached, on the agent's clock.
        self.watched_since_ns: int | None = None
        # Whether the kernel emulates the instruction, for each site that has a uprobe.
        self.sites: dict[int, bool] = {}
        # Every site that has had a hit. A uprobe that is never hit costs nothing, so it is never paused.
        self.hit_sites: frozenset[int] = frozenset()
        self.notes: list[str] = []
        # Notes on what the uprobes on NCCL itself, and those on JAX, cannot see. A job may need neither.
        self.nccl_notes: list[str] = []
        self.jax_notes: list[str] = []
        # Whether the process's libraries have been inspected.
        self.inspected = False
        self.failed = False

    def want(self, attached: bool, redundant: frozenset[int] = frozenset()) -> bool:
        """Ask for all needed uprobes, or only for those never hit. Return whether to call `reconcile`."""
        paused = frozenset() if attached else self.hit_sites
        # Reading the maps takes milliseconds and a lock that the job needs, so do it only for new code.
        try:
            code_kib = procfs.field(procfs.read(f"{self._folder}/status"), b"VmLib:")
        except OSError:
            return False
        with self._lock:
            grown, changed = (
                code_kib != self._code_kib,
                (paused, redundant) != (self._paused, self._redundant),
            )
            self._stale |= grown
            self._code_kib, self._paused, self._redundant = code_kib, paused, redundant
            if paused:
                self.watched_since_ns = None
        return grown or changed

    def reconcile(self, programs: Programs, planner: Planner, closers: Executor) -> None:
        """Look for new libraries, then attach and detach as asked."""
        with self._lock:
            stale, self._stale = self._stale, False
        if stale:
            self._find_libraries(programs, planner)
        paused, redundant = self._paused, self._redundant
        self._ever_redundant |= redundant
        unwanted = paused | redundant
        self._detach(lambda uprobe: uprobe.site in unwanted, closers)
        added = False
        for library in self._libraries:
            for uprobe in sorted(set(library.plan.uprobes) - library.attached.keys()):
                if uprobe.site in unwanted:
                    continue
                try:
                    self._attach(library, uprobe, programs)
                    added |= uprobe.site not in self._ever_redundant
                except OSError as error:
                    # Starts without their ends would look like a hang.
                    self._give_up(library, error, closers)
                    break
        with self._lock:
            if not (paused or self._paused) and self.sites and (added or self.watched_since_ns is None):
                self.watched_since_ns = time.monotonic_ns()
        self.inspected = True

    def _find_libraries(self, programs: Programs, planner: Planner) -> None:
        try:
            found = mapped_libraries(Path(self._folder, "maps").read_bytes())
        except OSError as error:
            self._note("its memory map", error)
            return
        for mapped in sorted(found, key=lambda each: each.kind != "torch"):
            if (mapped.device, mapped.inode) not in self._seen_files:
                self._seen_files.add((mapped.device, mapped.inode))
                try:
                    self._add_library(mapped, planner)
                except OSError as error:
                    self._note(mapped.name, error)

    def _add_library(self, mapped: Mapped, planner: Planner) -> None:
        descriptor = open_library(self._folder, mapped)
        self._resources.callback(os.close, descriptor)
        plan = planner(descriptor, mapped.kind)
        if mapped.kind == "torch":
            self._torch_offsets = plan.offsets
        elif any(uprobe.site in PROCESS_GROUP_SITES for uprobe in plan.uprobes):
            if self._torch_offsets is None:
                # Its base classes are in libtorch_cpu, which is mapped later. Try this file again then.
                self._seen_files.discard((mapped.device, mapped.inode))
                return
            plan = self._with_base_classes(plan, self._torch_offsets)
        if mapped.kind in ("torch_cuda", "nccl"):
            self.library_code = [*self.library_code, mapped.code]
        notes = {"nccl": self.nccl_notes, "jax": self.jax_notes}.get(mapped.kind, self.notes)
        notes += [f"{mapped.name}: {note}" for note in plan.notes]
        if not plan.uprobes:
            return
        if self._ring is None:
            self._ring = kernel.RingBuffer(_RING_BYTES, events.EVENT_BYTES)
            self._resources.callback(self._ring.close)
        layout = kernel.ArrayMap([0, *(plan.offsets.get(member, 0) for member in Field)])
        self._resources.callback(os.close, layout.descriptor)
        self._libraries = [*self._libraries, _Library(mapped.name, plan, descriptor, layout)]
        self._list_sites()

    def _with_base_classes(self, plan: Plan, base: dict[Field, int]) -> Plan:
        if Field.GROUP_RANK not in base:
            uprobes = [uprobe for uprobe in plan.uprobes if uprobe.site not in PROCESS_GROUP_SITES]
            return Plan(uprobes, plan.offsets, ["ProcessGroupNCCL is not read: its base class is unknown"])
        offsets = plan.offsets | {member: base[member] for member in _INHERITED if member in base}
        self.group_memory = GroupMemory(self.memory, offsets)
        return Plan(plan.uprobes, offsets, plan.notes)

    def _list_sites(self) -> None:
        uprobes = (uprobe for library in self._libraries for uprobe in library.plan.uprobes)
        self.sites = {uprobe.site: uprobe.emulated for uprobe in uprobes}

    def _attach(self, library: _Library, uprobe: Uprobe, programs: Programs) -> None:
        method = programs.attach_method
        if uprobe.site not in library.programs and self._ring:
            maps = {programs.layouts: library.layout.descriptor, programs.events: self._ring.descriptor}
            library.programs[uprobe.site] = method.load(programs.instructions[uprobe.site], maps)
            self._resources.callback(os.close, library.programs[uprobe.site])
        program, offset = library.programs[uprobe.site], uprobe.file_offset
        library.attached[uprobe] = method.attach(program, library.descriptor, offset, self._pid)

    def _detach(self, chosen: Callable[[Uprobe], bool], closers: Executor) -> None:
        for library in self._libraries:
            for uprobe in list(filter(chosen, library.attached)):
                # The kernel removes the breakpoint and then waits tens of milliseconds for hits in progress.
                closers.submit(os.close, library.attached.pop(uprobe))

    def _give_up(self, library: _Library, error: OSError, closers: Executor) -> None:
        self._note(library.name, error)
        self._detach(library.attached.__contains__, closers)
        self._libraries = [other for other in self._libraries if other is not library]
        self._list_sites()

    def fail(self, error: Exception, closers: Executor) -> None:
        """Stop watching this rank, after an error that `reconcile` did not expect."""
        self._detach(lambda _: True, closers)
        self.notes.append(f"cannot attach uprobes to process {self._pid}: {type(error).__name__}: {error}")
        self.watched_since_ns, self.failed = None, True

    def _note(self, what: str, error: OSError) -> None:
        note = f"cannot attach uprobes to {what}: {error.strerror}"
        if not isinstance(error, ProcessLookupError | FileNotFoundError) and note not in self.notes:
            self.notes.append(note)

    def take(self) -> tuple[list[Event], int]:
        """Return the new events, and how many were lost to a full ring."""
        records = self._ring.take() if self._ring else b""
        before = self._lost
        if len(records) > _RING_BYTES // 2:
            self._lost = max(before, sum(library.layout.read()[0] for library in self._libraries))
        taken = list(events.decode(records))
        self.hit_sites |= {event.site for event in taken}
        return taken, self._lost - before

    def read_counter(self, membership: Membership, last: Event) -> int:
        """Return the number of the group's latest collective from the job's memory, or -1."""
        is_gloo = membership.source == "gloo"
        rank_field = Field.GROUP_RANK if is_gloo else Field.NCCL_RANK
        counter_field = Field.GLOO_COUNTER if is_gloo else Field.NCCL_COUNTERS
        with suppress(OSError):
            for offsets in (library.plan.offsets for library in self._libraries):
                if counter_field not in offsets:
                    continue
                place = self.memory.unpack("<2i", last.address + offsets[rank_field])
                if place != (last.rank, last.size):
                    continue
                # gloo's counter includes the latest collective. NCCL's already has the next number.
                address = last.address + offsets[counter_field] if is_gloo else last.work
                seq: int = self.memory.unpack("<I" if is_gloo else "<Q", address)[0] - (not is_gloo)
                if last.seq <= seq < last.seq + _MAX_COUNTER_ADVANCE:
                    return seq
        return -1

    def detach_hot(self, closers: Executor) -> None:
        """Detach the uprobes that cost the job anything."""
        self._detach(lambda uprobe: uprobe.site in self.hit_sites, closers)

    def close(self, closers: Executor) -> None:
        self._detach(lambda _: True, closers)
        self._resources.close()
