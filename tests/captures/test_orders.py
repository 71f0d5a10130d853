"""From the order to the stored capture, and each way in which that can go wrong."""

import asyncio
import hashlib
import os
import time
import zlib
from types import SimpleNamespace

import grpc
import pytest
from prometheus_client import CollectorRegistry

from edge_agent.captures.orders import assignment, disturbance, runner
from edge_agent.captures.orders.uploader import Uploader
from edge_agent.captures.recorder.outcomes import Outcome, TypeOutcome
from edge_agent.captures.recorder.starts import StartPoint
from edge_agent.captures.settings import ProfilingPolicy
from edge_agent.kubernetes.annotations import Profiling
from ingest_gateway.relay.files import FileRelay
from ingest_gateway.server import GrpcPort
from rankwatch._internal.captures.model import Mode, read_manifest
from rankwatch._internal.net.grpc_channel import Endpoint
from rankwatch._internal.security.guard import Guard
from rankwatch.client import ApiError
from rankwatch.errors import RankwatchError
from rankwatch.v1.capture_pb2 import Chunk, FileHead, Order, SendFileRequest
from rankwatch.v1.capture_pb2_grpc import CaptureServiceStub
from tests.captures.fleet import rank_of, until
from web_console.captures import capture_run, search


def states(capture):
    return {rank.folder: rank.state for rank in capture.ranks}


def kinds(fleet):
    return [order.WhichOneof("kind") for order in fleet.orders]


async def test_ranks_behind_two_gateways_get_one_cue_and_arrive_whole(fleet, pids, tmp_path, monkeypatch):
    monkeypatch.setattr(assignment, "_CUED_START_DELAY_S", 0.3)
    await fleet.gateway("second")
    await fleet.agent("n0", [rank_of(pids[0], 0)])
    await fleet.agent("n1", [rank_of(pids[1], 1)], "second")
    capture = await fleet.capture("team/llama", types=["cpu"], seconds=0.5)

    assert (capture.state, capture.job, states(capture)) == (
        "done",
        "team/llama",
        {"rank0": "done", "rank1": "done"},
    )
    assert kinds(fleet) == ["locate", "start", "cue"]
    assert read_manifest(fleet.captures.folder(capture.id)) == capture
    await fleet.api.download_capture(capture.id, tmp_path / "out")
    for rank in capture.ranks:
        assert "wait_for_batch" in (tmp_path / "out" / rank.folder / "cpu.txt").read_text()
    await until(lambda: not list(tmp_path.glob("n?/outbox/*")))
    assert (
        fleet.registry.get_sample_value("rankwatch_captures_total", {"origin": "user", "outcome": "done"})
        == 1
    )


@pytest.mark.parametrize("nodes", [("n0", "n0"), ("n0", "n1")])
@pytest.mark.parametrize(("jobs", "group"), [(("a", "a"), "0"), (("a", "b"), "")])
async def test_only_the_ranks_of_one_job_share_a_collective(fleet, monkeypatch, nodes, jobs, group):
    starts = []

    def record(subjects, plan, folder, *, agree, **_):
        starts.append(agree(StartPoint(time.time_ns() + 600 * 10**9, "0", 1000 * subjects[-1].pid)))
        refusal = f"Run: {plan.remedy}"
        types = (TypeOutcome("cpu", "failed", refusal),)
        return [Outcome(each, types, 0, 0, 0, None, "") for each in subjects]

    monkeypatch.setattr(assignment, "record", record)
    ranks = [rank_of(2**22 + 1 + number, number, job, pod="pod") for number, job in enumerate(jobs)]
    for name in set(nodes):
        await fleet.agent(name, [rank for rank, node in zip(ranks, nodes, strict=True) if node == name])
    capture = await fleet.capture("pod=pod:0-1")
    assert {(start.group, start.number) for start in starts} == {(group, 1000 * ranks[1].pid if group else 0)}
    assert [f"capture {rank.pid} " in rank.message for rank in capture.ranks] == [True, True]


async def test_each_kind_of_target_finds_its_ranks(fleet, pids):
    ranks = [rank_of(pids[0], 0, pod="llama-0"), rank_of(pids[1], 0, "team/bert", 1, pod="bert-0")]
    await fleet.agent("n0", ranks)
    wanted = {
        "team/llama:0": pids[:1],
        "job=id-team/bert": pids[1:],
        "llama-0": pids[:1],
        "pod=team/bert-0": pids[1:],
        "n0": pids[::-1],
        str(pids[1]): pids[1:],
        str(os.getpid()): pids[::-1],
    }
    found = await asyncio.gather(*(fleet.capture(target, dump=True) for target in wanted))
    for (target, expected), capture in zip(wanted.items(), found, strict=True):
        assert [rank.pid for rank in capture.ranks] == expected, target
        assert len(states(capture)) == len(expected)


