"""Captures of a job that `rankwatch run` started, with no agent. The last test ends it."""

import json
import os
import signal
import subprocess
import sys
import threading

import pytest

from edge_agent.attach.target import Target
from edge_agent.captures.recorder.in_process import probe_access
from edge_agent.probe.capture.budget import DEFAULT_MAX_EVENTS
from tests.edge_agent.captures.capturing import (
    WITHOUT_PRIVILEGES,
    capture,
    first_growth,
    leaks_in,
    place_of,
    puppet,
    report_on,
    trace_in,
)
from tests.edge_agent.probe.listening import RANKWATCH
from tests.jobs import wait_until

pytestmark = pytest.mark.live


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with puppet(tmp_path_factory.mktemp("data")) as job:
        yield job


@pytest.fixture
def job(shared):
    yield shared
    if shared.process.poll() is None:
        shared.switch_to("serve")
        shared.wait_until_as_before()
        assert Target(shared.pid).has_probe()


def once_recording(action, done_ratio=0.0):
    """A watcher of progress that acts once, as soon as that much has been recorded."""
    actions = [action]
    return lambda progress: (
        progress.phase == "recording" and progress.done_ratio >= done_ratio and actions and actions.pop()()
    )


def test_a_step_of_two_backward_passes_has_one_loss_and_the_jobs_own_norm(job, tmp_path):
    job.switch_to("train")
    capture(job.pid, tmp_path, "gpu_kernel", steps=4)
    (trace,) = report_on(tmp_path)["ranks"]
    assert [step["step"] for step in trace["steps"]] == [0, 1, 2, 3]
    assert {f"{step['grad_norm']:.6g}" for step in trace["steps"]} <= {f"{n:.6g}" for n in job.value("norms")}
    assert {row["count"] for row in trace["top_operators"] if row["name"] == "aten::addmm"} == {4 * 2 * 2}


def test_a_hot_loop_makes_few_events_and_is_found_by_the_samples(job, tmp_path):
    job.switch_to("train_in_a_hot_loop")
    outcome, _ = capture(job.pid, tmp_path, "cpu,gpu_kernel", steps=2)
    events, size_bytes = trace_in(tmp_path)
    assert outcome.state == "ok"
    assert len(events) < 2000
    assert size_bytes < 1 << 20
    assert sum(path.stat().st_size for path in tmp_path.glob("*/*")) < 256 << 10
    frames = json.loads((tmp_path / f"pid{job.pid}/samples.json").read_text())["frames"]
    assert place_of("# hot loop") in [(file, line) for file, line, _ in frames]


def test_every_call_is_traced_on_request_up_to_the_budget(job, tmp_path):
    job.switch_to("train_in_a_hot_loop")
    _, types = capture(job.pid, tmp_path, "gpu_kernel", steps=1, python_calls=True)
    assert types["gpu_kernel"].state == "partial"
    assert "Python's calls end early" in types["gpu_kernel"].message
    path = tmp_path / f"pid{job.pid}/python_calls.json"
    calls = json.loads(path.read_text())
    (thread,) = calls["threads"]
    assert DEFAULT_MAX_EVENTS < len(thread["stack"]) <= 2 * DEFAULT_MAX_EVENTS
    assert path.stat().st_size < 8 << 20
    stacks = {tuple(calls["frames"][f][2] for f in calls["stacks"][each]) for each in set(thread["stack"])}
    assert ("<genexpr>", "sum", "train_in_a_hot_loop", "<module>") in stacks


@pytest.mark.parametrize(("operators", "words"), [(1000, "after 2 steps"), (100_000, " s, at its budget")])
def test_a_trace_ends_at_its_budget_and_the_capture_goes_on(job, tmp_path, operators, words):
    # Each of these operators makes three events.
    job.switch_to(f"lambda: train_with_tiny_operators({operators})")
    outcome, types = capture(job.pid, tmp_path, "cpu,gpu_kernel", steps=3, max_events=9000)
    assert (outcome.steps, types["cpu"].state, types["gpu_kernel"].state) == (3, "ok", "partial")
    assert words in types["gpu_kernel"].message
    assert 6000 < len(trace_in(tmp_path)[0]) < 90_000
    paused = "".join(path.read_text() for path in tmp_path.glob("*/pauses.json"))
    assert "writing the trace" not in paused


