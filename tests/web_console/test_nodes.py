import itertools
import shlex

import httpx
import pytest
from prometheus_client import CollectorRegistry

from sinks.store.history import open_history
from tests.sinks.results import anomaly
from web_console.bad_nodes.api import NodeCollector, nodes_router
from web_console.bad_nodes.drain_commands import drain_commands
from web_console.bad_nodes.ranking import Ranking, rank_nodes
from web_console.http_base.service_routes import new_app

_numbers = itertools.count()


def incident(nodes, job="", days_ago=0, evidence=(), **fields):
    record = anomaly(id=f"a{next(_numbers)}", job=job, job_id=job, nodes=nodes.split(), **fields)
    record.evidence.update(dict(evidence))
    record.updated_at.seconds -= days_ago * 86_400
    return record


def test_distinct_jobs_count_before_hours_and_idle_faults_come_last():
    gpu = {"gpu_uuid": "GPU-3", "gpu_index": "3", "slurm_job_id": "7"}
    bad, costly, shared, idle = rank_nodes(
        [
            incident("idle", kind="gpu_fault", cause="ecc", labels={"gpu_uuid": "GPU-9"}),
            *(incident("costly", "big", evidence={"gpu_hours_lost": 100}) for _ in range(5)),
            incident("bad", "a", evidence={"gpu_hours_lost": 1}, cause="gpu_thermal", labels=gpu),
            incident("bad", "b", evidence={"gpu_hours_lost": 2}, state="resolved", labels=gpu),
            incident("bad shared", "c", evidence={"gpu_hours_lost": 1}, kind="network_fault", ranks=[]),
        ]
    )
    assert [(each.name, each.jobs_harmed, each.gpu_hours_lost) for each in (bad, costly, shared, idle)] == [
        ("bad", 3, 3.5),
        ("costly", 1, 500),
        ("shared", 1, 0.5),
        ("idle", 0, 0),
    ]
    assert (bad.incidents, bad.open_incidents, bad.kinds) == (3, 2, {"straggler": 2, "network_fault": 1})
    assert [(each.index, each.jobs_harmed, each.gpu_hours_lost) for each in bad.gpus] == [("3", 2, 3)]
    assert [each.scheduler for each in bad.commands] == ["slurm"]
    assert (idle.idle_faults, idle.gpus[0].uuid) == (1, "GPU-9")


def test_a_node_is_not_blamed_for_what_a_job_brings_with_it():
    illegal_access = {"kind": "gpu_fault", "cause": "xid", "evidence": {"xid": 31}}
    innocent = [
        incident("n", "a", kind="memory_growth"),
        incident("n", "b", cause="data_loading"),
        incident("n", "c", kind="hang"),
        incident("n o p", "d", kind="network_fault", ranks=[]),
        incident("n", "e", **illegal_access),
    ]
    assert rank_nodes(innocent) == []
    guilty = [incident("n", "f", **illegal_access), incident("n", "g", kind="hang", cause="node_unreachable")]
    assert [sorted(node.jobs) for node in rank_nodes(innocent + guilty)] == [["e", "f", "g"]]


@pytest.mark.parametrize("name", ["gpu-02.example", "a';$(b)`c`", "--all"])
def test_a_name_is_one_word_of_its_command(name):
    cordon, drain = (shlex.split(each.command) for each in drain_commands(name, (), "a reason"))
    assert cordon == ["kubectl", "cordon", *["--"] * (name == "--all"), name]
    assert drain == ["scontrol", "update", f"NodeName={name}", "State=DRAIN", "Reason=a reason"]


@pytest.mark.parametrize("name", ["ALL", "gpu-[01-99]", "a,b", "a\x1b[201~"])
def test_no_command_is_offered_that_would_drain_other_nodes_or_drive_the_terminal(name):
    assert drain_commands(name, ["slurm_job_id"], "a reason") == []


async def test_the_route_and_the_metrics(tmp_path):
    with open_history(tmp_path) as history:
        await history.write(
            [
                incident("rack/1", "a", evidence={"gpu_hours_lost": 2}, days_ago=9),
                incident("n2", "b", kind="gpu_fault"),
                incident("mended", "c", days_ago=9, state="resolved"),
            ]
        )
        registry, ranking = CollectorRegistry(), Ranking(history)
        registry.register(NodeCollector(ranking))
        app = new_app(registry, [], [])
        app.include_router(nodes_router(ranking))
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://console/api/v1")

        async def names(**parameters):
            return [node["name"] for node in (await client.get("nodes", params=parameters)).json()["nodes"]]

        assert await names() == ["rack/1", "n2"]
        assert await names(days=10, offset=2) == ["mended"]
        assert await names(node="n?") == await names(kind="gpu_fault") == ["n2"]
        assert (await client.get("nodes/rack%2F1")).json()["jobs"] == ["a"]
        assert (await client.get("nodes/mended")).status_code == 404
        assert (await client.get("nodes?days=31")).status_code == 422
        assert registry.get_sample_value("rankwatch_node_gpu_hours_lost", {"node": "rack/1"}) == 2
        assert registry.get_sample_value("rankwatch_node_incidents", {"node": "n2", "kind": "gpu_fault"}) == 1
