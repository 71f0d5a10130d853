"""The arithmetic under the analysis, against slow and obvious versions of it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from profile_analysis.model.calls import Calls
from profile_analysis.report.packing import downsample
from profile_analysis.support.intervals import Intervals
from profile_analysis.support.patterns import find_repeats

SPANS = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 9)), max_size=12)


def intervals(spans):
    return Intervals.of([start for start, _ in spans], [start + length for start, length in spans])


def points(times):
    return {
        point
        for start, end in zip(times.start, times.end, strict=True)
        for point in range(int(start), int(end))
    }


@given(SPANS, SPANS)
def test_intervals_behave_as_sets(first, second):
    a, b = (
        {point for start, length in spans for point in range(start, start + length)}
        for spans in (first, second)
    )
    left, right = intervals(first), intervals(second)
    assert (points(left | right), points(left & right), points(left - right)) == (a | b, a & b, a - b)
    assert left.total == len(a) and left.within(right.start, right.end).sum() == len(a & b)


@given(SPANS)
def test_the_call_at_a_time_is_the_last_begun_of_those_running(spans):
    start = np.array([start for start, _ in spans], float)
    end = start + [length for _, length in spans]
    calls, _ = Calls.nest(start, end, np.arange(len(spans)), np.zeros(len(spans), np.int32))
    times = np.arange(50) + 0.5
    running = [np.flatnonzero((calls.start <= time) & (time < calls.end)) for time in times]
    assert calls.at(0, times).tolist() == [rows[-1] if len(rows) else -1 for rows in running]


@pytest.mark.parametrize(
    ("text", "edges"),
    [
        ("xy" + "abcd" * 5, [2, 6, 10, 14, 18, 22]),
        ("aabca" * 4, [0, 5, 10, 15, 20]),
        # Layers inside steps.
        (("E" + "abc" * 4 + "HL") * 3, [0, 15, 30, 45]),
        # Logging in every third step.
        (("abcdefghij" * 3 + "L") * 3, [0, 10, 20, 31, 41, 51, 62, 72, 82, 92]),
        ("abcdefgh", []),
        ("a" * 20, []),
        ("", []),
    ],
)
def test_the_loop_is_found_in_a_sequence(text, edges):
    assert find_repeats(np.frombuffer(text.encode(), np.uint8)).tolist() == edges


def test_a_thinned_curve_keeps_its_peak():
    values = np.zeros(100_001)
    values[54_321] = 7
    rows = downsample(values, 100)
    assert len(rows) <= 102 and {0, 54_321, 100_000} <= set(rows.tolist())
