"""InfiniBand, RoCE and EFA ports, from the counters in sysfs."""

from contextlib import suppress

from edge_agent.collector import Collector, DeviceReading, Health, Rank, Roots, Tick
from edge_agent.collectors.sampling import Rates, ReadSchedule, Samples
from edge_agent.discovery import procfs
from edge_agent.support.clock import NS_PER_S
from edge_agent.support.isolation import DeadlineThread
from rankwatch.v1 import measures_pb2 as m
from rankwatch.v1.events_pb2 import Device

# File, measure, units per count, and width in bits. A counter stops at its highest value.
_COUNTERS = (
    # Data is counted in 4-byte words.
    ("counters/port_rcv_data", m.MEASURE_NIC_RECEIVE_BYTES_PER_S, 4, 32),
    ("counters/port_xmit_data", m.MEASURE_NIC_TRANSMIT_BYTES_PER_S, 4, 32),
    ("counters/port_xmit_wait", m.MEASURE_NIC_TRANSMIT_WAITS_PER_S, 1, 32),
    ("counters/symbol_error", m.MEASURE_NIC_ERRORS_PER_S, 1, 16),
    ("counters/port_rcv_errors", m.MEASURE_NIC_ERRORS_PER_S, 1, 16),
    ("counters/port_rcv_remote_physical_errors", m.MEASURE_NIC_ERRORS_PER_S, 1, 16),
    ("counters/port_xmit_discards", m.MEASURE_NIC_ERRORS_PER_S, 1, 16),
    ("counters/link_downed", m.MEASURE_NIC_ERRORS_PER_S, 1, 8),
    ("counters/link_error_recovery", m.MEASURE_NIC_ERRORS_PER_S, 1, 8),
    ("counters/local_link_integrity_errors", m.MEASURE_NIC_ERRORS_PER_S, 1, 4),
    ("counters/excessive_buffer_overrun_errors", m.MEASURE_NIC_ERRORS_PER_S, 1, 4),
    # On Ethernet, lost packets show only here.
    ("hw_counters/packet_seq_err", m.MEASURE_NIC_ERRORS_PER_S, 1, 64),
    ("hw_counters/local_ack_timeout_err", m.MEASURE_NIC_ERRORS_PER_S, 1, 64),
    ("hw_counters/out_of_buffer", m.MEASURE_NIC_ERRORS_PER_S, 1, 64),
    ("hw_counters/rp_cnp_handled", m.MEASURE_NIC_CONGESTION_NOTICES_PER_S, 1, 64),
)
# Amazon's EFA has only the counters below. Some RoCE drivers have both sets, which count the same bytes.
_EFA = "EFA"
_EFA_COUNTERS = (
    ("hw_counters/rx_bytes", m.MEASURE_NIC_RECEIVE_BYTES_PER_S, 1, 64),
    ("hw_counters/tx_bytes", m.MEASURE_NIC_TRANSMIT_BYTES_PER_S, 1, 64),
    ("hw_counters/rx_drops", m.MEASURE_NIC_ERRORS_PER_S, 1, 64),
    ("hw_counters/rdma_read_wr_err", m.MEASURE_NIC_ERRORS_PER_S, 1, 64),
    ("hw_counters/rdma_write_wr_err", m.MEASURE_NIC_ERRORS_PER_S, 1, 64),
    ("hw_counters/retrans_timeout_events", m.MEASURE_NIC_ERRORS_PER_S, 1, 64),
    ("hw_counters/unresponsive_remote_events", m.MEASURE_NIC_ERRORS_PER_S, 1, 64),
    ("hw_counters/impaired_remote_conn_events", m.MEASURE_NIC_ERRORS_PER_S, 1, 64),
)
# Ranks share ports, so traffic is reported only for the port. Ranks get just these signs of trouble.
_RANK_MEASURES = (
    m.MEASURE_NIC_ERRORS_PER_S,
    m.MEASURE_NIC_TRANSMIT_WAITS_PER_S,
    m.MEASURE_NIC_CONGESTION_NOTICES_PER_S,
)
_RATE = m.MEASURE_NIC_LINK_BYTES_PER_S
_LINK_UP = m.MEASURE_NIC_LINK_UP
# Each read is a command to the adapter's firmware.
_PERIOD_S = 5.0
_CPU_RATIO = 0.002
_WAIT_S = 0.1
# A scan takes well under a second.
_HUNG_AFTER_S = 20.0
# NCCL opens its adapters at the first collective, which may come long after the start.
_RECHECK_RANK_NS = 30 * NS_PER_S

_Scan = tuple[Health, dict[str, DeviceReading]]


