"""Host and shared memory of each rank, with its helper processes."""

import os
from contextlib import suppress
from dataclasses import dataclass, field

from edge_agent.collector import Collector, Health, Rank, Roots, Tick
from edge_agent.collectors.sampling import ReadSchedule
from edge_agent.discovery import procfs
from rankwatch.v1 import measures_pb2 as m

_KIB = 1024
# To separate a forked helper's pages from its parent's, the kernel walks its page tables, at about 10 ms a
# gigabyte. Walks get this share of a core. Between walks, the kernel's counters show all new allocations.
_WALK_CPU_RATIO = 0.001
# One walk of a larger process would hold up the tick.
_MAX_WALK_BYTES = 16 << 30


@dataclass
class _Helper:
    forked: bool
    # Anonymous pages that are counted with the process that it was forked from.
    inherited_bytes: int
    # The same figure from a newer walk. It is not used until every helper has been walked.
    walked_bytes: int | None = None


@dataclass
class _RankMemory:
    shared_limit_bytes: int | None
    helpers: dict[int, _Helper] = field(default_factory=dict)


class MemoryCollector(Collector):
    """Reads the kernel's counters, which cost the job nothing."""

    name = "memory"

    def __init__(self, roots: Roots) -> None:
        self._proc = str(roots.proc)
        self._ranks: dict[Rank, _RankMemory] = {}
        self._walks = ReadSchedule(0, _WALK_CPU_RATIO)

    def collect(self, tick: Tick) -> Health:
        self._ranks = {rank: self._ranks.get(rank) or self._new_rank(rank) for rank in tick.ranks}
        if not tick.ranks:
            return Health()
        node = procfs.read(f"{self._proc}/meminfo")
        total, available = procfs.field(node, b"MemTotal:"), procfs.field(node, b"MemAvailable:")
        health = Health()
        for rank, reading in tick.ranks.items():
            try:
                status = procfs.read(f"{self._proc}/{rank.pid}/status")
            except PermissionError:
                health = Health.degraded(f"may not read process {rank.pid}: run as root")
                continue
            except OSError:
                continue
            anonymous = procfs.field(status, b"RssAnon:")
            if anonymous is None:
                continue
            memory = self._ranks[rank]
            samples = reading.samples
            samples[m.MEASURE_HOST_MEMORY_BYTES] = anonymous * _KIB + self._helper_bytes(rank, memory)
            for measure, kibibytes in (
                (m.MEASURE_SHARED_MEMORY_BYTES, procfs.field(status, b"RssShmem:")),
                (m.MEASURE_HOST_SWAP_BYTES, procfs.field(status, b"VmSwap:")),
                (m.MEASURE_HOST_MEMORY_LIMIT_BYTES, total),
                (m.MEASURE_HOST_MEMORY_AVAILABLE_BYTES, available),
            ):
                if kibibytes is not None:
                    samples[measure] = kibibytes * _KIB
            if memory.shared_limit_bytes:
                samples[m.MEASURE_SHARED_MEMORY_LIMIT_BYTES] = memory.shared_limit_bytes
        if self._walks.due(tick.end_ns):
            with self._walks.charging(tick.end_ns):
                self._walk_one()
        return health

    def _new_rank(self, rank: Rank) -> _RankMemory:
        with suppress(OSError):
            volume = os.statvfs(f"{self._proc}/{rank.pid}/root/dev/shm")
            return _RankMemory(volume.f_blocks * volume.f_frsize)
        return _RankMemory(None)

    def _helper_bytes(self, rank: Rank, memory: _RankMemory) -> int:
        known, memory.helpers = memory.helpers, {}
        total = 0
        for pid in rank.helper_pids:
            with suppress(OSError):
                pages = procfs.read(f"{self._proc}/{pid}/statm").split()
                anonymous = (int(pages[1]) - int(pages[2])) * procfs.PAGE_BYTES
                helper = known.get(pid)
                if helper is None:
                    forked = procfs.read_stat(f"{self._proc}/{pid}").forked
                    helper = _Helper(forked, anonymous if forked else 0)
                if anonymous > _MAX_WALK_BYTES:
                    helper.walked_bytes = helper.inherited_bytes
                memory.helpers[pid] = helper
                total += max(anonymous - helper.inherited_bytes, 0)
        return total

    def _walk_one(self) -> None:
        """Walk one forked helper. Apply the results only when all have one, or it would look like a leak."""
        helpers = [each for memory in self._ranks.values() for each in memory.helpers.items()]
        for pid, helper in helpers:
            if helper.forked and helper.walked_bytes is None:
                helper.walked_bytes = self._inherited_bytes(pid, helper)
                return
        for _, helper in helpers:
            if helper.walked_bytes is not None:
                helper.inherited_bytes, helper.walked_bytes = helper.walked_bytes, None

    def _inherited_bytes(self, pid: int, helper: _Helper) -> int:
        try:
            rollup = procfs.read(f"{self._proc}/{pid}/smaps_rollup")
        except OSError:
            return helper.inherited_bytes
        anonymous, shared, private, in_shared_memory = (
            procfs.field(rollup, key) or 0
            for key in (b"Anonymous:", b"Shared_Dirty:", b"Private_Dirty:", b"Pss_Shmem:")
        )
        # Both dirty counts include shared memory, so each gives only an upper bound.
        return max(min(shared, anonymous - private + in_shared_memory, anonymous), 0) * _KIB
