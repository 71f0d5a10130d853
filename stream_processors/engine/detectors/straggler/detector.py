"""Reports ranks that are slower than their peers, in all steps or in many, while others wait for them."""

import msgspec
import numpy as np

from rankwatch._internal.model.columns import Array
from rankwatch.v1.events_pb2 import Timing
from stream_processors.engine.detectors.base import (
    DEVICE_STRAGGLER,
    LATE_CALLS,
    STRAGGLER,
    Finding,
    Verdict,
    View,
)
from stream_processors.engine.detectors.straggler import attribution, intermittent, wander
from stream_processors.engine.detectors.straggler.evidence import MIN_STEPS, Comparison, compare
from stream_processors.engine.detectors.straggler.history import History
from stream_processors.engine.detectors.straggler.wording import describe
from stream_processors.engine.steps.baseline import BASELINE_STEPS
from stream_processors.engine.support.arrays import median, median_of_all, or_zero, widen, without
from stream_processors.engine.support.state_codec import Saved, no_values

# The keys of the comparisons: by own time, and by `attribution.indirect_signal`.
_DIRECT, _INDIRECT = True, False
# The steps in which a rank is slow must be longer than its other steps by this share of its excess.
_PASSED_ON_RATIO = 0.25
# One or two slow GPUs say little about the others on their node.
_MIN_RANKS_OF_SLOW_NODE = 3


class _State(Saved):
    # By rank: when it began to look slow, or NaN; and whether its own time showed that.
    since: Array = msgspec.field(default_factory=no_values)
    direct: Array = msgspec.field(default_factory=lambda: no_values(bool))
    # By rank: its first excess on the indirect signal, as a share of a step.
    usual_ratio: Array = msgspec.field(default_factory=no_values)
    # By rank: how late its node seemed at first. Used for enqueue times if the clock's error is unknown.
    node_lateness: Array = msgspec.field(default_factory=no_values)
    # By rank: it is slow in only some of its steps.
    intermittent: Array = msgspec.field(default_factory=lambda: no_values(bool))
    history: History = msgspec.field(default_factory=History)


class StragglerDetector:
    """Finds stragglers. All slow ranks on one node share one incident."""

    name = STRAGGLER

    def __init__(self) -> None:
        self.state = _State()

    def evaluate(self, view: View) -> Verdict | None:
        steps, topology, state = view.job.steps, view.topology, self.state
        if view.replaced:
            state.since[:], state.intermittent[:], state.history = np.nan, False, History()
        if not view.baseline.steps:
            state.usual_ratio[:] = state.node_lateness[:] = np.nan
        if not steps.window.fresh or len(steps.window) < MIN_STEPS or not steps.roles.peer_sets:
            return None
        ranks = len(topology)
        state.since, state.usual_ratio = widen(state.since, ranks), widen(state.usual_ratio, ranks)
        state.direct = widen(state.direct, ranks, False)
        state.intermittent = widen(state.intermittent, ranks, False)
        if len(steps.roles.role) < ranks:
            return None

        if state.history.timing != steps.timing:
            state.history = History(timing=steps.timing)
        comparisons = self._compare(view, state.history.advance(steps.window.fresh, ranks))
        blamed = self._blame(view, comparisons) | self._blame_intermittent(view, comparisons)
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

    def _compare(self, view: View, past: wander.Past) -> dict[bool, Comparison]:
        """Compare own times and the indirect signal, where each is available."""
        steps, state = view.job.steps, self.state
        window, peer_sets = steps.window, steps.roles.peer_sets
        comparisons = {}
        if steps.timing != Timing.TIMING_ENQUEUE:
            comparisons[_DIRECT] = compare(window["own"], peer_sets, view.thresholds, past)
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
            comparisons[_INDIRECT] = indirect = compare(
                signal, peer_sets, view.thresholds, None if comparisons else past
            )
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
            slow = comparison.slow | self._on_slow_nodes(view, comparison)
            if not direct and view.job.steps.knows_waits and (own := comparisons.get(_DIRECT)):
                # The indirect signal magnifies the slowest rank's noise. If own time sees it, that decides.
                slow &= own.slow | ~(own.recent_ratio >= view.thresholds.straggler_excess_ratio / 2)
            for rank in np.flatnonzero(slow).tolist():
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

    def _on_slow_nodes(self, view: View, comparison: Comparison) -> Array:
        """Tell which ranks look slow on a node that has many slow ranks. Wander is not likely there."""
        if not comparison.looks_slow.any():
            return comparison.looks_slow
        node = view.topology.node
        slow = np.bincount(node, comparison.slow | np.isfinite(self.state.since))
        is_slow_node = slow >= np.maximum(np.bincount(node) / 2, _MIN_RANKS_OF_SLOW_NODE)
        return np.asarray(comparison.looks_slow & is_slow_node[node])

    def _blame_intermittent(self, view: View, comparisons: dict[bool, Comparison]) -> Array:
        """Apply the usual rules to only the slow steps of each rank that is often slow."""
        state, thresholds = self.state, view.thresholds
        direct = _DIRECT in comparisons
        comparison, least = comparisons[direct], thresholds.straggler_excess_ratio
        candidates = np.flatnonzero(state.intermittent)
        if state.history.add_blocks(comparison, least):
            often = intermittent.turn_slow_often(state.history.onsets, view.roles.peer_sets, thresholds)
            candidates = np.union1d(candidates, often)
        for rank in candidates.tolist():
            slow, named = (
                intermittent.slow_steps(comparison, np.array([rank]), least),
                state.intermittent[rank],
            )
            state.intermittent[rank] = intermittent.is_frequent(slow, thresholds, named=named) and (
                named or _is_culprit_in(view, comparison, rank, slow, direct=direct)
            )
            if state.intermittent[rank]:
                state.direct[rank] = direct
                state.since[rank] = np.fmin(state.since[rank], view.window["start"][slow.argmax()])
        return state.intermittent

    def _describe(self, view: View, comparisons: dict[bool, Comparison], ranks: Array) -> Finding:
        state = self.state
        direct = bool(state.direct[ranks].any()) if len(comparisons) > 1 else _DIRECT in comparisons
        is_intermittent = bool(state.intermittent[ranks].all())
        since = state.since[ranks]
        return describe(
            view, comparisons[direct], ranks, since, direct=direct, is_intermittent=is_intermittent
        )


def _is_culprit_in(view: View, comparison: Comparison, rank: int, slow: Array, *, direct: bool) -> bool:
    usual_ratio = median_of_all(comparison.excess[~slow, rank] / view.window["length"][~slow])
    view, comparison, steps = view.of_steps(slow), comparison.of_steps(slow), int(slow.sum())
    rise = view.window.step_time() - view.baseline.usual_s
    if rise < _PASSED_ON_RATIO * median_of_all(comparison.excess[:, rank]):
        return False
    if direct:
        return attribution.is_culprit_by_own_time(view, comparison, rank, steps)
    return attribution.is_culprit_by_lateness(view, comparison, rank, steps, usual_ratio)
