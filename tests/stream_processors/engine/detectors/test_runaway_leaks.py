"""Fast growth is a leak while the job keeps stepping, and loading while it does not."""

from dataclasses import replace

import numpy as np
import pytest

from rankwatch._internal.model.batches import FORMAT_VERSION, key_of
from rankwatch._internal.model.columns import pack_rows
from rankwatch.v1 import events_pb2 as events
from rankwatch.v1 import measures_pb2 as m
from stream_processors.engine import Engine
from stream_processors.engine.offline.recording import MemoryTable
from stream_processors.engine.offline.run import evaluate_recording
from stream_processors.engine.support import state_codec
from stream_processors.simulator import Scenario, run
from tests.stream_processors.engine.feeding import feed, incidents

GB, SECOND, START_S = 1e9, 10**9, 1_767_225_603
POOLS = {
    "gpu": (m.MEASURE_GPU_MEMORY_BYTES, m.MEASURE_GPU_MEMORY_LIMIT_BYTES),
    "host": (m.MEASURE_HOST_MEMORY_BYTES, m.MEASURE_HOST_MEMORY_LIMIT_BYTES),
    "shared_memory": (m.MEASURE_SHARED_MEMORY_BYTES, m.MEASURE_SHARED_MEMORY_LIMIT_BYTES),
    "cgroup": (m.MEASURE_CGROUP_MEMORY_BYTES, m.MEASURE_CGROUP_MEMORY_LIMIT_BYTES),
}


def one_process(used, *, trains=lambda t: True, pool="gpu", seconds=200):
    """The batches of a job with no collectives, whose only sign of work is its backward passes."""
    batches = []
    for t in range(seconds):
        batch = events.Batch(
            format_version=FORMAT_VERSION,
            node="gpu-01",
            stream_id=1,
            sequence=t,
            start_ns=t * SECOND,
            end_ns=(t + 1) * SECOND,
            clock=events.Clock(utc_offset_ns=START_S * SECOND),
            job=events.Job(id="job", name="job", world_size=1),
            process_samples=pack_rows(
                events.Samples, [(0, POOLS[pool][0], used(t)), (0, POOLS[pool][1], 80 * GB)]
            ),
            marks=pack_rows(events.Marks, [(0, events.MARK_BACKWARD, t * SECOND)] if trains(t) else []),
        )
        batch.layout.processes.add(rank=0, pid=7, incarnation=1, state=events.PROCESS_STATE_RUNNING)
        batches.append(batch)
    return batches


def ramp(base_gb, gb_per_s, first_s=0, last_s=np.inf):
    return lambda t: (base_gb + gb_per_s * (np.clip(t, first_s, last_s) - first_s)) * GB


def age_s(record):
    return record.detected_at.seconds - START_S


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("gb_per_s", [0.12, 0.6])
def test_a_steady_job_that_leaks_many_times_its_size_is_reported_in_about_a_minute(pool, gb_per_s):
    (found,) = incidents(feed(one_process(ramp(0.5, gb_per_s, 60), pool=pool, seconds=180)))
    assert (found.kind, found.pool, found.state, found.severity) == (
        "memory_growth",
        pool,
        "open",
        "critical",
    )
    assert found.evidence["bytes_per_s"] == pytest.approx(gb_per_s * GB, rel=0.02)
    assert age_s(found) <= 60 + 70


@pytest.mark.parametrize("step_s", [3, 7, 20])
def test_a_leak_that_comes_with_long_steps_is_reported(step_s):
    used = ramp(0.5, 0.12, 100)
    batches = one_process(lambda t: used(t - t % step_s), trains=lambda t: t % step_s == 0, seconds=260)
    (found,) = incidents(feed(batches))
    assert found.evidence["bytes_per_s"] == pytest.approx(0.12 * GB, rel=0.2)


