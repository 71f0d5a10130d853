"""Simulated jobs that report a loss as the probe does."""

import math
from collections import Counter
from functools import cache

import numpy as np
import pytest

from rankwatch._internal.model.batches import key_of
from rankwatch._internal.model.columns import pack_rows, unpack
from rankwatch._internal.model.thresholds import Thresholds
from rankwatch.v1 import events_pb2 as events
from rankwatch.v1.measures_pb2 import MEASURE_LOSS, MEASURE_LOSS_NOT_FINITE_RATIO
from stream_processors.engine import Engine
from stream_processors.engine.detectors.divergence.spike import Spike
from stream_processors.simulator import Scenario, simulate
from tests.stream_processors.engine.feeding import feed, incidents, job_summaries, records, utc_ns

NAN, INF = math.nan, math.inf
STEP_S, ONSET = 0.5, 80


@cache
def simulated(**changes):
    scenario = {"ranks": 4, "ranks_per_node": 2, "steps": 160, "step_s": STEP_S, **changes}
    return [batch.SerializeToString() for batch in simulate(Scenario(**scenario))]


def job(losses, **scenario):
    """`losses(rank, step)` gives a step's loss, or a list with the loss of each of its backward passes."""
    batches = list(map(events.Batch.FromString, simulated(**scenario)))
    steps, began_ns, last_bad = Counter(), {}, {}
    for batch in batches:
        marks = list(zip(*(column.tolist() for column in unpack(batch.marks).values()), strict=True))
        read = {}
        for process, mark, time_ns in list(marks):
            if mark in (events.MARK_STEP, events.MARK_GRADIENTS_QUEUED):
                rank = batch.layout.processes[process].rank
                values = np.atleast_1d(losses(rank, steps[rank])).tolist()
                read.setdefault(process, []).extend(values)
                if not all(map(math.isfinite, values)):
                    if rank in began_ns and last_bad.get(rank, -2) < steps[rank] - 1:
                        marks.append((process, events.MARK_LOSS_NOT_FINITE, began_ns[rank]))
                    last_bad[rank] = steps[rank]
                steps[rank], began_ns[rank] = steps[rank] + 1, time_ns
        samples = []
        for process, values in read.items():
            if values:
                samples.append((process, MEASURE_LOSS_NOT_FINITE_RATIO, 1 - np.isfinite(values).mean()))
                samples += [(process, MEASURE_LOSS, values[-1])] * math.isfinite(values[-1])
        batch.marks.CopyFrom(pack_rows(events.Marks, marks))
        batch.process_samples.CopyFrom(pack_rows(events.Samples, samples))
    return batches


def found(losses, **scenario):
    return incidents(feed(job(losses, **scenario)))


def spreading_from(first):
    return lambda rank, step: NAN if step >= ONSET + (rank != first) else 2.0


@pytest.mark.parametrize("timing", ["blocking", "enqueue"])
@pytest.mark.parametrize("first", range(4))
def test_the_rank_that_had_it_first_is_named_within_15_s(first, timing):
    batches = job(spreading_from(first), timing=timing)
    [record] = incidents(feed(batches))
    assert (record.kind, record.cause, record.severity) == ("divergence", "loss_not_finite", "critical")
    assert (record.ranks, record.nodes, record.state) == ([first], [f"sim-000{first // 2}"], "open")
    onset_ns = min(
        utc_ns(batch) for batch in batches if events.MARK_LOSS_NOT_FINITE in unpack(batch.marks)["mark"]
    )
    assert record.detected_at.ToNanoseconds() - onset_ns < 10e9


@pytest.mark.parametrize(
    ("losses", "ranks"),
    [
        pytest.param(lambda rank, step: INF if step >= ONSET else 2.0, [], id="all at once"),
        pytest.param(lambda rank, step: NAN, [], id="from the first step"),
        pytest.param(lambda rank, step: NAN if step >= ONSET + rank % 2 else 2.0, [], id="two first"),
        pytest.param(
            lambda rank, step: NAN if step >= ONSET or (rank, step) == (1, ONSET - 3) else 2.0,
            [],
            id="a skipped batch shortly before",
        ),
        pytest.param(
            lambda rank, step: (
                [2.0, NAN, 2.0] if (rank, step) == (2, ONSET) else [NAN if step > ONSET else 2] * 3
            ),
            [2],
            id="one microbatch first",
        ),
        pytest.param(lambda rank, step: [NAN if step >= ONSET else 2.0, 0.5], [], id="one loss of two"),
        pytest.param(lambda rank, step: NAN if step >= ONSET and rank == 3 else 2.0, [3], id="never spreads"),
        pytest.param(
            lambda rank, step: [NAN if step >= ONSET else 2.0] * (rank == 3),
            [],
            id="only one rank has a loss",
        ),
    ],
)
def test_a_rank_is_named_only_on_evidence(losses, ranks):
    [record] = found(losses)
    assert (record.cause, record.ranks) == ("loss_not_finite", ranks)


@pytest.mark.parametrize("step_s", [0.5, 6.0])
@pytest.mark.parametrize(
    "losses",
    [
        pytest.param(lambda rank, step: INF if step % 20 > 17 else 2.0**16, id="the scale overflows"),
        pytest.param(lambda rank, step: NAN if (step + 7 * rank) % 11 == 0 else 2.0, id="skipped batches"),
        pytest.param(lambda rank, step: [0.01, 300.0, -4.0][: 1 + step % 3], id="several losses"),
        pytest.param(lambda rank, step: [2.0] * (rank > 1), id="stages with no loss"),
        pytest.param(lambda rank, step: 500.0 if ONSET <= step < ONSET + 2 else 2.0, id="a hard batch"),
    ],
)
def test_no_false_alarm(losses, step_s):
    assert found(losses, step_s=step_s, steps=100) == []


