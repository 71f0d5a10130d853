"""Exports the services' figures to Prometheus and InfluxDB. Neither can merge percentiles, so this does."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Any

from profile_analysis.model.services import QUANTILES, figures
from rankwatch._internal.backoff import retry
from rankwatch._internal.metrics import catalogue
from rankwatch._internal.metrics import services as metrics
from rankwatch._internal.spans.messages import WINDOW_NS, WINDOW_S
from rankwatch._internal.spans.tallies import StageTally, Tally
from sinks.base import STALE_AFTER_S, optional
from sinks.influx.line_protocol import line
from sinks.prometheus.exposition import Exposition, labels_of
from sinks.store.services import ServiceStore
from web_console.model_servers.views import READING_FIGURES, ServiceViews

_log = logging.getLogger(__name__)

_RECENT_NS = int(STALE_AFTER_S * 1e9)
# SDKs export metrics once a minute.
_READING_NS = 3 * _RECENT_NS
_FINDINGS_EVERY_S = 10.0
# Computing the findings of a large fleet may use at most this share of a core.
_FINDINGS_CPU_RATIO = 0.1
_INFLUX_EVERY_S = 2.0
_WINDOWS_PER_WRITE = 50

_Sample = tuple[catalogue.Metric, Sequence[str], float]


class ServiceSeries:
    """The Prometheus series. They are built at each scrape, so that no stale series remains."""

    def __init__(self, store: ServiceStore, views: ServiceViews) -> None:
        self._store = store
        self._views = views
        self._findings: set[tuple[str, str, str]] = set()

    async def keep_findings(self) -> None:
        """Update the findings periodically, until cancelled."""
        while True:
            began_s = time.monotonic()
            services = [await self._views.summary(name) for name in self._views.names()]
            self._findings = {
                (service.name, finding.kind, finding.evidence.get("stage", ""))
                for service in filter(None, services)
                for finding in service.findings
            }
            await asyncio.sleep(max(_FINDINGS_EVERY_S, (time.monotonic() - began_s) / _FINDINGS_CPU_RATIO))

    def exposition(self) -> bytes:
        text = Exposition()
        for metric, labels, value in self._samples():
            text.add(metric, labels_of(metric, *labels), value)
        return text.encode()

    def _samples(self) -> Iterator[_Sample]:
        now_ns = self._store.clock()
        for each in self._store.totals():
            if each.stage:
                yield metrics.STAGE_SPANS, each[:2], each.spans
                yield metrics.STAGE_ERRORS, each[:2], each.errors
                yield metrics.STAGE_OWN_TIME, each[:2], each.own_s
            else:
                yield metrics.SERVICE_REQUESTS, each[:1], each.spans
                yield metrics.SERVICE_ERRORS, each[:1], each.errors
        for name in self._store.services():
            tally = Tally.of(name, self._store.windows(name, now_ns - _RECENT_NS - WINDOW_NS))
            yield from _quantiles(metrics.SERVICE_LATENCY, (name,), tally.requests)
            own_s = tally.own_s
            for stage in tally.stages.values():
                yield from _quantiles(metrics.STAGE_LATENCY, (name, stage.name), stage)
                if own_s:
                    yield metrics.STAGE_SHARE, (name, stage.name), stage.own_s / own_s
            for reading in self._store.readings(name):
                for key in READING_FIGURES:
                    if reading.HasField(key) and reading.time_utc_ns > now_ns - _READING_NS:  # type: ignore[arg-type]
                        labels = name, reading.name, reading.labels, key
                        yield metrics.SERVICE_METRIC, labels, getattr(reading, key)
        for finding in sorted(self._findings):
            yield metrics.SERVICE_FINDING, finding, 1


def _quantiles(metric: catalogue.Metric, labels: Sequence[str], stage: StageTally) -> Iterator[_Sample]:
    shares = list(QUANTILES.values())
    for share, seconds in zip(shares, stage.latencies.quantiles_s(shares), strict=True):
        if seconds is not None:
            yield metric, (*labels, str(share)), seconds


def _lines(store: ServiceStore, service: str, start_ns: int) -> Iterator[str]:
    """Yield a window's points, or the readings if `start_ns` is 0. A later write replaces them."""

    def fields(stage: StageTally) -> dict[str, Any]:
        return {key: value for key, value in figures(stage, WINDOW_S).items() if key != "error_ratio"}

    if not start_ns:
        for reading in store.readings(service):
            values = {key: optional(reading, key) for key in READING_FIGURES}
            tags = service, reading.name, reading.labels
            yield line(metrics.SERVICE_METRIC_POINT, tags, values, reading.time_utc_ns)
        return
    tally = Tally.of(service, store.windows(service, start_ns, start_ns))
    own_s = tally.own_s
    if tally.requests.count:
        yield line(metrics.SERVICE_POINT, (service,), fields(tally.requests), start_ns)
    for stage in tally.stages.values():
        share = {"own_s": stage.own_s, "share_ratio": stage.own_s / own_s} if own_s else {}
        yield line(metrics.STAGE_POINT, (service, stage.name), fields(stage) | share, start_ns)


async def feed_influx(store: ServiceStore, write: Callable[[Iterable[str]], Awaitable[None]]) -> None:
    """Write changed windows until cancelled. The store tracks what is unsent across outages and restarts."""

    async def write_changes() -> None:
        while changes := store.unsent(_WINDOWS_PER_WRITE):
            await write([text for _, name, start_ns in changes for text in _lines(store, name, start_ns)])
            store.mark_sent(changes[-1][0])
            if len(changes) < _WINDOWS_PER_WRITE:
                return
            await asyncio.sleep(0)

    while True:
        await retry(write_changes, "The services' figures are kept for it for an hour.")
        await asyncio.sleep(_INFLUX_EVERY_S)
