"""Reports ranks that are slower than their peers, step after step, while others wait for them."""

import msgspec
import numpy as np

from rankwatch._internal.formatting import duration, percent, ranks_on, verb
from rankwatch._internal.model.columns import Array
from rankwatch.anomalies import Kind
from rankwatch.v1.events_pb2 import Timing
from stream_processors.engine.detectors import causes
from stream_processors.engine.detectors.base import (
    DEVICE_STRAGGLER,
    LATE_CALLS,
    STRAGGLER,
    Finding,
    Verdict,
    View,
)
from stream_processors.engine.detectors.straggler import attribution
from stream_processors.engine.detectors.straggler.evidence import MIN_STEPS, Comparison, compare
from stream_processors.engine.steps.baseline import BASELINE_STEPS
from stream_processors.engine.support.arrays import median, or_zero, widen, without
from stream_processors.engine.support.state_codec import Saved, no_values

# The keys of the comparisons: by own time, and by `attribution.indirect_signal`.
_DIRECT, _INDIRECT = True, False


class _State(Saved):
    # By rank: when it began to look slow, or NaN; and whether its own time showed that.
    since: Array = msgspec.field(default_factory=no_values)
    direct: Array = msgspec.field(default_factory=lambda: no_values(bool))
    # By rank: its first excess on the indirect signal, as a share of a step.
    usual_ratio: Array = msgspec.field(default_factory=no_values)
    # By rank: how late its node seemed at first. Used for enqueue times if the clock's error is unknown.
    node_lateness: Array = msgspec.field(default_factory=no_values)


