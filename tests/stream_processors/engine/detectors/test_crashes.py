"""Which rank is named when a job dies, and which ends are no crash."""

from dataclasses import replace

import pytest

from rankwatch._internal.model.columns import pack, unpack
from rankwatch._internal.model.thresholds import ThresholdPolicy, Thresholds
from rankwatch.anomalies import Anomaly, to_dict
from rankwatch.v1.events_pb2 import CollectorState
from stream_processors.engine import Engine
from stream_processors.engine.evaluators.detector_chain import DetectorChain
from stream_processors.engine.support.arrays import select
from stream_processors.simulator import Fault
from tests.stream_processors.engine.dying import BUG, JOB, LIVES, LOST_PEER, Fate, deliver, dying, results_of
from tests.stream_processors.engine.feeding import incidents, job_summaries, records

KILL, ABORT, SEGV, TERM = 9, 6, 11, 15
FOLLOWS = Fate(0.7, status=1)
FOLLOWS_LOUDLY = Fate(0.7, status=1, raises=LOST_PEER, raised_at=0.002)
TERMINATED = Fate(0.8, signal=TERM, signalled_at=0.8)
GPU_FULL = ("torch.OutOfMemoryError", "CUDA out of memory. Tried to allocate 2.00 GiB.")
KILLED_WORKER = ("RuntimeError", "DataLoader worker (pid 7) is killed by signal: Killed.")


def crash_of(fates, others=LIVES, **keywords):
    [record] = incidents(results_of(dying(fates, others, **keywords)[0]))
    assert record.kind == "crash"
    return to_dict(record)


CULPRITS = {
    "SIGKILL": (Fate(0, signal=KILL), "signal", {"signal": "SIGKILL"}),
    "segfault": (Fate(0, signal=SEGV), "signal", {"signal": "SIGSEGV"}),
    "status": (Fate(0, status=3), "exit_status", {"exit_status": 3}),
    "OOM": (Fate(0, signal=KILL, oom_kill=True, was_stopped=True), "oom_killer", {"signal": "SIGKILL"}),
    "exception": (Fate(0.5, status=1, raises=BUG), "exception", {"location": "/work/train.py:42"}),
    "lingering": (Fate(raises=BUG), "exception", {"exception": "ValueError"}),
    "stopped while exiting": (replace(TERMINATED, raises=BUG), "exception", {"exception": "ValueError"}),
    "GPU full": (Fate(0.5, status=1, raises=GPU_FULL), "gpu_out_of_memory", {}),
    "worker killed": (Fate(0.5, status=1, raises=KILLED_WORKER, oom_kill=True), "oom_killer", {}),
    "storage": (Fate(0.5, status=1, raises=("OSError", "Connection reset by peer")), "exception", {}),
    "Xid": (Fate(0, signal=ABORT, xid=(-3, 79)), "xid", {"xid": 79, "signal": "SIGABRT"}),
    "Xid of the clean-up": (Fate(0, signal=KILL, xid=(0.01, 45)), "signal", {}),
}
PEERS = {"gloo": FOLLOWS, "gloo and probe": FOLLOWS_LOUDLY, "torchrun": TERMINATED, "NCCL": Fate()}


@pytest.mark.parametrize("peers", PEERS)
@pytest.mark.parametrize("case", CULPRITS)
def test_the_first_rank_to_die_is_named_within_ten_seconds(case, peers):
    fate, cause, evidence = CULPRITS[case]
    timing = "enqueue" if peers == "NCCL" else "blocking"
    batches, died_s = dying({3: fate}, PEERS[peers], absent=(3,), timing=timing, watched_s=25)
    timed = [(at_s, each) for at_s, each in deliver(batches) if isinstance(each, Anomaly)]
    [(at_s, record)] = [(at_s, to_dict(each)) for at_s, each in timed if each.kind != "gpu_fault"]
    assert (record["kind"], record["ranks"], record["nodes"]) == ("crash", [3], ["sim-0001"])
    assert (record["state"], record["cause"], record["victims"]) == ("open", cause, [0, 1, 2, 4, 5])
    assert evidence.items() <= record["evidence"].items()
    assert at_s - died_s < 10


@pytest.mark.parametrize("rank", range(JOB.ranks))
@pytest.mark.parametrize("late", [Fate(1.2, status=1), Fate(0.9, signal=TERM, signalled_at=0.9)])
def test_a_rank_that_finishes_dying_last_is_named_because_it_left_the_collectives(rank, late):
    assert crash_of({rank: late}, FOLLOWS, absent=(rank,))["ranks"] == [rank]


