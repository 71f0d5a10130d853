"""Jobs whose ranks all stop, and pauses that are no hang."""

import pytest

from rankwatch.v1 import events_pb2 as e
from stream_processors.engine.detectors.hang import detector
from tests.stream_processors.engine.detectors.scripted_job import BUSY, IDLE, START_S, ScriptedJob, doing
from tests.stream_processors.engine.feeding import incidents, job_summaries, records, verdicts

IN_LOADER = doing(data_wait_ratio=1)
WORKERS_BLOCKED = doing(loader_blocked_ratio=1)
ON_STORAGE = doing(loader_blocked_ratio=1, blocked_on_storage=1)
ON_GPU = doing(cpu_used_ratio=1, gpu_utilization_ratio=1, gpu_memory_utilization_ratio=0.4)
SPINNING = doing(cpu_used_ratio=1, gpu_utilization_ratio=1, gpu_memory_utilization_ratio=0)
WRITING = doing(io_write_bytes_per_s=2e8)
TRAFFIC = doing(cpu_used_ratio=1, tcp_transmit_bytes_per_s=5e4)
SILENT = doing(tcp_transmit_bytes_per_s=40)


def verdict(record):
    return record.cause, list(record.ranks)


@pytest.mark.parametrize(
    ("timing", "marks"),
    [("blocking", True), ("device", False), ("device_duration", True), ("enqueue", False)],
)
def test_all_ranks_idle_is_a_hang_with_any_timing(timing, marks):
    found = ScriptedJob(2, timing=timing, marks=marks).train().pause(95).hang(within_s=92)
    assert (*verdict(found), list(found.victims)) == ("unknown", [], [0, 1])
    assert "all measured ranks are idle" in found.summary


@pytest.mark.parametrize(
    ("samples", "cause", "advice"),
    [
        (IN_LOADER, "data_loading", "data loaders read from"),
        (WORKERS_BLOCKED, "data_loading", "data loaders read from"),
        (ON_STORAGE, "storage", "file system"),
        (doing(io_wait_ratio=1), "storage", "file system"),
    ],
)
@pytest.mark.parametrize("ranks", [1, 3])
def test_evidence_gives_the_cause_and_an_earlier_verdict(ranks, samples, cause, advice):
    job = ScriptedJob(ranks) if ranks > 1 else ScriptedJob(1, step=(), world_size=0)
    found = job.train(20).pause(65, samples).hang(within_s=62)
    assert verdict(found) == (cause, [])
    assert advice in found.advice[0]


@pytest.mark.parametrize(("timing", "cpu"), [("blocking", 0), ("enqueue", 1)])
@pytest.mark.parametrize("absent", [(1,), (0, 2, 3)])
def test_ranks_that_had_one_batch_less_are_not_blamed_when_all_loaders_block(absent, timing, cpu):
    job = ScriptedJob(timing=timing).train(20).wait_for(*absent)
    job.pause(
        65,
        doing(cpu_used_ratio=cpu, loader_blocked_ratio=1, blocked_on_storage=1),
        of=dict.fromkeys(absent, ON_STORAGE),
    )
    assert {(each.cause, *each.ranks) for each in records(job.results())} == {("storage",)}


def test_a_job_whose_steps_have_stopped_is_stalled_until_it_is_hung_or_goes_on():
    summaries = job_summaries(ScriptedJob(2).train(20).pause(40).train(6).results())
    assert [each.state for each in summaries[18:29]] == ["stalled"] * 11
    assert summaries[-1].state == "healthy"


def test_the_warning_says_when_a_stall_becomes_a_hang():
    assert ScriptedJob(2).train(20).pause(31).summary().warnings[0] == (
        "The job has made no progress for 30 s. Its ranks are idle. It counts as a hang in 60 s."
    )


