"""In a partition with many jobs, calm ones are judged less often."""

from dataclasses import replace

import pytest

from rankwatch._internal.model.batches import key_of
from rankwatch.v1.events_pb2 import Batch, Job
from stream_processors.engine import Engine
from stream_processors.engine.ingest.coalescing import OVERLOAD_JOBS
from stream_processors.simulator import Fault, Scenario, simulate
from tests.stream_processors.engine.detectors.test_divergence import job as with_losses
from tests.stream_processors.engine.detectors.test_divergence import spreading_from
from tests.stream_processors.engine.feeding import feed, incidents, job_summaries, records, utc_ns, verdicts

SLOW = Scenario(steps=70, faults=(Fault("slow_gpu", (3,), 0.25, 33),))


def overloaded():
    engine = Engine()
    for number in range(OVERLOAD_JOBS):
        engine.ingest(Batch(node="other", job=Job(id=str(number), name="other")), 0)
    return engine


def judged(batches, engine):
    return feed(batches, engine, finish=False)


def test_a_calm_job_is_judged_every_ten_seconds_and_no_step_is_lost():
    batches = list(simulate(Scenario(steps=60)))
    alone, among_many = (
        [summary for summary in job_summaries(feed(batches, engine)) if summary.job.name != "other"]
        for engine in (Engine(), overloaded())
    )
    assert len(among_many) < len(alone) / 2
    assert (among_many[-1].steps, among_many[-1].state) == (alone[-1].steps, "healthy")


@pytest.mark.parametrize(
    ("scenario", "later_s"),
    [
        (SLOW, 2),
        (replace(SLOW, name="at another phase", faults=(Fault("slow_host", (3,), 0.25, 37),)), 2),
        (replace(SLOW, step_s=0.1, steps=350, faults=(Fault("slow_gpu", (3,), 0.25, 200),)), 2),
        (replace(SLOW, layout="data", marks=False), 10),
        (replace(SLOW, steps=25, faults=(Fault("hang", (3,), 1, 20),)), 10),
        (replace(SLOW, steps=130, memory_every_s=1, faults=(Fault("leak", (3,), 1e8, 40),)), 20),
    ],
    ids=["gpu", "host", "short steps", "no marks", "hang", "leak"],
)
def test_the_verdict_is_the_same_and_little_later(scenario, later_s):
    batches = list(simulate(scenario))
    [alone], [among_many] = (incidents(judged(batches, engine)) for engine in (Engine(), overloaded()))
    assert verdicts([among_many]) == verdicts([alone])
    assert among_many.detected_at.seconds <= alone.detected_at.seconds + later_s


@pytest.mark.parametrize("name", ["one phase", "another phase", "a third"])
def test_a_loss_that_is_not_finite_is_never_put_off(name):
    batches = with_losses(spreading_from(2), name=name)
    [alone], [among_many] = (incidents(judged(batches, engine)) for engine in (Engine(), overloaded()))
    assert (among_many.ranks, among_many.detected_at) == ([2], alone.detected_at)


def test_a_gpu_fault_is_never_put_off():
    batches = list(simulate(Scenario(steps=30)))
    for batch in batches[20:23]:
        batch.device_events.add(time_ns=batch.end_ns, device_id="GPU-0", kind="xid", code=79)
    alone, among_many = (records(judged(batches, engine)) for engine in (Engine(), overloaded()))
    assert len(alone) == 3
    assert among_many == alone


@pytest.mark.parametrize("stop", [24, 29, 43])
def test_a_restart_loses_nothing_that_was_put_off(stop):
    batches = list(simulate(SLOW))
    key, first, second = key_of(batches[0]), overloaded(), overloaded()
    before = judged(batches[:stop], first)
    second.restore(key, first.checkpoint(key))
    after = judged([batch for batch in batches if utc_ns(batch) >= first.replay_from_ns(key)], second)
    whole = judged(batches, overloaded())
    assert [record.id for record in incidents(before + after)] == [incidents(whole)[0].id]
    assert job_summaries(after)[-1].steps == job_summaries(whole)[-1].steps


def test_a_job_that_falls_silent_is_judged_to_its_end():
    *batches, _ = simulate(Scenario(steps=25))
    steps = []
    for engine in (Engine(), overloaded()):
        results = judged(batches, engine) + engine.advance(utc_ns(batches[-1]) + 20 * 10**9)
        steps += [summary.steps for summary in job_summaries(results) if summary.state == "no_data"]
    assert steps[0] == steps[1] > 15
