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
_FASTER_RATIO = 0.95
_NEARLY_ALL = 0.9
# Later it adapts over the longer of these spans.
_FOLLOW_S = 1800.0
_FOLLOW_STEPS = 500
# With this many more or fewer operations a step, the job is doing other work, as when its batch is ramped up.
_OTHER_WORK_RATIO = 1.25
# Steps that are this much shorter are another phase, such as evaluation, from which the job may return.
_SHORTER_PHASE_RATIO = 0.9
_SAME_PHASE_RATIO = 0.07
# Detectors only estimate their costs, so each may explain this many times as much.
EXPLAINED_MARGIN = 2.0
# Steps under this share of the former ones have probably no backward pass.
_EVALUATION_RATIO = 0.48
# A phase is remembered for twice as long as it lasted. The lower limit is for when evaluation may follow it.
_MIN_PHASE_KEPT_S, _MAX_PHASE_KEPT_S = 600.0, 7200.0


def adapt_baseline(usual: Array, current: Array, window: StepWindow, *, young: bool, steady: Array) -> Array:
    """Move baselines a little towards their current values, where those are `steady`."""
    elapsed = float(window["length"][-window.fresh :].sum())
    weight = min(elapsed / _FOLLOW_S, window.fresh / _FOLLOW_STEPS)
    moved = np.where(steady & (current == current), usual + weight * (current - usual), usual)
    became_faster = (current < _FASTER_RATIO * usual) & young
    return np.where(np.isnan(usual) | became_faster, current, moved)


class Phase(Saved):
    """A baseline that the job has left. The fields are those of `StepBaseline`."""

    usual_s: float
    operations: float
    taken: float
    lasted_s: float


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
    # The time spent in this phase, and the steps since the job came back to it.
    lasted_s: float = 0.0
    phase_steps: int = RECENT_STEPS
    former: Phase | None = None

    @property
    def young(self) -> bool:
        """Whether baselines should follow any speed-up at once."""
        return self.steps < _YOUNG_STEPS or self.may_include_fault

    def update(self, window: StepWindow, *, has_incident: bool, explained: float = 0.0) -> None:
        """`explained` is the share of step time that slow ranks cost, and 1 while they are only suspects."""
        self.steps += window.fresh
        self.total_steps += window.fresh
        self.phase_steps += window.fresh
        self.lasted_s += float(window["length"][-window.fresh :].sum())
        self.may_include_fault |= has_incident and self.young
        if len(window) < BASELINE_STEPS:
            return
        operations = median_of_all(window["operations"][-BASELINE_STEPS:])
        if self.former and self._return_to(self.former, window, operations, explained):
            return
        if min(self.steps, self.phase_steps) < BASELINE_STEPS:
            return
        if _is_other_work(operations, self.operations):
            self._leave_phase()
            former = self.former
            self.restart()
            self.former = former
            return
        if np.isnan(self.operations):
            self.operations, self.taken = operations, float(window["start"][-BASELINE_STEPS // 3])
        recent = min(self.steps, self.phase_steps, RECENT_STEPS)
        current = window.step_time(recent)
        # If many steps have a pause, the median is often low by chance. After a speed-up, nearly all are.
        has_sped_up = current < _FASTER_RATIO * self.usual_s and bool(
            np.mean(window["length"][-min(recent, BASELINE_STEPS) :] < (current + self.usual_s) / 2)
            > _NEARLY_ALL
        )
        latest = min(current, window.step_time(BASELINE_STEPS))
        is_new_phase = has_sped_up and latest < _SHORTER_PHASE_RATIO * self.usual_s
        if is_new_phase:
            self._leave_phase()
        self.usual_s = float(
            adapt_baseline(
                np.array(self.usual_s),
                np.array(current),
                window,
                young=is_new_phase or (has_sped_up and self.young),
                steady=np.array(not has_incident),
            )
        )

    def _leave_phase(self) -> None:
        """Remember the current phase, unless one that has lasted longer is remembered."""
        if not self.former or self.former.lasted_s < self.lasted_s:
            self.former = Phase(self.usual_s, self.operations, self.taken, self.lasted_s)
            self.lasted_s = 0.0

    def _return_to(self, former: Phase, window: StepWindow, operations: float, explained: float) -> bool:
        """Take the baseline of the former phase if the job is back in it. Forget one that has ended."""
        is_other_work = _is_other_work(self.operations, former.operations) or self.steps < BASELINE_STEPS
        may_evaluate = is_other_work or self.usual_s < _EVALUATION_RATIO * former.usual_s
        kept_s = min(max(2 * former.lasted_s, _MIN_PHASE_KEPT_S * may_evaluate), _MAX_PHASE_KEPT_S)
        if self.lasted_s > kept_s:
            self.former = None
            return False
        step = window.step_time(BASELINE_STEPS)
        if _is_other_work(operations, former.operations):
            return False
        if not is_other_work:
            # A warm-up is shorter than what follows it, and only the same step time is a return to it.
            was_main = self.lasted_s < former.lasted_s and (may_evaluate or step > former.usual_s)
            is_back = was_main or abs(step / former.usual_s - 1) < _SAME_PHASE_RATIO
            # Steps that are longer because of a slow rank are no phase.
            unexplained_s = step * (1 - EXPLAINED_MARGIN * explained)
            if not (is_back and unexplained_s > (1 + _SAME_PHASE_RATIO) * self.usual_s):
                return False
        else:
            # What the detectors have learned holds for the other work, so they must start again.
            self.steps = 0
        self.usual_s, self.operations, self.taken = former.usual_s, former.operations, former.taken
        self.lasted_s, self.phase_steps, self.former = self.lasted_s + former.lasted_s, 0, None
        return True

    def is_of_other_work(self, window: StepWindow) -> bool:
        """Tell whether the last steps have other calls than the baseline, which is about to restart."""
        return _is_other_work(median_of_all(window["operations"][-BASELINE_STEPS:]), self.operations)

    def rise(self, window: StepWindow, steps: int, since: float) -> float:
        """Return how much longer the last steps are than those before a time, or NaN if none were seen."""
        return window.step_time(steps) - self.usual_s if since >= self.taken else np.nan

    def restart(self) -> None:
        self.usual_s = self.operations = self.taken = np.nan
        self.steps, self.may_include_fault = 0, False
        self.lasted_s, self.former = 0.0, None


def _is_other_work(operations: float, before: float) -> bool:
    return max(operations / before, before / operations) > _OTHER_WORK_RATIO
