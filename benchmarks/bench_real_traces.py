"""How well slow ranks are found when they are planted in production traces, beside two simple rules.

The traces are `straggler_AR` and `straggler_ST` in the folder that `RANKWATCH_TEST_DATA` names. Each is
replayed with one rank's work stretched. Their own steps are too few for a fault that begins in mid-run, so
whole steps are drawn from them again.
"""

import argparse
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.accuracy import judges
from benchmarks.trace_replay import Trace
from rankwatch._internal.model.thresholds import ThresholdPolicy, Thresholds
from rankwatch.anomalies import Anomaly, Kind
from rankwatch.v1.events_pb2 import Op
from stream_processors.engine.offline.recording import Recording
from stream_processors.engine.offline.run import evaluate_recording
from stream_processors.readers.reading import read_recording
from stream_processors.simulator import Scenario, run

SIZES = (0.05, 0.1, 0.2, 0.5)
STEPS, ONSET = 72, 32
HEALTHY_RUNS = 20
# The rank of `straggler_AR` that its authors slowed, and a rank of the same stage.
SLOW_WORKER, ITS_PEER = 0, 4
# rankwatch does not report a rank that costs the job less than this, as in a stage with time to spare.
HARMLESS_RATIO = 0.02
JUDGES = ("rankwatch", "last to arrive", "NVRx rule")


class Outcome(NamedTuple):
    """One replay: how much slower the job became, and the ranks that each judge blamed."""

    culprit: int | None
    slowdown_ratio: float
    blamed: dict[str, set[int]]
    # The excess that rankwatch stated for the culprit, or NaN.
    excess_ratio: float


def read_trace(folder: Path, name: str) -> Trace:
    return Trace.of(read_recording([folder / name / "operations.csv.gz"])[0])


def healed(trace: Trace) -> Trace:
    """Return `straggler_AR` without its slow worker, and without the waits for it that were not recorded.

    Those waits follow a rank's last send, where it has next to no work left. They look like work.
    """
    table = trace.recording.operations
    assert table
    trace = trace.with_work_of(trace.rank == ITS_PEER, trace.rank == SLOW_WORKER, shift=1)
    op = table.op[trace.rows]
    is_collective = ~np.isin(op, (Op.OP_SEND, Op.OP_RECV))
    after_last_send = trace.batch[1:][(op[:-1] == Op.OP_SEND) & is_collective[1:]]
    shortest = after_last_send[np.median(trace.work[:, after_last_send], axis=0).argmin()]
    for shift, batch in enumerate(after_last_send):
        trace = trace.with_work_of(shortest, batch, shift)
    return trace


def evaluated(recording: Recording) -> list[Anomaly]:
    """Return what `rankwatch replay` finds. It looks about twice a step, as more often only takes longer."""
    table = recording.operations
    assert table
    step_s = np.ptp(table.start_ns) / 1e9 / len(np.unique(table.step))
    return evaluate_recording(
        recording, ThresholdPolicy(Thresholds(interval_s=max(step_s // 2, 1)))
    ).anomalies


def planted(trace: Trace, culprit: int | None, size: float, onset: int) -> Outcome:
    """Replay a trace with a slow rank, or with none, and ask each judge."""
    usual_s = np.diff(trace.replay()[1])[onset:].sum()
    if culprit is not None:
        trace = trace.stretched(culprit, size, onset)
    recording, step_starts = trace.replay()
    stragglers = [each for each in evaluated(recording) if each.kind == Kind.STRAGGLER]
    blamed = {"rankwatch": {rank for each in stragglers for rank in each.ranks}}

    # The simple rules read a simulated job, whose ranks are numbered without gaps.
    ranks, table = np.array(trace.ranks), recording.operations
    assert table
    job = replace(
        run(Scenario(ranks=len(ranks), steps=1, start_utc_s=0, clock_offset_s=0, clock_drift_ppm=0)),
        recording=replace(recording, operations=replace(table, rank=ranks.searchsorted(table.rank))),
        step_starts=step_starts,
        work=np.stack([trace.work[:, trace.rank == rank].sum(axis=1) for rank in ranks], axis=1),
    )
    blamed |= {name: set(ranks[list(judges.JUDGES[name](job))].tolist()) for name in JUDGES[1:]}
    stated = [dict(each.evidence.items())["excess_ratio"] for each in stragglers if culprit in each.ranks]
    return Outcome(
        culprit, np.diff(step_starts)[onset:].sum() / usual_s - 1, blamed, next(iter(stated), np.nan)
    )


def cases(trace: Trace, seed: int) -> Iterator[tuple[str, list[Outcome]]]:
    """Yield the name and the outcomes of each row of the table."""
    random = np.random.default_rng(seed)
    yield "none", [planted(trace.extended(STEPS, random), None, 0, 0) for _ in range(HEALTHY_RUNS)]
    for size in SIZES:
        outcomes = [planted(trace.extended(STEPS, random), rank, size, ONSET) for rank in trace.ranks]
        yield f"{size:.0%}", outcomes + [planted(trace, rank, size, 0) for rank in trace.ranks]


def row(name: str, fault: str, outcomes: list[Outcome]) -> str:
    harmful = [each for each in outcomes if each.slowdown_ratio >= HARMLESS_RATIO]
    cells = [name, fault, str(len(outcomes)), str(len(harmful))]
    for judge in JUDGES:
        named, of_harmful = (
            sum(each.culprit in each.blamed[judge] for each in some) for some in (outcomes, harmful)
        )
        innocent = sum(len(each.blamed[judge] - {each.culprit}) for each in outcomes)
        cells.append(f"{named} ({of_harmful}), {innocent}")
    stated = [each.excess_ratio for each in outcomes if np.isfinite(each.excess_ratio)]
    cells.append(f"{min(stated):.1%} to {max(stated):.1%}" if stated else "")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="decides which steps are drawn again")
    seed = parser.parse_args().seed
    if not (folder := os.environ.get("RANKWATCH_TEST_DATA")):
        print("Skipped: set RANKWATCH_TEST_DATA to the folder with straggler_AR and straggler_ST.")
        return
    recorded = read_trace(Path(folder), "straggler_AR")
    traces = {"AR, healed": healed(recorded), "ST": read_trace(Path(folder), "straggler_ST")}
    slowdown = recorded.replay()[1][-1] / traces["AR, healed"].replay()[1][-1]
    print(f"AR as recorded takes {slowdown:.2f} times as long as healed. Its authors estimate 1.97.")
    print("Each judge's cell: culprits named (of these, harmful ones), innocent ranks blamed.\n")
    print(f"| Trace | Slower by | Runs | Harmful | {' | '.join(JUDGES)} | Stated excess |")
    print("|---" * (5 + len(JUDGES)) + "|")
    print(
        row(
            "AR, as recorded",
            "135%",
            [planted(recorded, SLOW_WORKER, 0, 0)._replace(slowdown_ratio=slowdown - 1)],
        )
    )
    for name, trace in traces.items():
        for fault, outcomes in cases(trace, seed):
            print(row(name, fault, outcomes), flush=True)


if __name__ == "__main__":
    main()
