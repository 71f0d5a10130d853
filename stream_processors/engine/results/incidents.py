"""Turns findings into incidents that open, update and resolve under one id."""

import hashlib
import math
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass

import msgspec

from rankwatch import anomalies
from rankwatch._internal.model.kinds import traits
from rankwatch._internal.model.thresholds import OFF, Thresholds
from rankwatch.anomalies import Anomaly, Cause, Kind, Reason, Severity, State
from rankwatch.v1.anomaly_pb2 import Diagnosis
from stream_processors.engine.detectors.base import Finding, Verdict
from stream_processors.engine.results import lost_time, revisions
from stream_processors.engine.results.console_state import ConsoleState

MAX_VICTIMS = 256
# The ranks of a node recover a few steps apart. Wait this long, so that the final record names all of them.
_SHRINK_AFTER_S = 30.0
# Figures near a limit would otherwise change the severity or the cause at every evaluation.
_MIN_GAP_S = 5.0
_SEVERITIES = list(Severity)


@dataclass(frozen=True)
class Context:
    """What every record of one evaluation shares."""

    now_ns: int
    epoch_ns: int
    job_id: str = ""
    job_name: str = ""
    ranks: int = 0
    # Adds to a record what the job knows: its labels, and what could not be seen.
    annotate: Callable[[Anomaly], None] | None = None
    # The share of each step that the job loses against its baseline, or 0 if that is not known.
    measured_cost: float = 0.0

    @property
    def now(self) -> float:
        """The evaluation's boundary in job time."""
        return (self.now_ns - self.epoch_ns) / 1e9


class Incident(lost_time.Account):
    """One detector's finding about one subject over time, and the record that was last published."""

    detector: str
    subject: str
    published: Anomaly
    # All four are in job time.
    last_found_s: float = msgspec.field(name="found")
    last_verdict_s: float = msgspec.field(name="judged")
    healthy_since_s: float | None = msgspec.field(default=None, name="well")
    fewer_ranks_since_s: float | None = msgspec.field(default=None, name="smaller")
    cost: float = 0.0
    near_limit: bool = False
    # The newest finding, if it has not been published.
    finding: Finding | None = None
    # The detector's cause and advice as last published. In the record, a diagnosis may replace them.
    cause: str = ""
    advice: Sequence[str] = ()

    @property
    def open(self) -> bool:
        return self.published.state == State.OPEN