async def test_a_rank_that_is_gone_or_unknown_fails_alone(fleet, pids, monkeypatch):
    monkeypatch.setattr(search, "_INCOMPLETE_S", 0)
    await fleet.agent("n0", [rank_of(pids[0], 0), rank_of(2**22 + 1, 1)])
    capture = await fleet.capture("team/llama:0-1,7", dump=True)
    assert (capture.state, states(capture)) == (
        "partial",
        {"rank0": "done", "rank1": "failed", "rank7": "failed"},
    )
    assert "No agent has this rank" in capture.ranks[2].message
    assert capture.message.startswith("rank1 and 1 more: ")


async def test_a_search_says_why_it_found_nothing(fleet, pids, monkeypatch):
    assert "No agent is connected" in (await fleet.capture("team/llama")).message
    await fleet.agent("n0", [rank_of(pids[0], 0)])
    unknown = await fleet.capture("team/alpaca")
    assert (unknown.state, unknown.ranks) == ("failed", [])
    assert "No agent watches a job, pod or node team/alpaca" in unknown.message
    assert "rankwatch capture PID" in (await fleet.capture(str(pids[1]))).message
    assert "from node n9" in (await fleet.capture("node=n9")).message
    assert "continuous" in (await fleet.capture("team/llama", past_s=60)).message
    await fleet.stop("gateway")
    monkeypatch.setattr(search, "LIMIT_S", 0.2)
    assert "No gateway answered" in (await fleet.capture("team/llama")).message


async def test_a_repeated_late_or_outdated_order_records_nothing(fleet, pids, monkeypatch):
    node = await fleet.agent("n0", [rank_of(pids[0], 0, world_size=1)])
    await fleet.capture("team/llama", dump=True)
    recorded = []

    async def record(work):
        recorded.append(work.capture_id)
        return []

    monkeypatch.setattr(node.dispatcher._runner, "_record", record)
    start = fleet.orders[-1]

    def variant(number, **changes):
        order = Order()
        order.CopyFrom(start)
        order.MergeFrom(Order(id=f"order{number}", capture_id=f"{number:016x}", **changes))
        return order

    reused_pid = variant(3)
    reused_pid.start.subjects[0].incarnation += 1
    for order in (start, variant(1, expires_utc_ns=1), variant(2, format_version=2), reused_pid, variant(4)):
        node.dispatcher.take(order, None)
    await until(lambda: recorded)
    assert recorded == [f"{4:016x}"]


async def test_cancelling_stops_the_agent_and_frees_the_process(fleet, pids, tmp_path):
    await fleet.agent("n0", [rank_of(pids[0], 0, world_size=1)])
    capture = await fleet.api.cancel_capture((await fleet.recording("team/llama")).id)
    assert (capture.state, states(capture)) == ("cancelled", {"rank0": "cancelled"})
    await until(lambda: not list(tmp_path.glob("n0/outbox/*")))
    assert (await fleet.capture("team/llama", types=["cpu"], seconds=0.2)).state == "done"


async def test_files_outlast_a_restart_of_the_console_the_gateway_and_the_agent(fleet, pids, tmp_path):
    ranks = [rank_of(pids[0], 0, world_size=1)]
    node = await fleet.agent("n0", ranks)

    async def fail(*_):
        raise OSError("The volume is away.")

    fleet.receiver.receive = fail
    capture = await fleet.order("team/llama", dump=True)
    await until(lambda: "The volume is away" in node.dispatcher.health().detail)
    for part in ("n0", "gateway", "console"):
        await fleet.stop(part)
    await fleet.console()
    await fleet.gateway()
    await fleet.agent("n0", ranks)
    capture = await fleet.captures.wait(capture.id)
    assert capture.state == "done"
    assert "wait_for_batch" in (fleet.captures.folder(capture.id) / "rank0" / "stacks.json").read_text()


async def test_a_silent_agent_fails_its_rank_and_may_still_have_the_last_word(fleet, pids, monkeypatch):
    ranks = [rank_of(pids[0], 0, world_size=1)]
    await fleet.agent("n0", ranks)
    capture = await fleet.recording("team/llama")
    await fleet.stop("n0")
    monkeypatch.setattr(capture_run, "_SILENCE_S", 0)
    await fleet.captures.wait(capture.id)
    assert (capture.state, "silent" in capture.message) == ("failed", True)
    await fleet.agent("n0", ranks)
    await until(lambda: "was stopped during the capture" in capture.message)


async def test_limits_on_the_console_and_on_the_agent_refuse_clearly(fleet, pids, monkeypatch):
    await fleet.stop("console")
    await fleet.console(running=1, disk_bytes=10)
    await fleet.agent("n0", [rank_of(pids[0], 0, world_size=1)])
    await fleet.agent("n1", [rank_of(pids[1], 0, "team/bert", 1)], disk_bytes=1000)
    assert "--agent-captures-mb" in (await fleet.capture("team/bert", dump=True)).message
    assert "--captures-mb" in (await fleet.capture("team/llama", dump=True)).message
    with monkeypatch.context() as patch:
        patch.setattr(runner, "spare_bytes", lambda _: 1000)
        assert "--data-dir" in (await fleet.capture("team/llama", dump=True)).message
    await fleet.recording("team/llama")
    with pytest.raises(ApiError, match="under way") as refusal:
        await fleet.order("team/bert")
    assert refusal.value.status == 429


