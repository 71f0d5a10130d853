"""The latest samples of each rank."""

import numpy as np

from rankwatch._internal.model.columns import MEASURE_NAMES, Array, Columns
from rankwatch.v1.measures_pb2 import MEASURE_LOSS, MEASURE_LOSS_NOT_FINITE_RATIO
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
        # The samples of the last update, in the same rows.
        self._new: Array | None = None

    def update(self, samples: Columns, ranks: int, now: float) -> None:
        """Add one evaluation's samples. Measures from a later release are ignored."""
        self._now, self._new = now, None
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
        self._new = new_values
        self._drop_outdated_loss(new_values)

    def _drop_outdated_loss(self, new_values: Array) -> None:
        """A loss that is not finite has no sample. The last finite one must not stand in for it."""
        loss, not_finite = self._rows.get(MEASURE_LOSS), self._rows.get(MEASURE_LOSS_NOT_FINITE_RATIO)
        if loss is not None and not_finite is not None and (some := new_values[not_finite] > 0).any():
            # One update can cover several seconds, so it can have a loss from before its last share.
            outdated = (some & np.isnan(new_values[loss])) | (new_values[not_finite] >= 1)
            self._values[:, loss, outdated] = np.nan

    def forget(self, ranks: list[int]) -> None:
        self._values[:, :, [rank for rank in ranks if rank < self._values.shape[2]]] = np.nan

    def all_latest(self) -> dict[int, Array]:
        """Return `latest` for each measure that has ever had a sample."""
        fresh = np.where(self._values[_TIME] >= self._now - _FRESH_S, self._values[_LATEST], np.nan)
        return dict(zip(self._rows, fresh, strict=True))

    def has_any(self, *measures: int) -> bool:
        """Tell whether one of these measures has ever had a sample."""
        return not self._rows.keys().isdisjoint(measures)

    @property
    def sees_loss(self) -> bool:
        """Whether a rank has lately reported if its loss is finite. The first release's probe does not."""
        return bool(np.isfinite(self.latest(MEASURE_LOSS_NOT_FINITE_RATIO)).any())

    def new(self, measure: int) -> Array | None:
        """Return the samples of the last update, or None if it had none for any rank."""
        if self._new is None or measure not in self._rows:
            return None
        values: Array = self._new[self._rows[measure]]
        return values if (values == values).any() else None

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
