"""The loss, from a real job to the agent's readings."""

import math

import pytest

from edge_agent.probe import wire
from edge_agent.probe.always_on.event_queue import EventQueue
from edge_agent.probe.always_on.losses import Losses
from rankwatch.v1 import events_pb2 as events
from rankwatch.v1.measures_pb2 import MEASURE_LOSS, MEASURE_LOSS_NOT_FINITE_RATIO
from tests.edge_agent.probe.listening import JOBS, Listener, run_prefix
from tests.jobs import Job
from tests.timed_gpu import TimedJob

pytestmark = pytest.mark.live
GRADIENT_BYTES = 4 * (4 * 4 + 4)


def until_all_are_nan(listener, ranks):
    def check(_):
        return all(1 in listener.heard[rank].samples[MEASURE_LOSS_NOT_FINITE_RATIO] for rank in ranks)

    listener.until(check, "NaN")


def test_a_pipeline_with_ddp_shows_its_all_reduces_and_whose_loss_was_nan_first(tmp_path, job_python):
    script, prefixes = JOBS / "pipeline_with_ddp.py", dict.fromkeys(range(4), run_prefix(tmp_path))
    with (
        Job(tmp_path, tmp_path, script=script, ranks=4, prefixes=prefixes, python=job_python) as job,
        Listener(tmp_path, [job.pid(rank) for rank in range(4)]) as listener,
    ):

        def has_steps(heard):
            assert job.running(), [job.log(rank) for rank in range(4)]
            return len(heard.times_of(events.MARK_STEP)) > 10

        listener.until(has_steps, "steps")
        for heard in listener.heard:
            first, *_, last = steps = heard.times_of(events.MARK_STEP)
            rows = [row for row in heard.collectives().values() if first < row.start_ns < last]
            reductions = [
                row for row in rows if (row.op, row.size_bytes) == (wire.ALL_REDUCE, GRADIENT_BYTES)
            ]
            assert len(reductions) == len(steps) - 1
            assert not heard.times_of(events.MARK_GRADIENTS_QUEUED)
        assert [bool(heard.samples[MEASURE_LOSS]) for heard in listener.heard] == [False, False, True, True]

        (tmp_path / "nan").touch()
        until_all_are_nan(listener, [2, 3])
        # Each mark has the time at which its step began.
        [first_ns], [second_ns] = (
            heard.times_of(events.MARK_LOSS_NOT_FINITE) for heard in listener.heard[2:]
        )
        assert first_ns in listener.heard[2].times_of(events.MARK_STEP)
        assert first_ns < second_ns and second_ns in listener.heard[3].times_of(events.MARK_STEP)
        listener.forget()
        until_all_are_nan(listener, [2, 3])
        assert not any(heard.samples[MEASURE_LOSS] for heard in listener.heard)


def test_a_gpus_loss_is_read_without_waiting_for_it(tmp_path):
    with (
        TimedJob(tmp_path, JOBS / "gpu_losses.py", tmp_path, ranks=1, prefix=run_prefix(tmp_path)) as job,
        Listener(tmp_path, [job.pid(0)]) as listener,
    ):
        listener.until(lambda heard: heard.samples[MEASURE_LOSS] or not job.running(), "the loss")
        before = len(job.gpus.syncs(0))
        listener.until(lambda heard: len(heard.samples[MEASURE_LOSS]) > 3 or not job.running(), "more losses")
        assert set(listener.heard[0].samples[MEASURE_LOSS]) == {2.5}, job.log(0)
        (tmp_path / "nan").touch()
        until_all_are_nan(listener, [0])
        assert len(job.gpus.syncs(0)) == before


def read(*steps):
    """Return the gauges after these steps, each a list of losses, and the steps that were marked."""
    import torch

    queue = EventQueue()
    losses = Losses(torch, queue)
    for number, values in enumerate(steps, 1):
        losses.begin_step(number)
        for value in values:
            losses.observe(torch.tensor(value), 0)
    return losses.take(), [time_ns for _, time_ns in queue.take()[1]]


def test_a_run_of_steps_with_nan_is_marked_once():
    gauges, marked = read([1.0], [math.nan, 1.0], [1.0, math.nan], [1.0], [math.inf, 3.0])
    assert (gauges, marked) == ({"losses": 8, "losses_not_finite": 3, "loss": 3.0}, [2, 5])


def test_nothing_is_marked_after_losses_that_were_not_read():
    import torch

    queue = EventQueue()
    losses = Losses(torch, queue)
    losses.begin_step(1)
    for values in ([1.0] * 1000, [math.nan]):
        for value in values:
            losses.observe(torch.tensor(value), 0)
        gauges = losses.take()
    assert (gauges["losses_not_finite"], queue.take()[1]) == (1, [])


def test_a_scale_that_starts_too_high_does_not_count():
    assert read([math.inf], [math.inf], [4.0]) == ({"losses": 1, "losses_not_finite": 0, "loss": 4.0}, [])
    assert read([math.inf], [math.nan]) == ({"losses": 1, "losses_not_finite": 1}, [])
