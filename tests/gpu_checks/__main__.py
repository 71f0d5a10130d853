"""Run each check in a process of its own under a timeout, and save a summary and the raw events."""

import argparse
import contextlib
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import psutil

_HERE = Path(__file__).parent
# With the set-up before it, a run ends within nine minutes.
_BUDGET_S = 500
_CHECK_S = 75
# For a check that has timed out to save its events and stop its jobs.
_CLEAN_UP_S = 10
_KEPT = {".log", ".pb", ".json", ".txt", ".gz", ".pickle"}
# Other plugins in the job's environment are none of our business.
_PYTEST = [sys.executable, "-m", "pytest", "-q", "--disable-plugin-autoload", "-p", "no:cacheprovider"]
_PYTEST += ["-p", "pytest_timeout", "-p", "pytest_asyncio.plugin", "-p", "xdist.plugin"]


def list_checks(marker, words):
    command = [*_PYTEST, "--collect-only", "-m", marker, "-k", words, _HERE]
    listing = subprocess.run(command, capture_output=True, text=True, check=False)
    if listing.returncode:
        sys.exit(f"No check can be run:\n{listing.stdout}{listing.stderr}")
    return [line for line in listing.stdout.splitlines() if "::" in line]


def run_check(check, marker, folder, timeout_s):
    """Return its outcome, and the lines that it has for the summary."""
    folder.mkdir()
    flags = ["-s", "-rs", "--tb=short", "-m", marker, f"--timeout={timeout_s:.0f}"]
    flags.append(f"--basetemp={folder / 't'}")
    with (folder / "check.log").open("w") as log:
        process = psutil.Popen([*_PYTEST, *flags, check], stdout=log, stderr=log, stdin=subprocess.DEVNULL)
    try:
        status = process.wait(timeout_s + _CLEAN_UP_S)
    except psutil.TimeoutExpired:
        status = None
        for each in [*process.children(recursive=True), process]:
            with contextlib.suppress(psutil.Error):
                each.kill()
    output = (folder / "check.log").read_text(errors="replace")
    lines = re.findall(r"^note: (.*)", output, re.MULTILINE)
    if status != 0:
        timed_out = status is None or "Failed: Timeout" in output
        errors = re.findall(r"^E +(.*)", output, re.MULTILINE)
        return "timed out" if timed_out else "failed", lines + errors[:3]
    reasons = re.findall(r"^SKIPPED \S+ \S+ (.*)", output, re.MULTILINE)
    return "skipped" if reasons else "passed", lines + reasons


def save_events(scratch, path):
    with tarfile.open(path, "w:gz") as archive:
        for file in sorted(scratch.rglob("*")):
            if file.suffix in _KEPT and file.is_file():
                archive.add(file, file.relative_to(scratch))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(os.environ.get("OUT") or "gpu-results"))
    parser.add_argument("--timed", action="store_true", help="use the timed GPU in place of a real one")
    parser.add_argument("-k", default="", metavar="WORDS", help="only the checks that match, as in pytest")
    parser.add_argument("--budget-s", type=float, default=_BUDGET_S, help="for all checks together")
    parser.add_argument("--check-s", type=float, default=_CHECK_S, help="for any one check")
    options = parser.parse_args()
    deadline = time.monotonic() + options.budget_s
    has_gpu = [sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    if not options.timed and subprocess.run(has_gpu, check=False).returncode:
        parser.exit(2, f"{sys.executable} has no PyTorch that sees a GPU. Set PYTHON to your jobs' Python.\n")
    marker = "not gpu" if options.timed else "gpu"
    checks, outcomes = list_checks(marker, options.k), []
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, (options.out / "summary.txt").open("w") as summary:

        def say(line):
            for file in (sys.stdout, summary):
                print(line, file=file, flush=True)

        try:
            for number, check in enumerate(checks, 1):
                started = time.monotonic()
                timeout_s = min(options.check_s, deadline - started - _CLEAN_UP_S)
                outcome, lines = "not run", ["no time was left"]
                if timeout_s >= _CLEAN_UP_S:
                    outcome, lines = run_check(check, marker, Path(scratch, f"{number:02}"), timeout_s)
                outcomes.append(outcome)
                say(
                    f"{number:02} {outcome:9} {time.monotonic() - started:3.0f} s  {check.partition('::')[2]}"
                )
                for line in lines:
                    say(f"      {line}")
        finally:
            save_events(Path(scratch), options.out / "events.tar.gz")
        counts = ", ".join(f"{outcomes.count(each)} {each}" for each in dict.fromkeys(outcomes))
        where = "the timed GPU" if options.timed else "a real GPU"
        say(f"On {where}: {counts}. Logs and events are in {options.out}.")
    # A check that was skipped has shown nothing, so it does not count as passed.
    return int(set(outcomes) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
