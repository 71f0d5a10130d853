"""Each pattern of trouble, on simulated jobs."""

import re

import pytest

from rankwatch._internal.model.columns import pack
from rankwatch.v1.events_pb2 import Samples
from rankwatch.v1.measures_pb2 import Measure
from stream_processors.simulator import Fault, Scenario, simulate
from stream_processors.simulator.scenario import Layout
from tests.stream_processors.engine.feeding import feed, incidents, job_summaries, judged, verdicts


def slow(*ranks, size=0.25, kind="slow_gpu", onset=30, until=None):
    return (Fault(kind, ranks, size, onset, until),)


@pytest.mark.parametrize("layout", Layout)
@pytest.mark.parametrize(("timing", "marks"), [("blocking", True), ("device", False)])
def test_a_slow_rank_is_named_and_its_victims_are_not(layout, timing, marks):
    found = judged(layout=layout, ranks=16, steps=60, timing=timing, marks=marks, faults=slow(5, size=0.15))
    assert verdicts(found) == [("straggler", [5])]
    assert 5 not in found[0].victims
    assert found[0].evidence["timing"] == timing


def test_the_figures_are_those_of_the_fault():
    (found,) = judged(layout="data", noise=0.005, steps=130, faults=slow(3))
    assert found.evidence["excess_ratio"] == pytest.approx(0.25, abs=0.02)
    assert found.evidence["job_slowdown_ratio"] == pytest.approx(0.25 / 1.1, abs=0.02)
    assert found.evidence["gpu_hours_lost"] == pytest.approx(8 * 100 * 0.25 / 3600, rel=0.15)
    assert found.started_at.seconds - Scenario().start_utc_s == pytest.approx(33, abs=3)
    assert re.fullmatch(r"Rank 3 on sim-0000 works 2\d% longer .* the job runs 2\d% slower.", found.summary)


def test_a_mended_fault_leaves_the_baseline_so_that_the_next_is_costed_rightly():
    faults = slow(1, size=0.3, onset=0, until=220) + slow(10, size=0.3, onset=270)
    first, second = judged(layout="data", ranks=16, step_s=0.3, steps=320, faults=faults)
    assert verdicts([first, second]) == [("straggler", [1]), ("straggler", [10])]
    assert second.evidence["job_slowdown_ratio"] == pytest.approx(0.24, abs=0.05)


def test_a_straggler_does_not_hide_a_costlier_stage():
    found = judged(
        layout="pipeline", ranks=8, stages=2, group_size=1, last_stage=0.6, faults=slow(1, onset=0)
    )
    assert verdicts(found) == [("straggler", [1]), ("imbalance", [4, 5, 6, 7])]


def test_a_slow_node_is_one_incident_even_when_it_is_half_of_the_job():
    assert verdicts(judged(ranks=16, steps=60, faults=slow(*range(8, 16)))) == [
        ("straggler", [*range(8, 16)])
    ]


def test_a_rank_that_was_always_slow_is_named():
    assert verdicts(judged(ranks=2, steps=30, faults=slow(0, onset=0))) == [("straggler", [0])]


@pytest.mark.parametrize("rank", range(4))
def test_a_pipeline_with_no_replica_blames_the_stage_that_changed(rank):
    found = judged(layout="pipeline", ranks=4, group_size=1, steps=60, faults=slow(rank))
    assert verdicts(found) == [("straggler", [rank])]


def test_a_heavy_stage_is_an_imbalance():
    found = judged(layout="pipeline", ranks=8, group_size=1, steps=40, last_stage=0.5)
    assert verdicts(found) == [("imbalance", [6, 7])]
    assert found[0].cause == "pipeline_stage"


@pytest.mark.parametrize(("layout", "timing"), [("ddp", "blocking"), ("tensor", "device")])
def test_a_different_rank_each_step_is_an_imbalance_that_names_nobody(layout, timing):
    found = judged(layout=layout, ranks=16, steps=60, uneven=0.3, timing=timing)
    assert verdicts(found) == [("imbalance", [])]


@pytest.mark.parametrize("marks", [True, False])
@pytest.mark.parametrize(
    "habit", [{"checkpoint_every": 5}, {"gc_chance": 0.02}, {"noise": 0.08}, {"spread": 0.01}]
)
def test_ordinary_habits_raise_nothing(habit, marks):
    assert judged(layout="data", ranks=16, steps=80, marks=marks, **habit) == []


def test_ranks_a_few_percent_apart_are_not_stragglers_though_their_peers_wait_in_every_layer():
    assert (
        judged(layout="fsdp", ranks=64, steps=60, timing="device", faults=slow(3, size=0.025, onset=0)) == []
    )


def test_noise_that_shows_in_every_layer_is_not_an_imbalance():
    assert judged(layout="fsdp", ranks=32, steps=60, timing="device", noise=0.08) == []


def test_the_microbatches_of_a_long_unmarked_step_are_not_taken_for_steps():
    job = {"layout": "pipeline", "ranks": 32, "step_s": 64, "batch_s": 10, "noise": 0.08, "marks": False}
    assert judged(steps=12, **job) == []


def test_a_slower_job_is_a_slowdown():
    (found,) = judged(faults=slow(kind="slowdown", size=0.4), steps=70)
    assert (found.kind, list(found.ranks)) == ("slowdown", [])
    assert found.evidence["job_slowdown_ratio"] == pytest.approx(0.4, abs=0.05)


def test_slow_transfers_are_narrowed_to_the_node_that_the_slow_groups_share():
    faults = slow(20, kind="slow_link", size=4)
    (found,) = judged(layout="pipeline", ranks=32, stages=2, steps=60, faults=faults)
    assert (found.kind, list(found.nodes)) == ("network_fault", ["sim-0002"])


