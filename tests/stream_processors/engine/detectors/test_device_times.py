"""Device times beside enqueue times, in looks or all the time, on simulated CUDA jobs."""

import functools
import re
import shlex
from dataclasses import replace

import numpy as np
import pytest

from rankwatch._internal.model.batches import key_of, validate
from rankwatch._internal.model.columns import pack, unpack
from rankwatch.v1.events_pb2 import Operations, Timing
from rankwatch.v1.measures_pb2 import Measure
from stream_processors.engine import Engine
from stream_processors.engine.support.arrays import select
from stream_processors.simulator import Fault, Scenario, run, simulate, watch
from stream_processors.simulator.timing_windows import TimingWindows
from tests.stream_processors.engine.detectors.test_verdicts import slow, with_samples
from tests.stream_processors.engine.feeding import feed, incidents, job_summaries, records, utc_ns, verdicts

LAYOUTS = {
    "ddp": {"layout": "ddp"},
    "buckets with no marks": {"layout": "ddp", "layers": 40, "marks": False},
    "fsdp": {"layout": "fsdp", "layers": 40},
    "fsdp and tensor": {"layout": "fsdp", "layers": 12, "tensor_groups": True},
    "ddp and tensor": {"layout": "ddp", "layers": 12, "tensor_groups": True},
    "tensor": {"layout": "tensor", "group_size": 8},
    "expert": {"layout": "expert", "group_size": 4},
    "pipeline and tensor": {"layout": "pipeline", "stages": 2},
}
CUDA = Scenario(timing="enqueue", step_s=0.5)


def watched(**changes):
    return watch(run(replace(CUDA, **changes)))


def with_looks(*spans, **changes):
    windows = TimingWindows(CUDA.start_utc_s)
    windows.spans = list(spans)
    return list(run(replace(CUDA, **changes)).batches(windows=windows))


def elapsed(time_ns):
    return time_ns / 1e9 - CUDA.start_utc_s


def keep_rows(batches, chosen):
    """Keep the rows for which `chosen(rows, is_device_time)` is true."""
    for batch in batches:
        rows = unpack(batch.operations)
        timed = np.array(
            [membership.timing != Timing.TIMING_ENQUEUE for membership in batch.layout.memberships]
        )
        batch.operations.CopyFrom(pack(Operations, **select(rows, chosen(rows, timed[rows["membership"]]))))
        yield batch


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_first_look_names_a_gpu_that_was_slow_from_the_start(layout):
    job = {"device_times": "looks", "steps": 55, **LAYOUTS[layout]}
    results = watched(faults=slow(5, size=0.2, onset=0), **job)
    assert {(record.kind, record.cause, *record.ranks) for record in records(results)} == {
        ("straggler", "gpu_slow", 5)
    }


@pytest.mark.parametrize("layout", ["buckets with no marks", "fsdp", "fsdp and tensor"])
def test_a_gpu_a_few_percent_slower_is_not_named_though_its_peers_wait_in_every_layer(layout):
    faults = (Fault("slow_gpu", (5,), 0.025), Fault("slowdown", (), 0.12, 30))
    assert not records(
        watched(device_times="always", steps=55, noise=0.003, faults=faults, **LAYOUTS[layout])
    )


@pytest.mark.parametrize(
    "job",
    [
        LAYOUTS["ddp"],
        LAYOUTS["fsdp and tensor"],
        {"layout": "pipeline", "ranks": 6, "stages": 6, "group_size": 1},
    ],
)
def test_with_timing_always_on_a_gpu_a_tenth_slower_is_named_within_twenty_steps(job):
    job = run(
        replace(CUDA, device_times="always", step_s=1, steps=45, faults=slow(4, size=0.1, onset=25), **job)
    )
    assert verdicts(incidents(watch(job))) == [("straggler", [4])]


def test_device_times_alone_give_the_steps_and_the_verdict():
    job = replace(CUDA, device_times="always", steps=60, faults=slow(2))
    results = feed(keep_rows(simulate(job), lambda rows, timed: timed))
    assert verdicts(incidents(results)) == [("straggler", [2])]
    assert job_summaries(results)[6].step_time_s == pytest.approx(np.diff(run(job).step_starts)[5], rel=0.05)


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "tensor"])
def test_a_slow_host_is_one_incident_and_is_not_called_a_slow_gpu(layout):
    (found,) = incidents(
        watched(layout=layout, device_times="always", steps=55, faults=slow(5, kind="slow_host"))
    )
    assert (list(found.ranks), found.cause) == ([5], "unknown")
    assert "data loader" in found.advice[0]


