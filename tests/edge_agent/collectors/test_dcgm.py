import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from edge_agent.collector import DeviceReading, RankReading, Tick
from edge_agent.collectors.gpu import dcgm
from edge_agent.collectors.gpu.dcgm import DcgmCollector
from rankwatch.v1 import events_pb2 as e
from rankwatch.v1 import measures_pb2 as m
from tests.edge_agent.collectors.ticks import collect, rank_of

PAGE = """\
# TYPE DCGM_FI_DEV_GPU_TEMP gauge
DCGM_FI_DEV_GPU_TEMP{gpu="0",UUID="GPU-a"} 60
# TYPE DCGM_FI_PROF_PCIE_TX_BYTES counter
DCGM_FI_PROF_PCIE_TX_BYTES{gpu="0",UUID="GPU-a",modelName="NVIDIA A100",pod="one"} 5000
DCGM_FI_PROF_PCIE_TX_BYTES{gpu="0",UUID="GPU-a",modelName="NVIDIA A100",pod="two"} 5000
DCGM_FI_PROF_SM_ACTIVE{gpu="0",UUID="GPU-a"} 0.5
DCGM_FI_PROF_PIPE_TENSOR_ACTIVE{gpu="0",UUID="GPU-a"} 0.25
DCGM_FI_PROF_DRAM_ACTIVE{gpu="0",UUID="GPU-a"} 140737488355328.0
DCGM_FI_PROF_SM_ACTIVE{gpu="1",UUID="GPU-b",GPU_I_PROFILE="1g.10gb",GPU_I_ID="9"} 0.75
DCGM_FI_PROF_SM_ACTIVE{gpu="2",UUID="GPU-c"} 0.125
"""


@pytest.fixture
def exporter(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.paths.append(self.path)
            self.send_response(server.status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(server.page.encode())

        def log_message(self, *_):
            pass

    monkeypatch.setattr(dcgm, "_WAIT_S", 60)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.page, server.status, server.paths = PAGE, 200, []
        server.collector = DcgmCollector(f"127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_its_counters_fill_in_what_nvml_lacks(exporter):
    rank = rank_of(7)
    from_nvml = DeviceReading(e.Device(id="GPU-a"), {m.MEASURE_GPU_SM_ACTIVE_RATIO: 0.9})
    tick = Tick(0, 1, {rank: RankReading(labels={"gpu_uuid": "GPU-c"})}, {"GPU-a": from_nvml})
    assert exporter.collector.collect(tick).state == e.COLLECTOR_STATE_OK
    assert tick.devices.keys() == {"GPU-a", "GPU-c"}
    assert tick.devices["GPU-a"].samples == {
        m.MEASURE_GPU_SM_ACTIVE_RATIO: 0.9,
        m.MEASURE_GPU_TENSOR_ACTIVE_RATIO: 0.25,
        m.MEASURE_GPU_PCIE_TRANSMIT_BYTES_PER_S: 5000,
    }
    assert tick.ranks[rank].samples == {m.MEASURE_GPU_SM_ACTIVE_RATIO: 0.125}
    collect(exporter.collector, at_s=2)
    assert exporter.paths == ["/metrics"]


def test_the_old_namespace_is_read_and_counters_left_out_by_default_are_pointed_out(exporter):
    exporter.page = 'dcgm_fi_prof_pipe_tensor_active{gpu="0",uuid="GPU-a"} 0.25\n'
    tick, health = collect(exporter.collector)
    assert tick.devices["GPU-a"].samples == {m.MEASURE_GPU_TENSOR_ACTIVE_RATIO: 0.25}
    assert health.state == e.COLLECTOR_STATE_OK
    assert "add DCGM_FI_PROF_SM_ACTIVE" in health.detail


@pytest.mark.parametrize(
    ("status", "page", "message"),
    [
        (302, PAGE, "status 302"),
        (200, "<html>", "no DCGM_FI_PROF_"),
        (200, 'DCGM_FI_PROF_SM_ACTIVE{UUID="GPU-a"} many', "cannot read"),
        (200, "#" * ((4 << 20) + 1), "over 4 MiB"),
    ],
    ids=["redirect", "other page", "malformed", "huge"],
)
def test_a_wrong_answer_gives_a_message_and_no_figures(exporter, status, page, message):
    exporter.status, exporter.page = status, page
    tick, health = collect(exporter.collector)
    assert message in health.detail
    assert tick.devices == {}
    assert exporter.paths == ["/metrics"]


@pytest.mark.parametrize(("url", "message"), [("", "no address"), ("file:///nowhere", "must look like")])
def test_without_a_usable_address_it_connects_nowhere(monkeypatch, url, message):
    monkeypatch.setattr(dcgm, "_WAIT_S", 60)
    monkeypatch.delattr(dcgm.http_client, "request")
    assert message in collect(DcgmCollector(url))[1].detail
