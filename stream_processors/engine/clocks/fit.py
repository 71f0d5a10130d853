"""Fits a robust line (offset and drift) to the differences between each node's clock and its parent's."""

import numpy as np

from rankwatch._internal.model.columns import Array
from stream_processors.engine.support.arrays import MAD_TO_SIGMA, median, medians_by, widen

# One point for each evaluation that had samples: a minute or more, over which drift is constant.
_POINTS = 64
# Over a shorter span, noise would look like drift.
_DRIFT_SPAN_S = 5.0
# The drift of a usual quartz clock, and twice the drift of a poor one.
_USUAL_DRIFT = 30e-6
_MAX_DRIFT = 200e-6
# A jump is this many points in a row that agree with each other and lie far off the line.
_JUMP_POINTS = 3
_JUMP_SPREADS = 8.0
_JUMP_MIN_S = 2e-4


def _scatter(values: Array) -> Array:
    return median(np.abs(values - median(values))) * MAD_TO_SIGMA


class ClockFit:
    """Arrays by node. Points run along the first axis, oldest first, with NaN before them."""

    def __init__(self) -> None:
        self.jumps = 0
        # time, difference, and the scatter of the samples behind the point.
        self._points = np.zeros((3, _POINTS, 0))
        self.at = self.offset = self.drift = self._error = self._drift_error = np.zeros(0)

    def grow(self, nodes: int) -> None:
        self._points = widen(self._points, nodes)
        self.at, self.offset, self.drift, self._error, self._drift_error = (
            widen(values, nodes)
            for values in (self.at, self.offset, self.drift, self._error, self._drift_error)
        )

    def save(self) -> Array:
        """Return the lines, without the points behind them."""
        return np.array([self.at, self.offset, self.drift, self._error, self._drift_error])

    def load(self, lines: Array) -> None:
        """Take back what `save` returned, for the nodes that were known then."""
        for values, saved in zip(
            (self.at, self.offset, self.drift, self._error, self._drift_error), lines, strict=True
        ):
            values[: len(saved)] = saved

    def forget(self, nodes: Array) -> None:
        """Restart the fits of these nodes."""
        self._points[:, :, nodes] = np.nan
        self.offset[nodes] = np.nan

    def add(self, node: Array, time: Array, difference: Array) -> None:
        nodes, times = medians_by(node, time)
        row = nodes.searchsorted(node)
        level = difference - np.nan_to_num(self.drift[node]) * (time - times[row])
        differences = medians_by(node, level)[1]
        scatter = medians_by(node, np.abs(level - differences[row]))[1]
        points = np.concatenate(
            [self._points[:, 1:, nodes], np.stack([times, differences, scatter])[:, None]], 1
        )
        jumped = self._fit(nodes, points)
        if jumped.any():
            self.jumps += int(jumped.sum())
            points[:, :-_JUMP_POINTS, jumped] = np.nan
            self._fit(nodes, points)
        self._points[:, :, nodes] = points

    def _fit(self, nodes: Array, points: Array) -> Array:
        time, difference, scatter = points
        count = np.sum(time == time, axis=0)
        # Slopes between points half the history apart: nearly as good as Theil-Sen's, in linear time.
        later = np.arange(_POINTS)[:, None] + (count + 1) // 2
        paired = later < _POINTS
        later = np.minimum(later, _POINTS - 1)
        apart = np.where(paired, np.take_along_axis(time, later, 0) - time, np.nan)
        apart[apart <= 0] = np.nan
        rise = np.take_along_axis(difference, later, 0) - difference
        lever = median(apart)
        sloped = lever >= _DRIFT_SPAN_S / 2
        drift = np.where(sloped, np.clip(median(rise / apart), -5 * _MAX_DRIFT, 5 * _MAX_DRIFT), 0.0)
        at = median(time)
        # Shrink a slope towards zero if noise could explain it. A wrong slope would spoil the offset.
        slope_noise = (
            3 * _scatter(difference - drift * (time - at)) / np.sqrt(count) / np.where(sloped, lever, 1.0)
        )
        uncertain = drift * slope_noise**2 / (slope_noise**2 + _USUAL_DRIFT**2)
        drift -= uncertain
        level = difference - drift * (time - at)
        offset = median(level)
        residual = level - offset
        # One node may always leave collectives a little earlier, by as much as the ends scatter. Averaging
        # does not remove that bias.
        spread = np.hypot(_scatter(level), median(scatter) * MAD_TO_SIGMA)
        self.at[nodes], self.offset[nodes], self.drift[nodes] = at, offset, drift
        self._error[nodes] = spread * (1 + 4 / np.sqrt(count)) + 1e-6
        slope_error = 2 * slope_noise + np.abs(uncertain)
        self._drift_error[nodes] = np.where(
            sloped & (count > 3), np.minimum(slope_error, _MAX_DRIFT), _MAX_DRIFT
        )

        last = residual[-_JUMP_POINTS:]
        far = np.maximum(_JUMP_SPREADS * spread, _JUMP_MIN_S) + self._drift_error[nodes] * (time[-1] - at)
        nearest = np.abs(last).min(axis=0)
        jumped: Array = (nearest > far) & (np.ptp(last, axis=0) < nearest / 4)
        return jumped

    def difference(self, time: Array) -> Array:
        """Return each node's clock minus its parent's, at a time on the node's clock. NaN without samples."""
        value: Array = self.offset + self.drift * (time - self.at)
        return value

    def error(self, time: Array) -> Array:
        """Return the bound on the error of `difference`."""
        bound: Array = self._error + self._drift_error * np.abs(time - self.at)
        return bound
