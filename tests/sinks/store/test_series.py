import math
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sinks.store.series import KEEP_S, SeriesKind, open_series
from tests.sinks.results import NOW_NS, node_summary, rank_summaries
from tests.web_console.made import own_times, readings

NOW_S = NOW_NS // 10**9


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with open_series(tmp_path_factory.mktemp("series")) as series:
        yield series


@given(st.lists(st.floats(), min_size=1, max_size=50))
def test_a_value_comes_back_to_five_digits_or_as_missing(shared, values):
    job = repr(values)
    shared.write(readings(NOW_S, job, loss=values))
    found = shared.read(SeriesKind.RANKS, job, NOW_S).figures["loss"]
    expected = [value if abs(value) < 1e38 else math.nan for value in values]
    assert found.tolist() == pytest.approx(expected, rel=2e-5, abs=1e-37, nan_ok=True)


def test_the_parts_of_a_large_job_are_joined_in_any_order_and_survive_a_restart(tmp_path):
    first, second, third = readings(NOW_S, own_time_s=np.arange(2500), loss=np.ones(2500))
    del second.ranks.figures["loss"]
    with open_series(tmp_path) as series:
        series.write([third, first, second, first])
    with open_series(tmp_path) as series:
        reading = series.read(SeriesKind.RANKS, "j", NOW_S)
        assert reading.members.tolist() == reading.figures["own_time_s"].tolist() == list(range(2500))
        assert reading.nodes[2499] == "n312"
        assert np.flatnonzero(np.isnan(reading.figures["loss"])).tolist() == list(range(1024, 2048))
        near = series.read(SeriesKind.RANKS, "j", NOW_S, ["own_time_s"], near_rank=2047)
        assert (near.members[0], list(near.figures)) == (1024, ["own_time_s"])


def test_malformed_summaries_lose_only_what_is_wrong(tmp_path):
    ragged, nameless, bare = (
        rank_summaries(),
        rank_summaries(job_id="nameless"),
        rank_summaries(job_id="bare"),
    )
    ragged.ranks.figures["loss"].values.append(1)
    del nameless.ranks.nodes[:]
    bare.ranks.figures.clear()
    with open_series(tmp_path) as series:
        series.write([nameless, rank_summaries(ranks=()), bare, ragged, node_summary()])
        assert list(series.read(SeriesKind.RANKS, "j", NOW_S).figures) == ["new_figure_hz"]
        assert series.read(SeriesKind.RANKS, "bare", NOW_S).members.tolist() == [0, 1]
        assert series.last_time(SeriesKind.RANKS, "nameless") is None
        assert series.last_time(SeriesKind.DEVICES, "n1")


def test_the_oldest_readings_make_room_for_new_ones(tmp_path):
    limit_bytes = 400_000
    with open_series(tmp_path, limit_bytes) as series:
        for step in range(400):
            series.write(readings(NOW_S - 4000 + 10 * step, own_time_s=own_times(1024, step)))
            while series.prune_some():
                pass
            assert series.size_bytes() <= limit_bytes
        first_s = series.first_time(SeriesKind.RANKS, "j")
        assert NOW_S - 4000 < first_s < series.last_time(SeriesKind.RANKS, "j") == NOW_S - 10
        assert len(series.read(SeriesKind.RANKS, "j", first_s).figures["own_time_s"]) == 1024
    assert (tmp_path / "series.sqlite").stat().st_size < 1.1 * limit_bytes


def test_a_day_is_kept(tmp_path, monkeypatch):
    with open_series(tmp_path) as series:
        series.write(readings(NOW_S - KEEP_S - 600, loss=[1]) + readings(NOW_S, loss=[1]))
        assert not series.prune_some()
        assert series.first_time(SeriesKind.RANKS, "j") == NOW_S

        later_s = NOW_S + KEEP_S + 7200
        monkeypatch.setattr(time, "time", lambda: later_s)
        series.write(readings(later_s, loss=[2]))
        while series.prune_some():
            pass
        assert series.first_time(SeriesKind.RANKS, "j") == later_s
        assert series.read(SeriesKind.RANKS, "j", later_s).figures["loss"].tolist() == [2]
