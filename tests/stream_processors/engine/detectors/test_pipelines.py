"""One steady fault in a pipeline gives one steady verdict, with the fault's own figures."""

from dataclasses import replace

import numpy as np
import pytest

from rankwatch.v1.events_pb2 import Op
from rankwatch.v1.measures_pb2 import Measure
from stream_processors.simulator import Scenario, run, simulate
from stream_processors.simulator.machine import Machine
from stream_processors.simulator.scenario import Schedule
from tests.stream_processors.engine.detectors.test_verdicts import slow, with_samples
from tests.stream_processors.engine.feeding import feed, incidents, records, verdicts

TWO_STAGES = Scenario(layout="pipeline", ranks=2, stages=2, group_size=1, steps=100, step_s=0.5, marks=False)
SHAPES = {
    "two ranks": ({}, [1]),
    "replicas": ({"ranks": 4}, [2]),
    "a stage on one node": ({"ranks": 4, "ranks_per_node": 2}, [0, 1]),
}


def only_messages(job):
    """Return a pipeline whose stages share no collective, so that the last waits in its next receive."""
    table = job.recording.operations
    rows = np.flatnonzero(table.peer >= 0)
    rows = rows[np.lexsort((table.start_ns[rows], table.rank[rows]))]
    table = replace(table, **{name: column[rows] for name, column in vars(table).items() if name != "groups"})
    waits = np.flatnonzero((table.op[1:] == Op.OP_RECV) & (table.rank[1:] == job.scenario.numbers()[1]))
    table.start_ns[waits + 1] = np.minimum(table.end_ns[waits], table.start_ns[waits + 1])
    return replace(job, recording=replace(job.recording, operations=table)).batches()


