"""Which anomalies are diagnosed without anybody asking, and how many."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rankwatch._internal.model.kinds import Method, traits
from rankwatch._internal.model.silences import matches
from rankwatch.anomalies import Anomaly, Cause, Kind
from rankwatch.errors import RankwatchError

KINDS: frozenset[str] = frozenset(kind for kind in Kind if traits(kind).diagnosis)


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
    """The last rule that matches a job decides. With none, the job is left alone."""

    rules: Sequence[Rule] = ()
    per_hour: int = 60
    # A capture can slow its job for most of a minute.
    per_job_hour: int = 6
    # Before an anomaly whose diagnosis found nothing, or whose culprits are others now, is tried again.
    cooldown_s: float = 600.0

    def allows(self, record: Anomaly) -> bool:
        """Publish whether the rules want this anomaly diagnosed."""
        # With no rank to compare with, a capture adds nothing to a cause that is known.
        is_dump = traits(record.kind).diagnosis is Method.STACK_DUMP
        if not is_dump and not record.ranks and record.cause != Cause.UNKNOWN:
            return False
        return self.covers(record.job, record.kind)

    def covers(self, job: str, kind: str) -> bool:
        """Publish whether the rules name this kind for the job of that name."""
        for rule in reversed(self.rules):
            if matches(job, rule.pattern):
                return kind in rule.kinds
        return False
