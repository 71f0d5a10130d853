"""How often verdicts on simulated jobs are right, compared with two rules that other tools use."""

import argparse
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from benchmarks.accuracy import scenarios
from benchmarks.accuracy.judges import JUDGES, Blame, blamed, watch
from rankwatch.anomalies import Kind
from stream_processors.simulator import Scenario, SimulatedJob, run
from stream_processors.simulator.runs import node_name
from stream_processors.simulator.scenario import DeviceTimes, FaultKind

# Tests and tuning use seeds below this one.
HELD_OUT_SEED = 2_000_000


@dataclass
class Score:
    """A scenario is a hit only if exactly its culprits are blamed. Any other blame is also a false alarm."""

    hits: int = 0
    misses: int = 0
    false: int = 0
    delays: list[float] = field(default_factory=list)

    def add(self, job: SimulatedJob, blame: Blame) -> bool:
        culprits = {rank for fault in job.scenario.faults for rank in fault.ranks}
        right = set(blame) == culprits
        self.hits += right and bool(culprits)
        self.misses += not right and bool(culprits)
        self.false += not right and bool(blame)
        if culprits:
            found = np.searchsorted(job.step_starts, max(blame.values())) if right else math.inf
            self.delays.append(found - job.scenario.faults[0].onset)
        return right

    def row(self) -> list[str]:
        precision, recall = self.hits / max(self.hits + self.false, 1), self.hits / (self.hits + self.misses)
        f1 = 2 * self.hits / (2 * self.hits + self.false + self.misses)
        found = [delay for delay in self.delays if delay < math.inf]
        median = f"{np.median(found):.0f}" if found else "-"
        return [
            f"{precision:.3f}",
            f"{recall:.3f}",
            f"{f1:.3f}",
            median,
            f"{np.mean(np.array(self.delays) <= 15):.1%}",
        ]


