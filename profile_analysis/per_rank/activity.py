"""When a rank computed, communicated and copied, and how much of that overlapped."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from profile_analysis.model.calls import Events, pick
from profile_analysis.model.trace import DATA_LOADER, HOST_COLLECTIVE, Host, Trace, Work
from profile_analysis.support.intervals import Intervals
from rankwatch._internal.model.columns import Array

_DIRECTIONS = {"HtoD": "h2d", "DtoH": "d2h", "DtoD": "d2d", "PtoP": "d2d", "HtoH": "h2h"}


@dataclass(frozen=True)
class Copies:
    """All copies of one kind."""

    direction: str
    # `pageable` or `pinned`. None where the trace does not say, as with AMD, or no host memory is involved.
    host_memory: str | None
    count: int
    total_us: float
    # The part during which no kernel computed.
    exposed_us: float
    size_bytes: int


@dataclass(frozen=True)
class Activity:
    """On a GPU, compute and communication are kernels. Without a GPU, they are operators and gloo calls."""

    trace: Trace

    @property
    def on_gpu(self) -> bool:
        return len(self.trace.gpu) > 0

    @property
    def events(self) -> Events:
        return self.trace.gpu if self.on_gpu else self.trace.host

    @cached_property
    def compute_rows(self) -> Array:
        """A mask over `events`."""
        trace = self.trace
        if self.on_gpu:
            return np.asarray(trace.gpu.work == Work.COMPUTE)
        elsewhere = trace.host_named(f"{DATA_LOADER}|{HOST_COLLECTIVE}|^c10d::")
        outside = trace.host.enclosing(np.arange(len(trace.host)), elsewhere) < 0
        return np.asarray((trace.host_kind == Host.OPERATOR) & outside)

    @cached_property
    def comm_rows(self) -> Array:
        return self.trace.gpu.work == Work.COMM if self.on_gpu else self.trace.host_named(HOST_COLLECTIVE)

    @cached_property
    def compute(self) -> Intervals:
        return self.events.cover(self.compute_rows)

    @cached_property
    def comm(self) -> Intervals:
        return self.events.cover(self.comm_rows)

    @cached_property
    def gpu_busy(self) -> Intervals:
        return Intervals.of(self.trace.gpu.start, self.trace.gpu.end)

    @property
    def gpu_span_us(self) -> float:
        return self.gpu_busy.hull().total

    @property
    def idle_us(self) -> float:
        return self.gpu_span_us - self.gpu_busy.total

    @cached_property
    def exposed_comm(self) -> Intervals:
        return self.comm - self.compute

    @property
    def comm_overlapped_pct(self) -> float | None:
        return 100 * (1 - self.exposed_comm.total / self.comm.total) if len(self.comm) else None

    @cached_property
    def copies(self) -> list[Copies]:
        gpu, found = self.trace.gpu, []
        rows = np.flatnonzero(gpu.work == Work.COPY)
        kinds: dict[tuple[str, str | None], list[int]] = {}
        for name in np.unique(gpu.name[rows]).tolist():
            kinds.setdefault(_copy_kind(self.trace.names[name]), []).append(name)
        for (direction, host_memory), names in kinds.items():
            chosen = rows[np.isin(gpu.name[rows], names)]
            total_us, size_bytes = float(gpu.duration[chosen].sum()), int(gpu.size_bytes[chosen].sum())
            exposed_us = (gpu.cover(chosen) - self.compute).total
            found.append(Copies(direction, host_memory, len(chosen), total_us, exposed_us, size_bytes))
        return sorted(found, key=lambda copies: -copies.total_us)

    @cached_property
    def launch_thread(self) -> Array:
        """For each GPU event, the thread that launched it; the main one where that is unknown."""
        return pick(self.trace.host.thread, self.trace.gpu.launch, self.trace.main_thread)


def _copy_kind(name: str) -> tuple[str, str | None]:
    direction = next((short for word, short in _DIRECTIONS.items() if word in name), "other")
    host_memory = re.search("Pageable|Pinned", name)
    return direction, host_memory[0].lower() if host_memory else None
