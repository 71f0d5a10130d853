"""Steps, late hosts and hangs of simulated CUDA jobs that do not use DDP, or that replay graphs."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from benchmarks.accuracy import scenarios
from rankwatch.v1.measures_pb2 import Measure
from stream_processors.simulator import Fault, run, runs, simulate, watch
from stream_processors.simulator.scenario import FaultKind
from tests.stream_processors.engine.detectors.test_device_times import (
    CUDA,
    LAYOUTS,
    elapsed,
    keep_rows,
    watched,
)
from tests.stream_processors.engine.detectors.test_verdicts import slow, with_samples
from tests.stream_processors.engine.feeding import feed, incidents, job_summaries, records, verdicts

LONE_STAGES = {"layout": "pipeline", "ranks": 4, "group_size": 1}


def gpus(utilization, traffic):
    return {
        Measure.MEASURE_GPU_UTILIZATION_RATIO: utilization,
        Measure.MEASURE_GPU_MEMORY_UTILIZATION_RATIO: traffic,
        Measure.MEASURE_CPU_USED_RATIO: 1.0,
    }


def stalled(seconds=45, samples=None, change=iter, **job):
    """Return the results of a job that is watched for so long after its 20th step."""
    job.setdefault("faults", slow(3, kind="stuck_gpu", onset=20))
    with mock.patch.object(runs, "_HUNG_S", seconds):
        batches = change(simulate(replace(CUDA, steps=25, **job)))
        return feed(with_samples(batches, samples) if samples else batches)


def without_queues(batches):
    """As from an agent that reads only NCCL's calls."""
    for batch in batches:
        for name in ("completed", "awaited_peer", "device_queue"):
            batch.progress.ClearField(name)
        yield batch


