"""A session with NVIDIA's driver. It lists the GPUs, and reads their measures and faults."""

import ctypes
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import pynvml

from edge_agent.collector import DeviceReading, Health
from edge_agent.collectors.gpu.nvml_devices import Gpu
from edge_agent.collectors.sampling import ReadSchedule
from edge_agent.support.clock import NS_PER_S
from rankwatch.v1.events_pb2 import Device, DeviceEvent
from rankwatch.v1.measures_pb2 import MEASURE_GPU_ECC_UNCORRECTED_TOTAL

# On a booting node the driver may come up after the agent.
_RETRY_NS = 30 * NS_PER_S
# Power, traffic, activity and ECC counts only explain a verdict, so they can be read less often.
_SLOW_PERIOD_S = 5.0
_SLOW_CPU_RATIO = 0.002
# The span that NVML itself uses to measure PCIe throughput.
_NARROW_SPAN_S = 0.02
# A failing GPU can raise Xids without pause. Events beyond this number wait for the next tick.
_MAX_EVENTS_PER_READ = 64
_ABSENT = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)


@dataclass
class GpuSnapshot:
    """All devices at one moment."""

    health: Health = field(default_factory=Health)
    devices: dict[str, DeviceReading] = field(default_factory=dict)
    # By device id, then by PID.
    processes: dict[str, dict[int, int | None]] = field(default_factory=dict)
    # The physical GPU of each MIG instance.
    parents: dict[str, str] = field(default_factory=dict)
    # The devices that no longer answer.
    lost: set[str] = field(default_factory=set)


