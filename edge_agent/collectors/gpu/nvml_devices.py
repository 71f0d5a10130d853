"""Reads one GPU or MIG instance through NVML. A reading that fails is left out, and the rest continue."""

import time
from collections.abc import Callable
from typing import Any

import pynvml

from edge_agent.collectors.sampling import Rates, Samples, present
from edge_agent.support.clock import NS_PER_S
from rankwatch.v1 import measures_pb2 as m
from rankwatch.v1.events_pb2 import Device

_MHZ = 1e6
_MILLI = 1e-3
_PERCENT = 1e-2

# A field's scope, and its bytes per unit. NVLink's scope means all links.
_PCIE = (0, 1)
_NVLINK = (0xFFFF_FFFF, 1024)
# These are read as fields, because nvmlDeviceGetPcieThroughput would block for 20 ms for each one.
_TRAFFIC = (
    (m.MEASURE_GPU_PCIE_TRANSMIT_BYTES_PER_S, pynvml.NVML_FI_DEV_PCIE_COUNT_TX_BYTES, *_PCIE),
    (m.MEASURE_GPU_PCIE_RECEIVE_BYTES_PER_S, pynvml.NVML_FI_DEV_PCIE_COUNT_RX_BYTES, *_PCIE),
    (m.MEASURE_GPU_NVLINK_TRANSMIT_BYTES_PER_S, pynvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX, *_NVLINK),
    (m.MEASURE_GPU_NVLINK_RECEIVE_BYTES_PER_S, pynvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX, *_NVLINK),
)
_WIDE_TYPES = (pynvml.NVML_VALUE_TYPE_UNSIGNED_LONG, pynvml.NVML_VALUE_TYPE_UNSIGNED_LONG_LONG)
# On PCIe 5, a 32-bit byte counter wraps in 67 ms, so two readings further apart than this are useless.
_MAX_NARROW_SPAN_NS = 60_000_000
_ACTIVITY = (
    (m.MEASURE_GPU_SM_ACTIVE_RATIO, pynvml.NVML_GPM_METRIC_SM_UTIL),
    (m.MEASURE_GPU_SM_OCCUPANCY_RATIO, pynvml.NVML_GPM_METRIC_SM_OCCUPANCY),
    (m.MEASURE_GPU_TENSOR_ACTIVE_RATIO, pynvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL),
    (m.MEASURE_GPU_DRAM_ACTIVE_RATIO, pynvml.NVML_GPM_METRIC_DRAM_BW_UTIL),
)
# These errors mean that the device or driver lacks a feature, not that something went wrong.
_UNSUPPORTED = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_NOT_FOUND,
)


def _scaled(value: float | None, unit: float) -> float | None:
    return None if value is None else value * unit


