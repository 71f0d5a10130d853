"""Incidents, delivery, restarts, silence and checkpoints."""

import random
from dataclasses import replace

import pytest

from rankwatch._internal.model.batches import key_of, validate
from rankwatch._internal.model.columns import pack
from rankwatch._internal.model.thresholds import ThresholdPolicy
from rankwatch.errors import FormatError
from rankwatch.v1.events_pb2 import Batch, Device, DeviceEvent, Layout, ProcessState, Samples
from stream_processors.engine import Engine
from stream_processors.simulator import Fault, Scenario, run, simulate
from tests.stream_processors.engine.feeding import (
    feed,
    incidents,
    job_summaries,
    judged,
    records,
    utc_ns,
    verdicts,
)

SECOND = 10**9
SLOW = Scenario(ranks=16, steps=90, faults=(Fault("slow_gpu", (11,), 0.3, 25, 60),))
STILL_SLOW = replace(SLOW, steps=45, faults=(Fault("slow_gpu", (11,), 0.3, 25),))
HUNG = Scenario(ranks=16, steps=40, faults=(Fault("hang", (11,), onset=30),))


def elapsed(time_ns):
    return time_ns / SECOND - SLOW.start_utc_s


def test_an_incident_that_flaps_keeps_its_id():
    flapping = replace(SLOW, steps=130, faults=(*SLOW.faults, Fault("slow_gpu", (11,), 0.3, 100)))
    found = records(feed(simulate(flapping)))
    assert len({record.id for record in found}) == 1
    assert [record.revision for record in found] == list(range(1, len(found) + 1))
    assert [record.reason for record in found if record.state == "resolved"] == ["recovered"]
    assert found[-1].state == "open"
    assert not found[-1].HasField("reason")


def test_repeats_and_reordering_within_the_lateness_change_nothing():
    batches = list(simulate(SLOW))
    chance = random.Random(1)
    arrivals = [(utc_ns(batch) + chance.randrange(2 * SECOND), n) for n, batch in enumerate(batches * 2)]
    engine = Engine()
    results = [r for at, n in sorted(arrivals) for r in engine.ingest(batches[n % len(batches)], at)]
    results += engine.finish()
    assert records(results) == records(feed(batches)) != []
    assert job_summaries(results)[-1].repeated_batches == len(batches)


def test_missing_batches_are_counted_and_blame_nobody():
    batches = [b for b in simulate(replace(SLOW, faults=())) if b.node == "sim-0000" or b.sequence % 7 != 3]
    results = feed(batches)
    assert records(results) == []
    assert job_summaries(results)[-1].missing_batches > 10


def test_a_node_cut_off_while_the_job_goes_on_is_a_gap_and_its_backlog_raises_nothing():
    batches = list(simulate(replace(SLOW, faults=(), steps=110)))

    def arrival(batch):
        cut_off = batch.node == "sim-0001" and 30 < elapsed(utc_ns(batch)) < 90
        return (SLOW.start_utc_s + 90) * SECOND if cut_off else utc_ns(batch)

    engine = Engine()
    results = [r for batch in sorted(batches, key=arrival) for r in engine.ingest(batch, arrival(batch))]
    assert records(results) == []
    gap = [summary for summary in job_summaries(results) if summary.state == "partial"]
    assert "No data comes from sim-0001." in gap[-1].warnings
    assert job_summaries(results)[-1].state == "healthy"
    assert job_summaries(results)[-1].late_batches > 40


@pytest.mark.parametrize("marks", [True, False])
def test_a_job_watched_only_in_windows_is_judged_in_them_and_is_not_hung_between(marks):
    job = Scenario(layout="tensor", ranks=16, step_s=0.3, steps=500, marks=marks)
    batches = list(simulate(replace(job, faults=(Fault("slow_gpu", (11,), 0.3, 250),))))
    for batch in batches:
        if batch.sequence % 40 >= 10:
            batch.partial = True
            for name in ("operations", "marks", "progress"):
                batch.ClearField(name)
    assert verdicts(incidents(feed(batches))) == [("straggler", [11])]