def test_a_follower_that_raises_before_a_kill_is_noticed_is_not_blamed():
    culprit = Fate(0.2, signal=KILL, error_s=0.25)
    stopped = Fate(0.25, signal=TERM, error_s=0.25)
    assert crash_of({4: culprit, 5: stopped}, FOLLOWS_LOUDLY)["ranks"] == [4]


@pytest.mark.parametrize("error_s", [-0.9, 0.9])
@pytest.mark.parametrize("fate", [Fate(0, signal=KILL), Fate(0, signal=SEGV), Fate(0.5, 1, raises=BUG)])
def test_a_wrong_clock_does_not_move_the_blame(fate, error_s):
    errors = {"sim-0002": error_s}
    assert crash_of({5: fate}, FOLLOWS, timing="enqueue", clock_errors=errors)["ranks"] == [5]


def test_a_launcher_that_kills_the_rest_hides_nothing():
    assert crash_of({2: Fate(0, status=1)}, Fate(0.05, signal=KILL))["ranks"] == [2]
    assert crash_of({2: Fate(0, signal=KILL)}, Fate(1.6, signal=KILL))["ranks"] == [2]


def test_an_exception_is_given_with_its_line():
    record = crash_of({3: Fate(0.5, status=1, raises=BUG)}, FOLLOWS_LOUDLY)
    assert record["summary"] == "Rank 3 on sim-0001 raised ValueError in step (train.py:42): bad batch {0}."


@pytest.mark.parametrize(
    ("fate", "words"),
    [
        (Fate(0.5, status=1, raises=BUG), "raised ValueError at once"),
        (Fate(0.5, status=1), "exited with status 1 at once"),
        (Fate(0, signal=KILL, oom_kill=True), "were killed by the OOM killer at once"),
    ],
)
def test_no_rank_is_blamed_if_all_fail_alike_at_once(fate, words):
    record = crash_of({1: replace(fate, at=fate.at - 0.03, raised_at=-0.3)}, fate)
    assert record["ranks"] == record["nodes"] == record["victims"] == []
    assert record["summary"].startswith(f"All 6 ranks {words}")


def test_a_rank_that_runs_out_of_data_early_is_the_culprit_of_its_peers_failure():
    record = crash_of({2: Fate(0, status=0)}, FOLLOWS, absent=(2,))
    assert (record["ranks"], record["cause"]) == ([2], "exit_status")


def test_followers_of_an_unwatched_rank_are_not_blamed():
    record = crash_of({}, FOLLOWS_LOUDLY, absent=(4,), uncovered_nodes=(2,))
    assert (record["ranks"], record["cause"]) == ([], "unknown")
    assert "4 of 6 ranks" in record["evidence"]["not_seen"]


@pytest.mark.parametrize(
    ("message", "ranks"), [(LOST_PEER[1], [3]), ("Gloo connectFullMesh failed: timed out connecting", [])]
)
def test_the_only_rank_that_lost_no_peer_is_named_unless_the_others_timed_out(message, ranks):
    others = replace(FOLLOWS_LOUDLY, raises=("RuntimeError", message))
    assert crash_of({3: TERMINATED}, others)["ranks"] == ranks


def test_the_gpu_that_failed_is_named_though_its_peers_die_first():
    batches, _ = dying({1: Fate(xid=(-2, 79))}, FOLLOWS_LOUDLY)
    [crash] = [each for each in incidents(results_of(batches)) if each.kind == "crash"]
    assert (list(crash.ranks), crash.cause, crash.labels["gpu_uuid"]) == ([1], "xid", "GPU-0001")


def test_a_signal_that_only_asked_for_a_checkpoint_hides_no_later_crash():
    fates = {3: Fate(0, signal=SEGV, signalled_at=-150)}
    assert crash_of(fates, replace(FOLLOWS, signalled_at=-150), step_s=5.0)["ranks"] == [3]