def table(title: str, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    header = list(header)
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def poisson_upper(events: int, confidence: float = 0.95) -> float:
    """Return the largest mean under which so few events are still plausible."""
    low, high = 0.0, 2.0 * events + 20
    for _ in range(60):
        middle = (low + high) / 2
        tail = sum(math.exp(k * math.log(middle) - middle - math.lgamma(k + 1)) for k in range(events + 1))
        low, high = (middle, high) if tail > 1 - confidence else (low, middle)
    return high


def culprits(seed: int, scale: float, explain: bool) -> None:
    scores = {name: Score() for name in JUDGES}
    faulty, healthy = round(240 * scale), round(40 * scale)
    drawn = [scenarios.straggler(seed + i) for i in range(faulty)]
    for scenario in drawn + [scenarios.job(seed + faulty + i)[0] for i in range(healthy)]:
        job = run(scenario)
        for name, judge in JUDGES.items():
            blame = judge(job)
            if not scores[name].add(job, blame) and explain and name == "rankwatch":
                print(f"blamed {sorted(blame)} in {scenario}")
    table(
        f"Exact culprits: {faulty} simulated jobs with slow ranks, {healthy} without",
        ["", "Precision", "Recall", "F1", "Median steps from onset", "Found within 15 steps"],
        ([name, *score.row()] for name, score in scores.items()),
    )


def curve(seed: int, scale: float, explain: bool) -> None:
    jobs, rows = max(round(12 * scale), 2), []
    sizes = (0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.35, 0.5)
    for noise, _ in scenarios.LEVELS:
        found: Counter[tuple[str, float]] = Counter()
        for size in sizes:
            for number in range(jobs):
                job = run(scenarios.straggler(seed + number, size, noise))
                found.update((name, size) for name, judge in JUDGES.items() if Score().add(job, judge(job)))
        rows += [
            [f"{name}, {noise:.0%} noise", *(f"{found[name, s] / jobs:.0%}" for s in sizes)]
            for name in JUDGES
        ]
    table(
        f"Exact culprits found, by size of slowdown ({jobs} jobs a point)",
        ["", *(f"{s:.1%}" for s in sizes)],
        rows,
    )


def false_alarms(seed: int, scale: float, explain: bool) -> None:
    alarms: Counter[str] = Counter()
    hours = steps = jobs = 0
    for habit in ("healthy", "checkpointing", "GC pauses", "uneven"):
        goal = hours + 5000 * scale
        while hours < goal:
            # Small jobs have the least to compare with, but only large ones add up to a fleet's hours.
            sizes, length = ((2, 4, 8, 16, 32, 64), 1.0) if jobs % 2 else ((256, 512, 1024), 0.5)
            job = run(scenarios.quiet(seed + jobs, habit, sizes, length))
            for name, judge in JUDGES.items():
                blame = judge(job)
                alarms[name] += len(blame)
                if blame and explain and name == "rankwatch":
                    print(f"blamed {blame} in {job.scenario}")
            hours += job.scenario.ranks * job.step_starts[-1] / 3600
            steps += job.scenario.ranks * job.scenario.steps
            jobs += 1
    table(
        f"False alarms in {hours:,.0f} simulated rank-hours ({jobs} jobs, {steps:,} rank-steps)",
        ["", "Ranks blamed", "Per rank-hour", "95% upper bound"],
        (
            [
                name,
                f"{alarms[name]:,}",
                f"{alarms[name] / hours:.1e}",
                f"{poisson_upper(alarms[name]) / hours:.1e}",
            ]
            for name in JUDGES
        ),
    )


def limited_sight(seed: int, scale: float, explain: bool) -> None:
    def with_windows(seed: int, kind: FaultKind) -> Scenario:
        return replace(scenarios.host_only(seed, kind), device_times=DeviceTimes.LOOKS)

    jobs, rows = round(60 * scale), []
    for title, draw in (
        ("Enqueue times, slow host", lambda seed: scenarios.host_only(seed, FaultKind.SLOW_HOST)),
        ("Enqueue times, slow GPU", lambda seed: scenarios.host_only(seed, FaultKind.SLOW_GPU)),
        ("Enqueue times and timing windows, slow host", lambda seed: with_windows(seed, FaultKind.SLOW_HOST)),
        ("Enqueue times and timing windows, slow GPU", lambda seed: with_windows(seed, FaultKind.SLOW_GPU)),
        ("Some nodes have no agent", scenarios.partly_covered),
    ):
        outcomes: Counter[str] = Counter()
        for number in range(jobs):
            job = run(draw(seed + number))
            records = watch(job)[0]
            blame, truth = set(blamed(job, records)), set(job.scenario.faults[0].ranks)
            slowdown = any(record.kind == Kind.SLOWDOWN for record in records)
            outcome = (
                "innocent" if blame - truth else "named" if blame else "slowdown" if slowdown else "nothing"
            )
            outcomes[outcome] += 1
            if explain and (
                outcome == "innocent" or (outcome != "named" and ("host" in title or "windows" in title))
            ):
                print(f"{outcome} {blame} in {job.scenario}")
        rows.append([title, *(outcomes[outcome] for outcome in ("named", "slowdown", "nothing", "innocent"))])
    table(
        f"Limited sight ({jobs} jobs a row)",
        ["", "Culprit named", "`slowdown` only", "Neither", "Innocent rank blamed"],
        rows,
    )


def other_faults(seed: int, scale: float, explain: bool) -> None:
    jobs, rows = round(30 * scale), []
    for fault, kind in (
        (FaultKind.HANG, Kind.HANG),
        (FaultKind.SLOW_LINK, Kind.NETWORK_FAULT),
        (FaultKind.SLOWDOWN, Kind.SLOWDOWN),
    ):
        right = extra = 0
        for number in range(jobs):
            job = run(scenarios.other_fault(seed + number, fault))
            last = {record.id: record for record in watch(job)[0]}.values()
            ranks = list(job.scenario.faults[0].ranks)
            fitting = [
                record
                for record in last
                if record.kind == kind
                and (
                    node_name(ranks[0] // 8) in record.nodes
                    if kind == Kind.NETWORK_FAULT
                    else list(record.ranks) == ranks
                )
            ]
            right += bool(fitting)
            extra += len(last) > bool(fitting)
            if explain and (len(last), len(fitting)) != (1, 1):
                print(f"{[record.summary for record in last]} in {job.scenario}")
        rows.append([f"`{kind}`", right, extra])
    table(f"Other faults ({jobs} jobs a row)", ["", "Right kind and place", "Some other anomaly"], rows)


def clocks(seed: int, scale: float, explain: bool) -> None:
    errors, round_trips, bounds = [], [], []
    for number in range(round(40 * scale)):
        job = run(replace(scenarios.job(seed + number, (16, 32, 64, 128, 256))[0], steps=60))
        *_, last = job.batches()
        elapsed = (last.end_ns + last.clock.utc_offset_ns) / 1e9 - job.scenario.start_utc_s
        for node, clock in list(enumerate(watch(job)[1].clocks))[1:]:
            truth = job.clocks.error_s(node, elapsed) - job.clocks.error_s(0, elapsed)
            errors.append(abs(clock.offset_s - truth))
            bounds.append(clock.error_s)
            round_trips.append(2 * last.clock.error_ns / 1e9)
    error = np.array(errors) * 1e6
    table(
        f"Clocks of {len(errors)} nodes: offsets up to 5 s, drift up to 100 ppm, ends within 20 us",
        ["Median error", "Largest error", "Median bound", "Bound from round trips alone", "Inside its bound"],
        [
            [
                f"{np.median(error):.1f} us",
                f"{error.max():.1f} us",
                f"{np.median(bounds) * 1e6:.0f} us",
                f"{np.median(round_trips) * 1e6:.0f} us",
                f"{np.mean(np.array(errors) <= bounds):.1%}",
            ]
        ],
    )


PARTS = {part.__name__: part for part in (culprits, curve, false_alarms, limited_sight, other_faults, clocks)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", action="append", choices=PARTS, help="only this part; may be repeated")
    parser.add_argument("--seed", type=int, default=HELD_OUT_SEED, help="the first seed")
    parser.add_argument("--scale", type=float, default=1.0, help="the share of the scenarios to run")
    parser.add_argument(
        "--explain", action="store_true", help="print each scenario that rankwatch gets wrong"
    )
    options = parser.parse_args()
    for number, (name, part) in enumerate(PARTS.items()):
        if name in (options.part or PARTS):
            part(options.seed + 10_000 * number, options.scale, options.explain)


if __name__ == "__main__":
    main()
