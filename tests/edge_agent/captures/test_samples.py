"""Stack samples over time: workers, running and waiting, and the samplers' own limits."""

import json
import os
import shutil
import sys
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest

from edge_agent.captures.recorder.processes import ProcessRef
from edge_agent.captures.recorder.stacks import py_spy, sampling
from edge_agent.captures.recorder.stacks.dumps import dump_stacks
from edge_agent.captures.recorder.stacks.sampling import StackSampler
from rankwatch.errors import RankwatchError
from tests.edge_agent.attach.targets import IDLE, pythons, target
from tests.edge_agent.captures.capturing import capture, puppet
from tests.edge_agent.collectors.ticks import need_root
from tests.jobs import wait_until

PYTHONS = pythons()
THREADS = """
import threading, time, zlib
def spin():
    data = bytes(1 << 22)
    while True:
        zlib.crc32(data)
def idle():
    threading.Event().wait()
def visit():
    time.sleep(0.1)
for work in (spin, idle):
    threading.Thread(target=work, name=work.__name__, daemon=True).start()
print(flush=True)
input()
threading.Thread(target=visit, name="visit").start()
def marked():
    start = time.time_ns(); time.sleep(0.6); print(start, time.time_ns(), flush=True)
marked()
input()
"""
EPOCHS = """
import time, torch
def collate(items):
    time.sleep(0.4)
loader = torch.utils.data.DataLoader(range(4), num_workers=1, collate_fn=collate)
for number, _ in enumerate(batch for epoch in range(999) for batch in loader):
    number or print(flush=True)
"""
RECURSING = """
import random, time
def descend(depth):
    return descend(depth - 1) if depth else time.sleep(0.001)
print(flush=True)
while True:
    descend(random.randrange(900))
"""


def spans_in(folder):
    """Each span as its thread, its functions, its start and end, and the share in which it ran."""
    (path,) = folder.glob("*/samples.json")
    document = json.loads(path.read_text())
    return [
        (thread, [document["frames"][each][2] for each in document["stacks"][stack]], *rest)
        for thread in document["threads"]
        for stack, *rest in zip(
            thread["stack"],
            thread["start_ns"],
            thread["end_ns"],
            thread["running_ratio"] or [None] * len(thread["stack"]),
            strict=True,
        )
    ]


def spies_of(pid):
    return [each for each in psutil.Process(pid).children() if "confine.py" not in " ".join(each.cmdline())]


@pytest.mark.parametrize("version", [each for each in PYTHONS if each in ("3.10", "3.11")])
@pytest.mark.quiet
def test_samples_are_on_the_unix_clock_and_tell_running_from_waiting(tmp_path, version):
    with target(THREADS, PYTHONS[version]) as process:
        told = []

        def go(progress):
            if progress.done_ratio >= 0.3 and not told:
                told.append(print(file=process.stdin, flush=True))

        capture(process.pid, tmp_path, "cpu", seconds=3, on_progress=go)
        start_ns, end_ns = map(int, process.stdout.readline().split())
        states = {each.name: each.is_running for each in dump_stacks(ProcessRef(process.pid)).threads}
    spans = spans_in(tmp_path)
    marked = [span for span in spans if span[1][0] == "marked"]
    assert marked[0][0]["is_main"]
    assert marked[0][0]["tid"] == process.pid
    assert start_ns - 5e6 < marked[0][2] < marked[-1][2] + 1 < end_ns + 1e8
    assert marked[-1][3] > end_ns - 5e6
    longest = {span[0]["name"]: span for span in sorted(spans, key=lambda span: span[3] - span[2])}
    assert longest["spin"][4] > 0.5
    assert longest["idle"][4] < 0.1
    assert not any(end > end_ns for thread, _, _, end, _ in spans if thread["name"] == "visit")
    assert (states["spin"], states["idle"]) == (True, False)


@pytest.mark.live
def test_workers_are_sampled_and_dumped_also_those_of_later_epochs(tmp_path):
    with target(EPOCHS) as process:
        older = {each.pid for each in psutil.Process(process.pid).children()}
        capture(process.pid, tmp_path, "cpu", seconds=4)
        wait_until(
            lambda: [
                worker
                for worker in dump_stacks(ProcessRef(process.pid), tmp_path).workers
                if worker.threads[0].frames[0].function == "collate"
            ],
            "a worker to collate",
        )
    collating = [span[0] for span in spans_in(tmp_path) if span[1][0] == "collate"]
    assert {(thread["role"], thread["is_main"]) for thread in collating} == {("worker", True)}
    assert {thread["pid"] for thread in collating} - older
    assert "collate (" not in (tmp_path / f"pid{process.pid}/cpu.txt").read_text()
    dumped = json.loads((tmp_path / f"pid{process.pid}/stacks.json").read_text())
    assert (dumped[0]["role"], dumped[-1]["role"]) == ("rank", "worker")


