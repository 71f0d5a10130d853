"""A job's incidents together cost what the job lost, however they overlap."""

from dataclasses import replace

import numpy as np
import pytest

from rankwatch._internal.model.batches import key_of
from rankwatch._internal.model.thresholds import Thresholds
from stream_processors.engine import Engine
from stream_processors.engine.detectors.base import Finding, Verdict
from stream_processors.engine.results.incidents import Context, Incidents
from stream_processors.simulator import Fault, Scenario, run
from tests.stream_processors.engine.feeding import feed, incidents, records, utc_ns

JOB = Scenario(layout="data", ranks=32, ranks_per_node=2, steps=130, noise=0.005)
SIX = (1, 5, 9, 13, 17, 21)


def hours(found):
    return [dict(each.evidence.items()).get("gpu_hours_lost", 0) for each in found]


def true_hours(job):
    """How much longer its finished steps took than without the faults, and how long it then stood still."""
    done = np.isfinite(job.step_starts).sum() - 1
    healthy = run(replace(job.scenario, faults=()))
    return (job.seconds - healthy.step_starts[done]) * job.scenario.ranks / 3600


def slow(*ranks, size=0.3, onset=30, until=None):
    return Fault("slow_gpu", ranks, size, onset, until)


@pytest.mark.parametrize(
    ("faults", "kinds"),
    [
        pytest.param([slow(*SIX)], ["straggler"] * 6, id="together"),
        pytest.param([slow(r, onset=30 + 2 * r) for r in SIX], ["straggler"] * 6, id="one after another"),
        pytest.param([slow(1, until=85), slow(9, size=0.6, onset=60)], ["straggler"] * 2, id="overlapping"),
        pytest.param(
            [slow(1, until=60), slow(1, onset=85), slow(9, until=60)], ["straggler"] * 2, id="flapping"
        ),
        pytest.param([slow(1, 9), Fault("hang", (5,), onset=100)], ["straggler"] * 2 + ["hang"], id="hang"),
        pytest.param(
            [Fault("slowdown", (), 0.8, 30), slow(1, size=0.2, onset=70)],
            ["slowdown", "straggler"],
            id="two detectors",
        ),
    ],
)
def test_the_incidents_add_up_to_the_time_that_the_job_lost(faults, kinds):
    job = run(replace(JOB, faults=tuple(faults)))
    found = incidents(feed(job.batches()))
    assert [each.kind for each in found] == kinds
    # A rank is still charged for the few steps that it takes to see it recover.
    assert sum(hours(found)) == pytest.approx(true_hours(job), rel=0.15)
    assert min(hours(found)) > 0


def test_equally_slow_nodes_get_equal_shares_also_after_a_takeover():
    batches = list(run(replace(JOB, faults=(slow(*SIX),))).batches())
    undisturbed = hours(incidents(feed(batches)))
    assert undisturbed == pytest.approx([np.mean(undisturbed)] * 6, rel=0.1)

    key, first, second, half = key_of(batches[0]), Engine(), Engine(), len(batches) // 2
    before = feed(batches[:half], first, finish=False)
    second.restore(key, first.checkpoint(key))
    after = feed([each for each in batches if utc_ns(each) >= first.replay_from_ns(key)], second)
    assert hours(incidents(before + after)) == pytest.approx(undisturbed, rel=0.01)


def published(faults, seconds, measured_cost=0.0):
    """Each fault is its cost, and when it starts, is found and ends. 3,600 ranks lose an hour a second."""
    tracked, results = Incidents(Thresholds()), []
    for now in range(seconds):
        context = Context(now * 10**9, 0, ranks=3600, measured_cost=measured_cost)
        for number, (cost, start, found, end) in enumerate(faults):
            finding = Finding("job", "straggler", start, "", {}, (), cost=cost)
            verdict = Verdict([finding]) if found <= now <= end else Verdict(cleared={"job"})
            results += tracked.apply(str(number), verdict, context)
    return results


@pytest.mark.parametrize("seed", range(20))
def test_backdated_starts_count_no_second_twice_and_no_figure_falls(seed):
    random = np.random.default_rng(seed)
    faults = [(random.uniform(0.05, 1), *np.sort(random.integers(0, 200, 3)).tolist()) for _ in range(5)]
    lost = sum(max(cost * (start <= now < end) for cost, start, _, end in faults) for now in range(200))
    results = published(faults, 260)
    assert sum(hours(incidents(results))) == pytest.approx(lost, rel=0.01)
    for last in incidents(results):
        figures = hours([each for each in records(results) if each.id == last.id])
        assert figures == sorted(figures)


@pytest.mark.parametrize(("measured_cost", "lost"), [(0.0, 30), (0.4, 40), (0.9, 50)])
def test_costs_add_up_only_as_far_as_the_steps_show(measured_cost, lost):
    results = published([(0.3, 0, 10, 100), (0.2, 0, 10, 100)], 160, measured_cost)
    assert sum(hours(incidents(results))) == pytest.approx(lost, rel=0.01)
