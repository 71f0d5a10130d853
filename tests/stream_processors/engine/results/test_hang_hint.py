"""A job that hung before it was watched shows no collective. Its summary says how to look at it."""

import pytest

from rankwatch.v1.measures_pb2 import Measure
from stream_processors.simulator import Scenario, simulate
from tests.stream_processors.engine.detectors.test_verdicts import with_samples
from tests.stream_processors.engine.feeding import feed, job_summaries

BUSY = {Measure.MEASURE_CPU_USED_RATIO: 1, Measure.MEASURE_GPU_UTILIZATION_RATIO: 1}


@pytest.mark.parametrize(
    ("samples", "has_steps", "hinted"),
    [
        ({Measure.MEASURE_CPU_USED_RATIO: 0.001}, False, True),
        (BUSY | {Measure.MEASURE_GPU_MEMORY_UTILIZATION_RATIO: 0}, False, True),
        (BUSY | {Measure.MEASURE_GPU_MEMORY_UTILIZATION_RATIO: 0.4}, False, False),
        ({Measure.MEASURE_CPU_USED_RATIO: 0.001}, True, False),
    ],
)
def test_an_unmeasured_job_with_idle_ranks_gets_the_dump_command(samples, has_steps, hinted):
    batches = list(with_samples(simulate(Scenario(ranks=4, steps=30)), lambda _: samples))
    for batch in () if has_steps else batches:
        for field in ("operations", "marks", "progress"):
            batch.ClearField(field)
    summary = job_summaries(feed(batches, finish=False))[-3]
    assert (summary.state == "unmeasured") != has_steps
    command = f"`rankwatch capture job={summary.job.id} --dump`"
    assert any(command in warning for warning in summary.warnings) == hinted
