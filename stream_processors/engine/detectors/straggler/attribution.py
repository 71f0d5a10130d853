"""Decides which slow ranks are culprits and not victims, and what they cost. Each timing has its own rule."""

from dataclasses import dataclass

import numpy as np

from rankwatch._internal.model.columns import Array
from rankwatch.v1.events_pb2 import Timing
from stream_processors.engine.detectors import causes
from stream_processors.engine.detectors.base import View
from stream_processors.engine.detectors.straggler.evidence import Comparison
from stream_processors.engine.detectors.straggler.handed_down import is_own_lateness, may_read_loss
from stream_processors.engine.support.arrays import mean, median, median_of_all, without

# Others must wait for this share of a step, or the rank's slowness is hidden and harmless.
MIN_WAIT_RATIO = 0.02
# If a rank's excess is under this share of its lateness, the rank is late because it waited for another.
_EXPLAINED_RATIO = 0.5
# With no earlier steps to compare, a host must be late by this share of a step.
_ALWAYS_LATE_RATIO = 0.1
# Hosts that never wait for their GPUs run at least this share of a step ahead of one that does.
_WHOLE_STEP_RATIO = 0.75
# An excess of this many times the threshold is real, even if each gradient bucket counted it again.
_MAX_OVERCOUNT = 4.0
# An excess is taken for an overcount if it is this many times what the job was seen to lose.
_LEAST_OVERCOUNT = 1.5
_LEADING_STEPS = 8
# Lateness at the last gradient bucket builds up over this many times the longest stretch of work.
_STRETCH_MARGIN = 1.5
# An excess under this many times the threshold is marginal.
_MARGINAL = 1.75


@dataclass(frozen=True)
class Slowness:
    """Medians over the steps in which some ranks have been slow, in seconds."""

    step: float
    excess: float
    reference: float
    # How much sooner the step would end without them. NaN where that cannot be told.
    delay: float
    # Whether that is only an upper bound, since transfers beside the work may hide some of it.
    at_most: bool = False


def is_culprit_by_own_time(view: View, comparison: Comparison, rank: int, steps: int) -> bool:
    """Blame a rank that works longer if others wait for it, and its own work explains its lateness."""
    window = view.window
    excess, least_wait = (
        median_of_all(comparison.excess[-steps:, rank]),
        MIN_WAIT_RATIO * window.step_time(steps),
    )
    if excess < _EXPLAINED_RATIO * median_of_all(window["late"][-steps:, rank]):
        return False
    # Next to a much slower peer, a marginal rank delays nobody. It is named once that peer is fixed.
    ratios = np.nan_to_num(comparison.recent_ratio[view.roles.peers(np.array([rank]))])
    ratio = excess / max(median_of_all(comparison.peer_median[-steps:, rank]), 1e-9)
    if ratio < min(_MARGINAL * view.thresholds.straggler_excess_ratio, ratios.max(initial=0) / 2):
        return False
    is_large_enough = True
    if not (view.roles.stages or view.job.steps.knows_waits) and window["operations"][-1] > 1:
        # `late_once` cannot overcount. On a GPU it builds up over a whole step. On a host that waits for each
        # collective, it builds up over one stretch of work.
        build_up_s = window.step_time(steps)
        if view.job.steps.timing == Timing.TIMING_BLOCKING:
            build_up_s = min(_STRETCH_MARGIN * median_of_all(window["stretch"][-steps:]), build_up_s)
        sure_ratio = median_of_all(window["late_once"][-steps:, rank]) / max(build_up_s, 1e-9)
        apparent_ratio = excess / window.step_time(steps)
        is_large_enough = (
            max(sure_ratio, apparent_ratio / _MAX_OVERCOUNT) >= view.thresholds.straggler_excess_ratio
        )
        if _may_overcount(view) and sure_ratio < _MAX_OVERCOUNT * view.thresholds.straggler_excess_ratio:
            # A small excess may be overcounted, so the step must have become longer too. With no baseline the
            # rise is NaN, and this test passes.
            is_large_enough = (
                is_large_enough
                and not view.baseline.rise(window, steps, window["start"][-steps]) < least_wait / 2
            )
    waited = _waited(view, np.array([rank]), steps)
    if view.job.steps.overlapped.any() and not view.roles.stages:
        # Peers that are held back wait a little in each layer, so no one collective shows all of it.
        rise = view.baseline.rise(window, steps, window["start"][-steps])
        waited = np.fmax(waited, min(np.fmax(rise, excess / _MAX_OVERCOUNT), excess))
    elif view.roles.stages and waited < least_wait:
        # A stage with time to spare hides a slow rank, which is still a slow machine. But the excess may also
        # be an unrecorded wait for another pipeline.
        return _waited(view, view.roles.peers(np.array([rank])), steps) < _EXPLAINED_RATIO * excess
    return bool(is_large_enough and waited >= least_wait)


