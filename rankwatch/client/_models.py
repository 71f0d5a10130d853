"""Jobs, ranks, nodes and silences as the client returns them. `Client.request` has the rest of their JSON."""

from dataclasses import dataclass, field
from datetime import datetime


@dataclass(frozen=True, kw_only=True)
class Job:
    """The latest state of a job. `gpus_losing` is how many GPUs' worth of time it is losing now."""

    id: str
    name: str
    state: str
    updated_at: datetime
    labels: dict[str, str] = field(default_factory=dict)
    world_size: int | None = None
    restarts: int = 0
    steps: int = 0
    step_time_s: float | None = None
    open_anomalies: int = 0
    gpus_losing: float = 0.0
    gpu_hours_lost: float = 0.0
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class RankReading:
    """A rank's latest figures, such as `own_time_s` and `wait_time_s`. One that is not known is absent."""

    rank: int
    node: str
    time_s: float
    figures: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class Node:
    """The harm that a node has done."""

    name: str
    jobs_harmed: int
    gpu_hours_lost: float
    incidents: int
    open_incidents: int
    jobs: list[str] = field(default_factory=list)
    kinds: dict[str, int] = field(default_factory=dict)
    causes: dict[str, int] = field(default_factory=dict)
    anomaly_ids: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Silence:
    """Mutes the anomalies that match all of its job, node, kind and anomaly id that are given."""

    id: str
    state: str
    author: str
    reason: str
    expires_at: datetime
    job: str | None = None
    node: str | None = None
    kind: str | None = None
    anomaly_id: str | None = None
