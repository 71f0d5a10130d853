"""Reports a loss that is not finite or has spiked. A spike that ends in NaN is one incident."""

import msgspec
import numpy as np

from rankwatch._internal.formatting import counted, listing, ranks_on, verb
from rankwatch._internal.model.columns import Array
from rankwatch.anomalies import Cause, Kind, Severity
from rankwatch.v1.measures_pb2 import Measure
from stream_processors.engine.detectors.base import Finding, Verdict, View
from stream_processors.engine.detectors.divergence.not_finite import NotFinite
from stream_processors.engine.detectors.divergence.spike import Spike
from stream_processors.engine.support.arrays import median_of_all
from stream_processors.engine.support.state_codec import Saved

_SUBJECT = "loss"
_ROLL_BACK = "Stop the job, and resume it from a checkpoint that was saved before this began."


class _State(Saved):
    not_finite: NotFinite = msgspec.field(default_factory=NotFinite)
    spike: Spike = msgspec.field(default_factory=Spike)
    # The global ranks on which the loss stopped being finite first. None until that has been judged.
    origin: list[int] | None = None


class DivergenceDetector:
    name = "divergence"

    def __init__(self) -> None:
        self.state = _State()

    def evaluate(self, view: View) -> Verdict | None:
        if view.replaced:
            # A restart may load an older checkpoint, and starts its loss scale again.
            self.state = _State()
        state, job = self.state, view.job
        if not job.gauges.has_any(Measure.MEASURE_LOSS, Measure.MEASURE_LOSS_NOT_FINITE_RATIO):
            return None
        ratios = job.gauges.new(Measure.MEASURE_LOSS_NOT_FINITE_RATIO)
        state.not_finite.update(job, ratios, view.now)
        has_loss = job.gauges.new(Measure.MEASURE_LOSS) is not None
        if has_loss and np.isfinite(
            level := median_of_all(job.gauges.latest(Measure.MEASURE_LOSS)[job.live])
        ):
            state.spike.add(level, view.now, view.thresholds)
        bad = state.not_finite.bad(job)
        view.needs_evaluation |= bool(len(bad) or state.spike.held) and not view.open_subjects
        if ratios is None and not has_loss:
            return None
        if not len(bad):
            state.origin = None
        elif len(lasting := state.not_finite.lasting(job, view.now - view.thresholds.loss_not_finite_s)):
            return Verdict([self._not_finite(view, bad, lasting)])
        elif state.origin is not None or not state.spike.has_stayed:
            return Verdict(unchanged={_SUBJECT})
        if state.spike.has_stayed:
            return Verdict([_spiked(state.spike)])
        return Verdict(cleared={_SUBJECT}) if view.open_subjects else None

    def _not_finite(self, view: View, bad: Array, lasting: Array) -> Finding:
        state, topology = self.state, view.topology
        judged = state.not_finite.judged(view.job)
        has_spread = 2 * len(bad) > judged
        if not has_spread:
            state.origin = list(topology.numbers(lasting))
        elif state.origin is None:
            state.origin = list(topology.numbers(state.not_finite.first(view.job)))
        ranks, nodes = state.origin, topology.node_names(topology.indexes(state.origin))
        extent = f"{len(bad):,} of the {counted(judged, 'rank')} that report one"
        if not has_spread:
            summary = (
                f"{ranks_on(ranks, nodes)} {verb(ranks, 'has', 'have')} a loss that is NaN or infinite, "
                "while the other ranks' loss is finite."
            )
        else:
            summary = (
                f"The loss is NaN or infinite on {extent}." if judged > 1 else "The loss is NaN or infinite."
            )
            summary += f" {ranks_on(ranks, nodes)} had it first." if ranks else ""
        return Finding(
            _SUBJECT,
            Kind.DIVERGENCE,
            started=float(state.not_finite.bad_since[lasting].min()),
            summary=summary,
            evidence={"ranks_not_finite": len(bad), "ranks_with_loss": judged},
            advice=_not_finite_advice(ranks, nodes, has_spread=has_spread),
            cause=Cause.LOSS_NOT_FINITE,
            severity=Severity.CRITICAL,
            ranks=tuple(ranks),
            nodes=tuple(nodes),
        )


def _not_finite_advice(ranks: list[int], nodes: tuple[str, ...], *, has_spread: bool) -> tuple[str, ...]:
    if ranks:
        cause = (
            f"Check the batches that {verb(ranks, 'rank', 'ranks')} {listing(ranks)} read then. If other "
            f"data fails there too, test the hardware of {listing(nodes)}."
        )
    else:
        cause = (
            "No rank is known to have had it first. Check the learning rate, gradient clipping, the range of "
            "fp16, and the batches of that step."
        )
    if has_spread:
        return f"{_ROLL_BACK} Later ones may hold NaN weights.", cause
    return cause, "Check that the job still learns: a loss scaler skips every step with such a gradient."


def _spiked(spike: Spike) -> Finding:
    level = median_of_all(np.array(spike.held))
    return Finding(
        _SUBJECT,
        Kind.DIVERGENCE,
        started=spike.since,
        summary=f"The loss has jumped from about {spike.usual:.4g} to {level:.4g}, and stayed there.",
        evidence={"loss": level, "usual_loss": spike.usual},
        advice=(
            "If the job began a new phase, data set or model then, this may be expected.",
            "Otherwise, if the loss does not come back, resume from an earlier checkpoint with a lower "
            "learning rate, or skip the batches at the jump.",
        ),
        cause=Cause.LOSS_SPIKE,
        severity=Severity.WARNING,
    )
