"""What a rank and its descendants do while its steps have paused. That tells a checkpoint from a hang."""

import platform
import time
from contextlib import suppress

from edge_agent.collector import Rank, Tick
from edge_agent.collectors.sampling import Rates, ReadSchedule, Samples, present
from edge_agent.discovery import commands, procfs
from edge_agent.discovery.table import DATA_WORKER
from edge_agent.support.clock import NS_PER_S
from rankwatch.v1 import measures_pb2 as m

# A rank can have dozens of descendants, so they are not read while it steps.
_PAUSED_AFTER_NS = 2 * NS_PER_S
_PERIOD_S = 2.0
_CPU_RATIO = 0.003
# A monitoring thread may run nvidia-smi every few seconds. A child that young explains no pause.
_MIN_CHILD_AGE_S = 2.0

# Parts of the names in /proc/PID/wchan, which is the kernel function that a thread sleeps in.
_WAITS_FOR_CHILD = ("do_wait", "kernel_wait")
# FUSE, NFS and Lustre do not always put a waiting thread in state D.
_WAITS_FOR_STORAGE = ("request_wait_answer", "fuse_", "rpc_wait", "nfs_", "ptlrpc", "folio_wait")
# A data-loader worker with nothing to do polls its queue.
_WAITS_FOR_WORK = "poll"
_WAITS_FOR_REQUESTS = ("ep_poll", "epoll_wait", "accept")

# The start of /proc/PID/syscall during read(0, ...).
_READS_INPUT = {"x86_64": "0 0x0 ", "aarch64": "63 0x0 "}.get(platform.machine())
_NOTEBOOKS = ("ipykernel", "ipykernel_launcher", "colab_kernel_launcher", "ipython", "IPython", "marimo")


class PausedRanks:
    """Part of the scheduler collector. It runs after the collectors that report operations and marks."""

    def __init__(self, proc: str) -> None:
        self._proc = proc
        self._schedule = ReadSchedule(_PERIOD_S, _CPU_RATIO)
        self._rates = Rates()
        self._moved_ns: dict[Rank, int] = {}

    def read(self, tick: Tick) -> None:
        """Add samples for each rank that has shown no operation and no mark for a while."""
        now_ns = tick.end_ns
        self._moved_ns = {
            rank: now_ns if reading.operations or reading.marks else self._moved_ns.get(rank, now_ns)
            for rank, reading in tick.ranks.items()
        }
        if not self._schedule.due(now_ns):
            return
        with self._schedule.charging(now_ns):
            self._rates.begin(now_ns)
            for rank, moved_ns in self._moved_ns.items():
                if now_ns - moved_ns >= _PAUSED_AFTER_NS:
                    with suppress(OSError):
                        tick.ranks[rank].samples.update(self._samples(rank))

    def _samples(self, rank: Rank) -> Samples:
        own = procfs.read_stat(f"{self._proc}/{rank.pid}")
        if own.dead:
            return {}
        helpers = self._helpers(rank)
        loading = {pid: stat for pid, stat in helpers.items() if _loads_data(pid, helpers)}
        children = {pid: stat for pid, stat in helpers.items() if pid not in loading}
        workers = {pid: stat for pid, stat in loading.items() if stat.name == DATA_WORKER}
        waits = {pid: self._sleeps_in(pid) for pid in (rank.pid, *workers)}
        on_storage = any(stat.blocked for stat in (own, *loading.values())) or any(
            part in wait for wait in waits.values() for part in _WAITS_FOR_STORAGE
        )
        blocked = sum(bool(waits[pid]) and _WAITS_FOR_WORK not in waits[pid] for pid in workers)
        words = procfs.read_text(f"{self._proc}/{rank.pid}/cmdline").rstrip("\0").split("\0")
        listens = any(part in waits[rank.pid] for part in _WAITS_FOR_REQUESTS)
        return present(
            {
                **self._io({rank.pid: own, **helpers}),
                m.MEASURE_LOADER_CPU_USED_RATIO: self._cpu(loading),
                m.MEASURE_CHILD_CPU_USED_RATIO: self._cpu(children),
                m.MEASURE_LOADER_BLOCKED_RATIO: blocked / len(workers) if workers else 0.0,
                m.MEASURE_CHILD_AGE_S: _child_age_s(children, waits[rank.pid]),
                m.MEASURE_BLOCKED_ON_STORAGE: float(on_storage),
                m.MEASURE_WAITS_FOR_USER: float(self._waits_for_user(rank.pid, words)),
                m.MEASURE_WAITS_FOR_REQUESTS: float(listens or commands.title_position(words) is not None),
            }
        )

    def _helpers(self, rank: Rank) -> dict[int, procfs.Stat]:
        found = {}
        for pid in rank.helper_pids:
            with suppress(OSError):
                if not (stat := procfs.read_stat(f"{self._proc}/{pid}")).dead:
                    found[pid] = stat
        return found

    def _sleeps_in(self, pid: int) -> str:
        """Return an empty string if the main thread is running, or if the kernel does not tell."""
        name = procfs.read_text(f"{self._proc}/{pid}/wchan")
        return "" if name == "0" else name

    def _cpu(self, processes: dict[int, procfs.Stat]) -> float | None:
        return _total(
            [
                self._rates.per_s((pid, stat.start_ticks, "cpu"), stat.cpu_ticks / procfs.TICKS_PER_S)
                for pid, stat in processes.items()
            ]
        )

    def _io(self, processes: dict[int, procfs.Stat]) -> dict[m.Measure.ValueType, float | None]:
        """A process's counts include its children that have ended, so a row of short commands shows too."""
        read: list[float | None] = []
        written: list[float | None] = []
        for pid, stat in processes.items():
            with suppress(OSError):
                counts = procfs.read(f"{self._proc}/{pid}/io")
                for rates, key in ((read, b"rchar:"), (written, b"wchar:")):
                    rates.append(self._rates.per_s((pid, stat.start_ticks, key), procfs.field(counts, key)))
        return {m.MEASURE_IO_READ_BYTES_PER_S: _total(read), m.MEASURE_IO_WRITE_BYTES_PER_S: _total(written)}

    def _waits_for_user(self, pid: int, words: list[str]) -> bool:
        if _READS_INPUT and procfs.read_text(f"{self._proc}/{pid}/syscall").startswith(_READS_INPUT):
            return True
        program, *arguments = (word.rpartition("/")[2] for word in words[:4])
        is_prompt = program.startswith("python") and arguments[:1] in ([], ["-i"])
        return is_prompt or any(word in _NOTEBOOKS for word in (program, *arguments))


def _loads_data(pid: int, helpers: dict[int, procfs.Stat]) -> bool:
    """Tell whether a process is a data-loader worker, or was started by one."""
    # The limit ends a loop of parents, which reused PIDs could make.
    for _ in helpers:
        if pid not in helpers:
            break
        if helpers[pid].name == DATA_WORKER:
            return True
        pid = helpers[pid].parent
    return False


def _child_age_s(children: dict[int, procfs.Stat], sleeps_in: str) -> float | None:
    if children and sleeps_in.startswith(_WAITS_FOR_CHILD):
        return 0.0
    now_s = time.clock_gettime(time.CLOCK_BOOTTIME)
    ages = (now_s - stat.start_ticks / procfs.TICKS_PER_S for stat in children.values())
    return min((age for age in ages if age >= _MIN_CHILD_AGE_S), default=None)


def _total(rates: list[float | None]) -> float | None:
    known = [rate for rate in rates if rate is not None]
    return sum(known) if known else None
