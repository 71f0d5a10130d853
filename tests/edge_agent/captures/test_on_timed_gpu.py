"""Captures of real CUDA PyTorch on the timed GPU."""

from pathlib import Path

import pytest

from tests.edge_agent.captures.capturing import capture, report_on, trace_in
from tests.timed_gpu import TimedJob

pytestmark = pytest.mark.live


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with TimedJob(tmp_path_factory.mktemp("job"), Path(__file__).parent / "jobs/graphing.py", ranks=1) as job:
        job.wait_for_steps(3)
        yield job


def test_steps_that_go_into_a_cuda_graph_are_left_alone(job, tmp_path):
    outcome, _ = capture(job.pid(0), tmp_path, "gpu_kernel,memory", steps=3, max_events=10**6)
    job.wait_for_steps(2)
    assert (outcome.state, outcome.steps) == ("ok", 3), outcome
    names = [event["name"] for event in trace_in(tmp_path)[0] if event["cat"] == "user_annotation"]
    assert (names.count("Optimizer.step#SGD.step"), names.count("graphing")) == (6, 3)
    assert report_on(tmp_path)["ranks"][0]["top_kernels"]
    assert not job.gpus.capture_breaks(0)
    assert not [call for call in job.gpus.syncs(0) if not call.on_main_thread]


def test_replays_of_a_graph_count_against_the_budget(job, tmp_path):
    _, types = capture(job.pid(0), tmp_path, "gpu_kernel", seconds=2)
    assert "at its budget" in types["gpu_kernel"].message
    assert len(trace_in(tmp_path)[0]) < 25_000
    assert not job.gpus.capture_breaks(0)
