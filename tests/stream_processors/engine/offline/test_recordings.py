"""Clocks and memory, through the offline entry."""

from dataclasses import replace

import numpy as np
import pytest

from rankwatch.v1.events_pb2 import Timing
from stream_processors.engine.offline.recording import MemoryTable, Recording
from stream_processors.engine.offline.run import evaluate_recording
from stream_processors.simulator import Fault, Scenario, run
from tests.stream_processors.engine.feeding import verdicts

GB = 1e9


def true_offsets(job):
    nodes = np.arange(len(job.clocks.offset_s))
    return job.clocks.error_s(nodes, job.seconds) - job.clocks.error_s(0, job.seconds)


def with_rows(job, **columns):
    return replace(job.recording, operations=replace(job.recording.operations, **columns))


@pytest.mark.parametrize("layout", ["data", "pipeline"])
@pytest.mark.parametrize("offset_s", [5, 10_000])
def test_offsets_and_drift_are_recovered_within_the_bound(layout, offset_s):
    job = run(Scenario(layout=layout, ranks=32, steps=40, clock_offset_s=offset_s, clock_drift_ppm=100))
    clocks = evaluate_recording(job.recording).clocks
    # The recording ends with its last batch, up to a second after its last step.
    for clock, truth, drift in zip(
        clocks, true_offsets(job), job.clocks.drift - job.clocks.drift[0], strict=True
    ):
        assert abs(clock.offset_s - truth) <= clock.error_s + abs(drift) * 1.0
        assert clock.error_s < 100e-6
        assert clock.drift_ppm == pytest.approx(drift * 1e6, abs=2)


@pytest.mark.parametrize("jump_s", [0.05, 3, -2])
def test_a_jump_starts_the_fit_again_and_blames_nobody(jump_s):
    job = run(Scenario(layout="data", ranks=16, steps=80, clock_drift_ppm=0))
    table = job.recording.operations
    jump = np.where((table.rank >= 8) & (table.step >= 50), round(jump_s * 1e9), 0)
    judgement = evaluate_recording(with_rows(job, start_ns=table.start_ns + jump, end_ns=table.end_ns + jump))
    assert judgement.clocks[1].offset_s == pytest.approx(true_offsets(job)[1] + jump_s, abs=100e-6)
    assert any("jumped" in warning for warning in judgement.warnings)
    assert judgement.anomalies == []


def test_enqueue_times_never_align_clocks():
    clocks = evaluate_recording(run(Scenario(ranks=16, steps=20, timing="enqueue")).recording).clocks
    assert not clocks[1].HasField("error_s")


@pytest.mark.parametrize(("per_node", "onset"), [(4, 0), (1, 30)])
def test_a_slow_host_is_named_on_clocks_that_nothing_bounds(per_node, onset):
    fault = Fault("slow_host", (5,), 0.4, onset)
    job = run(
        Scenario(timing="enqueue", steps=70, ranks_per_node=per_node, clock_offset_s=0.3, faults=(fault,))
    )
    judgement = evaluate_recording(job.recording)
    assert verdicts(judgement.anomalies) == [("straggler", [5])]
    assert any("Nothing bounds the clock" in warning for warning in judgement.warnings)


def test_collectives_that_are_numbered_wrongly_give_a_warning_and_no_verdict():
    job = run(Scenario(layout="data", steps=60, faults=(Fault("slow_gpu", (2,), 0.3, 20),)))
    table = job.recording.operations
    judgement = evaluate_recording(with_rows(job, seq=table.seq + (table.rank == 5)))
    assert judgement.unmatched_groups == ["0"]
    assert all(record.kind != "straggler" for record in judgement.anomalies)


