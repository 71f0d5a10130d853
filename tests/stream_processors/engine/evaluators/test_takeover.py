"""An engine that takes over from a checkpoint and a replay goes on as the first one would have."""

import functools
import math
from dataclasses import replace
from unittest import mock

import pytest

from rankwatch._internal.model.batches import key_of
from rankwatch.anomalies import Anomaly
from stream_processors.engine import Engine
from stream_processors.simulator import Fault, Scenario, runs, simulate
from tests.stream_processors.engine.feeding import feed, incidents, records, utc_ns

SECOND = 10**9
HUNG = Scenario(ranks=8, ranks_per_node=2, steps=60, faults=(Fault("hang", (5,), onset=40),))


def elapsed(batch):
    return utc_ns(batch) / SECOND - HUNG.start_utc_s


@functools.cache
def hung(dies_after_s=math.inf, **changes):
    """The job's batches, with those of one node ending some time after the last operation."""
    with mock.patch.object(runs, "_HUNG_S", 260):
        batches = list(simulate(replace(HUNG, **changes)))
    last_s = max(elapsed(batch) for batch in batches if batch.operations.op) + dies_after_s
    return [batch for batch in batches if batch.node != "sim-0002" or elapsed(batch) <= last_s]


def handed_over(batches, *moments_s):
    """Return the results of a line of engines, each of which takes over from the one before."""
    key, engine, results, fed = key_of(batches[0]), Engine(), [], 0
    for moment_s in moments_s:
        until = sum(elapsed(batch) < moment_s for batch in batches)
        results += feed(batches[fed:until], engine, finish=False)
        saved, from_ns, fed, engine = engine.checkpoint(key), engine.replay_from_ns(key), until, Engine()
        engine.restore(key, saved)
        assert not feed(
            [batch for batch in batches[:until] if utc_ns(batch) >= from_ns], engine, finish=False
        )
    return results + feed(batches[fed:], engine, finish=False)


def job_figures(results):
    summaries = [each for each in results if not isinstance(each, Anomaly) and each.HasField("job")]
    return [(each.time_utc_ns, each.job.step_time_s, list(each.job.clocks)) for each in summaries]


@pytest.mark.parametrize(
    ("job", "moments_s", "ranks"),
    [
        ({}, (100,), [5]),
        ({}, (140, 140, 175), [5]),
        ({"dies_after_s": 0}, (140, 140, 175), [4, 5]),
        ({"dies_after_s": 6.5, "step_s": 2.0}, (290,), [4, 5]),
        ({"layout": "pipeline", "stages": 2, "timing": "enqueue"}, (260,), [5]),
    ],
)
def test_a_hang_that_is_older_than_the_replay_keeps_its_culprits_and_figures(job, moments_s, ranks):
    batches = hung(**job)
    undisturbed, results = feed(batches, finish=False), handed_over(batches, *moments_s)
    assert [(record.kind, list(record.ranks)) for record in incidents(results)] == [("hang", ranks)]
    assert records(results) == records(undisturbed)
    assert job_figures(results) == job_figures(undisturbed)


def test_steps_since_a_fault_began_are_counted_alike_when_the_clocks_are_fitted_again():
    job = replace(HUNG, steps=130, faults=(Fault("slow_gpu", (5,), 0.4, 70),))
    batches = list(simulate(job))
    # The next agent's round trips put the clocks a little earlier, as a new fit may.
    moved = []
    for batch in batches:
        moved.append(type(batch).FromString(batch.SerializeToString()))
        moved[-1].clock.utc_offset_ns -= 5000
    key, engine = key_of(batches[0]), Engine()
    before = feed([batch for batch in batches if elapsed(batch) < 130], engine, finish=False)
    successor = Engine()
    successor.restore(key, engine.checkpoint(key))
    after = feed([batch for batch in moved if utc_ns(batch) >= engine.replay_from_ns(key) - 5000], successor)
    assert records(before) and records(after)
    steps = [
        [each.evidence["steps"] for each in records(results)] for results in (before + after, feed(batches))
    ]
    assert steps[0] == steps[1]