@pytest.mark.parametrize(
    "missing", ["trace_writer._FUNCTIONS = ['none']", "profiler._config_for_all_threads = lambda _: None"]
)
def test_with_an_older_torch_the_job_is_paused_and_the_capture_says_when(job, tmp_path, missing):
    module, assignment = missing.split(".", 1)
    job.do(f"part = sys.modules['_rankwatch_probe.capture.{module}']")
    job.do(f"real = dict(vars(part)); part.{assignment}")
    job.switch_to("lambda: train_with_tiny_operators(20_000)")
    outcome, types = capture(job.pid, tmp_path, "gpu_kernel", steps=2)
    job.do("vars(part).update(real)")
    assert f"budget of {DEFAULT_MAX_EVENTS // 2:,} events" in types["gpu_kernel"].message
    pauses = json.loads((tmp_path / f"pid{job.pid}/pauses.json").read_text())["pauses"]
    (pause,) = [each for each in pauses if each["reason"] == "writing the trace"]
    assert outcome.start_utc_ns < pause["start_ns"] < pause["end_ns"] < outcome.end_utc_ns


def test_a_trace_ends_when_the_job_has_grown_too_much(job, tmp_path):
    job.switch_to("train")
    grow = once_recording(lambda: job.do("ballast = b'x' * 300_000_000"))
    _, types = capture(job.pid, tmp_path, "gpu_kernel", seconds=3, on_progress=grow)
    job.do("del ballast")
    assert types["gpu_kernel"].state == "partial" and "the job had grown by" in types["gpu_kernel"].message


def test_a_profiler_whose_budget_cannot_be_kept_is_stopped(job, tmp_path):
    job.do("part = sys.modules['_rankwatch_probe.capture.profiler']")
    job.do("real = part.TraceBudget; part.TraceBudget = None")
    job.switch_to("train")
    _, types = capture(job.pid, tmp_path, "gpu_kernel", steps=2)
    job.do("part.TraceBudget = real")
    assert types["gpu_kernel"].state == "failed"
    job.wait_until_as_before()


def test_a_capture_leaves_cuptis_teardown_off(job, tmp_path):
    job.do(
        "changes = []; sys.addaudithook(lambda event, args: event == 'os.putenv' and changes.append(args))"
    )
    job.switch_to("train")
    capture(job.pid, tmp_path, "gpu_kernel", steps=1)
    assert "CUPTI" not in job.value("str(changes)")


def test_a_memory_capture_follows_only_a_sample_of_small_blocks(job, tmp_path):
    """Following each of them made a Trainer's steps up to 17 times as long."""
    job.switch_to("lambda: (train(), kept.append([object() for _ in range(100_000)]))")
    outcome, _ = capture(job.pid, tmp_path, "memory", steps=4)
    job.switch_to("serve")
    job.do("kept.clear()")
    # 400,000 live blocks are three times what the hooks can follow.
    assert outcome.state == "ok"
    assert report_on(tmp_path)["memory"][0]["growth"][0]["bytes"] > 4 * 100_000 * 8


def test_a_step_in_parts_with_one_backward_pass_is_one_step(job, tmp_path):
    """ZeRO-3 steps its optimizer once for each part of the model."""
    job.switch_to("lambda: (train(), optimizer.step(), optimizer.step())")
    capture(job.pid, tmp_path, "gpu_kernel", steps=3)
    (trace,) = report_on(tmp_path)["ranks"]
    assert {row["count"] for row in trace["top_operators"] if row["name"] == "aten::addmm"} == {3 * 2 * 2}


