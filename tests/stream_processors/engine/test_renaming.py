"""Renaming ranks, nodes and groups changes no verdict."""

from random import Random

import pytest

from benchmarks.bench_real_traces import evaluated
from stream_processors.readers.reading import read_recording
from stream_processors.simulator import Fault, Scenario, simulate
from stream_processors.simulator.scenario import HostSync, Layout, Schedule, Times
from tests.stream_processors.engine.detectors.test_frameworks import batches as recorded_batches
from tests.stream_processors.engine.feeding import feed, records
from tests.stream_processors.engine.renaming import Renaming

SHAPES = [(layout, Schedule.ONE_F_ONE_B) for layout in Layout if layout != Layout.PIPELINE]
SHAPES += [(Layout.PIPELINE, schedule) for schedule in Schedule]
FAULTS = ["slow_gpu", "slow_host", "hang", "slow_link", "slowdown", "heavy_stage", "checkpoints"]
CASES = len(SHAPES) * len(Times)


def drawn(seed):
    """Each run of `CASES` seeds has every shape with every kind of timing."""
    random = Random(seed)
    (layout, schedule), timing = SHAPES[seed % len(SHAPES)], list(Times)[seed // len(SHAPES) % len(Times)]
    kind, faults = FAULTS[seed % len(FAULTS)], ()
    if kind not in ("heavy_stage", "checkpoints"):
        ranks = () if kind == "slowdown" else (random.randrange(8),)
        faults = (Fault(kind, ranks, 6 if kind == "slow_link" else 0.6, random.choice([0, 18, 18])),)
    return Scenario(
        seed=seed,
        layout=layout,
        schedule=schedule,
        timing=timing,
        ranks_per_node=random.choice([2, 4]),
        stages=random.choice([2, 4]),
        group_size=random.choice([1, 2]) if layout == Layout.PIPELINE else 2,
        marks=random.random() < 0.5,
        host_sync=random.choice(list(HostSync)),
        last_stage=0.6 if kind == "heavy_stage" else 0.05,
        checkpoint_every=5 if kind == "checkpoints" else 0,
        faults=faults,
        steps=44,
    )


def assert_same_verdicts(batches, seed):
    renaming = Renaming.of_batches(seed, batches)
    expected = renaming.verdicts(records(feed(batches)), renamed=False)
    assert renaming.verdicts(records(feed(renaming.batches(batches))), renamed=True) == expected


def some_in_ci(count, total):
    return [pytest.param(seed, marks=[pytest.mark.long] * (seed >= count)) for seed in range(total)]


@pytest.mark.parametrize("seed", some_in_ci(CASES, CASES * len(FAULTS)))
def test_in_simulated_jobs(seed):
    assert_same_verdicts(list(simulate(drawn(seed))), seed)


@pytest.mark.parametrize("seed", some_in_ci(1, 5))
@pytest.mark.parametrize("name", ["megatron_slow_gpu", "megatron_slow_host", "pipeline_slow_first_stage"])
def test_in_the_batches_of_real_frameworks(name, seed):
    assert_same_verdicts(list(recorded_batches(name)), seed)


@pytest.mark.parametrize("seed", some_in_ci(3, 20))
@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("straggler_AR", ("straggler", "unknown", 0, "n0")),
        ("straggler_ST", ("imbalance", "pipeline_stage", 6, 7, "n0")),
    ],
)
def test_in_production_traces(data, name, verdict, seed):
    recording = read_recording([data / name / "operations.csv.gz"])[0]
    renaming = Renaming.of_recording(seed, recording)
    found = evaluated(renaming.recording(recording))
    assert renaming.verdicts(found, renamed=True) == {verdict}
    if name == "straggler_ST":
        assert found[0].summary.startswith("Pipeline stage 4 of 4")
