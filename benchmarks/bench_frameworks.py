"""What rankwatch says of real frameworks' jobs, healthy and with each fault. It needs root."""

import argparse
import contextlib
import importlib.metadata
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil

from tests.frameworks.checks import CHECKS, Outcome
from tests.frameworks.launchers import LAUNCHERS
from tests.frameworks.packages import PACKAGES, installed
from tests.frameworks.trials import Trials
from tests.servers import start_up

_SHORT = ("--save-every", "30", "--upload-s", "3")


class Run(NamedTuple):
    """One job, and the checks that it gets in turn. Starting a job costs far more CPU than running it."""

    checks: tuple[str, ...]
    # Three where the culprit must be outvoted.
    ranks: int = 2
    arguments: tuple[str, ...] = _SHORT
    probe: bool = False
    # Its verdicts depend on its pace, which other jobs' starts must not disturb.
    timed: bool = False
    frameworks: tuple[str, ...] = tuple(LAUNCHERS)


# The longest first. Only the last check of a run may end its job.
RUNS = (
    Run(
        ("found", "healthy", "slow", "stuck_one", "stuck_all", "leak", "oom"),
        3,
        ("--save-every", "60"),
        timed=True,
    ),
    Run(("shrink", "stuck_shrunk"), 3, frameworks=("elastic",)),
    Run(("restart",), frameworks=("elastic",)),
    Run(("mismatch",), 3),
    Run(("nan", "line"), probe=True),
    Run(("exception",)),
    Run(("sigkill",)),
    Run(("cancel",)),
    Run(("end",), arguments=(*_SHORT, "--steps", "50")),
)


class Limit(NamedTuple):
    """Why rankwatch cannot pass a check. The table says so."""

    reason: str
    # The kind is still checked, but no rank must be named. Otherwise the check is not run.
    without_rank: bool = False


LIMITS = {
    ("jax", "nan"): Limit("The probe reads the loss from torch's backward pass."),
    ("pipelining", "nan"): Limit(
        "No rank is named: only the last stage has a loss, and its NaN can come from any stage.", True
    ),
}
_SKIPPED = {key for key, limit in LIMITS.items() if not limit.without_rank}

Results = dict[tuple[str, str], Outcome]


def run_job(trials: Trials, folder: Path, framework: str, run: Run) -> Results:
    results: Results = {}

    def keep(name: str, outcome: Outcome) -> None:
        results[framework, name] = outcome
        (folder / f"{name}.json").write_text(json.dumps(outcome._asdict(), indent=1))
        said = "; ".join([_cell(outcome), *outcome.misses])
        print(f"{time.strftime('%T')} {framework} {name}: {said}", file=sys.stderr, flush=True)

    try:
        options = {"ranks": run.ranks, "probe": run.probe, "timed": run.timed}
        with trials.start(folder, framework, *run.arguments, **options) as trial:
            trial.job.wait_for("checkpoint")
            trial.job.wait_for_steps(10)
            for name in run.checks:
                check = CHECKS[name].run
                keep(
                    name, (check._replace(in_all_ranks=True) if (framework, name) in LIMITS else check)(trial)
                )
    except (AssertionError, OSError, httpx.HTTPError, psutil.Error) as error:
        reason = str(error).partition("\n")[0] or type(error).__name__
        for name in run.checks[len(results) :]:
            keep(name, Outcome([f"not checked: {reason}"]))
    return results


def chosen_runs(frameworks: list[str], names: list[str]) -> list[tuple[str, Run]]:
    chosen = []
    for run in RUNS:
        for framework in (each for each in frameworks if each in run.frameworks):
            checks = [name for name in run.checks if name in names and (framework, name) not in _SKIPPED]
            if "stuck_shrunk" in checks:
                checks = list(run.checks)
            if checks:
                chosen.append((framework, run._replace(checks=tuple(checks))))
    return chosen


def _version(framework: str) -> str:
    name = LAUNCHERS[framework].distribution
    path = [str(installed(framework))] if framework in PACKAGES else sys.path
    return f"{name} {next(iter(importlib.metadata.distributions(name=name, path=path))).version}"


def _cell(outcome: Outcome) -> str:
    delay = "" if outcome.delay_s is None else f"{outcome.delay_s:.0f} s"
    return f"**missed** {delay}".strip() if outcome.misses else delay or "yes"


def table(results: Results, frameworks: list[str], names: list[str]) -> str:
    """Return the Markdown for the manual. A number in brackets refers to a note below the table."""
    notes: dict[str, int] = {}

    def noted(text: str, note: str) -> str:
        return f"{text} ({notes.setdefault(note, len(notes) + 1)})"

    def cell(framework: str, name: str) -> str:
        outcome, limit = results.get((framework, name)), LIMITS.get((framework, name))
        if outcome and outcome.misses:
            return noted(_cell(outcome), "; ".join(outcome.misses))
        if limit:
            return noted(_cell(outcome) if outcome else "no", limit.reason)
        return _cell(outcome) if outcome else ""

    rows = [
        ["", *(LAUNCHERS[each].title for each in frameworks)],
        ["---"] * (len(frameworks) + 1),
        ["Release", *map(_version, frameworks)],
    ]
    probed = {name for run in RUNS if run.probe for name in run.checks}
    for probe, heading in ((False, "**Agent as root, job untouched**"), (True, "**With `rankwatch run`**")):
        section = [
            [CHECKS[name].title, *(cell(each, name) for each in frameworks)]
            for name in CHECKS
            if name in names and (name in probed) == probe
        ]
        if section := [row for row in section if any(row[1:])]:
            rows += [[heading, *[""] * len(frameworks)], *section]
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([*lines, "", *(f"{number}. {note}" for note, number in notes.items())])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--frameworks", nargs="+", choices=LAUNCHERS, default=list(LAUNCHERS))
    add("--checks", nargs="+", choices=CHECKS, default=list(CHECKS))
    add("--at-once", type=int, default=12, metavar="N", help="jobs that may run together; each takes 1.5 GB")
    add("--keep", type=Path, metavar="DIR", help="leave the logs and each check's records in this new folder")
    args = parser.parse_args()
    if args.keep and args.keep.exists():
        parser.error(f"{args.keep} exists. Give --keep a new folder.")
    for name in PACKAGES.keys() & args.frameworks:
        installed(name)
    results: Results = {}
    with contextlib.ExitStack() as running:
        folder = Path(args.keep or running.enter_context(tempfile.TemporaryDirectory())).absolute()
        up = running.enter_context(start_up(folder, "--only-tree", os.getpid())).ready()
        trials, pool = Trials(up, folder / "data"), ThreadPoolExecutor(args.at_once)
        running.callback(pool.shutdown, wait=False, cancel_futures=True)
        jobs = [
            pool.submit(run_job, trials, folder / f"{framework}-{run.checks[0]}", framework, run)
            for framework, run in chosen_runs(args.frameworks, args.checks)
        ]
        for job in jobs:
            results |= job.result()
        strays = [each["name"] for each in trials.unclaimed()]
    print("Seconds from the fault until the API gave the right kind and rank, with no other anomaly.\n")
    print(table(results, args.frameworks, args.checks))
    if strays:
        print(f"\nListed as jobs, but not started as such: {', '.join(strays)}")
    sys.exit(bool(strays) or any(outcome.misses for outcome in results.values()))


if __name__ == "__main__":
    main()