def test_kinds_of_timing_are_never_mixed():
    scenario = Scenario(steps=60, faults=(Fault("slow_gpu", (2,), 0.3, 20),))
    device, host = (run(replace(scenario, timing=timing)) for timing in ("device", "enqueue"))
    both = {
        name: np.concatenate([column, vars(host.recording.operations)[name]])
        for name, column in vars(device.recording.operations).items()
        if name != "groups"
    }
    assert set(both["timing"]) == {Timing.TIMING_DEVICE, Timing.TIMING_ENQUEUE}
    found = evaluate_recording(with_rows(device, **both)).anomalies
    assert verdicts(found) == [("straggler", [2])]
    assert found[0].evidence["timing"] == "device"


def memory(used, allocated=None, *, every_s=1.0, seconds=1800):
    t = np.arange(0, seconds, every_s)
    unknown = np.full(len(t), np.nan)
    table = MemoryTable(
        np.zeros(len(t), int),
        (t * 1e9).astype(np.int64),
        used(t) + 0 * t,
        np.full(len(t), 80 * GB),
        allocated(t) + 0 * t if allocated else unknown,
    )
    return evaluate_recording(Recording("job", memory=table)).anomalies


def leak(t):
    return 20 * GB + 10e6 * np.maximum(t - 300, 0)


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param(lambda t: np.minimum(t / 180, 1) * 40 * GB + 1e6, id="warm-up"),
        pytest.param(lambda t: 40 * GB * -np.expm1(-t / 150) + 1e6, id="levelling off"),
        pytest.param(lambda t: np.minimum(t / 300, 1) * 38 * GB + 2 * GB, id="long warm-up"),
        pytest.param(lambda t: 20 * GB + 10 * GB * (t > 600), id="one step up"),
        pytest.param(lambda t: 20 * GB + t % 45 * 0.2 * GB, id="sawtooth"),
        pytest.param(lambda t: 20 * GB + t % 240 * 0.1 * GB, id="slow sawtooth"),
        pytest.param(lambda t: np.where(t < 40, 1e6, 72 * GB), id="a pool reserved at start"),
    ],
)
def test_normal_shapes_are_not_growth(shape):
    assert memory(shape) == []


@pytest.mark.parametrize(
    ("allocated", "cause"),
    [
        (lambda t: leak(t) - GB, "leak"),
        (lambda t: 15 * GB, "fragmentation"),
        (lambda t: GB + (leak(t) - 20 * GB) / 20, "fragmentation"),
        (None, "unknown"),
    ],
)
def test_growth_has_its_cause_rate_and_time_to_run_out(allocated, cause):
    (found,) = memory(leak, allocated)
    assert (found.kind, found.pool, found.cause) == ("memory_growth", "gpu", cause)
    assert found.evidence["bytes_per_s"] == pytest.approx(10e6, rel=0.02)
    assert found.evidence["seconds_to_oom"] == pytest.approx((80 * GB - leak(1800)) / 10e6, rel=0.02)
    assert ("expandable_segments" in found.advice[0]) == (cause == "fragmentation")


def test_time_to_run_out_is_judged_by_the_peaks():
    (found,) = memory(lambda t: leak(t) + 30 * GB * (t % 5 == 0))
    assert found.evidence["seconds_to_oom"] == pytest.approx((50 * GB - leak(1800)) / 10e6, rel=0.05)
    assert found.severity == "critical"


def test_a_leak_that_takes_days_is_found_in_hours():
    (found,) = memory(lambda t: 40 * GB + 100e3 * t, every_s=60, seconds=10 * 3600)
    assert found.evidence["bytes_per_s"] == pytest.approx(100e3, rel=0.02)
    assert found.severity == "warning"


def test_a_leak_that_returns_after_running_out_is_no_sawtooth():
    (found,) = memory(lambda t: 20 * GB + 40e6 * (t % 1400), seconds=2500)
    assert found.state == "open"


def test_growth_that_stops_is_resolved():
    (found,) = memory(lambda t: leak(np.minimum(t, 900)))
    assert (found.state, found.reason) == ("resolved", "recovered")