def test_a_node_with_a_wild_clock_does_not_move_event_time():
    engine, results = Engine(), []
    for batch in simulate(STILL_SLOW):
        received = utc_ns(batch)
        if batch.node == "sim-0001":
            batch.clock.utc_offset_ns += 86400 * SECOND
            batch.clock.ClearField("error_ns")
        results += engine.ingest(batch, received)
    assert verdicts(incidents(results)) == [("straggler", [11])]
    assert elapsed(records(results)[0].detected_at.ToNanoseconds()) < 60


def test_ends_seen_a_time_slice_late_do_not_move_the_clock():
    job = run(Scenario(layout="data", ranks=2, ranks_per_node=1, step_s=0.05, steps=400, clock_drift_ppm=0))
    table = job.recording.operations
    table.end_ns[(table.rank == 1) & (table.step % 100 < 70)] += 1_100_000
    clock = job_summaries(feed(job.batches()))[-1].clocks[1]
    assert clock.offset_s == pytest.approx(job.clocks.offset_s[1] - job.clocks.offset_s[0], abs=50e-6)


def hung_until(seconds, change):
    stall_s = run(HUNG).step_starts[30] + 1
    for batch in simulate(HUNG):
        since = elapsed(utc_ns(batch)) - stall_s
        if since < seconds and (since < 0 or batch.node == "sim-0000" or change(batch)):
            yield batch


def test_a_stopped_rank_is_a_hang_at_once_and_a_busy_one_may_be_saving_a_checkpoint():
    def stop(batch):
        batch.layout.processes[3].state = ProcessState.PROCESS_STATE_STOPPED
        return True

    (found,) = incidents(feed(hung_until(20, stop)))
    assert (found.kind, found.cause, list(found.ranks)) == ("hang", "process_stopped", [11])
    assert incidents(feed(hung_until(120, lambda batch: True))) == []


def test_a_victim_that_times_out_and_exits_does_not_become_the_culprit():
    exit_s = run(HUNG).step_starts[30] + 230

    def time_out(batch):
        if elapsed(utc_ns(batch)) > exit_s:
            batch.layout.processes[0].state = ProcessState.PROCESS_STATE_EXITED
        return True

    assert {tuple(record.ranks) for record in records(feed(hung_until(245, time_out)))} == {(11,)}


def test_a_node_that_falls_silent_as_its_peers_stall_is_unreachable():
    (found,) = incidents(feed(hung_until(20, lambda batch: False)))
    assert (found.kind, found.cause, list(found.nodes)) == ("hang", "node_unreachable", ["sim-0001"])


def test_silence_is_no_data_and_then_data_lost_but_never_a_hang():
    batches, engine = list(simulate(STILL_SLOW)), Engine()
    feed(batches, engine, finish=False)
    soon = engine.advance(utc_ns(batches[-1]) + 30 * SECOND)
    assert [summary.state for summary in job_summaries(soon)] == ["no_data"]
    later = engine.advance(utc_ns(batches[-1]) + 301 * SECOND)
    assert [(record.kind, record.reason) for record in incidents(soon + later)] == [
        ("straggler", "data_lost")
    ]
    assert engine.keys() == []


def test_a_restart_ends_incidents_and_the_new_attempt_is_judged_afresh():
    first = list(simulate(STILL_SLOW))
    again = replace(STILL_SLOW, start_utc_s=SLOW.start_utc_s + 70, faults=(Fault("slow_gpu", (2,), 0.3, 25),))
    second = list(simulate(again))
    for batch in second:
        batch.stream_id = 2
        for process in batch.layout.processes:
            process.incarnation = 2
    results = feed(first + second)
    found = [(list(record.ranks), record.reason) for record in incidents(results)]
    assert found == [([11], "job_ended"), ([2], "")]
    assert job_summaries(results)[-1].restarts == 1


def test_the_end_of_a_job_is_seen_though_no_batch_follows_it():
    batches, engine = list(run(STILL_SLOW).batches(ended=True)), Engine()
    results = feed(batches, engine, finish=False) + engine.advance(utc_ns(batches[-1]) + 4 * SECOND)
    assert incidents(results)[0].reason == "job_ended"
    assert job_summaries(results)[-1].state == "ended"