@pytest.mark.parametrize(
    ("pool", "base_gb", "gb_per_s", "within_s"),
    [("gpu", 3, 0.12, 75), ("gpu", 50, 0.15, 75), ("host", 40, 0.2, 75), ("gpu", 40, 0.1, 115)],
)
def test_a_runaway_from_the_first_step_is_reported_before_it_runs_out(pool, base_gb, gb_per_s, within_s):
    batches = one_process(ramp(base_gb, gb_per_s, 20), trains=lambda t: t >= 20, pool=pool, seconds=180)
    (found,) = incidents(feed(batches))
    assert (found.pool, found.state, found.severity) == (pool, "open", "critical")
    assert age_s(found) <= 20 + within_s
    assert found.evidence["bytes_per_s"] == pytest.approx(gb_per_s * GB, rel=0.02)


def test_a_runaway_that_stops_is_resolved():
    (found,) = incidents(feed(one_process(ramp(0.5, 0.12, 0, 100), seconds=240)))
    assert (found.state, found.reason) == ("resolved", "recovered")


@pytest.mark.parametrize(
    "job",
    [
        pytest.param(
            {"used": ramp(0.5, 0.5, 60, 200), "trains": lambda t: t > 200}, id="a wait, then a load"
        ),
        pytest.param(
            {"used": ramp(2, 0.4, 60, 200), "trains": lambda t: not 60 < t < 200}, id="a load between steps"
        ),
        pytest.param({"used": lambda t: 1e6 + 72 * GB * (t > 40)}, id="a pool reserved at once"),
        pytest.param({"used": lambda t: GB - 70 * GB * np.expm1(-t / 100)}, id="a warm-up that levels off"),
        pytest.param(
            {"used": lambda t: GB - 70 * GB * np.expm1(-max(t - 66, 0) / 100), "trains": lambda t: t >= 66},
            id="the same after a wait",
        ),
        pytest.param({"used": ramp(20, 0.08, 0, 240)}, id="a straight warm-up with room to spare"),
        pytest.param({"used": ramp(1, 0.1, 0, 240), "pool": "host"}, id="a cache of the first epoch"),
        pytest.param({"used": lambda t: (0.5 + t % 45 * 0.5) * GB}, id="sawtooth"),
        pytest.param({"used": lambda t: (20 + t % 240 * 0.1) * GB}, id="slow sawtooth"),
    ],
)
def test_loading_warm_up_and_sawtooths_raise_nothing(job):
    assert incidents(feed(one_process(**job, seconds=600))) == []


@pytest.mark.parametrize(("first_s", "last_s", "kinds"), [(100, 240, ["memory_growth"]), (0, 140, [])])
def test_a_pattern_of_collectives_counts_as_steps_only_after_a_steady_spell(first_s, last_s, kinds):
    """Without one, it may be that of weights being broadcast."""
    recording = run(Scenario(ranks=2, steps=200, marks=False, memory_every_s=1)).recording
    table = recording.memory
    used = ramp(0.5, 0.5, first_s, last_s)((table.time_ns - table.time_ns.min()) / SECOND)
    memory = MemoryTable(table.rank, table.time_ns, used, table.total_bytes, used * np.nan)
    assert [found.kind for found in evaluate_recording(replace(recording, memory=memory)).anomalies] == kinds


@pytest.mark.parametrize(("at_s", "released"), [(90, False), (30, True)])
def test_a_runaway_is_found_after_a_checkpoint_of_this_release_or_the_first(at_s, released):
    batches, first, second = one_process(ramp(0.5, 0.12, 70), seconds=150), Engine(), Engine()
    feed(batches[:at_s], first, finish=False)
    saved = state_codec.decode(first.checkpoint(key_of(batches[0])))
    tracks = saved["detectors"]["memory"]["tracks"]
    # The first release must be able to take the job over, and refuses any other field.
    fields = {"filling", "low", "high", "steady", "climbing", "tooth", "fell", "horizon", "rate", "since"}
    assert [set(track) for track in tracks.values()] == [{*fields, "stopped"}]
    if released:
        saved["detectors"]["memory"] = {"tracks": tracks}
    second.restore(key_of(batches[0]), state_codec.encode(saved))
    (found,) = incidents(feed(batches[at_s - 5 :], second))
    assert age_s(found) <= 70 + 70


def test_a_lull_in_a_slow_start_is_no_steady_level():
    used = ramp(0.4, 0.002, first_s=35, last_s=110)
    assert incidents(feed(one_process(used, trains=lambda t: t >= 70, pool="host"))) == []
