"""What each type of capture, at its defaults, costs jobs that are hard on a profiler.

The baseline of each cell is the same job just before the capture. The jobs start with nothing of rankwatch,
so attaching the probe is part of the cost. NVML is the stand-in.
"""

import argparse
import bisect
import re
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

from edge_agent.captures.recorder.node_capture import record
from edge_agent.captures.recorder.plan import TYPES, Plan
from edge_agent.captures.recorder.processes import ProcessRef
from edge_agent.captures.recorder.stacks.sampling import StackSampler
from rankwatch._internal.captures.model import CaptureRequest, checked
from tests.edge_agent.probe.listening import run_prefix
from tests.jobs import FRAMEWORKS, Job
from tests.timed_gpu import TimedGpus, TimedJob

HOSTILE = Path(__file__).parent / "hostile_job.py"
JOBS = "hot_loop", "tiny_operators", "allocations", "recursion", "threads", "trainer", "server", "timed_gpu"
# `default` is what `rankwatch capture` records when no type is named.
CAPTURES = "default", *TYPES
MAX_HELD_S, MAX_DURING_RATIO, MAX_GROWTH_MB = 1.0, 1.5, 256
# Two undisturbed stretches differ by up to this much on a shared machine.
MAX_AFTER_RATIO = 1.1
BASELINE_S, WARM_UP_S, POLL_S = 3.0, 2.0, 0.01
# The probe says that it has begun within this time.
STATUS_DELAY_S = 0.05
STEP_LINE = re.compile(rb"^rank=0 step=\d+ loss=\S+ step_ms=(\S+)\n", re.MULTILINE)


class Cost(NamedTuple):
    step_ms: float
    held_s: float
    during_ratio: float
    growth_mb: float
    after_ratio: float
    outcome: str

    @property
    def passes(self) -> bool:
        limits = MAX_HELD_S, MAX_DURING_RATIO, MAX_GROWTH_MB, MAX_AFTER_RATIO
        return "failed" not in self.outcome and all(a <= b for a, b in zip(self[1:5], limits, strict=True))


