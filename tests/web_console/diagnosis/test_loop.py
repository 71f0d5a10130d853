"""When the loop captures, and what it says. Agents are left out: the end-to-end test has them."""

import asyncio
import contextlib
import time
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry

from rankwatch._internal.captures.model import Capture, CaptureFile, CaptureState, RankCapture, checked
from rankwatch.errors import RankwatchError
from rankwatch.v1.anomaly_pb2 import Diagnosis, Silence
from rankwatch.v1.events_pb2 import Envelope
from sinks.store.history import open_history
from tests.sinks.results import anomaly
from web_console.diagnosis import loop
from web_console.diagnosis.plan import plan_capture
from web_console.diagnosis.policy import DiagnosisPolicy, Rule
from web_console.http_base.errors import BusyError

EVERYTHING = [Rule.parse("*=all")]


class Console:
    """The captures and the engine, as the loop sees them. A capture ends when `finish` says so."""

    def __init__(self, history):
        self.history = history
        self.now_s = time.time()
        self.captures = []
        self.said = []
        self.outcome = "done"
        self.refusal = self.outage = None
        self.reports = SimpleNamespace(run=self.examine)
        self.registry = CollectorRegistry()
        self.device_timing = SimpleNamespace(last_ordered=lambda by, limit: {})

    def all(self):
        return self.captures

    def folder(self, capture_id):
        return capture_id

    async def order(self, request, by, origin):
        if self.refusal:
            raise self.refusal
        created_at = datetime.fromtimestamp(self.now_s, UTC)
        self.captures.append(Capture(request=checked(request), origin=origin, created_at=created_at))
        return self.captures[-1]

    async def wait(self, capture_id):
        [capture] = [each for each in self.captures if each.id == capture_id]
        while not capture.finished:  # noqa: ASYNC110
            await asyncio.sleep(0)
        return capture

    async def examine(self, _, folder, record):
        return {"state": self.outcome, "ranks": record["ranks"][:1]}

    async def publish(self, envelope, key):
        if self.outage:
            raise self.outage
        [note] = Envelope.FromString(envelope).notes
        assert key == note.diagnosis.key
        self.said.append(note.diagnosis.diagnosis)
        record = self.history.anomaly(note.diagnosis.anomaly_id)
        record.diagnosis.CopyFrom(self.said[-1])
        await self.history.write([record])

    async def has(self, name, job="llama", evidence=(), **fields):
        before = self.history.anomaly(name)
        record = anomaly(id=name, job=job, job_id=job, **{"diagnosis": before and before.diagnosis} | fields)
        record.updated_at.FromSeconds(int(self.now_s))
        record.evidence.update(dict(evidence))
        await self.history.write([record])

    async def ordered(self):
        for _ in range(20):
            await asyncio.sleep(0)
        return [each.request.anomaly_id for each in self.captures]

    async def finish(self, failure=""):
        for capture in self.captures:
            if not capture.finished:
                capture.state, capture.message = (
                    CaptureState.FAILED if failure else CaptureState.DONE,
                    failure,
                )
                capture.ranks = [
                    RankCapture("rank1", files=[] if failure else [CaptureFile("cpu.txt", 1, "")])
                ]
        return await self.ordered()

    @contextlib.asynccontextmanager
    async def looping(self, rules=EVERYTHING, **limits):
        self.registry = CollectorRegistry()
        parts = self.history, self, self.publish, DiagnosisPolicy(rules, **limits), "http://c", self.registry
        task = asyncio.create_task(loop.DiagnosisLoop(*parts, clock=lambda: self.now_s).run())
        yield
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


