"""Array operations that NumPy lacks, or has only in a form that is slow on small inputs or warns on NaN."""

import itertools
import math
from typing import Any

import numpy as np

from rankwatch._internal.model.columns import Array, Columns

# A normal distribution's standard deviation over its median absolute deviation.
MAD_TO_SIGMA = 1.4826
# The array length from which the faster but more complex methods pay off.
_LONG = 2048
_FEW_BOUNDS = 16


def median(values: Array, axis: int = 0, *, lower: bool = False) -> Array:
    """Return the median along an axis, ignoring NaN. With `lower`, the lower of two middle values."""
    size = values.shape[axis]
    if not size:
        return np.full(np.delete(values.shape, axis), np.nan)
    ordered = values.copy()
    before: tuple[Any, ...] = (slice(None),) * (axis % values.ndim)
    if size >= _LONG and not np.isnan(values).any():
        ordered.partition(size // 2, axis)
        high = ordered[(*before, size // 2)]
        low = high if size % 2 else ordered[(*before, slice(size // 2))].max(axis)
        return np.asarray(low if lower else (low + high) / 2)
    ordered.sort(axis)
    # NaN sorts last.
    if np.count_nonzero(np.isnan(ordered[(*before, -1)])):
        count = (ordered == ordered).sum(axis)
        low, high = pick(ordered, np.array([np.maximum(count - 1, 0), count]) // 2, axis)
    elif size % 2 or lower:
        return np.asarray(ordered[(*before, (size - 1) // 2)])
    else:
        low, high = ordered[(*before, size // 2 - 1)], ordered[(*before, size // 2)]
    return np.asarray(low if lower else (low + high) / 2)


def pick(values: Array, positions: Array, axis: int) -> Array:
    """Return values from each row along an axis. Each of `positions` has the shape of the other axes."""
    inner, size = math.prod(values.shape[axis:][1:]), values.shape[axis]
    first = np.arange(0, values.size, size * inner or 1)
    if inner != 1:
        first, positions = first[:, None] + np.arange(inner), positions * inner
    return np.asarray(values.take(first.reshape(positions.shape[1:]) + positions))


def median_of_all(values: Array) -> float:
    """Return the median of all values that are not NaN, or NaN."""
    ordered = values[values == values]
    count = len(ordered)
    if count >= _LONG:
        return float(median(ordered))
    ordered.sort()
    return float(ordered[(count - 1) // 2] + ordered[count // 2]) / 2 if count else np.nan


def mean(values: Array, axis: int = 0) -> Array:
    """Return the mean along an axis, ignoring NaN."""
    known = values == values
    if np.count_nonzero(known) == known.size > 0:
        # Dividing by a NumPy integer gives double precision, as `count` does.
        return np.asarray(values.sum(axis) / np.int64(values.shape[axis]))
    count = known.sum(axis)
    return np.where(count > 0, np.where(known, values, 0).sum(axis) / np.maximum(count, 1), np.nan)


def mean_of_others(values: Array, group: Array, alone: float = np.nan) -> Array:
    """Return for each value the mean of the other values in its group, or `alone` if there are none."""
    others = np.bincount(group).take(group) - 1
    total = np.bincount(group, values).take(group) - values
    return np.where(others > 0, total / np.maximum(others, 1), alone)


def or_zero(values: Array) -> Array:
    return np.where(values == values, values, 0)


def clip(values: Array, low: float, high: float) -> Array:
    """Do as `np.clip` does, without its several microseconds of Python."""
    clipped: Array = np.minimum(np.maximum(values, low), high)
    return clipped


def distinct(values: Array) -> Array:
    """Return the distinct values in order. `np.unique` hashes integers, which takes ten times as long."""
    ordered = values.flatten()
    ordered.sort()
    new = np.empty(len(ordered), bool)
    new[:1], new[1:] = True, ordered[1:] != ordered[:-1]
    return np.asarray(ordered[new])


def without(values: Array, others: Array) -> Array:
    """Return the distinct indexes among some that are not among others, in order."""
    kept = np.bincount(values) > 0
    kept[others[others < len(kept)]] = False
    return kept.nonzero()[0]


def order_by(*keys: Array) -> Array:
    """Return the order of `np.lexsort(keys)` for integer keys: stable, and by the last key first.

    For long arrays, keys and places are packed into one integer: that sort is several times as fast.
    """
    count = len(keys[0])
    if count < _LONG:
        return np.lexsort(keys) if len(keys) > 1 else keys[0].argsort(kind="stable")
    packed, places = np.arange(count), 1 << count.bit_length()
    span = places
    for key in keys:
        least = int(key.min())
        width = int(key.max()) - least + 1
        if span * width >= 1 << 63:
            return np.lexsort(keys)
        packed += (key.astype(np.int64, copy=False) - least) * span
        span *= width
    packed.sort()
    return np.asarray(packed & (places - 1))


def order_in_time(lane: Array, start: Array) -> tuple[Array, Array]:
    """Return the order by lane and then by start, and which rows share their lane with the next row."""
    order = order_by(lane)
    same = np.diff(lane.take(order)) == 0
    # The rows of a lane mostly arrive in the order of their starts, which saves the slow sort.
    if np.count_nonzero(same & (np.diff(start.take(order)) < 0)):
        order = np.lexsort((start, lane))
    return order, same


def place_among(bounds: Array, values: Array) -> Array:
    """Return `bounds.searchsorted(values)`. Among a few bounds, counting is much faster than searching."""
    if len(values) < _LONG or len(bounds) > _FEW_BOUNDS:
        return bounds.searchsorted(values)
    return np.asarray((values > bounds[:, None]).sum(0, np.int8), np.intp)


def running_total(values: Array, dtype: type | None = None) -> Array:
    """Return `values.cumsum(0, dtype)`, which takes twenty times as long when rows are long."""
    if values.size < _LONG * len(values):
        return values.cumsum(0, dtype)
    totals = values.astype(dtype or values.dtype)
    for before, row in itertools.pairwise(totals):
        np.add(row, before, out=row)
    return totals


def runs(keys: Array) -> tuple[Array, Array]:
    """Return where each run of equal keys starts, and its length."""
    edges = np.ones(len(keys) + 1, bool)
    edges[1:-1] = keys[1:] != keys[:-1]
    bounds = edges.nonzero()[0]
    return bounds[:-1], bounds[1:] - bounds[:-1]


def sort_runs(values: Array, starts: Array, lengths: Array) -> Array:
    """Return the values with each of their `runs` in order. Runs of one length are sorted as one matrix."""
    ordered = np.empty_like(values)
    for length in np.bincount(lengths).nonzero()[0].tolist():
        places = starts[lengths == length, None] + np.arange(length)
        matrix = values.take(places)
        matrix.sort()
        ordered[places] = matrix
    return ordered


def medians_by(keys: Array, values: Array) -> tuple[Array, Array]:
    """Return the distinct keys in order, and the median of the values of each."""
    order = order_by(keys)
    starts, counts = runs(keys[order])
    ordered = sort_runs(values[order], starts, counts)
    return keys[order[starts]], (ordered[starts + (counts - 1) // 2] + ordered[starts + counts // 2]) / 2


def widen(values: Array, size: int, fill: float = np.nan) -> Array:
    """Return the array with its last axis padded to at least this size."""
    missing = size - values.shape[-1]
    if missing <= 0:
        return values
    return np.concatenate([values, np.full((*values.shape[:-1], missing), fill, values.dtype)], axis=-1)


def select(columns: Columns, rows: Array | slice) -> Columns:
    if isinstance(rows, slice):
        return {name: column[rows] for name, column in columns.items()}
    if rows.dtype == bool:
        # A mask would be searched again for each column.
        rows = rows.nonzero()[0]
    return {name: column.take(rows, 0) for name, column in columns.items()}


def append(columns: Columns, more: Columns) -> Columns:
    """Return one table after another. The first may be an empty dict."""
    return (
        {name: np.concatenate([columns[name], column]) for name, column in more.items()} if columns else more
    )