def test_learning_what_has_completed_does_not_put_a_hang_off():
    def known_late(batches):
        batches = list(batches)
        for batch in batches:
            if batch.end_ns < batches[-1].end_ns - 40e9:
                batch.progress.completed = np.full(len(batch.progress.completed) // 8, -1).tobytes()
            yield batch

    [usual], [late] = (incidents(stalled(change=each)) for each in (iter, known_late))
    assert (late.kind, late.started_at) == ("hang", usual.started_at)


@pytest.mark.parametrize("job", [*LAYOUTS.values(), LONE_STAGES, {"graph_from": 0}])
def test_the_step_time_is_right_within_twelve_steps(job):
    job = run(replace(CUDA, steps=12, **job))
    summary = job_summaries(feed(job.batches()))[-1]
    assert summary.state == "healthy"
    assert summary.step_time_s == pytest.approx(np.diff(job.step_starts).mean(), rel=0.05)


def test_thinned_rows_have_no_pattern_so_backward_passes_give_the_steps():
    job = run(replace(CUDA, layout="tensor", group_size=8, layers=60, steps=40))
    kept = np.random.default_rng(0).random(10_000) < 0.5
    # The gradient norm has a group of its own, which is too quiet to be thinned.
    batches = keep_rows(job.batches(), lambda rows, _: kept[rows["seq"]] | (rows["size_bytes"] == 4e6))
    summary = job_summaries(feed(batches))[-1]
    assert summary.step_time_s == pytest.approx(np.diff(job.step_starts).mean(), rel=0.05)


@pytest.mark.parametrize("rank", range(4))
def test_sends_and_receives_name_the_late_host_of_a_stage_with_no_replica(rank):
    job = replace(CUDA, steps=60, faults=slow(rank, kind="slow_host", size=0.8, onset=35), **LONE_STAGES)
    # The agents come in mid-step, and the rows have no numbers.
    batches = list(simulate(replace(job, ranks_per_node=1)))
    batches = [batch for batch in batches if batch.sequence >= 3 + int(batch.node[-1])]
    for batch in batches:
        batch.operations.seq = np.where(
            np.frombuffer(batch.operations.peer, np.int32) >= 0,
            -1,
            np.frombuffer(batch.operations.seq, np.int64),
        ).tobytes()
    results = feed(batches)
    assert verdicts(incidents(results)) == [("straggler", [rank])]
    assert any("a stage with no peer" in warning for warning in job_summaries(results)[-1].warnings)


def test_they_also_name_a_late_host_in_the_last_stage_of_a_pipeline_with_replicas():
    faults = slow(2, kind="slow_host", size=0.8, onset=25)
    assert verdicts(incidents(watched(steps=50, stages=2, faults=faults, **LONE_STAGES))) == [
        ("straggler", [2])
    ]


@pytest.mark.parametrize("sync", ["step", "loss", "logger"])
@pytest.mark.parametrize("rank", [0, 2])
def test_sends_and_receives_blame_no_other_stage_for_a_slow_gpu(sync, rank):
    assert not records(
        watched(steps=45, host_sync=sync, faults=slow(rank, size=0.5, onset=25), **LONE_STAGES)
    )


def test_a_job_that_moves_to_graphs_goes_on_stepping_and_its_late_host_is_named():
    results = watched(step_s=2, steps=130, graph_from=15, faults=slow(3, kind="slow_host", onset=115))
    assert verdicts(incidents(results)) == [("straggler", [3])]
    summary = job_summaries(results)[100]
    assert (summary.state, summary.step_time_s) == ("healthy", pytest.approx(2.2, rel=0.05))
    assert "nothing inside a graph is seen" in summary.warnings[0]


def test_a_server_whose_graphs_take_longer_under_load_has_no_slowdown():
    assert not records(
        watched(step_s=0.04, steps=800, graph_from=0, faults=slow(kind="slowdown", size=0.5, onset=150))
    )


@pytest.mark.parametrize(("utilization", "found"), [(0.05, []), (0.95, [("slowdown", [])])])
def test_longer_gaps_between_graphs_are_a_slowdown_only_on_busy_gpus(utilization, found):
    job = replace(CUDA, steps=90, graph_from=0, faults=slow(kind="slowdown", size=0.5, onset=20))
    results = feed(with_samples(simulate(job), lambda rank: gpus(utilization, 0.4)))
    assert verdicts(incidents(results)) == found
    assert job_summaries(results)[-1].replays_graphs


@pytest.mark.parametrize("layout", ["ddp", "fsdp and tensor", "expert", "pipeline and tensor"])
@pytest.mark.parametrize(("device_times", "ranks"), [("off", []), ("always", [3])])
def test_a_stuck_gpu_is_a_hang_and_device_times_name_it(layout, device_times, ranks):
    results = stalled(25, lambda rank: gpus(1, 0.5), device_times=device_times, **LAYOUTS[layout])
    assert {(record.kind, *record.ranks) for record in records(results)} == {("hang", *ranks)}
    found = incidents(results)[0]
    assert found.cause == ("gpu_stuck" if ranks else "unknown")
    assert ("never started" in found.summary) if ranks else ("--device-timing" in found.advice[0])


def test_a_rank_that_has_not_said_what_has_completed_is_not_taken_for_stuck():
    def only_the_first_node_knows(batches):
        for batch in batches:
            if not batch.node.endswith("0"):
                batch.progress.ClearField("completed")
                batch.progress.ClearField("device_queue")
            yield batch

    results = stalled(200, change=only_the_first_node_knows, device_times="always", ranks_per_node=1)
    assert {(record.kind, *record.ranks) for record in records(results)} == {("hang",)}


def test_nor_is_it_taken_for_absent_while_it_waits_in_another_group():
    def the_second_node_does_not_know(batches):
        for batch in batches:
            if batch.node.endswith("1"):
                batch.progress.ClearField("completed")
                batch.progress.ClearField("device_queue")
            yield batch

    job = {"ranks": 8, "ranks_per_node": 1, "layers": 2, "group_size": 2, "tensor_groups": True}
    faults = slow(0, kind="hang", onset=20)
    results = stalled(200, change=the_second_node_does_not_know, host_sync="loss", faults=faults, **job)
    assert verdicts(incidents(results)) == [("hang", [0])]


def test_device_times_that_come_late_do_not_put_a_hang_off():
    def repeated_at_the_end(batches):
        batches = list(batches)
        last_rows = next(batch for batch in reversed(batches) if batch.operations.seq)
        batches[-20].operations.CopyFrom(last_rows.operations)
        return batches

    job = {"device_times": "always", "ranks": 4}
    [usual], [late] = (incidents(stalled(30, change=each, **job)) for each in (iter, repeated_at_the_end))
    assert late.started_at == usual.started_at


def test_a_stuck_gpu_whose_host_waits_for_it_with_nothing_queued_is_told_from_a_checkpoint():
    job = {"layout": "fsdp", "faults": slow(3, kind="hang", onset=20)}
    assert not records(stalled(samples=lambda rank: gpus(rank != 3, 0), **job))
    (found,) = incidents(stalled(samples=lambda rank: gpus(1, 0), **job))
    assert (found.kind, found.cause, list(found.ranks)) == ("hang", "gpu_stuck", [3])


def test_without_queues_hosts_that_all_stop_at_one_call_hang_only_if_the_job_trains():
    (found,) = incidents(stalled(200, change=without_queues, layout="fsdp"))
    assert (found.kind, list(found.ranks)) == ("hang", [])
    assert elapsed(found.detected_at.ToNanoseconds()) > 180


@pytest.mark.parametrize(
    ("samples", "found"), [(gpus(1, 0), [("hang", [])]), (gpus(0, 0), []), (gpus(1, 0.4), [])]
)
def test_graphs_that_stop_are_a_hang_only_if_every_gpu_spins(samples, found):
    results = stalled(
        samples=lambda rank: samples, graph_from=0, faults=(Fault("stuck_gpu", (3,), onset=20),)
    )
    assert verdicts(incidents(results)) == found


@pytest.mark.parametrize("layout", ["ddp", "tensor", "expert"])
@pytest.mark.parametrize("kind", ["slow_host", "slow_gpu"])
def test_a_rank_that_alone_waits_for_its_loss_is_not_named_for_anothers_fault(layout, kind):
    faults = slow(3, kind=kind, size=0.5, onset=25)
    results = watched(layout=layout, ranks=8, group_size=2, steps=50, host_sync="logger", faults=faults)
    assert {rank for record in records(results) for rank in record.ranks} <= {3}


def test_a_last_stage_is_not_named_beside_a_late_host_of_its_pipeline():
    job = scenarios.host_only(200_030, FaultKind.SLOW_HOST)
    assert (job.layout, job.host_sync) == ("pipeline", "loss")
    assert {rank for record in records(watch(run(job))) for rank in record.ranks} == {*job.faults[0].ranks}
