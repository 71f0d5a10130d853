"""Sets up the monitoring of model servers: counting their spans, and serving the figures."""

import asyncio
import contextlib
import functools
from pathlib import Path
from typing import NamedTuple

from ingest_gateway.otlp.exports import KafkaSpanStore, SpanStore
from rankwatch._internal.captures.model import Capture
from rankwatch._internal.metrics import services as metrics
from rankwatch_cli.service import Service
from rankwatch_cli.wiring.influx import InfluxOptions, open_influx
from rankwatch_cli.wiring.kafka import Cluster
from sinks.base import Sink
from sinks.kafka.services import follow_windows, received_spans
from sinks.store.services import ServiceStore, open_services
from stream_processors.spans.local import LocalSpans
from web_console.captures.service import Captures
from web_console.model_servers.exports import ServiceSeries, feed_influx
from web_console.model_servers.gpus import GpuWatch
from web_console.model_servers.recent import RecentRequests, SpanSource
from web_console.model_servers.routes import services_router
from web_console.model_servers.views import ServiceViews

_PRUNE_INTERVAL_S = 60


class Services(NamedTuple):
    """The inputs that `add_services` leaves for its caller to feed."""

    # Feed it the same results as the history.
    gpus: Sink
    # Where a gateway in the same process puts spans.
    spans: SpanStore


async def add_services(
    service: Service, data_dir: Path, influx: InfluxOptions, cluster: Cluster | None, captures: Captures
) -> Services:
    """Keep and serve the services' figures, and add requests to captures. Without Kafka, count spans too."""
    drops = metrics.SERVICE_DROPS.counter(service.registry)
    store = service.parts.enter_context(open_services(data_dir, drops))
    spans, source = _feed(service, store, cluster)
    gpus, recent = GpuWatch(), RecentRequests(source, store)
    views = ServiceViews(store, gpus)
    service.app.include_router(services_router(views, recent))
    series = ServiceSeries(store, views)
    service.expositions.append(series.exposition)
    service.spawn(series.keep_findings())
    if sink := await open_influx(service, influx):
        service.spawn(feed_influx(store, sink.write_lines))
    service.spawn(_prune(store, feeds_influx=bool(sink)))

    async def add_requests(capture: Capture) -> None:
        await recent.add_to_capture(capture, captures.folder(capture.id))

    captures.on_finished(add_requests)
    return Services(gpus, spans)


def _feed(service: Service, store: ServiceStore, cluster: Cluster | None) -> tuple[SpanStore, SpanSource]:
    if cluster:
        service.spawn(follow_windows(cluster.brokers, store))
        return KafkaSpanStore(cluster.producer), functools.partial(received_spans, cluster.brokers)
    local = LocalSpans(store, service.registry)
    service.spawn(local.run())
    return local, local.received


async def _prune(store: ServiceStore, *, feeds_influx: bool) -> None:
    while True:
        with contextlib.suppress(OSError):
            store.drops.labels("expired").inc(store.prune() * feeds_influx)
        await asyncio.sleep(_PRUNE_INTERVAL_S)
