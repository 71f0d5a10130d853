"""`/api/v1/jobs/ID/…`: a job's ranks, now and over time."""

import math
from typing import Annotated, Literal

import numpy as np
from fastapi import APIRouter, HTTPException, Path, Query
from pydantic import BaseModel, Field

from sinks.store.history import History
from sinks.store.series import SeriesKind
from web_console.api import series
from web_console.api.jobs import find_job
from web_console.api.series import Figures, HeatMap, JobSeries, SpanQuery, UnixTime
from web_console.http_base.paging import Paging

# Larger than any job, and small enough that a heat map of this many ranks fits in memory.
_MAX_RANK = 2**20 - 1
_RankNumber = Annotated[int, Field(ge=0, le=_MAX_RANK)]
FigureNames = Annotated[list[str] | None, Query(max_length=64, description="Repeat it for several.")]


class Rank(BaseModel):
    """One reading of a rank."""

    rank: int
    node: str
    time_s: int
    figures: dict[str, float] = Field(description="own_time_s, wait_time_s, and each sample that is known.")


class Ranks(BaseModel):
    """The ranks that were alive."""

    ranks: list[Rank]


def ranks_router(history: History) -> APIRouter:
    router, store = APIRouter(prefix="/jobs/{job_id:path}"), history.series
    spreads = series.Spreads(store)

    @router.get("/ranks")
    async def list_ranks(
        job_id: str,
        page: Paging,
        node: str | None = None,
        rank: Annotated[list[_RankNumber] | None, Query(max_length=1024)] = None,
        sort: Annotated[str, Query(description="rank or a figure. Prefix - for highest first.")] = "rank",
        at: Annotated[UnixTime | None, Query(description="The reading at or before this time.")] = None,
    ) -> Ranks:
        """The latest reading of each rank."""
        find_job(history, job_id)
        time_s = store.last_time(SeriesKind.RANKS, job_id, math.inf if at is None else at)
        reading = store.read(SeriesKind.RANKS, job_id, time_s or 0)
        key = reading.figures.get(sort.removeprefix("-"), reading.members).astype(float)
        order = np.argsort(-key if sort.startswith("-") else key, kind="stable")
        if node is not None:
            order = order[reading.nodes[order] == node]
        if rank:
            order = order[np.isin(reading.members[order], rank)]
        chosen = page.of(order.tolist())
        columns = {name: series.json_values(values[chosen]) for name, values in reading.figures.items()}
        ranks = []
        for row, place in enumerate(chosen):
            number, host = reading.members[place], reading.nodes[place]
            figures = {name: v for name, values in columns.items() if (v := values[row]) is not None}
            ranks.append(Rank(rank=number, node=host, time_s=reading.time_s, figures=figures))
        return Ranks(ranks=ranks)

    @router.get("/ranks/{rank}/series")
    async def rank_series(
        job_id: str, rank: Annotated[_RankNumber, Path()], span: SpanQuery, figure: FigureNames = None
    ) -> Figures:
        """One rank's figures over time: all, or those named."""
        find_job(history, job_id)
        return await series.member_series(store, SeriesKind.RANKS, job_id, rank, span, figure)

    @router.get("/series")
    async def job_series(job_id: str, span: SpanQuery, figure: FigureNames = None) -> JobSeries:
        """The job's figures over time, and the spread across its ranks of each figure that is named."""
        find_job(history, job_id)
        return await series.job_series(spreads, job_id, span, figure or ["own_time_s", "wait_time_s"])

    @router.get("/heatmap")
    async def heat_map(
        job_id: str,
        span: SpanQuery,
        figure: str = "own_time_s",
        keep: Annotated[Literal["highest", "lowest"], Query(description="Of a row's ranks.")] = "highest",
        rows: Annotated[int, Query(ge=1, le=256, description="The most rows to return.")] = 64,
        first_rank: Annotated[_RankNumber, Query()] = 0,
        last_rank: Annotated[_RankNumber, Query()] = _MAX_RANK,
    ) -> HeatMap:
        """One figure of every rank over time."""
        job = find_job(history, job_id).job
        size = job.job.world_size or max(history.placement(job_id), default=0) + 1
        if not (shown := range(first_rank, min(last_rank + 1, size))):
            raise HTTPException(422, f"The job has ranks 0 to {size - 1}, and none of them was asked for.")
        return await series.heat_map(store, job_id, span, figure, shown, rows, keep)

    return router
