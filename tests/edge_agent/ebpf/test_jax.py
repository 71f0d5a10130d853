"""The probes on XLA's CPU collectives, in a real JAX job that was running before they were attached.

With `-m long`, on other releases of JAX, which are downloaded.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from edge_agent.collector import GroupProgress
from rankwatch.v1 import events_pb2 as pb
from tests.edge_agent.ebpf.releases import pinned_and
from tests.edge_agent.ebpf.watching import Watcher, need_uprobes
from tests.frameworks.packages import installed
from tests.jobs import Job

pytestmark = pytest.mark.live


@pytest.fixture(scope="module", params=pinned_and("0.8.2", "0.9.2"))
def job(request, tmp_path_factory):
    need_uprobes()
    folder = tmp_path_factory.mktemp("jax")
    packages = [installed("jax")]
    if request.param != "pinned":
        packages.insert(0, folder / "packages")
        install = [
            sys.executable,
            "-m",
            "uv",
            "pip",
            "install",
            "--quiet",
            "--no-deps",
            "--target",
            packages[0],
        ]
        subprocess.run([*install, f"jax=={request.param}", f"jaxlib=={request.param}"], check=True)
    environment = {"PYTHONPATH": os.pathsep.join(map(str, packages)), "JAX_PLATFORMS": "cpu"}
    script = Path(__file__).with_name("jax_job.py")
    with Job(folder, folder, script=script, ranks=3, environment=environment) as running:
        running.wait_for_steps(3)
        running.stall = folder / "stall"
        yield running


@pytest.fixture(scope="module")
def watcher(job):
    with Watcher([job.pid(rank) for rank in range(3)]) as watching:
        watching.attach().until(
            lambda: min(len(collectives(watching, rank)) for rank in range(3)) > 60, "steps"
        )
        yield watching


def collectives(watcher, rank):
    return {
        (place.group, place.counter, row.seq): row
        for place, rows in watcher.rows[rank].items()
        for row in rows
    }


def test_a_process_with_two_devices_is_one_member_of_each_group(watcher):
    assert watcher.health == (pb.COLLECTOR_STATE_OK, "")
    for rank, rows in enumerate(watcher.rows):
        assert {(place.source, place.timing) for place in rows} == {("xla", pb.TIMING_BLOCKING)}
        assert {(place.group_rank, place.group_size) for place in rows} == {(rank, 3)}
        assert len({place.group for place in rows}) == 2


def test_equal_numbers_are_the_same_collective_on_all_ranks(watcher):
    ranks = [collectives(watcher, rank) for rank in range(3)]
    shared = set.intersection(*map(set, ranks))
    assert len(shared) >= 40
    matched = [[rank[key] for rank in ranks] for key in shared]
    kinds = {pb.OP_ALL_REDUCE, pb.OP_ALL_GATHER, pb.OP_REDUCE_SCATTER, pb.OP_ALL_TO_ALL, pb.OP_UNSPECIFIED}
    assert {tuple(row.op for row in rows) for rows in matched} == {(op,) * 3 for op in kinds}
    for rows in matched:
        if rows[0].op != pb.OP_UNSPECIFIED:
            assert max(row.start_ns for row in rows) < min(row.end_ns for row in rows)
    for rows in watcher.rows[0].values():
        assert [row.seq for row in rows] == sorted({row.seq for row in rows})


def test_progress_shows_the_process_that_never_arrived(job, watcher):
    job.stall.touch()
    try:
        watcher.until(lambda: list(map(len, watcher.waiting_calls())) == [1, 0, 1], "the hang to show")
    finally:
        job.stall.unlink()
    [(place, call)] = watcher.latest[0].waiting_calls.items()
    waiting, absent, other = (
        reading.progress[place._replace(group_rank=rank)] for rank, reading in enumerate(watcher.latest)
    )
    assert call.op == pb.OP_ALL_REDUCE
    assert waiting == other == GroupProgress(call.seq, absent.entered)
    assert absent.completed == absent.entered < call.seq
