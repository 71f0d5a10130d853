"""The latest samples of each rank."""

import numpy as np

from rankwatch._internal.model.columns import MEASURE_NAMES, Array, Columns
from stream_processors.engine.support.arrays import distinct, widen

# About as long as a rank must be slow before it is named, so the cause is known by then.
_SMOOTHING_S = 4.0
# Some collectors read only every ten seconds, and logs hold a row a minute.
_FRESH_S = 90.0
_LATEST, _SMOOTHED, _TIME = range(3)


class Gauges:
    """Arrays by rank for each measure, NaN where there is no fresh sample."""

    def __init__(self) -> None:
        self._rows: dict[int, int] = {}
        self._row_of = np.full(max(MEASURE_NAMES) + 2, -1)
        self._values = np.zeros((3, 0, 0))
        self._now = 0.0

    def update(self, samples: Columns, ranks: int, now: float) -> None:
        """Add one evaluation's samples. Measures from a later release are ignored."""
        self._now = now
        self._values = widen(self._values, ranks)
        if not samples:
            return
        measure = np.minimum(samples["measure"], len(self._row_of) - 1).astype(np.intp)
        row, rank, value = self._row_of.take(measure), samples["rank"], samples["value"]
        if row.min() < 0:
            for new in sorted(MEASURE_NAMES.keys() & distinct(measure[row < 0]).tolist()):
                self._row_of[new] = self._rows[new] = len(self._rows)
            missing = len(self._rows) - self._values.shape[1]
            self._values = np.concatenate([self._values, np.full((3, missing, ranks), np.nan)], axis=1)
            row = self._row_of[measure]
            row, rank, value = row[row >= 0], rank[row >= 0], value[row >= 0]
        # Samples arrive ordered by rank. One scatter into a matrix makes the rest cheap.
        new_values = np.full(self._values.shape[1:], np.nan)
        new_values.ravel()[row * ranks + rank] = value
        sampled = new_values == new_values
        latest, smoothed, time = self._values
        moved = smoothed - np.expm1((time - now) / _SMOOTHING_S) * (new_values - smoothed)
        np.copyto(smoothed, np.where(np.isnan(time), new_values, moved), where=sampled)
        np.copyto(latest, new_values, where=sampled)
        np.copyto(time, now, where=sampled)

    def forget(self, ranks: list[int]) -> None:
        self._values[:, :, [rank for rank in ranks if rank < self._values.shape[2]]] = np.nan

    def all_latest(self) -> dict[int, Array]:
        """Return `latest` for each measure that has ever had a sample."""
        fresh = np.where(self._values[_TIME] >= self._now - _FRESH_S, self._values[_LATEST], np.nan)
        return dict(zip(self._rows, fresh, strict=True))

    def latest(self, measure: int) -> Array:
        return self._read(_LATEST, measure)

    def smoothed(self, measure: int) -> Array:
        """Return the average of the last few seconds."""
        return self._read(_SMOOTHED, measure)

    def _read(self, what: int, measure: int) -> Array:
        if measure not in self._rows:
            return np.full(self._values.shape[2], np.nan)
        values = self._values[:, self._rows[measure]]
        return np.where(values[_TIME] >= self._now - _FRESH_S, values[what], np.nan)