@pytest.mark.parametrize(
    "samples", [BUSY, ON_GPU, WRITING, doing(data_wait_ratio=0.5), doing(child_cpu_used_ratio=1)]
)
def test_evaluating_or_saving_is_no_hang_while_any_rank_works(samples):
    job = (
        ScriptedJob(2, timing="enqueue")
        .train(20)
        .pause(190 if samples is BUSY else 70, of={1: samples})
        .pause(30)
    )
    assert (job.hangs(), job.summary().state) == ([], "stalled")


def test_a_rank_may_save_after_the_others_have_ended():
    job = ScriptedJob(2, timing="enqueue").train(20)
    job.states[1] = e.PROCESS_STATE_EXITED
    assert not job.pause(120).hangs()


@pytest.mark.parametrize(("status", "kind"), [(0, "hang"), (None, "hang"), (1, "crash")])
def test_a_rank_that_ends_while_its_peers_wait_raises_one_anomaly(status, kind):
    job = ScriptedJob(3).train(20).wait_for(2).pause(1)
    job.states[2], job.exits[2] = e.PROCESS_STATE_EXITED, e.Exit(time_ns=job.now_s * 10**9, status=status)
    assert verdicts(incidents(job.pause(30).results())) == [(kind, [2])]


def test_a_burst_of_work_now_and_then_does_not_hide_a_hang():
    job = ScriptedJob(2).train(20)
    for _ in range(7):
        job.pause(14).pause(1, of={0: doing(cpu_used_ratio=0.5, io_read_bytes_per_s=2e6)})
    job.hang(within_s=92)


@pytest.mark.parametrize(
    "server",
    [
        lambda: ScriptedJob(2, marks=False, source="gloo").train(),
        lambda: ScriptedJob(2, marks=False, source="torch", timing="enqueue").train(),
        lambda: ScriptedJob(2, marks=False, timing="device").train(steps_per_s=25),
        lambda: ScriptedJob(2, marks=False, world_size=0).train(),
        lambda: ScriptedJob(2, marks=False).train(15).pause(30).train(),
        lambda: ScriptedJob(2, marks=False, source="gloo").train().enter([1], "0", e.OP_BROADCAST, 8),
        lambda: ScriptedJob(2, marks=False, step=(), world_size=0).train(samples=TRAFFIC),
        lambda: ScriptedJob(2, marks=False, step=()).train(10, TRAFFIC),
        lambda: ScriptedJob(2, marks=False, step=()).train(10, TRAFFIC).pause(30, SILENT).train(40, TRAFFIC),
        lambda: ScriptedJob(2, marks=False, step=()).train(samples=BUSY),
    ],
)
def test_an_idle_server_is_neither_hung_nor_healthy(server):
    job = server().pause(100, SILENT)
    assert (job.hangs(), job.summary().state) == ([], "unmeasured")


@pytest.mark.parametrize(
    ("world_size", "samples"), [(0, IDLE), (1, doing(waits_for_user=1, loader_blocked_ratio=1))]
)
def test_a_notebook_that_has_trained_is_no_hang(world_size, samples):
    assert not ScriptedJob(1, step=(), world_size=world_size).train(20).pause(200, samples).hangs()


def test_one_rank_from_a_launcher_may_hang_with_no_other_evidence():
    found = ScriptedJob(1, step=()).train(20).pause(95).hang(within_s=92)
    assert found.summary.endswith("its only rank is idle.")


@pytest.mark.parametrize(("marks", "hung"), [(False, False), (True, True)])
def test_a_rank_in_an_event_loop_makes_a_server_only_of_a_job_that_never_trained(marks, hung):
    job = ScriptedJob(2, marks=marks).train().pause(95, of={0: doing(waits_for_requests=1)})
    assert len(job.hangs()) == hung


