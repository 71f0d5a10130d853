"""What the observer gives to discovery: a job's memory, and the groups that the collectors saw."""

import threading
from contextlib import closing

import pytest

from edge_agent import observer
from edge_agent.collector import GroupProgress, Health, Roots
from edge_agent.settings import AgentSettings
from rankwatch._internal.net.grpc_channel import Endpoint
from tests.edge_agent.discovery.machine import torch_variables
from tests.edge_agent.discovery.test_placement import SHELL, seat, start_jax


def observing(node, *collectors):
    node.scan()
    disabled = observer.COLLECTORS.keys() - {*collectors}
    settings = AgentSettings(Endpoint(""), node.proc, roots=Roots(node.proc), disabled_collectors=disabled)
    return closing(observer.Observer(settings))


def test_a_job_whose_memory_cannot_be_read_does_not_hide_the_others(node, monkeypatch):
    mount = threading.Event()
    monkeypatch.setattr(observer, "read_live_environment", lambda _: mount.wait())
    monkeypatch.setattr(observer, "_MEMORY_DEADLINE_S", 0.01)
    node.start(10, variables=SHELL, group=True)
    node.start(11, variables=torch_variables(1))
    with observing(node) as agent:
        seen = agent.observe()
        mount.set()
    assert [rank.pid for rank in seen.tick.ranks] == [11]


@pytest.mark.parametrize(("gpus", "ranks"), [(["GPU-a"], [5]), (["GPU-a", "GPU-b"], []), ([], [])])
def test_nccl_numbers_a_jax_process_only_if_it_is_known_to_have_one_gpu(node, monkeypatch, gpus, ranks):
    class StandIn:
        def collect(self, tick):
            for reading in tick.ranks.values():
                reading.device_ids = set(gpus)
                reading.progress[seat(5, 8, "all", "nccl")] = GroupProgress()
            return Health()

        def close(self):
            pass

    monkeypatch.setitem(observer.COLLECTORS, "uprobes", lambda _: StandIn())
    start_jax(node, 10)
    with observing(node, "uprobes") as agent:
        assert agent.observe().tick.ranks == {}
        assert [rank.rank for rank in agent.observe().tick.ranks] == ranks
