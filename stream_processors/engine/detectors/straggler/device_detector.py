"""Reports slow ranks by their device times, in a job whose steps come from enqueue times."""

from dataclasses import replace

import msgspec
import numpy as np

from rankwatch._internal.formatting import percent, ranks_on, verb
from rankwatch._internal.model.columns import Array
from rankwatch.anomalies import Kind
from stream_processors.engine.detectors import causes
from stream_processors.engine.detectors.base import (
    DEVICE_STRAGGLER,
    LATE_CALLS,
    STRAGGLER,
    Finding,
    Verdict,
    View,
)
from stream_processors.engine.detectors.held_findings import Held, hold, verdict_on
from stream_processors.engine.detectors.straggler import attribution
from stream_processors.engine.detectors.straggler.evidence import MIN_STEPS, Comparison, compare
from stream_processors.engine.steps.step_window import StepWindow
from stream_processors.engine.support.arrays import median, median_of_all, widen, without
from stream_processors.engine.support.state_codec import Saved, no_values

# It takes this many timed steps to learn a rank's baseline, or to clear the rank.
_ENOUGH_STEPS = 8
# Overlap hides up to two thirds of a delay from the durations, so a cost may be this many times the excess.
_MAX_HIDDEN = 4.0
# Blame a rank only if the wait that it or its pipeline causes is at least this share of its excess.
_WAITED_FOR_RATIO = 0.35
# A rank that itself waits for over this share of its excess is a victim. So is one whose excess is under this
# share of the largest.
_VICTIM_RATIO = 0.5
# A host that is late by this share of the delay is the cause. Just reading the loss gives about a third.
_LATE_HOST_RATIO = 0.6


class _State(Saved):
    # By rank: when it began to look slow, or NaN.
    since: Array = msgspec.field(default_factory=no_values)
    # By rank: its own time and its excess, as shares of a step, when the job ran at its usual speed.
    usual_own: Array = msgspec.field(default_factory=no_values)
    usual_excess: Array = msgspec.field(default_factory=no_values)
    held: Held = msgspec.field(default_factory=dict)


