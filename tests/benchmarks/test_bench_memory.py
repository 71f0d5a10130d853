import numpy as np
import pytest

from benchmarks import bench_memory as bench


def test_no_real_series_raises_memory_growth(data):
    alarms = {series.name: bench.rankwatch(series) for series in bench.real_series(data)}
    assert len(alarms) == 6
    assert alarms == {name: [] for name in alarms}


@pytest.mark.parametrize("shape", bench.SHAPES)
def test_added_leaks_are_reported_in_time_with_their_rate(data, shape):
    outcomes = [
        bench.leak_outcomes(bench.rankwatch, series, bench.SHAPES[shape], onsets=1)
        for series in bench.megatron_series(data)
    ]
    assert bench.success_ratio(np.concatenate(outcomes)) >= bench.TARGET_RATIO


@pytest.mark.parametrize("noise", bench.NOISES)
@pytest.mark.parametrize("period_s", [15, 60])
def test_chance_gives_no_leak_in_sparse_samples(noise, period_s):
    assert bench.chance_leaks(noise, period_s, ranks=100, readings=80) == 0
