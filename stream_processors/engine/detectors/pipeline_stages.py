"""Finds pipeline stages that work longer than the other stages, which makes all of them wait."""

import msgspec
import numpy as np

from rankwatch._internal.formatting import percent, ranks_on, verb
from rankwatch._internal.model.columns import Array
from rankwatch.anomalies import Cause, Kind
from stream_processors.engine.detectors import causes
from stream_processors.engine.detectors.base import Finding, Verdict, View
from stream_processors.engine.detectors.straggler.evidence import MIN_STEPS, compare
from stream_processors.engine.steps.baseline import BASELINE_STEPS, RECENT_STEPS
from stream_processors.engine.support.arrays import mean, median, median_of_all
from stream_processors.engine.support.state_codec import Saved

# Inner stages usually have the same number of layers, so this share of the usual threshold applies to them.
_INNER_STAGE_RATIO = 0.5
# A straggler may explain a stage's excess if its own excess is at least this share of it.
_STRAGGLER_SHARE = 0.75


class _State(Saved):
    # By each stage's lowest rank: its own time over the median stage's when first seen, and when it
    # began to look heavy.
    usual: dict[str, float] = msgspec.field(default_factory=dict)
    since: dict[str, float] = msgspec.field(default_factory=dict)


class StageDetector:
    """A heavy stage is an imbalance. One with no replica to compare with may be a straggler instead."""

    name = "stages"

    def __init__(self) -> None:
        self.state = _State()

    def evaluate(self, view: View) -> Verdict | None:
        steps, state, thresholds = view.job.steps, self.state, view.thresholds
        window, stages = steps.window, steps.roles.stages
        if not view.baseline.steps:
            state.usual.clear()
            state.since.clear()
        if not window.fresh or len(window) < BASELINE_STEPS or len(stages) < 2 or steps.basis == "slices":
            return None
        # If there are more stages than any pipeline has ranks, replicas were not recognised.
        if len(stages) > np.bincount(steps.roles.pipeline).max():
            return None
        own = np.stack([median(window["own"].take(ranks, 1), 1) for ranks in stages], axis=1)
        relative = own / np.maximum(median(own, 1, lower=True)[:, None], 1e-9)
        ratio, lately = median(relative[-RECENT_STEPS:]), median(relative[-BASELINE_STEPS:])
        subjects = [str(view.topology.rank[ranks[0]]) for ranks in stages]
        for subject, value in zip(subjects, ratio.tolist(), strict=True):
            if value > 0 and value < 0.9 * state.usual.get(subject, np.inf):
                state.usual[subject] = value
        lone_stages = [self._has_no_replica(view, ranks) for ranks in stages]
        change = None
        if any(lone_stages):
            usual = np.array([state.usual.get(subject, np.nan) for subject in subjects])
            change = compare(own / usual, (np.arange(len(stages))[None],), thresholds)

        verdict = Verdict()
        for stage, (subject, lone) in enumerate(zip(subjects, lone_stages, strict=True)):
            held = subject in view.open_subjects
            slack = 0.5 if held else 1.0
            inner = lone and 0 < stage < len(stages) - 1 and len(stages) == view.job.size
            changed, back = False, BASELINE_STEPS
            if lone and change:
                view.needs_evaluation |= bool(change.has_weak_evidence[stage]) and not held
                changed = change.recent_ratio[stage] >= slack * thresholds.straggler_excess_ratio
                if changed := changed and (subject in state.since or change.slow[stage]):
                    back = int(change.steps[stage])
            least = slack * thresholds.stage_excess_ratio * (_INNER_STAGE_RATIO if inner else 1)
            heavy = (
                lately[stage] > 1 + least
                and np.mean(relative[-BASELINE_STEPS:, stage] > 1 + least / 2) >= 0.8
            )
            # A stage that is not among the slowest waits for those that are.
            if not ((changed or heavy) and lately[stage] - 1 >= 0.6 * (np.nanmax(lately, initial=1) - 1) > 0):
                state.since.pop(subject, None)
                if np.isfinite(lately[stage]):
                    verdict.cleared.add(subject)
                continue
            since = state.since.setdefault(subject, float(window["start"][-back]))
            machine = bool(changed or inner)
            persist = thresholds.straggler_persist_s if machine else thresholds.slowdown_persist_s
            if held or (view.now - since >= persist and not _straggler_may_explain(view, own, stage)):
                slow_steps = own[window.since(since)]
                verdict.findings.append(_describe(view, subject, stage, slow_steps, since, machine=machine))
            else:
                view.needs_evaluation = True
        return verdict

    @staticmethod
    def _has_no_replica(view: View, ranks: Array) -> bool:
        """Tell whether a stage is one rank, or all that one machine runs."""
        node = view.topology.node
        return len(ranks) == 1 or np.array_equal(np.flatnonzero(node == node[ranks[0]]), np.sort(ranks))