SAVES = Fate(2, status=1, signalled_at=0)
NO_CRASH = {
    "normal end": ({}, Fate(0, status=0)),
    "rank 0 goes on saving": ({0: Fate(9, status=0), 3: Fate(2, status=0)}, Fate(0, status=0)),
    "SIGTERM to all": ({}, Fate(0, signal=TERM)),
    "SIGTERM reaches one node first": ({0: Fate(0, signal=TERM), 1: Fate(0, signal=TERM)}, FOLLOWS_LOUDLY),
    "the same without root": ({0: Fate(0.1, signal=TERM, error_s=0.25)}, FOLLOWS_LOUDLY),
    "Ctrl-C": ({0: Fate(0.5, signal=2, raises=("KeyboardInterrupt", ""))}, FOLLOWS_LOUDLY),
    "a handler exits with 143": ({0: Fate(0, status=143)}, FOLLOWS),
    "SIGKILL to all": ({4: Fate(0.4, signal=KILL), 5: Fate(0.4, signal=KILL)}, Fate(0, signal=KILL)),
    "SIGKILL reaches one node first": ({2: Fate(0, signal=KILL), 3: Fate(0.01, signal=KILL)}, FOLLOWS),
    "one pod is killed": ({3: Fate(0, signal=KILL, was_stopped=True)}, FOLLOWS),
    "Ray ends its workers": ({}, Fate(0, status=1, was_stopped=True)),
    "preemption": ({0: Fate(9, signal=KILL, signalled_at=0)}, SAVES),
    "preemption of one pod": ({3: SAVES}, Fate(2.5, status=1)),
    "a handler raises": ({}, replace(SAVES, raises=("Preempted", ""), raised_at=1.5)),
    "SIGTERM is ignored": ({3: Fate(0, signal=KILL, signalled_at=-15)}, FOLLOWS),
}


@pytest.mark.parametrize("case", NO_CRASH)
def test_an_end_that_someone_wanted_is_no_crash(case):
    results = results_of(dying(*NO_CRASH[case])[0])
    assert records(results) == []
    assert (job_summaries(results)[-1].state, job_summaries(results)[-1].warnings) == ("ended", [])


@pytest.mark.parametrize(
    ("first", "others", "words"),
    [
        (Fate(0, old_agent=True), Fate(1, old_agent=True), "could not see how"),
        (Fate(0, error_s=0.25), FOLLOWS, "could not see how"),
        (
            Fate(0, 1, stop_signal_unknown=True),
            Fate(2, 1, stop_signal_unknown=True),
            "a crash or a preemption",
        ),
        (Fate(0, 0, stop_signal_unknown=True), FOLLOWS_LOUDLY, "a crash or a preemption"),
    ],
)
def test_without_evidence_nothing_is_guessed_and_the_job_says_so(first, others, words):
    results = results_of(dying({3: first}, others, absent=(3,))[0])
    assert records(results) == []
    warning = job_summaries(results)[-1].warnings[0]
    assert warning.startswith("Rank 3 on sim-0001") and words in warning


def test_an_old_agent_still_shows_the_oom_killer():
    fate = Fate(0, old_agent=True, oom_kill=True)
    record = crash_of({2: fate, 3: fate}, Fate(0.6, old_agent=True), absent=(3,))
    assert (record["ranks"], record["cause"]) == ([3], "oom_killer")


@pytest.mark.parametrize("timing", ["blocking", "enqueue"])
def test_a_watchdog_that_aborts_the_victims_ends_the_hang(timing):
    batches, _ = dying(
        {3: Fate(201, signal=TERM)}, Fate(200, signal=ABORT), absent=(3,), timing=timing, watched_s=205
    )
    found = [(each.kind, list(each.ranks), each.reason) for each in incidents(results_of(batches))]
    assert found == [("hang", [3], "job_ended")]


def test_a_timeout_that_comes_before_the_hang_blames_no_victim():
    stuck = Fate(31, signal=TERM)
    assert crash_of({3: stuck}, Fate(30, signal=ABORT), absent=(3,), timing="enqueue", watched_s=35)[
        "ranks"
    ] == [3]


def test_a_hang_whose_culprit_then_raises_ends_in_a_crash():
    batches, _ = dying({3: Fate(raises=BUG, raised_at=200)}, absent=(3,), watched_s=230)
    found = [(each.kind, list(each.ranks), each.reason) for each in incidents(results_of(batches))]
    assert found == [("hang", [3], "crashed"), ("crash", [3], "")]


def test_a_crash_ends_the_other_incidents():
    slow = (Fault("slow_gpu", (1,), 0.5, 20),)
    batches, _ = dying({3: Fate(0, signal=SEGV)}, absent=(3,), faults=slow, steps=60, watched_s=60)
    found = [(each.kind, each.reason) for each in incidents(results_of(batches))]
    assert found == [("straggler", "crashed"), ("crash", "")]


