"""Verdicts on unmodified CUDA and NCCL jobs of each layout, on timed stand-in GPUs. It needs root and BCC.

Each job is running before rankwatch starts. The baseline is what the same faults give from outside, and for a
hang PyTorch's own timeout of ten minutes.
"""

import argparse
import json
import math
import sqlite3
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

from tests.end_to_end import on_timed_gpus as gpus
from tests.end_to_end.on_timed_gpus import CULPRIT, Verdict, WatchedGpuJob
from tests.timed_gpu import FRAMEWORK_LAYOUTS

LAYOUTS = ("ddp", "fsdp", "tensor_parallel", "pipeline", "experts", "graph", *FRAMEWORK_LAYOUTS)
HEALTHY_S = 40
# A fifth of a step.
HOST_DELAY_S = 0.1
# Enough to lengthen a step of each layout by a fifth or more, though most of them overlap their transfers.
LINK_FACTOR = 100
# How long to wait for a verdict, or for an ended fault to be resolved. A slow link makes tensor-parallel
# steps last 5 s, and detection takes a dozen steps before a device-timing window and a dozen in it.
PATIENCE_S = 180


class Row(NamedTuple):
    layout: str
    mode: str
    case: str
    outcome: str
    is_met: bool


class Session:
    """One job under one `rankwatch up`."""

    def __init__(self, layout: str, mode: str, watched: WatchedGpuJob, folder: Path) -> None:
        self.rows: list[Row] = []
        self.watched, self.job = watched, watched.ranks
        self._layout, self._mode = layout, mode
        self._log = folder / "faults.jsonl"

    def note(self, case: str, outcome: str, *, is_met: bool) -> None:
        self.rows.append(Row(self._layout, self._mode, case, outcome, is_met))
        print(
            f"{self._layout:<16}{self._mode:<14}{case:<22}{'' if is_met else 'MISSED: '}{outcome}", flush=True
        )

    @contextmanager
    def planted(self, fault: str, on: float, off: float) -> Iterator[None]:
        for value in (on, off):
            getattr(self.job, fault)(CULPRIT, value)
            with self._log.open("a") as log:
                print(json.dumps({"time_s": time.time(), "fault": fault, "value": value}), file=log)
            if value == on:
                yield

    def judge(
        self, case: str, verdict: Verdict, *, seconds: float = math.inf, steps: int | None = None
    ) -> None:
        if record := verdict.record:
            names = f"rank {', '.join(map(str, record['ranks']))}" if record["ranks"] else "no name"
            after = f"{verdict.after_steps} steps" if steps else f"{verdict.after_s:.0f} s"
            is_met = verdict.after_steps <= steps if steps else verdict.after_s <= seconds
            self.note(case, f"{record['kind']} ({record['cause']}), {names}, after {after}", is_met=is_met)
        else:
            self.note(case, f"{self._open_kinds()}; no verdict", is_met=False)

    def judge_by_device_times(self, case: str, kind: str, ranks: list[int] | None, **target: int) -> None:
        """Nothing inside a graph is timed, so there the target is that the job says so."""
        if self._layout != "graph":
            self.judge(case, self.watched.verdict(kind, ranks, PATIENCE_S), **target)
            return
        if kind == "hang":
            self.judge(case, self.watched.verdict(kind, [], PATIENCE_S), **target)
        else:
            time.sleep(HEALTHY_S)
        says_so = any("graph" in each for each in self.watched.job()["warnings"])
        outcome = f"{self._open_kinds()}; {'says' if says_so else 'does not say'} that graphs are not timed"
        self.note(case, outcome, is_met=says_so)

    def judge_slowdown(self, case: str) -> None:
        """In a pipeline a slow GPU can cost less than a `slowdown` needs. A warning must then say so."""
        verdict = self.watched.verdict("slowdown", [], HEALTHY_S)
        warnings = [each for each in self.watched.job()["warnings"] if "rankwatch device-timing" in each]
        if warnings and not verdict.record:
            self.note(case, f"a warning: {warnings[0].partition(',')[0]}", is_met=True)
        else:
            self.judge(case, verdict)

    def _open_kinds(self) -> str:
        return ", ".join(each["kind"] for each in self.watched.anomalies(state="open")) or "nothing"

    def healthy(self) -> None:
        time.sleep(HEALTHY_S)
        raised, error = [each["kind"] for each in self.watched.anomalies()], self.watched.step_time_error()
        outcome = f"raised {', '.join(raised) or 'nothing'}; step time off by {error:+.1%}"
        self.note("healthy", outcome, is_met=not raised and abs(error) <= 0.05)

    def recover(self) -> None:
        if not self.watched.recovers(PATIENCE_S):
            self.note(
                "recovery", str([each["kind"] for each in self.watched.anomalies(state="open")]), is_met=False
            )
        # The next fault needs a healthy past of its own.
        time.sleep(15)

    def finish(self) -> None:
        innocent = sorted(each for each in self.watched.named() if each[1] != CULPRIT)
        self.note("innocent ranks named", str(innocent or "none"), is_met=not innocent)


