"""The collector for NVIDIA GPUs. It also finds out which rank uses which GPU."""

from collections.abc import Iterable

from edge_agent.collector import Health, IntrusiveCollector, Rank, RankReading, Roots, Tick
from edge_agent.collectors.gpu.nvml_driver import GpuSnapshot, NvmlDriver
from edge_agent.collectors.gpu.rank_gpus import rank_samples, slowed_gpu, working_gpus
from edge_agent.collectors.sampling import ReadSchedule
from edge_agent.discovery import procfs
from edge_agent.support.isolation import DeadlineThread
from rankwatch.v1 import measures_pb2 as m

# A slower answer is used at a later tick.
_WAIT_S = 0.3
# Without persistence mode, starting NVML takes a second or two for each GPU.
_HUNG_AFTER_S = 20.0
_RELEASED = Health.degraded("the GPUs are released, for as long as the data folder has a file `detach`")


class NvmlCollector(IntrusiveCollector):
    """Calls the driver on another thread, so that a hung GPU stops no other collector.

    While `detached`, it closes its session with the driver, because an open session prevents a GPU reset.
    """

    name = "nvml"

    def __init__(self, roots: Roots, schedule: ReadSchedule | None = None) -> None:
        self._proc = str(roots.proc)
        self._driver = NvmlDriver(schedule)
        self._reader = DeadlineThread("nvml-reader")
        self._latest = GpuSnapshot(Health.degraded("the NVIDIA driver has not answered yet"))
        # What each rank last held on each GPU. It is kept after a GPU is lost or an Xid kills the rank.
        self._held: dict[Rank, dict[str, int | None]] = {}
        self._inner_pids: dict[Rank, int | None] = {}

    def gpu_pids(self) -> set[int]:
        """Return the processes that held GPU memory at the last tick."""
        return {pid for processes in self._latest.processes.values() for pid in processes}

    def collect(self, tick: Tick) -> Health:
        """Add each device. Give each rank the state of the GPUs on which it works."""
        if not self._reader.busy and (health := self._driver.unavailable_health(tick.end_ns)):
            return health
        fresh = self._reader.poll(self._read, tick.end_ns, _WAIT_S)
        if fresh:
            self._latest = fresh
            tick.devices.update(fresh.devices)
        self._inner_pids = {
            rank: self._inner_pids[rank] if rank in self._inner_pids else self._inner_pid(rank)
            for rank in tick.ranks
        }
        held = self._attribute(fresh, tick.ranks) if fresh else {}
        self._held = {rank: amounts for rank, amounts in self._held.items() if rank in tick.ranks}
        for rank, amounts in held.items():
            # A lost GPU lists no process, but is still the rank's.
            lost = {gpu: used for gpu, used in self._held.get(rank, {}).items() if gpu in self._latest.lost}
            self._held[rank] = amounts | lost
        for rank in self._held:
            self._describe(rank, tick.ranks[rank], fresh=fresh is not None, current=rank in held)
        if (waited_s := self._reader.waited_s(tick.end_ns)) > _HUNG_AFTER_S:
            detail = f"the NVIDIA driver has not answered for {waited_s:.0f} s: look for Xids in dmesg"
            return Health.failed(detail)
        return self._latest.health

    def close(self) -> None:
        """End the session with the driver, unless a call is stuck in it."""
        self._reader.close()
        if not self._reader.busy:
            self._driver.close()

    def _read(self, now_ns: int) -> GpuSnapshot:
        if not self.detached:
            return self._driver.read(now_ns)
        self._driver.close()
        return GpuSnapshot(_RELEASED)

    def _inner_pid(self, rank: Rank) -> int | None:
        """Return a rank's PID in the agent's own namespace, which may differ from the namespace of /proc.

        Drivers report either the host's PIDs or the caller's. They never report those of another container.
        """
        namespace = procfs.link(f"{self._proc}/{rank.pid}/ns/pid")
        if not namespace or namespace != procfs.link(f"{self._proc}/self/ns/pid"):
            return None
        return procfs.innermost_id(f"{self._proc}/{rank.pid}")

    def _attribute(self, snapshot: GpuSnapshot, ranks: Iterable[Rank]) -> dict[Rank, dict[str, int | None]]:
        owners = {pid: rank for rank, pid in self._inner_pids.items() if pid}
        owners |= {pid: rank for rank in ranks for pid in (rank.pid, *rank.helper_pids)}
        held: dict[Rank, dict[str, int | None]] = {}
        for device_id, processes in snapshot.processes.items():
            unattributed = 0
            for pid, used in processes.items():
                if pid in owners:
                    amounts = held.setdefault(owners[pid], {})
                    before = amounts.get(device_id)
                    amounts[device_id] = before if used is None else used + (before or 0)
                else:
                    unattributed += used or 0
            if unattributed:
                snapshot.devices[device_id].samples[m.MEASURE_GPU_UNATTRIBUTED_MEMORY_BYTES] = unattributed
        return held

    def _describe(self, rank: Rank, reading: RankReading, *, fresh: bool, current: bool) -> None:
        parents, devices, held = self._latest.parents, self._latest.devices, self._held[rank]
        reading.device_ids |= {*held, *(parents.get(own, own) for own in held)} & devices.keys()
        working = working_gpus(held)
        gpus = {
            own: devices[parents.get(own, own)].samples | devices[own].samples
            for own in working
            if own in devices
        }
        if not gpus:
            return
        fullest, slowed = next(iter(gpus)), slowed_gpu(gpus)
        # Anomalies are charged to the GPU in the labels. So of several, name only one that is at fault.
        lost = self._latest.lost
        failed = next((own for own in gpus if own in lost or (fresh and devices[own].events)), None)
        if named := (fullest if len(working) == 1 else failed or slowed):
            physical = parents.get(named, named)
            reading.labels.update(gpu_uuid=physical, gpu_index=str(devices[physical].device.index))
            if physical != named:
                reading.labels["mig_uuid"] = named
        if fresh:
            reading.samples |= rank_samples(list(gpus.values()), gpus[slowed or fullest])
        if current and (used := held[fullest]) is not None:
            reading.samples[m.MEASURE_GPU_MEMORY_BYTES] = used