class Gpu:
    """A physical GPU, or, with a parent, one of its MIG instances."""

    def __init__(self, handle: Any, index: int, parent: "Gpu | None" = None) -> None:
        self.handle = handle
        self.parent = parent
        self.lost = False
        # What went wrong in this round of reading.
        self.problem = ""
        self.device = Device(
            id=pynvml.nvmlDeviceGetUUID(handle),
            kind="mig" if parent else "gpu",
            model=self.query(pynvml.nvmlDeviceGetName) or "",
            index=index,
        )
        self.instance_id: int | None = self.query(pynvml.nvmlDeviceGetGpuInstanceId) if parent else None
        self.instances: list[Gpu] = []
        self._max_clock_hz: float | None = None
        self._rates = Rates()
        self._narrow: dict[m.Measure.ValueType, int] = {}
        self._narrow_ns = 0
        support = (parent or self).query(pynvml.nvmlGpmQueryDeviceSupport)
        self._has_activity = bool(support and support.isSupportedDevice)
        self._activity_sample: Any = None

    def query(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call an NVML function on this device, and return None if it fails."""
        try:
            return function(self.handle, *arguments)
        except pynvml.NVMLError as error:
            self._record_error(error)
            return None

    def _record_error(self, error: Any) -> None:
        self.lost |= error.value == pynvml.NVML_ERROR_GPU_IS_LOST
        # A GPU that is split into MIG instances shows its totals only to a caller with CAP_SYS_ADMIN.
        withheld = self.instances and error.value == pynvml.NVML_ERROR_NO_PERMISSION
        if error.value not in _UNSUPPORTED and not withheld:
            self.problem = str(error)

    def find_instances(self) -> None:
        """Refresh the list of MIG instances, which may change at any time."""
        mode = self.query(pynvml.nvmlDeviceGetMigMode)
        known = {instance.device.id: instance for instance in self.instances}
        self.instances = []
        if mode and mode[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
            for index in range(self.query(pynvml.nvmlDeviceGetMaxMigDeviceCount) or 0):
                if handle := self.query(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, index):
                    try:
                        uuid = pynvml.nvmlDeviceGetUUID(handle)
                        instance = known.pop(uuid, None) or Gpu(handle, self.device.index, self)
                    except pynvml.NVMLError as error:
                        self._record_error(error)
                    else:
                        instance.handle = handle
                        self.instances.append(instance)
        for gone in known.values():
            gone.close()

    def processes(self) -> dict[int, int | None]:
        """Return the memory of each compute process, or None where the driver does not report it."""
        found = [] if self.instances else self.query(pynvml.nvmlDeviceGetComputeRunningProcesses) or []
        return {process.pid: process.usedGpuMemory for process in found}

    def read_fast(self) -> Samples:
        """Read the measures that the detectors need at every tick."""
        self.lost, self.problem = False, ""
        samples: Samples = {}
        # Only version 2 leaves the driver's reserved memory out of `used`, as nvidia-smi does.
        memory = self.query(pynvml.nvmlDeviceGetMemoryInfo, pynvml.nvmlMemory_v2)
        if memory := memory or self.query(pynvml.nvmlDeviceGetMemoryInfo):
            samples[m.MEASURE_GPU_MEMORY_BYTES] = memory.used
            samples[m.MEASURE_GPU_MEMORY_LIMIT_BYTES] = memory.total
            samples[m.MEASURE_GPU_MEMORY_AVAILABLE_BYTES] = memory.free
        if self.parent or self.lost:
            return samples
        if busy := self.query(pynvml.nvmlDeviceGetUtilizationRates):
            samples[m.MEASURE_GPU_UTILIZATION_RATIO] = busy.gpu * _PERCENT
            samples[m.MEASURE_GPU_MEMORY_UTILIZATION_RATIO] = busy.memory * _PERCENT
        reasons = self.query(pynvml.nvmlDeviceGetCurrentClocksEventReasons)
        if reasons is None:
            # The function had this name before driver 535.
            reasons = self.query(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons)
        if self._max_clock_hz is None:
            max_clock_mhz = self.query(pynvml.nvmlDeviceGetMaxClockInfo, pynvml.NVML_CLOCK_SM)
            self._max_clock_hz = _scaled(max_clock_mhz, _MHZ)
        clock_mhz = self.query(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM)
        celsius = self.query(pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU)
        state = {
            m.MEASURE_GPU_THROTTLE_REASONS: reasons,
            m.MEASURE_GPU_SM_CLOCK_HZ: _scaled(clock_mhz, _MHZ),
            m.MEASURE_GPU_MAX_SM_CLOCK_HZ: self._max_clock_hz,
            m.MEASURE_GPU_TEMPERATURE_CELSIUS: celsius,
        }
        return samples | present(state)

    def read_slow(self, now_ns: int) -> Samples:
        """Read the measures that change slowly or are expensive to read."""
        if self.parent:
            return self._activity()
        clock_mhz = self.query(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_MEM)
        corrected, uncorrected = (
            self.query(pynvml.nvmlDeviceGetTotalEccErrors, kind, pynvml.NVML_VOLATILE_ECC)
            for kind in (pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED)
        )
        limit_mw = self.query(pynvml.nvmlDeviceGetEnforcedPowerLimit)
        samples = {
            m.MEASURE_GPU_MEMORY_CLOCK_HZ: _scaled(clock_mhz, _MHZ),
            m.MEASURE_GPU_POWER_WATTS: _scaled(self.query(pynvml.nvmlDeviceGetPowerUsage), _MILLI),
            m.MEASURE_GPU_POWER_LIMIT_WATTS: _scaled(limit_mw, _MILLI),
            m.MEASURE_GPU_ECC_CORRECTED_TOTAL: corrected,
            m.MEASURE_GPU_ECC_UNCORRECTED_TOTAL: uncorrected,
        }
        self._rates.begin(now_ns)
        activity = self._activity()
        self._narrow_ns = time.monotonic_ns()
        wide, self._narrow = self._traffic()
        samples |= {measure: self._rates.per_s(measure, count) for measure, count in wide.items()}
        return present(samples) | activity

    @property
    def has_narrow_counters(self) -> bool:
        """Whether `read_narrow` must follow `read_slow`."""
        return bool(self._narrow)

    def read_narrow(self) -> Samples:
        """Return the rates of the 32-bit counters. Call it just after `read_slow`, as they wrap quickly."""
        before, self._narrow = self._narrow, {}
        _, counts = self._traffic()
        span_ns = time.monotonic_ns() - self._narrow_ns
        return {
            measure: (count - before[measure]) % (1 << 32) * NS_PER_S / span_ns
            for measure, count in counts.items()
            if measure in before and span_ns <= _MAX_NARROW_SPAN_NS
        }

    def _traffic(self) -> tuple[dict[m.Measure.ValueType, int], dict[m.Measure.ValueType, int]]:
        wide, narrow = {}, {}
        fields = self.query(pynvml.nvmlDeviceGetFieldValues, [row[1:3] for row in _TRAFFIC]) or ()
        for (measure, _, _, unit), field in zip(_TRAFFIC, fields, strict=False):
            if field.nvmlReturn != pynvml.NVML_SUCCESS:
                continue
            if field.valueType == pynvml.NVML_VALUE_TYPE_UNSIGNED_INT and unit == 1:
                narrow[measure] = field.value.uiVal
            elif field.valueType in _WIDE_TYPES:
                wide[measure] = field.value.ullVal * unit
        return wide, narrow

    def _activity(self) -> Samples:
        if not self._has_activity or self.instances:
            return {}
        before, self._activity_sample = self._activity_sample, None
        try:
            self._activity_sample = pynvml.nvmlGpmSampleAlloc()
            if self.parent:
                pynvml.nvmlGpmMigSampleGet(self.parent.handle, self.instance_id, self._activity_sample)
            else:
                pynvml.nvmlGpmSampleGet(self.handle, self._activity_sample)
            return _activity_between(before, self._activity_sample) if before else {}
        except pynvml.NVMLError as error:
            self._record_error(error)
            self.close()
            return {}
        finally:
            if before:
                pynvml.nvmlGpmSampleFree(before)

    def close(self) -> None:
        sample, self._activity_sample = self._activity_sample, None
        if sample:
            pynvml.nvmlGpmSampleFree(sample)


def _activity_between(before: Any, after: Any) -> Samples:
    request = pynvml.c_nvmlGpmMetricsGet_t(
        version=pynvml.NVML_GPM_METRICS_GET_VERSION, numMetrics=len(_ACTIVITY), sample1=before, sample2=after
    )
    metrics = request.metrics[: len(_ACTIVITY)]
    for metric, (_, metric_id) in zip(metrics, _ACTIVITY, strict=True):
        metric.metricId = metric_id
    pynvml.nvmlGpmMetricsGet(request)
    return {
        measure: metric.value * _PERCENT
        for metric, (measure, _) in zip(metrics, _ACTIVITY, strict=True)
        if metric.nvmlReturn == pynvml.NVML_SUCCESS and metric.value >= 0
    }
