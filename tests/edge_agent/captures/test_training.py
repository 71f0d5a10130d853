"""Captures of a real two-rank job that was started with nothing of rankwatch. The last test ends it."""

import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from edge_agent.attach.target import Target
from edge_agent.captures.recorder.in_process import connection
from edge_agent.captures.recorder.node_capture import record
from edge_agent.captures.recorder.plan import TYPES, Plan
from edge_agent.captures.recorder.processes import ProcessRef, find_processes
from edge_agent.captures.recorder.stacks.dumps import dump_stacks
from edge_agent.captures.recorder.starts import latest
from profile_analysis.analysis import analyze
from profile_analysis.report.page import write_report
from stream_processors.readers import read_recording
from tests.edge_agent.captures.capturing import capture, first_growth, leaks_in, place_of, report_on
from tests.edge_agent.probe.listening import RANKWATCH
from tests.jobs import EXAMPLES, Job, wait_until

pytestmark = pytest.mark.live

STEPS = 20


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    arguments = "--leak-rank", 1, "--leak-mb-per-s", 4, "--step-ms", 40, "--log-every", 1
    with Job(tmp_path_factory.mktemp("job"), *arguments, switched=True) as job:
        job.wait_for_steps(3)
        yield job


@pytest.fixture(scope="module")
def captured(job, tmp_path_factory):
    """Each rank is recorded by a call of its own, as on two nodes whose clocks differ by some steps."""
    folder, proposals, meeting = tmp_path_factory.mktemp("capture"), [], threading.Barrier(2)

    def on_node(rank):
        def agree(own):
            proposals.append(own)
            meeting.wait(120)
            return latest(proposals)

        refs, plan = find_processes(job.tree(rank)), Plan(TYPES, steps=STEPS, start_delay_s=1)
        return record(refs, plan, folder, agree=agree, utc_correction_ns=rank * 10**8)[0]

    job.set_faults(True)
    with ThreadPoolExecutor(2) as nodes:
        outcomes = list(nodes.map(on_node, range(2)))
    job.set_faults(False)
    return folder, outcomes, report_on(folder)


def has_probe(job, rank):
    return Target(job.pid(rank)).has_probe()


def test_each_type_says_how_it_went_and_the_probe_leaves(job, captured):
    for rank, outcome in enumerate(captured[1]):
        assert outcome.process == ProcessRef(job.pid(rank), rank)
        states = {each.type: each.state for each in outcome.types}
        assert states == dict.fromkeys(TYPES, "ok") | {"gpu": "skipped"}, outcome
        assert (outcome.state, outcome.steps) == ("ok", STEPS)
        wait_until(lambda: not has_probe(job, rank), "the probe to leave")  # noqa: B023


def test_the_ranks_record_the_same_steps_with_their_own_losses(job, captured):
    _, outcomes, report = captured
    assert outcomes[0].first_collective == outcomes[1].first_collective > 0
    numbers = []
    for rank, trace in enumerate(report["ranks"]):
        assert trace["rank"] == rank
        logged = {f"{step.loss:.10g}": step.number for step in job.steps(rank)}
        numbers.append([logged[f"{step['loss']:.10g}"] for step in trace["steps"]])
        assert all(step["grad_norm"] > 0 for step in trace["steps"])
    assert numbers[0] == numbers[1] == list(range(numbers[0][0], numbers[0][0] + STEPS))


def test_the_line_that_leaks_comes_first_and_the_healthy_rank_has_no_leak(captured):
    report = captured[2]
    pool = report["memory"][0]
    assert pool["rank"] == 1
    assert pool["growth"][0]["count"] >= STEPS
    assert first_growth(pool) == place_of("_leaked.append", EXAMPLES / "training.py")
    assert [frame["function"] for frame in pool["growth"][0]["stack"]][-2:] == ["main", "<module>"]
    (leak,) = leaks_in(report)
    assert leak["bytes_per_s"] == pytest.approx(4e6, rel=0.5)


def test_analysis_reads_every_file(captured, tmp_path):
    folder, _, report = captured
    assert [warning for warning in report["warnings"] if "no GPU events" not in warning] == []
    assert [samples["rank"] for samples in report["cpu"]] == [0, 1]
    assert all(samples["gil_ratio"] is not None for samples in report["cpu"])
    assert "probe" not in (folder / "rank0/cpu.txt").read_text()
    reductions = [(row["rank"], row["count"]) for row in report["collectives"] if row["op"] == "all_reduce"]
    assert reductions == [(0, STEPS), (1, STEPS)]
    assert {(1, "tcp_rtt_s"), (0, "network_sent_bytes_per_s")} <= {
        (row["rank"], row["name"]) for row in report["counters"]
    }
    write_report(analyze([folder]), tmp_path / "report.html")
    assert "tcp_rtt_s" in (tmp_path / "report.html").read_text()
    tables, *_ = read_recording(sorted(folder.glob("*/collectives.csv")))
    assert len(tables.operations.rank) == 2 * STEPS


