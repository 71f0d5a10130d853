"""The fast array operations against NumPy's own."""

import warnings

import numpy as np
import pytest

from rankwatch.errors import FormatError
from stream_processors.engine.support import arrays, state_codec


@pytest.mark.parametrize("missing", [0, 0.3, 1])
@pytest.mark.parametrize("shape", [(7,), (1, 4), (6, 5), (4, 3, 5), (3, 0), (2, 3000), (3001, 2)])
def test_median_and_mean_pass_over_nan(shape, missing):
    random = np.random.default_rng(0)
    values = np.where(random.random(shape) < missing, np.nan, random.random(shape))
    with warnings.catch_warnings(action="ignore"):
        for axis in range(-1, len(shape)):
            np.testing.assert_allclose(arrays.median(values, axis), np.nanmedian(values, axis))
            np.testing.assert_allclose(arrays.mean(values, axis), np.nanmean(values, axis))
            if values.shape[axis] and not missing:
                lower = np.quantile(values, 0.5, axis, method="lower")
                np.testing.assert_array_equal(arrays.median(values, axis, lower=True), lower)
        np.testing.assert_allclose(arrays.median_of_all(values), np.nanmedian(values))


@pytest.mark.parametrize("count", [0, 10, 5000])
@pytest.mark.parametrize("widest", [3, 1 << 40, 1 << 61])
def test_order_by_is_lexsort(count, widest):
    random = np.random.default_rng(count)
    minor, major = random.integers(-1, 4, count), random.choice([-1, 0, widest], count)
    for keys in ((major,), (minor, major)):
        assert arrays.order_by(*keys).tolist() == np.lexsort(keys).tolist()


@pytest.mark.parametrize("count", [1, 10, 5000])
def test_medians_by_key(count):
    random = np.random.default_rng(count)
    keys, values = random.integers(0, 40, count), random.random(count)
    found = dict(zip(*arrays.medians_by(keys, values), strict=True))
    assert found == {key: np.median(values[keys == key]) for key in set(keys)}


@pytest.mark.parametrize("width", [3, 5000])
def test_running_total_is_cumsum(width):
    values = np.random.default_rng(0).random((4, width), np.float32)
    np.testing.assert_array_equal(arrays.running_total(values), values.cumsum(0))
    np.testing.assert_array_equal(arrays.running_total(values > 0.5, np.int8), (values > 0.5).cumsum(0))


@pytest.mark.parametrize("count", [10, 5000])
def test_place_among_is_searchsorted(count):
    bounds, values = np.array([2.0, 5.0, 6.0]), np.random.default_rng(0).integers(0, 9, count)
    assert arrays.place_among(bounds, values).tolist() == bounds.searchsorted(values).tolist()


@pytest.mark.parametrize("count", [0, 1, 50])
def test_sets_of_indexes(count):
    values, others = np.random.default_rng(count).integers(0, 30, (2, count))
    assert arrays.distinct(values).tolist() == sorted(set(values))
    assert arrays.without(values, others).tolist() == sorted(set(values) - set(others))


def test_a_checkpoint_gives_back_small_and_large_arrays_and_any_label():
    random = np.random.default_rng(0)
    state = {
        "empty": np.zeros((3, 0)),
        "flags": random.random(5) < 0.5,
        "wide": random.random((2, 3, 20_000)).astype(np.float32),
        "strided": random.integers(0, 9, (2000, 2)).T,
        "labels": {"$array": "text"},
    }
    data = state_codec.encode(state)
    np.testing.assert_equal(state_codec.decode(data), state)
    for length in (6, 8, 100, len(data) - 1):
        with pytest.raises(FormatError, match="damaged"):
            state_codec.decode(data[:length])
