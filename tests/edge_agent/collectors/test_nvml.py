import itertools
import os
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pynvml
import pytest

from edge_agent.collector import Roots
from edge_agent.collectors.gpu import nvml
from edge_agent.collectors.gpu.nvml import NvmlCollector
from edge_agent.observer import COLLECTORS, Observer
from edge_agent.settings import AgentSettings
from rankwatch.v1 import events_pb2 as e
from rankwatch.v1 import measures_pb2 as m
from stream_processors import engine
from tests.edge_agent.collectors.nvml_stand_in import (
    MIB,
    NOT_AVAILABLE,
    SW_THERMAL_SLOWDOWN,
    StandIn,
    recorded_capture,
    recorded_xml,
)
from tests.edge_agent.collectors.ticks import collect, rank_of, write_tree
from tests.jobs import wait_until

A, B = rank_of(101, helper_pids=(103,)), rank_of(102)
GPU0, GPU1 = StandIn.uuid(0), StandIn.uuid(1)


@pytest.fixture
def start(tmp_path, monkeypatch, data):
    """Gives the stand-in, and a function that collects a minute later each time."""
    monkeypatch.setattr(nvml, "_WAIT_S", 60)
    collector = NvmlCollector(Roots(proc=tmp_path / "proc"))
    minutes = itertools.count(0, 60)

    def start(*recorded):
        gpus = StandIn(tmp_path, recorded or [recorded_capture(data)] * 2)
        gpus.load(monkeypatch)
        return gpus, lambda *ranks: collect(collector, ranks, next(minutes))

    start.collector = collector
    yield start
    collector.close()


def events(tick):
    return [(x.device_id, x.kind, x.code) for reading in tick.devices.values() for x in reading.events]


def test_a_loaded_h100_reads_as_nvidia_smi_showed_it(start):
    _, read = start()
    tick, health = read()
    assert health.state == e.COLLECTOR_STATE_OK
    assert tick.devices[GPU1].device == e.Device(id=GPU1, kind="gpu", model="NVIDIA H100 80GB HBM3", index=1)
    assert tick.devices[GPU1].samples == pytest.approx(
        {
            m.MEASURE_GPU_MEMORY_BYTES: 19818 * MIB,
            m.MEASURE_GPU_MEMORY_LIMIT_BYTES: 81559 * MIB,
            m.MEASURE_GPU_MEMORY_AVAILABLE_BYTES: 61263 * MIB,
            m.MEASURE_GPU_UTILIZATION_RATIO: 1.0,
            m.MEASURE_GPU_MEMORY_UTILIZATION_RATIO: 0.11,
            m.MEASURE_GPU_SM_CLOCK_HZ: 1.98e9,
            m.MEASURE_GPU_MAX_SM_CLOCK_HZ: 1.98e9,
            m.MEASURE_GPU_MEMORY_CLOCK_HZ: 2.619e9,
            m.MEASURE_GPU_THROTTLE_REASONS: 0,
            m.MEASURE_GPU_TEMPERATURE_CELSIUS: 59,
            m.MEASURE_GPU_POWER_WATTS: 631.95,
            m.MEASURE_GPU_POWER_LIMIT_WATTS: 700,
            m.MEASURE_GPU_ECC_CORRECTED_TOTAL: 0,
            m.MEASURE_GPU_ECC_UNCORRECTED_TOTAL: 0,
        }
    )


def test_each_recorded_model_gives_what_it_has_and_no_zero_for_the_rest(start, data):
    recorded = [recorded_xml(path) for path in sorted((data / "nvidia_smi_xml").iterdir())]
    recorded.append(recorded_capture(data, "rtx-2080"))
    _, read = start(*recorded)
    tick, health = read()
    assert health.state == e.COLLECTOR_STATE_OK
    for values, reading in zip(recorded, tick.devices.values(), strict=True):
        assert reading.samples[m.MEASURE_GPU_MEMORY_BYTES] == values["used_bytes"]
        assert (m.MEASURE_GPU_POWER_WATTS in reading.samples) == ("power_mw" in values)
        assert (m.MEASURE_GPU_ECC_CORRECTED_TOTAL in reading.samples) == ("ecc_corrected" in values)
    assert {"power_mw" in values for values in recorded} == {True, False}


