"""The real collector, ticking for processes that a test has started, and all that it has received."""

import os
import sys
import time
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

from edge_agent.collector import JobIdentity, Rank, RankReading, Roots, Tick
from edge_agent.collectors.collectives.probe import ProbeCollector
from edge_agent.probe import wire
from tests.jobs import wait_until

RANKWATCH = str(Path(sys.executable).with_name("rankwatch"))
JOBS = Path(__file__).parent / "jobs"


def run_prefix(data_dir, *flags):
    return [RANKWATCH, "run", "--data-dir", str(data_dir), *flags, "--"]


class Heard:
    """One rank's readings, added up."""

    def __init__(self):
        self.rows = []
        self.marks = []
        self.samples = defaultdict(list)
        self.progress = {}
        self.dropped = 0
        self.partial = []
        # As of the latest tick.
        self.exception = None
        self.waiting_calls = {}

    def add(self, reading):
        for membership, columns in reading.operations.items():
            for values in zip(*(column.tolist() for column in columns.values()), strict=True):
                self.rows.append(
                    SimpleNamespace(membership=membership, **dict(zip(columns, values, strict=True)))
                )
        self.marks += reading.marks
        for measure, value in reading.samples.items():
            self.samples[measure].append(value)
        self.progress = {membership.group: position for membership, position in reading.progress.items()}
        self.exception = reading.exception
        self.waiting_calls = {membership.group: call for membership, call in reading.waiting_calls.items()}
        self.dropped += reading.dropped_events
        self.partial.append(reading.partial)

    def times_of(self, mark):
        return [time_ns for kind, time_ns in self.marks if kind == mark]

    def collectives(self, timing=wire.BLOCKING):
        """The numbered rows, by group and number."""
        return {
            (row.membership.group, row.seq): row
            for row in self.rows
            if row.op not in (wire.SEND, wire.RECV) and row.seq >= 0 and row.membership.timing == timing
        }


class Listener:
    def __init__(self, data_dir, pids=(), uid=None):
        self.collector = ProbeCollector(Roots(), data_dir=data_dir)
        self.health = None
        self.watch(pids, uid)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.collector.close()

    def watch(self, pids, uid=None):
        job = JobIdentity("job", "job", len(pids))
        uid = os.geteuid() if uid is None else uid
        self.ranks = [Rank(pid, pid, rank, job, uid) for rank, pid in enumerate(pids)]
        self.forget()

    def forget(self):
        self.heard = [Heard() for _ in self.ranks]

    def tick(self):
        now_ns = time.monotonic_ns()
        tick = Tick(now_ns, now_ns, {rank: RankReading() for rank in self.ranks})
        self.health = self.collector.collect(tick)
        for heard, reading in zip(self.heard, tick.ranks.values(), strict=True):
            heard.add(reading)

    def until(self, condition, what):
        """Tick until the condition holds for what has been received from each rank."""

        def check():
            self.tick()
            return all(condition(heard) for heard in self.heard)

        wait_until(check, what)
