"""What a fleet costs a real processor and a real gateway. The input is simulated, and generated beforehand.

Costs are CPU time, so they hold on a busy machine too. Delays need an idle one.
"""

import argparse
import sys
from collections.abc import Callable

import numpy as np

from benchmarks.scale import day, faust_baselines, gateway, processor
from benchmarks.scale.load import CACHE, Fleet
from benchmarks.scale.servers import fresh_stack

# Long enough for the window of 64 steps to be full while the cost is measured. By then the stragglers have
# slowed these two jobs to 20 operations a second.
LARGE = Fleet(jobs=1, ranks=16_384, seconds=82, stragglers=8, step_work_s=0.535)
TENTH = Fleet(jobs=1, ranks=1632, seconds=82, stragglers=8, step_work_s=0.535)
# A small job's cost does not depend on how full its window is.
MANY = Fleet(jobs=1000, ranks=8, seconds=60, stragglers=20, first_onset=22)

_missed: list[str] = []
_costs: dict[Fleet, float] = {}


def report(what: str, value: float, unit: str = "", most: float | None = None) -> None:
    """Print a figure beside its target, and remember a miss."""
    target = "" if most is None else f"(at most {most:g}{'' if value <= most else ': MISSED'})"
    print(f"  {what:<52}{value:>12,.{2 if value % 1 and value < 100 else 0}f} {unit:<8}{target}", flush=True)
    if most is not None and not value <= most:
        _missed.append(what)


def report_processor(fleet: Fleet, outcome: processor.Outcome, *, paced: bool = True) -> None:
    planted = {("straggler", *culprit) for culprit in fleet.planted()}
    _costs[fleet] = outcome.cpu_s_per_s
    report("operations per rank and second", outcome.operations_per_s / fleet.jobs / fleet.ranks)
    report("CPU", outcome.cpu_s_per_s, "s/s", 1)
    report("peak memory", outcome.peak_bytes / 1e9, "GB", 2)
    report(f"stragglers missed, of {len(planted)}", len(planted - outcome.blamed), most=0)
    report("other culprits and anomalies", len(outcome.blamed - planted), most=0)
    report("points in InfluxDB", outcome.points)
    report("series in a scrape", outcome.series)
    report("the benchmark's own lag in sending", outcome.feed_lag_s, "s")
    report("the longest detection window", max(outcome.windows_s, default=np.nan), "s")
    # With a head start, the anomalies are in the backlog.
    timed = {"anomaly": outcome.anomaly_delays_s} if paced else {}
    for name, delays in (timed | {"summary": outcome.summary_delays_s}).items():
        p99 = np.percentile(delays or [np.nan], 99)
        report(f"from its end to {name} on the topic, p99 of {len(delays):,}", p99, "s", 3)
    report("events per CPU-second", outcome.operations_per_s / outcome.cpu_s_per_s)


def large() -> None:
    """One job of 16,384 ranks, beside Faust agents that judge nothing."""
    with fresh_stack() as stack:
        report_processor(LARGE, processor.measure(stack, LARGE))
        report("the same for Faust that only decodes them", faust_baselines.decoding_only(stack.kafka), "")
        single = faust_baselines.message_per_event(stack.kafka, LARGE)
        report("the same for Faust with a message per event", single, "")


def tenth() -> None:
    """One job of a tenth of the ranks."""
    with fresh_stack() as stack:
        report_processor(TENTH, processor.measure(stack, TENTH, head_start_s=35), paced=False)
    if LARGE in _costs:
        report("growth of the cost at ten times the ranks", _costs[LARGE] / _costs[TENTH], "times", 15)


def many() -> None:
    """1,000 jobs of 8 ranks."""
    with fresh_stack() as stack:
        report_processor(MANY, processor.measure(stack, MANY))


def streams() -> None:
    """One gateway with the 2,048 streams of the large job's nodes."""
    with fresh_stack() as stack:
        outcome, bare = gateway.measure(stack, LARGE)
    report("streams", outcome.streams)
    report("traffic", outcome.bytes_per_s / 1e6, "MB/s")
    report("CPU", outcome.cpu_s_per_s, "s/s", 1)
    report("peak memory", outcome.peak_bytes / 1e9, "GB")
    report("the senders' lag at the end", outcome.lag_s, "s")
    report("baseline: gRPC that answers each message unread", bare.cpu_s_per_s, "s/s")


def one_day() -> None:
    """A simulated day of jobs that come and go."""
    weights = list(day.weigh_rounds(24, lanes=4, batch_s=60))
    early, late = weights[1:6], weights[-5:]
    report("jobs", weights[-1].jobs_seen)
    report("stragglers found; the last job is too young", weights[-1].stragglers_seen)
    report("other incidents", weights[-1].others_seen, most=0)
    for name in ("keys", "series", "checkpoint_bytes", "held_bytes", "resident_bytes"):
        before, after = (max(getattr(weight, name) for weight in part) for part in (early, late))
        report(f"{name}: {before:,} early, {after:,} late", after / before, "times", 1.05)


PARTS: dict[str, Callable[[], None]] = {
    "large": large,
    "tenth": tenth,
    "many": many,
    "gateway": streams,
    "day": one_day,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"The input is kept in {CACHE}: 4 GB.")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; all by default")
    chosen = parser.parse_args().parts or PARTS
    if unknown := [name for name in chosen if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}")
    for name, part in PARTS.items():
        if name in chosen:
            print(f"{name}: {part.__doc__}", flush=True)
            part()
    if _missed:
        sys.exit(f"Missed: {'; '.join(_missed)}.")


if __name__ == "__main__":
    main()