def test_a_host_that_is_late_because_it_waits_for_its_slow_gpu_is_set_right_by_a_look():
    results = feed(with_looks((30, 45), steps=70, host_sync="loss", faults=slow(5, size=0.6, onset=20)))
    host, gpu = incidents(results)
    assert (host.reason, gpu.state, gpu.cause, list(gpu.ranks)) == ("superseded", "open", "gpu_slow", [5])


@functools.cache
def slowed_and_mended():
    return with_looks(
        (8, 20), (62, 74), layout="fsdp", steps=215, faults=slow(5, size=0.3, onset=45, until=180)
    )


def test_a_slowdown_gives_way_to_a_verdict_that_outlives_the_look_until_the_job_recovers():
    batches = slowed_and_mended()
    validate(batches[70])
    results = feed(batches)
    slowdown, straggler = incidents(results)
    assert (slowdown.kind, slowdown.reason) == ("slowdown", "superseded")
    assert (list(straggler.ranks), straggler.reason) == ([5], "recovered")
    assert elapsed(straggler.resolved_at.ToNanoseconds()) > 115
    assert straggler.evidence["timing"] == "device_duration"
    assert straggler.evidence["job_slowdown_ratio"] == pytest.approx(0.27, abs=0.05)


def test_a_look_changes_neither_the_steps_nor_their_time():
    job = {"layout": "fsdp", "steps": 70}
    looked_at, plain = (job_summaries(feed(with_looks(*spans, **job))) for spans in ([(8, 20)], []))
    assert [(s.steps, s.step_time_s) for s in looked_at] == [(s.steps, s.step_time_s) for s in plain]
    assert [looked_at[at].timing for at in (2, 8, -1)] == ["enqueue", "device_duration", "enqueue"]


@pytest.mark.parametrize("moment_s", [70, 110])
def test_a_verdict_from_a_look_survives_a_checkpoint(moment_s):
    batches = slowed_and_mended()
    before = [batch for batch in batches if elapsed(utc_ns(batch)) < moment_s]
    key, engine, successor = key_of(batches[0]), Engine(), Engine()
    results = feed(before, engine, finish=False)
    successor.restore(key, engine.checkpoint(key))
    results += feed([batch for batch in batches if utc_ns(batch) >= engine.replay_from_ns(key)], successor)
    assert [(record.id, record.reason, record.resolved_at) for record in incidents(results)] == [
        (record.id, record.reason, record.resolved_at) for record in incidents(feed(batches))
    ]


def test_steps_that_become_longer_after_a_look_has_ended_do_not_bring_it_back():
    results = feed(with_looks((20, 40), step_s=3.2, steps=50, faults=slow(kind="slowdown", size=3, onset=16)))
    assert job_summaries(results)[-1].timing == "enqueue"


def test_a_later_look_clears_the_rank_though_the_job_is_as_slow_as_before():
    faults = (Fault("slow_gpu", (5,), 0.3, 0, 50), Fault("slowdown", (), 0.3, 50))
    (found,) = incidents(feed(with_looks((5, 20), (50, 65), steps=110, faults=faults)))
    assert (list(found.ranks), found.reason) == ([5], "recovered")
    assert elapsed(found.resolved_at.ToNanoseconds()) > 55


def test_a_rise_too_small_for_a_slowdown_still_gets_a_look():
    job = {"layout": "pipeline", "ranks": 4, "group_size": 1, "device_times": "looks", "steps": 135}
    results = watched(faults=slow(1, size=0.2, onset=80), **job)
    assert verdicts(incidents(results)) == [("straggler", [1])]
    assert not job_summaries(results)[-1].slower_since_utc_ns


def test_with_no_look_the_job_says_that_it_has_become_slower():
    results = watched(layout="pipeline", ranks=4, group_size=1, steps=75, faults=slow(1, size=0.2, onset=35))
    assert not records(results)
    summaries = job_summaries(results)
    assert re.match(r"Steps have become \d+% longer.* rankwatch device-timing ", summaries[-1].warnings[0])
    assert not any("longer" in warning for warning in summaries[5].warnings)


def test_that_warning_gives_no_command_that_a_look_has_already_carried_out():
    results = feed(with_looks((30, 50), steps=130, faults=slow(kind="slowdown", size=0.1, onset=35)))
    warning = job_summaries(results)[-1].warnings[0]
    assert "longer" in warning and "show no rank that stands out" in warning


