"""How long a stall may last before it is a hang, by the evidence and by the job's past pauses."""

from enum import StrEnum
from typing import NamedTuple

import msgspec
import numpy as np

from rankwatch.anomalies import Cause
from stream_processors.engine.detectors.base import View
from stream_processors.engine.detectors.hang import activity as signs
from stream_processors.engine.detectors.hang.activity import RECENT_S, Activity
from stream_processors.engine.detectors.hang.stall import NO_DATA, Proof, Stall
from stream_processors.engine.support.state_codec import Saved

# A pause may be this many times as long as the longest before it.
_MARGIN = 2
# If nothing shows why all ranks are idle, they may wait for another job, as for the rollouts of a policy.
_UNEXPLAINED_RATIO = 1.5
# However long its past pauses, a job that gets no data is hung within three minutes.
_NO_DATA_RATIO = 2.5
# A hang that ended by itself within this time, or a few times its limit, was a pause. NCCL gives up by then.
_LONGEST_PAUSE_S = 600.0
_LIMITS_IN_A_PAUSE = 10
# A pause that has not come again for this long is no habit of the job. Checkpoints are more frequent.
_REMEMBERED_S = 12 * 3600.0
# These are faults even if they pass.
_FAULTS = (Cause.STORAGE, Cause.COLLECTIVE_MISMATCH)


class Doing(StrEnum):
    """What the ranks in question do. Each has its own limit, and its own longest pause."""

    WORKING = "working"
    BUSY = "busy"
    ON_GPUS = "on_gpus"
    IDLE = "idle"
    ALL_IDLE = "all_idle"


class Wait(NamedTuple):
    """How long ranks have been doing something, and the limit for that in a job with no past pauses."""

    doing: Doing
    elapsed_s: float
    limit_s: float
    # Past pauses never raise the limit beyond this.
    longest_s: float = np.inf


def wait_of(view: View, stall: Stall, activity: Activity, moved: float, *, has_begun: bool) -> Wait:
    """Judge the culprits by what they do, or all ranks if there is no culprit."""
    job, now, limits = view.job, view.now, view.thresholds
    if stall.proof == Proof.ON_GPUS and has_begun:
        return Wait(Doing.ON_GPUS, now - moved, limits.hang_after_s)
    somebody_waits = stall.proof != Proof.STOPPED
    named = bool(stall.culprits.any()) and somebody_waits
    # A rank whose agent has just gone silent may be the one that works.
    ranks = stall.culprits if named else ~job.topology.ended
    if stall.cause in NO_DATA:
        # A host that waits in a collective may keep a core busy.
        ranks = ranks & ~stall.waits.waiting

    worked = max(moved, activity.last(ranks, signs.WORKS))
    if now - worked <= RECENT_S and worked > moved:
        return Wait(Doing.WORKING, now - moved, limits.hang_working_after_s if somebody_waits else np.inf)

    # One rank's worker that computes while all others wait is stuck in a loop. All may fill their buffers.
    computed = activity.last(ranks, signs.COMPUTES, *(() if named else (signs.LOADS,)))
    is_saving = named and bool(signs.may_flush(job)[ranks].any())
    delegated = now if is_saving else activity.last(ranks, signs.DELEGATES)
    # A rank that no agent watches may be the one that the others wait for.
    unwatched = somebody_waits and not named and np.count_nonzero(job.live) < job.size
    unknown = (unwatched and stall.cause == Cause.UNKNOWN) or not signs.is_sampled(job)[
        ranks & job.live
    ].all()
    if not somebody_waits and (unknown or now - computed <= RECENT_S):
        return Wait(Doing.BUSY, now - worked, np.inf)
    if unknown or not has_begun or now - max(computed, delegated) <= RECENT_S:
        since = worked if somebody_waits else max(worked, computed)
        return Wait(Doing.BUSY, now - since, limits.hang_busy_after_s * (1 if has_begun else 2))

    elapsed_s = now - max(worked, computed, delegated)
    if stall.mismatch:
        return Wait(Doing.IDLE, elapsed_s, limits.hang_after_s, longest_s=limits.hang_after_s)
    if named:
        return Wait(Doing.IDLE, elapsed_s, limits.hang_after_s)
    if stall.cause in NO_DATA:
        return Wait(
            Doing.ALL_IDLE, elapsed_s, limits.hang_idle_after_s, _NO_DATA_RATIO * limits.hang_idle_after_s
        )
    return Wait(Doing.ALL_IDLE, elapsed_s, _UNEXPLAINED_RATIO * limits.hang_idle_after_s)


class Pauses(Saved):
    """The job's longest pauses that ended by themselves, by what its ranks did in them."""

    # The length, and when a pause of at least half that length last ended.
    longest: dict[str, tuple[float, float]] = msgspec.field(default_factory=dict)
    # The same lengths for the stall that is under way.
    current: dict[str, float] = msgspec.field(default_factory=dict)
    is_fault: bool = False

    def limit_s(self, wait: Wait, now: float, short_pause_s: float) -> float:
        """Return the limit for this job. `short_pause_s` is the longest that was too short to examine."""
        learned_s = _MARGIN * max(self._remembered_s(wait.doing, now), short_pause_s)
        return max(wait.limit_s, min(learned_s, wait.longest_s))

    def note(self, stall: Stall, wait: Wait) -> None:
        """Record one evaluation of the current stall."""
        too_long = wait.elapsed_s > max(_LONGEST_PAUSE_S, _LIMITS_IN_A_PAUSE * wait.limit_s)
        self.is_fault |= too_long or stall.proof == Proof.CERTAIN or stall.cause in _FAULTS
        # Where there is no limit, there is nothing to learn.
        if np.isfinite(wait.limit_s):
            self.current[wait.doing] = max(self.current.get(wait.doing, 0.0), wait.elapsed_s)

    def end(self, now: float, *, by_itself: bool) -> None:
        """Learn from the stall that has just ended, even if it was called a hang."""
        for doing, length_s in self.current.items() if by_itself and not self.is_fault else ():
            if _MARGIN * length_s >= (before_s := self._remembered_s(doing, now)):
                self.longest[doing] = (max(length_s, before_s), now)
        self.current, self.is_fault = {}, False

    def _remembered_s(self, doing: str, now: float) -> float:
        length_s, ended = self.longest.get(doing, (0.0, now))
        return length_s if now - ended <= _REMEMBERED_S else 0.0
