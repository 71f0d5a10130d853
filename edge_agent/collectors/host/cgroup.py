"""The resource use and the limits of each rank's container, and its OOM kills."""

import functools
import re
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, TypeVar

from edge_agent.collector import Collector, Health, Rank, Roots, Tick
from edge_agent.collectors.host.cgroup_files import Cgroup, Quota, cgroups_of
from edge_agent.collectors.sampling import Rates, ReadSchedule, Samples, present
from edge_agent.discovery import procfs
from edge_agent.support.clock import NS_PER_S
from rankwatch.v1 import measures_pb2 as m

# A limit can change and a process can move at any time, so each round looks them up again.
_PERIOD_S = 2.0
_CPU_RATIO = 0.003
# A killed process with much memory takes seconds to exit.
_OOM_DEATH_NS = 10 * NS_PER_S
# The host's counter also counts the kills in other jobs, so it only explains a death in the same few ticks.
_HOST_OOM_DEATH_NS = 3 * NS_PER_S
# Matches a path inside a container, a pod or a Slurm job. Other cgroups, such as a login session or the
# parent of all pods, include many processes that are not part of the job.
_CONTAINER = re.compile(r"[0-9a-f]{64}|pod[-_0-9a-f]{32}|/job_\d+|/lxc[./]")
_POD = re.compile(r"pod[-_0-9a-f]{32,36}(\.slice)?$")

_L = TypeVar("_L", int, Quota)


class _CgroupReading(NamedTuple):
    samples: Samples
    # The cgroups that count a kill. A container's cgroup vanishes with its last process, but its pod's stays.
    oom_counters: tuple[Cgroup, ...]


