"""What watching costs: the time added to a job's steps, and the agent's own CPU and memory. It needs root.

The time is worked out as hits times the cost of a hit, and measured as the difference between alternating
periods with and without. The in-process probe and `torch.profiler` are measured on the same job in that way.
"""

import argparse
import asyncio
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from benchmarks.uprobe_hits import hit_costs_ns
from edge_agent import attach
from edge_agent.collectors.collectives.uprobes import HIT_COST_NS
from edge_agent.collectors.overhead_budget import Governor, Load
from edge_agent.probe.wire import socket_path
from edge_agent.settings import DEFAULT_BUDGET_RATIO
from edge_agent.support.clock import NS_PER_S
from tests.edge_agent.ebpf.watching import Watcher
from tests.edge_agent.probe.listening import Listener
from tests.ingest_gateway.serving import ListStore, gateway
from tests.jobs import EXAMPLES, Job, soon
from tests.servers import Running

STEP_MS = 100
BUSY_CALLS_PER_S = 3000
AGENT_RANKS = 8
AGENT_SECONDS = 30
MAX_AGENT_CPU_RATIO = 0.03
MAX_AGENT_BYTES = 150e6
PERIOD_STEPS = 8
# Student's t at 95%, for ten pairs or more.
T_95 = 2.26


def median_step_ms(job: Job, steps: int = PERIOD_STEPS) -> float:
    """Time the next steps, leaving out the one under way and the one after."""
    first = len(job.steps()) + 2
    while len(job.steps()) < first + steps:
        # Polling any faster would itself disturb the job.
        time.sleep(0.25)
        if not job.running():
            sys.exit(job.log(0))
    return statistics.median(step.duration_ms for step in job.steps()[first : first + steps])


def alternate(job: Job, turn: Callable[[bool], object], pairs: int) -> str:
    """Return the difference in step time between periods with and without, and its 95% interval."""
    ratios = []
    for pair in range(pairs):
        times = {}
        # The order alternates too, so that a drift cancels.
        for on in (True, False) if pair % 2 else (False, True):
            turn(on)
            times[on] = median_step_ms(job)
        ratios.append(times[True] / times[False] - 1)
    turn(False)
    return f"{statistics.mean(ratios):+7.2%} ± {T_95 * statistics.stdev(ratios) / pairs**0.5:.2%}"


def attached_ratio(hits_per_s: float, steps_per_s: float) -> float:
    """Return the share of time for which the agent leaves the uprobes attached."""
    governor = Governor(DEFAULT_BUDGET_RATIO)
    for _ in range(60):
        governor.observe(Load(NS_PER_S, hits_per_s * HIT_COST_NS[True], round(steps_per_s), 0))
    return statistics.mean(map(governor.attached, range(governor.period_s)))


def measure_uprobes(job: Job, hit_ns: float, pairs: int) -> float:
    with Watcher([job.pid(rank) for rank in range(job.ranks)]) as watcher:

        def turn(on: bool) -> None:
            watcher.collector.detached = not on
            watcher.attach() if on else watcher.tick()

        turn(True)
        started = time.monotonic()
        for _ in range(3):
            time.sleep(1)
            watcher.tick()
        seconds = time.monotonic() - started
        calls, marks = len(watcher.group(0, "0")) / seconds, len(watcher.marks(0)) / seconds
        # A collective is hit when it is queued and when it ends. A step has two marks.
        hits = 2 * calls + marks
        share = attached_ratio(hits, marks / 2)
        reckoned = hits * hit_ns / NS_PER_S
        print(
            f"  {2000 / marks:.0f} ms steps; a rank has {calls:,.0f} collectives, {hits:,.0f} hits a second"
        )
        print(f"  uprobes, worked out:      {reckoned:.3%} x on for {share:.0%} = {reckoned * share:.3%}")
        print(f"  uprobes, while on:       {alternate(job, turn, pairs)}")
    return reckoned * share


def measure_probe(job: Job, folder: Path, pairs: int) -> None:
    pids = [job.pid(rank) for rank in range(job.ranks)]
    with Listener(folder, pids) as listener:

        def turn(on: bool) -> None:
            for pid in pids:
                attach.attach(pid, [str(socket_path(folder))]) if on else attach.remove(pid)
            # The probe times single calls only once an agent has answered it.
            for _ in range(4 if on else 1):
                time.sleep(0.15)
                listener.tick()

        print(f"  in-process probe, on:    {alternate(job, turn, pairs)}")


