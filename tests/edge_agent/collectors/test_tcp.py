import subprocess
from pathlib import Path

import psutil
import pytest

from edge_agent.collector import Roots
from edge_agent.collectors.network.tcp import TcpCollector
from rankwatch.v1 import events_pb2 as e
from rankwatch.v1 import measures_pb2 as m
from tests.edge_agent.collectors.ticks import collect, need_root, puppet, rank_of
from tests.jobs import wait_until

CONNECT = (
    "import socket, threading; server = socket.create_server(({host!r}, 0), family=socket.{family}); "
    "near = socket.create_connection(server.getsockname()[:2]); far, _ = server.accept()"
)
SEND = (
    "sender = threading.Thread(target=near.sendall, args=[bytes(1 << 20)]); sender.start(); "
    "far.recv(1 << 20, socket.MSG_WAITALL); sender.join()"
)
# tcpi_total_retrans, as the process itself sees it.
RETRANSMITS = (
    "answer = sum(memoryview(end.getsockopt(6, socket.TCP_INFO, 104)).cast('I')[25] for end in (near, far))"
)


@pytest.fixture
def collector():
    collector = TcpCollector(Roots())
    yield collector
    collector.close()


def test_each_rank_gets_the_figures_of_its_own_connections(collector):
    with puppet() as sending, puppet() as idle, puppet() as unconnected:
        ranks = [rank_of(process.pid) for process in (sending, idle, unconnected)]
        collect(collector, ranks, 0)
        for process in (sending, idle):
            process.run(CONNECT.format(host="127.0.0.1", family="AF_INET"))
        collect(collector, ranks, 100)
        sending.run(SEND)
        tick, health = collect(collector, ranks, 200)
    first, second, third = (reading.samples for reading in tick.ranks.values())
    assert health.state == e.COLLECTOR_STATE_OK
    assert 0 < first[m.MEASURE_TCP_RTT_S] < 0.5
    assert first[m.MEASURE_TCP_TRANSMIT_BYTES_PER_S] == pytest.approx((1 << 20) / 100, rel=0.3)
    assert second == {m.MEASURE_TCP_RETRANSMITS_PER_S: 0, m.MEASURE_TCP_TRANSMIT_BYTES_PER_S: 0}
    assert third == {}


@pytest.mark.parametrize(("host", "family"), [("127.0.0.1", "AF_INET"), ("::1", "AF_INET6")])
def test_a_rate_limited_link_in_another_namespace_shows_retransmits(collector, host, family):
    need_root()
    if family == "AF_INET6" and not Path("/proc/net/if_inet6").exists():
        pytest.skip("the kernel has no IPv6")
    own_namespace = Path("/proc/thread-self/ns/net").readlink()
    with puppet(["unshare", "--net"]) as process:
        inside = ["nsenter", f"--net=/proc/{process.pid}/ns/net"]
        for command in (
            "ip link set lo mtu 1500 up",
            "tc qdisc add dev lo root tbf rate 100mbit burst 16k limit 20k",
        ):
            subprocess.run([*inside, *command.split()], check=True)
        process.run(CONNECT.format(host=host, family=family))
        rank = rank_of(process.pid)
        collect(collector, [rank], 0)
        at_least = wait_until(lambda: process.run(SEND) or int(process.run(RETRANSMITS)), "a lost segment")
        samples = collect(collector, [rank], 100)[0].ranks[rank].samples
        at_most = int(process.run(RETRANSMITS))
    assert at_least <= round(samples[m.MEASURE_TCP_RETRANSMITS_PER_S] * 100) <= at_most
    assert 0 < samples[m.MEASURE_TCP_RETRANSMIT_RATIO] < 1
    assert Path("/proc/thread-self/ns/net").readlink() == own_namespace
    held = psutil.Process().num_fds()
    collect(collector, [], 200)
    assert psutil.Process().num_fds() < held
