"""`rankwatch analyze` beside HolisticTraceAnalysis on a real 35 MB trace, and alone on one of 1 GB.

Both run as whole processes. RANKWATCH_TEST_DATA names the folder of real recordings.
"""

import gzip
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from playwright.sync_api import sync_playwright

BASELINE = "HolisticTraceAnalysis==0.5.0"
TRACE = "kineto_recsys_rank3of8_a100/control.json.gz"
RUNS = 3
LARGE_BYTES = 10**9
MIN_SPEEDUP, MAX_LARGE_S, MAX_LARGE_RSS_BYTES, MAX_OPEN_S = 3, 60, 2 * 10**9, 3
ANALYZE = [sys.executable, "-m", "rankwatch_cli", "analyze", "--json"]


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    rss_bytes: float

    def __str__(self) -> str:
        return f"{self.wall_s:6.2f} s  {self.cpu_s:6.2f} CPU-s  {self.rss_bytes / 1e6:6,.0f} MB"


def measure(command: list[object], output: Path) -> Cost:
    """A child's peak memory starts from its parent's, so this process must stay small until it is done."""
    # Both sides get compiled modules, as after `pip install`, whatever this environment has or forbids.
    environment = os.environ | {
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(output.parent / "pyc"),
    }
    with output.open("wb") as out, tempfile.TemporaryFile() as errors:
        began = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=out, stderr=errors, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            errors.seek(0)
            sys.exit(f"{command} failed:\n{errors.read().decode()}")
    return Cost(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)


def install_baseline(folder: Path) -> Path:
    uv, python = [sys.executable, "-m", "uv", "--quiet"], folder / "bin/python"
    subprocess.run([*uv, "venv", "--python", sys.executable, folder], check=True)
    subprocess.run([*uv, "pip", "install", "--python", python, BASELINE], check=True)
    return python


def enlarge(source: Path, target: Path) -> int:
    """Concatenate copies of the trace. Each copy gets its own times, ids and step numbers."""
    text = gzip.decompress(source.read_bytes())
    first, last = text.index(b"[", text.index(b'"traceEvents"')) + 1, text.rindex(b"]")
    # The trace lasts under a second, has six steps, and its ids are below ten million.
    strides = {b'"ts": ': 10**6, b"ProfilerStep#": 6, b'"correlation": ': 10**7, b'"id": ': 10**7}
    parts = re.split(b"(" + b"|".join(strides) + rb")(\d+)", text[first:last])
    numbers = [(int(number), strides[key]) for key, number in zip(parts[1::3], parts[2::3], strict=True)]
    copies = -(-LARGE_BYTES // len(text))
    with target.open("wb") as file:
        file.write(text[:first])
        for copy in range(copies):
            parts[2::3] = [b"%d" % (number + copy * stride) for number, stride in numbers]
            file.write(b"," * bool(copy) + b"".join(parts))
        file.write(text[last:])
    return copies


def opening_times(report: Path) -> dict[str, float]:
    """Return the seconds until the page shows its findings, and then until each view is drawn."""
    times = {}
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        for view in ("findings", "timeline", "kernels", "steps", "cpu"):
            began = time.perf_counter()
            page.goto(f"{report.as_uri()}#{view}")
            page.wait_for_selector(f"body[data-shown={view}]")
            page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
            times[view] = time.perf_counter() - began
    return times


def beside_baseline(source: Path, scratch: Path) -> bool:
    traces = scratch / "traces"
    traces.mkdir()
    shutil.copy(source, traces)
    baseline = [install_baseline(scratch / "baseline"), Path(__file__).with_name("hta_baseline.py"), traces]
    # The first run of each compiles its modules, and is not counted.
    runs = [
        (measure([*ANALYZE, traces], scratch / "small.json"), measure(baseline, scratch / "baseline.txt"))
        for _ in range(RUNS + 1)
    ][1:]
    ours, theirs = (
        Cost(*map(statistics.median, zip(*side, strict=True))) for side in zip(*runs, strict=True)
    )
    print(
        f"35 MB trace, median of {RUNS}\n  rankwatch analyze      {ours}\n  HolisticTraceAnalysis  {theirs}"
    )
    speedup = theirs.wall_s / ours.wall_s
    print(
        f"  {speedup:.1f} times as fast (target {MIN_SPEEDUP}), in {ours.rss_bytes / theirs.rss_bytes:.0%} "
        "of the memory"
    )
    return speedup >= MIN_SPEEDUP and ours.rss_bytes < theirs.rss_bytes


def large_trace(source: Path, scratch: Path) -> bool:
    trace, report = scratch / "large.trace.json", scratch / "report.html"
    with ProcessPoolExecutor(1) as elsewhere:
        copies = elsewhere.submit(enlarge, source, trace).result()
    cost = measure([*ANALYZE, trace, "--html", report], scratch / "large.json")
    small, large = (
        json.loads((scratch / name).read_text())["ranks"][0] for name in ("small.json", "large.json")
    )
    right = large["compute_us"] == copies * small["compute_us"] and len(large["steps"]) == copies * len(
        small["steps"]
    )
    times = opening_times(report)
    print(f"{trace.stat().st_size / 1e9:.2f} GB trace ({copies} copies of it, end to end), with --html")
    print(
        f"  rankwatch analyze      {cost}  (targets {MAX_LARGE_S} s and 2 GB); totals "
        f"{'right' if right else 'WRONG'}"
    )
    print(
        f"  report of {report.stat().st_size / 1e6:.1f} MB:",
        ", ".join(f"{view} {s:.2f} s" for view, s in times.items()),
    )
    return (
        right
        and cost.wall_s < MAX_LARGE_S
        and cost.rss_bytes < MAX_LARGE_RSS_BYTES
        and max(times.values()) < MAX_OPEN_S
    )


def main() -> None:
    source = Path(os.environ.get("RANKWATCH_TEST_DATA", ""), TRACE)
    if not source.is_file():
        print(f"Skipped: RANKWATCH_TEST_DATA does not name a folder with {TRACE}.")
        return
    with tempfile.TemporaryDirectory() as scratch:
        met = [beside_baseline(source, Path(scratch)), large_trace(source, Path(scratch))]
    if not all(met):
        sys.exit("A target was missed.")


if __name__ == "__main__":
    main()
