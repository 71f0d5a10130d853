"""Captures of kernels and of GPU memory, and the snapshot of a GPU that ran out."""

import re
from pathlib import Path

from tests import timed_gpu
from tests.edge_agent.captures.capturing import first_growth, place_of
from tests.gpu_checks.rig import note
from tests.jobs import wait_until

LEAK = place_of("# the leak", Path(timed_gpu.__file__).parent / "jobs" / "guarded.py")


def capture(rig, job, name, types, steps):
    folder = rig.folder / name
    rig.rankwatch("capture", job.pid(0), "--types", types, "--steps", steps, "--out", folder)
    return rig.rankwatch("analyze", folder)


def launch_us_after_graph(job, number):
    job.plant(0, graphs=number)
    # This fails at once if the graph has ended the job.
    while not (said := re.search(rf"graph={number} launch_us=(\S+)\n", job.log(0))):
        job.wait_for_steps()
    return float(said[1])


def test_three_kernel_captures_with_graphs_between_them(rig):
    with rig.job("guarded") as job:
        job.wait_for_steps(2)
        launches_us = [launch_us_after_graph(job, 1)]
        for number in (2, 3, 4):
            report = capture(rig, job, f"kernels-{number}", "gpu,gpu_kernel", steps=3)
            [rank] = report["ranks"]
            assert rank["compute_us"] > 0
            assert rank["comm_us"] > 0
            assert all(step["loss"] is not None for step in rank["steps"])
            assert "gpu_utilization_ratio" in {row["name"] for row in report["counters"]}
            launches_us.append(launch_us_after_graph(job, number))
        note(f"microseconds for a launch, before the captures and after each: {launches_us}")
        job.wait_for_steps(2)


def test_a_memory_capture_names_the_line_that_leaks(rig):
    with rig.job("guarded", ranks=1) as job:
        job.plant(0, keep_mb=2)
        job.wait_for_steps(2)
        pool = capture(rig, job, "memory", "memory", steps=20)["memory"][0]
        assert (pool["device"], first_growth(pool)) == ("cuda:0", LEAK)
        job.wait_for_steps(2)


def test_running_out_of_memory_leaves_a_snapshot(rig):
    folder = rig.folder / "history"
    history = "--memory-history", "--memory-history-dir", folder, "--memory-history-frames", 0
    with rig.job("guarded", ranks=1, run=history) as job:
        job.plant(0, keep_mb=2)
        job.wait_for_steps(15)
        job.plant(0, run_out=True)
        wait_until(lambda: "ran out of memory" in job.log(0), "the job to run out")
        job.wait_for_steps(2)
    report = rig.rankwatch("analyze", folder)
    assert "out_of_memory" in {finding["kind"] for finding in report["findings"]}
    assert first_growth(report["memory"][0]) == LEAK
