"""Finds steps that are longer than the job's baseline, for a reason that no other detector has found."""

import shlex
from dataclasses import replace

import msgspec
import numpy as np

from rankwatch._internal.formatting import duration, listing, percent, ranks_on, verb
from rankwatch._internal.model.columns import Array
from rankwatch.anomalies import Cause, Kind
from rankwatch.v1.events_pb2 import Timing
from stream_processors.engine.detectors import causes, leads
from stream_processors.engine.detectors.base import Finding, Verdict, View
from stream_processors.engine.state.job_state import JobState
from stream_processors.engine.steps.baseline import BASELINE_STEPS, EXPLAINED_MARGIN
from stream_processors.engine.support.arrays import MAD_TO_SIGMA, median_of_all
from stream_processors.engine.support.state_codec import Saved

_SUBJECT = "job"
# The rise must exceed the standard error of the two medians by this factor.
_STANDARD_ERRORS = 4.0
# In a mean, a step counts as at most this many times the current median, so that a checkpoint adds little.
_LONGEST_STEP = 1.25
# A slowdown needs all but this share of the steps to have been short before it, or to be long during it.
_FEW_RATIO = 0.15


class _State(Saved):
    since: float = np.nan
    # Nearly all steps before that were as short as usual.
    was_even: bool = False
    # When another incident last explained some of the step time.
    explained_at: float = -np.inf
    # When steps became longer by the straggler threshold, with nothing to explain it.
    slower_since: float = np.nan


