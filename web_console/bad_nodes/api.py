"""The ranking as `/api/v1/nodes`, and as metrics."""

from collections.abc import Iterator
from typing import Annotated

from fastapi import APIRouter, Query
from prometheus_client.metrics_core import GaugeMetricFamily
from prometheus_client.registry import Collector
from pydantic import BaseModel

from rankwatch._internal.metrics import anomaly_response as metrics
from rankwatch._internal.model.batches import MAX_NAME_LENGTH
from rankwatch._internal.model.silences import matches
from web_console.bad_nodes.ranking import DEFAULT_DAYS, MAX_DAYS, Node, Ranking
from web_console.http_base.errors import NotFoundError
from web_console.http_base.paging import Paging

# Each node adds several series, and nobody drains more nodes than this in a week.
_MAX_EXPORTED = 1000

_Days = Annotated[int, Query(ge=1, le=MAX_DAYS, description="How far to look back.")]


class Nodes(BaseModel):
    """The worst first."""

    nodes: list[Node]


def nodes_router(ranking: Ranking) -> APIRouter:
    router = APIRouter(prefix="/api/v1/nodes")

    @router.get("")
    async def list_nodes(
        page: Paging,
        days: _Days = DEFAULT_DAYS,
        node: Annotated[str, Query(max_length=MAX_NAME_LENGTH, description="A name, with * and ?.")] = "",
        kind: Annotated[str, Query(description="Only nodes with an incident of this kind.")] = "",
    ) -> Nodes:
        """The nodes that harmed jobs or have faults: by distinct jobs, then by GPU-hours lost."""
        found = [each for each in ranking.nodes(days) if matches(each.name, node or "*")]
        return Nodes(nodes=page.of([each for each in found if not kind or kind in each.kinds]))

    @router.get("/{name:path}")
    async def get_node(name: str, days: _Days = DEFAULT_DAYS) -> Node:
        """One node's entry in the ranking."""
        for each in ranking.nodes(days):
            if each.name == name:
                return each
        raise NotFoundError(f"No incident of the last {days} days points to that node.")

    return router


class NodeCollector(Collector):
    """Exports the worst nodes of the last week."""

    def __init__(self, ranking: Ranking) -> None:
        self._ranking = ranking

    def collect(self) -> Iterator[GaugeMetricFamily]:
        jobs, hours, incidents = (
            GaugeMetricFamily(metric.name, metric.meaning, labels=metric.labels)
            for metric in (metrics.NODE_JOBS_HARMED, metrics.NODE_GPU_HOURS_LOST, metrics.NODE_INCIDENTS)
        )
        for node in self._ranking.nodes()[:_MAX_EXPORTED]:
            jobs.add_metric([node.name], node.jobs_harmed)
            hours.add_metric([node.name], node.gpu_hours_lost)
            for kind, count in node.kinds.items():
                incidents.add_metric([node.name, kind], count)
        yield from (jobs, hours, incidents)