class CgroupCollector(Collector):
    """Reads each cgroup once a round, however many ranks are in it."""

    name = "cgroup"

    def __init__(self, roots: Roots) -> None:
        self._proc = str(roots.proc)
        self._sys = str(roots.sys)
        self._schedule = ReadSchedule(_PERIOD_S, _CPU_RATIO)
        self._rates = Rates()
        self._health = Health()
        self._oom_counters: dict[Rank, tuple[Cgroup, ...]] = {}
        self._oom_kills: dict[Cgroup, int | None] = {}
        self._killed_ns: dict[Cgroup, int] = {}
        self._host_kills: int | None = None
        self._host_killed_until_ns = 0
        # Ranks share ancestor cgroups, so these reads are cached for one round.
        self._quota_of = functools.cache(Cgroup.quota)
        self._memory_limit_of = functools.cache(Cgroup.memory_limit_bytes)
        self._memory_of = functools.cache(Cgroup.memory_and_swap_bytes)

    def collect(self, tick: Tick) -> Health:
        """Add the figures of each rank's cgroup, and mark the ranks that the kernel killed."""
        self._oom_counters = {rank: self._oom_counters.get(rank, ()) for rank in tick.ranks}
        if self._schedule.due(tick.end_ns):
            with self._schedule.charging(tick.end_ns):
                self._health = self._read(tick)
        self._mark_killed(tick)
        return self._health

    def _read(self, tick: Tick) -> Health:
        self._rates.begin(tick.end_ns)
        for cache in (self._quota_of, self._memory_limit_of, self._memory_of):
            cache.cache_clear()
        by_listing: dict[str, _CgroupReading | None] = {}
        networks: dict[str, Samples] = {procfs.link(f"{self._proc}/self/ns/net"): {}, "": {}}
        health = Health()
        for rank, reading in tick.ranks.items():
            folder = f"{self._proc}/{rank.pid}"
            listing = procfs.read_text(f"{folder}/cgroup")
            # An exiting process is shown in the root cgroup.
            if not listing or self._has_ended(rank):
                continue
            if listing not in by_listing:
                cgroups = cgroups_of(listing, f"{self._sys}/fs/cgroup")
                by_listing[listing] = self._read_cgroups(cgroups) if cgroups else None
            if found := by_listing[listing]:
                reading.samples.update(found.samples)
                self._oom_counters[rank] = found.oom_counters
            else:
                advice = "use the host's /sys and cgroup namespace"
                health = Health.degraded(f"cannot see the cgroup of process {rank.pid}: {advice}")
            namespace = procfs.link(f"{folder}/ns/net")
            if namespace not in networks:
                networks[namespace] = self._network(namespace, folder)
            reading.samples.update(networks[namespace])
        return health

    def _read_cgroups(self, cgroups: dict[str, Cgroup]) -> _CgroupReading:
        values: dict[m.Measure.ValueType, float | None] = {}
        oom_counters: list[Cgroup] = []
        own = any(_CONTAINER.search(cgroup.path) for cgroup in cgroups.values())
        if cpu := cgroups.get("cpu"):
            limited, quota = _tightest(list(cpu.lineage()), self._quota_of)
            values[m.MEASURE_CPU_THROTTLED_RATIO] = self._throttled_ratio(limited, quota) if quota else 0.0
            values[m.MEASURE_CGROUP_CPU_LIMIT_RATIO] = quota.cores if quota else None
            if accounts := cgroups.get("cpuacct"):
                # Use is compared with the limit, so it is read at the same level.
                level = accounts._replace(path=limited.path) if accounts.path == cpu.path else accounts
                if (own and level.path) or (quota and level.path == limited.path):
                    values[m.MEASURE_CGROUP_CPU_USED_RATIO] = self._rates.per_s((level, "cpu"), level.cpu_s())
        if memory := cgroups.get("memory"):
            levels = [each for each in memory.lineage() if each == memory or _CONTAINER.search(each.path)]
            limited, limit_bytes = _tightest(levels, self._memory_limit_of)
            oom_counters = [memory, limited, *(each for each in levels if _POD.search(each.path))]
            if limit_bytes or (own and memory.path):
                memory_bytes, swap_bytes = self._memory_of(limited)
                values[m.MEASURE_CGROUP_MEMORY_BYTES] = memory_bytes
                values[m.MEASURE_CGROUP_SWAP_BYTES] = swap_bytes
                values[m.MEASURE_CGROUP_MEMORY_LIMIT_BYTES] = limit_bytes
                counter = limited if limited.unified else memory
                values[m.MEASURE_CGROUP_OOM_KILLS_TOTAL] = self._oom_kills.get(counter)
        if (disks := cgroups.get("blkio")) and disks.path:
            values |= self._disk(disks)
        return _CgroupReading(present(values), tuple(dict.fromkeys(oom_counters)))

    def _throttled_ratio(self, cgroup: Cgroup, quota: Quota) -> float | None:
        periods, held_s = cgroup.throttling()
        periods_per_s = self._rates.per_s((cgroup, "periods"), periods)
        held = self._rates.per_s((cgroup, "held"), held_s)
        if periods_per_s is None or held is None:
            return None
        # Take the lower of two overestimates: one adds up all cores, the other counts whole periods as lost.
        return min(held, periods_per_s * quota.period_s, 1.0)

    def _disk(self, cgroup: Cgroup) -> Samples:
        samples: Samples = {}
        measures = (m.MEASURE_CGROUP_DISK_READ_BYTES_PER_S, m.MEASURE_CGROUP_DISK_WRITE_BYTES_PER_S)
        for device, counts in cgroup.disk_bytes().items():
            # Skip RAID and LVM volumes, because the disks below them count the same bytes.
            if not procfs.names(f"{self._sys}/dev/block/{device}/slaves"):
                for measure, count in zip(measures, counts, strict=True):
                    if (rate := self._rates.per_s((cgroup, device, measure), count)) is not None:
                        samples[measure] = samples.get(measure, 0) + rate
        return samples

    def _network(self, namespace: str, folder: str) -> Samples:
        rows = (line.partition(":") for line in procfs.read_text(f"{folder}/net/dev").splitlines()[2:])
        counts = [figures.split() for name, _, figures in rows if name.strip() != "lo"]
        columns = {m.MEASURE_NETWORK_RECEIVE_BYTES_PER_S: 0, m.MEASURE_NETWORK_TRANSMIT_BYTES_PER_S: 8}
        totals = {measure: sum(int(row[at]) for row in counts) for measure, at in columns.items() if counts}
        return present({measure: self._rates.per_s((namespace, measure), n) for measure, n in totals.items()})

    def _mark_killed(self, tick: Tick) -> None:
        before = self._oom_kills
        self._oom_kills = {each: each.oom_kills() for each in set().union(*self._oom_counters.values())}
        self._killed_ns = {key: ns for key, ns in self._killed_ns.items() if tick.end_ns - ns < _OOM_DEATH_NS}
        for cgroup, kills in self._oom_kills.items():
            if kills and (earlier := before.get(cgroup)) is not None and kills > earlier:
                self._killed_ns[cgroup] = tick.end_ns
        on_host = self._host_killed(tick)
        for rank, counters in self._oom_counters.items() if self._killed_ns or on_host else ():
            killed = not self._killed_ns.keys().isdisjoint(counters) or (
                on_host and not self._count(counters)
            )
            if killed and self._has_ended(rank):
                tick.ranks[rank].out_of_memory = True

    def _host_killed(self, tick: Tick) -> bool:
        """Tell whether the OOM killer has just killed any process of the host."""
        before, self._host_kills = self._host_kills, None
        with suppress(OSError):
            if tick.ranks:
                self._host_kills = procfs.field(procfs.read(f"{self._proc}/vmstat"), b"oom_kill ")
        if before is not None and (self._host_kills or 0) > before:
            self._host_killed_until_ns = tick.end_ns + _HOST_OOM_DEATH_NS
        return tick.end_ns < self._host_killed_until_ns

    def _count(self, counters: tuple[Cgroup, ...]) -> bool:
        """Tell whether these cgroups would show a rank's kill. With v1, only the rank's own cgroup does."""
        return any(
            self._oom_kills[each] is not None and (each.unified or each == counters[0]) for each in counters
        )

    def _has_ended(self, rank: Rank) -> bool:
        try:
            return procfs.read(f"{self._proc}/{rank.pid}/statm").startswith(b"0 ")
        except OSError:
            return True


def _tightest(levels: list[Cgroup], limit_of: Callable[[Cgroup], _L | None]) -> tuple[Cgroup, _L | None]:
    """Return the level with the lowest limit. On a tie return the outer level, which holds more processes."""
    level, tightest = levels[0], None
    for each in levels:
        if (limit := limit_of(each)) is not None and (tightest is None or limit <= tightest):
            level, tightest = each, limit
    return level, tightest
