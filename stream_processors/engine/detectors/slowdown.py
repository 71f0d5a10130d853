"""Finds steps that are longer than the job's own past, for no reason that another detector has found."""

from dataclasses import dataclass, replace

import numpy as np

from rankwatch.anomalies import Kind
from rankwatch.v1.events_pb2 import Timing
from stream_processors.engine import causes, wording
from stream_processors.engine.arrays import MAD_TO_SIGMA, typical
from stream_processors.engine.detector import Finding, Verdict, View
from stream_processors.engine.pace import BASELINE_STEPS

_SUBJECT = "job"
# The rise must exceed the standard error of the two medians by this factor.
_STANDARD_ERRORS = 4.0
# Other detectors' costs are estimates, so they count for more than they state.
_EXPLAINED_MARGIN = 2.0


@dataclass
class _State:
    since: float = np.nan


class SlowdownDetector:
    """With enqueue times it names the ranks whose GPUs are throttled, since no timing can."""

    name = "slowdown"

    def __init__(self) -> None:
        self.state = _State()

    def evaluate(self, view: View) -> Verdict | None:
        """Judge the fresh steps."""
        steps, usual = view.windows.steps, view.pace.usual_s
        window = steps.window
        if not window.fresh or len(window) < BASELINE_STEPS or np.isnan(usual):
            return None
        if steps.basis == "slices":
            return None
        everyone = np.flatnonzero(view.windows.live)
        throttled = everyone[:0]
        if steps.timing == Timing.TIMING_ENQUEUE and not len(view.suspects):
            throttled = everyone[causes.throttled_gpus(view.windows, everyone)[everyone]]
        to_blame = 0 < 2 * len(throttled) <= len(everyone)

        lengths = window["length"][-BASELINE_STEPS:]
        step = window.step_time(BASELINE_STEPS)
        noise = typical(np.abs(np.diff(window["length"]))) * MAD_TO_SIGMA / np.sqrt(BASELINE_STEPS)
        least = view.thresholds.straggler_excess_ratio if to_blame else view.thresholds.slowdown_ratio
        least = max(least * usual, _STANDARD_ERRORS * noise) * (0.5 if view.open else 1)
        if step - usual < least:
            self.state.since = np.nan
            return Verdict(cleared={_SUBJECT})
        if np.isnan(self.state.since):
            self.state.since = float(window["start"][-BASELINE_STEPS:][np.argmax(lengths >= usual + least)])
        slow = window["length"][window.since(self.state.since)]
        if not view.open:
            persist = view.thresholds.straggler_persist_s if to_blame else view.thresholds.slowdown_persist_s
            explained = step * (1 - _EXPLAINED_MARGIN * view.explained) - usual < least
            pending = len(view.suspects) and not view.explained
            enough = to_blame or len(slow) >= BASELINE_STEPS
            if view.now - self.state.since < persist or explained or pending or not enough:
                view.restless |= not explained
                if explained:
                    # Those steps belong to another incident.
                    self.state.since = np.nan
                return None

        step = max(typical(slow), usual + least)
        explanation = causes.explain(view.windows, everyone, everyone[:0], 1 - usual / step)
        rise = f"{wording.percent(step / usual - 1)} slower: a step takes {wording.duration(step)}"
        rise += f", up from {wording.duration(usual)}."
        finding = Finding(
            subject=_SUBJECT,
            kind=Kind.SLOWDOWN,
            cause=explanation.cause,
            started=self.state.since,
            summary=f"The whole job runs {rise}",
            cost=1 - usual / step,
            evidence={"step_time_s": step, "usual_step_time_s": usual, **explanation.evidence},
            advice=explanation.advice or _advice(view),
        )
        if not to_blame:
            return Verdict([finding])
        roster = view.windows.roster
        others = np.setdiff1d(everyone, throttled)
        explanation = causes.explain(view.windows, throttled, others, 0)
        numbers, nodes = roster.numbers(throttled), roster.node_names(throttled)
        has = wording.verb(numbers, "has a throttled GPU", "have throttled GPUs")
        finding = replace(
            finding,
            kind=Kind.STRAGGLER,
            cause=explanation.cause,
            ranks=numbers,
            nodes=nodes,
            victims=roster.numbers(others),
            summary=f"{wording.ranks_on(numbers, nodes)} {has}, and the job runs {rise}",
            evidence={**finding.evidence, **explanation.evidence},
            advice=explanation.advice,
        )
        return Verdict([finding])


def _advice(view: View) -> tuple[str, ...]:
    shared = (
        "Look at what all ranks share: the data source, the network, or a change in batch or sequence length."
    )
    if view.windows.steps.timing != Timing.TIMING_ENQUEUE:
        return (f"No rank stands out. {shared}",)
    return (
        "Host times cannot show one slow GPU or link. Device times can: switch on the NCCL Inspector or the "
        "probe's CUDA events.",
        shared,
    )