def test_a_rank_gets_the_state_of_the_gpu_where_it_holds_most(start):
    gpus, read = start()
    gpus.set_processes(0, {A.pid: 500 * MIB, B.pid: 9000 * MIB})
    gpus.set_processes(1, {A.pid: 8000 * MIB, 103: 300 * MIB})
    read(A, B)
    gpus.overheat(1)
    tick, _ = read(A, B)
    assert start.collector.gpu_pids() == {101, 102, 103}
    assert tick.ranks[A].labels == {"gpu_uuid": GPU1, "gpu_index": "1"}
    assert tick.ranks[A].device_ids == {GPU0, GPU1}
    assert tick.ranks[A].samples[m.MEASURE_GPU_MEMORY_BYTES] == 8300 * MIB
    assert tick.ranks[A].samples[m.MEASURE_GPU_THROTTLE_REASONS] == SW_THERMAL_SLOWDOWN
    assert tick.ranks[A].samples[m.MEASURE_GPU_SM_CLOCK_HZ] == 1.11e9
    assert tick.ranks[B].samples[m.MEASURE_GPU_THROTTLE_REASONS] == 0


def test_a_process_with_several_gpus_is_charged_to_one_only_while_that_one_is_at_fault(start, data):
    gpus, read = start(*[recorded_capture(data)] * 4)
    for gpu in range(4):
        gpus.set_processes(gpu, {A.pid: (60_000 + 100 * (gpu == 1)) * MIB})
        gpus.set(gpu, busy_percent=20 * gpu, free_bytes=1000 + gpu)
    # An idle GPU lowers its clock.
    gpus.set(0, reasons=pynvml.nvmlClocksEventReasonGpuIdle, sm_mhz=345)
    healthy = read(A)[0].ranks[A]
    assert (healthy.labels, len(healthy.device_ids)) == ({}, 4)
    assert healthy.samples[m.MEASURE_GPU_MEMORY_BYTES] == 60_100 * MIB
    assert healthy.samples[m.MEASURE_GPU_MEMORY_AVAILABLE_BYTES] == 1001
    assert healthy.samples[m.MEASURE_GPU_UTILIZATION_RATIO] == pytest.approx(0.3)

    gpus.overheat(2)
    hot = read(A)[0].ranks[A]
    assert hot.labels == {"gpu_uuid": gpus.uuid(2), "gpu_index": "2"}
    assert hot.samples[m.MEASURE_GPU_THROTTLE_REASONS] == SW_THERMAL_SLOWDOWN
    assert hot.samples[m.MEASURE_GPU_MEMORY_BYTES] == 60_100 * MIB

    gpus.lose(3)
    # The loss is an event only once.
    for _ in range(2):
        lost = read(A)[0].ranks[A]
        assert (lost.labels["gpu_index"], len(lost.device_ids)) == ("3", 4)


def test_a_small_rank_with_a_stray_context_has_only_its_own_gpu(start):
    gpus, read = start()
    gpus.set_processes(0, {A.pid: 520 * MIB, B.pid: 900 * MIB})
    gpus.set_processes(1, {A.pid: 900 * MIB})
    gpus.set(1, busy_percent=0)
    gpus.overheat(0)
    reading = read(A, B)[0].ranks[A]
    assert reading.labels == {"gpu_uuid": GPU1, "gpu_index": "1"}
    assert reading.samples[m.MEASURE_GPU_THROTTLE_REASONS] == 0
    assert reading.samples[m.MEASURE_GPU_UTILIZATION_RATIO] == 0


def test_a_rank_gets_every_measure_of_its_gpu_that_the_engine_reads(start):
    gpus, read = start()
    gpus.set(0, gpm=1, gpm_2=91, gpm_5=55)
    gpus.set_processes(0, {A.pid: MIB})
    read(A)
    tick, _ = read(A)
    source = "".join(path.read_text() for path in Path(engine.__file__).parent.rglob("*.py"))
    wanted = {getattr(m, name) for name in re.findall(r"MEASURE_GPU_\w+", source)}
    wanted &= tick.devices[GPU0].samples.keys()
    assert m.MEASURE_GPU_MEMORY_UTILIZATION_RATIO in wanted
    assert wanted <= tick.ranks[A].samples.keys()


def test_ranks_that_share_a_gpu_do_not_each_report_its_power(start):
    gpus, read = start()
    gpus.set_processes(0, {A.pid: MIB, B.pid: 2 * MIB})
    tick, _ = read(A, B)
    assert m.MEASURE_GPU_POWER_WATTS in tick.devices[GPU0].samples
    assert [m.MEASURE_GPU_POWER_WATTS in each.samples for each in tick.ranks.values()] == [False, False]
    assert [each.samples[m.MEASURE_GPU_MEMORY_BYTES] for each in tick.ranks.values()] == [MIB, 2 * MIB]