@pytest.fixture
def samplers_fill_up(monkeypatch):
    """Each is full after a few checks of its memory, however few samples a busy machine lets it take."""
    checks = Counter()

    def usage(pid):
        checks[pid] += 1
        return 0, checks[pid] * py_spy._MAX_SAMPLES_BYTES // 4

    monkeypatch.setattr(py_spy, "_usage", usage)
    monkeypatch.setattr(sampling, "_MIN_RUN_S", 600)


@pytest.mark.live
def test_a_sampler_that_fills_its_memory_is_run_again_at_a_lower_rate(tmp_path, samplers_fill_up):
    with target(RECURSING) as process:
        _, types = capture(process.pid, tmp_path, "cpu", seconds=3)
    assert "costly to read" in types["cpu"].message
    assert max(span[0]["period_ns"] for span in spans_in(tmp_path)) > 10**7


def test_samplers_past_the_agents_memory_are_ended(tmp_path, monkeypatch):
    monkeypatch.setitem(py_spy._used_bytes, "others", 1)
    monkeypatch.setattr(py_spy, "_usage", lambda _: (0, py_spy._allowance_bytes()))
    with target(IDLE) as process:
        _, types = capture(process.pid, tmp_path, "cpu", seconds=1)
    assert types["cpu"].state == "failed"
    assert "half of the agent's limit" in types["cpu"].message


@pytest.mark.live
def test_samples_that_end_early_are_partial(tmp_path, monkeypatch, samplers_fill_up):
    runs, begin = [], py_spy.PySpyRun.__init__

    def only_twice(*arguments):
        runs.append(arguments)
        if len(runs) > 2:
            raise RankwatchError("No more.")
        begin(*arguments)

    monkeypatch.setattr(py_spy.PySpyRun, "__init__", only_twice)
    with target(RECURSING) as process:
        _, types = capture(process.pid, tmp_path, "cpu", seconds=3)
    assert types["cpu"].state == "partial" and "The samples end early: No more." in types["cpu"].message


@pytest.mark.parametrize("user", [0, 65534])
def test_a_sampler_runs_as_the_jobs_user_with_no_capability_that_it_can_do_without(user, monkeypatch):
    need_root()
    monkeypatch.setenv("RANKWATCH_TOKEN", "secret")
    prefix = ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"]
    python = shutil.which("python3", path=os.defpath) if user else sys.executable
    with target(IDLE, python, prefix, cwd="/") as process:
        sampler = StackSampler(ProcessRef(process.pid), rate_hz=50)
        (child,) = wait_until(lambda: [c for c in spies_of(os.getpid()) if "record" in c.cmdline()], "py-spy")
        status = dict(
            line.split(":\t") for line in Path(f"/proc/{child.pid}/status").read_text().splitlines()
        )
        environment = child.environ()
        assert wait_until(lambda: time.sleep(0.3) or sampler.take(), "a sample")
        sampler.close()
    assert (status["Uid"].split(), status["NoNewPrivs"]) == ([str(user)] * 4, "1")
    # A job that has capabilities can be read only with CAP_SYS_PTRACE, and so can any under Yama.
    has_yama = Path("/proc/sys/kernel/yama").exists()
    assert int(status["CapPrm"], 16) & ~(1 << 19 | 1 << 2 if has_yama or not user else 0) == 0
    assert "RANKWATCH_TOKEN" not in environment
    wait_until(lambda: not child.is_running(), "py-spy to end")


def test_when_py_spy_fails_a_probe_that_is_there_gives_the_stacks(tmp_path, monkeypatch):
    monkeypatch.setattr(py_spy, "_command", lambda *_: ["false"])
    with puppet(tmp_path) as job:
        sampler = StackSampler(ProcessRef(job.pid), rate_hz=50)
        # A failure while py-spy is being stopped is an error, and no reason to switch to the probe.
        wait_until(lambda: sampler._source.py_spy.has_ended, "py-spy to give up")
        assert any("puppet.py" in stack for stack in wait_until(sampler.take, "a sample"))
        sampler.close()
        _, types = capture(job.pid, tmp_path / "out", "cpu", seconds=1)
    assert types["cpu"].state == "ok" and "from inside the process" in types["cpu"].message
    with (
        target("print(flush=True); input()") as process,
        pytest.raises(RankwatchError, match="py-spy cannot"),
    ):
        StackSampler(ProcessRef(process.pid)).take()