class Steps:
    """Follows a log, to learn when each step ended."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._sizes: list[tuple[int, float]] = []
        self._closed = threading.Event()
        threading.Thread(target=self._follow, daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def between(self, start_s: float, end_s: float) -> list[float]:
        """Return the lengths of the steps that overlap that time."""
        sizes, lengths = list(self._sizes), []
        for line in STEP_LINE.finditer(self._path.read_bytes()[: sizes[-1][0]]):
            ended_s, length_s = sizes[bisect.bisect_left(sizes, (line.end(), 0))][1], float(line[1]) / 1000
            if ended_s > start_s and ended_s - length_s < end_s:
                lengths.append(length_s)
        return lengths

    def watch(self, seconds: float = BASELINE_S) -> list[float]:
        start_s = time.monotonic()
        time.sleep(seconds)
        return self.between(start_s, time.monotonic())

    def _follow(self) -> None:
        while not self._closed.wait(POLL_S):
            self._sizes.append((self._path.stat().st_size, time.monotonic()))


def start(name: str, folder: Path, **options) -> Job:
    if name == "timed_gpu":
        return TimedJob(folder, "ddp", "--step-s", 0.25, ranks=1, **options)
    if name == "trainer":
        return Job(folder, "--step-ms", 0, "--log-every", 1, script=FRAMEWORKS[name], ranks=1, **options)
    return Job(folder, name, script=HOSTILE, ranks=1, **options)


def take_peak_mb(pid: int) -> float:
    """Return the most memory that the process has had since the last call."""
    peak_kb = int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return peak_kb * 1024 / 1e6


def measure(job: Job, steps: Steps, kind: str, folder: Path, before: list[float]) -> tuple[Cost, list[float]]:
    pid, phases = job.pid(0), {}
    request = checked(CaptureRequest(str(pid), types=[] if kind == "default" else [kind]))
    plan = Plan(request.types, request.steps, request.seconds)
    usual_mb, began_s = take_peak_mb(pid), time.monotonic()
    (outcome,) = record(
        [ProcessRef(pid)],
        plan,
        folder,
        on_progress=lambda now: phases.setdefault(now.phase, time.monotonic()),
    )
    ended_s = time.monotonic()
    job.wait_for_steps(1)
    growth_mb = take_peak_mb(pid) - usual_mb
    after = steps.watch()
    assert after, f"The job has stopped:\n{job.log(0)[-3000:]}"
    # While it records, and from then until its files are saved: whichever is worse.
    recording_s = phases.get("recording", began_s) - STATUS_DELAY_S
    during = max(statistics.mean(steps.between(recording_s, end)) for end in (phases["saving"], ended_s))
    cost = Cost(
        statistics.mean(before) * 1000,
        max(steps.between(began_s, time.monotonic())) - statistics.median(before),
        during / statistics.mean(before),
        growth_mb,
        statistics.median(after) / statistics.median(before),
        ",".join(each.state for each in outcome.types),
    )
    if "failed" in cost.outcome:
        print(outcome, file=sys.stderr)
    return cost, after


def run_job(name: str, kinds: list[str], folder: Path) -> bool:
    passes = True
    with start(name, folder) as job:
        job.wait_for_steps(3)
        steps = Steps(folder / "rank0.log")
        time.sleep(WARM_UP_S)
        take_peak_mb(job.pid(0))
        before = steps.watch()
        for kind in kinds:
            cost, before = measure(job, steps, kind, folder / kind, before)
            figures = "{:7.1f} {:7.2f} {:7.2f} {:7.0f} {:7.2f}  {}".format(*cost)
            print(f"{name:15}{kind:11}{figures}{'' if cost.passes else '  MISSED'}", flush=True)
            passes &= cost.passes
        steps.close()
    return passes


def run_always_on(folder: Path) -> None:
    """Measure the two always-on modes on the Trainer, against an identical job that is not profiled."""

    def main_thread_step_s(job: Job) -> tuple[float, int]:
        return int(Path(f"/proc/{job.pid(0)}/schedstat").read_text().split()[0]) / 1e9, len(job.steps())

    prefix = run_prefix(folder, "--memory-history", "--memory-history-dir", str(folder / "history"))
    with start("trainer", folder / "a", prefixes={0: prefix}) as job, start("trainer", folder / "b") as twin:
        for each in (job, twin):
            each.wait_for_steps(200)
        first, used = list(map(main_thread_step_s, (job, twin))), psutil.Process().cpu_times()
        sampler = StackSampler(ProcessRef(twin.pid(0)))
        time.sleep(10)
        sampler.take()
        cores = (sum(psutil.Process().cpu_times()[2:4]) - sum(used[2:4])) / 10
        sampler.close()
        last = map(main_thread_step_s, (job, twin))
        own_s, twins_s = ((b[0] - a[0]) / (b[1] - a[1]) for a, b in zip(first, last, strict=True))
    print(f"memory history: a step takes {own_s / twins_s:.2f} times the twin's CPU time")
    print(f"continuous stacks: {cores:.2%} of a core, outside the job")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=[*JOBS, "always_on"], default=[*JOBS, "always_on"])
    parser.add_argument("--types", nargs="+", choices=CAPTURES, default=CAPTURES)
    arguments = parser.parse_args()
    print(f"{'job':15}{'type':11}step ms  held s  during grew MB   after  outcome")
    print(f"{'at most':33}{MAX_HELD_S:8.2f}{MAX_DURING_RATIO:8.2f}{MAX_GROWTH_MB:8}{MAX_AFTER_RATIO:8.2f}")
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        TimedGpus(Path(name, "gpus"), 1).nvml.load(patch)
        results = [run_job(job, arguments.types, Path(name, job)) for job in arguments.jobs if job in JOBS]
        if "always_on" in arguments.jobs:
            run_always_on(Path(name))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
