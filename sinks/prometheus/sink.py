"""The latest results as Prometheus series, built at each scrape so that nothing stale stays behind."""

import heapq
import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from rankwatch._internal.metrics import pipeline as metrics
from rankwatch.anomalies import Anomaly, State
from rankwatch.v1.summary_pb2 import JobSummary, NodeSummary, RankSummaries, Summary
from sinks.base import FINAL_JOB_STATES, STALE_AFTER_S, Result, collector_state, culprit_labels
from sinks.prometheus.exposition import Exposition, labels_of
from sinks.prometheus.node_series import NodeSeries

# Tens of figures for each of 16,384 ranks would swamp Prometheus. InfluxDB gets every rank.
MAX_RANKS_PER_JOB = 256
# Together some 200,000 series a scrape. Jobs and nodes with an open anomaly come first.
MAX_RANKS_PER_PROCESS = 4096
MAX_DEVICES_PER_PROCESS = 4096

_COSTS = {
    "job_slowdown_ratio": metrics.ANOMALY_SLOWDOWN,
    "step_share_ratio": metrics.ANOMALY_STEP_SHARE,
    "gpu_hours_lost": metrics.ANOMALY_GPU_HOURS,
}
_Value = TypeVar("_Value")


@dataclass
class _Latest(Generic[_Value]):
    event_ns: int
    arrived_ns: int
    value: _Value


class PrometheusSink:
    """Remembers the open anomalies, and the newest summaries of each job and node."""

    def __init__(self, utc_ns: Callable[[], int] = time.time_ns) -> None:
        self._utc_ns = utc_ns
        self._expired_ns = utc_ns()
        self.anomalies: dict[str, Anomaly] = {}
        self._jobs: dict[str, _Latest[JobSummary]] = {}
        # A large job has several messages for one time. The key of each message is its first rank.
        self.ranks: dict[str, _Latest[dict[int, RankSummaries]]] = {}
        self.devices: dict[str, _Latest[NodeSummary]] = {}
        self.nodes = NodeSeries()

    async def write(self, results: Sequence[Result]) -> None:
        now_ns = self._utc_ns()
        for result in results:
            if not isinstance(result, Anomaly):
                self._keep(result, now_ns)
            elif result.state == State.OPEN:
                self.anomalies[result.id] = result
            else:
                self.anomalies.pop(result.id, None)
        # A scrape also drops stale results, but there may be no scrapes.
        if abs(now_ns - self._expired_ns) > STALE_AFTER_S * 1e9:
            self._expire(now_ns)

    def _keep(self, summary: Summary, now_ns: int) -> None:
        event_ns = summary.time_utc_ns
        match summary.WhichOneof("kind"):
            case "job" if summary.job.state in FINAL_JOB_STATES:
                self._jobs.pop(summary.job.job.id, None)
                self.ranks.pop(summary.job.job.id, None)
            case "job":
                self._jobs[summary.job.job.id] = _Latest(event_ns, now_ns, summary.job)
            case "node":
                self.devices[summary.node.node] = _Latest(event_ns, now_ns, summary.node)
            case "ranks" if summary.ranks.ranks:
                latest = self.ranks.get(summary.ranks.job_id)
                if latest is None or latest.event_ns != event_ns:
                    latest = self.ranks[summary.ranks.job_id] = _Latest(event_ns, now_ns, {})
                latest.value[summary.ranks.ranks[0]] = summary.ranks

    def _expire(self, now_ns: int) -> None:
        self._expired_ns = now_ns
        oldest_ns = now_ns - round(STALE_AFTER_S * 1e9)
        for table in (self._jobs, self.ranks, self.devices):
            for name in [name for name, latest in table.items() if latest.arrived_ns < oldest_ns]:
                del table[name]
        self.nodes.expire(now_ns)

    def expose_unlimited(self, page: Exposition) -> None:
        """Drop stale results. Then add the series that have no limit: all but those of ranks and devices."""
        now_ns = self._utc_ns()
        self._expire(now_ns)
        for anomaly in self.anomalies.values():
            _expose_anomaly(page, anomaly, now_ns)
        for job in self._jobs.values():
            _expose_job(page, job.value)
        for node in self.devices.values():
            _expose_collectors(page, node.value)
        self.nodes.expose(page, now_ns)


def exposition(sinks: Iterable[PrometheusSink]) -> bytes:
    """Return the series of all sinks of a process. A processor has one sink for each partition."""
    page = Exposition()
    ranks: list[list[RankSummaries]] = []
    nodes: list[NodeSummary] = []
    culprits: dict[str, set[int]] = {}
    blamed_nodes: set[str] = set()
    for sink in sinks:
        sink.expose_unlimited(page)
        ranks += [list(latest.value.values()) for latest in sink.ranks.values()]
        nodes += [latest.value for latest in sink.devices.values()]
        for anomaly in sink.anomalies.values():
            culprits.setdefault(anomaly.job_id, set()).update(anomaly.ranks)
            blamed_nodes.update(anomaly.nodes)
    room = MAX_RANKS_PER_PROCESS
    for parts in sorted(ranks, key=lambda parts: (parts[0].job_id not in culprits, parts[0].job_id)):
        room -= _expose_ranks(page, parts, culprits.get(parts[0].job_id, set()), min(room, MAX_RANKS_PER_JOB))
    _expose_devices(page, sorted(nodes, key=lambda node: (node.node not in blamed_nodes, node.node)))
    return page.encode()