def _may_overcount(view: View) -> bool:
    """Tell whether own time may count one delay several times.

    Gradient buckets run during the work. Until that has been learned, and always if there are only durations,
    the peers of a slightly late rank seem to wait for it again in every bucket.
    """
    steps = view.job.steps
    is_known = steps.knows_waits or steps.overlapped.any() or steps.roles.stages
    return not is_known and steps.window["operations"][-1] > 1


def indirect_signal(view: View) -> Array | None:
    """Return the indirect signal: times by step and rank that show who is slow, but not by how much."""
    steps, memberships = view.job.steps, view.topology.memberships
    if steps.timing == Timing.TIMING_ENQUEUE or steps.overlapped.any():
        return steps.window["outside"]
    # If every group is the whole job, no rank can pass its lateness on to another.
    if _may_overcount(view) and memberships.channel_size.min() >= view.job.size:
        return np.asarray(steps.window["length"][:, None] + steps.window["late_once"])
    return None


def is_culprit_by_change(
    view: View, comparison: Comparison, rank: int, steps: int, usual_ratio: float
) -> bool:
    """Blame a rank on the indirect signal, if its excess appeared together with longer steps."""
    least = view.thresholds.straggler_excess_ratio / 2
    ratio = median_of_all(comparison.excess[-steps:, rank]) / view.window.step_time(steps)
    # The signal is noisy, so the rank must also be the slowest of its peers in most steps.
    others = view.roles.peers(np.array([rank]))
    recent = comparison.excess[-max(steps, _LEADING_STEPS) :]
    rivals = np.fmax.reduce(recent[:, others[~comparison.slow[others]]], axis=1, initial=-np.inf)
    is_slowest = view.job.steps.timing == Timing.TIMING_ENQUEUE or np.mean(recent[:, rank] > rivals) >= 0.7
    return (
        bool(is_slowest)
        and ratio - usual_ratio >= least
        and _rise(view, steps) >= least * view.baseline.usual_s
    )


def is_culprit_by_lateness(
    view: View, comparison: Comparison, rank: int, steps: int, usual_ratio: float
) -> bool:
    """Blame a late host, unless it may be waiting for its GPU, which in turn may wait for any other GPU."""
    job = view.job
    window, roles, topology = job.steps.window, job.steps.roles, job.topology
    ranks = np.array([rank])
    peers = roles.peers(ranks)
    excess, step = median_of_all(comparison.excess[-steps:, rank]), window.step_time(steps)
    clock_error = job.clock_error(np.append(peers, rank))
    if np.isnan(clock_error):
        # If the clock's error is unknown, only peers on the same node can show that it is not the clock.
        clock_error = median_of_all(
            comparison.excess[-steps:, peers[topology.node[peers] == topology.node[rank]]]
        )
    if excess <= 2 * clock_error:
        return False
    changed = is_culprit_by_change(view, comparison, rank, steps, usual_ratio)
    cause = causes.explain(job, ranks, peers, excess / step).cause
    if not (changed or usual_ratio >= _ALWAYS_LATE_RATIO):
        return False
    in_every_group = median(window["late"][-steps:])
    if cause not in causes.HOST_CAUSES:
        # A host that logs the loss is late by the step before, which may still have been a short one.
        late_ratio = max(usual_ratio, excess / np.fmin(step, view.baseline.usual_s))
        if usual_ratio >= _ALWAYS_LATE_RATIO and _is_a_step_behind(view, rank, late_ratio):
            return False
        # The GPUs of a tensor group move together, so a slow host is late even there.
        if not in_every_group[rank] >= 0.1 * excess:
            return False
    elif cause in causes.AWAY_FROM_GPU_CAUSES:
        # It was seen doing something else than waiting for its GPU, and the other stages were not.
        stages = without(roles.in_pipelines_of(ranks), ranks)
        if causes.explain(job, ranks, stages, excess / step).cause == cause:
            return True
    if roles.in_two_groups[rank] and in_every_group[rank] >= 0.1 * excess:
        return is_own_lateness(view, rank, in_every_group)
    return not may_read_loss(view, rank) and is_own_lateness(view, rank, median(comparison.excess[-steps:]))


