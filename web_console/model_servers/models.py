"""The response bodies of `/api/v1/services` and `/api/v1/requests`."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from rankwatch._internal.spans.roles import Role


class Figures(BaseModel):
    """Statistics of a set of spans. A percentile is within 0.5% of the true value."""

    count: int
    errors: int
    error_ratio: float | None
    rate_per_s: float
    p50_s: float | None
    p90_s: float | None
    p99_s: float | None


class Share(BaseModel):
    """A stage's part in the time of a service's requests."""

    name: str
    role: Role
    own_s: float = Field(description="The time of its spans, less that of their children.")
    share_ratio: float | None = Field(description="Those of `stages` and `downstream` add up to 1.")


class Part(Share):
    """A stage of any service."""

    service: str


class Stage(Figures, Share):
    """The spans of one name."""

    mean_s: float | None
    batch_size: float | None


class ServiceFinding(BaseModel):
    """A problem that is worth fixing."""

    kind: str
    summary: str
    evidence: dict[str, Any]
    advice: list[str]
    cost_ratio: float


class Service(Figures):
    """A service, with the figures of the requests that enter it."""

    name: str
    state: Literal["active", "idle"] = Field(description="Idle after a minute without a span.")
    last_seen_at: datetime = Field(description="Of its latest span or metric.")
    bottleneck: Part | None = Field(description="Where most of the time goes. That alone is no fault.")
    stages: list[Stage]
    downstream: list[Part]
    findings: list[ServiceFinding]
    warnings: list[str]


class Services(BaseModel):
    """The services that sent data in the last day."""

    services: list[Service]


class StageSeries(BaseModel):
    """A stage over time."""

    service: str
    name: str
    own_s: list[float | None] = Field(description="For each request, so that those of all stages stack.")
    p99_s: list[float | None]


class Series(BaseModel):
    """Requests over time. Every list is as long as `times`."""

    step_s: int
    times: list[datetime]
    rate_per_s: list[float | None]
    error_ratio: list[float | None]
    p50_s: list[float | None]
    p99_s: list[float | None]
    stages: list[StageSeries]


class SlowRequest(BaseModel):
    """A request whose waterfall is kept."""

    trace_id: str
    name: str
    started_at: datetime
    duration_s: float
    error: bool
    slowest_service: str
    slowest_stage: str


class Process(BaseModel):
    """A process, as its OpenTelemetry resource describes it."""

    host: str | None
    pid: int | None


class OwnMetric(BaseModel):
    """The latest data point of a metric that the service sent."""

    name: str
    labels: str
    unit: str
    kind: str
    time: datetime
    value: float | None = Field(description="For a histogram, the sum.")
    count: float | None
    p50: float | None
    p99: float | None


class ServiceDetail(Service):
    series: Series
    slow_requests: list[SlowRequest]
    processes: list[Process]
    metrics: list[OwnMetric]


class WaterfallSpan(Process):
    """One row of a waterfall."""

    span_id: str
    parent_id: str | None
    service: str
    name: str
    depth: int
    offset_s: float
    duration_s: float
    own_s: float
    error: bool
    parent_missing: bool
    attributes: dict[str, str]


class RequestWaterfall(BaseModel):
    """A trace, each parent before its children."""

    trace_id: str
    started_at: datetime
    duration_s: float
    omitted_spans: int
    spans: list[WaterfallSpan]
