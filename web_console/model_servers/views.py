"""Builds the API's answers from the store. Adding up a day of data is slow, so it runs in a thread."""

import asyncio
from collections.abc import Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from profile_analysis.findings.serving import service_findings
from profile_analysis.model.services import ServiceProfile, figures, quantile_s
from rankwatch._internal.spans.messages import WINDOW_NS
from rankwatch._internal.spans.tallies import StageTally, Tally
from rankwatch.v1.services_pb2 import Reading, ServiceWindow, Waterfall
from sinks.base import STALE_AFTER_S, optional
from sinks.store.services import COARSE_WINDOW_NS, FINE_NS, ServiceStore
from web_console.model_servers import models
from web_console.model_servers.gpus import GpuWatch

DEFAULT_MINUTES = 15
READING_FIGURES = ("value", "count", "p50", "p99")
_SLOW_REQUESTS = 20
# A chart cannot show more stages than this clearly.
_CHARTED_STAGES = 12
# For this long after a service's last span, assume that more spans are still in transit.
_IN_TRANSIT_NS = 30 * 10**9


def _datetime(time_ns: int) -> datetime:
    return datetime.fromtimestamp(time_ns / 1e9, UTC)


def _last_span_ns(windows: Sequence[ServiceWindow]) -> int:
    """Return the time of the last span. Metrics do not count, because they also come while idle."""
    latest = (window for window in windows if window.start_utc_ns == windows[-1].start_utc_ns)
    return max((stage.last_utc_ns for window in latest for stage in window.stages), default=0)


class ServiceViews:
    def __init__(self, store: ServiceStore, gpus: GpuWatch) -> None:
        self._store = store
        self._gpus = gpus

    def _profile(self, name: str, minutes: int) -> ServiceProfile:
        now_ns, range_ns = self._store.clock(), minutes * 60 * 10**9
        step_ns = WINDOW_NS if range_ns <= FINE_NS else COARSE_WINDOW_NS
        since_ns = (now_ns - range_ns) // step_ns * step_ns
        windows = self._store.windows(name, since_ns)
        jobs = {name, *(job for window in windows for origin in window.origins for job in origin.jobs)}
        slowest = self._store.slowest(name, since_ns, _SLOW_REQUESTS)
        until_ns = now_ns if now_ns - _last_span_ns(windows) > _IN_TRANSIT_NS else 0
        return ServiceProfile(name, windows, step_ns, slowest, self._gpus.use(jobs), until_ns)

    def _describe(self, profile: ServiceProfile, last_ns: int) -> dict[str, Any]:
        silent_s = (self._store.clock() - _last_span_ns(profile.windows)) / 1e9
        return profile.document() | {
            "state": "idle" if silent_s > STALE_AFTER_S else "active",
            "last_seen_at": _datetime(last_ns),
            "findings": [asdict(finding) for finding in service_findings(profile)],
        }

    def names(self) -> list[str]:
        """Return the services' names, in order."""
        return list(self._store.services())

    async def summary(self, name: str, minutes: int = DEFAULT_MINUTES) -> models.Service | None:
        """Return a service's figures and findings."""
        if (last_ns := self._store.services().get(name)) is None:
            return None
        profile = self._profile(name, minutes)
        return models.Service(**await asyncio.to_thread(self._describe, profile, last_ns))

    async def detail(self, name: str, minutes: int = DEFAULT_MINUTES) -> models.ServiceDetail | None:
        """Return the summary with the service's series, slow requests, processes and own metrics."""
        if (last_ns := self._store.services().get(name)) is None:
            return None
        profile = self._profile(name, minutes)
        described = await asyncio.to_thread(self._describe, profile, last_ns)
        processes = sorted({(origin.host, origin.pid) for origin in profile.total.origins} - {("", 0)})
        return models.ServiceDetail(
            **described,
            series=await asyncio.to_thread(_series, profile),
            slow_requests=[_slow_request(each) for each in profile.slowest],
            processes=[models.Process(host=host or None, pid=pid or None) for host, pid in processes],
            metrics=[_own_metric(reading) for reading in self._store.readings(name)],
        )

    def waterfall(self, trace_id: bytes) -> models.RequestWaterfall | None:
        kept = self._store.waterfall(trace_id)
        return _waterfall(kept) if kept else None


def _series(profile: ServiceProfile) -> models.Series:
    known, step_ns = {step.start_ns: step for step in profile.steps}, profile.step_ns
    times = range(min(known), max(*known, profile.until_ns) + 1, step_ns) if known else range(0)
    steps = [known.get(time_ns) or Tally(profile.name) for time_ns in times]
    whole = profile.total.requests

    def seconds(time_ns: int) -> float:
        # The first and the last step have requests for only a part of their time.
        end_ns = min(time_ns + step_ns, max(whole.last_ns, profile.until_ns))
        return max((end_ns - max(time_ns, whole.first_ns)) / 1e9, 1.0)

    def of_stage(stage: StageTally) -> models.StageSeries:
        parts = [(step.part(stage), step.requests.count) for step in steps]
        return models.StageSeries(
            service=stage.service,
            name=stage.name,
            own_s=[part.own_s / requests if requests else None for part, requests in parts],
            p99_s=[quantile_s(part, 0.99) if part.count else None for part, _ in parts],
        )

    rows = [figures(step.requests, seconds(time_ns)) for time_ns, step in zip(times, steps, strict=True)]
    return models.Series(
        step_s=step_ns // 10**9,
        times=[_datetime(time_ns) for time_ns in times],
        stages=[of_stage(stage) for stage in profile.total.parts[:_CHARTED_STAGES]],
        **{key: [row[key] for row in rows] for key in ("rate_per_s", "error_ratio", "p50_s", "p99_s")},
    )


def _own_metric(reading: Reading) -> models.OwnMetric:
    fields = {key: optional(reading, key) for key in ("name", "labels", "unit", "kind", *READING_FIGURES)}
    return models.OwnMetric(time=_datetime(reading.time_utc_ns), **fields)


def _slow_request(kept: Waterfall) -> models.SlowRequest:
    slowest = max(kept.rows, key=lambda row: (row.in_request, row.own_s)).span
    return models.SlowRequest(
        trace_id=kept.trace_id.hex(),
        name=kept.name,
        started_at=_datetime(kept.start_utc_ns),
        duration_s=kept.duration_s,
        error=kept.error,
        slowest_service=kept.origins[slowest.origin].service,
        slowest_stage=slowest.name,
    )


def _waterfall(kept: Waterfall) -> models.RequestWaterfall:
    start_ns = min(row.span.start_utc_ns for row in kept.rows)
    spans = []
    for row in kept.rows:
        span, origin = row.span, kept.origins[row.span.origin]
        spans.append(
            models.WaterfallSpan(
                span_id=f"{span.id:016x}",
                parent_id=f"{span.parent_id:016x}" if span.parent_id else None,
                service=origin.service,
                host=origin.host or None,
                pid=origin.pid or None,
                name=span.name,
                depth=row.depth,
                offset_s=(span.start_utc_ns - start_ns) / 1e9,
                duration_s=(span.end_utc_ns - span.start_utc_ns) / 1e9,
                own_s=row.own_s,
                error=span.error,
                parent_missing=row.parent_missing,
                attributes=dict(span.attributes),
            )
        )
    return models.RequestWaterfall(
        trace_id=kept.trace_id.hex(),
        started_at=_datetime(start_ns),
        duration_s=max(span.offset_s + span.duration_s for span in spans),
        omitted_spans=kept.omitted_spans,
        spans=spans,
    )