class Incidents:
    """The open incidents of one job or node, and those that may yet reopen."""

    def __init__(self, thresholds: Thresholds) -> None:
        self._thresholds = thresholds
        self._all: dict[tuple[str, str], Incident] = {}
        self.console = ConsoleState()

    def open_subjects(self, detector: str) -> dict[str, tuple[int, ...]]:
        """Return a detector's open subjects with their ranks."""
        return {i.subject: tuple(i.published.ranks) for i in self._open() if i.detector == detector}

    def open_count(self) -> int:
        return sum(1 for _ in self._open())

    def cost(self, detector: str) -> float:
        """Return the largest share of step time that one of a detector's open incidents costs."""
        return max((i.cost for i in self._open() if i.detector == detector), default=0.0)

    def _open(self) -> Iterator[Incident]:
        return (incident for incident in self._all.values() if incident.open)

    def apply(self, detector: str, verdict: Verdict, context: Context) -> Iterator[Anomaly]:
        """Yield the records that a verdict calls for."""
        now = context.now
        found = {finding.subject: finding for finding in verdict.findings}
        wanted = [each for each in found.values() if self._thresholds.severity.get(each.kind) != OFF]
        # All findings claim their lost time before the first is published, so that they share it.
        for incident, finding in [(self._claim(detector, each, context), each) for each in wanted]:
            yield from self._found(incident, finding, context)
        for incident in self._open():
            if incident.detector != detector:
                continue
            if incident.subject in verdict.ended:
                # A subject that is both found and ended gets that finding in its last record.
                incident.finding = found.get(incident.subject, incident.finding)
                yield self._resolve(incident, verdict.ended[incident.subject], context)
            elif incident.subject in found:
                continue
            elif incident.subject in verdict.superseded:
                yield self._resolve(incident, Reason.SUPERSEDED, context)
            elif incident.subject in verdict.unchanged:
                incident.last_verdict_s = now
            elif incident.subject in verdict.cleared:
                incident.last_verdict_s = now
                incident.healthy_since_s = (
                    now if incident.healthy_since_s is None else incident.healthy_since_s
                )
                if now - incident.healthy_since_s >= self._thresholds.resolve_after_s:
                    yield self._resolve(incident, Reason.RECOVERED, context)

    def _claim(self, detector: str, finding: Finding, context: Context) -> Incident:
        """Return the finding's incident, which may be new, after it has claimed the time lost."""
        now, key = context.now, (detector, finding.subject)
        incident = self._all.get(key)
        if incident and not incident.open:
            before = set(() if traits(finding.kind).follows_the_job else incident.published.ranks)
            if incident.published.kind != finding.kind or (before and before.isdisjoint(finding.ranks)):
                # The old incident will not reopen, but keep it, because its diagnosis may still arrive.
                incident.subject += f"\0{incident.published.id}"
                self._all[detector, incident.subject] = incident
                incident = None
        if incident is None:
            name = "\0".join((context.job_id, detector, finding.subject, str(context.now_ns)))
            record = Anomaly(id=hashlib.sha256(name.encode()).hexdigest()[:16])
            record.started_at.FromMilliseconds(
                context.epoch_ns // 10**6 + round(min(finding.started, now) * 1000)
            )
            record.detected_at.FromNanoseconds(context.now_ns)
            incident = self._all[key] = Incident(detector, finding.subject, record, finding.started, now)
        incident.cost, incident.near_limit = finding.cost or 0.0, finding.near_limit
        since = max(incident.last_found_s, finding.started)
        incident.claim(since, now, incident.cost * context.ranks, context.measured_cost * context.ranks)
        return incident

    def _found(self, incident: Incident, finding: Finding, context: Context) -> Iterator[Anomaly]:
        now = context.now
        if finding.kind == Kind.HANG and (incident.healthy_since_s is not None or not incident.open):
            incident.published = revisions.copy_of(incident.published)
            revisions.withdraw(incident.published, "The job has moved, and hung again. The last time:")
        incident.last_found_s = incident.last_verdict_s = now
        incident.healthy_since_s = None

        if traits(finding.kind).follows_the_job:
            incident.finding = finding
            yield self._publish(incident, context)
            return
        published = incident.published
        if incident.open and set(finding.ranks) < set(published.ranks):
            incident.fewer_ranks_since_s = (
                now if incident.fewer_ranks_since_s is None else incident.fewer_ranks_since_s
            )
            if now - incident.fewer_ranks_since_s < _SHRINK_AFTER_S:
                return
        incident.fewer_ranks_since_s = None
        age = (context.now_ns - published.updated_at.ToNanoseconds()) / 1e9
        if (
            incident.open
            and finding.cause == Cause.UNKNOWN != incident.cause
            and age < self._thresholds.update_every_s
        ):
            # The samples that show a cause return to normal just before the fault ends. Keep the cause.
            return
        incident.finding = finding
        worse = incident.open and _SEVERITIES.index(self._severity(finding)) > _SEVERITIES.index(
            Severity(published.severity)
        )
        reworded = (finding.cause, finding.kind) != (incident.cause, published.kind) or worse
        if (
            not incident.open
            or list(finding.ranks) != list(published.ranks)
            or traits(finding.kind).is_event
            or age >= (_MIN_GAP_S if reworded else self._thresholds.update_every_s)
        ):
            yield self._publish(incident, context)

    def expire(self, context: Context, timeout_s: float) -> Iterator[Anomaly]:
        """Resolve incidents that have had no verdict for `timeout_s`, and forget those resolved long ago."""
        hung = any(incident.published.kind == Kind.HANG for incident in self._open())
        for key, incident in list(self._all.items()):
            if not incident.open:
                if context.now - incident.last_verdict_s > self._thresholds.reopen_within_s:
                    del self._all[key]
            elif hung and incident.published.kind != Kind.HANG:
                incident.last_found_s = incident.last_verdict_s = context.now
            elif context.now - incident.last_verdict_s > timeout_s:
                yield self._resolve(incident, Reason.DATA_LOST, context)

    def close(
        self, reason: Reason, context: Context, *, out_of_memory: bool = False, keep: Container[str] = ()
    ) -> Iterator[Anomaly]:
        """Resolve every open incident, but those of the detectors in `keep`."""
        for incident in self._open():
            if incident.detector not in keep:
                ran_out = out_of_memory and incident.published.kind == Kind.MEMORY_GROWTH
                ran_out |= incident.near_limit and reason == Reason.CRASHED
                yield self._resolve(incident, Reason.OUT_OF_MEMORY if ran_out else reason, context)

    def flush(self, context: Context) -> Iterator[Anomaly]:
        """Publish the figures that were held back, or the recovery, when a recording ends."""
        for incident in self._open():
            if incident.healthy_since_s is not None and incident.healthy_since_s < context.now:
                yield self._resolve(incident, Reason.RECOVERED, context)
            elif incident.finding:
                yield self._publish(incident, context)

    def _resolve(self, incident: Incident, reason: Reason, context: Context) -> Anomaly:
        incident.last_verdict_s = context.now
        return self._publish(incident, context, reason)

    def _severity(self, finding: Finding) -> Severity:
        thresholds = self._thresholds
        if finding.kind in thresholds.severity:
            return Severity(thresholds.severity[finding.kind])
        if finding.severity or finding.cost is None:
            return finding.severity or Severity.WARNING
        if finding.cost >= thresholds.critical_cost_ratio and traits(finding.kind).critical_when_costly:
            return Severity.CRITICAL
        return Severity.WARNING if finding.cost >= thresholds.warning_cost_ratio else Severity.INFO

    def _publish(self, incident: Incident, context: Context, reason: Reason | None = None) -> Anomaly:
        record = revisions.copy_of(incident.published)
        if incident.finding:
            self._fill(record, incident.finding, context)
            incident.cause, incident.advice = incident.finding.cause, incident.finding.advice
            incident.finding = None
        revisions.settle_cause(record, incident.cause, incident.advice)
        lost_time.settle(self._all.values())
        if incident.gpu_hours:
            record.evidence["gpu_hours_lost"] = _rounded(incident.gpu_hours)
        record.format_version = anomalies.FORMAT_VERSION
        record.state = State.RESOLVED if reason else State.OPEN
        if reason:
            record.reason = reason
            record.resolved_at.FromNanoseconds(context.now_ns)
        else:
            record.ClearField("reason")
            record.ClearField("resolved_at")
        self.console.mark(record)
        incident.published = revisions.stamp_next(incident.published, record, context.now_ns)
        return record

    def diagnose(self, anomaly_id: str, diagnosis: Diagnosis, now_ns: int) -> Iterator[Anomaly]:
        """Add a diagnosis to its open or recently resolved incident, unless it is a repeat or is older."""
        for incident in self._all.values():
            published = incident.published
            if published.id == anomaly_id and revisions.diagnosis_order(
                diagnosis
            ) > revisions.diagnosis_order(published.diagnosis):
                record = revisions.copy_of(published)
                record.diagnosis.CopyFrom(diagnosis)
                revisions.settle_cause(record, incident.cause, incident.advice)
                # A resolved incident keeps its silence, so that a diagnosis sends no first notification.
                yield self._amend(incident, record, now_ns)

    def update_silences(self, now_ns: int) -> Iterator[Anomaly]:
        """Publish the open incidents whose silence has begun or ended."""
        for incident in self._open():
            record = revisions.copy_of(incident.published)
            self.console.mark(record)
            if record.silence.id != incident.published.silence.id:
                yield self._amend(incident, record, now_ns)

    def _amend(self, incident: Incident, record: Anomaly, now_ns: int) -> Anomaly:
        now_ns = max(now_ns, record.updated_at.ToNanoseconds())
        incident.published = revisions.stamp_next(incident.published, record, now_ns)
        return record

    def _fill(self, record: Anomaly, finding: Finding, context: Context) -> None:
        for name in ("ranks", "nodes", "victims", "evidence", "labels"):
            record.ClearField(name)
        record.MergeFrom(
            Anomaly(
                kind=finding.kind,
                severity=self._severity(finding),
                job=context.job_name,
                job_id=context.job_id,
                ranks=finding.ranks,
                nodes=finding.nodes,
                victims=finding.victims[:MAX_VICTIMS],
                summary=finding.summary,
                pool=finding.pool,
            )
        )
        evidence = dict(finding.evidence)
        if finding.cost is not None:
            evidence["step_share_ratio"] = finding.cost
            evidence["job_slowdown_ratio"] = finding.cost / (1 - finding.cost) if finding.cost < 1 else None
        for name, value in evidence.items():
            if isinstance(value, str):
                record.evidence[name] = value
            elif value is not None and math.isfinite(value):
                record.evidence[name] = _rounded(value)
        if context.annotate:
            context.annotate(record)
        record.labels.update(finding.labels)

    def save(self) -> list[Incident]:
        return list(self._all.values())

    def load(self, saved: list[Incident]) -> None:
        for incident in saved:
            # The first release did not store these two.
            if not incident.cause:
                incident.cause, incident.advice = incident.published.cause, tuple(incident.published.advice)
            self._all[incident.detector, incident.subject] = incident


def _rounded(value: float) -> float:
    """Round to five significant digits, but keep whole numbers exact."""
    return float(value) if float(value).is_integer() else float(f"{value:.5g}")
