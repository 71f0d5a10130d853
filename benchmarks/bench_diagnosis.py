"""Whether `up --diagnose` names the faulty line of a Trainer or Lightning job, and how soon."""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path

from tests.frameworks.cases import CASES, diagnosed_job
from tests.jobs import FRAMEWORKS

TARGET_S = 60
# Faults that can be switched off share a job, one after another. A leak gets its own, since its memory stays.
JOBS = (("slow_collate", "slow_main", "stuck_worker"), ("leak_one",), ("leak_all",))
# Memory is judged within a minute only if it has been steady before.
STEADY_STEPS = 250


def run_job(folder: Path, framework: str, names: list[str], *, probe: bool) -> int:
    """Print each case, and return how many missed the target."""
    misses = 0
    with diagnosed_job(folder, framework, "--diagnose", probe=probe) as job:
        for name in names:
            case = CASES[name]
            job.recover()
            if case.kind == "memory_growth":
                job.watched.wait_for_steps(STEADY_STEPS)
            record, detection_s, diagnosis_s = job.diagnose(case)
            is_right = case.is_named_by(record)
            misses += not is_right or diagnosis_s > TARGET_S
            print(
                f"{framework:<10} {name:<13} {record['kind']} after {detection_s:.1f} s, "
                f"{'the right' if is_right else 'NOT THE RIGHT'} line {diagnosis_s:.1f} s later; "
                f"cause {record['cause']}\n    {record['diagnosis']['summary']}",
                flush=True,
            )
    return misses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--frameworks", nargs="+", choices=FRAMEWORKS, default=FRAMEWORKS)
    add("--cases", nargs="+", choices=CASES, default=CASES)
    add("--plain", action="store_true", help="start the jobs without `rankwatch run`; needs root")
    add("--keep", type=Path, metavar="DIR", help="leave the logs and captures here")
    args = parser.parse_args()
    print(f"Two ranks on gloo, each with one data-loader worker. The target is {TARGET_S} s.")
    misses = 0
    with contextlib.nullcontext(args.keep) if args.keep else tempfile.TemporaryDirectory() as folder:
        for framework in args.frameworks:
            for names in filter(None, ([name for name in job if name in args.cases] for job in JOBS)):
                misses += run_job(
                    Path(folder, f"{framework}-{names[0]}"), framework, names, probe=not args.plain
                )
    sys.exit(misses > 0)


if __name__ == "__main__":
    main()