@pytest.fixture
def console(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_POLL_S", 0)
    monkeypatch.setattr(loop, "_SETTLING_S", 0)
    with open_history(tmp_path) as history:
        yield Console(history)


async def test_only_what_the_policy_covers_and_no_silence_does_is_captured(console):
    rules = [Rule.parse(text) for text in ("*=all", "prod/*=Hang", "prod/a=b=off")]
    await console.has("a")
    await console.has("slow", "prod/x")
    await console.has("hung", "prod/y", kind="hang")
    await console.has("off", "prod/a=b", kind="hang")
    await console.has("fault", "other", kind="gpu_fault")
    await console.has("explained", "other", kind="slowdown", ranks=[], cause="storage")
    await console.has("over", "other", state="resolved")
    await console.has("muted", "other", silence=Silence(id="s"))
    async with console.looping([]):
        assert await console.ordered() == []
    async with console.looping(rules):
        assert await console.ordered() == ["hung", "a"]
        await console.has("muted", "other")
        assert await console.ordered() == ["hung", "a", "muted"]


async def test_a_job_has_one_capture_at_a_time_and_only_so_many_an_hour(console):
    for name in "abc":
        await console.has(name)
    async with console.looping(per_job_hour=2, per_hour=3):
        assert len(await console.ordered()) == 1
        assert len(await console.finish()) == len(await console.finish()) == 2
    for name in "de":
        await console.has(name, name)
    async with console.looping(per_job_hour=2, per_hour=3):
        assert len(await console.ordered()) == len(await console.finish()) == 3
        assert console.registry.get_sample_value("rankwatch_diagnoses_waiting") == 2
        console.now_s += 3601
        assert len(await console.ordered()) == 3, "The records have become stale."
        for name in "abc":
            await console.has(name)
        assert sorted(await console.ordered())[:3] == ["a", "b", "c"]


async def test_a_restart_finishes_what_was_begun_and_repeats_nothing(console):
    await console.has("a")
    console.outage = ConnectionError("Kafka is unavailable")
    async with console.looping():
        assert await console.ordered() == ["a"]
    console.outage = None
    for finishing in (console.ordered, console.finish, console.finish):
        async with console.looping():
            assert await finishing() == ["a"]
    assert {(each.attempt, each.capture_id) for each in console.said} == {(1, console.captures[0].id)}
    assert [each.state for each in console.said] == ["running", "running", "done"]
    assert console.said[-1].report_url == f"http://c/api/v1/captures/{console.captures[0].id}/report"


async def test_a_failure_is_in_the_record_and_is_tried_again_soon_and_then_late(console):
    await console.has("a")
    async with console.looping(cooldown_s=100):
        for attempts in (1, 2, 2, 3, 3, 3):
            await console.ordered()
            assert len(await console.finish("rank1: Run it with sudo.")) == attempts
            console.now_s += 51
            await console.has("a")
    assert console.said[-1] == Diagnosis(
        state="failed",
        attempt=3,
        summary="The capture failed. rank1: Run it with sudo.",
        capture_id=console.captures[2].id,
        updated_at=console.said[-1].updated_at,
    )
    labels = {"kind": "straggler", "outcome": "failed"}
    assert console.registry.get_sample_value("rankwatch_diagnoses_total", labels) == 3


async def test_a_busy_console_is_waited_for_and_a_full_one_is_reported(console):
    await console.has("a")
    async with console.looping():
        console.refusal = BusyError("busy")
        assert (await console.ordered(), console.said) == ([], [])
        console.refusal = RankwatchError("The disk is full.")
        await console.ordered()
    assert [each.summary for each in console.said] == ["No capture could be ordered: The disk is full."]


async def test_a_hang_goes_first_and_is_looked_at_again_only_if_the_job_has_moved(console):
    await console.has("slow")
    await console.has("hang", kind="hang", evidence={"stalled_s": 15})
    async with console.looping():
        assert await console.ordered() == await console.finish() == ["hang"]
        console.now_s += 60
        await console.has("hang", kind="hang", evidence={"stalled_s": 15}, changes=["silence"])
        assert await console.ordered() == ["hang"]
        await console.has("hang", kind="hang", evidence={"stalled_s": 75})
        assert await console.ordered() == ["hang"]
        await console.has("hang", kind="hang", evidence={"stalled_s": 15}, changes=["state"])
        assert await console.ordered() == ["hang", "hang"]


@pytest.mark.parametrize(
    ("outcome", "fields", "later_ranks", "captures"),
    [
        ("done", {}, [1, 2], 1),
        ("done", {}, [2], 2),
        ("done", {"kind": "hang"}, [2], 1),
        ("inconclusive", {"kind": "memory_growth"}, [1], 2),
        ("inconclusive", {"evidence": {"stage": 0}}, [1], 1),
        ("inconclusive", {"kind": "slowdown", "ranks": []}, [], 1),
    ],
)
async def test_a_job_is_captured_again_only_if_that_can_tell_more(
    console, outcome, fields, later_ranks, captures
):
    console.outcome = outcome
    await console.has("a", **fields)
    async with console.looping():
        assert await console.ordered() == await console.finish() == ["a"]
        console.now_s += 601
        await console.has("a", **fields | {"ranks": later_ranks})
        assert len(await console.ordered()) == captures


async def test_a_straggler_that_showed_nothing_is_sampled_again_at_once_but_after_the_undiagnosed(console):
    console.outcome = "inconclusive"
    await console.has("slow", evidence={"timing": "device", "step_share_ratio": 0.3})
    async with console.looping():
        assert await console.ordered() == ["slow"]
        await console.has("leak", kind="memory_growth")
        for _ in range(3):
            await console.finish()
        assert await console.ordered() == ["slow", "leak", "slow"]
    first, _, second = (each.request for each in console.captures)
    assert (first.seconds, second.seconds, second.steps, second.types) == (6, 40, None, ["cpu"])


def planned(known, evidence=(), step_time_s=0.5, **fields):
    record = anomaly(**fields)
    record.evidence.update(dict(evidence))
    return checked(plan_capture(record, known, step_time_s))


def test_the_capture_fits_the_anomaly():
    host = planned(range(8), {"excess_s": 0.3, "step_time_s": 1, "peer_rank": 5})
    assert (host.target, host.ranks, host.types, host.seconds) == ("job=j", [1, 5], ["cpu"], 6)
    gpu = planned([], {"step_share_ratio": 0.05, "timing": "device"}, victims=[0, 2])
    assert (gpu.ranks, gpu.types, gpu.steps, gpu.seconds) == ([1, 2], ["cpu", "gpu", "gpu_kernel"], 20, 40)
    worker = planned([0], {"bytes_per_s": 1000, "worst_rank": 0}, 0, kind="memory_growth", ranks=[0])
    assert (worker.ranks, worker.types, worker.steps, worker.seconds) == ([0], ["memory"], None, 40)
    small, large = (planned(range(size), kind="hang", ranks=[size - 2]) for size in (8, 16_384))
    assert (small.dump, small.ranks, len(large.ranks), 16_382 in large.ranks) == (True, [], 1024, True)


@pytest.mark.parametrize("text", ["hang", "=all", "a=", "a=gpu_fault", "a=all,hang", "a=hung"])
def test_a_bad_rule_is_refused(text):
    with pytest.raises(RankwatchError, match="takes JOBS=KINDS"):
        Rule.parse(text)
