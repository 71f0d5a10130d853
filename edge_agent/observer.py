"""The work of one tick: find the ranks, then run each collector on them."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from edge_agent.attach.live_environment import read_live_environment
from edge_agent.batching.batches import Observation
from edge_agent.collector import Collector, Health, IntrusiveCollector, Membership, Rank, RankReading, Tick
from edge_agent.collectors.collectives.inspector import InspectorCollector
from edge_agent.collectors.collectives.probe import ProbeCollector
from edge_agent.collectors.collectives.uprobes import UprobeCollector
from edge_agent.collectors.gpu.dcgm import DcgmCollector
from edge_agent.collectors.gpu.nvml import NvmlCollector
from edge_agent.collectors.host.cgroup import CgroupCollector
from edge_agent.collectors.host.exits import ExitCollector
from edge_agent.collectors.host.memory import MemoryCollector
from edge_agent.collectors.host.ray_train import RayTrainCollector
from edge_agent.collectors.host.scheduler import SchedulerCollector
from edge_agent.collectors.network.infiniband import InfinibandCollector
from edge_agent.collectors.network.tcp import TcpCollector
from edge_agent.discovery import Discovery
from edge_agent.discovery.placement import HOLD_S
from edge_agent.discovery.process_state import is_stopped
from edge_agent.kubernetes.watch import PodWatch
from edge_agent.settings import AgentSettings
from edge_agent.support.isolation import DEADLINE_S, DeadlineThread, report
from rankwatch.errors import RankwatchError
from rankwatch.v1 import events_pb2 as events

# In the order in which they run.
COLLECTORS: dict[str, Callable[[AgentSettings], Collector]] = {
    "uprobes": lambda settings: UprobeCollector(settings.roots, budget_ratio=settings.budget_ratio),
    "probe": lambda settings: ProbeCollector(settings.roots, data_dir=settings.data_dir),
    "inspector": lambda settings: InspectorCollector(settings.roots),
    "memory": lambda settings: MemoryCollector(settings.roots),
    "nvml": lambda settings: NvmlCollector(settings.roots),
    "dcgm": lambda settings: DcgmCollector(settings.dcgm_url),
    "infiniband": lambda settings: InfinibandCollector(settings.roots),
    "tcp": lambda settings: TcpCollector(settings.roots),
    "scheduler": lambda settings: SchedulerCollector(settings.roots),
    "cgroup": lambda settings: CgroupCollector(settings.roots),
    "exits": lambda settings: ExitCollector(settings.roots),
    "ray": lambda settings: RayTrainCollector(settings.roots),
}
_DISABLED = Health.unavailable("turned off by --disable-collector")
# Shorter than discovery's own deadline, so that one stuck process does not fail the scan.
_MEMORY_DEADLINE_S = DEADLINE_S * 2 / 3


class _Found(NamedTuple):
    """The result of one scan. The collectors watch the pending ranks too, but nothing is sent of them."""

    living: dict[Rank, events.ProcessState.ValueType]
    health: Health
    pending: Sequence[Rank] = ()
    unwatched: Sequence[events.UnwatchedProcess] = ()


def _process_memberships(reading: RankReading) -> tuple[Membership, ...]:
    """Return the memberships that number processes. NCCL's own groups number GPUs.

    Both are the same only if the process is known to have one GPU.
    """
    gpus = sum(device.startswith("GPU-") for device in reading.device_ids)
    return tuple(each for each in tuple(reading.progress) if each.source != "nccl" or gpus == 1)


class Observer:
    """Owns discovery and the collectors. Each tick starts where the previous tick ended."""

    def __init__(self, settings: AgentSettings, hold_s: float = HOLD_S) -> None:
        for name in set(settings.disabled_collectors) - COLLECTORS.keys():
            raise RankwatchError(f"There is no collector {name!r}. They are: {', '.join(COLLECTORS)}.")
        self._settings = settings
        self._pods = PodWatch(settings.kubernetes, settings.node) if settings.kubernetes else None
        self.discovery = Discovery(
            settings.roots,
            node=settings.node,
            cluster=settings.cluster,
            only_tree=settings.only_tree,
            scope=settings.scope,
            pods=self._pods,
            hold_s=hold_s,
            read_variables=self._read_variables,
        )
        self._discovery_thread = DeadlineThread("discovery")
        self._variables_thread = DeadlineThread("variables")
        enabled = [name for name in COLLECTORS if name not in settings.disabled_collectors]
        self._collectors = {name: COLLECTORS[name](settings) for name in enabled}
        self._threads = {name: DeadlineThread(name) for name in enabled}
        self._disabled = [report(name, _DISABLED) for name in COLLECTORS if name not in enabled]
        self._living: dict[Rank, events.ProcessState.ValueType] = {}
        # By PID, as of the last tick. Discovery finds the true rank of a worker in them.
        self._memberships: dict[int, tuple[Membership, ...]] = {}
        self._end_ns = time.monotonic_ns()

    def _read_variables(self, folder: str) -> Mapping[str, str]:
        """A job's memory or interpreter may be on a mount that hangs. Discovery must go on without them."""
        found = self._variables_thread.call(partial(read_live_environment, folder), _MEMORY_DEADLINE_S)
        return {} if isinstance(found, Health) else found

    def _find(self) -> _Found:
        nvml = self._collectors.get("nvml")
        gpu_pids = nvml.gpu_pids() if isinstance(nvml, NvmlCollector) else ()
        stopped, running = events.PROCESS_STATE_STOPPED, events.PROCESS_STATE_RUNNING
        discovery = self.discovery
        living = {
            rank: stopped if is_stopped(self._settings.roots, rank.pid) else running
            for rank in discovery.scan(gpu_pids, self._memberships)
        }
        return _Found(living, discovery.health(), discovery.pending, discovery.unwatched)

    def observe(self, utc_correction_ns: int = 0) -> Observation:
        """End the current tick, and return what was seen during it."""
        start_ns, self._end_ns = self._end_ns, time.monotonic_ns()
        found = self._discovery_thread.call(self._find)
        living, outcome, pending, unwatched = (
            _Found(self._living, found) if isinstance(found, Health) else found
        )
        health = [report("discovery", outcome, time.monotonic_ns() - self._end_ns)]
        if self._pods:
            health.append(report("kubernetes", self._pods.health()))
        # A `Rank` is the same key when its helpers change. Keep the new keys, which list the new helpers.
        states = living | dict.fromkeys(self._living.keys() - living.keys(), events.PROCESS_STATE_EXITED)
        self._living = living

        tick = Tick(start_ns, self._end_ns, {rank: RankReading() for rank in (*pending, *states)})
        detached = os.path.lexists(self._settings.detach_switch)
        for name, collector in self._collectors.items():
            if isinstance(collector, IntrusiveCollector):
                collector.detached, collector.utc_correction_ns = detached, utc_correction_ns
            started_ns = time.monotonic_ns()
            state = self._threads[name].call(partial(collector.collect, tick))
            health.append(report(name, state, time.monotonic_ns() - started_ns))
        self._memberships = {rank.pid: _process_memberships(reading) for rank, reading in tick.ranks.items()}
        tick = replace(tick, ranks={rank: tick.ranks[rank] for rank in states})
        for rank, reading in tick.ranks.items():
            if reading.out_of_memory and rank not in living:
                states[rank] = events.PROCESS_STATE_OUT_OF_MEMORY
        return Observation(tick, states, health + self._disabled, unwatched)

    def time_on_device(self, rank: Rank, seconds: float) -> Future[str]:
        """Make a rank time its NCCL operations on the GPU. The result is an error message, or empty."""
        if isinstance(probe := self._collectors.get("probe"), ProbeCollector):
            return probe.device_timing.request(rank, seconds)
        refusal: Future[str] = Future()
        refusal.set_result("the agent runs with --disable-collector probe")
        return refusal

    def close(self) -> None:
        closing = [self._threads[name].close(collector.close) for name, collector in self._collectors.items()]
        if self._pods:
            self._pods.close()
        wait([*closing, self._discovery_thread.close(), self._variables_thread.close()], DEADLINE_S)