@pytest.mark.parametrize(("samples", "within_s"), [(SILENT, 92), (SILENT | SPINNING, 20)])
def test_a_job_with_no_visible_collective_hangs_when_its_traffic_stops(samples, within_s):
    job = ScriptedJob(2, marks=False, step=(), world_size=0).train(samples=TRAFFIC)
    assert verdict(job.pause(95, doing(waits_for_requests=0) | samples).hang(within_s=within_s)) == (
        "unknown",
        [],
    )


def test_the_numbers_of_jaxs_collectives_are_not_shown():
    found = ScriptedJob(2, marks=False, source="xla").train().wait_for(0).pause(20).hang(within_s=18)
    assert found.summary.endswith("first in a collective of group 0.")


def test_jax_on_cpus_hangs_although_its_steps_are_short_and_unmarked():
    ScriptedJob(2, marks=False, source="xla").train(steps_per_s=12).pause(95).hang(within_s=92)


def test_a_job_with_no_visible_collective_may_compile_or_upload_and_names_a_stopped_rank():
    job = ScriptedJob(2, marks=False, step=()).train(samples=TRAFFIC)
    job.pause(100, SILENT, of={0: SILENT | BUSY}).train(10, TRAFFIC)
    job.pause(100, SILENT, of={0: doing(child_age_s=0)}).train(10, TRAFFIC)
    job.states[1] = e.PROCESS_STATE_STOPPED
    assert verdict(job.pause(20, SILENT).hang(within_s=17)) == ("process_stopped", [1])
    job.states[1] = e.PROCESS_STATE_RUNNING
    assert len(opened_s(job.pause(2, SILENT).train(10, TRAFFIC).pause(95, SILENT))) == 2


def upload(job, samples, seconds=25):
    job.wait_for(0)
    for second in range(seconds):
        job.pause(1, of={0: samples(second) if callable(samples) else samples})
    return job


@pytest.mark.parametrize(
    "samples",
    [
        lambda second: doing(child_age_s=second),
        doing(child_age_s=0),
        doing(child_cpu_used_ratio=0.3, child_age_s=900),
        doing(io_read_bytes_per_s=3e7),
        doing(tcp_transmit_bytes_per_s=3e7),
        doing(blocked_on_storage=1),
        BUSY,
    ],
)
def test_a_rank_that_saves_a_checkpoint_is_no_hang_the_first_time(samples):
    assert not upload(ScriptedJob(2).train(20), samples, 40).train(5).hangs()


@pytest.mark.parametrize(
    "samples",
    [
        IDLE,
        lambda second: doing(child_age_s=600 + second),
        WORKERS_BLOCKED,
        ON_STORAGE,
        doing(loader_cpu_used_ratio=1),
        doing(data_wait_ratio=1, child_age_s=3),
    ],
)
def test_a_rank_on_a_lock_or_with_a_stuck_worker_is_named_at_once(samples):
    assert verdict(upload(ScriptedJob(2).train(20), samples).hang(within_s=18)) == ("unknown", [0])


def test_an_upload_does_not_delay_the_next_hang():
    job = upload(ScriptedJob(2).train(20), doing(child_age_s=0), 100).train(10)
    upload(job, IDLE).hang(within_s=18)


@pytest.mark.parametrize(
    ("samples", "hung"), [(doing(child_age_s=0), True), (BUSY, True), (ON_GPU, False), (WRITING, False)]
)
def test_only_real_work_is_waited_for_beyond_three_minutes(samples, hung):
    assert len(upload(ScriptedJob(2).train(20), samples, 200).hangs()) == hung


def opened_s(job, **keywords):
    found = [each for each in records(job.results(**keywords)) if each.kind == "hang"]
    return [
        each.updated_at.seconds - START_S
        for each in found
        if each.state == "open" and "state" in each.changes
    ]


def test_a_pause_that_was_called_a_hang_is_learned_and_a_longer_one_is_still_found():
    job = ScriptedJob(2).train(20)
    for seconds in (25, 25, 30, 80):
        upload(job, IDLE, seconds).train(10)
    assert opened_s(job) == opened_s(job, taken_over_at_s=70) == [36, 189]


