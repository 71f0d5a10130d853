"""False alarms on real memory series, and leaks found when they are added to Megatron's.

    RANKWATCH_TEST_DATA=FOLDER python -m benchmarks.bench_memory [--onsets N] [--ranks N]

A step counts as a second. The baseline is the usual alert rule: a least-squares slope over five minutes.
It also counts the leaks that seeded noise gives by chance, at several sampling periods.
"""

import argparse
import gzip
import json
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rankwatch._internal.model.columns import Array
from rankwatch.anomalies import Kind
from stream_processors.engine.offline.recording import MemoryTable, Recording
from stream_processors.engine.offline.run import evaluate_recording
from stream_processors.readers import read_recording

LEAK_RATIO_PER_S = 0.01 / 60
DEADLINE_S = 600
RATE_TOLERANCE = 0.25
TARGET_RATIO = 0.95
# Seconds between the rises of each shape of leak.
SHAPES = {"smooth": 1, "stairs of 30 s": 30, "stairs of 60 s": 60, "stairs of 90 s": 90}
WARM_UP_S = 300
# The history before an onset. More would only slow the run, since false alarms are counted on whole series.
HISTORY_S = 1800
BASELINE_WINDOW_S = 300
# Half the planted rate.
BASELINE_RATIO_PER_S = LEAK_RATIO_PER_S / 2
PERIODS_S = (1, 5, 15, 30, 60, 300)
NOISE_READINGS = 600
# Each gives the memory in use above a steady 20 GB, as a share of 20 GB, by reading and rank.
NOISES: dict[str, Callable[[np.random.Generator, tuple[int, int]], Array]] = {
    "uniform": lambda random, shape: random.uniform(0, 1, shape),
    "normal": lambda random, shape: random.normal(0.5, 0.1, shape),
    "long tail": lambda random, shape: np.minimum(random.lognormal(-2, 1, shape), 2),
    "often at its floor": lambda random, shape: np.maximum(random.uniform(-1, 1, shape), 0),
    "five levels": lambda random, shape: random.integers(0, 5, shape) / 5,
}


@dataclass(frozen=True)
class Series:
    """The memory of one GPU."""

    name: str
    time_s: Array
    used_bytes: Array


# Gives the time and the latest rate, in bytes a second, of each alarm.
Detector = Callable[[Series], list[tuple[float, float]]]


def megatron_series(data: Path) -> Iterator[Series]:
    """Yield `mem-allocated-bytes` of each Megatron record. Missing values are text there."""
    for path in sorted((data / "memory_series_megatron").glob("*.json.gz")):
        values = json.loads(gzip.decompress(path.read_bytes()))["mem-allocated-bytes"]["values"]
        points = sorted((int(step), value) for step, value in values.items() if not isinstance(value, str))
        yield Series(path.name.partition("_")[0], *np.array(points, float).T)


def real_series(data: Path) -> Iterator[Series]:
    """Yield every real series. None of them leaks."""
    yield from megatron_series(data)
    for path in sorted((data / "nvidia_smi_csv_series").glob("*.csv")):
        table = read_recording([path])[0].memory
        assert table is not None
        yield Series(path.stem, table.time_ns / 1e9, table.used_bytes)


def rankwatch(series: Series) -> list[tuple[float, float]]:
    """Run the engine with its default thresholds."""
    unknown = np.full(len(series.time_s), np.nan)
    time_ns = (series.time_s * 1e9).astype(np.int64)
    table = MemoryTable(np.zeros_like(time_ns), time_ns, series.used_bytes, unknown, unknown)
    return [
        (anomaly.detected_at.ToNanoseconds() / 1e9, anomaly.evidence.fields["bytes_per_s"].number_value)
        for anomaly in evaluate_recording(Recording(series.name, memory=table), None).anomalies
        if anomaly.kind == Kind.MEMORY_GROWTH
    ]


def chance_leaks(noise: str, period_s: float, ranks: int, readings: int = NOISE_READINGS) -> int:
    """Return how many incidents the engine raises for ranks whose memory varies and does not grow."""
    used = 20e9 * (1 + NOISES[noise](np.random.default_rng([round(period_s), ranks]), (readings, ranks)))
    time_ns, rank = np.meshgrid(np.arange(readings) * round(period_s * 1e9), np.arange(ranks), indexing="ij")
    unknown = np.full(used.size, np.nan)
    table = MemoryTable(rank.ravel(), time_ns.ravel(), used.ravel(), unknown, unknown)
    recording = Recording(noise, memory=table, nodes=dict.fromkeys(range(ranks), "node"))
    return len(evaluate_recording(recording).anomalies)


