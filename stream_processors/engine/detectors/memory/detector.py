"""Reports memory that keeps growing or has no headroom, and says how each such incident ends."""

import msgspec
import numpy as np

from rankwatch.anomalies import Reason, Severity
from stream_processors.engine.detectors.base import Finding, Verdict, View
from stream_processors.engine.detectors.memory import growth
from stream_processors.engine.detectors.memory.headroom import Peaks
from stream_processors.engine.detectors.memory.pools import CGROUP, GPU, POOLS, Pool
from stream_processors.engine.detectors.memory.tracks import Tracks
from stream_processors.engine.support.state_codec import Saved

_NEAR_LIMIT_RATIO = 0.85
# When one rank dies, the others end or stop growing within this time. Their incident has not recovered.
_ONE_END_S = 300.0


class _End(Saved):
    """How and when, in job time, a process of an open incident ended."""

    reason: Reason
    time: float


class _State(Tracks):
    # All are by the pool's name. The cause and the end are those of its open incident.
    peaks: dict[str, Peaks] = msgspec.field(default_factory=dict)
    causes: dict[str, str] = msgspec.field(default_factory=dict)
    ends: dict[str, _End] = msgspec.field(default_factory=dict)


class MemoryDetector:
    """One incident for each pool, naming every rank on which it grows or is short."""

    name = "memory"

    def __init__(self) -> None:
        self.state = _State()

    def evaluate(self, view: View) -> Verdict | None:
        """Add the samples to their buckets, and judge whenever a bucket has ended."""
        state = self.state
        state.follow_ranks(view)
        for each in state.peaks.values() if view.replaced else ():
            each.grow(len(view.topology))
            each.forget(view.replaced)
        if not (state.is_due(view.utc_s) or view.recording_ended):
            state.update(view)
            return None
        last_words = self._find_ends(view)
        state.update(view)

        findings = self._growth(view)
        verdict = Verdict()
        for pool in POOLS:
            finding, end, peaks = (
                findings.get(pool.name),
                state.ends.get(pool.name),
                state.peaks.get(pool.name),
            )
            short = np.flatnonzero(peaks.short & view.job.live) if peaks else np.zeros(0)
            if peaks and len(short) and not _explains(findings, pool):
                finding = peaks.describe(view, pool, short)
            if finding:
                verdict.findings.append(finding)
                state.causes[pool.name] = finding.cause
            elif end:
                verdict.ended[pool.name] = end.reason
                verdict.findings += [last_words[pool.name]] if pool.name in last_words else []
            elif len(short):
                verdict.superseded.add(pool.name)
            elif pool.name in view.open_subjects and not self._is_unjudged(view, pool):
                verdict.cleared.add(pool.name)
            if end and (not finding or view.now - end.time > _ONE_END_S):
                del state.ends[pool.name]
        return verdict

    def _find_ends(self, view: View) -> dict[str, Finding]:
        """Follow the peaks, and note the processes whose memory is gone. Return what to say of their end.

        That is the only sign of an end in a log. The exits that an agent sees are the job evaluator's.
        """
        state, ranks = self.state, len(view.topology)
        ended = np.zeros(ranks, bool)
        for pool in (GPU, CGROUP):
            if state.get(pool.measures[0]):
                if pool.name not in state.peaks:
                    state.peaks[pool.name] = Peaks()
                ended |= state.peaks[pool.name].update(state, view, pool)
        if not ended.any():
            return {}

        last_words = {}
        for pool in POOLS:
            named = view.topology.indexes(view.open_subjects.get(pool.name, ()))
            named = named[ended[named]]
            ran_out = any(growth.is_near_limit(state, view, pool, rank) for rank in named.tolist())
            peaks = state.peaks.get(pool.name)
            at_limit = np.flatnonzero(peaks.ended_there(view, ended)) if peaks else named[:0]
            if peaks and len(at_limit):
                ran_out |= not peaks.may_be_cache(pool)[at_limit].all()
                if np.isnan(growth.rates(state, pool, ranks)[at_limit]).all():
                    last_words[pool.name] = peaks.describe(view, pool, at_limit, ended=True)
            if ran_out or ((len(named) or len(at_limit)) and pool.name not in state.ends):
                state.ends[pool.name] = _End(Reason.OUT_OF_MEMORY if ran_out else Reason.JOB_ENDED, view.now)
        for floors in state.floors.values():
            floors.stop(ended, view.utc_s)
        for peaks in state.peaks.values():
            peaks.forget(ended)
        return last_words

    def _growth(self, view: View) -> dict[str, Finding]:
        state, job, findings = self.state, view.job, dict[str, Finding]()
        for pool in POOLS:
            growth.accept_runaways(state, view, pool, state.marking_since)
        if np.isnan([each for floors in state.floors.values() for each in (floors.rate, floors.tooth)]).all():
            return findings
        # By node: growth that the ranks' own pools account for.
        accounted = np.zeros(len(job.topology.table.nodes))
        for pool in POOLS:
            # A rise that ended near the limit was not a harmless sawtooth: the job crashed, or was just
            # saved.
            for floors in state.of(pool):
                floors.tooth[floors.tooth >= _NEAR_LIMIT_RATIO * job.gauges.latest(pool.limit)] = np.nan
            rate = growth.rates(state, pool, len(job.topology))
            if pool is CGROUP:
                rate[rate < 2 * accounted[job.topology.node]] = np.nan
            elif pool is not GPU:
                accounted += np.bincount(job.topology.node, np.nan_to_num(rate), len(accounted))
            if len(growing := np.flatnonzero(np.isfinite(rate) & job.live)):
                before = state.causes.get(pool.name, "") if pool.name in view.open_subjects else ""
                findings[pool.name] = growth.describe(state, view, pool, growing, rate, before)
        return findings

    def _is_unjudged(self, view: View, pool: Pool) -> bool:
        """Tell whether a rank that has fallen silent or exited was growing or short when last seen."""
        peaks = self.state.peaks.get(pool.name)
        troubled = np.isfinite(growth.rates(self.state, pool, len(view.topology)))
        return bool(np.any((troubled | (peaks.short if peaks else False)) & ~view.job.live))


def _explains(growing: dict[str, Finding], pool: Pool) -> bool:
    """Tell whether growth that matters explains a pool's lack of headroom. It also says more."""
    return any(
        finding.severity != Severity.INFO and (name == GPU.name) == (pool is GPU)
        for name, finding in growing.items()
    )
