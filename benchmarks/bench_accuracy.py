"""How often verdicts on simulated jobs are right, compared with two rules that other tools use."""

import argparse
import itertools
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from itertools import compress
from typing import NamedTuple, TypeVar

import numpy as np

from benchmarks.accuracy import scenarios
from benchmarks.accuracy.judges import JUDGES, STEPS_AFTER_NAMING, blamed, watch
from rankwatch.anomalies import Kind
from stream_processors.simulator import Scenario, run
from stream_processors.simulator.runs import node_name
from stream_processors.simulator.scenario import DeviceTimes, FaultKind

# Tests and tuning use seeds below this one.
HELD_OUT_SEED = 6_000_000
_SCORES = ("", "Precision", "Recall", "F1", "Median steps from onset", "90th percentile")
_T = TypeVar("_T")


class Outcome(NamedTuple):
    """What one judge made of one job."""

    # Exactly the culprits were blamed.
    right: bool
    # A rank that is not a culprit was blamed, or only some of the culprits were.
    wrong_blame: bool
    # Steps from the onset until the last culprit was named. NaN if the job has no fault.
    delay: float


def judged(scenario: Scenario, explain: bool) -> dict[str, Outcome]:
    job, outcomes = run(scenario), {}
    culprits = {rank for fault in scenario.faults for rank in fault.ranks}
    until_s = math.inf
    for name, judge in JUDGES.items():
        # The others are not charged with false blame from after rankwatch, the first judge, has stopped.
        blame = {rank: at for rank, at in judge(job).items() if rank in culprits or at <= until_s}
        if name == "rankwatch" and culprits and culprits <= blame.keys():
            until_s = max(blame[rank] for rank in culprits) + STEPS_AFTER_NAMING * scenario.step_s
        right, delay = set(blame) == culprits, math.nan
        if culprits:
            found = np.searchsorted(job.step_starts, max(blame.values())) if right else math.inf
            delay = found - scenario.faults[0].onset
        outcomes[name] = Outcome(right, not right and bool(blame), delay)
        if explain and name == "rankwatch" and not right:
            print(f"blamed {sorted(blame)} in {described(scenario)}", flush=True)
    return outcomes


def described(scenario: Scenario) -> str:
    default = asdict(Scenario())
    return " ".join(f"{name}={value}" for name, value in vars(scenario).items() if value != default[name])


def in_parallel(
    work: Callable[[Scenario, bool], _T], drawn: Iterable[Scenario], explain: bool
) -> Iterator[_T]:
    """Yield the results in order, using each core that this process may run on."""
    pool = ProcessPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        yield from pool.map(work, drawn, itertools.repeat(explain))
    finally:
        pool.shutdown(cancel_futures=True)


def scores(outcomes: Sequence[Outcome]) -> list[str]:
    """Return precision, recall, F1, and the median and 90th percentile of the delays of the hits."""
    delays = [each.delay for each in outcomes if each.delay < math.inf]
    hits, false = len(delays), sum(each.wrong_blame for each in outcomes)
    misses = sum(each.delay == math.inf for each in outcomes)
    ratios = (
        hits / max(hits + false, 1),
        hits / max(hits + misses, 1),
        2 * hits / max(2 * hits + false + misses, 1),
    )
    steps = [f"{value:.0f}" for value in np.percentile(delays, [50, 90])] if delays else ["-", "-"]
    return [*(f"{ratio:.3f}" for ratio in ratios), *steps]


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
    faulty, healthy = round(240 * scale), round(40 * scale)
    drawn = [scenarios.straggler(seed + i) for i in range(faulty)]
    drawn += [scenarios.healthy(seed + faulty + i) for i in range(healthy)]
    outcomes = list(in_parallel(judged, drawn, explain))
    rows = [[name, *scores([each[name] for each in outcomes])] for name in JUDGES]
    for name, noise in scenarios.NOISES.items():
        chosen = [replace(each, **{"heavy_tails": False, "wander": 0, **noise}) == each for each in drawn]
        rows.append(
            [
                f"rankwatch, {name}{', from 25%' * (name == scenarios.LOUD)}",
                *scores([each["rankwatch"] for each in compress(outcomes, chosen)]),
            ]
        )
    table(f"Exact culprits: {faulty} simulated jobs with slow ranks, {healthy} without", _SCORES, rows)