@pytest.mark.parametrize("schedule", Schedule)
@pytest.mark.parametrize("shape", SHAPES)
def test_a_stage_that_slows_is_a_straggler_by_as_much_as_it_slowed(shape, schedule):
    changes, ranks = SHAPES[shape]
    job = run(
        replace(TWO_STAGES, schedule=schedule, last_stage=0.12, faults=slow(*ranks, size=0.5), **changes)
    )
    found = records(feed(job.batches()))
    assert {(each.id, each.kind, each.state, *each.ranks) for each in found} == {
        (found[0].id, "straggler", "open", *ranks)
    }
    assert [each.evidence["excess_ratio"] for each in found] == pytest.approx([0.5] * len(found), abs=0.06)
    lengths = np.diff(job.step_starts)
    assert found[-1].evidence["job_slowdown_ratio"] == pytest.approx(
        lengths[30:].mean() / lengths[:30].mean() - 1, abs=0.05
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_last_stage_that_repeats_itself_in_each_microbatch_does_not_make_those_the_steps(seed):
    job = run(replace(TWO_STAGES, seed=seed, last_stage=0.5, shuffled=bool(seed)))
    found = records(feed(only_messages(job)))
    assert {(each.kind, *each.ranks) for each in found} == {("imbalance", job.scenario.numbers()[1])}
    # Its optimizer's share of the work now lies inside that receive.
    assert found[-1].evidence["excess_ratio"] == pytest.approx(1.5 * 0.96 - 1, abs=0.03)


def test_a_heavy_stage_stays_an_imbalance_when_it_slows_a_little():
    found = records(feed(simulate(replace(TWO_STAGES, last_stage=0.5, faults=slow(1, size=0.02, onset=60)))))
    assert {each.kind for each in found} == {"imbalance"}


@pytest.mark.parametrize("rank", [0, 1])
def test_a_fault_beside_a_heavy_stage_is_a_second_incident_that_ends_alone(rank):
    job = replace(TWO_STAGES, steps=140, last_stage=0.5, faults=slow(rank, size=0.6, onset=50, until=90))
    results = feed(simulate(job))
    heavy, slowed = incidents(results)
    assert verdicts([heavy, slowed]) == [("imbalance", [1]), ("straggler", [rank])]
    assert (heavy.state, slowed.state) == ("open", "resolved")
    for each in records(results):
        assert each.evidence["excess_ratio"] == pytest.approx(0.5 if each.id == heavy.id else 0.6, abs=0.08)


def test_a_stage_that_recovers_does_not_make_the_other_a_straggler():
    found = incidents(
        feed(simulate(replace(TWO_STAGES, steps=150, faults=slow(0, size=0.5, onset=0, until=60))))
    )
    assert [(each.kind, each.state) for each in found] == [("imbalance", "resolved")]


@pytest.mark.parametrize("schedule", Schedule)
def test_an_early_stage_is_no_victim_for_being_last_at_the_gradient_norm(schedule):
    job = replace(
        TWO_STAGES, ranks=8, stages=4, schedule=schedule, steps=60, faults=slow(1, size=0.08, onset=20)
    )
    assert verdicts(incidents(feed(simulate(job)))) == [("straggler", [1])]


def starved(starved_ranks):
    return lambda rank: {Measure.MEASURE_RUN_QUEUE_RATIO: 0.6 if rank in starved_ranks else 0.1}


@pytest.fixture
def megatron(monkeypatch):
    """Every host waits for its GPU after each receive."""
    receive = Machine.receive

    def receive_and_wait(machine, stage, *rest):
        receive(machine, stage, *rest)
        machine.host[:, stage] = np.maximum(machine.host[:, stage], machine.gpu[:, stage])

    monkeypatch.setattr(Machine, "receive", receive_and_wait)


@pytest.mark.usefixtures("megatron")
@pytest.mark.parametrize(("ranks", "group_size"), [(4, 1), (8, 2)])
@pytest.mark.parametrize("starved_rank", [0, 1])
def test_a_host_that_waits_for_a_slow_gpu_is_not_blamed_for_being_short_of_cores(
    ranks, group_size, starved_rank
):
    job = replace(TWO_STAGES, ranks=ranks, group_size=group_size, steps=80, timing="enqueue")
    slow_gpu = simulate(replace(job, faults=slow(ranks // 2, size=0.8)))
    assert verdicts(incidents(feed(with_samples(slow_gpu, starved((starved_rank,)))))) == [("slowdown", [])]


@pytest.mark.usefixtures("megatron")
def test_one_that_is_seen_waiting_for_its_data_is_blamed_though_its_whole_pipeline_is_late():
    job = replace(TWO_STAGES, ranks=4, steps=60, timing="enqueue", faults=slow(0, kind="slow_host", size=0.8))
    loading = with_samples(simulate(job), lambda rank: {Measure.MEASURE_DATA_WAIT_RATIO: 0.3 * (rank == 0)})
    assert [(each.cause, *each.ranks) for each in incidents(feed(loading))] == [("data_loading", 0)]


@pytest.mark.parametrize("schedule", Schedule)
@pytest.mark.parametrize("kind", ["slow_gpu", "slow_host"])
def test_nor_is_the_host_that_reads_the_loss(schedule, kind):
    job = replace(
        TWO_STAGES, ranks=8, stages=4, schedule=schedule, steps=55, timing="enqueue", host_sync="loss"
    )
    found = records(
        feed(with_samples(simulate(replace(job, faults=slow(2, kind=kind, size=0.8))), starved((0, 6))))
    )
    assert {rank for each in found for rank in each.ranks} == ({2} if kind == "slow_host" else set())


@pytest.mark.parametrize("seed", range(2))
def test_a_host_that_alone_logs_the_loss_is_not_blamed_as_the_steps_grow(seed):
    job = replace(
        TWO_STAGES, seed=seed, ranks=8, stages=4, group_size=2, steps=44, step_s=1, schedule="v_shaped"
    )
    job = replace(job, timing="enqueue", host_sync="logger", faults=slow(kind="slowdown", size=0.6, onset=18))
    assert verdicts(incidents(feed(simulate(job)))) == [("slowdown", [])]