class StragglerDetector:
    """Finds stragglers. All slow ranks on one node share one incident."""

    name = STRAGGLER

    def __init__(self) -> None:
        self.state = _State()

    def evaluate(self, view: View) -> Verdict | None:
        steps, topology, state = view.job.steps, view.topology, self.state
        if view.replaced:
            state.since[:] = np.nan
        if not view.baseline.steps:
            state.usual_ratio[:] = state.node_lateness[:] = np.nan
        if not steps.window.fresh or len(steps.window) < MIN_STEPS or not steps.roles.peer_sets:
            return None
        ranks = len(topology)
        state.since, state.usual_ratio = widen(state.since, ranks), widen(state.usual_ratio, ranks)
        state.direct = widen(state.direct, ranks, False)
        if len(steps.roles.role) < ranks:
            return None

        comparisons = self._compare(view)
        blamed = self._blame(view, comparisons)
        if steps.timing == Timing.TIMING_ENQUEUE:
            view.late_hosts = np.flatnonzero(comparisons[_INDIRECT].slow & ~blamed)
        recent = np.full(ranks, np.nan)
        for direct, comparison in comparisons.items():
            recent = np.where(
                (state.direct == direct) | (len(comparisons) == 1), comparison.recent_ratio, recent
            )
        reported = np.zeros(ranks, bool)
        reported[
            topology.indexes([rank for culprits in view.open_subjects.values() for rank in culprits])
        ] = True
        least = view.thresholds.straggler_excess_ratio
        cleared = ~blamed & (recent < np.where(reported, least / 2, least))
        state.since[cleared] = np.nan
        suspect = np.isfinite(state.since) & np.isfinite(recent)
        view.suspects = np.flatnonzero(suspect)
        weak = np.any([comparison.has_weak_evidence for comparison in comparisons.values()], axis=0)
        view.needs_evaluation |= bool(((weak | suspect) & ~reported).any())

        # The decision. A new culprit must have been blamed for long enough. An old one stays until cleared.
        window = steps.window
        lasted = window.end - state.since >= view.thresholds.straggler_persist_s
        culprits = np.flatnonzero((blamed & lasted) | (reported & suspect))
        verdict = Verdict()
        if len(culprits):
            # Device times can tell a slow host from a slow GPU, so their verdict replaces this one.
            timed = view.culprits_of(DEVICE_STRAGGLER)
            verdict.superseded = {
                subject for subject, numbers in view.open_subjects.items() if timed >= set(numbers)
            }
            culprits = without(culprits, topology.indexes([*timed, *view.culprits_of(LATE_CALLS)]))
            verdict.findings = [
                self._describe(view, comparisons, each) for each in topology.by_node(culprits)
            ]
        for subject, numbers in view.open_subjects.items():
            indexes = topology.indexes(numbers)
            # The faster rank of a pair has no healthy peer to compare with. It counts as healthy.
            seen = np.isfinite(window["outside"][-1, indexes])
            if np.all(np.isnan(state.since[indexes]) & seen):
                verdict.cleared.add(subject)
        return verdict

    def _compare(self, view: View) -> dict[bool, Comparison]:
        """Compare own times and the indirect signal, where each is available."""
        steps, state = view.job.steps, self.state
        window, peer_sets = steps.window, steps.roles.peer_sets
        comparisons = {}
        if steps.timing != Timing.TIMING_ENQUEUE:
            comparisons[_DIRECT] = compare(window["own"], peer_sets, view.thresholds)
        signal = attribution.indirect_signal(view)
        if signal is None:
            return comparisons
        if not comparisons and np.isnan(view.job.clocks.error).any():
            signal = signal - self._node_lateness(view, signal)
        unknown = np.isnan(state.usual_ratio) & np.isfinite(signal[-1])
        learning = unknown.any() and len(window) >= BASELINE_STEPS
        least = view.thresholds.straggler_excess_ratio
        risen = window.step_time(MIN_STEPS) / view.baseline.usual_s - 1 >= least / 2
        blamed_indirectly = np.any(np.isfinite(state.since) & ~state.direct)
        if not comparisons or learning or blamed_indirectly or risen:
            comparisons[_INDIRECT] = indirect = compare(signal, peer_sets, view.thresholds)
            ratio = or_zero(median(indirect.excess) / window.step_time())
            if learning:
                state.usual_ratio[unknown] = ratio[unknown]
            # If a rank was slow at first and has recovered, its current excess becomes its baseline.
            recovered = ratio < state.usual_ratio - least
            state.usual_ratio[recovered] = ratio[recovered]
        return comparisons

    def _node_lateness(self, view: View, signal: Array) -> Array:
        """Return the part of each rank's lateness that may be its node's clock: NaN until that is known."""
        state, window, node = self.state, view.window, view.topology.node
        state.node_lateness = widen(state.node_lateness, len(node))
        if len(window) >= BASELINE_STEPS and np.isnan(state.node_lateness).any():
            level = median(signal - window["length"][:, None])
            for number in np.unique(node[np.isnan(state.node_lateness)]):
                state.node_lateness[node == number] = median(level[node == number], lower=True)
        return state.node_lateness

    def _blame(self, view: View, comparisons: dict[bool, Comparison]) -> Array:
        state, window = self.state, view.window
        blamed = np.zeros(len(state.since), bool)
        for direct, comparison in comparisons.items():
            if not direct and np.any(np.isfinite(state.since) & state.direct):
                break
            for rank in np.flatnonzero(comparison.slow).tolist():
                steps = int(comparison.steps[rank])
                if direct:
                    blamed[rank] = attribution.is_culprit_by_own_time(view, comparison, rank, steps)
                else:
                    rule = (
                        attribution.is_culprit_by_change
                        if _DIRECT in comparisons
                        else attribution.is_culprit_by_lateness
                    )
                    blamed[rank] = rule(view, comparison, rank, steps, state.usual_ratio[rank])
                if blamed[rank]:
                    state.direct[rank] = direct
                    state.since[rank] = np.fmin(state.since[rank], window["start"][-steps])
        return blamed

    def _describe(self, view: View, comparisons: dict[bool, Comparison], ranks: Array) -> Finding:
        job = view.job
        topology, roles, window = job.topology, job.steps.roles, job.steps.window
        started = float(self.state.since[ranks].min())
        steps = max(int(window.since(self.state.since[ranks].max()).sum()), MIN_STEPS)
        direct = bool(self.state.direct[ranks].any()) if len(comparisons) > 1 else _DIRECT in comparisons
        figures = attribution.measure(view, comparisons[direct], ranks, started, steps, direct=direct)
        peers = without(roles.peers(ranks), view.suspects)
        explanation = causes.explain(job, ranks, peers, figures.excess / figures.step)
        numbers, nodes = topology.numbers(ranks), topology.node_names(ranks)
        who, their = ranks_on(numbers, nodes), verb(numbers, "its", "their")
        excess_ratio = figures.excess / max(figures.reference, 1e-9)
        slowdown = figures.delay / (figures.step - figures.delay)

        enqueued = job.steps.timing == Timing.TIMING_ENQUEUE
        if enqueued:
            queues = verb(numbers, "queues", "queue")
            summary = f"{who} {queues} {their} collectives {duration(figures.excess)} after {their} peers"
            summary += f" in each {duration(figures.step)} step"
        else:
            works = verb(numbers, "works", "work")
            summary = f"{who} {works} {percent(excess_ratio)} longer per step than {their} peers"
        slower = f"{'up to ' * figures.at_most}{percent(slowdown)} slower"
        summary += f"; the job runs {slower}." if np.isfinite(slowdown) else "."
        return Finding(
            subject=nodes[0],
            kind=Kind.STRAGGLER,
            cause=explanation.cause,
            started=started,
            ranks=numbers,
            nodes=nodes,
            victims=topology.numbers(without(np.append(peers, roles.in_pipelines_of(ranks)), view.suspects)),
            summary=summary,
            cost=figures.delay / figures.step if np.isfinite(figures.delay) else None,
            evidence={
                "excess_ratio": excess_ratio,
                "excess_s": figures.excess,
                "step_time_s": figures.step,
                "steps": steps,
                "peers": len(peers),
                "peer_rank": topology.middle(peers),
                "clock_error_s": job.clock_error(np.append(peers, ranks)),
                **explanation.evidence,
            },
            advice=explanation.advice or causes.unexplained_advice(numbers, nodes, host_only=enqueued),
        )
