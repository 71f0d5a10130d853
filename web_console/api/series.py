"""Series and heat maps from the history, on a grid of times that charts can share."""

import asyncio
import math
import time
from collections import OrderedDict, defaultdict
from collections.abc import AsyncIterator, Collection
from typing import Annotated, Literal, NamedTuple

import numpy as np
from fastapi import Depends, HTTPException, Query
from pydantic import BaseModel, Field

from rankwatch._internal.model.columns import Array
from sinks.store.series import INTERVAL_S, SeriesKind, SeriesStore

# This reaches the year 2286. A larger number is probably in milliseconds, and is refused.
UnixTime = Annotated[float, Field(ge=0, lt=1e10)]
Values = list[float | None]

_DEFAULT_SPAN_S = 900
# Reads run on the event loop and yield this often. A thread would be slower, because it would wait for the
# GIL at every chunk while the loop is busy.
_YIELD_EVERY_S = 0.01
# The store keeps this many significant digits.
_DIGITS = 5
# Enough for about twenty different views of jobs. It takes about 15 MB.
_MAX_KEPT_SPREADS = 50_000


class Span(NamedTuple):
    from_s: float
    to_s: float
    points: int


async def _span(
    from_s: Annotated[UnixTime | None, Query(alias="from", description="Default: 900 s before `to`.")] = None,
    to_s: Annotated[UnixTime | None, Query(alias="to", description="Unix seconds. Default: now.")] = None,
    points: Annotated[int, Query(ge=2, le=1000, description="The most times to return.")] = 180,
) -> Span:
    to_s = time.time() if to_s is None else to_s
    from_s = to_s - _DEFAULT_SPAN_S if from_s is None else from_s
    if from_s > to_s:
        raise HTTPException(422, "from: it must not be after `to`.")
    return Span(from_s, to_s, points)


SpanQuery = Annotated[Span, Depends(_span)]


class Grid(BaseModel):
    """Evenly spaced times. An interval with several readings shows the worst of them, never a mean."""

    interval_s: int
    times_s: list[int] = Field(description="The start of each interval.")


class Figures(Grid):
    """Figures over time, null where there is none."""

    figures: dict[str, Values]


class Spread(BaseModel):
    """A figure across a job's ranks."""

    min: Values
    median: Values
    max: Values


class JobSeries(Figures):
    """The job's own figures, and those of its ranks."""

    spreads: dict[str, Spread]


class HeatMap(Grid):
    """A figure of all ranks over time. A row shows the most extreme of its ranks, never their mean."""

    figure: str
    first_rank: int
    last_rank: int
    ranks_per_row: int
    median: Values = Field(description="Of all the job's ranks, at each time.")
    values: list[Values] = Field(description="For each row, its value at each time.")
    ranks: list[list[int]] = Field(description="The rank that each value belongs to, or -1.")


def json_values(values: Array) -> Values:
    """Return an array as JSON values. Round off the digits that are only an artefact of storage."""
    values = values.astype(float)
    scale = 10.0 ** (_DIGITS - np.ceil(np.log10(np.fmax(np.abs(values), 1e-30))))
    rounded = np.where(scale < 1, np.rint(np.rint(values * scale) / scale), np.rint(values * scale) / scale)
    return [value if value == value else None for value in rounded.tolist()]