def test_the_probe_leaves_after_a_trace_by_seconds(job, tmp_path):
    assert capture(job.pid(1), tmp_path, "gpu_kernel", seconds=0.5)[0].state == "ok"
    wait_until(lambda: not has_probe(job, 1), "the probe to leave")


def test_killing_the_command_stops_the_profiler_and_takes_the_probe_out(job, tmp_path):
    def count(word):
        return job.log(0).count(word)

    starts = count("profiler_start")
    command = [RANKWATCH, "capture", str(job.pid(0)), "--steps", "1000", "--out", tmp_path / "out"]
    with subprocess.Popen([*command, "--types", "cpu,gpu_kernel,memory"]) as caller:
        wait_until(lambda: count("profiler_start") > starts, "the profiler to start")
        caller.kill()
    wait_until(lambda: count("profiler_stop") == count("profiler_start"), "the profiler to stop")
    wait_until(lambda: not has_probe(job, 0), "the probe to leave")
    job.wait_for_steps(3)


def test_a_hang_shows_where_each_rank_stands(job, tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "ANSWER_S", 1)
    stopped, waiting = ProcessRef(job.pid(1), 1), ProcessRef(job.pid(0), 0)

    def main_thread_of(subject):
        return [frame.function for frame in dump_stacks(subject, tmp_path).threads[0].frames]

    os.kill(stopped.pid, signal.SIGSTOP)
    try:
        wait_until(lambda: main_thread_of(waiting)[0] == "_engine_run_backward", "rank 0 to wait")
        assert main_thread_of(stopped)[-2:] == ["main", "<module>"]
        assert json.loads((tmp_path / "rank1/stacks.json").read_text())[0]["process_state"] == "stopped"
        outcomes = record([waiting, stopped], Plan(["cpu", "gpu_kernel"], steps=5, seconds=1), tmp_path)
    finally:
        os.kill(stopped.pid, signal.SIGCONT)
    assert [[each.state for each in outcome.types] for outcome in outcomes] == [["ok", "failed"]] * 2
    assert "it hangs" in outcomes[0].types[1].message
    assert "Its main thread is in _engine_run_backward" in outcomes[0].message
    assert f"kill -CONT {stopped.pid}" in outcomes[1].types[1].message
    job.wait_for_steps(3)


def test_a_rank_that_is_killed_midway_leaves_what_there_is(job, tmp_path):
    pid = job.pid(0)

    def kill(progress):
        if progress.phase == "recording" and progress.done_ratio > 0:
            os.kill(pid, signal.SIGKILL)

    outcome, types = capture(pid, tmp_path, "network,gpu_kernel", seconds=3, on_progress=kill)
    assert outcome.message == f"PID {pid} exited during the capture."
    assert (outcome.state, types["network"].state, types["gpu_kernel"].state) == (
        "partial",
        "partial",
        "failed",
    )
    assert not list(tmp_path.glob("*/.*"))


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_killing_the_caller_at_any_moment_changes_no_loss(tmp_path):
    arguments = "--step-ms", 20, "--log-every", 1, "--workers", 1
    code = """
import pathlib, sys
from edge_agent.captures.recorder.node_capture import record
from edge_agent.captures.recorder.plan import TYPES
from edge_agent.captures.recorder.plan import Plan
from edge_agent.captures.recorder.processes import ProcessRef
print(flush=True)
refs = [ProcessRef(int(pid)) for pid in sys.argv[3:]]
record(refs, Plan(TYPES, **eval(sys.argv[2])), pathlib.Path(sys.argv[1]))
"""
    moments = random.Random(0)
    with Job(tmp_path / "captured", *arguments) as job:
        job.wait_for_steps(3)
        pids = [str(job.pid(rank)) for rank in range(2)]
        for number in range(10):
            window = "dict(steps=10)" if number % 2 else "dict(seconds=0.5)"
            command = [sys.executable, "-c", code, tmp_path / str(number), window, *pids]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as caller:
                caller.stdout.readline()
                time.sleep(moments.uniform(0, 4))
                caller.kill()
            job.wait_for_steps(3)
            wait_until(lambda: not (has_probe(job, 0) or has_probe(job, 1)), "the probes to leave")
        losses = [step.loss for step in job.steps()][:1500]
        for rank in range(2):
            assert job.log(rank).count("profiler_start") == job.log(rank).count("profiler_stop") > 0
    with Job(tmp_path / "alone", *arguments, "--step-ms", 0, "--steps", len(losses)) as job:
        assert job.wait(0) == 0
        assert [step.loss for step in job.steps()] == losses
