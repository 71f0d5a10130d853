"""Verdicts under noise that wanders or spikes, for small and intermittent faults, and across phases."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.accuracy import judges, scenarios
from rankwatch._internal.model.batches import key_of
from stream_processors.engine import Engine
from stream_processors.engine.steps.baseline import StepBaseline
from stream_processors.engine.steps.step_window import StepWindow
from stream_processors.simulator import Fault, Scenario, run, simulate
from tests.stream_processors.engine.feeding import feed, incidents, records, utc_ns, verdicts


def scenario(*faults, **changes):
    return Scenario(
        **{"layout": "data", "ranks": 8, "step_s": 0.25, "steps": 120, "faults": faults, **changes}
    )


def found(*faults, **changes):
    return incidents(feed(simulate(scenario(*faults, **changes))))


@pytest.mark.parametrize("seed", range(6))
def test_noise_that_wanders_blames_no_rank(seed):
    assert found(seed=seed, ranks=32, ranks_per_node=32, steps=300, noise=0.0, wander=0.03) == []


@pytest.mark.parametrize(
    "noise",
    [
        {"ranks": 2, "wander": 0.03, "noise": 0.0},
        {"ranks": 16, "node_wander": 0.03, "noise": 0.01},
        {"ranks": 16, "heavy_tails": True, "wander": 0.02, "gc_chance": 0.02},
        {"checkpoint_every": 5},
        {"layout": "pipeline", "ranks": 4, "group_size": 1, "wander": 0.03, "noise": 0.0},
    ],
    ids=str,
)
def test_other_noise_blames_no_rank(noise):
    assert found(steps=400, **noise) == []


@pytest.mark.parametrize("ranks", [(5,), tuple(range(8, 16))])
def test_slow_ranks_are_named_among_ranks_that_wander(ranks):
    fault = Fault("slow_gpu", ranks, 0.1, 40)
    assert verdicts(found(fault, ranks=32, steps=400, noise=0.0, wander=0.03)) == [("straggler", list(ranks))]


def test_gradient_buckets_do_not_magnify_a_rank_that_wanders():
    job = scenarios.straggler(172)
    assert (job.layout, job.wander) == ("ddp", 0.03)
    assert judges.rankwatch(run(job)).keys() == {*job.faults[0].ranks}


@pytest.mark.parametrize("seed", range(5))
def test_a_rank_that_is_5_percent_slower_is_named(seed):
    [record] = found(Fault("slow_gpu", (3,), 0.05, 40), seed=seed, ranks=16)
    assert (record.ranks, record.state) == ([3], "open")
    assert record.evidence["excess_ratio"] == pytest.approx(0.05, abs=0.015)


def test_it_is_named_in_a_pair_whose_other_rank_saves():
    fault = Fault("slow_gpu", (1,), 0.05, 40)
    assert verdicts(found(fault, ranks=2, steps=600, checkpoint_every=25)) == [("straggler", [1])]


def test_a_rank_that_is_2_percent_slower_is_not_named():
    assert found(Fault("slow_gpu", (3,), 0.02, 40), steps=600) == []


@pytest.mark.parametrize(
    "job",
    [
        {},
        {"ranks": 2, "steps": 300},
        {"layout": "pipeline", "stages": 2},
        {"layout": "ddp", "timing": "enqueue"},
    ],
    ids=str,
)
def test_a_rank_that_is_slow_in_a_third_of_its_steps_is_named(job):
    [record] = found(Fault("slow_host", (1,), 0.3, 30, share=1 / 3), **{"steps": 200, **job})
    assert (record.kind, record.ranks, record.state) == ("straggler", [1], "open")
    assert record.evidence["slow_steps_ratio"] == pytest.approx(1 / 3, abs=0.12)
    assert "% of the steps; the job runs" in record.summary
    assert 0.04 < record.evidence["job_slowdown_ratio"] < 0.13


def test_it_is_one_incident_that_ends_with_the_fault():
    results = feed(simulate(scenario(Fault("slow_gpu", (1,), 0.3, 30, 200, share=1 / 3), steps=300)))
    assert [record.state for record in records(results)].count("resolved") == 1
    [record] = incidents(results)
    assert (record.ranks, record.reason) == ([1], "recovered")


@pytest.mark.parametrize(
    "fault", [Fault("slow_gpu", (1,), 0.1, 100), Fault("slow_gpu", (1,), 0.3, 100, share=0.33)]
)
def test_the_evidence_of_many_steps_survives_a_takeover(fault):
    batches = list(simulate(scenario(fault, ranks=4, steps=500, noise=0.02, wander=0.02)))
    engine, successor, key = Engine(), Engine(), key_of(batches[0])
    assert records(feed(batches[:35], engine, finish=False)) == []
    successor.restore(key, engine.checkpoint(key))
    after = feed([batch for batch in batches if utc_ns(batch) >= engine.replay_from_ns(key)], successor)
    [record], [expected] = incidents(after), incidents(feed(batches))
    assert (record.id, record.ranks) == (expected.id, [1])


@pytest.mark.parametrize("phases", [(60, 30), (20, 60), (300, 200)])
@pytest.mark.parametrize("timing", ["blocking", "enqueue"])
def test_evaluation_phases_with_shorter_steps_raise_nothing(phases, timing):
    job = {"step_s": 1.0, "batch_s": 2.0, "ranks": 2, "timing": timing}
    assert found(phases=phases, steps=sum(phases) + phases[0] + 45, **job) == []


def test_pauses_in_half_of_the_steps_are_no_slowdown():
    job = {"ranks": 16, "ranks_per_node": 16, "step_s": 3.0, "batch_s": 10.0, "steps": 1000}
    assert "slowdown" not in [record.kind for record in found(gc_chance=0.04, **job)]


@pytest.mark.parametrize("step_s", [0.25, 1.0])
def test_a_pause_in_most_steps_of_an_even_job_is_a_slowdown(step_s):
    [record] = found(Fault("slowdown", size=1.0, onset=60, share=0.75), step_s=step_s, steps=200)
    assert record.kind == "slowdown"


def test_steps_with_other_calls_are_not_compared_with_the_baseline():
    job = scenarios.quiet(2_020_007, "uneven", (2, 4, 8, 16, 32, 64), 1.0)
    assert (job.layout, job.marks) == ("tensor", False)
    results = feed(itertools.islice(simulate(job), 200))
    assert all(record.evidence["job_slowdown_ratio"] < 1 for record in records(results))


def test_checkpoints_lend_no_evidence_to_a_rank_that_wanders_between_them():
    job = scenarios.quiet(2_020_043, "checkpointing", (2, 4, 8, 16, 32, 64), 1.0)
    assert (job.ranks, job.checkpoint_every, job.wander) == (2, 5, 0.03)
    assert judges.rankwatch(run(job)) == {}


@pytest.mark.parametrize("seed", [800_000, 800_018])
def test_a_run_of_pauses_on_top_of_wander_blames_no_rank(seed):
    job = scenarios.quiet(seed, "GC pauses", (2, 4, 8, 16), 1.0)
    assert job.wander == 0.03
    assert judges.rankwatch(run(replace(job, step_s=2.0, steps=700, layout="data", gc_chance=0.1))) == {}


@pytest.mark.parametrize("size", [0.1, 0.3])
def test_a_slow_rank_is_named_among_frequent_pauses(size):
    records = found(Fault("slow_gpu", (3,), size, 40), gc_chance=0.05)
    assert [record.ranks for record in records if record.kind == "straggler"] == [[3]]


def test_frequent_checkpoints_do_not_add_up_to_an_excess():
    job = scenarios.quiet(4_020_051, "checkpointing", (2, 4, 8, 16, 32, 64), 1.0)
    assert (job.checkpoint_every, job.noise) == (5, 0.08)
    assert records(feed(itertools.islice(simulate(job), 1300))) == []


def test_a_slow_stage_with_no_replica_is_still_a_straggler_after_a_restart():
    job = {"layout": "pipeline", "ranks": 2, "stages": 2, "group_size": 1, "step_s": 1.0, "steps": 220}
    assert {record.kind for record in found(Fault("slow_gpu", (1,), 0.2, 50), restarts=(120,), **job)} == {
        "straggler"
    }


def test_a_fault_that_was_there_at_first_is_no_phase_when_it_returns():
    faults = Fault("slow_host", (3,), 0.4, 0, 60), Fault("slow_host", (3,), 0.4, 120)
    [record] = found(*faults, steps=200, step_s=1.0)
    assert (record.ranks, record.state) == ([3], "open")
    assert record.evidence["job_slowdown_ratio"] == pytest.approx(0.33, abs=0.06)


def test_a_slowdown_that_began_during_evaluation_is_measured_against_training():
    job = scenario(Fault("slowdown", size=0.4, onset=110), phases=(100, 40), steps=200, step_s=1.0, ranks=2)
    [record] = incidents(feed(simulate(job)))
    assert record.kind == "slowdown"
    assert record.evidence["usual_step_time_s"] == pytest.approx(run(job).step_starts[100] / 100, rel=0.05)


def baseline_after(*phases):
    """Each phase is a number of steps, their length, and their number of operations."""
    baseline, window, now = StepBaseline(), StepWindow(), 0.0
    for steps, length, operations in phases:
        for _ in range(steps):
            window.add(
                {"start": np.array([now]), "length": np.array([length]), "operations": np.array([operations])}
            )
            baseline.update(window, has_incident=False)
            now += length
    return baseline.usual_s


@pytest.mark.parametrize(
    ("phases", "usual_s"),
    [
        pytest.param([(15, 2.0, 9), (100, 1.0, 9), (10, 1.4, 9)], 1.0, id="a warm-up is not a phase"),
        pytest.param([(15, 2.0, 9), (700, 1.0, 9), (10, 2.0, 9)], 1.0, id="and is forgotten"),
        pytest.param([(15, 2.0, 9), (99, 1.0, 9), (40, 0.3, 9), (10, 1.0, 9)], 1.0, id="evaluation after it"),
        pytest.param([(3000, 1.0, 9), (2000, 0.3, 9), (10, 1.0, 9)], 1.0, id="an old job's long evaluation"),
        pytest.param([(100, 1.0, 9), (50, 0.3, 2), (10, 1.5, 9)], 1.0, id="evaluation with other calls"),
        pytest.param([(100, 2.0, 9), (80, 1.0, 9), (10, 1.5, 9)], 1.0, id="a slowdown after a slow start"),
        pytest.param([(40, 1.5, 9), (260, 1.0, 9), (10, 1.5, 9)], 1.0, id="and one back to its level"),
        pytest.param([(100, 1.0, 9), (50, 2.0, 18)], 2.0, id="a larger batch"),
    ],
)
def test_the_baseline_follows_phases(phases, usual_s):
    assert baseline_after(*phases) == pytest.approx(usual_s, rel=0.03)
