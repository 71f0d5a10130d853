"""Reports a rank if some of its host's calls became late when the steps became longer.

It covers the cases in which the mean lateness at collectives cannot show a slow host:
- inside CUDA graphs;
- in a pipeline stage with only one rank;
- in a last stage, which is late whichever stage is slow;
- where hosts wait for their GPUs in mid-step.
"""

from collections import defaultdict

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
from stream_processors.engine.detectors.held_findings import Held, hold, verdict_on
from stream_processors.engine.detectors.straggler.evidence import MIN_STEPS, compare
from stream_processors.engine.detectors.straggler.handed_down import USUAL_LATENESS_RATIO, is_own_lateness
from stream_processors.engine.steps import call_pairing
from stream_processors.engine.support.arrays import distinct, median, median_of_all, without
from stream_processors.engine.support.state_codec import Saved

# A host must have become late by this share of the rise in step time.
_EXPLAINS_RATIO = 0.6
# A first or last stage often reads a result in mid-step, and is late after that whichever stage is slow. So
# only this share of its calls, the least late ones, is used.
_EARLIEST_CALLS = 0.1


class _State(Saved):
    held: Held = msgspec.field(default_factory=dict)


class LateCallsDetector:
    """All ranks with late hosts on one node share one incident."""

    name = LATE_CALLS

    def __init__(self) -> None:
        self.state = _State()

    def evaluate(self, view: View) -> Verdict | None:
        steps, usual, state = view.job.steps, view.baseline.usual_s, self.state
        if not (steps.timing == Timing.TIMING_ENQUEUE or state.held or view.open_subjects):
            return None
        window = steps.window
        rise = window.step_time(MIN_STEPS) - usual
        risen = window.fresh and rise >= view.thresholds.straggler_excess_ratio * usual
        if risen and steps.timing == Timing.TIMING_ENQUEUE and view.has_steady_steps():
            view.needs_evaluation |= not state.held
            # The kept calls may reach further back than the step window, but they restart when the cuts move.
            longer_s = usual + rise / 2
            change = steps.calls.change(longer_s, MIN_STEPS) if steps.calls else None
            change = change or call_pairing.find_change(
                window["start"], window["length"], longer_s, MIN_STEPS
            )
            if change and view.now - change.onset >= view.thresholds.straggler_persist_s:
                self._find_late_hosts(view, change)
        # Device times can tell a slow host from a slow GPU, so their verdict replaces this one.
        superseded = set(view.open_subjects_of(DEVICE_STRAGGLER)) & {*state.held, *view.open_subjects}
        for subject in superseded:
            state.held.pop(subject, None)
        verdict = verdict_on(state.held, view)
        if verdict:
            verdict.superseded = superseded
        return verdict

    def _find_late_hosts(self, view: View, change: call_pairing.StepTimeChange) -> None:
        topology, rise = view.topology, change.after_s - change.before_s
        if rise < view.thresholds.straggler_excess_ratio * change.before_s:
            return
        if view.job.replays_graphs:
            late = _late_launches(view, change)
        else:
            late = np.fmax(_late_messages(view, change), _late_after_collectives(view, change))
        # Another detector has named the suspects, or is about to.
        named = np.append(view.suspects, topology.indexes(list(view.culprits_of(STRAGGLER))))
        culprits = without(np.flatnonzero(late >= _EXPLAINS_RATIO * rise), named)
        if view.roles.stages:
            late[named] = np.inf
            culprits = culprits[np.array([is_own_lateness(view, rank, late) for rank in culprits], bool)]
        for ranks in topology.by_node(culprits):
            others = without(np.flatnonzero(view.job.live), culprits)
            finding = _describe(view, ranks, others, median_of_all(late[ranks]), change)
            hold(self.state.held, finding, view.now, change.after_s, rise)


def _late_launches(view: View, change: call_pairing.StepTimeChange) -> Array:
    """Return by rank how much later its graph launches have become, relative to the other ranks."""
    late = np.full(len(view.topology), np.nan)
    if not view.job.steps.calls:
        return late
    launches = view.job.steps.calls.launches(view.topology.memberships)
    reference = max(launches.values(), key=len)
    for rank, times in launches.items():
        if found := call_pairing.lateness(times, reference, change):
            late[rank] = median_of_all(found[1]) - median_of_all(found[0])
    return np.asarray(late - median(late, lower=True))