def test_a_restart_starts_a_new_past():
    assert found(lambda rank, step: 2.0 if step < ONSET else 2.0**17, restarts=(ONSET,)) == []


@pytest.mark.parametrize(("value", "cause"), [(NAN, "loss_not_finite"), (12.0, "loss_spike")])
def test_it_resolves_when_the_loss_is_back(value, cause):
    [record] = found(lambda rank, step: value if ONSET <= step < ONSET + 40 else 2.0)
    assert (record.cause, record.state, record.reason) == (cause, "resolved", "recovered")
    assert record.detected_at.seconds - record.started_at.seconds < 10


def test_a_spike_that_ends_in_nan_is_one_incident():
    results = feed(job(lambda rank, step: 2.0 if step < ONSET else 50.0 if step < ONSET + 40 else NAN))
    assert len(incidents(results)) == 1
    assert [(each.cause, each.severity) for each in records(results)][:2] == [
        ("loss_spike", "warning"),
        ("loss_not_finite", "critical"),
    ]
    assert "from about 2 to 50" in records(results)[0].summary


def test_the_last_finite_loss_leaves_the_summaries():
    figures = [
        {name: list(each.values) for name, each in result.ranks.figures.items()}
        for result in feed(job(spreading_from(0)))
        if result.DESCRIPTOR.name == "Summary" and result.HasField("ranks")
    ]
    broken = [each for each in figures if min(each.get("loss_not_finite_ratio", [0])) > 0]
    assert figures[1]["loss"] == [2.0] * 4
    assert len(broken) >= 3 and not any("loss" in each for each in broken)


@pytest.mark.parametrize("moment_s", [44, 47, 60])
@pytest.mark.parametrize("losses", [spreading_from(2), lambda rank, step: 2.0 + 9 * (step >= ONSET)])
def test_a_takeover_changes_no_record(losses, moment_s):
    batches, engine, successor = job(losses), Engine(), Engine()
    key, until = key_of(batches[0]), 2 * moment_s
    before = feed(batches[:until], engine, finish=False)
    successor.restore(key, engine.checkpoint(key))
    after = feed([batch for batch in batches if utc_ns(batch) >= engine.replay_from_ns(key)], successor)
    assert records(before + after) == records(feed(batches)) != []


def spikes_at(levels):
    """Return the first sample at which a spike has stayed, with one sample a second."""
    spike, thresholds = Spike(), Thresholds()
    for second, level in enumerate(levels.tolist()):
        spike.add(level, second, thresholds)
        if spike.has_stayed:
            return second
    return None


def wandering(random, coefficient=0.95):
    values = random.normal(size=SECONDS.size) * math.sqrt(1 - coefficient**2)
    for index in range(1, values.size):
        values[index] += coefficient * values[index - 1]
    return values


def language_model(random):
    return (2.5 + 8 * np.exp(-SECONDS / 40)) * random.lognormal(0, 0.03, SECONDS.size)


SECONDS = np.arange(900)
HEALTHY = {
    "language model": language_model,
    "noisy": lambda random: random.lognormal(0, 1.5, SECONDS.size),
    "heavy tails": lambda random: random.standard_cauchy(SECONDS.size),
    "negative": lambda random: -100 + 30 * wandering(random),
    "around zero": wandering,
    "wandering": lambda random: np.exp(wandering(random)),
    "near zero, with bursts": lambda random: np.where(SECONDS % 400 > 370, 1e-2, 1e-7),
    "the same, scaled": lambda random: 2.0**16 * (np.exp(-SECONDS / 5) + 1e-3 * (SECONDS > 600) + 1e-7),
    "rising from zero": lambda random: SECONDS**2 / 100 * random.lognormal(0, 0.2, SECONDS.size),
    "a GAN's two losses": lambda random: random.choice([0.3, 40], SECONDS.size) * (1 + SECONDS / 100),
    **{
        f"a scale that doubles every {period} s": lambda random, period=period: (
            language_model(random) * 2.0 ** np.minimum(SECONDS // period, 40)
        )
        for period in (1, 3, 6, 9, 14, 30, 200)
    },
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_loss_has_no_spike(name):
    assert [spikes_at(HEALTHY[name](np.random.default_rng(seed))) for seed in range(5)] == [None] * 5


@pytest.mark.parametrize("name", ["around zero", "wandering"])
@pytest.mark.parametrize("seed", [166, 211, 642])
def test_a_start_that_is_calm_by_chance_makes_no_spike(name, seed):
    assert spikes_at(HEALTHY[name](np.random.default_rng(seed))[:100]) is None


def test_a_great_spike_is_found_while_the_past_is_short():
    assert spikes_at(np.where(SECONDS < 25, 2.0, 30.0)) < 40


def test_the_summary_says_whether_the_loss_is_judged():
    plain = map(events.Batch.FromString, simulated())
    assert not any(each.loss_judged for each in job_summaries(feed(plain)))
    # After its first steps, this job runs in a CUDA graph.
    summaries = job_summaries(feed(job(lambda rank, step: [2.0] * (step < 3), step_s=6.0, steps=100)))
    assert summaries[10].loss_judged and not summaries[-1].loss_judged


@pytest.mark.parametrize("rise_s", [1, 4])
@pytest.mark.parametrize(
    ("name", "factor"), [("language model", 4), ("a scale that doubles every 200 s", 5), ("negative", -20)]
)
def test_a_spike_is_found_within_15_s(name, factor, rise_s):
    levels = HEALTHY[name](np.random.default_rng(0))
    levels[480] *= 1000
    assert 500 < spikes_at(levels * np.interp(SECONDS, [500, 500 + rise_s], [1, factor])) < 515
