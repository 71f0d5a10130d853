"""How soon each page of the console is usable with a simulated job of 4,096 ranks and 200 others.

    python -m benchmarks.bench_console

A page is timed from the start of its navigation, with an empty cache, until its figures are painted. The
baseline is the same page of a console that has no data. The browser and the server share the machine.

Then the series of a 16,384-rank job are stored and read. The baseline for storing is each summary's protobuf
as it comes, in a table of its own.
"""

import argparse
import asyncio
import contextlib
import sqlite3
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from playwright.sync_api import Browser

from benchmarks.console_fleet import Fleet, figures_by_name
from benchmarks.console_kept import kept_fleet
from benchmarks.console_site import full_console
from sinks.store.series import SeriesStore, open_series
from tests.browser import chromium, visit
from tests.servers import start_up
from tests.web_console.made import own_times, readings
from web_console.api.series import Span, heat_map

TARGET_S = 2.0
REPEATS = 5
PAGES = (
    "fleet",
    "job",
    "anomalies",
    "anomaly",
    "captures",
    "capture",
    "services",
    "nodes",
    "node",
    "silences",
)
LARGEST_RANKS, READINGS = 16_384, 180
# Notes the time of the frame after the one in which the page says that it is shown.
_STOPWATCH = """window.usable = new Promise((resolve) => {
    const painted = () => requestAnimationFrame(() => setTimeout(() => resolve(performance.now())));
    new MutationObserver(painted).observe(document, { subtree: true, attributeFilter: ["data-shown"] });
})"""


def _usable_s(browser: Browser, url: str) -> float:
    with browser.new_context(viewport={"width": 1440, "height": 900}) as context:
        page = context.new_page()
        page.add_init_script(_STOPWATCH)
        page.goto(url, wait_until="commit")
        return page.evaluate("usable") / 1000


def time_pages(folder: Path, fleet: Fleet) -> bool:
    with (
        full_console(folder / "full", fleet) as urls,
        start_up(folder, "--no-agent") as empty,
        chromium() as browser,
    ):
        print(f"{'Page':<10} {'median':>8} {'slowest':>8} {'no data':>8}")
        slowest_s = 0.0
        for name in PAGES:
            times_s = [_usable_s(browser, urls[name]) for _ in range(REPEATS)]
            listed = name.endswith("s") or name == "fleet"
            baseline = (
                f"{_usable_s(browser, urls[name].replace(urls['fleet'], empty.http + '/')):.2f} s"
                if listed
                else ""
            )
            print(
                f"{name:<10} {statistics.median(times_s):>6.2f} s {max(times_s):>6.2f} s {baseline:>8}",
                flush=True,
            )
            slowest_s = max(slowest_s, *times_s)
        visit(page := browser.new_page(), urls["job"])
        told = page.get_by_role("img", name="Heat map").get_attribute("aria-label")
    print(f"The slow rank is {fleet.slow_rank}. {told}")
    return slowest_s <= TARGET_S and f"Standing out: rank {fleet.slow_rank} " in told and "," not in told


async def _time_heat_map(series: SeriesStore, span: Span) -> tuple[float, float]:
    """Return how long the heat map takes, and the longest time that it blocks the event loop."""
    reading = asyncio.create_task(
        heat_map(series, "j", span, "own_time_s", range(LARGEST_RANKS), 64, "highest")
    )
    turns_s = [time.perf_counter()]
    while not reading.done():
        await asyncio.sleep(0)
        turns_s.append(time.perf_counter())
    await reading
    return turns_s[-1] - turns_s[0], max(np.diff(turns_s))


def time_series(folder: Path) -> None:
    end_s, random = int(time.time()) // 10 * 10, np.random.default_rng(0)
    ours_s = plain_s = 0.0
    with open_series(folder) as series, contextlib.closing(sqlite3.connect(folder / "plain.sqlite")) as plain:
        plain.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; CREATE TABLE kept (record BLOB)"
        )
        for time_s in range(end_s - 10 * (READINGS - 1), end_s + 1, 10):
            own, figures = own_times(LARGEST_RANKS, time_s), figures_by_name(random, LARGEST_RANKS)
            summaries = readings(time_s, own_time_s=own, wait_time_s=1.4 - own, **figures)
            began_s = time.process_time()
            series.write(summaries)
            between_s = time.process_time()
            with plain:
                plain.executemany(
                    "INSERT INTO kept VALUES (?)", [(each.SerializeToString(),) for each in summaries]
                )
            ours_s, plain_s = ours_s + between_s - began_s, plain_s + time.process_time() - between_s
        print(f"\nOne reading of {LARGEST_RANKS:,} ranks with {len(figures) + 2} figures each, every 10 s:")
        sizes = series.size_bytes(), (folder / "plain.sqlite").stat().st_size
        for name, cpu_s, size in zip(("series", "protobuf"), (ours_s, plain_s), sizes, strict=True):
            cpu_ms, hourly_mb = 1000 * cpu_s / READINGS, size / READINGS * 360 / 1e6
            print(f"{name:<10} {cpu_ms:>4.0f} ms of CPU {hourly_mb:>6.0f} MB an hour")
        span = Span(end_s - 10 * (READINGS - 1), end_s, READINGS)
        whole_s, held_s = asyncio.run(_time_heat_map(series, span))
        print(f"A heat map of {READINGS} times: {whole_s:.2f} s, in turns of {1000 * held_s:.0f} ms at most.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--fleet", type=Path, metavar="FILE", help="keep the simulated fleet here, or reuse it"
    )
    parser.add_argument("--pages-only", action="store_true", help="leave out the 16,384-rank series")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        met = time_pages(Path(folder), kept_fleet(options.fleet))
        if not options.pages_only:
            time_series(Path(folder))
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
