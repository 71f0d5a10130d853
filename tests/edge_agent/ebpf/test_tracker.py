"""Orders of events that a real job gives too rarely to wait for."""

import pytest

from edge_agent.collector import GroupProgress, RankReading
from edge_agent.ebpf.events import Event
from edge_agent.ebpf.plan import Site
from edge_agent.ebpf.tracking.torch_groups import _device_queue
from edge_agent.ebpf.tracking.tracker import Tracker
from edge_agent.ebpf.tracking.work_queue import Snapshot, Work
from rankwatch.v1 import events_pb2 as pb

THREAD = 77
# c10d::OpType and c10::ScalarType.
BROADCAST, ALL_REDUCE, ALL_TO_ALL, FLOAT32 = 0, 1, 10, 6


@pytest.fixture
def tracker():
    return Tracker()


def event(site, work, **fields):
    plain = dict.fromkeys(Event._fields, 0) | {"address": 4096, "name": ord("0"), "rank": 1, "size": 4}
    return Event(**plain | {"site": site, "work": work, "seq": -1, "peer": -1} | fields)


def receive(work, peer):
    return [event(Site.GLOO_RECV, THREAD, peer=peer), event(Site.GLOO_WORK, work, address=THREAD)]


def after(tracker, *events):
    """Return the numbers of the rows, and the positions."""
    reading = RankReading()
    tracker.add(events)
    tracker.fill(reading, 0, 0, lambda membership, last: -1)
    return [seq for rows in reading.operations.values() for seq in rows["seq"]], list(
        reading.progress.values()
    )


def test_completed_waits_for_the_oldest_collective_when_they_end_out_of_order(tracker):
    queued = [event(Site.GLOO_ENQUEUE, work, seq=work) for work in (5, 6, 7)]
    assert after(tracker, *queued) == ([], [GroupProgress(7, -1, -1)])
    assert after(tracker, event(Site.GLOO_FINISH, 6)) == ([6], [GroupProgress(7, 4, -1)])
    assert after(tracker, event(Site.GLOO_FINISH, 5)) == ([5], [GroupProgress(7, 6, -1)])


def waiting_calls(tracker, now_s, *events):
    reading = RankReading()
    tracker.add(events)
    tracker.fill(reading, now_s * 10**9, 0, lambda membership, last: -1)
    assert reading.waiting_calls.keys() <= reading.progress.keys()
    return [(call.seq, call.op, call.size_bytes) for call in reading.waiting_calls.values()]


def collective(seq, op=ALL_REDUCE):
    return event(Site.GLOO_ENQUEUE, seq, seq=seq, op=op, elements=10, dtype=FLOAT32)


def test_the_oldest_collective_is_a_waiting_call_once_it_has_been_the_oldest_for_two_ticks(tracker):
    assert waiting_calls(tracker, 0, collective(5), collective(6, BROADCAST)) == []
    assert waiting_calls(tracker, 1) == []
    assert waiting_calls(tracker, 2) == waiting_calls(tracker, 3) == [(5, pb.OP_ALL_REDUCE, 40)]
    assert waiting_calls(tracker, 4, event(Site.GLOO_FINISH, 5)) == []
    assert waiting_calls(tracker, 6) == [(6, pb.OP_BROADCAST, 40)]
    assert waiting_calls(tracker, 7, event(Site.GLOO_FINISH, 6)) == waiting_calls(tracker, 9) == []


def test_a_waiting_call_has_no_size_where_members_may_differ(tracker):
    waiting_calls(tracker, 0, collective(5, ALL_TO_ALL))
    assert waiting_calls(tracker, 2) == [(5, pb.OP_ALL_TO_ALL, 0)]


@pytest.mark.parametrize("failed_seq", [1, 5])
def test_a_group_that_is_made_again_does_not_wait_in_the_call_that_failed(tracker, failed_seq):
    failed = collective(failed_seq)._replace(work=99)
    waiting_calls(tracker, 0, failed, collective(1), event(Site.GLOO_FINISH, 1))
    assert waiting_calls(tracker, 2) == []
    assert after(tracker) == ([], [GroupProgress(1, 1)])


def test_after_a_gap_nothing_looks_stuck_and_an_end_without_its_start_is_no_row(tracker):
    after(tracker, event(Site.GLOO_ENQUEUE, 5, seq=5), *receive(8, 3), event(Site.GLOO_WAIT, 8))
    tracker.interrupt()
    assert after(tracker, event(Site.GLOO_FINISH, 5)) == ([], [GroupProgress(-1, -1, -1)])


def test_only_a_receive_that_is_waited_on_awaits_its_peer_and_a_failed_one_is_no_row(tracker):
    assert after(tracker, *receive(8, 3), *receive(9, 2)) == ([], [GroupProgress(-1, -1, -1)])
    assert after(tracker, event(Site.GLOO_WAIT, 9)) == ([], [GroupProgress(-1, -1, 2)])
    assert after(tracker, event(Site.GLOO_WAITED, 9, failed=1)) == ([], [GroupProgress(-1, -1, -1)])


@pytest.mark.parametrize("site", [Site.GLOO_SEND, Site.GLOO_RECV])
def test_a_send_or_receive_begins_when_the_job_waits_for_it(tracker, site):
    tracker.add([event(site, THREAD, peer=3, time_ns=10), event(Site.GLOO_WORK, 8, address=THREAD)])
    tracker.add([event(Site.GLOO_WAIT, 8, time_ns=60), event(Site.GLOO_WAITED, 8, time_ns=70)])
    tracker.fill(reading := RankReading(), 0, 0, lambda membership, last: -1)
    (rows,) = reading.operations.values()
    assert [list(rows[name]) for name in ("start_ns", "end_ns", "peer")] == [[60], [70], [3]]


