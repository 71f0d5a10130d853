"""The timed GPU keeps time, and refuses what CUDA refuses."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.timed_gpu import TimedGpus

pytestmark = pytest.mark.live

PRODUCT_MS = 2 * 8192**3 / 10e12 * 1000


@pytest.fixture(scope="module")
def gpus(tmp_path_factory):
    return TimedGpus(tmp_path_factory.mktemp("gpu"), memory_bytes=40 << 30, noise_ratio=0)


@pytest.fixture(scope="module")
def seen(gpus):
    script = Path(__file__).parent / "jobs" / "single_gpu.py"
    output = subprocess.check_output([sys.executable, script], env=os.environ | gpus.environment(), text=True)
    return {name: result for line in output.splitlines() for name, result in json.loads(line).items()}


def test_a_product_lasts_as_its_size_says_while_the_host_goes_on(seen):
    assert seen["product"] == {"ms": pytest.approx(PRODUCT_MS, abs=0.1), "done_at_once": False}


def test_a_graphs_branches_run_side_by_side(seen):
    assert seen["replay"]["ms"] == pytest.approx(2 * PRODUCT_MS, abs=0.1)


def test_small_copies_keep_their_values(seen):
    assert seen["copied"] == [1.5, 2.5]


def test_a_full_launch_queue_stops_the_host(seen):
    assert seen["full_queue_s"] >= 0.5


def test_memory_runs_out_and_costs_no_ram(seen):
    assert 37 <= seen["memory"]["held_gib"] <= 39
    assert seen["memory"]["resident_gib"] < 2


def test_the_profiler_gets_each_kernel_with_its_operator(seen):
    assert seen["kernels"] == pytest.approx({"aten::mm": PRODUCT_MS * 1000, "aten::clamp_min_": 10}, rel=0.05)


def test_another_threads_query_breaks_a_global_capture_unless_that_thread_is_relaxed(seen, gpus):
    assert seen["captures_survive"] == {
        "relaxed thread": True,
        "thread-local capture": True,
        "global capture": False,
    }
    assert [(call.function, call.on_main_thread) for call in gpus.capture_breaks(0)] == [
        ("cudaEventQuery", False)
    ]


@pytest.mark.usefixtures("seen")
def test_waits_for_the_gpu_are_counted(gpus):
    waits = [call for call in gpus.syncs(0) if call.function == "cudaEventSynchronize"]
    assert [call.on_main_thread for call in waits] == [True, True]