class SlowdownDetector:
    """With enqueue times, it also names ranks whose GPUs are throttled, because those times cannot."""

    name = "slowdown"

    def __init__(self) -> None:
        self.state = _State()

    def evaluate(self, view: View) -> Verdict | None:
        steps, usual = view.job.steps, view.baseline.usual_s
        window = steps.window
        if np.isnan(usual):
            self.state.slower_since = np.nan
        if not window.fresh or len(window) < BASELINE_STEPS or np.isnan(usual):
            return None
        if not view.has_steady_steps():
            return None
        if view.explained:
            self.state.explained_at = view.now
        lengths = window["length"][-BASELINE_STEPS:]
        step = window.step_time(BASELINE_STEPS)
        noise = median_of_all(np.abs(np.diff(window["length"]))) * MAD_TO_SIGMA / np.sqrt(BASELINE_STEPS)
        self._note_small_rise(view, step, _STANDARD_ERRORS * noise)
        everyone = np.flatnonzero(view.job.live)
        throttled = everyone[:0]
        risen = (
            step - usual
            >= min(view.thresholds.straggler_excess_ratio, view.thresholds.slowdown_ratio) / 2 * usual
        )
        if risen and steps.timing == Timing.TIMING_ENQUEUE and not len(view.suspects):
            throttled = causes.throttled_in_roles(view.job)
        to_blame = 0 < 2 * len(throttled) <= len(everyone)
        least = view.thresholds.straggler_excess_ratio if to_blame else view.thresholds.slowdown_ratio
        least = max(least * usual, _STANDARD_ERRORS * noise) * (0.5 if view.open_subjects else 1)
        if step - usual < least or view.baseline.is_of_other_work(window):
            self.state.since = np.nan
            return Verdict(cleared={_SUBJECT})
        if np.isnan(self.state.since):
            self.state.since = float(window["start"][-BASELINE_STEPS:][np.argmax(lengths >= usual + least)])
            before = window["length"][~window.since(self.state.since)]
            self.state.was_even = bool(_short_ratio(before, usual, least) >= 1 - _FEW_RATIO)
        slow = window["length"][window.since(self.state.since)]
        explained = step * (1 - EXPLAINED_MARGIN * view.explained) - usual < least
        if view.open_subjects and explained:
            self.state.since = np.nan
            return Verdict(superseded={_SUBJECT})
        if not view.open_subjects:
            persist = view.thresholds.straggler_persist_s if to_blame else view.thresholds.slowdown_persist_s
            pending = len(view.suspects) and not view.explained
            enough = to_blame or (
                len(slow) >= BASELINE_STEPS and self._is_beyond_chance(view, len(slow), least)
            )
            if view.now - self.state.since < persist or explained or pending or not enough:
                view.needs_evaluation |= not explained
                if explained:
                    # Those steps belong to another incident.
                    self.state.since = np.nan
                return None

        step = max(median_of_all(slow), usual + least)
        explanation = causes.explain(view.job, everyone, everyone[:0], 1 - usual / step)
        if explanation.cause == Cause.UNKNOWN:
            explanation = _unexplained(view)
        elif steps.timing == Timing.TIMING_ENQUEUE:
            # A host that runs ahead of its GPU can lose time at no cost, so its samples may mislead.
            explanation = replace(
                explanation,
                advice=(
                    *explanation.advice,
                    _device_timing_advice(view.job, view.baseline.usual_s, view.job_name),
                ),
            )
        rise = f"{percent(step / usual - 1)} slower: a step takes {duration(step)}"
        rise += f", up from {duration(usual)}."
        finding = Finding(
            subject=_SUBJECT,
            kind=Kind.SLOWDOWN,
            cause=explanation.cause,
            started=self.state.since,
            summary=f"The whole job runs {rise}",
            cost=1 - usual / step,
            evidence={"step_time_s": step, "usual_step_time_s": usual, **explanation.evidence},
            advice=explanation.advice,
        )
        if not to_blame:
            return Verdict([finding])
        topology = view.topology
        others = np.setdiff1d(everyone, throttled)
        roles = steps.roles
        peers = roles.peers(throttled) if len(roles.role) == len(topology) else others
        explanation = causes.explain(view.job, throttled, peers, 0)
        numbers, nodes = topology.numbers(throttled), topology.node_names(throttled)
        has = verb(numbers, "has a throttled GPU", "have throttled GPUs")
        finding = msgspec.structs.replace(
            finding,
            kind=Kind.STRAGGLER,
            cause=explanation.cause,
            ranks=numbers,
            nodes=nodes,
            victims=topology.numbers(others),
            summary=f"{ranks_on(numbers, nodes)} {has}, and the job runs {rise}",
            evidence={**finding.evidence, **explanation.evidence},
            advice=explanation.advice,
        )
        return Verdict([finding])

    def _is_beyond_chance(self, view: View, slow: int, least: float) -> bool:
        """Tell whether the last `slow` steps differ from the steps before them.

        If about half of a job's steps have a pause, their median jumps by chance. Their mean does not.
        """
        lengths = view.window["length"]
        before, after = np.split(np.minimum(lengths, _LONGEST_STEP * median_of_all(lengths[-slow:])), [-slow])
        if not self.state.was_even and _short_ratio(after, view.baseline.usual_s, least) > _FEW_RATIO:
            return False
        before = before[view.window.since(self.state.explained_at)[:-slow]]
        if len(before) < BASELINE_STEPS:
            return True
        error = np.sqrt(np.mean(np.diff(before) ** 2) / 2 * (1 / slow + 1 / len(before)))
        return bool(after.mean() - before.mean() >= _STANDARD_ERRORS * error)

    def _note_small_rise(self, view: View, step: float, noise: float) -> None:
        """Track a small rise that device times could explain, such as that from one slow pipeline stage."""
        state, usual = self.state, view.baseline.usual_s
        least = max(view.thresholds.straggler_excess_ratio * usual, noise)
        least *= 1 if np.isnan(state.slower_since) else 0.5
        blind = view.job.steps.timing == Timing.TIMING_ENQUEUE and not view.job.replays_graphs
        if not blind or step * (1 - EXPLAINED_MARGIN * view.explained) - usual < least:
            state.slower_since = np.nan
        elif np.isnan(state.slower_since):
            state.slower_since = float(view.window["start"][-BASELINE_STEPS // 2])


def _short_ratio(lengths: Array, usual_s: float, least: float) -> float:
    """Return the share of steps that are about as short as usual."""
    return np.count_nonzero(lengths <= usual_s + least / 2) / max(len(lengths), 1)


def _unexplained(view: View) -> causes.Explanation:
    """Return advice on how to find the cause, with any leads to a GPU or a link."""
    job = view.job
    shared = (
        "Look at what all ranks share: the data source, the network, or a change in batch or sequence length."
    )
    if job.steps.timing != Timing.TIMING_ENQUEUE:
        return causes.Explanation(advice=(f"No rank stands out. {shared}",))
    found = [lead for lead in (leads.busier_gpu(job), leads.faulty_link(job)) if lead]
    evidence = {name: value for lead in found for name, value in lead.evidence.items()}
    advice = (
        _device_timing_advice(view.job, view.baseline.usual_s, view.job_name),
        *(line for lead in found for line in lead.advice),
        shared,
    )
    return causes.Explanation(Cause.UNKNOWN, evidence, advice)


def small_rise_warning(job: JobState, usual_s: float, job_name: str) -> list[str]:
    """Return the warning for steps that have become longer, by too little for a `slowdown`."""
    rise = job.steps.window.step_time(BASELINE_STEPS) / usual_s - 1
    if not rise > 0:
        return []
    how = _device_timing_advice(job, usual_s, job_name)
    return [f"Steps have become {percent(rise)} longer, and nothing seen explains it. {how}"]


def _device_timing_advice(job: JobState, usual_s: float, job_name: str) -> str:
    device = job.device
    if job.replays_graphs:
        return "Nothing inside a CUDA graph is timed. To find a slow GPU, compare captures of a few ranks."
    halfway = (job.steps.window.step_time(BASELINE_STEPS) + usual_s) / 2
    if device and len(device.window) >= BASELINE_STEPS and device.window.step_time(BASELINE_STEPS) >= halfway:
        if untimed := job.topology.numbers(job.untimed_ranks()):
            return (
                f"Device times are missing for {verb(untimed, 'rank', 'ranks')} "
                f"{listing(untimed)}, and no other rank stands out. Look at those GPUs first: "
                "the job's warnings give any reason that their agents have."
            )
        return "Device times of these slower steps show no rank that stands out."
    return (
        "Host times cannot show one slow GPU or link. Device times can, with no restart: "
        f"rankwatch device-timing {'-- ' * job_name.startswith('-')}{shlex.quote(job_name)}"
    )
