"""What the kernel knows of a process's threads and children: CPU times, and data-loader workers."""

import platform
import time
from array import array
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from edge_agent.captures.recorder.processes import ProcessInfo
from edge_agent.discovery import procfs
from edge_agent.discovery.table import DATA_WORKER
from rankwatch._internal.model.columns import Array
from rankwatch.errors import RankwatchError

# Where glibc keeps the kernel's id in the structure that a `pthread_t` points to.
_TID_OFFSETS = {"x86_64": 0x2D0, "aarch64": 0xD0}
# About 24 MB. Later readings are dropped, and their threads' states are then unknown.
_MAX_READINGS = 1_000_000


def workers_of(pid: int) -> list[int]:
    """Return the data-loader workers: children that torch has named so or, for older releases, forks.

    A child that was started as a new program may be another rank, so its workers are left out.
    """
    named, forks = [], []
    for child in sorted(procfs.children(f"/proc/{pid}")):
        is_server = "multiprocessing.forkserver" in procfs.read_text(f"/proc/{child}/cmdline")
        for each in sorted(procfs.children(f"/proc/{child}")) if is_server else [child]:
            with suppress(OSError):
                stat = procfs.read_stat(f"/proc/{each}")
                if stat.name == DATA_WORKER and not stat.dead:
                    named.append(each)
                elif stat.forked and not stat.dead:
                    forks.append(each)
    return named or forks


def _own_tid(folder: str, task: str) -> int:
    """In a container, a process knows its threads by other numbers than the node does."""
    return procfs.innermost_id(folder) or int(task)


def running_threads(pid: int) -> dict[int, bool]:
    """Return whether each thread is running or runnable, by the thread id that its process knows."""
    folders = {task: f"/proc/{pid}/task/{task}" for task in procfs.names(f"/proc/{pid}/task")}
    return {
        _own_tid(folder, task): procfs.read_text(f"{folder}/stat").rpartition(") ")[2].startswith("R")
        for task, folder in folders.items()
    }


def tid_of_pthread(process: ProcessInfo, pthread: int) -> int:
    """Return a thread's id, which Python records only since 3.11. It is 0 once the thread has ended."""
    with suppress(RankwatchError, KeyError, OverflowError):
        return int.from_bytes(process.target.read(pthread + _TID_OFFSETS[platform.machine()], 4), "little")
    return 0


class ThreadClock(NamedTuple):
    """A thread's total time on a CPU and in the queue for one, at each of several Unix times."""

    time_ns: "array[int]"
    cpu_ns: "array[int]"
    queued_ns: "array[int]"

    def running_ratio(self, start_ns: Array, end_ns: Array) -> Array:
        """Return the share of each span in which the thread ran or was ready to."""
        origin_ns = self.time_ns[0]
        times, busy = np.array(self.time_ns) - origin_ns, np.add(self.cpu_ns, self.queued_ns)
        # A span on the edge of the readings is judged by the part that they cover.
        start = np.clip(start_ns - origin_ns, 0, times[-2])
        end = np.clip(end_ns - origin_ns, times[1], times[-1])
        used = np.interp(end, times, busy) - np.interp(start, times, busy)
        return np.asarray(np.clip(used / np.maximum(end - start, 1), 0, 1))


class ThreadClocks:
    """The clocks of a process's threads, by the ids that the process knows. Any user may read them."""

    def __init__(self, pid: int) -> None:
        self.by_tid: dict[int, ThreadClock] = {}
        # When each thread was found to have ended.
        self.ended_ns: dict[int, int] = {}
        self._tasks = f"/proc/{pid}/task"
        self._tids: dict[str, int] = {}
        self._readings = 0

    def read(self) -> None:
        """Add a reading of each thread."""
        known, self._tids = self._tids, {}
        for task in procfs.names(self._tasks):
            folder = f"{self._tasks}/{task}"
            tid = self._tids[task] = known.pop(task, 0) or _own_tid(folder, task)
            with suppress(OSError, ValueError):
                cpu_ns, queued_ns, _ = map(int, procfs.read(f"{folder}/schedstat").split())
                # A kernel that keeps no such statistics gives zeros.
                if cpu_ns and self._readings < _MAX_READINGS:
                    self._add(tid, cpu_ns, queued_ns)
        self.ended_ns |= dict.fromkeys(known.values(), time.time_ns())

    def _add(self, tid: int, cpu_ns: int, queued_ns: int) -> None:
        if (clock := self.by_tid.get(tid)) is None:
            clock = self.by_tid[tid] = ThreadClock(array("q"), array("q"), array("q"))
        if len(clock.cpu_ns) > 1 and clock.cpu_ns[-2] == cpu_ns:
            clock.time_ns[-1] = time.time_ns()
        else:
            self._readings += 1
            for column, value in zip(clock, (time.time_ns(), cpu_ns, queued_ns), strict=True):
                column.append(value)
