"""When an NCCL job is timed on its GPUs without anybody asking."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from sinks.store.history import open_history
from tests.sinks.results import anomaly, job_summary
from web_console.diagnosis import timing_windows
from web_console.diagnosis.policy import DiagnosisPolicy, Rule
from web_console.diagnosis.timing_windows import TimingWindows


class Console:
    """Each window lasts until `finish`."""

    def __init__(self, history):
        self.history, self.now_s = history, time.time()
        self.orders, self.earlier = [], {}
        self._finished = asyncio.Event()
        self._running = []
        self.start()

    def start(self, *rules):
        policy = DiagnosisPolicy([Rule.parse(rule) for rule in ("*=all", *rules)])
        self.windows = TimingWindows(self.history, self, policy, lambda: self.now_s)

    def last_ordered(self, by, limit):
        return self.earlier

    async def order(self, job, seconds, by):
        self.orders.append(job.job.id)
        await self._finished.wait()
        return SimpleNamespace(refusals=[], ranks_timed=0)

    def create_task(self, work):
        self._running.append(asyncio.create_task(work))

    async def finish(self):
        self._finished.set()
        await asyncio.gather(*self._running)
        self._finished.clear()

    async def has(self, job_id, timing="enqueue", **fields):
        summary = job_summary(job_id=job_id, name=job_id, time_ns=int(self.now_s * 1e9))
        summary.job.timing = timing
        for name, value in fields.items():
            setattr(summary.job, name, value)
        await self.history.write([summary])

    async def due(self, *records, busy=(), after_s=timing_windows._LIST_JOBS_EVERY_S):
        self.now_s += after_s
        self.orders = []
        self.windows.order_due(records, busy, self)
        await asyncio.sleep(0)
        return sorted(self.orders)


@pytest.fixture
async def console(tmp_path):
    with open_history(tmp_path) as history:
        made = Console(history)
        yield made
        await made.finish()


def slowdown(**fields):
    return anomaly(**{"kind": "slowdown", "ranks": [], "job": "j"} | fields)


async def test_each_run_of_an_nccl_job_gets_one_early_window(console):
    console.start("private=off")
    for job_id in ("j", "private"):
        await console.has(job_id)
    await console.has("gloo", timing="blocking")
    await console.has("timed", timing="device_duration")
    await console.has("young", steps=3)
    await console.has("graphs", replays_graphs=True)
    assert await console.due() == ["j"]
    await console.finish()
    assert await console.due(after_s=3600) == []
    await console.has("j", restarts=1)
    assert await console.due() == ["j"]


async def test_a_console_that_restarts_does_not_time_jobs_again(console):
    await console.has("j", restarts=2)
    console.earlier = {"j": console.now_s}
    console.start()
    assert await console.due() == []


async def test_early_windows_go_a_few_at_a_time_and_a_slowdown_does_not_wait_for_them(console):
    console.earlier = {"j": console.now_s}
    console.start()
    for job_id in ("j", *map(str, range(20))):
        await console.has(job_id)
    assert len(await console.due()) == timing_windows._MAX_FIRST_WINDOWS_AT_ONCE
    assert await console.due(slowdown()) == ["j"]


async def test_a_slowdown_gets_a_window_at_once_and_few_more(console):
    await console.has("j")
    console.earlier = {"j": console.now_s}
    console.start()
    assert await console.due(slowdown(cause="storage")) == []
    assert await console.due(slowdown(), busy={"j"}) == []
    assert await console.due(slowdown(), anomaly(kind="hang")) == []
    assert await console.due(slowdown()) == ["j"]
    assert console.windows.holds_back(slowdown()) and not console.windows.holds_back(anomaly(kind="hang"))
    await console.finish()
    assert not console.windows.holds_back(slowdown())
    assert await console.due(slowdown()) == []
    later = []
    for _ in range(4):
        later += await console.due(slowdown(), after_s=DiagnosisPolicy.cooldown_s)
        await console.finish()
    assert later == ["j", "j"]
    assert await console.due(slowdown(id="another")) == ["j"]


async def test_a_verdict_that_rests_on_a_window_is_checked_again(console):
    await console.has("j")
    assert await console.due() == ["j"]
    await console.finish()
    verdict = anomaly(job="j")
    assert await console.due(verdict, after_s=DiagnosisPolicy.cooldown_s) == []
    verdict.evidence.update({"timing": "device_duration"})
    assert await console.due(verdict) == ["j"]
    await console.finish()
    assert await console.due(verdict) == []


async def test_a_small_rise_in_step_time_gets_one_window_in_each_cooldown(console):
    console.earlier = {"j": console.now_s}
    console.start()
    await console.has("j", slower_since_utc_ns=1)
    assert await console.due() == ["j"]
    await console.finish()
    await console.has("j", slower_since_utc_ns=2)
    assert await console.due() == []
    assert await console.due(after_s=DiagnosisPolicy.cooldown_s) == ["j"]
    await console.finish()
    assert await console.due(after_s=DiagnosisPolicy.cooldown_s) == []
