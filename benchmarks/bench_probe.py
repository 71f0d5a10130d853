"""What the in-process probe adds to a job: hits times the cost of a hit, beside the same work without it.

The cost of a hit is the difference in the training thread's CPU time between short blocks with the hooks in
and out, in a real gloo job whose caches other work keeps cold. The rest is read off example jobs under
`rankwatch run`: their calls, the share of time in which those are timed, and the probe thread's CPU time.
"""

import json
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

from edge_agent.collectors.collectives.probe import CALL_COST_NS
from edge_agent.probe.wire import THREAD_NAME
from tests.edge_agent.probe.listening import Listener, run_prefix
from tests.jobs import Job

TARGET_RATIO = 0.01
WATCH_S = 12


def hit_costs_us(folder: Path) -> dict[str, float]:
    with Job(folder, script=Path(__file__).with_name("probe_hits.py")) as job:
        if job.wait(0):
            sys.exit(job.log(0))
        hits = json.loads(re.search(r"^\{.*", job.log(0), re.MULTILINE)[0])
    print(f"{'CPU time of':34}{'without':>12}{'added, with 95% interval':>28}")
    for name, (without_us, added_us, error_us) in hits.items():
        print(f"{name:34}{without_us:9.0f} us{added_us:17.1f} ± {error_us:4.1f} us")
    print(f"(the agent reckons with {CALL_COST_NS / 1000:g} us for a timed call)\n")
    return {name: max(added_us, 0) for name, (_, added_us, _) in hits.items()}


def probe_thread_cpu_s(pid: int) -> float:
    tasks = Path(f"/proc/{pid}/task").iterdir()
    task = next(task for task in tasks if (task / "comm").read_text().strip() == THREAD_NAME)
    return int((task / "schedstat").read_text().split()[0]) / 1e9


def added_ratio(folder: Path, costs_us: dict[str, float], step_ms: int, calls: int) -> float:
    arguments = ("--step-ms", step_ms, "--extra-all-reduces", calls, "--log-every", 1)
    with Job(folder, *arguments, ranks=1, prefixes={0: run_prefix(folder)}) as job:
        job.wait_for_steps(3)
        pid = job.pid(0)
        with Listener(folder, [pid]) as listener:
            listener.until(lambda heard: heard.rows, "the probe")
            before_s = probe_thread_cpu_s(pid)
            for _ in range(WATCH_S):
                time.sleep(1)
                listener.tick()
            thread_ratio = (probe_thread_cpu_s(pid) - before_s) / WATCH_S
            shed = re.search(r"(\d+) s in every (\d+)", listener.health.detail)
        step_s = statistics.median(step.duration_ms for step in job.steps()) / 1000
    timed_ratio = int(shed[1]) / int(shed[2]) if shed else 1
    step_ratio = costs_us["DDP step"] / 1e6 / step_s
    call_ratio = calls * costs_us["timed all-reduce"] * timed_ratio / 1e6 / step_s
    total = step_ratio + call_ratio + thread_ratio
    print(
        f"{step_s * 1000:.0f} ms steps, {calls / step_s:,.0f} calls/s timed {timed_ratio:.1%} of the time: "
        f"steps {step_ratio:.2%} + calls {call_ratio:.2%} + thread {thread_ratio:.2%} = {total:.2%}"
    )
    return total


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        costs_us = hit_costs_us(folder / "hits")
        totals = [
            added_ratio(folder / "steps", costs_us, step_ms=100, calls=0),
            added_ratio(folder / "calls", costs_us, step_ms=80, calls=320),
        ]
    print(f"target: at most {TARGET_RATIO:.0%}")
    sys.exit(max(totals) > TARGET_RATIO)


if __name__ == "__main__":
    main()
