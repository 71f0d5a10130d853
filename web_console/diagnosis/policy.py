"""Decides which anomalies get an automatic capture, and when a diagnosis is tried again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rankwatch._internal.model.diagnoses import culprits_changed
from rankwatch._internal.model.kinds import Method, traits
from rankwatch._internal.model.silences import matches
from rankwatch.anomalies import Anomaly, Cause, Change, DiagnosisState, Kind
from rankwatch.errors import RankwatchError
from rankwatch.v1.anomaly_pb2 import Diagnosis

KINDS: frozenset[str] = frozenset(kind for kind in Kind if traits(kind).diagnosis)
# An open anomaly is revised every minute. An older record comes from a backlog or from a silent job.
_STALE_S = 300.0
# If another capture or an agent's restart made a capture fail, a retry soon works. If privileges are missing,
# no retry works, so the attempts are limited.
_FIRST_RETRY_S = 30.0
_MAX_FAILED_ATTEMPTS = 3
# A revision with one of these changes has a new time, but its figures are old.
_AMENDMENTS = {Change.DIAGNOSIS, Change.SILENCE}


class Rule(NamedTuple):
    """The kinds to diagnose in the jobs whose name matches a pattern."""

    pattern: str
    kinds: frozenset[str]

    @classmethod
    def parse(cls, text: str) -> "Rule":
        """Read `PATTERN=KINDS`, where the kinds are a list, `all` or `off`."""
        pattern, _, listed = text.rpartition("=")
        words = listed.lower().replace("-", "_").replace(",", " ").split()
        kinds = KINDS if words == ["all"] else frozenset(() if words == ["off"] else words)
        if not (pattern.strip() and words and kinds <= KINDS):
            raise RankwatchError(
                f"--diagnose-rule takes JOBS=KINDS, as in 'team-a/*=hang,straggler', and is {text[:100]!r}. "
                f"The kinds are all, off, or some of {', '.join(sorted(KINDS))}."
            )
        return cls(pattern.strip(), kinds)


@dataclass(frozen=True)
class DiagnosisPolicy:
    """The last rule that matches a job decides. A job that matches no rule is not diagnosed."""

    rules: Sequence[Rule] = ()
    per_hour: int = 60
    # A capture can slow its job for most of a minute.
    per_job_hour: int = 6
    # How long to wait before another attempt, if the last one found nothing or the culprits have changed.
    cooldown_s: float = 600.0

    def is_due(self, record: Anomaly, last: Diagnosis, now_s: float) -> bool:
        """Return whether the anomaly needs a capture now. `last` is its latest diagnosis, or empty."""
        if record.HasField("silence") or not self.allows(record):
            return False
        if record.updated_at.seconds < now_s - _STALE_S:
            return False
        if not last.attempt:
            return True
        if "stalled_s" in record.evidence.fields and not _AMENDMENTS.intersection(record.changes):
            # A job that made progress and hung again keeps its anomaly id, but may be stuck elsewhere.
            stalled_s = record.evidence.fields["stalled_s"].number_value
            if record.updated_at.seconds - stalled_s > last.updated_at.seconds:
                return True
        wait_s = 0 if needs_resampling(record, last) else self.cooldown_s
        if (last.state, last.attempt) == (DiagnosisState.FAILED, 1):
            wait_s = min(wait_s, _FIRST_RETRY_S)
        if now_s < last.updated_at.seconds + wait_s:
            return False
        if culprits_changed(last, record):
            return True
        if last.state == DiagnosisState.DONE:
            return False
        if last.state == DiagnosisState.INCONCLUSIVE and not _may_show_a_cause(record):
            return False
        return last.attempt < _MAX_FAILED_ATTEMPTS or last.state == DiagnosisState.RUNNING

    def allows(self, record: Anomaly) -> bool:
        """Return whether the rules want this anomaly diagnosed."""
        # A capture needs memory of its own, and there is no growth for it to trace.
        if record.cause == Cause.NO_HEADROOM:
            return False
        # With no rank to compare with, a capture adds nothing to a cause that is known.
        is_dump = traits(record.kind).diagnosis is Method.STACK_DUMP
        if not is_dump and not record.ranks and record.cause != Cause.UNKNOWN:
            return False
        return self.covers(record.job, record.kind)

    def covers(self, job: str, kind: str) -> bool:
        """Return whether the rules name this kind for the job of that name."""
        for rule in reversed(self.rules):
            if matches(job, rule.pattern):
                return kind in rule.kinds
        return False


def needs_resampling(record: Anomaly, last: Diagnosis) -> bool:
    """Return whether to sample stacks again for longer. That may show more, and does not disturb the job."""
    is_first_miss = (last.state, last.attempt) == (DiagnosisState.INCONCLUSIVE, 1)
    return is_first_miss and record.kind == Kind.STRAGGLER and not culprits_changed(last, record)


def _may_show_a_cause(record: Anomaly) -> bool:
    """Without a rank to compare with, a capture gives only a lead, so a retry would not help."""
    method = traits(record.kind).diagnosis
    if method is Method.NETWORK or "stage" in record.evidence.fields:
        return False
    return method is Method.STACK_DUMP or bool(record.ranks)
