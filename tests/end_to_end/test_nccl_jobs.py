"""Verdicts on unmodified CUDA and NCCL jobs that were running before rankwatch, on timed GPUs.

`benchmarks/bench_gpu.py` has every layout, and how long each verdict takes.
"""

import json

import pytest

from tests.edge_agent.ebpf.watching import need_uprobes
from tests.end_to_end import on_timed_gpus as gpus
from tests.end_to_end.on_timed_gpus import CULPRIT
from tests.servers import rankwatch

pytestmark = [pytest.mark.live, pytest.mark.light, pytest.mark.timeout(600)]
each_layout = pytest.mark.parametrize("layout", ["ddp", "fsdp"])


def verdict(watched, kind, ranks=None):
    record = watched.verdict(kind, ranks).record
    assert record, json.dumps([watched.job(), watched.anomalies()], indent=1)
    return record


def is_healthy_and_measured(watched, timing):
    watched.wait_for_steps(30)
    job = watched.job()
    assert (job["state"], job["coverage"]["timing"], watched.anomalies()) == ("healthy", timing, [])
    assert abs(watched.step_time_error()) < 0.05


@each_layout
def test_from_outside(tmp_path, layout):
    need_uprobes()
    with (
        gpus.started(tmp_path, layout, gpus.OUTSIDE) as job,
        gpus.watched(tmp_path, job, gpus.OUTSIDE) as watched,
    ):
        is_healthy_and_measured(watched, "enqueue")

        job.slow_host(CULPRIT, 0.15)
        verdict(watched, "straggler", [CULPRIT])
        job.slow_host(CULPRIT, 0)
        assert watched.recovers()

        job.stuck_gpu(CULPRIT)
        assert verdict(watched, "hang")["ranks"] in ([], [CULPRIT])
        assert {rank for _, rank in watched.named()} == {CULPRIT}


@each_layout
def test_a_look_names_a_slow_gpu(tmp_path, layout):
    """Once by the command that the slowdown gives, and once by the early look of `--diagnose`."""
    need_uprobes()
    with gpus.started(tmp_path, layout, gpus.OUTSIDE) as job:
        with gpus.watched(tmp_path / "by-hand", job, gpus.OUTSIDE) as watched:
            is_healthy_and_measured(watched, "enqueue")
            job.slow_gpu(CULPRIT, 1.3)
            slowdown = verdict(watched, "slowdown", [])
            assert any("rankwatch device-timing" in advice for advice in slowdown["advice"])
            done = rankwatch(
                "device-timing", slowdown["job"], "--seconds", 20, "--json", "--http", watched.http
            )
            assert json.loads(done.stdout)["ranks_timed"] == job.ranks, done.stderr
            verdict(watched, "straggler", [CULPRIT])
            assert watched.named() == {("straggler", CULPRIT)}

        with gpus.watched(tmp_path / "by-itself", job, gpus.DIAGNOSE) as watched:
            verdict(watched, "straggler", [CULPRIT])
            assert watched.named() == {("straggler", CULPRIT)}


@each_layout
def test_with_device_timing(tmp_path, layout):
    mode = gpus.DEVICE_TIMING
    with gpus.started(tmp_path, layout, mode) as job, gpus.watched(tmp_path, job, mode) as watched:
        is_healthy_and_measured(watched, "device_duration")

        job.slow_gpu(CULPRIT, 1.1)
        assert verdict(watched, "straggler", [CULPRIT])["cause"] == "gpu_slow"
        job.slow_gpu(CULPRIT, 1)
        assert watched.recovers()

        job.stuck_gpu(CULPRIT)
        assert verdict(watched, "hang", [CULPRIT])["cause"] == "gpu_stuck"
        assert {rank for _, rank in watched.named()} == {CULPRIT}


def test_a_gpu_that_is_stuck_inside_a_graph_is_a_hang_with_no_name(tmp_path):
    need_uprobes()
    with gpus.started(tmp_path, "graph", gpus.OUTSIDE) as job:
        job.wait_for_steps(12)
        with gpus.watched(tmp_path, job, gpus.OUTSIDE) as watched:
            is_healthy_and_measured(watched, "enqueue")
            job.stuck_gpu(CULPRIT)
            assert "inside a CUDA graph" in verdict(watched, "hang", [])["advice"][0]