def test_each_xid_is_one_event_and_none_lingers(start):
    gpus, read = start()
    read()
    for _ in range(2):
        gpus.raise_xid(1, 48)
        gpus.raise_xid(1, 48)
        tick, _ = read()
        assert events(tick) == [(GPU1, "xid", 48)] * 2
        assert tick.devices[GPU1].events[0].time_ns == tick.end_ns
        assert events(read()[0]) == []


def test_only_new_uncorrectable_errors_are_events(start):
    gpus, read = start()
    gpus.set(0, ecc_uncorrected=5)
    assert events(read()[0]) == []
    gpus.set(0, ecc_uncorrected=7, ecc_corrected=90)
    assert events(read()[0]) == [(GPU0, "ecc", 2)]
    gpus.set(0, ecc_uncorrected=0)
    assert events(read()[0]) == []


def test_a_lost_gpu_is_one_event_and_still_names_its_ranks(start):
    gpus, read = start()
    gpus.set_processes(1, {A.pid: MIB})
    read(A)
    gpus.lose(1)
    tick, health = read(A)
    assert events(tick) == [(GPU1, "gpu_lost", 0)]
    assert tick.ranks[A].device_ids == {GPU1}
    assert tick.ranks[A].samples == tick.devices[GPU1].samples == {}
    assert tick.devices[GPU0].samples
    assert health == (e.COLLECTOR_STATE_DEGRADED, "GPU 1: GPU is lost")
    assert events(read(A)[0]) == []


def test_a_gpu_lost_before_the_agent_started_is_reported(start):
    gpus, read = start()
    gpus.lose(0)
    tick, _ = read()
    assert events(tick) == [("GPU-index-0", "gpu_lost", 0)]
    assert tick.devices[GPU1].samples


def test_a_failed_read_is_absent_and_the_rest_go_on(start):
    gpus, read = start()
    gpus.set(0, celsius="error 999", total_bytes=None)
    gpus.set_processes(0, {A.pid: NOT_AVAILABLE})
    tick, health = read(A)
    for samples in (tick.devices[GPU0].samples, tick.ranks[A].samples):
        assert not {m.MEASURE_GPU_TEMPERATURE_CELSIUS, m.MEASURE_GPU_MEMORY_BYTES} & samples.keys()
        assert samples[m.MEASURE_GPU_SM_CLOCK_HZ] == 1.98e9
    assert health == (e.COLLECTOR_STATE_DEGRADED, "GPU 0: Unknown Error")


def test_mig_instances_have_their_own_memory_activity_and_xids(start, data):
    gpus, read = start(recorded_capture(data, "h200-mig"))
    used, other = gpus.instance(0, 2), gpus.instance(0, 3)
    gpus.set(0, gpm=1)
    gpus.set(used, gpm_2=40)
    gpus.set_processes(used, {A.pid: 10 * MIB})
    gpus.set_processes(other, {B.pid: 5 * MIB})
    read(A, B)
    gpus.raise_xid(0, 31, instance_id=3)
    tick, health = read(A, B)
    assert health.state == e.COLLECTOR_STATE_OK
    assert [reading.device.kind for reading in tick.devices.values()] == ["gpu"] + ["mig"] * 5
    assert events(tick) == [(gpus.uuid(used), "xid", 31)]
    assert tick.ranks[B].device_ids == {GPU0, gpus.uuid(other)}
    assert tick.ranks[A].labels == {"gpu_uuid": GPU0, "gpu_index": "0", "mig_uuid": gpus.uuid(used)}
    samples = tick.ranks[A].samples
    assert samples[m.MEASURE_GPU_MEMORY_LIMIT_BYTES] == 33280 * MIB
    assert samples[m.MEASURE_GPU_SM_ACTIVE_RATIO] == pytest.approx(0.4)
    assert samples[m.MEASURE_GPU_TEMPERATURE_CELSIUS] == 36
    assert m.MEASURE_GPU_UTILIZATION_RATIO not in samples


def test_activity_and_traffic_are_measured_between_readings(start):
    gpus, read = start()
    gpus.set(0, gpm=1, gpm_2=91, gpm_5=55, field_138=1000, field_198=5)
    assert m.MEASURE_GPU_SM_ACTIVE_RATIO not in read()[0].devices[GPU0].samples
    gpus.set(0, field_138=1000 + 60 * 1024, field_198=5 + 60 * 7000)
    samples = read()[0].devices[GPU0].samples
    assert samples[m.MEASURE_GPU_SM_ACTIVE_RATIO] == pytest.approx(0.91)
    assert samples[m.MEASURE_GPU_TENSOR_ACTIVE_RATIO] == pytest.approx(0.55)
    assert samples[m.MEASURE_GPU_NVLINK_TRANSMIT_BYTES_PER_S] == MIB
    assert samples[m.MEASURE_GPU_PCIE_RECEIVE_BYTES_PER_S] == 7000
    assert not {m.MEASURE_GPU_DRAM_ACTIVE_RATIO, m.MEASURE_GPU_PCIE_TRANSMIT_BYTES_PER_S} & samples.keys()


