"""Ordering device timing: from the command, through a gateway, to the agents and back."""

import asyncio
import json

import pytest

from edge_agent.kubernetes.annotations import Profiling
from rankwatch.client import ApiError
from rankwatch_cli.commands import device_timing as command
from rankwatch_cli.main import run
from tests.captures.fleet import rank_of
from tests.sinks.results import job_summary
from web_console.captures import device_timing

JOB = "team/llama"


@pytest.fixture
async def nodes(fleet):
    await fleet.history.write([job_summary(job_id=f"id-{JOB}", name=JOB)])
    started = [
        await fleet.agent("n0", [rank_of(10, 0), rank_of(12, 5, job="other")]),
        await fleet.agent("n1", [rank_of(11, 1)]),
    ]
    for node in started:
        await node.ticked()
    return started


def order(fleet, **body):
    return fleet.api.request("POST", "device-timing", json={"job": JOB} | body)


async def test_every_rank_of_the_job_and_no_other_is_timed(fleet, nodes):
    outcome = await order(fleet)
    assert (outcome["ranks_timed"], outcome["refusals"], outcome["silent_nodes"]) == (2, [], [])
    assert [node.timed for node in nodes] == [{0: 30}, {1: 30}]
    [action] = (await fleet.api.request("GET", "captures/log"))["actions"]
    assert (action["action"], action["detail"]) == ("time_on_device", f"seconds=30 job=id-{JOB}")


async def test_a_workload_that_opted_out_is_left_alone(fleet, nodes):
    nodes[1].pod = Profiling(enabled=False)
    await nodes[1].ticked()
    outcome = await order(fleet, seconds=7)
    [refusal] = outcome["refusals"]
    assert (outcome["ranks_timed"], refusal["ranks"]) == (1, "1") and "Profiling is off" in refusal["reason"]
    assert [node.timed for node in nodes] == [{0: 7}, {}]


async def test_an_agent_that_does_not_answer_is_named(fleet, nodes, monkeypatch):
    monkeypatch.setattr(device_timing, "_ANSWER_S", 1.0)
    await fleet.stop("n1")
    assert "n1" in (await order(fleet))["silent_nodes"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [({"job": "nope"}, "No running job"), ({"seconds": 0}, "seconds"), ({"seconds": 10**6}, "3600")],
)
async def test_a_bad_request_says_why(fleet, nodes, body, cause):
    with pytest.raises(ApiError, match=cause):
        await order(fleet, **body)
    assert not fleet.orders


async def test_the_command_fails_if_no_rank_is_timed(fleet, nodes, capsys, monkeypatch):
    monkeypatch.setattr(command, "VERDICT_S", 0)
    arguments = ["device-timing", JOB, "--seconds", "1", "--http", fleet.url]
    assert await asyncio.to_thread(run, [*arguments, "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert (printed["ranks_timed"], printed["anomalies"]) == (2, [])

    for node in nodes:
        node.timing_refusals = dict.fromkeys((0, 1), "the Flight Recorder is off")
    assert await asyncio.to_thread(run, arguments) == 1
    assert "rank 0-1: the Flight Recorder is off" in capsys.readouterr().out