@pytest.mark.parametrize(
    ("fate", "reason"),
    [(Fate(0.5, status=1, raises=GPU_FULL), "out_of_memory"), (Fate(0, status=1), "crashed")],
)
def test_a_leak_that_ends_in_a_crash_has_not_recovered(fate, reason):
    job = {"faults": (Fault("leak", (3,), 1e8, 40),), "steps": 100, "step_s": 3.0, "memory_every_s": 1}
    batches, _ = dying({3: fate}, FOLLOWS, absent=(3,), **job)
    found = [(each.kind, each.reason) for each in incidents(results_of(batches))]
    assert found == [("memory_growth", reason), ("crash", "")]


def test_a_crash_stays_open_for_ten_minutes_after_its_job_is_gone():
    batches, died_s = dying({3: Fate(0, signal=KILL)}, FOLLOWS)
    engine = Engine()
    timed = deliver(batches, 620, engine=engine)
    _, (resolved_s, last) = [(at_s, each) for at_s, each in timed if isinstance(each, Anomaly)]
    assert (last.reason, resolved_s - died_s) == ("job_ended", pytest.approx(600, abs=3))
    assert job_summaries([each for _, each in timed])[-1].open_anomalies == 0
    assert engine.keys() == []


def restarting(*ranks, last=None, every_s=30, steps=40):
    """Each of these ranks dies in its turn, and then the job may run on for `last` steps."""
    batches = []
    for attempt, rank in enumerate([*ranks, *[None] * bool(last)]):
        fates = ({}, Fate()) if rank is None else ({rank: Fate(0, signal=SEGV)}, FOLLOWS)
        job = {"start_utc_s": JOB.start_utc_s + every_s * attempt, "steps": last if rank is None else steps}
        batches += dying(*fates, attempt=attempt, watched_s=4, **job)[0]
    return batches


@pytest.mark.parametrize(
    ("ranks", "counts", "words"),
    [
        ((3, 3, 3), (3, 3), "each time on the same rank and node"),
        ((3, 2, 3), (2, 3), "each time on sim-0001"),
        ((3, 0, 5), (1, 1), "on different ranks"),
    ],
)
def test_a_job_that_keeps_restarting_is_one_incident(ranks, counts, words):
    results = results_of(restarting(*ranks, every_s=9, steps=12))
    found = [to_dict(record) for record in records(results)]
    assert [(each["id"], each["state"], each["ranks"]) for each in found] == [
        (found[0]["id"], "open", [rank]) for rank in ranks
    ]
    assert found[-1]["summary"].endswith(f"The job has crashed 3 times, {words}.")
    assert (found[-1]["evidence"]["crashes_of_rank"], found[-1]["evidence"]["crashes_on_node"]) == counts
    assert job_summaries(results)[-1].restarts == 2


def test_a_job_that_runs_well_after_its_restart_has_recovered_and_a_later_crash_keeps_the_id():
    again, _ = dying(
        {0: Fate(0, signal=KILL)}, FOLLOWS, attempt=1, steps=300, start_utc_s=JOB.start_utc_s + 30
    )
    found = records(results_of(restarting(3) + again))
    assert [(each.id, each.reason, each.evidence["crashes"]) for each in found] == [
        (found[0].id, "", 1),
        (found[0].id, "recovered", 1),
        (found[0].id, "", 2),
    ]


def test_a_launcher_that_stops_its_workers_to_change_their_number_is_no_crash():
    first, _ = dying({0: Fate(0, signal=TERM, signalled_at=0), 1: Fate(0, signal=TERM)}, FOLLOWS)
    second, _ = dying({}, Fate(0, status=0), attempt=1, ranks=8, start_utc_s=JOB.start_utc_s + 24)
    results = results_of(first + second)
    assert (records(results), job_summaries(results)[-1].restarts) == ([], 1)


@pytest.mark.parametrize("after_s", [1, 2, 3, 5, 8, 14, 33, 200])
def test_a_takeover_changes_no_record(after_s):
    batches = restarting(3, 2)
    died_s = dying({})[1]
    expected = records(results_of(batches, 620))
    assert records(results_of(batches, 620, takeover_at_s=died_s + after_s)) == expected