def test_a_32_bit_pcie_counter_that_wraps_within_a_tick_gives_its_true_rate(start):
    gpus, read = start()
    gpus.set(0, field_197=f"0 {50 * 10**9} 32")
    wait_until(
        lambda: (
            read()[0].devices[GPU0].samples.get(m.MEASURE_GPU_PCIE_TRANSMIT_BYTES_PER_S)
            == pytest.approx(50e9, rel=0.1)
        ),
        "a reading of 50 GB/s",
    )


def test_pids_map_through_nspid_and_what_cannot_be_mapped_is_kept(start, tmp_path):
    gpus, read = start()
    write_tree(tmp_path / "proc", {"101/status": "NSpid:\t101\t7\n", "102/status": "NSpid:\t102\t8\n"})
    for process, namespace in (("self", "pid:[1]"), ("101", "pid:[1]"), ("102", "pid:[2]")):
        (tmp_path / "proc" / process / "ns").mkdir(parents=True)
        (tmp_path / "proc" / process / "ns/pid").symlink_to(namespace)
    gpus.set_processes(0, {7: 3 * MIB, 8: 4 * MIB})
    tick, _ = read(A, B)
    assert tick.ranks[A].samples[m.MEASURE_GPU_MEMORY_BYTES] == 3 * MIB
    assert tick.ranks[B].samples == {}
    assert tick.devices[GPU0].samples[m.MEASURE_GPU_UNATTRIBUTED_MEMORY_BYTES] == 4 * MIB


def test_a_hung_driver_holds_up_no_tick_and_does_not_look_healthy(start, monkeypatch):
    gpus, read = start()
    read()
    monkeypatch.setattr(nvml, "_WAIT_S", 0.01)
    gpus.set(0, celsius="hang")
    read()
    tick, health = read()
    assert health.state == e.COLLECTOR_STATE_FAILED
    assert not any(reading.samples for reading in tick.devices.values())
    gpus.set(0, celsius=60)
    wait_until(lambda: read()[1].state == e.COLLECTOR_STATE_OK, "the driver to answer")


@pytest.mark.parametrize(
    ("error", "state"), [(9, e.COLLECTOR_STATE_UNAVAILABLE), (18, e.COLLECTOR_STATE_FAILED)]
)
def test_a_driver_that_comes_up_later_is_found(start, error, state):
    gpus, read = start()
    gpus.set("", count=f"error {error}")
    assert read()[1].state == state
    gpus.set("", count=2)
    assert len(read()[0].devices) == 2


def test_another_process_loads_the_stand_in_from_its_environment(tmp_path, data):
    gpus = StandIn(tmp_path, [recorded_capture(data)] * 3)
    script = "import pynvml; pynvml.nvmlInit(); print(pynvml.nvmlDeviceGetCount())"
    assert (
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | gpus.environment) == b"3\n"
    )


def test_the_detach_switch_releases_the_driver_until_it_is_removed(start, tmp_path):
    def held():
        links = (str(link.resolve()) for link in Path("/proc/self/fd").iterdir())
        return pynvml._nvmlLib_refcount - sessions, any(
            link.startswith(f"{tmp_path}/nvml/") for link in links
        )

    gpus, _ = start()
    sessions, others = pynvml._nvmlLib_refcount, set(COLLECTORS) - {"nvml"}
    settings = AgentSettings(None, tmp_path, only_tree=os.getpid(), disabled_collectors=others)
    with closing(Observer(settings)) as observer:
        assert observer.observe().tick.devices.keys() == {GPU0, GPU1}
        assert held() == (1, True)
        settings.detach_switch.touch()
        seen = observer.observe()
        assert (held(), seen.tick.devices) == ((0, False), {})
        assert any("released" in health.detail for health in seen.health)
        settings.detach_switch.unlink()
        assert observer.observe().tick.devices.keys() == {GPU0, GPU1}
        gpus.raise_xid(1, 48)
        assert events(observer.observe().tick) == [(GPU1, "xid", 48)]
