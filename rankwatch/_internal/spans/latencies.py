"""A latency histogram with fixed logarithmic buckets, so that any two can be added."""

import math
from collections.abc import Sequence

import numpy as np

from rankwatch._internal.model.columns import Array

# Each bucket is this much wider than the one before, so a percentile is off by 0.5% at most.
_GROWTH = 1.01
_ENTRY = np.dtype([("bucket", "<u2"), ("count", "<u4")])
ENTRY_BYTES = _ENTRY.itemsize


class Latencies:
    """To add durations, append nanoseconds to `fresh_ns`, or another histogram's `pack()` to `packed`."""

    __slots__ = ("fresh_ns", "packed")

    def __init__(self) -> None:
        self.fresh_ns: list[int] = []
        self.packed: list[bytes] = []

    def _counts(self) -> tuple[Array, Array]:
        entries = np.frombuffer(b"".join(self.packed), _ENTRY)
        fresh = np.rint(np.log(np.array(self.fresh_ns, float).clip(1)) / math.log(_GROWTH)).astype(np.int64)
        weights = np.append(entries["count"], np.ones(len(fresh)))
        counts = np.bincount(np.append(entries["bucket"], fresh), weights)
        buckets = np.flatnonzero(counts)
        return buckets, counts[buckets]

    def pack(self) -> bytes:
        """Return the histogram as bytes. This also compacts it in memory."""
        if self.fresh_ns or len(self.packed) > 1:
            buckets, counts = self._counts()
            entries = np.empty(len(buckets), _ENTRY)
            entries["bucket"], entries["count"] = buckets, counts.clip(max=2**32 - 1)
            self.fresh_ns, self.packed = [], [entries.tobytes()]
        return b"".join(self.packed)

    def quantiles_s(self, shares: Sequence[float]) -> list[float | None]:
        """Return quantiles, interpolated as in `numpy.quantile`. They are None for an empty histogram."""
        buckets, counts = self._counts()
        if not len(buckets):
            return [None] * len(shares)
        reach, seconds = np.cumsum(counts), _GROWTH ** buckets.astype(float) / 1e9
        place = np.array(shares) * (reach[-1] - 1)
        low, high = (seconds[np.searchsorted(reach, at, "right")] for at in (np.floor(place), np.ceil(place)))
        return list((low + (high - low) * (place % 1)).tolist())