def test_a_stopped_rank_or_lost_storage_teaches_nothing():
    job = ScriptedJob(2).train(20).wait_for(0)
    job.states[0] = e.PROCESS_STATE_STOPPED
    job.pause(100)
    job.states[0] = e.PROCESS_STATE_RUNNING
    job.train(10).pause(100, ON_STORAGE).train(10)
    assert opened_s(upload(job, IDLE)) == [36, 190, 256]


def test_a_learned_pause_of_all_ranks_hides_neither_an_absent_rank_nor_lost_data():
    job = upload(ScriptedJob(2).train(20).pause(120).train(10), IDLE).train(10).pause(155, IN_LOADER)
    assert opened_s(job) == [110, 166, 335]


def test_a_capture_during_an_upload_does_not_make_it_a_hang():
    job = upload(ScriptedJob(2).train(20), WRITING, 200)
    job.disturbed = True
    job.pause(30)
    job.disturbed = False
    assert not job.pause(20, of={0: WRITING}).hangs()


@pytest.mark.parametrize(
    ("job", "at_s"),
    [({}, 132), ({"marks": False}, 90), ({"step": ()}, 132), ({"step": (), "marks": False}, 90)],
)
def test_the_verdict_on_a_stall_survives_a_takeover(job, at_s):
    job = ScriptedJob(2, **job).train(samples=TRAFFIC).pause(95, SILENT)
    assert records(job.results(at_s)) == records(job.results()) != []


def blamed(job):
    return {tuple(each.ranks) for each in records(job.results()) if each.kind == "hang"}


def test_an_upload_just_after_a_hang_takes_no_blame_and_lets_the_hang_resolve():
    job = upload(ScriptedJob(2).train(20).wait_for(1).pause(20).train(2), WRITING)
    assert blamed(job) == {(1,)}
    assert [each.reason for each in job.hangs()] == ["recovered"]
    assert records(job.results(taken_over_at_s=45)) == records(job.results())


def test_an_open_hang_moves_its_blame_only_to_a_rank_that_is_overdue():
    job = ScriptedJob(3).train(20).wait_for(0)
    job.states[1] = e.PROCESS_STATE_STOPPED
    job.pause(20, of={0: WRITING})
    job.states[1] = e.PROCESS_STATE_RUNNING
    assert blamed(job.pause(65, of={0: WRITING})) == {(1,)}
    assert blamed(job.pause(18)) == {(1,), (0,)}


def lose(job, first_s, seconds, ranks):
    lost, nodes = range(first_s, first_s + seconds), [f"node-{rank}" for rank in ranks]
    job.batches = [each for each in job.batches if not (each.sequence in lost and each.node in nodes)]
    return job


@pytest.mark.parametrize(("first_s", "ranks"), [(23, [0, 1]), (35, [0, 1]), (35, [0])])
def test_a_gap_in_the_data_does_not_make_an_upload_a_hang(first_s, ranks):
    job = lose(upload(ScriptedJob(2).train(20), WRITING, 50), first_s, 20, ranks)
    assert not job.hangs()
    assert blamed(job.pause(18)) == {(0,)}


def test_a_gap_in_the_data_is_not_learned_as_a_pause():
    upload(lose(ScriptedJob(2).train(80), 20, 50, [0, 1]), IDLE).hang(within_s=18)


def test_a_stall_with_no_news_is_searched_for_a_mismatch_once(monkeypatch):
    searches = []
    monkeypatch.setattr(detector, "find_mismatch", lambda *_: searches.append(1))
    upload(ScriptedJob(2).train(20), IDLE).hang(within_s=18)
    assert len(searches) == 1


def test_a_job_is_not_idle_the_moment_that_its_working_rank_goes_silent():
    assert not lose(ScriptedJob(2).train(20).pause(110, of={0: WRITING}), 105, 30, [0]).hangs()