@pytest.mark.parametrize("layout", ["ddp", "tensor", "pipeline"])
def test_a_hang_names_the_rank_that_waits_for_nobody(layout):
    found = judged(layout=layout, ranks=16, steps=40, faults=slow(5, kind="hang"))
    assert verdicts(found) == [("hang", [5])]
    assert len(found[0].victims) == 15


@pytest.mark.parametrize("layout", Layout)
def test_enqueue_times_name_a_slow_host(layout):
    found = judged(layout=layout, ranks=16, steps=60, timing="enqueue", faults=slow(5, kind="slow_host"))
    assert verdicts(found) == [("straggler", [5])]
    assert "not a slow GPU" in found[0].evidence["not_seen"]


@pytest.mark.parametrize("layout", ["tensor", "pipeline"])
@pytest.mark.parametrize("sync", ["step", "loss", "logger"])
def test_enqueue_times_blame_nobody_for_a_slow_gpu(layout, sync):
    found = judged(
        layout=layout, ranks=16, steps=70, timing="enqueue", host_sync=sync, faults=slow(5, size=0.8)
    )
    assert verdicts(found) == [("slowdown", [])]


@pytest.mark.parametrize("layout", ["ddp", "pipeline"])
def test_a_slow_rank_with_no_agent_gets_no_other_blamed(layout):
    scenario = Scenario(layout=layout, ranks=32, steps=70, uncovered_nodes=(1,), faults=slow(9, size=0.6))
    results = feed(simulate(scenario))
    assert verdicts(incidents(results)) == [("slowdown", [])]
    assert job_summaries(results)[10].state == "partial"


def with_samples(batches, of_rank):
    for batch in batches:
        rows = [
            (index, measure, value)
            for index, process in enumerate(batch.layout.processes)
            for measure, value in of_rank(process.rank).items()
        ]
        subject, measure, value = zip(*rows, strict=True)
        batch.process_samples.CopyFrom(pack(Samples, subject=subject, measure=measure, value=value))
        yield batch


@pytest.mark.parametrize(
    ("odd", "cause"),
    [
        ({Measure.MEASURE_GPU_THROTTLE_REASONS: 0x40, Measure.MEASURE_GPU_SM_CLOCK_HZ: 1.1e9}, "gpu_thermal"),
        ({Measure.MEASURE_GPU_THROTTLE_REASONS: 0x80, Measure.MEASURE_GPU_SM_CLOCK_HZ: 1.1e9}, "gpu_clocks"),
        ({Measure.MEASURE_CPU_THROTTLED_RATIO: 0.2, Measure.MEASURE_RUN_QUEUE_RATIO: 0.2}, "cpu_throttled"),
        ({Measure.MEASURE_RUN_QUEUE_RATIO: 0.2}, "cpu_contention"),
        ({Measure.MEASURE_IO_WAIT_RATIO: 0.2, Measure.MEASURE_DATA_WAIT_RATIO: 0.2}, "storage"),
        ({Measure.MEASURE_DATA_WAIT_RATIO: 0.2}, "data_loading"),
        ({Measure.MEASURE_GC_PAUSE_RATIO: 0.2}, "python_gc"),
        ({Measure.MEASURE_GC_PAUSE_RATIO: 0.03}, "unknown"),
    ],
)
def test_the_cause_is_what_sets_the_rank_apart(odd, cause):
    usual = {Measure.MEASURE_GPU_THROTTLE_REASONS: 0x4, Measure.MEASURE_GPU_SM_CLOCK_HZ: 1.9e9}
    batches = simulate(Scenario(steps=45, faults=slow(3)))
    (found,) = incidents(feed(with_samples(batches, lambda rank: usual | (odd if rank == 3 else {}))))
    assert (list(found.ranks), found.cause) == ([3], cause)


@pytest.mark.parametrize(
    ("retransmits", "verdict"), [(2, ("slowdown", "cpu_contention")), (80, ("network_fault", "network"))]
)
def test_transfers_slowed_by_busy_cores_are_not_the_networks_fault(retransmits, verdict):
    samples = {Measure.MEASURE_RUN_QUEUE_RATIO: 0.3, Measure.MEASURE_TCP_RETRANSMITS_PER_S: retransmits}
    batches = simulate(Scenario(layout="data", ranks=16, steps=70, faults=slow(9, kind="slow_link", size=4)))
    (found,) = incidents(feed(with_samples(batches, lambda rank: samples)))
    assert (found.kind, found.cause) == verdict


def test_with_enqueue_times_a_throttled_gpu_is_named_by_its_clock():
    def samples(rank):
        hot = rank == 3
        return {
            Measure.MEASURE_GPU_THROTTLE_REASONS: 0x20 * hot,
            Measure.MEASURE_GPU_SM_CLOCK_HZ: 1.9e9 - hot * 5e8,
        }

    batches = simulate(Scenario(steps=60, timing="enqueue", faults=slow(3)))
    (found,) = incidents(feed(with_samples(batches, samples)))
    assert (found.kind, list(found.ranks), found.cause) == ("straggler", [3], "gpu_thermal")
    assert "1,400 of 1,900 MHz" in found.advice[0]


def test_a_slowdown_that_a_straggler_hid_takes_neither_its_start_nor_its_step_time():
    faults = (Fault("slow_gpu", (3,), 0.8, 20, 60), Fault("slowdown", (), 0.3, 50))
    straggler, slowdown = judged(faults=faults, steps=100, ranks=8)
    assert verdicts([straggler, slowdown]) == [("straggler", [3]), ("slowdown", [])]
    assert slowdown.started_at.seconds > straggler.detected_at.seconds
    assert slowdown.evidence["job_slowdown_ratio"] == pytest.approx(0.3, abs=0.05)
