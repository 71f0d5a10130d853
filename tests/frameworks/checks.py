"""What is done to a framework's job, and what rankwatch must then say. Each check is a row of the table."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.frameworks.launchers import STEP_MS
from tests.jobs import wait_until

CULPRIT = 1
# A wrong anomaly may follow the right one. This is longer than `hang_after_s` and the engine's lateness.
AFTERMATH_S = 25
# With uploads after the second and the fifth: the first is new to the engine, and the second is not.
HEALTHY_CHECKPOINTS = 5
_RECOVERY_S = 60
# An elastic job waits 45 s for a lost node before it goes on without it.
_RESTART_S = 180
_ROUTINE = Path(__file__).with_name("routine.py")


class Outcome(NamedTuple):
    # What was wrong, in words. Empty if the check passed.
    misses: list
    # From the fault until the API gave the right anomaly.
    delay_s: float | None = None
    # The revisions that the API gave during the check.
    records: tuple = ()


def _described(record):
    return f"{record['kind']} of ranks {record['ranks']} ({record['cause']})"


def _verdict(record):
    return record["id"], record["kind"], tuple(record["ranks"])


def _shape_misses(trial, ranks):
    shapes = [(each["coverage"]["ranks_reporting"], each["world_size"]) for each in trial.listed()]
    if shapes == [(ranks, ranks)]:
        return []
    return [f"listed as {', '.join(f'{seen} of {size} ranks' for seen, size in shapes) or 'no job'}"]


def _silence(trial, state):
    """The outcome of a check that must raise nothing, after which the job must be in that state."""
    trial.follow(reports := [], lambda: [each["state"] for each in trial.listed()] == [state], _RECOVERY_S)
    records = tuple(report.record for report in reports)
    misses = [f"raised {each}" for each in dict.fromkeys(map(_described, records))]
    # A job that is not judged raises nothing either.
    if (states := [each["state"] for each in trial.listed()]) != [state]:
        misses.append(f"its state is {' and '.join(states) or 'unknown'}")
    return Outcome(misses, records=records)


def found(trial):
    # Where only its collectives tell a job's size, that comes some seconds after its ranks.
    with suppress(TimeoutError):
        wait_until(lambda: not _shape_misses(trial, trial.job.ranks), "the job's size", _RECOVERY_S)
    return Outcome(_shape_misses(trial, trial.job.ranks))


def healthy(trial):
    trial.job.wait_for("checkpoint", HEALTHY_CHECKPOINTS, timeout_s=600)
    trial.job.wait_for("upload", 2)
    trial.job.wait_for_steps(15)
    return _silence(trial, "healthy")


def normal_end(trial):
    status = trial.job.wait()
    assert status == 0, f"The job ended with status {status}:\n{trial.job.log()[-4000:]}"
    time.sleep(AFTERMATH_S)
    return _silence(trial, "ended")


def cancellation(trial):
    trial.job.cancel()
    time.sleep(AFTERMATH_S)
    return _silence(trial, "ended")


# Each of these starts a fault, and returns when it began.


def _switch(fault, rank=CULPRIT, *, once=False):
    def plant(job):
        since_s = time.time()
        job.plant(f"{fault} {rank}")
        notes = job.wait_for("fault", job.ranks if rank == "all" else 1, since_s - 0.001)
        if once:
            job.plant()
        return notes[-1].time_s

    return plant


def _stick_all_loaders(job):
    # In the middle of a step no loader is at work, so all stop at the same batch and no rank is ahead.
    job.wait_for_steps()
    time.sleep(STEP_MS / 3000)
    return _switch("stuck_worker", "all")(job)


def _kill(job):
    os.kill(job.pid(CULPRIT), signal.SIGKILL)
    return time.time()


def _exhaust_memory(job):
    rank = psutil.Process(job.pid(CULPRIT))
    # The kernel kills the largest process, so the culprit must have room to become that.
    job.cgroup.limit(400 * 10**6)
    _switch("exhaust_memory")(job)
    while _is_alive(rank):
        time.sleep(0.02)
    job.plant()
    return time.time()


def _is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _lose_node(job):
    rank = psutil.Process(job.pid(CULPRIT))
    for process in (rank.parent(), rank, *rank.children()):
        process.kill()
    return time.time()


# Each of these follows the job after its fault was reported, and returns what was wrong.


def _recover(trial, reports, _):
    trial.job.plant()
    trial.job.wait_for_steps(5)

    def has_recovered():
        # The incident of an earlier restart stays open for `crash_recovered_after_s`, whatever happens here.
        return all(record["kind"] == "crash" for record in trial.open_anomalies())

    recovered = trial.follow(reports, has_recovered, _RECOVERY_S)
    return [] if recovered else [f"still open {_RECOVERY_S} s after the fault ended"]


def go_on(*_):
    return []


def _linger(trial, reports, _):
    trial.follow(reports, lambda: False, AFTERMATH_S)
    return []


def _resume(lost_ranks):
    def aftermath(trial, reports, began_s):
        trial.job.ranks -= lost_ranks
        trial.job.wait_for("resumed", trial.job.ranks, began_s, _RESTART_S)
        trial.job.wait_for_steps()
        _linger(trial, reports, began_s)
        return _shape_misses(trial, trial.job.ranks)

    return aftermath


class Fault(NamedTuple):
    """A check that plants a fault."""

    plant: Callable
    kind: str
    # The target. A later report is a miss.
    within_s: float
    aftermath: Callable = _linger
    cause: str | None = None
    # No rank is worse than the others, so the anomaly must name none or all.
    in_all_ranks: bool = False
    # The anomaly must give the line of routine.py that has this comment.
    line: str | None = None

    def __call__(self, trial):
        known = set(map(_verdict, trial.open_anomalies()))
        # What was raised since the previous check belongs to this one, but cannot be its right answer.
        early, reports = trial.news(), []
        began_s = self.plant(trial.job)

        def first_right():
            return next((each for each in reports if self._is_right(each.record, trial.job.ranks)), None)

        # Wait beyond the target, to tell a late report from none.
        trial.follow(reports, first_right, began_s + self.within_s + 30 - time.time())
        right = first_right()
        delay_s = right and right.seen_s - began_s
        misses = [] if right else [f"no {self._wanted()}"]
        if right and delay_s > self.within_s:
            misses.append(f"later than {self.within_s} s")
        misses += self.aftermath(trial, reports, began_s)
        others = [each.record for each in reports if not (right and self._agrees(each.record))]
        others = [each for each in (*(each.record for each in early), *others) if _verdict(each) not in known]
        if any(kind == "divergence" for _, kind, _ in known):
            # A job that restarts from a checkpoint with NaN weights really diverges again.
            others = [each for each in others if (each["kind"], each["ranks"]) != ("divergence", [])]
        misses += [f"raised {each}" for each in dict.fromkeys(map(_described, others))]
        return Outcome(misses, delay_s, tuple(each.record for each in (*early, *reports)))

    def _wanted(self):
        whose = "" if self.in_all_ranks else f" of rank {CULPRIT}"
        return (
            f"{self.kind}{whose}" + f" ({self.cause})" * bool(self.cause) + " with its line" * bool(self.line)
        )

    def _agrees(self, record):
        """Whether it has the right kind and blames no innocent rank."""
        return record["kind"] == self.kind and (self.in_all_ranks or set(record["ranks"]) <= {CULPRIT})

    def _is_right(self, record, ranks):
        culprits = ([], list(range(ranks))) if self.in_all_ranks else ([CULPRIT],)
        return (
            record["kind"] == self.kind
            and record["ranks"] in culprits
            and self.cause in (None, record["cause"])
            and (self.line is None or self._location() in record["summary"])
        )

    def _location(self):
        lines = enumerate(_ROUTINE.read_text().splitlines(), 1)
        [number] = [number for number, line in lines if line.endswith(self.line)]
        return f"{_ROUTINE.name}:{number}"


class Check(NamedTuple):
    title: str
    # Takes a `Trial`, and returns an `Outcome`.
    run: Callable


_RAISE = _switch("exception", once=True)
CHECKS = {
    "found": Check("Found as one job, with all its ranks", found),
    "healthy": Check("Healthy: nothing raised", healthy),
    "slow": Check("One rank 30% slower", Fault(_switch("slow_device"), "straggler", 120, _recover)),
    "stuck_one": Check("One rank's loader stuck", Fault(_switch("stuck_worker"), "hang", 180, _recover)),
    "stuck_all": Check(
        "Every rank's loader stuck",
        Fault(_stick_all_loaders, "hang", 180, _recover, in_all_ranks=True),
    ),
    "leak": Check("Host memory leak", Fault(_switch("leak"), "memory_growth", 180, go_on)),
    "oom": Check("The cgroup's OOM killer", Fault(_exhaust_memory, "crash", 10, cause="oom_killer")),
    "mismatch": Check(
        "Mismatched collective", Fault(_switch("mismatch"), "hang", 30, cause="collective_mismatch")
    ),
    "exception": Check("Exception", Fault(_RAISE, "crash", 10)),
    "sigkill": Check("SIGKILL", Fault(_kill, "crash", 10)),
    "end": Check("Normal end: nothing raised", normal_end),
    "cancel": Check("Cancelled: nothing raised", cancellation),
    "restart": Check("SIGKILL, then a restart", Fault(_kill, "crash", 10, _resume(0))),
    "shrink": Check("A node lost, then fewer ranks", Fault(_lose_node, "crash", 10, _resume(1))),
    "stuck_shrunk": Check("A loader stuck after that", Fault(_switch("stuck_worker"), "hang", 180, _recover)),
    "nan": Check("NaN loss on one rank", Fault(_switch("nan"), "divergence", 15)),
    "line": Check(
        "Exception, with its line", Fault(_RAISE, "crash", 10, cause="exception", line="# Fault: exception")
    ),
}