class DeviceStragglerDetector:
    """All slow ranks on one node share one incident. It stays open after the device-timing window ends."""

    name = DEVICE_STRAGGLER

    def __init__(self) -> None:
        self.state = _State()

    def evaluate(self, view: View) -> Verdict | None:
        """Evaluate the newly timed steps, and repeat the findings of earlier windows that still hold."""
        state, timed_steps = self.state, view.job.device_window
        if not (timed_steps or len(state.since)):
            return None
        ranks = len(view.topology)
        state.since, state.usual_own, state.usual_excess = (
            widen(values, ranks) for values in (state.since, state.usual_own, state.usual_excess)
        )
        if not view.baseline.steps:
            state.usual_own[:] = state.usual_excess[:] = np.nan
        if view.replaced or not view.job.has_device_times:
            state.since[:] = np.nan
        roles = view.roles
        if (
            timed_steps
            and len(timed_steps) >= MIN_STEPS
            and timed_steps["own"].shape[1] == len(roles.role) == ranks
        ):
            self._decide(view, timed_steps)
        view.suspects = np.union1d(view.suspects, np.flatnonzero(np.isfinite(state.since)))
        view.needs_evaluation |= bool(np.isfinite(state.since).any()) and not view.open_subjects
        return verdict_on(state.held, view)

    def _decide(self, view: View, timed_steps: StepWindow) -> None:
        state, topology, roles = self.state, view.topology, view.roles
        least = view.thresholds.straggler_excess_ratio
        rise = timed_steps.step_time(MIN_STEPS) - view.baseline.usual_s
        risen = rise >= least / 2 * view.baseline.usual_s
        own, peer_sets, lone = timed_steps["own"].astype(float), roles.peer_sets, roles.lone_stages()
        if len(lone) > 1:
            # Stages do different work, so each is compared with the others by how it has changed.
            own[:, lone] -= timed_steps["length"][:, None] * (
                state.usual_own[lone] - median_of_all(state.usual_own[lone])
            )
            peer_sets = (*peer_sets, lone[None])
        # If the steps have also become longer, half of the usual threshold is enough.
        thresholds = replace(view.thresholds, straggler_excess_ratio=least / 2) if risen else view.thresholds
        comparison = compare(own, peer_sets, thresholds)
        if not risen and len(timed_steps) >= _ENOUGH_STEPS:
            self._learn(timed_steps, comparison)

        blamed = np.zeros(len(topology), bool)
        excess = np.full(len(topology), np.nan)
        for rank in np.flatnonzero(comparison.slow).tolist():
            steps = int(comparison.steps[rank])
            excess[rank] = median_of_all(comparison.excess[-steps:, rank])
            rule = self._stage_has_changed if rank in lone else self._holds_others_up
            blamed[rank] = rule(view, timed_steps, comparison, rank, rise if risen else np.nan)
        blamed &= excess >= _VICTIM_RATIO * excess[blamed].max(initial=0)
        state.since[blamed] = np.fmin(
            state.since, timed_steps["start"][-np.minimum(comparison.steps, len(timed_steps))]
        )[blamed]
        state.since[~blamed & ~(comparison.recent_ratio >= least)] = np.nan

        if len(timed_steps) >= _ENOUGH_STEPS:
            for subject, entry in list(state.held.items()):
                ratios = comparison.recent_ratio[topology.indexes(entry.finding.ranks)]
                if np.all(ratios < min(least, float(entry.finding.evidence["excess_ratio"] or 0)) / 2):
                    del state.held[subject]
        lasted = timed_steps.end - state.since >= view.thresholds.straggler_persist_s
        for ranks in topology.by_node(np.flatnonzero(blamed & lasted)):
            self._hold_finding(view, timed_steps, comparison, ranks)

    def _learn(self, timed_steps: StepWindow, comparison: Comparison) -> None:
        state = self.state
        for usual, values in ((state.usual_own, timed_steps["own"]), (state.usual_excess, comparison.excess)):
            if (unknown := np.isnan(usual)).any():
                usual[unknown] = median(values[:, unknown] / timed_steps["length"][:, None])

    def _holds_others_up(
        self, view: View, timed_steps: StepWindow, comparison: Comparison, rank: int, rise: float
    ) -> bool:
        steps = int(comparison.steps[rank])
        excess, reference = (
            median_of_all(v[-steps:, rank]) for v in (comparison.excess, comparison.peer_median)
        )
        roles = view.roles
        peers = roles.peers(np.array([rank]))
        if excess < view.thresholds.straggler_excess_ratio * reference:
            grown = excess - self.state.usual_excess[rank] * timed_steps.step_time(steps)
            if not _MAX_HIDDEN * grown >= rise:
                return False
        # A rank is also a victim if its overlapped transfers take longer than those of its peers.
        slower_link = median_of_all(timed_steps["overlapped_transfer"][-steps:, rank]) - median_of_all(
            timed_steps["overlapped_transfer"][-steps:, peers]
        )
        # The peers of a first stage wait in sends and receives, so only a later stage looks late.
        late = median(timed_steps["late"][-steps:, roles.pipeline == roles.pipeline[rank]])
        least_wait = _WAITED_FOR_RATIO * excess
        if roles.stages:
            # A stage with time to spare passes on only a part of its excess.
            least_wait = min(least_wait, attribution.MIN_WAIT_RATIO * timed_steps.step_time(steps))
        return bool(
            np.fmax.reduce(late) >= least_wait
            and max(median_of_all(timed_steps["waited"][-steps:, rank]), slower_link) < _VICTIM_RATIO * excess
        )

    def _stage_has_changed(
        self, view: View, timed_steps: StepWindow, comparison: Comparison, rank: int, rise: float
    ) -> bool:
        steps = int(comparison.steps[rank])
        grown = (
            median_of_all(timed_steps["own"][-steps:, rank])
            - self.state.usual_own[rank] * view.baseline.usual_s
        )
        return bool(min(grown, median_of_all(comparison.excess[-steps:, rank])) >= rise / 2)

    def _hold_finding(
        self, view: View, timed_steps: StepWindow, comparison: Comparison, ranks: Array
    ) -> None:
        job, state = view.job, self.state
        topology, roles = job.topology, job.steps.roles
        started = float(state.since[ranks].min())
        steps = max(int(timed_steps.since(state.since[ranks].max()).sum()), MIN_STEPS)
        step = timed_steps.step_time(steps)
        excess, reference = (
            median_of_all(v[-steps:, ranks]) for v in (comparison.excess, comparison.peer_median)
        )
        rise = step - view.baseline.usual_s
        # A step that has not risen means that the fault is older than the baseline.
        rise = min(rise, _MAX_HIDDEN * excess) if rise >= excess / _MAX_HIDDEN else np.nan
        delay = min(rise if rise > 0 else excess, 0.9 * step)
        if rise > 0:
            reference = min(reference, step - delay)
            excess = max(delay, min(excess, 2 * delay) if roles.stages else 0)

        numbers, nodes = topology.numbers(ranks), topology.node_names(ranks)
        suspects = np.flatnonzero(np.isfinite(state.since))
        peers = without(roles.peers(ranks) if len(roles.peers(ranks)) else roles.lone_stages(), suspects)
        host_late = median_of_all(timed_steps["host_late"][-steps:, ranks])
        if host_late < _LATE_HOST_RATIO * delay:
            explanation = causes.explain_gpu(job, ranks, peers)
        elif nodes[0] not in state.held and any(
            nodes[0] in view.open_subjects_of(n) for n in (STRAGGLER, LATE_CALLS)
        ):
            # Another detector has named this node by host times, and will also see it recover.
            return
        else:
            explanation = causes.explain(job, ranks, peers, excess / step)
        works = verb(numbers, "works", "work")
        than = f"{verb(numbers, 'its', 'their')} peers" if len(roles.peers(ranks)) else "before"
        finding = Finding(
            subject=nodes[0],
            kind=Kind.STRAGGLER,
            cause=explanation.cause,
            started=started,
            ranks=numbers,
            nodes=nodes,
            victims=topology.numbers(without(np.append(peers, roles.in_pipelines_of(ranks)), suspects)),
            summary=(
                f"{ranks_on(numbers, nodes)} {works} {percent(excess / reference)} longer "
                f"per step than {than}; the job runs {'' if rise > 0 else 'about '}"
                f"{percent(delay / (step - delay))} slower."
            ),
            cost=delay / step,
            evidence={
                "timing": job.timing,
                "excess_ratio": excess / reference,
                "excess_s": excess,
                "host_lateness_s": host_late,
                "step_time_s": step,
                "steps": steps,
                "peers": len(peers),
                "peer_rank": topology.middle(peers),
                **explanation.evidence,
            },
            advice=explanation.advice or causes.unexplained_advice(numbers, nodes, host_only=host_late > 0),
        )
        hold(state.held, finding, view.now, step, rise)
