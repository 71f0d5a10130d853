"""Uprobes on processes that a test has started, ticking as fast as the test likes."""

import os
import time
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest

from edge_agent.collector import JobIdentity, Rank, RankReading, Roots, Tick
from edge_agent.collectors.collectives.uprobes import UprobeCollector
from edge_agent.ebpf.libraries import mapped_libraries, open_library
from edge_agent.ebpf.toolchain import UnavailableError, compile_programs
from tests.jobs import wait_until


@cache
def _compiled():
    try:
        return compile_programs(Roots())
    except UnavailableError as error:
        return str(error)


def need_uprobes():
    """Return the programs. Skip where the kernel lacks uprobes; in CI, a lack of root or BCC is a failure."""
    if isinstance(outcome := _compiled(), str):
        lacking = outcome.startswith(("the kernel has no", "no BPF ring buffer")) or not os.environ.get("CI")
        (pytest.skip if lacking else pytest.fail)(outcome)
    return outcome


def breakpoints(pid):
    """Count the pages of a process's probed libraries in which the code differs from the file's."""
    count = 0
    for library in mapped_libraries(Path(f"/proc/{pid}/maps").read_bytes()):
        start, end = (int(edge, 16) for edge in library.addresses.split("-"))
        lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
        [offset] = (int(line.split()[2], 16) for line in lines if line.startswith(f"{start:08x}-"))
        page = os.sysconf("SC_PAGE_SIZE")
        with (
            open(f"/proc/{pid}/mem", "rb", 0) as memory,  # noqa: PTH123
            open(f"/proc/{pid}/pagemap", "rb", 0) as pagemap,  # noqa: PTH123
            os.fdopen(open_library(f"/proc/{pid}", library), "rb") as file,
        ):
            entries = memoryview(os.pread(pagemap.fileno(), (end - start) // page * 8, start // page * 8))
            # A breakpoint is written into a private copy: a page that is present, and not the file's.
            for index in (index for index, entry in enumerate(entries.cast("Q")) if entry >> 61 == 0b100):
                in_memory = os.pread(memory.fileno(), page, start + index * page)
                count += in_memory != os.pread(file.fileno(), page, offset + index * page)
    return count


class Row(NamedTuple):
    op: int
    seq: int
    start_ns: int
    end_ns: int
    peer: int
    size_bytes: int


class Watcher:
    """Gathers what the collector reports of the given PIDs, which are ranks 0, 1 and so on."""

    def __init__(self, pids, world_size=None):
        need_uprobes()
        job = JobIdentity("id", "the-job", len(pids) if world_size is None else world_size)
        self.ranks = [Rank(pid, pid, rank, job) for rank, pid in enumerate(pids)]
        self.collector = UprobeCollector(Roots(), budget_ratio=1)
        self._end_ns = time.monotonic_ns()
        self.forget()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.collector.close()

    def forget(self):
        # For each rank: its rows by membership, and its readings.
        self.rows = [defaultdict(list) for _ in self.ranks]
        self.readings = [[] for _ in self.ranks]

    def tick(self):
        start_ns, self._end_ns = self._end_ns, time.monotonic_ns()
        tick = Tick(start_ns, self._end_ns, {rank: RankReading() for rank in self.ranks})
        self.health = self.collector.collect(tick)
        self.latest = list(tick.ranks.values())
        for reading, rows, readings in zip(self.latest, self.rows, self.readings, strict=True):
            readings.append(reading)
            for membership, columns in reading.operations.items():
                rows[membership] += map(
                    Row._make, zip(*(columns[name].tolist() for name in Row._fields), strict=True)
                )

    def until(self, condition, what):
        return wait_until(lambda: self.tick() or condition(), what)

    def attach(self):
        self.until(lambda: not any(reading.partial for reading in self.latest), "the probes to be attached")
        self.forget()
        return self

    def group(self, rank, name):
        """The rank's rows in the group of that name."""
        return [
            row for membership, rows in self.rows[rank].items() if membership.group == name for row in rows
        ]

    def waiting_calls(self):
        """For each rank, the number, kind and size of each call that it waited in at the last tick."""
        return [
            [(call.seq, call.op, call.size_bytes) for call in reading.waiting_calls.values()]
            for reading in self.latest
        ]

    def marks(self, rank):
        return [mark for reading in self.readings[rank] for mark, _ in reading.marks]
