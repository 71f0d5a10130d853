"""Ranks that wait in calls that can never meet."""

import pytest

from rankwatch.v1.events_pb2 import (
    OP_ALL_GATHER,
    OP_ALL_REDUCE,
    OP_ALL_TO_ALL,
    OP_BARRIER,
    OP_BROADCAST,
    OP_GATHER,
    OP_SCATTER,
)
from tests.stream_processors.engine.detectors.scripted_job import BUSY, IDLE, STEP, ScriptedJob
from tests.stream_processors.engine.feeding import records

USUAL = STEP[0]
SOURCES = [{}, {"timing": "enqueue"}, {"timing": "enqueue", "sees_ends": False}]
PAIRS = {"groups": {"0": range(4), "a": [0, 1], "b": [2, 3]}}
PAIRS["step"] = (("a", OP_ALL_REDUCE, 64), ("b", OP_ALL_REDUCE, 64), ("0", OP_ALL_REDUCE, 4096))


def others(odd, ranks=4):
    return [rank for rank in range(ranks) if rank != odd]


def mismatch(job, samples=IDLE):
    found = job.pause(20, samples).hang(within_s=20)
    assert found.cause == "collective_mismatch"
    return found


@pytest.mark.parametrize("odd", [0, 2])
def test_the_odd_rank_and_both_calls_are_named(odd):
    job = (
        ScriptedJob()
        .train(20)
        .enter([odd], "0", OP_BROADCAST, 8, line=77)
        .enter(others(odd), *USUAL, line=40)
    )
    found = mismatch(job)
    assert (list(found.ranks), list(found.victims)) == ([odd], others(odd))
    assert (
        f"collective 61 of group 0, rank {odd} on node-{odd} called broadcast of 8 bytes at train.py:77"
        in found.summary
    )
    assert found.summary.endswith("called all_gather of 1,024 bytes at train.py:40.")
    assert (found.evidence["operation"], found.evidence["peer_location"]) == ("broadcast", "train.py:40")


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    "call", [(OP_ALL_REDUCE, 4100), (OP_BARRIER, 0), (OP_ALL_REDUCE, 4)], ids=["size", "extra", "skipped"]
)
@pytest.mark.parametrize(("ranks", "odd"), [(3, [1]), (2, [0]), (4, [1, 3])])
def test_the_majority_or_else_the_past_tells_who_is_odd(ranks, odd, call, source):
    job = ScriptedJob(ranks, **source).train(10).finish(range(ranks), *USUAL)
    job.enter(odd, "0", *call).enter(set(range(ranks)) - set(odd), *STEP[1])
    assert list(mismatch(job, BUSY).ranks) == odd


def test_hosts_that_queue_on_after_a_skipped_call_are_compared_where_they_first_differ():
    job = ScriptedJob(timing="enqueue").train(20)
    for rank in range(4):
        for call in (STEP * 3)[rank == 3 :]:
            job.enter([rank], *call)
    found = mismatch(job)
    assert (list(found.ranks), found.evidence["seq"]) == ([3], 61)


def test_two_new_calls_are_both_named_and_nobody_is_blamed():
    found = mismatch(ScriptedJob(2).train(20).enter([0], "0", OP_BARRIER, 0).enter([1], "0", OP_BROADCAST, 8))
    assert (list(found.ranks), list(found.victims)) == ([], [0, 1])
    assert all(words in found.summary for words in ("barrier", "broadcast of 8 bytes", "Nothing shows which"))


def test_long_steps_do_not_delay_the_verdict():
    job = ScriptedJob(2).train(200, step_s=20).enter([0], "0", OP_BARRIER, 0).enter([1], *USUAL)
    assert list(mismatch(job).ranks) == [0]


def test_a_call_that_has_ended_for_its_root_is_compared_too():
    job = ScriptedJob().train(20).finish([1], "0", OP_BROADCAST, 8).enter(others(1), *USUAL)
    assert list(mismatch(job).ranks) == [1]