def baseline(series: Series) -> list[tuple[float, float]]:
    """Alarm while the slope, taken once a minute as Prometheus's `deriv` would, is over a threshold."""
    alarms: list[tuple[float, float]] = []
    firing = False
    for now in np.arange(series.time_s[0] + 60, series.time_s[-1] + 1, 60):
        window = slice(*np.searchsorted(series.time_s, [now - BASELINE_WINDOW_S, now], "right"))
        times, used = series.time_s[window] - now, series.used_bytes[window]
        if len(times) < 2:
            continue
        slope = np.polyfit(times, used, 1)[0]
        was_firing, firing = firing, slope > BASELINE_RATIO_PER_S * np.median(used)
        if firing:
            alarms.append((alarms.pop()[0] if was_firing else now, slope))
    return alarms


def leak_outcomes(detector: Detector, series: Series, stair_s: int, onsets: int) -> Array:
    """Return for each onset the delay of the alarm and the error of its rate, or NaN for none in time."""
    rate = LEAK_RATIO_PER_S * np.median(series.used_bytes)
    outcomes = []
    for onset in np.random.default_rng(stair_s).uniform(WARM_UP_S, series.time_s[-1] - DEADLINE_S, onsets):
        kept = (series.time_s >= onset - HISTORY_S) & (series.time_s <= onset + DEADLINE_S)
        times = series.time_s[kept]
        leaked = rate * stair_s * np.floor(np.maximum(times - onset, 0) / stair_s)
        alarms = detector(Series(series.name, times, series.used_bytes[kept] + leaked))
        in_time = [(at - onset, abs(told / rate - 1)) for at, told in alarms if 0 <= at - onset <= DEADLINE_S]
        outcomes.append(min(in_time, default=(np.nan, np.nan)))
    return np.array(outcomes)


def success_ratio(outcomes: Array) -> float:
    """Return the share of leaks that were reported in time with the right rate."""
    return float(np.mean(outcomes[:, 1] <= RATE_TOLERANCE))


def main() -> int:
    """Print both detectors' figures. The exit status is 1 if rankwatch misses a target."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--onsets", type=int, default=25, help="for each series and shape")
    parser.add_argument("--ranks", type=int, default=200, help="for each noise and sampling period")
    options = parser.parse_args()
    onsets, met = options.onsets, True
    for period_s in PERIODS_S:
        leaks = sum(chance_leaks(noise, period_s, options.ranks) for noise in NOISES)
        rank_hours = len(NOISES) * options.ranks * NOISE_READINGS * period_s / 3600
        print(f"noise sampled every {period_s} s: {leaks} false alarms in {rank_hours:,.0f} rank-hours")
        met &= not leaks
    if not os.environ.get("RANKWATCH_TEST_DATA"):
        print("Skipped: RANKWATCH_TEST_DATA does not name the folder of real recordings.")
        return 0 if met else 1
    data = Path(os.environ["RANKWATCH_TEST_DATA"])
    real, megatron = list(real_series(data)), list(megatron_series(data))
    hours = sum(np.ptp(series.time_s) for series in real) / 3600
    for detector in (rankwatch, baseline):
        false_alarms = sum(len(detector(series)) for series in real)
        print(f"{detector.__name__}: {false_alarms} false alarms in {len(real)} series of {hours:.1f} hours")
        for shape, stair_s in SHAPES.items():
            outcomes = np.concatenate([leak_outcomes(detector, one, stair_s, onsets) for one in megatron])
            found = outcomes[~np.isnan(outcomes[:, 0])]
            delay_s, error = (np.median(found[:, 0]), found[:, 1].max()) if len(found) else (np.nan, np.nan)
            print(
                f"  {shape:15} {len(found)} of {len(outcomes)} found in time, {success_ratio(outcomes):.0%} "
                f"with the rate right; median delay {delay_s:.0f} s, worst rate error {error:.0%}"
            )
            if detector is rankwatch:
                met &= not false_alarms and success_ratio(outcomes) >= TARGET_RATIO
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