def _is_a_step_behind(view: View, rank: int, late_ratio: float) -> bool:
    """Tell whether a host is as late as one that alone waits for its GPU in each step, to log the loss."""
    memberships = view.topology.memberships
    largest = memberships.channel_size[memberships.channel[memberships.rank == rank]].max()
    # Lateness counts from a group's median, which in a pair is half way.
    return bool(late_ratio * (2 if largest == 2 < view.job.size else 1) >= _WHOLE_STEP_RATIO)


def measure(
    view: View, comparison: Comparison, ranks: Array, since: float, steps: int, *, direct: bool
) -> Slowness:
    """Measure the culprits: by their own time if `direct`, else by the indirect signal."""
    window, roles = view.window, view.roles
    step = window.step_time(steps)
    excess = median_of_all(comparison.excess[-steps:, ranks])
    # Where the job was seen before the fault, its cost is measured and not estimated.
    rise = float(np.maximum(view.baseline.rise(window, steps, since), 0))
    if not direct:
        size = rise if view.job.steps.timing != Timing.TIMING_ENQUEUE and rise > 0 else excess
        return Slowness(step, size, step - size if size < step else step, rise)

    # Without these ranks the step would still wait for the slowest of the rest.
    own, reference = window["own"][-steps:], median_of_all(comparison.peer_median[-steps:, ranks])
    others = without(roles.peers(ranks), view.suspects)
    beyond = np.fmax.reduce(own[:, ranks], axis=1) - np.fmax.reduce(own.take(others, 1), axis=1, initial=0)
    delay = min(float(mean(np.clip(beyond, 0, 2 * excess))), _waited(view, ranks, steps), 0.99 * step)
    # Without stages or overlap the estimate is good. If the step has not risen, the baseline includes the
    # fault.
    plain = not (roles.stages or view.job.steps.overlapped.any() or _may_overcount(view))
    if np.isnan(rise) or (plain and rise < delay / 4):
        return Slowness(step, excess, reference, delay, at_most=bool(view.job.steps.overlapped.any()))
    if _may_overcount(view) and 0 < 2 * rise < delay:
        excess, reference = excess * rise / delay, step - rise
    elif view.job.steps.queues_buckets and not roles.stages:
        # The pace of peers that are held back is an estimate, which can take a late host for a slow GPU.
        seen = max(rise, median_of_all(window["late_once"][-steps:, ranks]))
        if excess / _MAX_OVERCOUNT < seen < excess / _LEAST_OVERCOUNT and rise >= delay / _MAX_OVERCOUNT:
            excess, reference = seen, reference + excess - seen
    # Charge the culprits with no more of the rise than the time by which they are busier than their peers.
    outside = window["outside"][-steps:]
    busier = median_of_all(outside[:, ranks]) - median_of_all(outside.take(others, 1))
    return Slowness(step, excess, reference, min(rise, max(delay, busier)))


def _rise(view: View, steps: int) -> float:
    return view.window.step_time(steps) - view.baseline.usual_s


def _waited(view: View, ranks: Array, steps: int) -> float:
    """Return how long others wait for these ranks, or for any rank of their pipelines."""
    late = view.window["late"][-steps:, view.roles.in_pipelines_of(ranks)]
    return float(np.fmax.reduce(median(late), initial=0))