def test_a_rank_outside_its_group_turns_its_source_off(tracker):
    assert after(tracker, event(Site.GLOO_ENQUEUE, 5, seq=5, rank=4), event(Site.GLOO_ENQUEUE, 6, seq=6)) == (
        [],
        [],
    )
    assert "rank 4 of 4" in tracker.notes.pop()


def test_endless_groups_and_requests_take_bounded_room(tracker):
    many = (event(Site.GLOO_ENQUEUE, number, seq=1, name=number | 1 << 63) for number in range(10_000))
    assert len(after(tracker, *many)[1]) == 1024
    assert "had no end" in tracker.notes.pop()


def test_a_build_whose_waits_end_unseen_gets_a_message_and_no_awaited_peer(tracker):
    twice = [*receive(8, 3), event(Site.GLOO_WAIT, 8)] * 2
    assert after(tracker, *twice) == ([], [GroupProgress(-1, -1, -1)])
    assert "ends are not seen" in tracker.notes.pop()


def test_a_work_that_contradicts_its_group_turns_torchs_source_off(tracker):
    assert after(tracker, event(Site.TORCH_ENQUEUE, 0, seq=5, failed=1)) == ([], [])
    assert not tracker.sees_torch
    assert "torch operations are off" in tracker.notes.pop()


WAITING = Snapshot(9, 0, last_enqueued=9, last_started=7, works=[Work(8, False, True)], locked=False)


@pytest.mark.parametrize(
    ("before", "now", "queue"),
    [
        ({}, {}, pb.DEVICE_QUEUE_NOT_STARTED),
        ({}, {"last_started": 8}, pb.DEVICE_QUEUE_STARTED),
        # The watchdog was in the middle of a pass.
        ({}, {"locked": True}, pb.DEVICE_QUEUE_NOT_STARTED),
        # It is stuck, or has not yet looked at this work.
        ({"locked": True}, {"locked": True}, pb.DEVICE_QUEUE_PENDING),
        ({"works": [Work(7, False, True)]}, {}, pb.DEVICE_QUEUE_PENDING),
        # What started is on another stream, or may be the send with the same number.
        ({}, {"last_started": 9}, pb.DEVICE_QUEUE_PENDING),
        ({}, {"last_started": 8, "transfers": 8}, pb.DEVICE_QUEUE_PENDING),
    ],
)
def test_a_gpu_is_said_to_have_started_or_not_only_when_that_is_sure(before, now, queue):
    assert _device_queue(WAITING.works[0], WAITING._replace(**now), WAITING._replace(**before)) == queue


def xla_call(launch, device=0, time_s=0):
    """The events of one of XLA's collectives. The last is its end."""
    sites = (Site.XLA_ALL_REDUCE, Site.XLA_LAUNCH, Site.XLA_GROUP, Site.XLA_FINISH)
    fields = {
        "seq": launch,
        "device": device,
        "rank": device,
        "name": ord("0") + device,
        "time_ns": time_s * 10**9,
    }
    return [event(site, THREAD + device, **fields) for site in sites]


def test_xlas_numbers_start_with_the_first_launch_that_is_seen_whole(tracker):
    assert after(tracker, *xla_call(6), *xla_call(6)) == ([], [GroupProgress()])
    first = 7 << 20
    calls = [*xla_call(7), *xla_call(7), *xla_call(8)[:-1]]
    assert after(tracker, *calls) == ([first, first + 1], [GroupProgress(8 << 20, first + 1)])
    tracker.interrupt()
    assert after(tracker, *xla_call(8)[-1:], *xla_call(8)) == ([], [GroupProgress()])
    assert after(tracker, *xla_call(9))[0] == [9 << 20]


def test_a_shutdown_is_reported_until_the_process_may_have_connected_again(tracker):
    def shutdown_ns(*new_events):
        reading = RankReading()
        tracker.add(new_events)
        tracker.fill(reading, 0, 100, lambda membership, last: -1)
        return reading.shutdown_ns

    shutdown = event(Site.XLA_SHUTDOWN, 0, time_ns=5)
    assert shutdown_ns(*xla_call(1)) is None
    assert shutdown_ns(shutdown) == shutdown_ns(*xla_call(2)) == 105
    assert shutdown_ns(event(Site.XLA_CONNECT, 0)) is None
    assert shutdown_ns(shutdown) == 105
    tracker.interrupt()
    assert shutdown_ns() is None


def test_a_device_is_followed_until_the_others_have_long_gone_on_without_it(tracker):
    def followed(*calls):
        reading = RankReading()
        tracker.add(each for device, time_s in calls for each in xla_call(1, device, time_s))
        tracker.fill(reading, 0, 0, lambda membership, last: -1)
        return [membership.group_rank for membership in reading.progress]

    assert followed((2, 0), (0, 0), (1, 0)) == [0]
    assert followed(*((device, time_s) for time_s in range(1, 10) for device in (2, 1))) == [0]
    assert followed((2, 10), (1, 10)) == [1]


def test_steps_far_apart_lose_no_collective_whichever_device_calls_first_and_last(tracker):
    steps = (xla_call(step, device, 60 * step) for step in range(4) for device in (1, 0, 2))
    assert after(tracker, *(each for call in steps for each in call))[0] == [1 << 20, 2 << 20, 3 << 20]


def test_one_gpu_in_two_communicators_of_one_name_keeps_both_its_ranks(tracker):
    reading = RankReading()
    tracker.add(event(Site.NCCL_ALL_REDUCE, THREAD, rank=rank) for rank in (2, 3))
    tracker.fill(reading, 0, 0, lambda membership, last: -1)
    assert [(each.group_rank, each.group_size) for each in reading.progress] == [(2, 4), (3, 4)]