@pytest.mark.parametrize(("job", "at_s"), [(SLOW, 20), (SLOW, 34), (SLOW, 50), (SLOW, 85), (HUNG, 120)])
def test_a_checkpoint_and_a_replay_give_the_records_of_an_undisturbed_run(job, at_s):
    batches, engine = list(simulate(replace(job, memory_every_s=1))), Engine()
    key = key_of(batches[0])
    before = feed([batch for batch in batches if elapsed(utc_ns(batch)) < at_s], engine, finish=False)
    successor = Engine()
    successor.restore(key, engine.checkpoint(key))
    after = feed([batch for batch in batches if utc_ns(batch) >= engine.replay_from_ns(key)], successor)
    assert records(before + after) == records(feed(batches))


def test_a_damaged_or_newer_checkpoint_is_refused():
    batches, engine = list(simulate(Scenario(steps=10))), Engine()
    feed(batches, engine, finish=False)
    saved = engine.checkpoint(key_of(batches[0]))
    for data, message in (
        (saved[:-9], "damaged"),
        (saved[:4] + b"\x09" + saved[5:], "format 9"),
        (b"x", "not an"),
    ):
        with pytest.raises(FormatError, match=message):
            Engine().restore("job/x", data)


def test_a_job_that_cannot_be_judged_harms_no_other():
    failed = []
    engine = Engine(on_error=lambda key, error: failed.append(key))
    broken = list(simulate(Scenario(name="broken", steps=10)))
    broken[3].operations.seq = b"x"
    results = feed(sorted([*broken, *simulate(STILL_SLOW)], key=utc_ns), engine)
    assert failed == ["job/broken"]
    assert verdicts(incidents(results)) == [("straggler", [11])]


def test_thresholds_and_severities_apply_by_job():
    policy = ThresholdPolicy(
        overrides=(
            ("calm-*", {"straggler_excess_ratio": 0.5, "severity": {"slowdown": "off"}}),
            ("loud-*", {"severity": {"straggler": "critical"}}),
        )
    )
    job = {"steps": 70, "faults": (Fault("slow_gpu", (3,), 0.25, 25),)}
    assert judged(policy, name="calm-1", **job) == []
    assert [record.severity for record in judged(policy, name="loud-1", **job)] == ["critical"]
    assert [record.severity for record in judged(policy, name="other", **job)] == ["warning"]


def node_batch(second, *events, jobs=(), answers=True):
    batch = Batch(
        format_version=1,
        node="gpu-01",
        sequence=second,
        start_ns=(second - 1) * SECOND,
        end_ns=second * SECOND,
    )
    batch.layout.CopyFrom(Layout(devices=[Device(id="GPU-a", kind="gpu", index=3, jobs=jobs)]))
    batch.device_events.extend(
        DeviceEvent(time_ns=batch.end_ns, device_id="GPU-a", kind=k, code=c) for k, c in events
    )
    if answers:
        batch.device_samples.CopyFrom(pack(Samples, subject=[0], measure=[44], value=[60]))
    validate(batch)
    return batch


def test_each_xid_on_an_idle_gpu_is_counted_and_the_incident_ends_when_they_do():
    found = records(feed(node_batch(s, *[("xid", 48)] * (s in (5, 9))) for s in range(1, 640)))
    assert [(record.state, record.evidence["events"]) for record in found] == [
        ("open", 1),
        ("open", 2),
        ("resolved", 2),
    ]
    assert (found[0].kind, found[0].job, found[0].severity) == ("gpu_fault", "", "critical")
    assert found[0].summary == "GPU 3 on gpu-01 reported Xid 48 (double-bit ECC error). It is idle."
    assert "`detach` in its data folder on gpu-01" in found[0].advice[1]


def test_a_lost_gpu_stays_lost_until_it_answers():
    batches = (node_batch(s, *[("gpu_lost", 0)] * (s == 5), answers=not 5 <= s < 900) for s in range(1, 920))
    (found,) = incidents(feed(batches))
    assert (found.cause, found.resolved_at.seconds) == ("gpu_lost", 905)


def test_a_fault_on_a_busy_gpu_is_reported_once_under_its_job():
    batches = list(simulate(Scenario(steps=10)))
    batches[4].layout.processes[2].labels["gpu_uuid"] = "GPU-a"
    batches[4].device_events.add(time_ns=batches[4].end_ns, device_id="GPU-a", kind="ecc", code=2)
    (found,) = incidents(feed([node_batch(1, ("ecc", 2), jobs=["simulated"]), *batches]))
    assert (found.job, list(found.ranks), found.cause) == ("simulated", [2], "ecc")
