"""Finds pipeline stages that work longer than the other stages, which makes all of them wait."""

from itertools import compress
from typing import NamedTuple

import msgspec
import numpy as np

from rankwatch._internal.formatting import percent, ranks_on, verb
from rankwatch._internal.model.columns import Array
from rankwatch.anomalies import Cause, Kind
from stream_processors.engine.detectors import causes
from stream_processors.engine.detectors.base import Finding, Verdict, View
from stream_processors.engine.detectors.straggler.evidence import MIN_STEPS, compare
from stream_processors.engine.detectors.straggler.history import History
from stream_processors.engine.steps.baseline import BASELINE_STEPS, RECENT_STEPS
from stream_processors.engine.support.arrays import mean, median, median_of_all
from stream_processors.engine.support.state_codec import Saved

# Inner stages usually have the same number of layers, so this share of the usual threshold applies to them.
_INNER_STAGE_RATIO = 0.5
# A straggler may explain a stage's excess if its own excess is at least this share of it.
_STRAGGLER_SHARE = 0.75
# Added to a stage's name, for the subject of the incident in which it has become slower.
_SLOWED = " slowed"
# What is usual follows over this many steps, which leaves time to gather the evidence for a small fault. It
# follows at once if one stage has become this much faster.
_FOLLOW_STEPS = 1000
_FASTER_STAGE_RATIO = 0.1


class _State(Saved):
    # By stage: its own time over the median stage's, when the job last ran at its usual speed.
    usual: dict[str, float] = msgspec.field(default_factory=dict)
    # By subject: when it began. A heavy stage's subject is its name, which is its lowest rank.
    since: dict[str, float] = msgspec.field(default_factory=dict)
    # By stage, in the order of these names: how its own time over `usual` has compared with the others'.
    history: History = msgspec.field(default_factory=History)
    names: list[str] = msgspec.field(default_factory=list)


