"""`/api/v1/fleet`: totals, the nodes with their devices, and where data is missing."""

import json
import time
from collections import defaultdict
from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from rankwatch._internal.model.limits import MAX_UNWATCHED
from rankwatch.v1.summary_pb2 import Summary
from sinks.base import STALE_AFTER_S, collector_state, figure_rows
from sinks.store.history import History
from sinks.store.series import SeriesKind
from web_console.api import series
from web_console.api.jobs import MissingSource
from web_console.api.ranks import FigureNames
from web_console.http_base.errors import NotFoundError
from web_console.http_base.paging import Paging, Search


class Fleet(BaseModel):
    """The state of everything that is watched."""

    time_s: float = Field(description="The server's clock.")
    running_jobs: dict[str, int] = Field(description="By state.")
    ranks: int = Field(description="Of the running jobs.")
    gpus_losing: float = Field(description="How many GPUs' worth of time is being lost now.")
    open_anomalies: dict[str, int] = Field(description="By severity.")
    nodes: int = Field(description="The nodes that are reporting. `gpus` counts only their GPUs.")
    gpus: int
    gpus_in_use: int
    silent_nodes: list[str] = Field(description="Reported in the last 7 days, but not in the last minute.")
    missing: list[MissingSource]
    unwatched: dict[str, int] = Field(
        description="By reporting node: processes that are seen but not watched."
    )


class Device(BaseModel):
    """A GPU, a MIG slice or a NIC's port."""

    id: str
    kind: str
    model: str
    index: int
    jobs: list[str]
    figures: dict[str, float]


class Collector(BaseModel):
    """One of an agent's sources of data."""

    name: str
    state: str = Field(description="ok, degraded, unavailable or failed.")
    detail: str


class UnwatchedProcess(BaseModel):
    """A process that looks like a job, and that the node's agent does not watch."""

    pid: int
    name: str = Field(description="The program, without its arguments. Empty if the agent cannot see it.")
    user: str
    reason: str = Field(description="Why it is not watched, and how to watch it.")


class FleetNode(BaseModel):
    """The latest report from a node's agent."""

    name: str
    reporting: bool
    updated_at: datetime
    devices: list[Device]
    collectors: list[Collector]
    unwatched: list[UnwatchedProcess] = Field(description=f"At most {MAX_UNWATCHED}, GPU users first.")


class FleetNodes(BaseModel):
    """Nodes by name."""

    nodes: list[FleetNode]


def _is_fresh(time_ns: int) -> bool:
    return time.time() - time_ns / 1e9 <= STALE_AFTER_S


def _describe_node(summary: Summary) -> FleetNode:
    node = summary.node
    return FleetNode(
        name=node.node,
        reporting=_is_fresh(summary.time_utc_ns),
        updated_at=datetime.fromtimestamp(summary.time_utc_ns / 1e9, UTC),
        devices=[
            Device(id=d.id, kind=d.kind, model=d.model, index=d.index, jobs=list(d.jobs), figures=figures)
            for d, figures in zip(node.devices, figure_rows(node.figures, len(node.devices)), strict=True)
        ],
        collectors=[
            Collector(name=c.name, state=collector_state(c), detail=c.detail) for c in node.collectors
        ],
        unwatched=[
            UnwatchedProcess(pid=p.pid, name=p.name, user=p.user, reason=p.reason) for p in node.unwatched
        ],
    )


def _describe_fleet(history: History) -> Fleet:
    jobs, nodes = history.running_by_state(), history.node_states()
    reporting = [node for node in nodes if _is_fresh(node[1])]
    troubled: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name, *_, troubles in reporting:
        for trouble in json.loads(troubles):
            troubled[tuple(trouble)].append(name)
    return Fleet(
        time_s=time.time(),
        running_jobs={state: count for state, count, _, _ in jobs},
        ranks=sum(ranks for _, _, ranks, _ in jobs),
        gpus_losing=sum(losing for *_, losing in jobs),
        open_anomalies=history.open_by_severity(),
        nodes=len(reporting),
        gpus=sum(gpus for _, _, gpus, _, _ in reporting),
        gpus_in_use=sum(in_use for *_, in_use, _ in reporting),
        silent_nodes=[name for name, time_ns, *_ in nodes if not _is_fresh(time_ns)],
        missing=[
            MissingSource(collector=collector, state=state, detail=detail, nodes=names)
            for (collector, state, detail), names in sorted(troubled.items())
        ],
        unwatched=history.unwatched_by_node(),
    )


def fleet_router(history: History) -> APIRouter:
    router = APIRouter(prefix="/fleet")

    def find_node(name: str) -> Summary:
        if summary := history.node(name):
            return summary
        raise NotFoundError(f"No agent has reported as node {name[:200]!r} in the last 7 days.")

    @router.get("")
    async def get_fleet() -> Fleet:
        """Totals, and where data is missing."""
        return _describe_fleet(history)

    @router.get("/nodes")
    async def list_fleet_nodes(
        page: Paging,
        node: str | None = None,
        reporting: bool | None = None,
        unwatched: Annotated[
            bool | None, Query(description="Whether it has processes that are not watched.")
        ] = None,
        q: Search = None,
    ) -> FleetNodes:
        """Every node that an agent has reported in the last 7 days."""
        filters = {"node": node, "reporting": reporting, "unwatched": unwatched, "text": q}
        page.count(history.count_nodes(**filters))
        summaries = history.nodes(page.limit, offset=page.offset, **filters)
        return FleetNodes(nodes=[_describe_node(summary) for summary in summaries])

    @router.get("/nodes/{name:path}/series")
    async def device_series(
        name: str,
        device: Annotated[str, Query(description="Its id.")],
        span: series.SpanQuery,
        figure: FigureNames = None,
    ) -> series.Figures:
        """One device's figures over time: all, or those named."""
        find_node(name)
        return await series.member_series(history.series, SeriesKind.DEVICES, name, device, span, figure)

    @router.get("/nodes/{name:path}")
    async def get_fleet_node(name: str) -> FleetNode:
        """One node."""
        return _describe_node(find_node(name))

    return router
