import os
import subprocess

import pytest

from edge_agent.collector import Roots
from edge_agent.collectors.network import infiniband
from edge_agent.collectors.network.infiniband import InfinibandCollector
from rankwatch.v1 import events_pb2 as e
from rankwatch.v1 import measures_pb2 as m
from tests.edge_agent.collectors.ticks import collect, rank_of, write_tree

RANK, WITHOUT_RDMA = rank_of(7), rank_of(8)


@pytest.fixture(autouse=True)
def long_wait(monkeypatch):
    monkeypatch.setattr(infiniband, "_WAIT_S", 60)


@pytest.fixture
def collector(tmp_path, data):
    (tmp_path / "class").mkdir()
    archive = data / "infiniband_sysfs/h100_node.tar.gz"
    subprocess.run(["tar", "-xf", archive, "-C", tmp_path / "class"], check=True)
    (tmp_path / "7/fd").mkdir(parents=True)
    (tmp_path / "7/fd/40").symlink_to("/dev/infiniband/uverbs0")
    return InfinibandCollector(Roots(tmp_path, tmp_path))


@pytest.fixture
def change(tmp_path):
    def change(adapter, counter, by):
        path = tmp_path / "class/infiniband" / adapter / "ports/1" / counter
        path.write_text(by if isinstance(by, str) else str(int(path.read_text()) + by))

    return change


def test_the_recorded_node_has_nine_ports_and_its_old_errors_are_no_news(collector):
    collect(collector, [RANK], 0)
    tick, health = collect(collector, [RANK], 100)
    assert len(tick.devices) == 9
    assert tick.devices["mlx5_0:1"].device.model == "MT4129 InfiniBand"
    assert tick.devices["mlx5_bond_0:1"].device.model.endswith("RoCE")
    assert tick.devices["mlx5_0:1"].samples[m.MEASURE_NIC_LINK_BYTES_PER_S] == 50e9
    assert tick.devices["mlx5_0:1"].samples[m.MEASURE_NIC_LINK_UP] == 1
    assert tick.ranks[RANK].samples[m.MEASURE_NIC_ERRORS_PER_S] == 0
    # This 4-bit counter stands at 15 in the recording.
    assert "excessive_buffer_overrun_errors is full" in health.detail


def test_data_counts_in_words_and_errors_reach_the_ranks_that_use_rdma(collector, change):
    collect(collector, [RANK, WITHOUT_RDMA], 0)
    change("mlx5_0", "counters/port_xmit_data", 10**9)
    change("mlx5_0", "counters/symbol_error", 200)
    change("mlx5_0", "hw_counters/lifespan", 5000)
    change("mlx5_bond_0", "hw_counters/packet_seq_err", 100)
    change("mlx5_1", "state", "1: DOWN")
    tick, _ = collect(collector, [RANK, WITHOUT_RDMA], 100)
    assert tick.devices["mlx5_0:1"].samples[m.MEASURE_NIC_TRANSMIT_BYTES_PER_S] == 4e7
    assert tick.devices["mlx5_1:1"].samples[m.MEASURE_NIC_LINK_UP] == 0
    rates = [each.samples[m.MEASURE_NIC_LINK_BYTES_PER_S] for each in tick.devices.values()]
    assert tick.ranks[RANK].samples == {
        m.MEASURE_NIC_ERRORS_PER_S: 3,
        m.MEASURE_NIC_TRANSMIT_WAITS_PER_S: 0,
        m.MEASURE_NIC_LINK_BYTES_PER_S: sum(rates) - 50e9,
    }
    assert tick.ranks[WITHOUT_RDMA].samples == {}


def test_a_counter_that_is_unreadable_or_was_reset_is_skipped_alone(collector, change):
    collect(collector, (), 0)
    change("mlx5_0", "counters/port_rcv_data", "N/A (no PMA)")
    change("mlx5_0", "counters/port_xmit_data", "0")
    tick, health = collect(collector, (), 100)
    samples = tick.devices["mlx5_0:1"].samples
    assert len(tick.devices) == 9
    assert not {m.MEASURE_NIC_RECEIVE_BYTES_PER_S, m.MEASURE_NIC_TRANSMIT_BYTES_PER_S} & samples.keys()
    assert m.MEASURE_NIC_ERRORS_PER_S in samples
    assert "mlx5_0:1 counters/port_rcv_data is unreadable" in health.detail


@pytest.mark.parametrize(
    ("choice", "adapters"),
    [
        ("=mlx5_0:1,mlx5_1:2,mlx5", "0"),
        ("mlx5_b,mlx5_4:1", "4 bond_0"),
        ("^mlx5_bond,mlx5_0", "1 4 5 6 7 8 9"),
    ],
)
def test_nccl_ib_hca_narrows_a_ranks_ports(collector, choice, adapters):
    rank = rank_of(7, environment={"NCCL_IB_HCA": choice})
    assert collect(collector, [rank])[0].ranks[rank].device_ids == {f"mlx5_{x}:1" for x in adapters.split()}


def test_efa_has_counters_of_its_own_and_ignores_nccl_ib_hca(tmp_path):
    adapter, rank = tmp_path / "class/infiniband/rdmap16s27", rank_of(7, environment={"NCCL_IB_HCA": "mlx5"})
    counts = {"tx_bytes": 5000, "rx_bytes": 7000, "rx_drops": 100, "retrans_timeout_events": 200}
    write_tree(adapter / "ports/1/hw_counters", dict.fromkeys(counts, 0))
    for link, target in {
        adapter / "device/driver": "../../../bus/pci/drivers/efa",
        tmp_path / "7/fd/40": "/dev/infiniband/uverbs0",
    }.items():
        link.parent.mkdir(parents=True)
        link.symlink_to(target)
    collector = InfinibandCollector(Roots(tmp_path, tmp_path))
    collect(collector, [rank], 0)
    write_tree(adapter / "ports/1/hw_counters", counts)
    tick, _ = collect(collector, [rank], 100)
    assert tick.devices["rdmap16s27:1"].samples == {
        m.MEASURE_NIC_TRANSMIT_BYTES_PER_S: 50,
        m.MEASURE_NIC_RECEIVE_BYTES_PER_S: 70,
        m.MEASURE_NIC_ERRORS_PER_S: 3,
    }
    assert tick.ranks[rank].samples == {m.MEASURE_NIC_ERRORS_PER_S: 3}


def test_a_node_without_adapters_does_not_look_healthy(tmp_path):
    assert collect(InfinibandCollector(Roots(sys=tmp_path)))[1].state == e.COLLECTOR_STATE_UNAVAILABLE


def test_an_adapter_that_hangs_holds_up_no_tick_and_is_reported(collector, tmp_path, monkeypatch):
    monkeypatch.setattr(infiniband, "_WAIT_S", 0.01)
    counter = tmp_path / "class/infiniband/mlx5_0/ports/1/counters/symbol_error"
    counter.unlink()
    os.mkfifo(counter)
    collect(collector, (), 0)
    assert collect(collector, (), 100)[1].state == e.COLLECTOR_STATE_FAILED
    counter.write_text("0")