@pytest.mark.parametrize(
    ("op", "sizes", "was_uneven", "cause"),
    [
        *((op, (8, 8, 8, 16), False, "unknown") for op in (OP_ALL_TO_ALL, OP_GATHER, OP_SCATTER)),
        (OP_ALL_REDUCE, (8, 8, 8, 0), False, "unknown"),
        (OP_ALL_GATHER, (8, 8, 8, 16), True, "unknown"),
        (OP_ALL_GATHER, (8, 8, 8, 16), False, "collective_mismatch"),
    ],
)
def test_sizes_count_only_where_they_must_be_equal(op, sizes, was_uneven, cause):
    job = ScriptedJob().train(20)
    for rank, size in enumerate(sizes):
        job.finish([rank], "0", op, size if was_uneven else 8).enter([rank], "0", op, size)
    assert job.pause(95 if cause == "unknown" else 20).hang(within_s=95).cause == cause


@pytest.mark.parametrize("source", SOURCES[1:])
def test_numbers_that_are_shifted_between_ranks_show_no_mismatch(source):
    job = ScriptedJob(2, **source).finish([0], *USUAL)
    job._level = lambda: None
    job.train(20).enter([0, 1], *USUAL).pause(25, BUSY)
    assert "collective_mismatch" not in [each.cause for each in job.hangs()]


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("odd", [2, 3])
@pytest.mark.parametrize("fault", ["skips", "adds"])
def test_a_cycle_of_groups_blames_the_rank_that_left_its_pattern(fault, odd, source):
    job = ScriptedJob(**PAIRS, **source).train(20).finish([0, 1], *PAIRS["step"][0])
    in_pair = 5 - odd
    if fault == "adds":
        job.finish([2, 3], *PAIRS["step"][1])
        in_pair = odd
    found = mismatch(job.enter([in_pair], *PAIRS["step"][1]).enter(others(in_pair), *PAIRS["step"][2]))
    assert list(found.ranks) == [odd]
    assert all(words in found.summary for words in ("cycle", "in group b", "in group 0"))


def test_in_two_groups_of_the_same_ranks_the_majority_is_right_even_with_a_new_call():
    job = (
        ScriptedJob(groups={"0": range(4), "cpu": range(4)}).finish(range(4), "cpu", OP_BARRIER, 0).train(20)
    )
    assert list(mismatch(job.enter(others(2), "cpu", OP_BARRIER, 0).enter([2], *USUAL)).ranks) == [2]


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_first_call_in_a_group_that_the_others_have_never_used_is_part_of_a_cycle(ranks):
    job = ScriptedJob(ranks, groups={"0": range(ranks), "new": range(ranks)}).train(20)
    assert list(mismatch(job.enter([1], "new", OP_BARRIER, 0).enter(others(1, ranks), *USUAL)).ranks) == [1]


def test_a_receive_can_be_part_of_a_cycle_but_two_ends_of_one_transfer_are_not():
    found = mismatch(ScriptedJob(2).train(20).receive(0, 1).enter([1], *USUAL))
    assert "rank 0 on node-0 waits in a send or receive with rank 1" in found.summary
    assert ScriptedJob(2).train(20).receive(0, 1).receive(1, 0).pause(95).hang(within_s=92).cause == "unknown"


def test_a_chain_of_waits_is_no_cycle():
    job = ScriptedJob(**PAIRS).train(20).enter([2], *PAIRS["step"][1]).enter([0, 1], *PAIRS["step"][2])
    found = job.pause(25).hang(within_s=20)
    assert (found.cause, list(found.ranks)) == ("unknown", [3])


@pytest.mark.parametrize("at_s", [28, 80])
@pytest.mark.parametrize("cycle", [False, True])
def test_the_verdict_survives_a_takeover_after_the_calls_are_too_old_to_replay(cycle, at_s):
    job = ScriptedJob(**PAIRS).train(20).finish([0, 1], *PAIRS["step"][0]).enter([2], *PAIRS["step"][1])
    job.enter(*(([0, 1, 3], *PAIRS["step"][2]) if cycle else ([3], "b", OP_BARRIER, 0))).pause(at_s)
    assert records(job.results(at_s)) == records(job.results()) != []
