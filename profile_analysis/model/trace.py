"""One profiler trace as columns. Times are microseconds since the trace's `origin_ns`."""

import re
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from profile_analysis.model.calls import Calls, Events, pick
from profile_analysis.model.series import MetricSeries
from profile_analysis.support.intervals import Intervals
from rankwatch._internal.model.columns import Array


class Host(IntEnum):
    """The kind of a call on a host thread."""

    OPERATOR = 0
    ANNOTATION = 1
    RUNTIME = 2


class Work(IntEnum):
    """The kind of an event on a GPU."""

    COMPUTE = 0
    COMM = 1
    COPY = 2
    FILL = 3


class OperatorInputs(NamedTuple):
    """The shape and type of each argument of an operator. An argument that is no tensor has the shape ()."""

    shapes: tuple[tuple[int, ...], ...]
    types: tuple[str, ...]


class CollectiveInfo(NamedTuple):
    """The details that newer traces record for an NCCL kernel."""

    name: str
    group: str
    size_bytes: int


@dataclass(frozen=True)
class GpuEvents(Events):
    """Kernels, copies and fills, in order of their start."""

    work: Array
    # Indexes into `Trace.tracks`.
    stream: Array
    device: Array
    # The row of `Trace.host` that launched it, or -1.
    launch: Array
    size_bytes: Array
    # NaN where the trace has none.
    occupancy_ratio: Array
    # Indexes into `Trace.notes`, or -1.
    note: Array


@dataclass(frozen=True)
class MemoryEvents:
    """Allocations (positive sizes) and frees, in order of time. NaN where an old trace lacks a column."""

    time: Array
    thread: Array
    # The GPU's index, or -1 for the host.
    device: Array
    size_bytes: Array
    address: Array
    allocated_bytes: Array
    reserved_bytes: Array


@dataclass(frozen=True)
class Trace:
    path: Path
    origin_ns: int
    # The origin as a `ts` value of the file.
    origin_ts: int
    rank: int | None
    world_size: int | None
    node: str | None
    gpu_name: str
    batch_size: int | None
    # The global ranks of each process group.
    groups: dict[str, tuple[int, ...]]
    # Lookup tables. The columns below hold indexes into them.
    names: list[str]
    tracks: list[str]
    inputs: list[OperatorInputs]
    call_stacks: list[str]
    notes: list[CollectiveInfo]
    # Operators, annotations and runtime calls. Python calls have their own table, because annotations overlap
    # them without nesting.
    host: Calls
    host_kind: Array
    host_inputs: Array
    host_call_stack: Array
    python: Calls
    gpu: GpuEvents
    memory: MemoryEvents
    series: list[MetricSeries]

    def named(self, pattern: str) -> Array:
        """Return for each of `names` whether the pattern is found in it."""
        search = re.compile(pattern).search
        return np.fromiter((search(name) is not None for name in self.names), bool, len(self.names))

    def host_named(self, pattern: str) -> Array:
        """Return for each host call whether the pattern is found in its name."""
        return np.asarray(self.named(pattern)[self.host.name])

    def local_time(self, time_ns: Array) -> Array:
        return np.asarray((time_ns - self.origin_ns) / 1e3)

    def unix_ns(self, times: Array) -> Array:
        return np.asarray(np.rint(times * 1e3).astype(np.int64) + self.origin_ns)

    @cached_property
    def extent(self) -> Intervals:
        """The interval from the first event to the last."""
        parts = [part for part in (self.host, self.python, self.gpu) if len(part)]
        starts = [part.start.min() for part in parts] + self.memory.time[:1].tolist()
        ends = [part.end.max() for part in parts] + self.memory.time[-1:].tolist()
        return Intervals(np.array([min(starts)]), np.array([max(ends)]))

    @cached_property
    def main_thread(self) -> int:
        """The thread that runs the loop: the one with the step markers, or else the most calls."""
        if len(markers := self.host.thread[self.host_named(STEP_MARKER)]):
            return int(np.bincount(markers).argmax())
        backward = self.host.enclosing(np.arange(len(self.host)), self.host_named(r"^autograd::|Backward"))
        outside_autograd = self.host.thread[backward < 0]
        for threads in (outside_autograd, self.host.thread, self.python.thread):
            if len(threads):
                return int(np.bincount(threads).argmax())
        return -1

    @cached_property
    def gpu_operator(self) -> Array:
        """For each GPU event, the row of `host` of the operator that launched it, or -1."""
        real = (self.host_kind == Host.OPERATOR) & ~self.host_named("^record_param_comms$")
        return self.host.enclosing(self.gpu.launch, real)

    @cached_property
    def gpu_launch_time(self) -> Array:
        """For each GPU event, when the host launched it, or its own start if the launch was not recorded."""
        return np.asarray(np.fmin(pick(self.host.start, self.gpu.launch, np.nan), self.gpu.start))


STEP_MARKER = r"^ProfilerStep#\d{1,15}$"
# Host calls that last as long as their collective. `nccl:` annotations only cover its launch.
HOST_COLLECTIVE = r"^(gloo|mpi|ucc):"
DATA_LOADER = r"^enumerate\(DataPipe\)|DataLoader.*__next__"
ALLOCATOR_CALL = r"^(cuda|hip)(Malloc|HostAlloc|HostMalloc)|^(cu|hip)Mem(Alloc|Create)"

_ELEMENT_BYTES = {"double": 8, "long": 8, "int64": 8, "float": 4, "int": 4, "int32": 4, "float32": 4}
_ELEMENT_BYTES |= {"half": 2, "bfloat16": 2, "float16": 2, "short": 2}


def element_bytes(type_name: str) -> int:
    """Return the bytes in one element of a type, named as in traces. Unlisted types take one byte."""
    return _ELEMENT_BYTES.get(type_name.lower().removeprefix("c10::").partition(" ")[0], 1)