class StageDetector:
    """A heavy stage is an imbalance. A stage with no replica that has become slower is a straggler.

    A stage can be both. These are two incidents, each with its own figures, so that neither changes its kind.
    """

    name = "stages"

    def __init__(self) -> None:
        self.state = _State()

    def evaluate(self, view: View) -> Verdict | None:
        steps, state = view.job.steps, self.state
        window, stages = steps.window, steps.roles.stages
        # A new baseline would include a slow stage, so what was usual is kept while there is one.
        if (view.replaced or not view.baseline.steps) and not self._has_slowed_stage():
            state.usual.clear()
            state.since.clear()
        if not window.fresh or len(window) < BASELINE_STEPS or len(stages) < 2 or steps.basis == "slices":
            return None
        # If there are more stages than any pipeline has ranks, replicas were not recognised.
        if len(stages) > np.bincount(steps.roles.pipeline).max():
            return None
        # The lower median does not move when up to half of a stage's ranks are stragglers.
        own = np.stack([median(window["own"].take(ranks, 1), 1, lower=True) for ranks in stages], axis=1)
        names = [str(view.topology.rank[ranks].min()) for ranks in stages]
        lone = np.array([_has_no_replica(view, ranks) for ranks in stages])
        for subject in state.since.keys() - {*names, *(name + _SLOWED for name in compress(names, lone))}:
            del state.since[subject]
        if state.names != names or not state.usual:
            state.history, state.names = History(), names
        before = np.array([state.usual.get(name, np.nan) for name in names])
        usual = self._learn(view, names, own)
        state.history.rescale(before / usual)

        verdict = Verdict()
        if lone.any():
            self._find_slowed(view, verdict, names, lone, own, usual)
        if self._has_slowed_stage():
            # That stage has its own incident, so only what was heavy before it counts.
            own = usual * median(own / usual, 1, lower=True)[:, None]
        self._find_heavy(view, verdict, names, lone, own)
        return verdict

    def _has_slowed_stage(self) -> bool:
        return any(subject.endswith(_SLOWED) for subject in self.state.since)

    def _learn(self, view: View, names: list[str], own: Array) -> Array:
        """Return each stage's usual time relative to the others. It is not learned while one may be slow."""
        usual, growth, least = self.state.usual, _growth(own), view.thresholds.straggler_excess_ratio
        is_calm = not (self._has_slowed_stage() or np.fmax.reduce(growth, initial=_rise(view)) >= least / 2)
        # A stage that has become faster must not make the others look slow for long.
        one_is_faster = np.any(growth <= -_FASTER_STAGE_RATIO) and np.any(growth > -least)
        ratios = median(_relative(own[-BASELINE_STEPS:] if one_is_faster else own))
        weight = 1 if one_is_faster or len(own) <= RECENT_STEPS else min(view.window.fresh / _FOLLOW_STEPS, 1)
        for name, ratio in zip(names, ratios.tolist(), strict=True):
            if ratio > 0 and (is_calm or name not in usual):
                usual[name] = weight * ratio + (1 - weight) * usual.get(name, ratio)
        return np.array([usual.get(name, np.nan) for name in names])

    def _find_slowed(
        self, view: View, verdict: Verdict, names: list[str], lone: Array, own: Array, usual: Array
    ) -> None:
        window, thresholds = view.window, view.thresholds
        past = self.state.history.advance(window.fresh, len(names))._replace(only_change=True)
        change = compare(own / usual, (np.arange(len(names))[None],), thresholds, past)
        self.state.history.add_blocks(change, thresholds.straggler_excess_ratio)
        for stage in np.flatnonzero(lone & np.isfinite(change.recent_ratio)).tolist():
            subject, steps = names[stage] + _SLOWED, int(change.steps[stage])
            held = subject in view.open_subjects
            view.needs_evaluation |= bool(change.has_weak_evidence[stage]) and not held
            least = thresholds.straggler_excess_ratio * (0.5 if held else 1)
            # If neither it nor the steps take longer than before, the other stages have become faster.
            is_new = change.slow[stage] and (_growth(own)[stage] >= 0.75 * least or _rise(view) >= least)
            goes_on = subject in self.state.since and change.recent_ratio[stage] >= least
            if not (is_new or goes_on):
                self.state.since.pop(subject, None)
                verdict.cleared.add(subject)
                continue
            since = self.state.since.setdefault(subject, float(window["start"][-steps]))
            slow = window.since(since)
            excess, before = (median_of_all(v[slow, stage]) for v in (change.excess, change.peer_median))
            excess, before = excess * usual[stage], before * usual[stage]
            if _is_due(view, subject, view.now - since >= thresholds.straggler_persist_s, excess):
                figures = _Figures(since, int(slow.sum()), excess, before, delay=excess)
                verdict.findings.append(_describe(view, subject, stage, figures, is_machine=True))

    def _find_heavy(self, view: View, verdict: Verdict, names: list[str], lone: Array, own: Array) -> None:
        window, thresholds = view.window, view.thresholds
        relative = _relative(own[-BASELINE_STEPS:]) - 1
        lately = median(relative)
        for stage in np.flatnonzero(np.isfinite(lately)).tolist():
            subject = names[stage]
            inner = bool(lone[stage]) and 0 < stage < len(names) - 1 and len(names) == view.job.size
            least = thresholds.stage_excess_ratio * (_INNER_STAGE_RATIO if inner else 1)
            least *= 0.5 if subject in view.open_subjects else 1
            heavy = lately[stage] > least and np.mean(relative[:, stage] > least / 2) >= 0.8
            if heavy and inner and subject not in self.state.since:
                # It would be named as a machine, so noise that wanders must not explain it.
                heavy = compare(own, (np.arange(len(names))[None],), thresholds).slow[stage]
            # A stage that is not among the slowest waits for those that are.
            if not (heavy and lately[stage] >= 0.6 * np.nanmax(lately)):
                self.state.since.pop(subject, None)
                verdict.cleared.add(subject)
                continue
            since = self.state.since.setdefault(subject, float(window["start"][-BASELINE_STEPS]))
            slow = window.since(since)
            levels = median(own[slow])
            rest = np.delete(levels, stage)
            excess = float(levels[stage] - median_of_all(rest))
            persist_s = thresholds.straggler_persist_s if inner else thresholds.slowdown_persist_s
            if _is_due(view, subject, view.now - since >= persist_s, excess):
                # After fixing a machine, the next slowest stage would set the speed. Moving layers would even
                # out all.
                delay = float(levels[stage] - (np.nanmax(rest) if inner else mean(levels)))
                figures = _Figures(since, int(slow.sum()), excess, median_of_all(rest), delay)
                verdict.findings.append(_describe(view, subject, stage, figures, is_machine=inner))


