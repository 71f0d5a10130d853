"""Finds jobs in which a different rank holds up each step."""

from collections.abc import Sequence

import numpy as np

from rankwatch._internal.formatting import percent
from rankwatch._internal.model.columns import Array
from rankwatch.anomalies import Cause, Kind
from rankwatch.v1.events_pb2 import Timing
from rankwatch.v1.measures_pb2 import Measure
from stream_processors.engine.detectors.base import Finding, Verdict, View
from stream_processors.engine.support.arrays import mean, median, median_of_all
from stream_processors.engine.support.state_codec import Saved

_SUBJECT = "job"
_MIN_STEPS = 24
# If one rank is the slowest in more than this share of the steps, it is a straggler, not uneven work.
_SAME_RANK_RATIO = 0.75
# If samples show garbage collection as the cause, this share of the usual cost is enough to report.
_GC_COST_RATIO = 0.4


class _State(Saved):
    since: float = np.nan


def _one_rank_is_last(own: Array, peer_sets: Sequence[Array]) -> bool:
    lasts = (np.nan_to_num(own.take(sets, 1), nan=-1).argmax(axis=2) for sets in peer_sets)
    return any(
        np.mean(last == median(last.astype(float), lower=True), axis=0).min() > _SAME_RANK_RATIO
        for last in lasts
    )


class ImbalanceDetector:
    """The work is uneven and no machine is at fault, so it names no rank."""

    name = "uneven"

    def __init__(self) -> None:
        self.state = _State()

    def evaluate(self, view: View) -> Verdict | None:
        job = view.job
        window, peer_sets = job.steps.window, job.steps.roles.peer_sets
        if not window.fresh or len(window) < _MIN_STEPS or not peer_sets or job.steps.basis == "slices":
            return None
        # Subtract each rank's usual time, so that a straggler or a heavy stage does not count here.
        own = window["own"]
        varying = own - median(own)
        varying[:, view.suspects] = np.nan
        lost = np.full(len(window), np.nan)
        for sets in peer_sets:
            members = varying.take(sets, 1)
            lost = np.fmax(lost, np.fmax.reduce(np.fmax.reduce(members, axis=2) - mean(members, 2), axis=1))
        if job.steps.timing != Timing.TIMING_BLOCKING and not job.steps.roles.stages:
            # A GPU keeps working during its collectives, so own time counts one delay in each of them.
            lost = np.fmin(lost, np.fmax.reduce(window["late_once"], axis=1))
        # Take the median over steps, so that an occasional checkpoint does not count.
        cost = median_of_all(lost / window["length"])
        if np.isnan(cost):
            return None

        # Each rank's pauses are a small share of its time, but the job waits for all of them.
        pauses = job.gauges.smoothed(Measure.MEASURE_GC_PAUSE_RATIO)
        collecting = bool(np.nansum(pauses) >= cost / 2 and np.nanmax(pauses, initial=0) >= cost / 20)
        least = view.thresholds.uneven_cost_ratio * (_GC_COST_RATIO if collecting else 1)
        if cost < least * (0.7 if view.open_subjects else 1) or (
            not view.open_subjects and _one_rank_is_last(own, peer_sets)
        ):
            self.state.since = np.nan
            return Verdict(cleared={_SUBJECT})
        if np.isnan(self.state.since):
            self.state.since = float(window["start"][-min(len(window), 32)])
        if view.now - self.state.since < view.thresholds.slowdown_persist_s:
            return None
        cost = min(cost, 0.99)
        advice = (
            "Python's garbage collector pauses ranks at different steps: disable automatic collection, and "
            "call gc.collect() on all ranks at the same step."
            if collecting
            else "No machine is at fault. Balance the work: group or pack sequences by length, even out the "
            "load on experts, and run Python's garbage collector on all ranks at the same step."
        )
        finding = Finding(
            subject=_SUBJECT,
            kind=Kind.IMBALANCE,
            cause=Cause.PYTHON_GC if collecting else Cause.UNKNOWN,
            started=self.state.since,
            summary=(
                f"A different rank holds up each step; waiting for it takes {percent(cost)} "
                "of the job's time."
            ),
            cost=cost,
            evidence={"step_time_s": window.step_time(), "steps": len(window)},
            advice=(advice,),
        )
        return Verdict([finding])
