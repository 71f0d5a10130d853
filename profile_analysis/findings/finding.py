"""The record of a finding, and the ranking of findings."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from profile_analysis.per_rank.rank import RankProfile
from rankwatch._internal.formatting import duration_us, precise_size

# A smaller gain is lost in the noise of most jobs, and healthy jobs have many parts of that size.
_MIN_COST_RATIO = 0.10

Evidence = Mapping[str, object]


@dataclass(frozen=True)
class Finding:
    kind: str
    summary: str
    evidence: Evidence
    advice: list[str]
    # The share of the profile's time, or of its memory, that fixing it could gain at most.
    cost_ratio: float
    # The same upper limit, as time or as bytes. A finding about correctness has neither.
    max_gain_us: float | None = None
    max_gain_bytes: int | None = None
    # Every file that shows the problem, the worst first. The figures come from the first file.
    files: list[Path] = field(default_factory=list)

    @property
    def title(self) -> str:
        words = self.kind.replace("_", " ").capitalize()
        return re.sub(r"(?i)\b(cpu|gpu|gil|fp32)\b", lambda acronym: acronym[0].upper(), words)

    @property
    def gain(self) -> str | None:
        if self.max_gain_bytes is not None:
            return precise_size(self.max_gain_bytes)
        return None if self.max_gain_us is None else duration_us(self.max_gain_us)


def time_finding(
    profile: RankProfile, kind: str, gain_us: float, summary: str, evidence: Evidence, advice: list[str]
) -> list[Finding]:
    """Return a list with the finding, or an empty list if it costs too little of the profile's time."""
    window_us, files = profile.window.total, [profile.trace.path]
    if gain_us <= 0 or gain_us < _MIN_COST_RATIO * window_us:
        return []
    gain_us = min(gain_us, window_us)
    evidence = {**evidence, "profile_us": window_us}
    return [Finding(kind, summary, evidence, advice, gain_us / window_us, gain_us, files=files)]


def time_share(profile: RankProfile, time_us: float) -> str:
    """Return a text such as "12 ms, 30% of the time"."""
    return f"{duration_us(time_us)}, {time_us / max(profile.window.total, 1e-3):.0%} of the time"


def ranked(findings: list[Finding]) -> list[Finding]:
    """Return the findings, costliest first. A finding that several ranks share is merged into one."""
    worst: dict[tuple[str, object], Finding] = {}
    for finding in sorted(findings, key=lambda finding: -finding.cost_ratio):
        key = finding.kind, finding.evidence.get("where") or finding.evidence.get("name")
        first = worst.setdefault(key, finding)
        worst[key] = replace(first, files=list(dict.fromkeys(first.files + finding.files)))
    return list(worst.values())
