"""Captures and histories of the real caching allocator, on the timed GPU."""

import json
import os
import subprocess
import sys

import pytest

from tests.edge_agent.captures.capturing import capture, leaks_in, puppet, report_on
from tests.edge_agent.captures.test_history import failures_in, flags, wait_for_leaks
from tests.edge_agent.probe.listening import run_prefix
from tests.jobs import wait_until
from tests.servers import rankwatch
from tests.timed_gpu import TimedGpus

pytestmark = pytest.mark.live

RUNNING_OUT = """
import time, torch
kept = [torch.zeros(1, device="cuda")]
while not torch._C._cuda_isHistoryEnabled():
    time.sleep(0.05)
while True:
    kept.append(torch.empty(1 << 26, dtype=torch.uint8, device="cuda"))
    time.sleep(0.02)
"""
# The main thread is inside a capture of the strictest mode, where an unsafe call of any thread breaks it.
IN_A_GRAPH = """
def capture_graph():
    global work, is_capturing
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="global"):
        is_capturing = True
        release.wait()
        kept.append(inputs * 2)
    graph.replay()
    work = serve
"""


def test_a_job_that_dies_for_want_of_memory_leaves_a_snapshot_that_names_the_leak(tmp_path):
    folder, gpus = tmp_path / "history", TimedGpus(tmp_path, memory_bytes=4 << 30)
    command = [*run_prefix(tmp_path, *flags(folder)), sys.executable, "-c", RUNNING_OUT]
    environment = os.environ | gpus.environment()
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False, timeout=120)
    assert (done.returncode, "torch.OutOfMemoryError" in done.stderr) == (1, True), done.stderr
    [snapshot] = folder.glob("*/memory.gpu.pickle")
    report = json.loads(rankwatch("analyze", "--json", snapshot).stdout)
    [failure] = [finding for finding in report["findings"] if finding["kind"] == "out_of_memory"]
    assert failure["evidence"]["requested_bytes"] == 1 << 26
    assert "<string>:7" in failure["summary"]
    [pool] = report["memory"]
    assert pool["allocated_bytes"] > 3 << 30
    assert pool["growth"][0]["stack"][0]["line"] == 7


def test_a_history_follows_both_pools_shares_the_allocator_with_a_capture_and_gives_way(tmp_path):
    folder, gpus = tmp_path / "history", TimedGpus(tmp_path)
    with puppet(tmp_path, *flags(folder), device="cuda", environment=gpus.environment()) as job:
        job.switch_to("lambda: (leak_tensors(), kept.append(torch.ones(25_000)))")
        leaks = wait_for_leaks(folder, {"host", "cuda:0"})
        assert leaks["cuda:0"]["where"].startswith("leak_tensors")
        assert leaks["host"]["where"].startswith("<lambda>")
        job.switch_to("serve")
        _, types = capture(job.pid, tmp_path / "capture", "memory", seconds=0.1)
        assert set(types["memory"].files) == {"memory.gpu.pickle", "memory.host.json"}
        assert job.value("torch._C._cuda_isHistoryEnabled()"), "the capture has stopped the history"

        job.do("torch.cuda.memory._record_memory_history(stacks='python')")
        job.do("torch.empty(1 << 40, dtype=torch.uint8, device='cuda')")
        assert [failure["evidence"]["requested_bytes"] for failure in failures_in(folder)] == [1 << 40]
        job.do("sys.modules['_rankwatch_probe.reporter'].stop()")
        wait_until(lambda: not job.value("is_tracing_memory()"), "the history to end")
        assert job.value("torch._C._cuda_isHistoryEnabled()"), "the job's own history has been stopped"


@pytest.fixture(scope="module")
def gpus(tmp_path_factory):
    return TimedGpus(tmp_path_factory.mktemp("gpus"))


@pytest.fixture(scope="module")
def job(gpus, tmp_path_factory):
    with puppet(tmp_path_factory.mktemp("job"), device="cuda", environment=gpus.environment()) as job:
        yield job


def test_a_capture_names_the_leak_waits_for_no_gpu_and_leaves_no_history(job, gpus, tmp_path):
    job.switch_to("leak_tensors")
    job.wait_for_turns()
    syncs = gpus.syncs(0)
    capture(job.pid, tmp_path, "memory", seconds=2)
    [leak] = [leak for leak in leaks_in(report_on(tmp_path)) if leak["device"] == "cuda:0"]
    assert leak["where"].startswith("leak_tensors")
    job.wait_until_as_before()
    assert (gpus.syncs(0), job.value("torch._C._cuda_isHistoryEnabled()")) == (syncs, False)


def test_a_capture_does_not_break_a_graph_capture(job, gpus, tmp_path):
    job.do(f"is_capturing = False; exec({IN_A_GRAPH!r}, globals())")
    job.switch_to("capture_graph")
    wait_until(lambda: job.value("is_capturing"), "the graph capture")
    _, types = capture(job.pid, tmp_path, "memory", seconds=0.2)
    job.do("release.set()")
    job.wait_until_as_before()
    assert "memory.gpu.pickle" in types["memory"].files
    assert gpus.capture_breaks(0) == []


@pytest.mark.parametrize(
    ("cause", "remedy", "words"),
    [
        (
            "kept.extend(torch.empty(1, device='cuda') for _ in range(160_000))",
            "kept.clear()",
            "blocks would",
        ),
        (
            "torch.cuda.memory._record_memory_history()",
            "torch.cuda.memory._record_memory_history(None)",
            "a history of its own",
        ),
    ],
    ids=["too many blocks", "own history"],
)
def test_a_snapshot_that_would_hold_the_job_up_is_not_taken(job, tmp_path, cause, remedy, words):
    job.switch_to("lambda: None")
    job.do(cause)
    _, types = capture(job.pid, tmp_path, "memory", seconds=0.2)
    job.wait_until_as_before()
    job.do(remedy)
    assert words in types["memory"].message
    assert list(types["memory"].files) == ["memory.host.json"]


def test_a_snapshot_imports_nothing(tmp_path):
    code = """
import sys, torch
from edge_agent.probe.memory.gpu_memory import GpuMemory
torch.cuda.init()
memory, look_up = GpuMemory(torch, 100), torch.__getattr__
kept, modules = torch.empty(1, device="cuda"), set(sys.modules)
memory.take_snapshot()
assert b"<string>" in memory.contents()
assert (set(sys.modules), torch.__getattr__) == (modules, look_up)
assert "torch._inductor" not in modules
"""
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | TimedGpus(tmp_path).environment(), check=True
    )