def small_faults(seed: int, scale: float, explain: bool) -> None:
    rows = []
    for title, size, share, jobs in (
        ("5% slower", 0.05, 1.0, round(100 * scale)),
        ("25% slower in a third of its steps", 0.25, 1 / 3, round(40 * scale)),
    ):
        drawn = (scenarios.straggler(seed + i, size, scenarios.INDEPENDENT, share) for i in range(jobs))
        outcomes = list(in_parallel(judged, drawn, explain))
        rows += [
            [f"{title} ({jobs} jobs): {name}", *scores([each[name] for each in outcomes])] for name in JUDGES
        ]
    table("Exact culprits under 2% independent noise", _SCORES, rows)


def alarms_in(scenario: Scenario, explain: bool) -> Counter[str]:
    """Return the ranks that each judge blames, rankwatch's other false anomalies, and the job's size."""
    job = run(scenario)
    records = watch(job)[0]
    blames = {name: judge(job) for name, judge in JUDGES.items() if name != "rankwatch"}
    blames["rankwatch"] = blamed(job, records)
    # Work that is uneven or noisy enough is a true imbalance.
    is_uneven = scenario.uneven or scenario.gc_chance or scenario.heavy_tails or scenario.noise > 0.02
    excused = {Kind.STRAGGLER, *[Kind.IMBALANCE] * bool(is_uneven)}
    others = {each.id: each.summary for each in records if each.kind not in excused}
    if explain and (blames["rankwatch"] or others):
        print(f"blamed {blames['rankwatch']}, {list(others.values())} in {described(scenario)}", flush=True)
    seconds = round(scenario.ranks * job.step_starts[-1])
    counts = {name: len(blame) for name, blame in blames.items()}
    counts["small_seconds"] = seconds * (scenario.ranks <= 64)
    return Counter(counts, others=len(others), seconds=seconds, steps=scenario.ranks * scenario.steps)


def false_alarms(seed: int, scale: float, explain: bool) -> None:
    drawn: list[Scenario] = []
    planned_hours, goal_hours = 0.0, 100_000 * scale
    while planned_hours < 1.2 * goal_hours:
        # Small jobs have the least to compare with, but only large ones add up to a fleet's hours.
        sizes, length = ((2, 4, 8, 16, 32, 64), 1.0) if len(drawn) % 2 else ((256, 512, 1024), 1.0)
        habit = scenarios.HABITS[len(drawn) // 2 % len(scenarios.HABITS)]
        drawn.append(scenario := scenarios.quiet(seed + len(drawn), habit, sizes, length))
        planned_hours += scenario.ranks * scenario.steps * scenario.step_s / 3600
    total = Counter[str]()
    # Jobs run longer than planned, because their steps also wait and transfer.
    for counts in in_parallel(alarms_in, drawn, explain):
        total.update(counts, jobs=1)
        if explain and total["jobs"] % 20 == 0:
            print(f"{total['jobs']} jobs, {total['seconds'] / 3600:,.0f} rank-hours", flush=True)
        if total["seconds"] >= 3600 * goal_hours:
            break
    hours = total["seconds"] / 3600
    table(
        f"False alarms in {hours:,.0f} simulated rank-hours: {total['jobs']} jobs, "
        f"{total['steps']:,} rank-steps",
        ["", "Ranks blamed", "Per rank-hour", "95% upper bound"],
        (
            [
                name,
                f"{total[name]:,}",
                f"{total[name] / hours:.1e}",
                f"{poisson_upper(total[name]) / hours:.1e}",
            ]
            for name in JUDGES
        ),
    )
    print(f"\nRank-hours in jobs of up to 64 ranks: {total['small_seconds'] / 3600:,.0f}")
    print(f"Other false anomalies of rankwatch: {total['others']}")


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
                print(f"{outcome} {blame} in {described(job.scenario)}")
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
                    node_name(job.scenario.nodes()[ranks[0]]) in record.nodes
                    if kind == Kind.NETWORK_FAULT
                    else list(record.ranks) == ranks
                )
            ]
            right += bool(fitting)
            extra += len(last) > bool(fitting)
            if explain and (len(last), len(fitting)) != (1, 1):
                print(f"{[record.summary for record in last]} in {described(job.scenario)}")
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


PARTS = {
    part.__name__: part
    for part in (culprits, small_faults, false_alarms, limited_sight, other_faults, clocks)
}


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