class NvmlDriver:
    """One NVML session. Any call into the driver may hang on a failing GPU."""

    def __init__(self, slow: ReadSchedule | None = None) -> None:
        self._open = False
        self._retry_ns: int | None = None
        self._closed_health = Health()
        self._gpus: dict[int, Gpu] = {}
        self._unreachable: dict[int, Any] = {}
        self._events: Any = None
        self._without_xids: set[int] = set()
        self._lost: set[int] = set()
        self._uncorrected: dict[str, float] = {}
        self._slow = slow or ReadSchedule(_SLOW_PERIOD_S, _SLOW_CPU_RATIO)

    def unavailable_health(self, now_ns: int) -> Health | None:
        """Return why the driver cannot be used. Return None if it is open, or if a retry is due."""
        waiting = not self._open and self._retry_ns is not None and now_ns < self._retry_ns
        return self._closed_health if waiting else None

    def read(self, now_ns: int) -> GpuSnapshot:
        try:
            slow = not self._open or self._slow.due(now_ns)
            if not self._open:
                pynvml.nvmlInit()
                self._open = True
            if slow:
                self._enumerate()
        except pynvml.NVMLError as error:
            self.close()
            self._retry_ns = now_ns + _RETRY_NS
            self._closed_health = _start_failure(error)
            return GpuSnapshot(self._closed_health)
        snapshot = GpuSnapshot()
        gpus = [each for gpu in self._gpus.values() for each in (gpu, *gpu.instances)]
        for gpu in gpus:
            snapshot.devices[gpu.device.id] = DeviceReading(gpu.device, gpu.read_fast())
            snapshot.processes[gpu.device.id] = gpu.processes()
            if gpu.parent:
                snapshot.parents[gpu.device.id] = gpu.parent.device.id
        if slow:
            with self._slow.charging(now_ns):
                self._read_slow([gpu for gpu in gpus if not gpu.lost], snapshot, now_ns)
        self._add_xids(snapshot, now_ns)
        self._add_losses(snapshot, now_ns)
        snapshot.health = self._health(gpus)
        return snapshot

    def close(self) -> None:
        if self._open:
            with suppress(pynvml.NVMLError):
                for gpu in self._gpus.values():
                    for each in (gpu, *gpu.instances):
                        each.close()
                if self._events:
                    pynvml.nvmlEventSetFree(self._events)
            with suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()
        self._open, self._events, self._gpus = False, None, {}

    def _enumerate(self) -> None:
        self._unreachable = {}
        for index in range(pynvml.nvmlDeviceGetCount()):
            if index not in self._gpus:
                try:
                    self._gpus[index] = Gpu(pynvml.nvmlDeviceGetHandleByIndex(index), index)
                except pynvml.NVMLError as error:
                    self._unreachable[index] = error
                    continue
                self._register_xids(index)
            self._gpus[index].find_instances()

    def _register_xids(self, index: int) -> None:
        self._without_xids.discard(index)
        try:
            self._events = self._events or pynvml.nvmlEventSetCreate()
            pynvml.nvmlDeviceRegisterEvents(
                self._gpus[index].handle, pynvml.nvmlEventTypeXidCriticalError, self._events
            )
        except pynvml.NVMLError:
            self._without_xids.add(index)

    def _read_slow(self, gpus: list[Gpu], snapshot: GpuSnapshot, now_ns: int) -> None:
        for gpu in gpus:
            reading = snapshot.devices[gpu.device.id]
            reading.samples |= gpu.read_slow(now_ns)
            count = reading.samples.get(MEASURE_GPU_ECC_UNCORRECTED_TOTAL)
            if count is not None:
                # The count includes errors from before the agent started. Do not report those as events.
                if (new := count - self._uncorrected.get(gpu.device.id, count)) > 0:
                    _add_event(reading, now_ns, "ecc", int(new))
                self._uncorrected[gpu.device.id] = count
        if narrow := [gpu for gpu in gpus if gpu.has_narrow_counters]:
            time.sleep(_NARROW_SPAN_S)
            for gpu in narrow:
                snapshot.devices[gpu.device.id].samples |= gpu.read_narrow()

    def _add_xids(self, snapshot: GpuSnapshot, now_ns: int) -> None:
        for _ in range(_MAX_EVENTS_PER_READ if self._events else 0):
            try:
                event = pynvml.nvmlEventSetWait(self._events, 0)
            except pynvml.NVMLError:
                return
            for gpu in self._gpus.values():
                if _address(gpu.handle) == _address(event.device):
                    # An Xid inside one MIG instance does not affect the jobs in the other instances.
                    inside = [each for each in gpu.instances if each.instance_id == event.gpuInstanceId]
                    for each in inside or [gpu]:
                        _add_event(snapshot.devices[each.device.id], now_ns, "xid", event.eventData)

    def _add_losses(self, snapshot: GpuSnapshot, now_ns: int) -> None:
        lost = {index: gpu.device for index, gpu in self._gpus.items() if gpu.lost}
        for index, error in self._unreachable.items():
            if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
                # The GPU was lost before its UUID could be read.
                lost[index] = Device(id=f"GPU-index-{index}", kind="gpu", index=index)
        for index, device in lost.items():
            reading = snapshot.devices.setdefault(device.id, DeviceReading(device))
            if index not in self._lost:
                _add_event(reading, now_ns, "gpu_lost", 0)
        self._lost = set(lost)
        snapshot.lost = {device.id for device in lost.values()}

    def _health(self, gpus: list[Gpu]) -> Health:
        problems = [f"GPU {gpu.device.index}: {gpu.problem}" for gpu in gpus if gpu.problem]
        problems += [f"GPU {index}: {error}" for index, error in self._unreachable.items()]
        problems += [f"GPU {index} reports no Xid events" for index in sorted(self._without_xids)]
        if problems:
            return Health.degraded("; ".join(dict.fromkeys(problems)))
        return Health() if gpus else Health.unavailable("the NVIDIA driver lists no GPU")


def _start_failure(error: Any) -> Health:
    if error.value in _ABSENT:
        return Health.unavailable(f"no NVIDIA driver ({error}): a container needs its libraries")
    return Health.failed(f"NVML does not start ({error}): check nvidia-smi")


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


def _add_event(reading: DeviceReading, now_ns: int, kind: str, code: int) -> None:
    event = DeviceEvent(time_ns=now_ns, device_id=reading.device.id, kind=kind, code=min(code, 0xFFFF_FFFF))
    reading.events.append(event)