async def test_a_damaged_or_misnamed_file_is_never_stored(fleet, pids):
    await fleet.agent("n0", [rank_of(pids[0], 0, world_size=1)])
    capture = await fleet.capture("team/llama", dump=True)
    data = b"x" * 1000
    good = {"capture_id": capture.id, "label": "rank0", "name": "extra.txt", "size_bytes": len(data)}
    good["sha256"] = hashlib.sha256(data).hexdigest()

    async def send(crc32=None, messages=2, **changes):
        chunk = Chunk(data=data, crc32=crc32 or zlib.crc32(data))
        async with grpc.aio.insecure_channel(fleet.addresses["gateway"]) as channel:
            requests = [SendFileRequest(head=FileHead(**good | changes)), SendFileRequest(chunk=chunk)]
            return (await CaptureServiceStub(channel).SendFile(iter(requests[:messages])).code()).name

    for changes in ({"crc32": 1}, {"sha256": "0" * 64}, {"size_bytes": 999}, {"size_bytes": 1001}):
        assert await send(**changes) == "UNAVAILABLE"
    for changes in ({"name": "../x"}, {"name": ".cache"}, {"label": "rank9"}):
        assert await send(**changes) == "FAILED_PRECONDITION"
    # The gateway reads no chunk of an unwanted file, and gRPC reports a late write as INTERNAL.
    assert await send(messages=1, size_bytes=0, capture_id="0" * 16) == "NOT_FOUND"
    assert [path.name for path in fleet.captures.store.files(capture.id)] == ["stacks.json"]
    assert await send() == "OK"


async def test_a_large_file_that_is_refused_at_once_gets_the_reason(tmp_path):
    async def refuse(*_):
        raise RankwatchError("It is full.")

    port, path = GrpcPort(Guard()), tmp_path / "trace.json"
    FileRelay(port, SimpleNamespace(receive=refuse), CollectorRegistry())
    path.write_bytes(bytes(8 << 20))
    async with (
        port.serving("127.0.0.1:0") as address,
        Uploader(tmp_path, Endpoint(str(address)), "n0").connect() as link,
    ):
        with pytest.raises(grpc.aio.AioRpcError) as refusal:
            await link.send("0" * 16, path)
    assert (refusal.value.code().name, refusal.value.details()) == ("FAILED_PRECONDITION", "It is full.")


async def test_ticks_are_marked_for_a_local_capture_and_not_for_sampling(fleet, pids, monkeypatch):
    for name in ("_AFTERMATH_NS", "_MIN_ANNOUNCED_S"):
        monkeypatch.setattr(disturbance, name, 0)
    node = await fleet.agent("n0", [rank_of(pids[0], 0), rank_of(pids[1], 1)])
    await fleet.recording("team/llama:0")
    await node.ticked()
    assert node.disturbed == set()
    with disturbance.announce_capture(pids[1:]):
        await until(lambda: node.disturbed == {1})
    await until(lambda: not node.disturbed)


async def test_modes_switch_while_running(fleet, pids):
    ranks = [rank_of(pids[0], 0, world_size=1)]
    node = await fleet.agent("n0", ranks, interval_s=0.3)
    ordered = await fleet.recording("team/llama")
    node.pod = Profiling(enabled=False)
    assert "Profiling is off" in (await fleet.captures.wait(ordered.id)).message
    assert "Profiling is off" in (await fleet.capture("team/llama", dump=True)).message

    node.pod = Profiling(mode="periodic", types=("cpu",))
    [periodic] = await until(lambda: [each for each in fleet.captures.all() if each.origin == "periodic"])
    await until(lambda: periodic.ranks)
    assert (periodic.request.types, periodic.job) == (["cpu"], "team/llama")
    wanted = node.ticks + 7
    await until(lambda: node.ticks > wanted)
    assert sum(each.origin == "periodic" and not each.finished for each in fleet.captures.all()) <= 1


async def test_continuous_stacks_outlive_their_process_and_their_agent(fleet, pids):
    node = await fleet.agent(
        "n0", [rank_of(pids[0], 0, world_size=1)], default=ProfilingPolicy(Mode.CONTINUOUS)
    )
    async with asyncio.timeout(120):
        while (await fleet.capture("team/llama", past_s=60)).state != "done":
            await node.ticked()
    await fleet.stop("n0")
    await fleet.agent("n0", [])
    capture = await fleet.capture("team/llama:0", past_s=600)
    assert "wait_for_batch" in (fleet.captures.folder(capture.id) / "rank0" / "cpu.txt").read_text()
    assert "of the 600 s" in capture.ranks[0].notes[0]
    before = await fleet.capture(
        "team/llama", past_s=60, until=capture.ranks[0].started_at.replace(year=2020)
    )
    assert before.state == "failed"
