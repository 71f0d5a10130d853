"""Decides whether a job that has stopped moving is hung.

`workload` says whether the job moves, `stall` what the evidence shows, and `patience` how long that may last.
"""

import msgspec
import numpy as np

from stream_processors.engine.detectors.base import Verdict, View
from stream_processors.engine.detectors.hang import wording
from stream_processors.engine.detectors.hang.activity import DELEGATES, RECENT_S, WORKS, Activity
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
    # The job has moved since it was last called hung. That incident stays open for a few seconds more.
    moved_since_hang: bool = False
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
        # What the last search for a mismatch had to go on. It only saves time, so it is not checkpointed.
        self._searched: tuple[object, ...] = ()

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
            state.moved_since_hang |= moved
            return Verdict(cleared={SUBJECT}) if moved else None
        if not (state.workload.moves or shows_collectives(job)):
            return None

        still_s, timeout_s = view.now - state.moved, self._timeout_s(view, state.workload.gap_s)
        # The activity of the last few seconds is all that a verdict needs.
        if still_s < view.thresholds.hang_after_s - view.thresholds.calm_interval_s:
            return None
        activity = state.activity = state.activity or Activity()
        if capturing:
            activity.carry_on(view.now, np.ones(len(job.topology), bool))
            # Writing a profile stalls the job. A real hang lasts longer, and is reported after the capture.
            if not self._is_hung(view):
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
            return self._no_new_hang(view, activity)

        wait = wait_of(view, stall, activity, state.moved, has_begun=state.workload.has_begun(view))
        limit_s = state.pauses.limit_s(wait, view.now, state.short_pause_s)
        state.pauses.note(stall, wait)
        state.warning = wording.warning(still_s, wait, limit_s)
        # An open hang stays open until the job moves, but other ranks get their full time before any blame.
        is_hung = self._is_hung(view)
        goes_on = is_hung and not _blames_others(view, stall)
        if goes_on or stall.proof == Proof.CERTAIN or wait.elapsed_s >= limit_s:
            state.moved_since_hang = False
            return Verdict([wording.describe(view, stall, state.moved)])
        view.needs_evaluation = True
        return Verdict(unchanged={SUBJECT}) if is_hung else self._no_new_hang(view, activity)

    def _is_hung(self, view: View) -> bool:
        return bool(view.open_subjects) and not self.state.moved_since_hang

    def _no_new_hang(self, view: View, activity: Activity) -> Verdict | None:
        """Work after a hang shows that it is over. One move alone may be a rank that has timed out."""
        works = view.now - activity.last(view.job.live, WORKS, DELEGATES) <= RECENT_S
        return Verdict(cleared={SUBJECT}) if self.state.moved_since_hang and works else None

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
            pause_s = view.now - state.moved
            # A longer time that was not examined was a gap in the data.
            if state.short_pause_s < pause_s <= self._timeout_s(view, gap_s=0.0):
                state.short_pause_s = pause_s
        state.moved, state.stands_still, state.warning = view.now, False, ""
        state.activity = state.mismatch = None

    def _timeout_s(self, view: View, gap_s: float) -> float:
        """`gap_s` stands for the step time if no collectives are seen."""
        step_s = np.fmax(view.job.steps.window.step_time(), view.baseline.usual_s)
        if not shows_collectives(view.job):
            step_s = gap_s
        return float(np.fmax(view.thresholds.hang_after_s, _STEPS * step_s))

    def _examine(self, view: View, *, is_overdue: bool) -> Stall | None:
        """Calls that differ can never meet, so they need not wait for several long steps to pass."""
        job, state = view.job, self.state
        waits = trace_waits(job, view.now - view.thresholds.silent_after_s, ends_only=view.recording_ended)
        # A search reads every rank's past calls, and these do not change while the job stands still.
        known = (waits.current, waits.pending, waits.sees_ends)
        evidence = (state.moved, len(job.progress.waiting_calls), *map(np.count_nonzero, known))
        if not state.mismatch and (evidence != self._searched or view.recording_ended):
            state.mismatch, self._searched = find_mismatch(job, waits), evidence
        if not (is_overdue or state.mismatch):
            return None
        stall = examine(view, waits, state.moved, state.workload, state.mismatch)
        state.mismatch = state.mismatch or (stall.mismatch if stall else None)
        return stall


def _blames_others(view: View, stall: Stall) -> bool:
    """Tell whether the stall now has culprits, and the open hang names only other ranks."""
    blamed, culprits = view.open_subjects[SUBJECT], view.topology.rank[stall.culprits]
    return bool(blamed and len(culprits)) and not np.isin(culprits, blamed).any()
