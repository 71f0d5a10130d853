"""The gloo probes on a real job. With `-m long`, on other releases of torch, which are downloaded."""

from pathlib import Path

import pytest

from edge_agent.collector import GroupProgress
from edge_agent.collectors.collectives.uprobes import HIT_COST_NS
from edge_agent.ebpf import kernel, toolchain
from edge_agent.ebpf.plan import Field
from rankwatch.v1 import events_pb2 as pb
from tests.edge_agent.ebpf.releases import pinned_and, python_with
from tests.edge_agent.ebpf.watching import Watcher, breakpoints, need_uprobes
from tests.jobs import Job, wait_until

pytestmark = pytest.mark.live

# What `gloo_job.py` does in the world group in each round. The last is DDP's bucket of five floats.
ROUND = [
    (pb.OP_ALL_REDUCE, 400),
    (pb.OP_BROADCAST, 100),
    (pb.OP_ALL_GATHER, 120),
    (pb.OP_ALL_TO_ALL, 24),
    (pb.OP_BARRIER, 0),
    (pb.OP_ALL_REDUCE, 20),
]


@pytest.fixture(scope="module", params=pinned_and("2.4.1", "2.8.0", "2.16.0"))
def job(request, tmp_path_factory):
    need_uprobes()
    folder = tmp_path_factory.mktemp("gloo")
    python = python_with(request.param, folder)
    script = Path(__file__).with_name("gloo_job.py")
    with Job(folder, script=script, ranks=3, switched=True, python=python) as running:
        running.wait_for_steps(3)
        running.pids = [running.pid(rank) for rank in range(3)]
        yield running


def watch_rounds(watcher, rounds=8):
    steps = lambda rank: watcher.marks(rank).count(pb.MARK_GRADIENTS_QUEUED)  # noqa: E731
    watcher.attach().until(lambda: min(map(steps, range(len(watcher.ranks)))) >= rounds, "some rounds")
    return watcher


@pytest.fixture(scope="module")
def seen(job):
    with Watcher(job.pids) as watcher:
        return watch_rounds(watcher)


def collectives(watcher, rank, group="0"):
    return {row.seq: row for row in watcher.group(rank, group) if row.seq >= 0}


def test_nothing_of_torch_is_turned_off(seen):
    # In some releases not all of NCCL can be read, which a gloo job does not need.
    assert [note for note in seen.health.detail.split("; ") if note and "NCCL" not in note] == []


def test_members_agree_on_numbers_though_they_send_and_receive_unequally(seen):
    ranks = [collectives(seen, rank) for rank in range(3)]
    shared = sorted(set.intersection(*map(set, ranks)))
    assert len(shared) >= 5 * len(ROUND)
    assert shared == list(range(shared[0], shared[-1] + 1))
    first = next(seq for seq in shared if ranks[0][seq].size_bytes == 400)
    for seq in shared:
        rows = [rank[seq] for rank in ranks]
        assert {(row.op, row.size_bytes) for row in rows} == {ROUND[(seq - first) % len(ROUND)]}
        if rows[0].op != pb.OP_BROADCAST:
            assert max(row.start_ns for row in rows) < min(row.end_ns for row in rows)


def test_subgroups_have_one_name_on_all_members_and_their_own_ranks(seen):
    memberships = {
        (rank, rows[0].size_bytes): membership
        for rank in range(3)
        for membership, rows in seen.rows[rank].items()
        if membership.group_size == 2
    }
    assert {key: membership.group_rank for key, membership in memberships.items()} == {
        (1, 56): 0,
        (2, 56): 1,
        (1, 18): 0,
        (2, 18): 1,
    }
    assert (
        memberships[1, 56].group
        == memberships[2, 56].group
        != memberships[1, 18].group
        == memberships[2, 18].group
    )
    assert {(membership.source, membership.timing) for membership in memberships.values()} == {
        ("gloo", pb.TIMING_BLOCKING)
    }


