"""A real gloo job whose environment says nothing of its ranks, and whose ranks then make different calls."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from edge_agent.collector import GroupProgress, JobIdentity
from rankwatch.v1 import events_pb2 as pb
from tests.edge_agent.ebpf.watching import Watcher, need_uprobes
from tests.jobs import Job, free_port, wait_until

pytestmark = pytest.mark.live

ALL_REDUCE = ("dist.all_reduce(ones(10), group=group)", pb.OP_ALL_REDUCE, 40)
# What most ranks call, and what rank 1 calls. All of these hang.
MISMATCHES = [
    (ALL_REDUCE, ("dist.broadcast(ones(10), 0, group)", pb.OP_BROADCAST, 40)),
    (ALL_REDUCE, ("dist.broadcast(ones(10), 1, group)", pb.OP_BROADCAST, 40)),
    (ALL_REDUCE, ("dist.barrier(group)", pb.OP_BARRIER, 0)),
    (ALL_REDUCE, ("dist.all_gather([ones(10) for _ in 'abc'], ones(10), group)", pb.OP_ALL_GATHER, 120)),
]


@pytest.fixture(scope="module")
def watcher(tmp_path_factory):
    need_uprobes()
    folder = tmp_path_factory.mktemp("spawned")
    with Job(folder, free_port(), folder, script=Path(__file__).with_name("spawned_job.py"), ranks=1):
        files = [folder / f"pid{rank}" for rank in range(3)]
        wait_until(lambda: all(file.exists() and file.read_text() for file in files), "the ranks to start")
        with Watcher([int(file.read_text()) for file in files]) as watching:
            watching.folder = folder
            yield watching


def places(watcher):
    return [[(each.group, each.group_rank, each.group_size) for each in rows] for rows in watcher.rows]


def test_groups_have_their_true_ranks_whatever_discovery_believes_and_when_it_changes_its_mind(watcher):
    true = watcher.ranks
    alone = [replace(rank, rank=0, job=JobIdentity(f"{rank.pid}", "alone", 1)) for rank in true]
    shifted = [replace(rank, rank=(rank.rank + 1) % 3) for rank in true]
    watcher.ranks = alone
    watcher.attach()
    for watcher.ranks in (alone, shifted, true):
        watcher.forget()
        watcher.until(lambda: all(watcher.rows), "collectives")
        assert places(watcher) == [[("0", rank, 3)] for rank in range(3)]
        assert not any(reading.partial for readings in watcher.readings for reading in readings)


def test_ranks_in_different_calls_each_report_their_own_under_one_number(watcher):
    watcher.attach()
    (watcher.folder / "next").write_text(json.dumps([[call[0] for call in pair] for pair in MISMATCHES]))
    (watcher.folder / "next").replace(watcher.folder / "calls")
    expected = [[(2, *pair[rank == 1][1:]) for pair in MISMATCHES] for rank in range(3)]
    watcher.until(lambda: all(len(calls) == len(MISMATCHES) for calls in watcher.waiting_calls()), "hangs")
    assert watcher.waiting_calls() == expected
    for reading in watcher.latest:
        assert {reading.progress[each] for each in reading.waiting_calls} == {GroupProgress(2, 1)}
