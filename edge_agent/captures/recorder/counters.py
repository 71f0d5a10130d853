"""Fast sampling of device counters with the agent's collectors. One thread serves all processes."""

import json
import threading
import time
from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import ClassVar

from edge_agent.captures.recorder.capture_run import CaptureRun
from edge_agent.captures.recorder.processes import ProcessRef
from edge_agent.collector import Collector, Health, JobIdentity, Rank, RankReading, Roots, Tick
from edge_agent.collectors.sampling import Rates, ReadSchedule
from rankwatch.v1 import measures_pb2 as m
from rankwatch.v1.events_pb2 import COLLECTOR_STATE_DEGRADED, COLLECTOR_STATE_FAILED

UNHEALTHY = COLLECTOR_STATE_FAILED, COLLECTOR_STATE_DEGRADED

# NVML renews most figures 6 to 50 times a second.
_PERIOD_S = 0.05
# In a long capture the sampling period grows to this share of the time since the start.
_AGE_RATIO = 0.001
# The share of a core that each collector's costlier readings may take.
_CPU_RATIO = 0.05
# Readings this far outside a window are kept, so that even a short one has some.
_MARGIN_NS = 250_000_000
# Without persistence mode, starting NVML takes a second or two for each GPU.
_FIRST_ROUND_S = 15.0
# Series are named by their unit, as `rankwatch analyze` spells it.
_NAMES = {
    number: name.removeprefix("MEASURE_").lower().replace("_watts", "_w").replace("_celsius", "_c")
    for name, number in m.Measure.items()
} | {m.MEASURE_GPU_MEMORY_BYTES: "gpu_memory_used_bytes"}
# These are limits, and do not change.
_LEFT_OUT = ("gpu_memory_available_bytes", "gpu_max_sm_clock_hz", "gpu_power_limit_w", "nic_link_bytes_per_s")

# The owner (a device id or a PID), the name of the series, and its label.
Key = tuple[str | int, str, str]
# Unix times, and the values at those times.
_Series = tuple["array[int]", "array[float]"]


class Counters:
    """Samples from construction until `close`. A capture type that has counters makes a subclass."""

    collectors: ClassVar[tuple[Callable[[Roots, ReadSchedule], Collector], ...]] = ()
    # Per-process series are kept only if their names have one of these prefixes. All device series are.
    own_series: ClassVar[tuple[str, ...]] = ()

    def __init__(self, processes: Sequence[ProcessRef], roots: Roots) -> None:
        self.proc = roots.proc
        self._collectors = [build(roots, ReadSchedule(_PERIOD_S, _CPU_RATIO)) for build in self.collectors]
        self._ranks = [Rank(each.pid, 0, each.rank or 0, JobIdentity("", "", 0)) for each in processes]
        self.rates = Rates()
        self._points: dict[Key, _Series] = defaultdict(lambda: (array("q"), array("d")))
        self._devices: defaultdict[int, set[str]] = defaultdict(set)
        self._health: dict[str, Health] = {}
        self._lock = threading.Lock()
        self._has_read, self._closing = threading.Event(), threading.Event()
        # A failing GPU can hang any call into its driver.
        threading.Thread(target=self._run, daemon=True).start()

    def wait_until_ready(self, since_s: float) -> None:
        """Wait for the drivers to answer, until a limited time after `since_s` on the monotonic clock."""
        self._has_read.wait(since_s + _FIRST_ROUND_S - time.monotonic())

    def close(self) -> None:
        self._closing.set()

    def health(self, collector: str) -> Health:
        return self._health.get(collector, Health(COLLECTOR_STATE_FAILED, "the driver did not answer"))

    def has_answered(self) -> bool:
        """Return whether the readings have begun. The sampling thread calls it after each round."""
        return True

    def read_process(self, pid: int) -> dict[Key, float]:
        """Return readings that no collector makes. The sampling thread calls it in each round."""
        return {}

    def devices_of(self, process: ProcessRef) -> set[str]:
        """Return the ids of the devices that the process has been seen to use."""
        return self._devices[process.pid].copy()

    def contents(self, run: CaptureRun, *, all_devices: bool = False) -> bytes:
        """Return the series file of the process and its devices, or nothing if there is no reading."""
        process, start_ns, end_ns = run.process.ref, run.start_ns - _MARGIN_NS, run.end_ns + _MARGIN_NS
        series = []
        with self._lock:
            for (owner, name, label), (times, values) in self._points.items():
                rows = slice(bisect_left(times, start_ns), bisect_right(times, end_ns))
                is_own = owner == process.pid or owner in self._devices[process.pid]
                if (is_own or (all_devices and isinstance(owner, str))) and times[rows]:
                    points = {"time_ns": times[rows].tolist(), "values": values[rows].tolist()}
                    series.append({"name": name, "label": label, **points})
        document = {"format": "rankwatch.series", "version": 1, "rank": process.rank, "series": series}
        return json.dumps(document, separators=(",", ":")).encode() if series else b""

    def _run(self) -> None:
        born = time.monotonic()
        try:
            while self._collectors and not self._closing.is_set():
                self._read()
                if self.has_answered():
                    self._has_read.set()
                self._closing.wait(max(_PERIOD_S, (time.monotonic() - born) * _AGE_RATIO))
        finally:
            self._has_read.set()
            for collector in self._collectors:
                with suppress(Exception):
                    collector.close()

    def _read(self) -> None:
        now_ns, utc_ns = time.monotonic_ns(), time.time_ns()
        tick = Tick(now_ns, now_ns, {rank: RankReading() for rank in self._ranks})
        for collector in self._collectors:
            try:
                self._health[collector.name] = collector.collect(tick)
            except Exception as error:
                self._health[collector.name] = Health(COLLECTOR_STATE_FAILED, repr(error))
        found: dict[Key, float] = {}
        for device_id, reading in tick.devices.items():
            label = f"GPU {reading.device.index}" if reading.device.kind == "gpu" else device_id
            found |= {(device_id, _NAMES[each], label): value for each, value in reading.samples.items()}
        self.rates.begin(now_ns)
        for rank, own in tick.ranks.items():
            for measure, value in own.samples.items():
                if _NAMES[measure].startswith(self.own_series):
                    found[rank.pid, _NAMES[measure], "this process"] = value
            found |= self.read_process(rank.pid)
        with self._lock:
            for rank, own in tick.ranks.items():
                self._devices[rank.pid] |= own.device_ids
            for key, value in found.items():
                if key[1] not in _LEFT_OUT:
                    self._points[key][0].append(utc_ns)
                    self._points[key][1].append(value)
