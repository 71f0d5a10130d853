"""How memory incidents end, what sparse samples show, and when memory has no headroom."""

import numpy as np
import pytest

from rankwatch._internal.model.batches import key_of
from rankwatch._internal.model.columns import pack_rows
from rankwatch.v1 import events_pb2 as events
from rankwatch.v1 import measures_pb2 as m
from stream_processors.engine import Engine
from stream_processors.engine.offline.batching import Sending, to_batches
from stream_processors.engine.offline.recording import MemoryTable, Recording
from stream_processors.engine.offline.run import evaluate_recording
from stream_processors.simulator import Fault, Scenario, run
from tests.stream_processors.engine.detectors.test_runaway_leaks import GB, START_S, one_process, ramp
from tests.stream_processors.engine.dying import Fate, dying, results_of
from tests.stream_processors.engine.feeding import feed, incidents, records, utc_ns

NOTHING = 4e6


def log(*used, allocated=None, every_s=5, seconds=1800):
    """The readings of GPUs of 80 GB, one for each function of time."""
    t = np.arange(0, seconds, every_s, dtype=float)
    table = MemoryTable(
        np.repeat(np.arange(len(used)), len(t)),
        np.tile((t.astype(np.int64) + START_S) * 10**9, len(used)),
        np.concatenate([each(t) + 0 * t for each in used]),
        np.full(len(t) * len(used), 80 * GB),
        np.tile((allocated(t) if allocated else np.nan) + 0 * t, len(used)),
    )
    return Recording("job", memory=table)


def replayed(*used, **how):
    return evaluate_recording(log(*used, **how)).anomalies


def revisions(*used, **how):
    return records(feed(to_batches(log(*used, **how), Sending())))


def until(end_s, used):
    return lambda t: np.where(t < end_s, used(t), NOTHING)


def levels(*pairs):
    """Gigabytes from each time on."""
    times, gigabytes = np.array(pairs).T
    return lambda t: gigabytes[np.searchsorted(times, t, "right") - 1] * GB


def outcomes(found):
    return [(each.cause, each.severity, each.reason or each.state) for each in found]


def test_a_simulated_leak_that_stops_is_resolved_soon_under_its_cause():
    leak = Fault("leak", (1,), 50e6, onset=20, until=80)
    job = run(Scenario(layout="data", ranks=2, steps=200, step_s=5, memory_every_s=2, faults=(leak,)))
    *opened, last = records(feed(job.batches()))
    assert set(outcomes(opened)) == {("leak", "critical", "open")}
    assert outcomes([last]) == [("leak", "critical", "recovered")]
    assert last.resolved_at.seconds - job.scenario.start_utc_s - job.step_starts[80] <= 120


@pytest.mark.parametrize("cause", ["leak", "fragmentation"])
@pytest.mark.parametrize(
    ("gb_per_s", "stop_s", "every_s", "within_s"),
    [(0.1, 500, 2, 60), (0.02, 930, 2, 120), (0.02, 930, 60, 500), (0.0015, 3000, 20, 600)],
)
def test_growth_ends_once_and_keeps_its_cause(cause, gb_per_s, stop_s, every_s, within_s):
    used = ramp(20, gb_per_s, 300, stop_s)
    allocated = (lambda t: used(t) - GB) if cause == "leak" else (lambda _: 15 * GB)
    *opened, last = revisions(used, allocated=allocated, every_s=every_s, seconds=3 * stop_s)
    assert {(each.cause, each.state) for each in opened} == {(cause, "open")}
    assert (last.cause, last.reason) == (cause, "recovered")
    assert last.resolved_at.seconds - START_S - stop_s <= within_s