def _straggler_may_explain(view: View, own: Array, stage: int) -> bool:
    """Tell whether a straggler may be the cause of a stage's excess.

    A wait that a source does not record looks like work. A straggler makes such waits as long as its excess.
    """
    if not len(view.suspects):
        return False
    steps = view.job.steps
    level, roles = median(steps.window["own"][-MIN_STEPS:]), steps.roles
    unrecorded = max(level[r] - median_of_all(level[roles.peers(np.array([r]))]) for r in view.suspects[:64])
    stage_level = median(own[-BASELINE_STEPS:])
    return bool(unrecorded >= (stage_level[stage] - median(stage_level, lower=True)) * _STRAGGLER_SHARE)


def _describe(view: View, subject: str, stage: int, own: Array, since: float, *, machine: bool) -> Finding:
    job = view.job
    topology, stages = job.topology, job.steps.roles.stages
    ranks = stages[stage]
    others = np.concatenate([other for number, other in enumerate(stages) if number != stage])
    levels = median(own)
    rest = np.delete(levels, stage)
    step = job.steps.window.step_time(len(own))
    excess = float(levels[stage] - median_of_all(rest))
    excess_ratio = excess / max(median_of_all(rest), 1e-9)
    # After fixing a machine, the next slowest stage would set the speed. Moving layers would even out all.
    cost = float(np.clip((levels[stage] - (np.nanmax(rest) if machine else mean(levels))) / step, 0, 0.99))
    cost = float(np.fmin(cost, np.maximum(view.baseline.rise(job.steps.window, len(own), since), 0) / step))
    numbers, nodes = topology.numbers(ranks), topology.node_names(ranks)
    slower = f"the job runs {percent(cost / (1 - cost))} slower."
    who = ranks_on(numbers, nodes)
    evidence = {"excess_ratio": excess_ratio, "excess_s": excess, "step_time_s": step, "steps": len(own)}
    explanation = causes.explain(job, ranks, others, excess / step)
    if machine or explanation.cause in (Cause.GPU_THERMAL, Cause.GPU_CLOCKS):
        kind, cause = Kind.STRAGGLER, explanation.cause
        works = verb(numbers, "works", "work")
        summary = f"{who} {works} {percent(excess_ratio)} longer per step than the other stages; {slower}"
        advice = explanation.advice or causes.unexplained_advice(numbers, nodes)
        evidence.update(explanation.evidence)
    else:
        kind, cause = Kind.IMBALANCE, Cause.PIPELINE_STAGE
        summary = (
            f"Pipeline stage {stage + 1} of {len(stages)} (r{who[1:]}) works {percent(excess_ratio)} "
            f"longer per step than the other stages; {slower}"
        )
        advice = (
            "Move layers off this stage, counting the embedding and the loss as layers.",
            "The stage has no replica to compare with, so a slow machine would look the same."
            if len(ranks) == 1
            else "All of its ranks are alike, so draining a machine will not help.",
        )
    return Finding(
        subject=subject,
        kind=kind,
        cause=cause,
        started=since,
        ranks=numbers,
        nodes=nodes,
        victims=topology.numbers(others),
        summary=summary,
        cost=cost,
        evidence={**evidence, "stage": stage, "stages": len(stages)},
        advice=advice,
    )