def _late_messages(view: View, change: call_pairing.StepTimeChange) -> Array:
    """Return how much later each undecided rank's messages have become: the least over its partners."""
    topology, roles = view.topology, view.roles
    pairs: dict[int, dict[int, list[tuple[Array, Array]]]] = defaultdict(lambda: defaultdict(list))
    late = np.full(len(topology), np.nan)
    if not view.job.steps.calls:
        return late
    # The probe does not see the gradients' all-reduce where a pipeline's schedule drives DDP itself.
    outside = view.window["outside"][-MIN_STEPS:]
    uncompared = [stage for stage in roles.stages if len(stage) == 1 or np.isnan(outside[:, stage]).all()]
    uncertain = distinct(np.concatenate([view.late_hosts, *uncompared]))
    if not len(uncertain):
        return late
    ranks = roles.in_pipelines_of(uncertain)
    for sender, receiver, sends, receives in view.job.steps.calls.messages(topology.memberships, ranks):
        if found := call_pairing.lateness(sends, receives, change):
            pairs[sender][receiver].append(found)
            pairs[receiver][sender].append((-found[0], -found[1]))
    for rank in uncertain.tolist():
        if rank in pairs:
            share = 0.5 if len(pairs[rank]) > 1 else _EARLIEST_CALLS
            late[rank] = min(
                np.quantile(after, share) - np.quantile(before, share)
                for directions in pairs[rank].values()
                for before, after in directions
            )
    return late


def _late_after_collectives(view: View, change: call_pairing.StepTimeChange) -> Array:
    """Return by rank the rise in its gained lateness, where no member of its groups can be the cause."""
    topology, window = view.topology, view.window
    roles, memberships = view.roles, topology.memberships
    late = np.full(len(topology), np.nan)
    after = window.since(change.onset)
    before = window.since(change.start) & ~after
    has_every_rank = window["gained"].shape[1] == len(roles.role) == len(topology)
    if min(after.sum(), before.sum()) < MIN_STEPS or not has_every_rank:
        return late
    comparison = compare(window["length"][:, None] + window["gained"], roles.peer_sets, view.thresholds)
    usual = median(comparison.excess[before])
    usually_late = median((window["outside"] - window["length"][:, None])[before])
    slow = comparison.slow & (np.maximum(usual, usually_late) < USUAL_LATENESS_RATIO * change.before_s)
    # If a whole group is late, or has unmeasured ranks, it may be waiting for any of its GPUs.
    seen = np.bincount(memberships.channel, minlength=len(memberships.channels))
    others = np.bincount(memberships.channel, ~slow[memberships.rank], len(memberships.channels))
    ambiguous = (memberships.channel_size > 1) & ((others == 0) | (seen < memberships.channel_size))
    slow[memberships.rank[ambiguous[memberships.channel]]] = False
    late[slow] = (median(comparison.excess[after]) - np.maximum(usual, 0))[slow]
    return late


def _describe(
    view: View, ranks: Array, others: Array, late_s: float, change: call_pairing.StepTimeChange
) -> Finding:
    topology = view.topology
    numbers, nodes = topology.numbers(ranks), topology.node_names(ranks)
    explanation = causes.explain(view.job, ranks, others, late_s / change.after_s)
    their = verb(numbers, "its", "their")
    if view.job.replays_graphs:
        what = f"{verb(numbers, 'launches', 'launch')} {their} graphs"
    else:
        what = f"{verb(numbers, 'queues', 'queue')} some of {their} calls"
    return Finding(
        subject=nodes[0],
        kind=Kind.STRAGGLER,
        cause=explanation.cause,
        started=change.onset,
        ranks=numbers,
        nodes=nodes,
        victims=topology.numbers(others),
        summary=(
            f"{ranks_on(numbers, nodes)} {what} {duration(late_s)} later than before in each "
            f"{duration(change.after_s)} step; the job runs "
            f"{percent(change.after_s / change.before_s - 1)} slower."
        ),
        cost=1 - change.before_s / change.after_s,
        evidence={
            "excess_ratio": late_s / change.before_s,
            "excess_s": late_s,
            "step_time_s": change.after_s,
            "steps": change.steps,
            "peer_rank": topology.middle(others),
            **explanation.evidence,
        },
        advice=explanation.advice or causes.unexplained_advice(numbers, nodes, host_only=True),
    )