@pytest.mark.parametrize("tread_s", [20, 35, 50, 70, 85, 130, 200, 280, 400])
def test_stairs_with_long_treads_do_not_flap(tread_s):
    found = revisions(lambda t: (20 + t // tread_s) * GB, every_s=10, seconds=max(1000, 16 * tread_s))
    assert {each.state for each in found} == {"open"}


def test_growth_that_pauses_again_and_again_is_waited_for():
    found = revisions(
        lambda t: (20 + 0.05 * (t // 400 * 120 + np.maximum(t % 400 - 280, 0))) * GB, seconds=2400
    )
    assert [each.state for each in found].count("resolved") <= 1
    assert found[-1].state == "open"


@pytest.mark.parametrize("every_s", [2, 15, 60])
@pytest.mark.parametrize(("end_s", "reason"), [(1000, "job_ended"), (1485, "out_of_memory")])
def test_a_leak_whose_process_dies_has_not_recovered(every_s, end_s, reason):
    (found,) = replayed(until(end_s, ramp(20, 0.05, 300)), every_s=every_s, seconds=end_s + every_s + 1)
    assert (found.cause, found.reason) == ("unknown", reason)


def test_ranks_that_outlive_the_one_that_ran_out_have_not_recovered():
    (found,) = replayed(until(1485, ramp(20, 0.05, 300)), ramp(10, 0.04, 300, 1485))
    assert found.reason == "out_of_memory"


@pytest.mark.parametrize(("bytes_per_s", "reason"), [(1e8, "crashed"), (2.1e8, "out_of_memory")])
def test_a_crash_with_no_known_cause_ran_out_if_its_leak_was_near_the_limit(bytes_per_s, reason):
    job = {
        "faults": (Fault("leak", (3,), bytes_per_s, 40),),
        "steps": 100,
        "step_s": 3.0,
        "memory_every_s": 1,
    }
    batches, _ = dying({3: Fate(0, status=1)}, absent=(3,), **job)
    assert incidents(results_of(batches))[0].reason == reason


def test_memory_that_a_living_process_frees_is_a_recovery():
    (found,) = replayed(lambda t: np.where(t < 1000, ramp(20, 0.05, 300)(t), 0.6 * GB))
    assert found.reason == "recovered"


@pytest.mark.parametrize(("end_s", "reason"), [(150, "job_ended"), (205, "out_of_memory")])
def test_a_live_process_whose_memory_is_gone(end_s, reason):
    used = ramp(20, 0.4, 60)
    (found,) = incidents(feed(one_process(lambda t: used(t) * (t < end_s), seconds=300)))
    assert found.reason == reason
    assert found.resolved_at.seconds - START_S - end_s <= 12


@pytest.mark.parametrize(
    ("noise_gb", "tread_s", "within_s"), [(0, 1, 480), (0.1, 1, 600), (0, 120, 900), (2, 1, 2400)]
)
def test_a_leak_is_found_in_one_sample_a_minute(noise_gb, tread_s, within_s):
    random, leak = np.random.default_rng(0), ramp(20, 0.01, 1200)
    (found,) = replayed(
        lambda t: leak(t - t % tread_s) + random.uniform(0, noise_gb * GB, len(t)), every_s=60, seconds=4800
    )
    assert found.evidence["bytes_per_s"] == pytest.approx(0.01 * GB, rel=0.2)
    assert 0 < found.detected_at.seconds - START_S - 1200 <= within_s


def test_six_rising_samples_among_scattered_ones_are_no_leak():
    readings = np.random.default_rng(0).uniform(20, 40, 60)
    readings[40:46] = 22, 25, 28, 31, 34, 37
    assert replayed(lambda _: readings * GB, every_s=60, seconds=3600) == []


def test_floors_that_step_between_a_few_fixed_levels_are_no_leak():
    floors = [20] * 8 + [24, 20, 20, 24, 24, 20, 20, 24, 24, 24, 20, 24, 32, 20]
    readings = np.column_stack([floors, *np.full((3, len(floors)), 36)]).ravel()
    assert replayed(lambda _: readings * GB, every_s=15, seconds=60 * len(floors)) == []


JUMPS = levels((0, 72), (200, 75), (500, 77.4), (1710, 79.94))


@pytest.mark.parametrize("every_s", [2, 15, 60])
def test_jumps_to_the_limit_and_an_end_there(every_s):
    (found,) = replayed(until(1770, JUMPS), every_s=every_s, seconds=1801)
    assert outcomes([found]) == [("no_headroom", "warning", "out_of_memory")]
    assert found.summary == (
        "Rank 0 had no headroom: GPU memory peaked at 99.9% of 80 GB, with 60 MB left, "
        "and the process ended there."
    )


def test_a_full_gpu_that_keeps_working_may_hold_only_a_cache():
    found = revisions(until(3000, JUMPS), every_s=15, seconds=3100)
    assert list(dict.fromkeys(outcomes(found))) == [
        ("no_headroom", "warning", "open"),
        ("no_headroom", "info", "open"),
        ("no_headroom", "info", "job_ended"),
    ]
    assert "probe attach" in found[0].advice[0]


def test_peaks_that_come_now_and_then_are_one_incident_that_ends_with_them():
    found = revisions(lambda t: np.where((t % 300 == 200) & (t < 1000), 79.9, 60) * GB)
    assert [each.state for each in found].count("resolved") == 1
    assert outcomes(incidents(found)) == [("no_headroom", "warning", "recovered")]


def test_live_tensors_that_fill_the_gpu_stay_a_warning():
    (found,) = replayed(lambda _: 79.9 * GB, allocated=lambda t: np.where(t % 20, 50, 77) * GB)
    assert outcomes([found]) == [("no_headroom", "warning", "open")]
    assert found.evidence["allocated_bytes"] == pytest.approx(77 * GB)


def test_a_process_that_dies_as_it_fills_the_gpu():
    (found,) = replayed(until(100, levels((0, 0.5), (20, 40), (80, 79.9))), seconds=200)
    assert outcomes([found]) == [("no_headroom", "warning", "out_of_memory")]


@pytest.mark.parametrize(
    ("used", "allocated"),
    [
        pytest.param(levels((0, 0.001), (30, 55), (420, 79)), None, id="weights, compilation, a KV cache"),
        pytest.param(until(1500, levels((0, 0.001), (30, 79))), None, id="a pool, and a normal end"),
        pytest.param(levels((0, 79.5), (900, 79.6)), None, id="a pool that was there before"),
        pytest.param(levels((0, 79.5)), levels((0, 78)), id="a pool of tensors"),
        pytest.param(JUMPS, lambda t: np.where(t % 20, 30, 60) * GB, id="the allocator's cache"),
        pytest.param(levels((0, 60), (900, 77)), None, id="room to spare"),
    ],
)
def test_memory_that_is_held_on_purpose_raises_nothing(used, allocated):
    assert replayed(used, allocated=allocated, seconds=2400) == []


def test_a_leak_that_reaches_the_limit_stays_one_incident_until_its_process_dies():
    found = revisions(until(1800, ramp(20, 0.05, 300, 1498)), seconds=1900)
    assert list(dict.fromkeys(outcomes(found))) == [
        ("unknown", "critical", "open"),
        ("no_headroom", "warning", "open"),
        ("no_headroom", "warning", "out_of_memory"),
    ]
    assert len(incidents(found)) == 1


def test_a_container_at_its_limit():
    (found,) = incidents(feed(one_process(lambda _: 79.5 * GB, pool="cgroup", seconds=30)))
    assert (found.pool, found.cause, found.severity) == ("cgroup", "no_headroom", "warning")


def test_another_process_takes_the_rest_of_the_gpu():
    batches = one_process(lambda _: 0, seconds=150)
    for t, batch in enumerate(batches):
        gigabytes = {
            m.MEASURE_GPU_MEMORY_BYTES: 50,
            m.MEASURE_GPU_MEMORY_LIMIT_BYTES: 80,
            m.MEASURE_GPU_MEMORY_AVAILABLE_BYTES: 30 if t < 120 else 0.1,
        }
        rows = [(0, measure, amount * GB) for measure, amount in gigabytes.items()]
        batch.process_samples.CopyFrom(pack_rows(events.Samples, rows))
    (found,) = incidents(feed(batches))
    assert (found.cause, found.evidence["headroom_bytes"]) == ("no_headroom", pytest.approx(0.1 * GB))


@pytest.mark.parametrize("used", [until(1770, JUMPS), ramp(20, 0.02, 300, 1700)], ids=["headroom", "stop"])
def test_a_takeover_changes_no_record(used):
    batches = list(to_batches(log(used, seconds=1900), Sending()))
    key, first, second = key_of(batches[0]), Engine(), Engine()
    before = feed([each for each in batches if utc_ns(each) < (START_S + 1750) * 10**9], first, finish=False)
    second.restore(key, first.checkpoint(key))
    after = feed([each for each in batches if utc_ns(each) >= first.replay_from_ns(key)], second)
    assert records(before) and records(before + after) == records(feed(batches))
