"""How soon a leak or fragmentation in the real caching allocator is traced to a line, on the timed GPU."""

import argparse
import os
import statistics
import sys
import tempfile
from datetime import datetime
from pathlib import Path

from tests.end_to_end.wasteful_jobs import Case, diagnose

TARGET_S = 90
BYTES_PER_S = 120e6
# Seconds of healthy steps before the fault.
ONSETS = {"steady": 40, "first-step": 0}


def main() -> int:
    """Print each case's delays. The exit status is 1 if one is late or names a wrong line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--onset", choices=ONSETS, help="only this one")
    chosen = parser.parse_args().onset
    starts = ["run", "plain"][: 1 + (os.geteuid() == 0)]
    cases = [Case(fault, start, BYTES_PER_S) for fault in ("leak", "fragmentation") for start in starts]
    met = True
    print(f"From the first wasted byte, with a model of 0.5 GB. The target is {TARGET_S} s.")
    for onset in [chosen] if chosen else ONSETS:
        with tempfile.TemporaryDirectory() as folder:
            outcomes = diagnose(Path(folder), cases, ONSETS[onset])
        for case, (record, onset_s, steps) in outcomes.items():
            diagnosis = record["diagnosis"]
            alert_s, line_s = (
                datetime.fromisoformat(time).timestamp() - onset_s
                for time in (record["detected_at"], diagnosis["updated_at"])
            )
            # The first steps load libraries.
            lengths_ms = [step.duration_ms for step in steps[10:]]
            print(
                f"{onset:<10} {case.fault:<13} {case.start:<5} anomaly after {alert_s:3.0f} s, line after "
                f"{line_s:3.0f} s; longest step {max(lengths_ms):.0f} ms, "
                f"usual {statistics.median(lengths_ms):.0f} ms"
            )
            print(f"  cause {record['cause']}; {diagnosis['summary']}")
            met &= line_s <= TARGET_S and diagnosis.get("location", {}).get("line") == case.line
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
