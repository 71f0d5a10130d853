"""Decides whether a job that has stopped moving is hung.

`workload` says whether the job moves, `stall` what the evidence shows, and `patience` how long that may last.
"""

import msgspec
import numpy as np

from stream_processors.engine.detectors.base import Verdict, View
from stream_processors.engine.detectors.hang import wording
from stream_processors.engine.detectors.hang.activity import RECENT_S, Activity
from stream_processors.engine.detectors.hang.calls import Mismatch
from stream_processors.engine.detectors.hang.mismatch import find_mismatch
from stream_processors.engine.detectors.hang.patience import Pauses, wait_of
from stream_processors.engine.detectors.hang.stall import SUBJECT, Proof, Stall, examine
from stream_processors.engine.detectors.hang.wait_graph import trace_waits
from stream_processors.engine.detectors.hang.workload import Workload, shows_collectives
from stream_processors.engine.support.state_codec import Saved

# A stall must also last longer than this many steps.
_STEPS = 3


class _State(Saved):
    # In job time: the last sign of progress.
    moved: float = np.nan
    # The longest pause that was too short to be examined.
    short_pause_s: float = msgspec.field(default=0.0, name="longest_pause_s")
    workload: Workload = msgspec.field(default_factory=Workload)
    pauses: Pauses = msgspec.field(default_factory=Pauses)
    # The rest is about the current stall.
    stands_still: bool = False
    warning: str = ""
    activity: Activity | None = None
    # It is kept, because the calls that show it may be too old for a replay.
    mismatch: Mismatch | None = None


class HangDetector:
    """One incident for the job."""

    name = "hang"

    def __init__(self) -> None:
        self.state = _State()

    @property
    def warning(self) -> str:
        """What to say of a job that should be moving and is not. Empty for any other job."""
        return self.state.warning

    def evaluate(self, view: View) -> Verdict | None:
        """Check how long the job has made no progress."""
        job, state = view.job, self.state
        if view.recording_ended:
            stall = self._examine(view, is_overdue=True) if shows_collectives(job) else None
            return Verdict([wording.describe(view, stall, state.moved)]) if stall else None

        if view.replaced:
            state.workload = Workload()
        moved = state.workload.moved(view)
        capturing = bool((job.coverage.disturbed[job.topology.node] & job.live).any())
        if moved or view.replaced or np.isnan(state.moved) or self._is_unwatched(view):
            self._start_again(view, by_itself=moved and not (capturing or view.replaced))
            return Verdict(cleared={SUBJECT}) if moved else None
        if not (state.workload.moves or shows_collectives(job)):
            return None

        still_s, timeout_s = view.now - state.moved, self._timeout_s(view)
        # The activity of the last few seconds is all that a verdict needs.
        if still_s < view.thresholds.hang_after_s - view.thresholds.calm_interval_s:
            return None
        activity = state.activity = state.activity or Activity()
        if capturing:
            activity.carry_on(view.now, len(job.topology))
            # Writing a profile stalls the job. A real hang lasts longer, and is reported after the capture.
            if not view.open_subjects:
                return None
        else:
            activity.update(view, state.moved)
        view.needs_evaluation |= abs(still_s - timeout_s) <= view.thresholds.calm_interval_s
        if still_s < view.thresholds.hang_after_s:
            return None

        state.stands_still = still_s >= timeout_s
        stall = self._examine(view, is_overdue=state.stands_still)
        nobody_waits = stall is None or stall.proof == Proof.STOPPED
        if state.stands_still and nobody_waits and not state.pauses.is_fault:
            state.workload.is_resting |= view.now - activity.last(job.live) > RECENT_S
        if stall is None:
            is_stalled = state.stands_still and state.workload.must_move(view)
            state.warning = wording.warning(still_s, None, np.inf) if is_stalled else ""
            return None

        wait = wait_of(view, stall, activity, state.moved, has_begun=state.workload.has_begun(view))
        limit_s = state.pauses.limit_s(wait, view.now, state.short_pause_s)
        state.pauses.note(stall, wait)
        state.warning = wording.warning(still_s, wait, limit_s)
        # An open hang stays open until the job moves.
        if stall.proof == Proof.CERTAIN or wait.elapsed_s >= limit_s or view.open_subjects:
            return Verdict([wording.describe(view, stall, state.moved)])
        view.needs_evaluation = True
        return None

    def _is_unwatched(self, view: View) -> bool:
        """Tell whether progress may have been missed, as while uprobes are detached."""
        job = view.job
        partial = job.coverage.partial[job.topology.node] & job.live
        if shows_collectives(job):
            return bool(partial[job.topology.memberships.rank].any())
        return bool(self.state.workload.training_moves and partial.any())

    def _start_again(self, view: View, *, by_itself: bool) -> None:
        state = self.state
        by_itself = by_itself and (view.baseline.total_steps > 0 or state.workload.has_begun(view))
        if state.stands_still or state.pauses.is_fault:
            state.pauses.end(view.now, by_itself=by_itself)
        elif by_itself and not view.open_subjects:
            state.short_pause_s = float(np.fmax(state.short_pause_s, view.now - state.moved))
        state.moved, state.stands_still, state.warning = view.now, False, ""
        state.activity = state.mismatch = None

    def _timeout_s(self, view: View) -> float:
        step_s = np.fmax(view.job.steps.window.step_time(), view.baseline.usual_s)
        if not shows_collectives(view.job):
            step_s = self.state.workload.gap_s
        return float(np.fmax(view.thresholds.hang_after_s, _STEPS * step_s))

    def _examine(self, view: View, *, is_overdue: bool) -> Stall | None:
        """Calls that differ can never meet, so they need not wait for several long steps to pass."""
        job, state = view.job, self.state
        waits = trace_waits(job, view.now - view.thresholds.silent_after_s, ends_only=view.recording_ended)
        state.mismatch = state.mismatch or find_mismatch(job, waits)
        if not (is_overdue or state.mismatch):
            return None
        stall = examine(view, waits, state.moved, state.workload, state.mismatch)
        state.mismatch = state.mismatch or (stall.mismatch if stall else None)
        return stall