class InfinibandCollector(Collector):
    """Reads on another thread, as firmware can be slow to answer."""

    name = "infiniband"

    def __init__(self, roots: Roots, schedule: ReadSchedule | None = None) -> None:
        self._proc = str(roots.proc)
        self._folder = f"{roots.sys}/class/infiniband"
        self._schedule = schedule or ReadSchedule(_PERIOD_S, _CPU_RATIO)
        self._reader = DeadlineThread("infiniband-reader")
        self._rates = Rates()
        self._health = Health.degraded("the adapters have not answered yet")
        self._ports: dict[str, Device] = {}
        self._rank_ports: dict[Rank, tuple[int, list[str]]] = {}

    def collect(self, tick: Tick) -> Health:
        """Add each port, and its errors, congestion and rate to the ranks that may use it."""
        fresh: dict[str, DeviceReading] = {}
        wanted = self._reader.busy or self._schedule.due(tick.end_ns)
        if wanted and (scan := self._reader.poll(self._scan, tick.end_ns, _WAIT_S)):
            self._health, fresh = scan
            self._ports = {port: reading.device for port, reading in fresh.items()}
        if (waited_s := self._reader.waited_s(tick.end_ns)) > _HUNG_AFTER_S:
            self._health = Health.failed(f"an adapter has not answered for {waited_s:.0f} s")
        if not self._ports:
            return self._health
        tick.devices.update(fresh or {port: DeviceReading(device) for port, device in self._ports.items()})
        self._rank_ports = {rank: self._ports_of(rank, tick.end_ns) for rank in tick.ranks}
        for rank, reading in tick.ranks.items():
            ports = [port for port in self._rank_ports[rank][1] if port in self._ports]
            reading.device_ids.update(ports)
            for measure in _RANK_MEASURES if fresh else ():
                if values := [fresh[p].samples[measure] for p in ports if measure in fresh[p].samples]:
                    reading.samples[measure] = sum(values)
            if links := [fresh[p].samples for p in ports if p in fresh and _RATE in fresh[p].samples]:
                reading.samples[_RATE] = sum(link[_RATE] * link.get(_LINK_UP, 1) for link in links)
        return self._health

    def close(self) -> None:
        self._reader.close()

    def _ports_of(self, rank: Rank, now_ns: int) -> tuple[int, list[str]]:
        known = self._rank_ports.get(rank)
        if known and (known[1] or now_ns - known[0] < _RECHECK_RANK_NS):
            return known
        files = f"{self._proc}/{rank.pid}/fd"
        if not any(procfs.link(f"{files}/{fd}").startswith("/dev/infiniband/") for fd in procfs.names(files)):
            return now_ns, []
        choice = rank.environment.get("NCCL_IB_HCA", "")
        # NCCL uses EFA through libfabric, which ignores NCCL_IB_HCA.
        return now_ns, [p for p, nic in self._ports.items() if nic.model == _EFA or _is_chosen(p, choice)]

    def _scan(self, now_ns: int) -> _Scan:
        readings = {}
        problems: list[str] = []
        with self._schedule.charging(now_ns):
            self._rates.begin(now_ns)
            for index, adapter in enumerate(sorted(procfs.names(self._folder))):
                for number in sorted(procfs.names(f"{self._folder}/{adapter}/ports")):
                    port, folder = f"{adapter}:{number}", f"{self._folder}/{adapter}/ports/{number}"
                    nic = self._ports.get(port) or Device(
                        id=port, kind="nic", model=_model(folder), index=index
                    )
                    readings[port] = DeviceReading(nic, _link(folder) | self._counters(nic, folder, problems))
        if not readings:
            return Health.unavailable(f"no RDMA port in {self._folder}"), {}
        if problems:
            more = f" and {len(problems) - 1} more" if len(problems) > 1 else ""
            return Health.degraded(f"counters left out: {problems[0]}{more}"), readings
        return Health(), readings

    def _counters(self, device: Device, folder: str, problems: list[str]) -> Samples:
        samples: Samples = {}
        for file, measure, unit, bits in _EFA_COUNTERS if device.model == _EFA else _COUNTERS:
            try:
                count = int(procfs.read(f"{folder}/{file}"))
            except FileNotFoundError:
                continue
            except (OSError, ValueError):
                problems.append(f"{device.id} {file} is unreadable")
                continue
            is_full = count == (1 << bits) - 1
            if is_full:
                problems.append(f"{device.id} {file} is full (clear it with perfquery -R)")
            if (rate := self._rates.per_s((device.id, file), count)) is not None and (rate or not is_full):
                samples[measure] = samples.get(measure, 0) + rate * unit
        return samples


def _model(folder: str) -> str:
    if procfs.link(f"{folder}/../../device/driver").endswith("/efa"):
        return _EFA
    layer = procfs.read_text(f"{folder}/link_layer").strip()
    kind = procfs.read_text(f"{folder}/../../hca_type").strip()
    return f"{kind} {'RoCE' if layer == 'Ethernet' else layer}".strip()


def _link(folder: str) -> Samples:
    samples: Samples = {}
    with suppress(OSError):
        samples[_LINK_UP] = float(b"ACTIVE" in procfs.read(f"{folder}/state"))
    with suppress(OSError, ValueError):
        gigabits = float(procfs.read(f"{folder}/rate").partition(b" Gb/sec")[0])
        samples[_RATE] = gigabits * 1e9 / 8
    return samples


def _is_chosen(port: str, choice: str) -> bool:
    """Apply NCCL_IB_HCA: a list of `prefix[:port]`, after `^` to exclude and `=` for whole names."""
    excluding = choice.startswith("^")
    choice = choice.removeprefix("^")
    exact = choice.startswith("=")
    entries = [entry.split(":") for entry in choice.removeprefix("=").split(",") if entry]
    adapter, _, number = port.rpartition(":")
    listed = any(
        (adapter == name if exact else adapter.startswith(name)) and rest[:1] in ([], [""], [number])
        for name, *rest in entries
    )
    return not entries or listed != excluding