def outside(session: Session) -> None:
    watched = session.watched
    session.healthy()
    with session.planted("slow_host", HOST_DELAY_S, 0):
        session.judge("slow host", watched.verdict("straggler", [CULPRIT], PATIENCE_S), seconds=20)
    session.recover()
    with session.planted("slow_gpu", 1.2, 1):
        session.judge_slowdown("GPU 20% slow")
    session.recover()
    with session.planted("stuck_gpu", True, False):
        session.judge("stuck GPU", watched.verdict("hang", None, PATIENCE_S), seconds=45)


def diagnose(session: Session) -> None:
    watched = session.watched
    session.healthy()
    # The fault must not start in the job's first device-timing window, which would find it unusually soon.
    watched.wait_for_timing("enqueue")
    time.sleep(10)
    with session.planted("slow_gpu", 1.2, 1):
        session.judge_by_device_times("GPU 20% slow", "straggler", [CULPRIT], seconds=60)
    session.recover()
    watched.wait_for_timing("enqueue")
    with session.planted("slow_link", LINK_FACTOR, 1):
        session.judge_by_device_times("slow link", "network_fault", None)


def slow_from_the_start(session: Session) -> None:
    session.judge_by_device_times("GPU always 20% slow", "straggler", [CULPRIT], seconds=60)


def device_timing(session: Session) -> None:
    session.healthy()
    with session.planted("slow_gpu", 1.1, 1):
        session.judge_by_device_times("GPU 10% slow", "straggler", [CULPRIT], steps=20)
    session.recover()
    with session.planted("stuck_gpu", True, False):
        session.judge_by_device_times("stuck GPU", "hang", [CULPRIT], seconds=45)


PARTS = {
    "outside": (gpus.OUTSIDE, outside),
    "diagnose": (gpus.DIAGNOSE, diagnose),
    "from-start": (gpus.DIAGNOSE, slow_from_the_start),
    "device-timing": (gpus.DEVICE_TIMING, device_timing),
}


@contextmanager
def keeping_envelopes(folder: Path) -> Iterator[None]:
    """Copy the journal, which holds only the last minutes, into `envelopes.sqlite` as it grows."""
    done = threading.Event()

    def copy() -> None:
        with closing(sqlite3.connect(folder / "envelopes.sqlite", isolation_level=None)) as kept:
            kept.execute("CREATE TABLE envelopes (offset INTEGER PRIMARY KEY, data BLOB)")
            kept.execute("ATTACH ? AS journal", (str(folder / "data/journal.sqlite"),))
            while True:
                is_last = done.wait(10)
                kept.execute("INSERT OR IGNORE INTO main.envelopes SELECT * FROM journal.envelopes")
                if is_last:
                    return

    copying = threading.Thread(target=copy)
    copying.start()
    try:
        yield
    finally:
        done.set()
        copying.join()


def run(layout: str, part: str, root: Path) -> list[Row]:
    mode, script = PARTS[part]
    folder = root / f"{layout}-{part}"
    with gpus.started(folder, layout, mode) as job:
        if script is slow_from_the_start:
            job.slow_gpu(CULPRIT, 1.2)
        with gpus.watched(folder, job, mode) as watched, keeping_envelopes(folder):
            session = Session(layout, part, watched, folder)
            script(session)
            session.finish()
            (folder / "result.json").write_text(json.dumps([watched.job(), watched.anomalies()], indent=1))
    return session.rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layout", choices=LAYOUTS, action="append")
    parser.add_argument("--part", choices=PARTS, action="append")
    parser.add_argument("--at-once", type=int, default=3, help="jobs side by side: each mostly sleeps")
    parser.add_argument("--keep", type=Path, help="a new folder for each job's logs, faults and batches")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as temporary,
        # A process for each, whose agent sees only that process's job.
        ProcessPoolExecutor(options.at_once, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        runs = []
        for part in options.part or PARTS:
            for layout in options.layout or LAYOUTS:
                runs.append(pool.submit(run, layout, part, (options.keep or Path(temporary)).absolute()))
        rows = [row for each in runs for row in each.result()]
    print(f"\n{sum(row.is_met for row in rows)} of {len(rows)} met their targets.")
    for row in rows:
        if not row.is_met:
            print(f"Missed: {row.layout}, {row.mode}, {row.case}: {row.outcome}")


if __name__ == "__main__":
    main()