def test_an_overloaded_engine_does_not_postpone_a_crash(monkeypatch):
    monkeypatch.setattr("stream_processors.engine.engine.OVERLOAD_JOBS", 0)
    for name in "abcd":
        batches, died_s = dying({3: Fate(0, signal=KILL)}, absent=(3,), name=name, watched_s=20)
        [at_s] = [at_s for at_s, each in deliver(batches) if isinstance(each, Anomaly)]
        assert at_s - died_s < 10


def test_the_ranks_that_go_on_without_a_dead_one_are_judged_again():
    batches, _ = dying({5: Fate(-140, signal=KILL)}, absent=(1,), steps=300, watched_s=190)
    for batch in batches:
        if batch.layout.processes[-1].HasField("exit"):
            leave_out_last_process(batch)
    found = [(each.kind, list(each.ranks), each.reason) for each in incidents(results_of(batches, 1))]
    assert found == [("crash", [5], "recovered"), ("hang", [1], "")]


def leave_out_last_process(batch):
    last = len(batch.layout.memberships) - 1
    for name in ("operations", "progress"):
        columns = unpack(table := getattr(batch, name))
        table.CopyFrom(pack(type(table), **select(columns, columns["membership"] != last)))
    del batch.layout.memberships[last]
    del batch.waiting_calls[:]


def test_memory_from_before_a_crash_is_forgotten_on_every_node(monkeypatch):
    batches, replaced = restarting(3, last=20), []
    # One node starts its new processes a second before the others.
    first = {each.node: each for each in reversed(batches) if each.layout.processes[0].incarnation == 2}
    batches = [each for each in batches if each.node == "sim-0000" or each is not first[each.node]]
    run = DetectorChain.run
    monkeypatch.setattr(DetectorChain, "run", lambda *a: replaced.extend(a[1].replaced) or run(*a))
    results_of(batches)
    assert sorted(replaced) == list(range(6))


def test_a_process_that_only_stops_being_a_rank_has_not_died():
    batches, _ = dying({}, Fate(0, old_agent=True))
    for batch in batches:
        batch.collectors.add(name="exits", state=CollectorState.COLLECTOR_STATE_OK)
    assert job_summaries(results_of(batches))[-1].warnings == []


@pytest.mark.parametrize("time_ns", [-(2**63), 2**63 - 1])
def test_impossible_figures_from_a_job_break_nothing(time_ns):
    batches, _ = dying({3: Fate(0, signal=2**32 - 1), 4: Fate(raises=("{0}", "{"))})
    for process in (process for batch in batches for process in batch.layout.processes):
        if process.HasField("exit"):
            process.exit.time_ns = process.exit.error_ns = time_ns
        if process.HasField("exception"):
            process.exception.time_ns = time_ns
    assert [to_dict(each)["kind"] for each in incidents(results_of(batches))] == ["crash"]


def test_with_crashes_turned_off_the_waiting_ranks_are_a_hang():
    engine = Engine(ThresholdPolicy(Thresholds(severity={"crash": "off"})))
    batches, _ = dying({3: Fate(0, signal=KILL)}, absent=(3,), watched_s=25)
    assert [each.cause for each in incidents(results_of(batches, engine=engine))] == ["process_exited"]


def test_a_rank_that_was_missed_in_one_attempt_is_named_in_the_next():
    first, second, third = (
        dying({2: Fate(0, signal=SEGV)}, FOLLOWS, attempt=attempt, ranks_per_node=6, watched_s=4, **job)[0]
        for attempt in range(3)
        for job in [{"start_utc_s": JOB.start_utc_s + 30 * attempt}]
    )
    for batch in second + third:
        # These attempts die before their first collective.
        for name in ("operations", "progress", "marks", "waiting_calls", "process_samples"):
            batch.ClearField(name)
        del batch.layout.memberships[:]
    for batch in second:
        del batch.layout.processes[2]
    for batch in third:
        batch.layout.processes.sort(key=lambda process: process.rank != 2)
    assert list(records(results_of(first + second + third))[-1].ranks) == [2]


def test_the_times_to_recover_and_to_wait_for_a_restart_are_settings():
    def reasons(batches, **settings):
        engine = Engine(ThresholdPolicy(Thresholds(lost_after_s=20, **settings)))
        return [each.reason for each in incidents(results_of(batches, 40, engine=engine))]

    assert reasons(restarting(3)) == [""]
    assert reasons(restarting(3), crash_restart_within_s=30) == ["job_ended"]
    assert reasons(restarting(3, last=40), crash_recovered_after_s=10) == ["recovered"]
