"""Reads cgroup v2 and v1 files through one interface. A missing value is None."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from edge_agent.discovery import procfs

# v1 shows "no limit" as a number near 2**63.
_NO_LIMIT_BYTES = 1 << 62
_DISK_V2 = re.compile(rb"^(\d+:\d+) .*?rbytes=(\d+) wbytes=(\d+)", re.MULTILINE)
_DISK_V1 = re.compile(rb"^(\d+:\d+) Read (\d+)\n\1 Write (\d+)", re.MULTILINE)


class Quota(NamedTuple):
    cores: float
    period_s: float


class Cgroup(NamedTuple):
    mount: str
    # Empty for the root.
    path: str
    unified: bool

    def lineage(self) -> Iterator["Cgroup"]:
        """Yield this cgroup and its ancestors, including the root, which has limits inside a container."""
        path = self.path
        while path:
            yield Cgroup(self.mount, path, self.unified)
            path = path.rpartition("/")[0]
        yield Cgroup(self.mount, "", self.unified)

    def _read(self, v2: str, v1: str) -> bytes:
        try:
            return procfs.read(f"{self.mount}{self.path}/{v2 if self.unified else v1}")
        except OSError:
            return b""

    def _number(self, v2: str, v1: str) -> int | None:
        text = self._read(v2, v1).strip()
        return int(text) if text.isdigit() else None

    def quota(self) -> Quota | None:
        """Return the CPU limit of this cgroup, ignoring its ancestors."""
        words = self._read("cpu.max", "cpu.cfs_quota_us").split()
        if not words or not words[0].isdigit():
            return None
        period_us = int(words[1]) if self.unified else self._number("", "cpu.cfs_period_us")
        return Quota(int(words[0]) / period_us, period_us / 1e6) if period_us else None

    def throttling(self) -> tuple[int | None, float | None]:
        """Return the number of throttled periods, and the throttled seconds summed over all cores."""
        stat = self._read("cpu.stat", "cpu.stat")
        held = procfs.field(stat, b"throttled_usec " if self.unified else b"throttled_time ")
        return procfs.field(stat, b"nr_throttled "), self._seconds(held)

    def cpu_s(self) -> float | None:
        text = self._read("cpu.stat", "cpuacct.usage")
        return self._seconds(procfs.field(text, b"usage_usec " if self.unified else b"") if text else None)

    def _seconds(self, count: int | None) -> float | None:
        return None if count is None else count / (1e6 if self.unified else 1e9)

    def memory_limit_bytes(self) -> int | None:
        """Return the memory limit of this cgroup, ignoring its ancestors."""
        limit = self._number("memory.max", "memory.limit_in_bytes")
        return limit if limit and limit < _NO_LIMIT_BYTES else None

    def memory_and_swap_bytes(self) -> tuple[int | None, int | None]:
        """Return anonymous plus shared memory, which the kernel cannot drop, and the swapped-out bytes."""
        stat = self._read("memory.stat", "memory.stat")
        anonymous = procfs.field(stat, b"anon " if self.unified else b"total_rss ")
        shared = procfs.field(stat, b"shmem " if self.unified else b"total_shmem ")
        swap = self._number("memory.swap.current", "") if self.unified else procfs.field(stat, b"total_swap ")
        return None if anonymous is None else anonymous + (shared or 0), swap

    def oom_kills(self) -> int | None:
        """Return the number of OOM kills in this cgroup. With v2, that includes its descendants."""
        return procfs.field(self._read("memory.events", "memory.oom_control"), b"oom_kill ")

    def disk_bytes(self) -> dict[str, tuple[int, int]]:
        """Return the bytes read and written, by device number."""
        text = self._read("io.stat", "blkio.throttle.io_service_bytes_recursive")
        rows = (_DISK_V2 if self.unified else _DISK_V1).findall(text)
        return {device.decode(): (int(read), int(written)) for device, read, written in rows}


def cgroups_of(listing: str, mount: str) -> dict[str, Cgroup]:
    """Return the cgroup for each controller, given the text of /proc/PID/cgroup."""
    found = {}
    unified = procfs.exists(f"{mount}/cgroup.controllers")
    for line in listing.splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        # A path with ".." belongs to another cgroup namespace, and leads out of the mount.
        if unified == bool(controllers) or ".." in path.split("/"):
            continue
        for name in ("cpu", "cpuacct", "memory", "blkio"):
            if unified or name in controllers.split(","):
                cgroup = Cgroup(mount if unified else f"{mount}/{controllers}", path.rstrip("/"), unified)
                if procfs.exists(cgroup.mount + cgroup.path):
                    found[name] = cgroup
    return found
