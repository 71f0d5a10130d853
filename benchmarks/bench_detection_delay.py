"""How long after a fault is planted in a real job `rankwatch up` reports it, on the wall clock."""

import argparse
import os
import signal
import tempfile
import time
from pathlib import Path

from tests.end_to_end.watching import watch
from tests.jobs import Job
from tests.servers import start_up

SLOW_RANK, LEAKING_RANK, STOPPED_RANK = 2, 1, 3
# The job must have been steady for a while before a leak can be detected.
STEADY_STEPS = 400
# What a user has without rankwatch: a slow rank and a leak go unreported, and a hang lasts until this.
GLOO_DEFAULT_TIMEOUT_S = 1800


def measure(folder: Path) -> None:
    faults = [
        "--slow-rank",
        SLOW_RANK,
        "--slow-ratio",
        0.25,
        "--leak-rank",
        LEAKING_RANK,
        "--leak-mb-per-s",
        5,
    ]
    with (
        Job(folder, *faults, ranks=4, switched=True) as job,
        start_up(folder, "--only-tree", os.getpid()) as up,
    ):
        watched = watch(up, job)
        watched.wait_for_steps(STEADY_STEPS)
        print(f"4 ranks, {1000 * watched.job()['step_time_s']:.0f} ms a step")

        def report(kind: str, rank: int, since_s: float, target_s: int) -> dict:
            record = watched.wait_for(kind, ranks=[rank])
            print(f"{kind:<14} rank {rank} after {time.monotonic() - since_s:5.1f} s (target {target_s} s)")
            return record

        job.set_faults(True)
        planted_s = time.monotonic()
        report("straggler", SLOW_RANK, planted_s, 15)
        leak = report("memory_growth", LEAKING_RANK, planted_s, 90)
        print(f"{'':<14} rate {leak['evidence']['bytes_per_s'] / 1e6:.2f} MB/s, planted 5.00")
        os.kill(job.pid(STOPPED_RANK), signal.SIGSTOP)
        report("hang", STOPPED_RANK, time.monotonic(), 30)
        print(f"{'':<14} baseline: gloo's default timeout is {GLOO_DEFAULT_TIMEOUT_S} s")
        print(f"All that was blamed: {sorted(watched.blamed())}")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measure(Path(folder))


if __name__ == "__main__":
    main()