def _grid(kind: SeriesKind, span: Span) -> Grid:
    stored_s = INTERVAL_S[kind]
    interval_s = stored_s * max(1, math.ceil((span.to_s - span.from_s) / (span.points - 1) / stored_s))
    first_s = int(span.from_s // interval_s * interval_s)
    return Grid(interval_s=interval_s, times_s=list(range(first_s, int(span.to_s) + 1, interval_s)))


async def _columns(
    store: SeriesStore, kind: SeriesKind, key: str, grid: Grid
) -> AsyncIterator[tuple[int, int]]:
    """Yield each column that has data, with the time of its worst reading."""
    yield_at_s = time.monotonic() + _YIELD_EVERY_S
    for column, start_s in enumerate(grid.times_s):
        if (time_s := store.worst_time(kind, key, start_s, start_s + grid.interval_s)) is not None:
            yield column, time_s
        if time.monotonic() > yield_at_s:
            await asyncio.sleep(0)
            yield_at_s = time.monotonic() + _YIELD_EVERY_S


def _min_median_max(name: str, values: Array) -> tuple[float, float, float]:
    known = np.sort(values[values == values])
    if not len(known):
        return math.nan, math.nan, math.nan
    # Of two middle ranks, take the faster one. It has the lower figures, except that it waits longer.
    return known[0], known[(len(known) - (name != "wait_time_s")) // 2], known[-1]


class Spreads:
    """Caches the spread of each reading, because a live page requests its whole range at every update."""

    def __init__(self, store: SeriesStore) -> None:
        self.store = store
        self._kept: OrderedDict[tuple[tuple[str, int, int], str], tuple[float, float, float]] = OrderedDict()

    def at(self, job_id: str, time_s: int, figures: Collection[str]) -> list[tuple[float, float, float]]:
        """Return the minimum, median and maximum of each figure, or NaN."""
        reading = job_id, time_s, self.store.count_parts(SeriesKind.RANKS, job_id, time_s)
        if new := [name for name in figures if (reading, name) not in self._kept]:
            found = self.store.read(SeriesKind.RANKS, job_id, time_s, new).figures
            for name in new:
                self._kept[reading, name] = _min_median_max(name, found.get(name, np.zeros(0)))
        spreads = [self._kept[reading, name] for name in figures]
        while len(self._kept) > _MAX_KEPT_SPREADS:
            self._kept.popitem(last=False)
        return spreads


async def member_series(
    store: SeriesStore,
    kind: SeriesKind,
    key: str,
    member: int | str,
    span: Span,
    figures: Collection[str] | None,
) -> Figures:
    """Return the figures of one rank or device."""
    grid = _grid(kind, span)
    found: dict[str, Array] = defaultdict(lambda: np.full(len(grid.times_s), np.nan))
    near_rank = member if isinstance(member, int) else None
    async for column, time_s in _columns(store, kind, key, grid):
        reading = store.read(kind, key, time_s, figures, near_rank)
        for place in np.flatnonzero(reading.members == member)[:1]:
            for name, values in reading.figures.items():
                found[name][column] = values[place]
    known = {name: json_values(row) for name, row in sorted(found.items()) if not np.isnan(row).all()}
    return Figures(**dict(grid), figures=known)


async def job_series(kept: Spreads, job_id: str, span: Span, figures: Collection[str]) -> JobSeries:
    """Return the job's own figures, and the spread of some figures across its ranks."""
    own = await member_series(kept.store, SeriesKind.JOB, job_id, 0, span, None)
    found = {name: np.full((3, len(own.times_s)), np.nan) for name in figures}
    async for column, time_s in _columns(kept.store, SeriesKind.RANKS, job_id, own):
        for rows, spread in zip(found.values(), kept.at(job_id, time_s, found), strict=True):
            rows[:, column] = spread
    spreads = {
        name: Spread(min=json_values(rows[0]), median=json_values(rows[1]), max=json_values(rows[2]))
        for name, rows in found.items()
        if not np.isnan(rows).all()
    }
    return JobSeries(**dict(own), spreads=spreads)


async def heat_map(
    store: SeriesStore,
    job_id: str,
    span: Span,
    figure: str,
    shown: range,
    most_rows: int,
    keep: Literal["highest", "lowest"],
) -> HeatMap:
    """Return a figure of the ranks in `shown`."""
    grid = _grid(SeriesKind.RANKS, span)
    per_row = math.ceil(len(shown) / most_rows)
    rows, sign = math.ceil(len(shown) / per_row), 1 if keep == "highest" else -1
    median = np.full(len(grid.times_s), np.nan)
    values, ranks = np.full((rows, len(median)), np.nan), np.full((rows, len(median)), -1)
    async for column, time_s in _columns(store, SeriesKind.RANKS, job_id, grid):
        reading = store.read(SeriesKind.RANKS, job_id, time_s, [figure])
        if (found := reading.figures.get(figure)) is None:
            continue
        median[column] = _min_median_max(figure, found)[1]
        inside = (reading.members >= shown.start) & (reading.members < shown.stop) & (found == found)
        by_rank = np.full((rows, per_row), -np.inf)
        by_rank.ravel()[reading.members[inside] - shown.start] = sign * found[inside]
        extreme = by_rank.max(axis=1)
        [seen] = np.nonzero(extreme > -np.inf)
        values[seen, column] = sign * extreme[seen]
        ranks[seen, column] = shown.start + seen * per_row + by_rank.argmax(axis=1)[seen]
    return HeatMap(
        **dict(grid),
        figure=figure,
        first_rank=shown.start,
        last_rank=shown.stop - 1,
        ranks_per_row=per_row,
        median=json_values(median),
        values=[json_values(row) for row in values],
        ranks=ranks.tolist(),
    )
