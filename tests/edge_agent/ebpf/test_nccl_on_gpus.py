"""The NCCL and CUDA probes on real jobs with real GPUs."""

import os

import pytest

from rankwatch.v1 import events_pb2 as pb
from rankwatch.v1.measures_pb2 import MEASURE_CUDA_MALLOCS_PER_S
from tests.edge_agent.ebpf.watching import Watcher
from tests.jobs import Job

pytestmark = [pytest.mark.gpu, pytest.mark.live]


def gpu_job(folder, ranks, *arguments, **settings):
    import torch

    if torch.cuda.device_count() < ranks:
        pytest.skip(f"this test needs {ranks} NVIDIA GPUs")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(ranks)))
    environment = {"CUDA_VISIBLE_DEVICES": visible, "NCCL_SOCKET_IFNAME": "lo"}
    return Job(folder, *arguments, ranks=ranks, environment=environment, **settings)


def watch(job, steps):
    job.wait_for_steps()
    with Watcher([job.pid(rank) for rank in range(job.ranks)]) as watcher:
        watcher.attach().until(lambda: watcher.marks(0).count(pb.MARK_BACKWARD) >= steps, "steps")
    assert watcher.health == (pb.COLLECTOR_STATE_OK, "")
    return watcher


def test_a_leak_on_one_gpu_shows_as_cuda_allocations(tmp_path):
    with gpu_job(tmp_path, 1, "--leak-rank", 0, "--leak-mb-per-s", 200) as job:
        watcher = watch(job, 40)
    assert sum(reading.samples[MEASURE_CUDA_MALLOCS_PER_S] for reading in watcher.readings[0]) > 0
    assert {(seat.source, seat.group_size) for seat in watcher.rows[0]} == {("torch", 1)}


def test_ranks_attached_mid_run_agree_on_the_communicator_and_its_numbers(tmp_path):
    with gpu_job(tmp_path, 2, "--extra-all-reduces", 2) as job:
        watcher = watch(job, 40)
    [first], [second] = (list(rows) for rows in watcher.rows)
    assert (first.group_rank, first.counter, first.group_size) == (0, "", 2)
    assert first._replace(group_rank=1) == second
    sizes = [{row.seq: row.size_bytes for row in watcher.group(rank, first.group)} for rank in range(2)]
    shared = sizes[0].keys() & sizes[1].keys()
    assert len(shared) > 100
    assert min(shared) > 0
    assert all(sizes[0][seq] == sizes[1][seq] for seq in shared)
    assert len({sizes[0][seq] for seq in shared}) == 2


def test_a_pipelines_sends_and_receives_are_seen(tmp_path):
    with gpu_job(tmp_path, 2, script="train_pipeline.py") as job:
        watcher = watch(job, 40)
    for rows in watcher.rows:
        seen = {(row.op, row.size_bytes) for each in rows.values() for row in each}
        assert {(pb.OP_SEND, 4096), (pb.OP_RECV, 4096)} <= seen