class _Figures(NamedTuple):
    """Medians over a stage's slow steps, in seconds."""

    since: float
    steps: int
    # How much longer it works than `reference`, and at most how much of that delays the job.
    excess: float
    reference: float
    delay: float


def _has_no_replica(view: View, ranks: Array) -> bool:
    """Tell whether a stage is one rank, or all that one machine runs."""
    node = view.topology.node
    return len(ranks) == 1 or np.array_equal(np.flatnonzero(node == node[ranks[0]]), np.sort(ranks))


def _relative(own: Array) -> Array:
    """Return each stage's own time over the median stage's, by step."""
    return np.asarray(own / np.maximum(median(own, 1, lower=True)[:, None], 1e-9))


def _growth(own: Array) -> Array:
    """Return by stage the ratio by which it works longer than in the older half of the window."""
    return np.asarray(median(own[-BASELINE_STEPS:]) / np.maximum(median(own[: len(own) // 2]), 1e-9) - 1)


def _rise(view: View) -> float:
    """Return how much longer the steps are than the baseline, as a ratio. NaN if there is none."""
    return view.window.step_time(BASELINE_STEPS) / view.baseline.usual_s - 1


def _is_due(view: View, subject: str, has_lasted: bool, excess: float) -> bool:
    is_due = subject in view.open_subjects or (has_lasted and not _straggler_may_explain(view, excess))
    view.needs_evaluation |= not is_due
    return is_due


def _straggler_may_explain(view: View, excess: float) -> bool:
    """Tell whether a straggler may be the cause of a stage's excess.

    A wait that a source does not record looks like work. A straggler makes such waits as long as its excess.
    """
    if not len(view.suspects):
        return False
    level = median(view.window["own"][-MIN_STEPS:])
    beyond_peers = (
        level[sets] - median(level[sets], 1, lower=True)[:, None] for sets in view.roles.peer_sets
    )
    return any(
        np.any(beyond[np.isin(sets, view.suspects)] >= _STRAGGLER_SHARE * excess)
        for sets, beyond in zip(view.roles.peer_sets, beyond_peers, strict=True)
    )


def _describe(view: View, subject: str, stage: int, figures: _Figures, *, is_machine: bool) -> Finding:
    job = view.job
    topology, stages = job.topology, job.steps.roles.stages
    ranks = stages[stage]
    others = np.concatenate([other for number, other in enumerate(stages) if number != stage])
    since, steps, excess, reference, delay = figures
    step, excess_ratio = view.window.step_time(steps), excess / max(reference, 1e-9)
    # Where the job was seen before, the cost is measured.
    rise = view.baseline.rise(view.window, steps, since)
    cost = float(np.clip(np.fmin(delay, rise) / step, 0, 0.99))
    numbers, nodes = topology.numbers(ranks), topology.node_names(ranks)
    slower = f"the job runs {percent(cost / (1 - cost))} slower."
    who = ranks_on(numbers, nodes)
    evidence = {"excess_ratio": excess_ratio, "excess_s": excess, "step_time_s": step, "steps": steps}
    explanation = causes.explain(job, ranks, others, excess / step)
    if is_machine or explanation.cause in (Cause.GPU_THERMAL, Cause.GPU_CLOCKS):
        kind, cause = Kind.STRAGGLER, explanation.cause
        works, than = (
            verb(numbers, "works", "work"),
            "before" if subject.endswith(_SLOWED) else "the other stages",
        )
        summary = f"{who} {works} {percent(excess_ratio)} longer per step than {than}; {slower}"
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