def test_censuses_by_the_clock_count_the_steps(job, tmp_path):
    job.switch_to("train_and_leak")
    capture(job.pid, tmp_path, "memory", seconds=1)
    censuses = json.loads((tmp_path / f"pid{job.pid}/memory.host.json").read_text())["censuses"]
    assert censuses[-1]["step"] is None
    assert censuses[-1]["steps_seen"] > (censuses[0]["steps_seen"] or 0)


def test_a_leak_comes_before_larger_gradients(job, tmp_path):
    job.switch_to("train_and_leak")
    capture(job.pid, tmp_path, "memory", steps=1)
    (pool,) = report_on(tmp_path)["memory"]
    assert first_growth(pool) == place_of("# leaks in training")
    # The tensor's own small blocks may have been sampled too.
    assert pool["growth"][0]["bytes"] - 8 * 16 * 256 * 4 in (0, 16384)


def test_a_job_that_profiles_itself_keeps_its_trace_and_the_command_fails(job, tmp_path):
    job.switch_to("profile_itself")
    wait_until(lambda: job.value("torch.autograd.profiler._is_profiler_enabled"), "its profiler")
    command = [RANKWATCH, "capture", str(job.pid), "--seconds", "1", "--out", tmp_path / "out", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    (rank,) = json.loads(done.stdout)["ranks"]
    assert (done.returncode, rank["state"], rank["failed_types"]) == (1, "partial", ["gpu_kernel"])
    assert "already profiling itself" in rank["message"]
    job.do("release.set()")
    job.wait_for_turns()
    assert job.value("own_operators") == 2


def test_a_capture_gives_way_to_the_jobs_own_profiler(job, tmp_path):
    job.switch_to("train")
    start_own = once_recording(lambda: job.do("own_operators = 0; release.set(); work = profile_itself"))
    _, types = capture(job.pid, tmp_path, "gpu_kernel", steps=40, on_progress=start_own)
    assert (types["gpu_kernel"].state, job.value("own_operators")) == ("partial", 2)


def test_a_cancelled_capture_keeps_its_steps_and_a_second_is_refused(job, tmp_path):
    job.switch_to("train")
    cancel, second = threading.Event(), []

    def meddle():
        second.append(capture(job.pid, tmp_path / "second", "memory", seconds=1)[1]["memory"])
        cancel.set()

    options = {"cancel": cancel, "on_progress": once_recording(meddle)}
    outcome, _ = capture(job.pid, tmp_path / "first", "gpu_kernel", steps=1000, **options)
    assert (outcome.state, outcome.message) == ("partial", "The capture was cancelled.")
    assert 0 < outcome.steps == len(report_on(tmp_path / "first")["ranks"][0]["steps"])
    assert "Another capture" in second[0].message


@pytest.mark.long
def test_a_job_that_hangs_midway_leaves_its_trace(job, tmp_path):
    job.switch_to("train")
    job.do("sys.modules['_rankwatch_probe.capture.schedule']._STALL_NS = 1")
    # After some steps, because a trace with no operator is not kept.
    hang = once_recording(lambda: job.switch_to("hang"), done_ratio=0.002)
    outcome, types = capture(job.pid, tmp_path, "gpu_kernel", steps=1000, on_progress=hang)
    job.do("sys.modules['_rankwatch_probe.capture.schedule']._STALL_NS = 10**10; release.set()")
    assert "made no step" in outcome.message
    assert "trace.json.gz" in types["gpu_kernel"].files


@pytest.mark.long
def test_a_training_thread_that_ends_midway_leaves_the_profiler_free(job, tmp_path):
    loop = "lambda: [(train(), time.sleep(0.02)) for _ in iter(lambda: going, False)]"
    job.do(f"work, going = int, True; threading.Thread(target={loop}).start()")
    cancel = threading.Event()
    end = once_recording(lambda: (job.do("going = False; time.sleep(0.3)"), cancel.set()), done_ratio=0.002)
    _, types = capture(job.pid, tmp_path / "first", "gpu_kernel", steps=1000, on_progress=end, cancel=cancel)
    assert "trace.json.gz" in types["gpu_kernel"].files
    job.switch_to("train")
    job.wait_until_as_before()
    assert capture(job.pid, tmp_path / "next", "gpu_kernel", steps=2)[0].state == "ok"


def test_a_trace_past_the_limit_is_refused(job, tmp_path):
    _, types = capture(job.pid, tmp_path, "gpu_kernel", seconds=0.3, max_bytes=500)
    assert "past its limit of 500 bytes" in types["gpu_kernel"].message
    assert not list(tmp_path.glob("*/*"))


def test_steps_of_a_server_become_seconds_and_its_leak_is_named(job, tmp_path, monkeypatch):
    monkeypatch.setattr(probe_access, "FIRST_STEP_S", 0.2)
    job.switch_to("leak_bytes")
    outcome, _ = capture(job.pid, tmp_path, "memory", steps=20, seconds=2)
    assert outcome.message.startswith("It made no step, so 2 s were recorded instead.")
    (pool,) = report_on(tmp_path)["memory"]
    assert first_growth(pool) == place_of("# leaks bytes")


def test_a_forked_worker_gets_the_probe_and_no_part_of_a_capture(job, tmp_path):
    work = "lambda: [(serve(), time.sleep(0.02)) for _ in range(9000 * (not is_tracing_memory()))]"
    fork = f"import multiprocessing as m; child = m.get_context('fork').Process(target={work}); child.start()"
    capture(job.pid, tmp_path, "memory", seconds=0.3, on_progress=once_recording(lambda: job.do(fork)))
    child = job.value("child.pid")
    try:
        wait_until(Target(child).has_probe, "the worker's probe")
        assert capture(child, tmp_path, "memory", seconds=0.1, may_attach=False)[0].state == "ok"
    finally:
        os.kill(child, signal.SIGKILL)


def test_every_type_works_without_privileges(job, tmp_path):
    job.do("forbid_tracing()")
    job.switch_to("leak_tensors")
    types = "--types", "cpu,gpu,gpu_kernel,memory,network"
    command = [RANKWATCH, "capture", str(job.pid), *types, "--seconds", "2", "--out", tmp_path / "out"]
    said = subprocess.run([*WITHOUT_PRIVILEGES, *command], capture_output=True, text=True, check=True)
    assert "Sampled from inside" in " ".join(said.stdout.split())
    report = report_on(tmp_path / "out")
    assert first_growth(report["memory"][0]) == place_of("# leaks tensors")
    assert all("leak_tensors" in leak["where"] for leak in leaks_in(report))
    assert "aten::repeat" in json.dumps(report["ranks"][0]["top_operators"])
    assert "puppet.py" in report["cpu"][0]["top_functions"][0]["name"]
    assert report["counters"]
    dump = "from edge_agent.captures.recorder.stacks.dumps import *\n"
    dump += f"print(dump_stacks(ProcessRef({job.pid})).threads[0].frames[-1])"
    assert "puppet.py" in subprocess.check_output(
        [*WITHOUT_PRIVILEGES, sys.executable, "-c", dump], text=True
    )


def test_a_job_that_exits_midway_sends_its_steps_first(job, tmp_path):
    job.do("del optimizer; import gc; gc.collect(); work = train_by_hand")

    def leave():
        job.wait_for_turns(3)
        job.do("work = sys.exit")

    outcome, types = capture(job.pid, tmp_path, "gpu_kernel", steps=1000, on_progress=once_recording(leave))
    assert job.process.wait(60) == 0
    assert "The process exited" in outcome.message
    assert "each backward pass counts as a step" in outcome.message
    assert types["gpu_kernel"].state == "partial"
    assert all(step["loss"] for step in report_on(tmp_path)["ranks"][0]["steps"][:2])