def test_sends_and_receives_have_their_peer_their_size_and_their_true_end(seen):
    sends, receives = ([row for row in seen.group(rank, "0") if row.seq < 0] for rank in (0, 1))
    assert {(row.op, row.peer, row.size_bytes) for row in sends} == {(pb.OP_SEND, 1, 80), (pb.OP_SEND, 1, 3)}
    assert {(row.op, row.peer, row.size_bytes) for row in receives} == {
        (pb.OP_RECV, 0, 80),
        (pb.OP_RECV, 0, 3),
    }
    # The receiver is there first, and cannot leave until the send has begun.
    starts = [row.start_ns for row in sends if row.size_bytes == 80]
    assert any(row.start_ns < start < row.end_ns for row in receives for start in starts)


def test_a_step_with_two_backward_passes_has_one_step_mark(seen):
    marks = seen.marks(0)
    first = marks.index(pb.MARK_GRADIENTS_QUEUED) + 1
    assert marks[first : first + 12] == [pb.MARK_BACKWARD, pb.MARK_BACKWARD, pb.MARK_GRADIENTS_QUEUED] * 4


def world_positions(watcher):
    return [
        place
        for each in watcher.latest
        for membership, place in each.progress.items()
        if membership.group == "0"
    ]


def test_progress_shows_who_waits_for_whom_in_a_hang(job):
    def hung():
        stalled, receiver, ahead = world_positions(watcher)
        last = stalled.entered
        return (stalled, receiver, ahead) == (
            GroupProgress(last, last),
            GroupProgress(last, last, 0),
            GroupProgress(last + 1, last),
        )

    with Watcher(job.pids) as watcher:
        watch_rounds(watcher, 2)
        job.set_faults(True)
        try:
            watcher.until(hung, "the hang to show")
        finally:
            job.set_faults(False)


def test_over_its_budget_it_detaches_says_so_and_still_follows_progress(job, monkeypatch):
    with Watcher(job.pids) as watcher:
        watch_rounds(watcher, 2)
        attached = breakpoints(job.pids[1])
        for emulated in HIT_COST_NS:
            monkeypatch.setitem(HIT_COST_NS, emulated, 10**12)
        watcher.until(lambda: watcher.latest[1].partial, "probes to be shed")
        assert "watching the-job for" in watcher.health.detail
        watcher.until(lambda: breakpoints(job.pids[1]) < attached, "the busy probes to come off")
        watcher.forget()
        watcher.tick()
        before = world_positions(watcher)[1].entered
        watcher.until(lambda: world_positions(watcher)[1].entered > before + 12, "progress from memory")
        assert before > 0
        assert not any(watcher.rows)


@pytest.mark.long
def test_kernels_without_uprobe_links_see_the_same_and_are_left_clean(job, monkeypatch):
    monkeypatch.setattr(kernel, "has_links", lambda: False)
    with Watcher(job.pids[:1], world_size=3) as watcher:
        watch_rounds(watcher, 3)
        assert {(row.op, row.size_bytes) for row in collectives(watcher, 0).values()} == set(ROUND)
        assert breakpoints(job.pids[0]) > 0
        assert breakpoints(job.pids[1]) == 0
    wait_until(lambda: breakpoints(job.pids[0]) == 0, "the breakpoints to go")


@pytest.mark.parametrize(
    ("change", "message"), [({Field.GROUP_RANK: 8}, "layout is in doubt"), ({Field.GROUP_NAME: 8}, "no name")]
)
@pytest.mark.long
def test_a_layout_that_proves_wrong_in_the_job_gives_a_message_and_no_numbers(
    job, monkeypatch, change, message
):
    def misled(descriptor, kind):
        plan = toolchain.plan_library(descriptor, kind)
        plan.offsets |= change
        return plan

    monkeypatch.setattr("edge_agent.ebpf.attacher.plan_library", misled)
    with Watcher(job.pids[1:2], world_size=3) as watcher:
        watch_rounds(watcher, 3)
    assert watcher.health.state == pb.COLLECTOR_STATE_DEGRADED
    assert message in watcher.health.detail
    assert not watcher.rows[0]
    assert not watcher.latest[0].progress
