"""Reads profiling counters from a running dcgm-exporter, for GPUs whose NVML does not provide them."""

import time
from http import HTTPStatus
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

from edge_agent.collector import Collector, DeviceReading, Health, Tick
from edge_agent.collectors.gpu.rank_gpus import rank_samples
from edge_agent.collectors.sampling import ReadSchedule
from edge_agent.support.isolation import DeadlineThread
from rankwatch._internal.addresses import Address
from rankwatch._internal.net import http_client
from rankwatch.v1 import measures_pb2 as m
from rankwatch.v1.events_pb2 import Device

# All are gauges, whatever type the exporter's settings give them.
_MEASURES = {
    "DCGM_FI_PROF_SM_ACTIVE": m.MEASURE_GPU_SM_ACTIVE_RATIO,
    "DCGM_FI_PROF_SM_OCCUPANCY": m.MEASURE_GPU_SM_OCCUPANCY_RATIO,
    "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE": m.MEASURE_GPU_TENSOR_ACTIVE_RATIO,
    "DCGM_FI_PROF_DRAM_ACTIVE": m.MEASURE_GPU_DRAM_ACTIVE_RATIO,
    "DCGM_FI_PROF_PCIE_RX_BYTES": m.MEASURE_GPU_PCIE_RECEIVE_BYTES_PER_S,
    "DCGM_FI_PROF_PCIE_TX_BYTES": m.MEASURE_GPU_PCIE_TRANSMIT_BYTES_PER_S,
    "DCGM_FI_PROF_NVLINK_RX_BYTES": m.MEASURE_GPU_NVLINK_RECEIVE_BYTES_PER_S,
    "DCGM_FI_PROF_NVLINK_TX_BYTES": m.MEASURE_GPU_NVLINK_TRANSMIT_BYTES_PER_S,
}
# The exporter refreshes every 30 s by default.
_PERIOD_S = 15.0
_CPU_RATIO = 0.001
_WAIT_S = 0.1
_TIMEOUT_S = 5.0
# A node's page is some 100 KB.
_MAX_PAGE_BYTES = 4 << 20
# DCGM marks a missing value with a number at least this large.
_BLANK = float(1 << 47)
_NO_SM_ACTIVITY = (
    "dcgm-exporter gives no SM activity by default: add DCGM_FI_PROF_SM_ACTIVE and "
    "DCGM_FI_PROF_SM_OCCUPANCY to its counters file"
)

_Scrape = tuple[Health, dict[str, DeviceReading]]


class DcgmCollector(Collector):
    """Connects only to the given address, with no default, proxy or redirect. It runs after NVML."""

    name = "dcgm"

    def __init__(self, url: str) -> None:
        self._url = url
        if url:
            # Import now. If the import counted as the first scrape's cost, the next would be minutes late.
            http_client.preload()
        self._schedule = ReadSchedule(_PERIOD_S, _CPU_RATIO)
        self._reader = DeadlineThread("dcgm-reader")
        self._health = Health.degraded("dcgm-exporter has not answered yet")

    def collect(self, tick: Tick) -> Health:
        """Add the counters that NVML did not give, to each GPU and its ranks."""
        if not self._url:
            return Health.unavailable("no address of a dcgm-exporter is set")
        wanted = self._reader.busy or self._schedule.due(tick.end_ns)
        if wanted and (scrape := self._reader.poll(self._scrape, tick.end_ns, _WAIT_S)):
            self._health, readings = scrape
            for uuid, reading in readings.items():
                known = tick.devices.setdefault(uuid, reading)
                known.samples = reading.samples | known.samples
            for rank in tick.ranks.values():
                named = rank.labels.get("gpu_uuid")
                uuids = [named] if named else sorted(rank.device_ids)
                if own := [readings[uuid].samples for uuid in uuids if uuid in readings]:
                    rank.samples = rank_samples(own, own[0]) | rank.samples
        return self._health

    def close(self) -> None:
        self._reader.close()

    def _scrape(self, now_ns: int) -> _Scrape:
        with self._schedule.charging(now_ns):
            try:
                readings = _parse(_fetch(self._url))
            except (OSError, ValueError) as error:
                return Health.failed(f"cannot read dcgm-exporter: {str(error)[:200]}"), {}
        if not readings:
            advice = "add them to its counters file"
            return Health.degraded(f"dcgm-exporter has no DCGM_FI_PROF_* field for a whole GPU: {advice}"), {}
        if not any(m.MEASURE_GPU_SM_ACTIVE_RATIO in reading.samples for reading in readings.values()):
            return Health(detail=_NO_SM_ACTIVITY), readings
        return Health(), readings


def _fetch(url: str) -> str:
    parts = urlsplit(url if "//" in url else f"http://{url}")
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("its address must look like http://HOST:9400/metrics")
    address = Address(parts.hostname, parts.port or (443 if parts.scheme == "https" else 80))
    path = parts.path if parts.path.strip("/") else "/metrics"
    page, deadline = bytearray(), time.monotonic() + _TIMEOUT_S
    with http_client.request(f"{parts.scheme}://{address}{path}", _TIMEOUT_S) as answer:
        if answer.status != HTTPStatus.OK:
            raise ValueError(f"it answered with status {answer.status}")
        while chunk := answer.body.read1(1 << 16):
            page += chunk
            if len(page) > _MAX_PAGE_BYTES or time.monotonic() > deadline:
                raise ValueError(f"its page takes over {_MAX_PAGE_BYTES >> 20} MiB or {_TIMEOUT_S:.0f} s")
    return page.decode(errors="replace")


def _parse(page: str) -> dict[str, DeviceReading]:
    # The parser is slow, so drop the unused lines first. Older exporters write the same metric names, and the
    # label UUID, in lower case.
    lines = "\n".join(line for line in page.splitlines() if line.partition("{")[0].upper() in _MEASURES)
    readings: dict[str, DeviceReading] = {}
    for family in text_string_to_metric_families(lines):
        for sample in family.samples:
            labels = sample.labels
            uuid = labels.get("UUID", labels.get("uuid", ""))[:96]
            # Skip a MIG instance's rows: they carry the parent's UUID, but do not describe the whole GPU.
            if uuid and not labels.get("GPU_I_ID") and 0 <= sample.value < _BLANK:
                index = int(labels.get("gpu", "0"))
                device = Device(id=uuid, kind="gpu", model=labels.get("modelName", "")[:96], index=index)
                # A GPU that pods share has a row for each, all with the same value.
                reading = readings.setdefault(uuid, DeviceReading(device))
                reading.samples[_MEASURES[sample.name.upper()]] = sample.value
    return readings