def _expose_anomaly(page: Exposition, anomaly: Anomaly, now_ns: int) -> None:
    about = (
        *(anomaly.job, anomaly.job_id, anomaly.id, anomaly.kind, anomaly.severity),
        "true" if anomaly.HasField("silence") else "false",
        *(anomaly.labels.get("cluster", ""), anomaly.labels.get("namespace", "")),
    )
    node = anomaly.nodes[0] if len(anomaly.nodes) == 1 else ""
    for rank in culprit_labels(anomaly):
        page.add(metrics.ANOMALY_OPEN, labels_of(metrics.ANOMALY_OPEN, *about, anomaly.cause, rank, node), 1)
    evidence = anomaly.evidence.fields
    figures = {name: value.number_value for name, value in evidence.items() if value.HasField("number_value")}
    for name, metric in _COSTS.items():
        if name in figures:
            page.add(metric, labels_of(metric, *about), figures[name])
    if anomaly.HasField("pool"):
        labels = labels_of(metrics.ANOMALY_GROWTH, *about, anomaly.pool)
        if "bytes_per_s" in figures:
            page.add(metrics.ANOMALY_GROWTH, labels, figures["bytes_per_s"])
        if "seconds_to_oom" in figures:
            age_s = max(0, now_ns - anomaly.updated_at.ToNanoseconds()) / 1e9
            page.add(metrics.ANOMALY_TIME_TO_OOM, labels, max(0, round(figures["seconds_to_oom"] - age_s)))


def _expose_job(page: Exposition, summary: JobSummary) -> None:
    job = summary.job.name, summary.job.id
    labels = labels_of(metrics.JOB_STEPS, *job)
    page.add(metrics.JOB_STATE, labels_of(metrics.JOB_STATE, *job, summary.state), 1)
    page.add(metrics.JOB_STEPS, labels, summary.steps)
    page.add(metrics.JOB_RANKS_REPORTING, labels, summary.ranks_reporting)
    page.add(metrics.JOB_RESTARTS, labels, summary.restarts)
    page.add(metrics.JOB_DROPPED_EVENTS, labels, summary.dropped_events)
    for reason in ("late", "repeated", "missing"):
        metric = metrics.JOB_IRREGULAR_BATCHES
        page.add(metric, labels_of(metric, *job, reason), getattr(summary, f"{reason}_batches"))
    if summary.job.world_size:
        page.add(metrics.JOB_RANKS, labels, summary.job.world_size)
    if summary.HasField("step_time_s"):
        page.add(metrics.JOB_STEP_TIME, labels, summary.step_time_s)
    if summary.clocks and all(clock.HasField("error_s") for clock in summary.clocks):
        page.add(metrics.JOB_CLOCK_ERROR, labels, max(clock.error_s for clock in summary.clocks))


def _expose_ranks(page: Exposition, parts: Sequence[RankSummaries], culprits: set[int], limit: int) -> int:
    """Add the series of a job's culprits and lowest ranks, and return how many ranks that is."""
    job = parts[0].job_name, parts[0].job_id
    everyone = set(itertools.chain.from_iterable(part.ranks for part in parts))
    shown = set(heapq.nsmallest(limit, everyone & culprits))
    shown.update(heapq.nsmallest(limit - len(shown), everyone - shown))
    omitted = len(everyone) - len(shown)
    page.add(metrics.JOB_RANKS_OMITTED, labels_of(metrics.JOB_RANKS_OMITTED, *job), omitted)
    for part in parts:
        labels = {
            row: labels_of(metrics.RANK_FIGURE, *job, rank, node)
            for row, (rank, node) in enumerate(zip(part.ranks, part.nodes, strict=False))
            if rank in shown
        }
        if labels:
            page.add_figures(metrics.RANK_FIGURE, labels, part.figures, len(part.ranks))
    return len(shown)


def _expose_devices(page: Exposition, nodes: Sequence[NodeSummary]) -> None:
    room, omitted = MAX_DEVICES_PER_PROCESS, 0
    for node in nodes:
        if len(node.devices) > room:
            omitted += len(node.devices)
            continue
        room -= len(node.devices)
        labels = [labels_of(metrics.DEVICE_FIGURE, node.node, each.id, each.kind) for each in node.devices]
        page.add_figures(metrics.DEVICE_FIGURE, dict(enumerate(labels)), node.figures, len(labels))
    if nodes:
        page.add(metrics.DEVICES_OMITTED, " ", omitted)


def _expose_collectors(page: Exposition, node: NodeSummary) -> None:
    for collector in node.collectors:
        state = labels_of(metrics.COLLECTOR_STATE, node.node, collector.name, collector_state(collector))
        page.add(metrics.COLLECTOR_STATE, state, 1)