def test_a_slow_link_is_a_network_fault_that_outlives_the_look():
    job = {"layout": "pipeline", "stages": 2, "ranks_per_node": 2, "steps": 125}
    _, found = incidents(
        feed(with_looks((5, 22), (40, 70), faults=slow(5, kind="slow_link", size=8, onset=40), **job))
    )
    assert (found.kind, list(found.nodes), found.state) == ("network_fault", ["sim-0002"], "open")


@pytest.mark.parametrize(("every", "named"), [(3, [5]), (31, None)])
def test_sampled_device_times_add_to_the_full_feed(every, named):
    job = replace(CUDA, layout="tensor", group_size=8, layers=10, device_times="always", steps=70)
    batches = list(simulate(replace(job, faults=slow(5, size=0.3))))
    for membership in (
        membership
        for batch in batches
        for membership in batch.layout.memberships
        if membership.source == "probe"
    ):
        membership.source = "inspector"
    results = feed(keep_rows(batches, lambda rows, timed: ~timed | (rows["seq"] % every == 0)))
    assert job_summaries(results)[-1].step_time_s == pytest.approx(0.5 * 1.39, rel=0.05)
    assert {rank for record in records(results) for rank in record.ranks} in ({5}, set(named or ()))
    # Such rows start on the GPU, so they cannot show a late host.
    assert not any("host_lateness_s" in record.evidence.fields for record in records(results))


def test_a_slow_gpu_on_a_node_with_no_agent_gets_no_other_blamed():
    job = {"ranks": 16, "ranks_per_node": 4, "uncovered_nodes": (1,), **LAYOUTS["fsdp and tensor"]}
    assert not records(watched(device_times="always", steps=50, faults=slow(5, size=0.4), **job))


def test_without_device_times_a_slowdown_gives_the_command_and_leads():
    def samples(rank):
        return {
            Measure.MEASURE_GPU_SM_ACTIVE_RATIO: 0.9 if rank == 5 else 0.68 + rank / 200,
            Measure.MEASURE_NIC_ERRORS_PER_S: 3.0 * (rank < 4),
        }

    job = replace(CUDA, name="a b; $(c)", ranks_per_node=4, steps=75, faults=slow(5, size=0.4, onset=20))
    (found,) = incidents(feed(with_samples(simulate(job), samples)))
    assert (found.kind, found.cause, list(found.ranks), found.evidence["lead_rank"]) == (
        "slowdown",
        "unknown",
        [],
        5,
    )
    assert shlex.split(found.advice[0].partition(": ")[2]) == ["rankwatch", "device-timing", job.name]
    assert "rank 5 on sim-0001" in found.advice[1]
    assert "sim-0000: 3.0 errors" in found.advice[2]


def test_a_busy_stage_at_its_power_cap_is_not_compared_with_idle_stages():
    def samples(rank):
        return {
            Measure.MEASURE_GPU_THROTTLE_REASONS: 0x4,
            Measure.MEASURE_GPU_SM_CLOCK_HZ: 1.6e9 if rank >= 6 else 1.9e9,
        }

    job = replace(CUDA, layout="pipeline", group_size=1, steps=55, faults=slow(kind="slowdown", size=0.1))
    assert not records(feed(with_samples(simulate(job), samples)))


@pytest.mark.parametrize(("onset", "steps"), [(0, 40), (20, 85)])
def test_a_slow_gpu_that_is_not_timed_is_not_cleared_by_the_times_of_the_others(onset, steps):
    faults = slow(5, size=0.4, onset=onset)
    batches = list(
        simulate(replace(CUDA, ranks_per_node=4, device_times="always", steps=steps, faults=faults))
    )
    list(keep_rows([each for each in batches if each.node.endswith("1")], lambda rows, timed: ~timed))
    results = feed(batches)
    assert "no device times for ranks 4" in job_summaries(results)[-1].warnings[1]
    for found in incidents(results):
        assert found.advice[0].startswith("Device times are missing for ranks 4")
    assert verdicts(incidents(results)) == [("slowdown", [])] * bool(onset)


def test_a_port_that_is_down_is_a_lead_for_a_slowdown():
    job = replace(CUDA, ranks_per_node=4, steps=75, faults=slow(5, size=0.4, onset=20))
    rates = with_samples(
        simulate(job), lambda rank: {Measure.MEASURE_NIC_LINK_BYTES_PER_S: 350e9 if rank < 4 else 400e9}
    )
    (found,) = incidents(feed(rates))
    assert "are up carry 2,800 Gb/s, against 3,200 elsewhere" in found.advice[1]
