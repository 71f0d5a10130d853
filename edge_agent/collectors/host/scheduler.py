"""Each rank's CPU use, the time that it waits for a core or for storage, and what it does in a pause."""

from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field

from edge_agent.collector import Collector, Health, Rank, Roots, Tick
from edge_agent.collectors.host.paused_ranks import PausedRanks
from edge_agent.collectors.sampling import Rates, Samples
from edge_agent.discovery import procfs
from edge_agent.support.clock import NS_PER_S
from rankwatch.v1 import measures_pb2 as m

# One sample of a process's state is only 0 or 1, so this many samples are averaged.
_AVERAGED_SAMPLES = 10


@dataclass
class _Waits:
    own: deque[float] = field(default_factory=lambda: deque(maxlen=_AVERAGED_SAMPLES))
    helpers: deque[float] = field(default_factory=lambda: deque(maxlen=_AVERAGED_SAMPLES))
    # When each helper was last read, and its count of blocked time then.
    helper_counts: dict[int, tuple[int, int]] = field(default_factory=dict)
    turn: int = 0


class SchedulerCollector(Collector):
    """Reads the main thread, which launches the rank's work. For storage waits it also reads the helpers."""

    name = "scheduler"

    def __init__(self, roots: Roots) -> None:
        self._proc = str(roots.proc)
        self._rates = Rates()
        self._waits: dict[Rank, _Waits] = {}
        self._paused = PausedRanks(self._proc)

    def collect(self, tick: Tick) -> Health:
        self._rates.begin(tick.end_ns)
        self._waits = {rank: self._waits.get(rank) or _Waits() for rank in tick.ranks}
        # Before Linux 5.14 this setting does not exist, and the kernel always counts.
        counted = procfs.read_text(f"{self._proc}/sys/kernel/task_delayacct").strip() != "0"
        for rank, reading in tick.ranks.items():
            with suppress(OSError):
                self._read(rank, reading.samples, tick.end_ns, counted=counted)
        self._paused.read(tick)
        if counted:
            return Health()
        detail = "time blocked on storage is only sampled: `sysctl kernel.task_delayacct=1` makes it exact"
        return Health.degraded(detail)

    def _read(self, rank: Rank, samples: Samples, now_ns: int, *, counted: bool) -> None:
        folder = f"{self._proc}/{rank.pid}"
        stat = procfs.read_stat(folder)
        if stat.dead:
            return
        key = rank.incarnation
        if (used := self._rates.per_s((key, "cpu"), stat.cpu_ticks / procfs.TICKS_PER_S)) is not None:
            samples[m.MEASURE_CPU_USED_RATIO] = used

        waits = self._waits[rank]
        if counted:
            blocked = self._rates.per_s((key, "io"), stat.io_wait_ticks / procfs.TICKS_PER_S)
        else:
            waits.own.append(stat.blocked)
            blocked = _mean(waits.own)
        self._sample_helper(rank, waits, now_ns, counted=counted)
        if blocked is not None:
            samples[m.MEASURE_IO_WAIT_RATIO] = min(max(blocked, _mean(waits.helpers) or 0.0), 1.0)

        running_ns, queued_ns = map(int, procfs.read(f"{folder}/schedstat").split()[:2])
        # A kernel that keeps no such counts shows zeros.
        if running_ns and (queued := self._rates.per_s((key, "queue"), queued_ns / NS_PER_S)) is not None:
            samples[m.MEASURE_RUN_QUEUE_RATIO] = min(queued, 1.0)

    def _sample_helper(self, rank: Rank, waits: _Waits, now_ns: int, *, counted: bool) -> None:
        """Data-loader workers do the reading. They behave alike, so sample only one in each tick."""
        if not rank.helper_pids:
            waits.helpers.clear()
            return
        waits.turn += 1
        pid = rank.helper_pids[waits.turn % len(rank.helper_pids)]
        with suppress(OSError):
            stat = procfs.read_stat(f"{self._proc}/{pid}")
            if not counted:
                waits.helpers.append(stat.blocked)
                return
            then_ns, then_ticks = waits.helper_counts.get(pid, (now_ns, 0))
            if now_ns > then_ns and stat.io_wait_ticks >= then_ticks:
                blocked_s = (stat.io_wait_ticks - then_ticks) / procfs.TICKS_PER_S
                waits.helpers.append(blocked_s * NS_PER_S / (now_ns - then_ns))
            waits.helper_counts = {k: v for k, v in waits.helper_counts.items() if k in rank.helper_pids}
            waits.helper_counts[pid] = (now_ns, stat.io_wait_ticks)


def _mean(samples: deque[float]) -> float | None:
    return sum(samples) / _AVERAGED_SAMPLES if len(samples) == _AVERAGED_SAMPLES else None
