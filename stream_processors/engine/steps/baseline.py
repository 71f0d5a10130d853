"""The baseline: a job's usual step time."""

import msgspec
import numpy as np

from rankwatch._internal.model.columns import Array
from stream_processors.engine.steps.step_window import StepWindow
from stream_processors.engine.support.arrays import median_of_all
from stream_processors.engine.support.state_codec import Saved

# The fewest steps whose median is a baseline, and how many make the current figure.
BASELINE_STEPS = 12
RECENT_STEPS = 32
# A young job is still warming up, so its baseline follows any speed-up at once.
_YOUNG_STEPS = 200
# Later it adapts over the longer of these spans, so that a phase of validation does not move it.
_FOLLOW_S = 1800.0
_FOLLOW_STEPS = 500
# With this many more or fewer operations a step, the job is doing other work, as when its batch is ramped up.
_OTHER_WORK_RATIO = 1.25


def adapt_baseline(usual: Array, current: Array, window: StepWindow, *, young: bool, steady: Array) -> Array:
    """Move baselines a little towards their current values, where those are `steady`."""
    elapsed = float(window["length"][-window.fresh :].sum())
    weight = min(elapsed / _FOLLOW_S, window.fresh / _FOLLOW_STEPS)
    moved = np.where(steady & (current == current), usual + weight * (current - usual), usual)
    became_faster = (current < 0.95 * usual) & young
    return np.where(np.isnan(usual) | became_faster, current, moved)


class StepBaseline(Saved):
    """The usual step time, and the usual number of operations in a step."""

    usual_s: float = np.nan
    operations: float = np.nan
    # In job time, when the baseline was taken. A fault that began before is part of it.
    taken: float = np.nan
    # Since the baseline was last started, and since watching began.
    steps: int = 0
    total_steps: int = 0
    # There was an incident while the baseline was young, so the baseline may include a fault.
    may_include_fault: bool = msgspec.field(default=False, name="tainted")

    @property
    def young(self) -> bool:
        """Whether baselines should follow any speed-up at once."""
        return self.steps < _YOUNG_STEPS or self.may_include_fault

    def update(self, window: StepWindow, *, has_incident: bool) -> None:
        self.steps += window.fresh
        self.total_steps += window.fresh
        self.may_include_fault |= has_incident and self.young
        if len(window) < BASELINE_STEPS or self.steps < BASELINE_STEPS:
            return
        recent = min(self.steps, RECENT_STEPS)
        operations = median_of_all(window["operations"][-BASELINE_STEPS:])
        if max(operations / self.operations, self.operations / operations) > _OTHER_WORK_RATIO:
            self.restart()
            return
        if np.isnan(self.operations):
            self.operations, self.taken = operations, float(window["start"][-BASELINE_STEPS // 3])
        current = np.array(window.step_time(recent))
        self.usual_s = float(
            adapt_baseline(
                np.array(self.usual_s), current, window, young=self.young, steady=np.array(not has_incident)
            )
        )

    def rise(self, window: StepWindow, steps: int, since: float) -> float:
        """Return how much longer the last steps are than those before a time, or NaN if none were seen."""
        return window.step_time(steps) - self.usual_s if since >= self.taken else np.nan

    def restart(self) -> None:
        self.usual_s = self.operations = self.taken = np.nan
        self.steps, self.may_include_fault = 0, False