def measure_job(folder: Path, calls_per_s: int, hit_ns: float, pairs: int) -> bool:
    calls, switch = calls_per_s * STEP_MS // 1000, folder / "profiling"

    def start(sleep_ms: float, ranks: int) -> Job:
        flags = "--step-ms", sleep_ms, "--extra-all-reduces", calls, "--log-every", 1
        script = Path(__file__).with_name("profiled_job.py")
        return Job(folder, switch, EXAMPLES / "train_ddp.py", *flags, script=script, ranks=ranks)

    # The calls take the place of some of the accelerator's time. Two ranks may not make the rate.
    for ranks in (2, 1):
        with start(0, ranks) as job:
            sleep_ms = STEP_MS - median_step_ms(job, 30)
        if sleep_ms > 0:
            break
    print(f"Time added to a step, world size {ranks} (target {DEFAULT_BUDGET_RATIO:.1%} from outside)")
    with start(max(sleep_ms, 0), ranks) as job:
        job.wait_for_steps(5)
        added = measure_uprobes(job, hit_ns, pairs)
        measure_probe(job, folder, pairs)
        turn = lambda on: switch.touch() if on else switch.unlink(missing_ok=True)  # noqa: E731
        print(f"  torch.profiler, on:      {alternate(job, turn, pairs)}")
    return added <= DEFAULT_BUDGET_RATIO


async def measure_agent(folder: Path) -> bool:
    async def usage(name: str, process: psutil.Process, seconds: int) -> tuple[float, int]:
        def cpu_ns() -> int:
            return sum(
                int((task / "schedstat").read_text().split()[0])
                for task in Path(f"/proc/{process.pid}/task").iterdir()
            )

        before_ns = cpu_ns()
        await asyncio.sleep(seconds)
        cpu_ratio, resident = (cpu_ns() - before_ns) / NS_PER_S / seconds, process.memory_info().rss
        print(f"  {name:14}{cpu_ratio:6.2%} of a core, {resident / 1e6:.0f} MB")
        return cpu_ratio, resident

    def watching_all() -> bool:
        return any(
            len(batch.layout.memberships) == AGENT_RANKS and not batch.partial for batch in store.batches
        )

    store = ListStore()
    async with gateway(store) as address:
        with Running(
            folder, "agent", "--gateway", address, "--data-dir", folder, "--only-tree", os.getpid()
        ) as agent:
            process = psutil.Process(agent.process.pid)
            await soon(lambda: len(store.batches) > 3, "the agent")
            await usage("no rank:", process, AGENT_SECONDS // 3)
            with Job(folder, "--step-ms", STEP_MS, ranks=AGENT_RANKS) as job:
                await soon(watching_all, "all ranks to be watched")
                await asyncio.to_thread(job.wait_for_steps, 2)
                cpu_ratio, resident = await usage(f"{AGENT_RANKS} ranks:", process, AGENT_SECONDS)
    return cpu_ratio < MAX_AGENT_CPU_RATIO and resident < MAX_AGENT_BYTES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("steps", "calls", "agent"))
    parser.add_argument("--pairs", type=int, default=10, choices=range(10, 1000), metavar="N")
    options = parser.parse_args()
    met = True
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if options.only != "agent":
            costs = hit_costs_ns(folder)
            print("A hit, with warm and with cold caches, and what the governor reckons with")
            kinds = [kind for kind in ("emulated", "stepped") if (kind, True) in costs]
            for kind in kinds:
                figures = costs[kind, False], costs[kind, True], HIT_COST_NS[kind == "emulated"]
                print(f"  {kind:10}" + "".join(f"{ns / 1000:7.1f} us" for ns in figures))
            for part, calls_per_s in (("steps", 0), ("calls", BUSY_CALLS_PER_S)):
                if options.only in (None, part):
                    met &= measure_job(folder / part, calls_per_s, costs[kinds[0], True], options.pairs)
        if options.only in (None, "agent"):
            print(f"The agent (target {MAX_AGENT_CPU_RATIO:.0%} and {MAX_AGENT_BYTES / 1e6:.0f} MB)")
            met &= asyncio.run(measure_agent(folder))
    sys.exit(not met)


if __name__ == "__main__":
    main()
