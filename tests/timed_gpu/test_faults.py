"""Each layout runs on timed GPUs, and feels each fault."""

import time

import pytest

from tests.jobs import wait_until
from tests.timed_gpu import LAYOUTS, TimedJob

STEP_S = 0.2
# The GPU checks run the other layouts in CI.
IN_CI = ("tensor_parallel", "pipeline")


def shortest_step_s(job):
    """A busy machine can only make a step longer."""
    job.wait_for_steps(4)
    return min(step.duration_ms for step in job.steps(0)[-2:]) / 1000


@pytest.mark.live
@pytest.mark.parametrize(
    "layout", [pytest.param(each, marks=() if each in IN_CI else pytest.mark.long) for each in LAYOUTS]
)
def test_one_ranks_fault_holds_back_the_other(tmp_path, layout):
    with TimedJob(tmp_path, layout, "--step-s", STEP_S, ranks=2) as job:

        def nvml(gpu, key):
            return float(job.gpus.nvml.get(gpu, key))

        job.wait_for_steps(12 if layout == "graph" else 1)
        assert shortest_step_s(job) > 0.9 * STEP_S
        assert job.gpus.nvml.get(1, "processes").split()[0] == str(job.pid(1))

        job.slow_gpu(1, 3)
        assert shortest_step_s(job) > 2 * STEP_S
        wait_until(lambda: nvml(1, "gpm_2") > 1.5 * nvml(0, "gpm_2"), "the slow GPU to be the more active")
        job.slow_gpu(1, 1)

        job.slow_link(1, 200)
        assert shortest_step_s(job) > 1.5 * STEP_S
        job.slow_link(1, 1)

        job.stuck_gpu(1)
        for gpu in (0, 1):
            wait_until(
                lambda gpu=gpu: (nvml(gpu, "busy_percent"), nvml(gpu, "memory_busy_percent")) == (100, 0),
                "the GPU to spin",
            )
        steps = len(job.steps(0))
        time.sleep(3 * STEP_S)
        assert len(job.steps(0)) == steps
        job.stuck_gpu(1, False)
        job.wait_for_steps(2)
