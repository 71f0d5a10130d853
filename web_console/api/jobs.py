"""A job as the API shows it: its state, how much of it is seen, and what is missing."""

import functools
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from rankwatch.v1.summary_pb2 import JobSummary, Summary
from sinks.base import FINAL_JOB_STATES, STALE_AFTER_S, collector_state, optional
from sinks.store.history import History
from sinks.store.series import SeriesKind
from web_console.http_base.errors import NotFoundError

JobState = Literal["healthy", "anomalous", "partial", "stalled", "unmeasured", "no_data", "ended", "lost"]


class Clock(BaseModel):
    """A node's monotonic clock minus that of the lowest rank's node."""

    node: str
    offset_s: float
    drift_ppm: float
    error_s: float | None = Field(description="The most that the offset can be wrong by, where known.")


class Coverage(BaseModel):
    """How much of the job is seen. The counts are totals since watching began."""

    ranks_reporting: int
    timing: str | None = Field(description="Verdicts use: blocking, device, device_duration, enqueue.")
    loss_judged: bool = Field(
        description="If false, no probe has lately seen the loss, and `healthy` says nothing about NaN."
    )
    late_batches: int
    repeated_batches: int
    missing_batches: int
    dropped_events: int


class MissingSource(BaseModel):
    """A collector that is not working fully on some of the job's nodes."""

    collector: str
    state: str = Field(description="degraded, unavailable or failed.")
    detail: str = Field(description="What is missing, and how to fix it.")
    nodes: list[str]


class Job(BaseModel):
    """The latest state of a job."""

    id: str
    name: str
    state: str = Field(
        description="healthy, anomalous, partial, stalled, unmeasured, no_data, ended or lost."
    )
    updated_at: datetime
    series_since_s: int | None = Field(description="The Unix time from which its series are kept.")
    labels: dict[str, str]
    world_size: int | None
    restarts: int
    steps: int = Field(description="Steps seen since watching began.")
    step_time_s: float | None
    open_anomalies: int
    gpus_losing: float = Field(description="Its ranks times the share of a step lost to its worst anomaly.")
    gpu_hours_lost: float = Field(description="The sum over its anomalies.")
    clocks: list[Clock]
    coverage: Coverage
    missing: list[MissingSource]
    warnings: list[str]


def find_job(history: History, job_id: str) -> Summary:
    if summary := history.job(job_id):
        return summary
    raise NotFoundError(f"No job of the last 7 days has the id {job_id[:200]!r}.")


def describe_jobs(history: History, summaries: Sequence[Summary]) -> list[Job]:
    """Join each job's summary with its losses and with the summaries of its nodes."""
    node_summary = functools.cache(history.node)
    return [_describe(history, summary, node_summary) for summary in summaries]


def _describe(history: History, summary: Summary, node_summary: Callable[[str], Summary | None]) -> Job:
    job = summary.job
    state, warnings = job.state, list(job.warnings)
    age_s = time.time() - summary.time_utc_ns / 1e9
    if age_s > STALE_AFTER_S and state not in (*FINAL_JOB_STATES, "no_data"):
        state = "no_data"
        warnings.append(f"This job's latest data is {age_s:,.0f} s old: check its agents and the processor.")
    return Job(
        id=job.job.id,
        name=job.job.name,
        state=state,
        updated_at=datetime.fromtimestamp(summary.time_utc_ns / 1e9, UTC),
        series_since_s=history.series.first_time(SeriesKind.JOB, job.job.id),
        labels=dict(sorted(job.job.labels.items())),
        world_size=job.job.world_size or None,
        restarts=job.restarts,
        steps=job.steps,
        step_time_s=optional(job, "step_time_s"),
        open_anomalies=job.open_anomalies,
        **history.loss(job.job.id)._asdict(),
        clocks=[Clock(**_fields(clock, Clock)) for clock in job.clocks],
        coverage=Coverage(**_fields(job, Coverage)),
        missing=[] if state in FINAL_JOB_STATES else _missing_sources(job, node_summary),
        warnings=warnings,
    )


def _fields(message: Any, model: type[BaseModel]) -> dict[str, Any]:
    return {name: optional(message, name) for name in model.model_fields}


def _missing_sources(job: JobSummary, node_summary: Callable[[str], Summary | None]) -> list[MissingSource]:
    nodes: dict[tuple[str, str, str], list[str]] = {}
    for summary in filter(None, (node_summary(clock.node) for clock in job.clocks)):
        for collector in summary.node.collectors:
            if (state := collector_state(collector)) != "ok":
                nodes.setdefault((collector.name, state, collector.detail), []).append(summary.node.node)
    return [
        MissingSource(collector=name, state=state, detail=detail, nodes=names)
        for (name, state, detail), names in nodes.items()
    ]
