"""Follows the ranks whose loss is NaN or infinite, and finds the rank on which that began."""

import msgspec
import numpy as np

from rankwatch._internal.model.columns import Array
from rankwatch.v1.events_pb2 import Mark
from rankwatch.v1.measures_pb2 import Measure
from stream_processors.engine.state.job_state import JobState
from stream_processors.engine.support.arrays import widen
from stream_processors.engine.support.state_codec import Saved, no_values

# A sample is bad if this share of its losses is not finite. A step may have three losses, with one broken.
_BAD_RATIO = 0.3
# Bad samples in a row. A loss scale can overflow twice in a row on all ranks.
_SAMPLES_ON_MOST_RANKS = 3
# Among thousands of ranks that each skip a bad batch now and then, some skip several in a row.
_SAMPLES_ON_FEW_RANKS = 8
# Ranks begin one step within this time of each other, even on a busy host.
_JITTER_S = 0.01
# Gradients spread a NaN in one step. A mark that is this many steps before all others has another cause.
_MAX_LEAD_STEPS = 8


class NotFinite(Saved):
    """By rank index. The arrays are empty until a loss is not finite. Times are in job time."""

    bad_samples: Array = msgspec.field(default_factory=no_values)
    bad_since: Array = msgspec.field(default_factory=no_values)
    # When the step began in which the rank's loss last stopped being finite.
    marked: Array = msgspec.field(default_factory=no_values)

    def update(self, job: JobState, ratios: Array | None, now: float) -> None:
        """Take in one evaluation's marks, and its samples of the share of losses that were not finite."""
        is_mark = job.marks["mark"] == Mark.MARK_LOSS_NOT_FINITE if job.marks else np.zeros(0, bool)
        if not (len(self.marked) or is_mark.any() or (ratios is not None and (ratios >= _BAD_RATIO).any())):
            return
        size = len(job.topology)
        self.bad_samples = widen(self.bad_samples, size, 0)[:size]
        self.bad_since, self.marked = widen(self.bad_since, size)[:size], widen(self.marked, size)[:size]
        if is_mark.any():
            ranks, self.marked = job.marks["rank"][is_mark], self.marked.copy()
            times = job.marks["time"][is_mark] + job.clocks.shift[job.topology.node[ranks]]
            np.fmax.at(self.marked, ranks, times)
        if ratios is not None:
            is_bad = ratios >= _BAD_RATIO
            self.bad_since = np.where(is_bad & (self.bad_samples == 0), now, self.bad_since)
            self.bad_samples = np.where(ratios < _BAD_RATIO, 0, self.bad_samples + is_bad)

    def bad(self, job: JobState) -> Array:
        """Return the running ranks whose latest sample was bad."""
        if not len(self.bad_samples):
            return np.zeros(0, np.intp)
        return np.flatnonzero((self.bad_samples > 0) & job.live)

    def judged(self, job: JobState) -> int:
        """Return how many ranks report a loss. In a pipeline, only the last stage does."""
        reports = np.isfinite(job.gauges.latest(Measure.MEASURE_LOSS_NOT_FINITE_RATIO))
        return int(np.count_nonzero((reports | (self.bad_samples > 0)) & job.live))

    def lasting(self, job: JobState, since: float) -> Array:
        """Return the ranks that have been bad from `since` on, for more samples than chance explains."""
        ranks = self.bad(job)
        ranks = ranks[(self.bad_since[ranks] <= since) & (self.bad_samples[ranks] >= _SAMPLES_ON_MOST_RANKS)]
        if 2 * len(ranks) > self.judged(job):
            return ranks
        return np.asarray(ranks[self.bad_samples[ranks] >= _SAMPLES_ON_FEW_RANKS])

    def first(self, job: JobState) -> Array:
        """Return the one rank whose loss stopped being finite a step before all others, or no rank."""
        ranks = self.bad(job)
        marked, step_s = self.marked[ranks], job.last_steps.length
        if len(ranks) < 2 or np.isnan(marked).any():
            return ranks[:0]
        order = np.argsort(marked)
        lead_s = marked[order[1]] - marked[order[0]]
        # Every comparison is false if the step time or the clocks' error is unknown.
        is_clear = lead_s > step_s / 2 and lead_s > _JITTER_S + job.clock_error(ranks)
        return np.asarray(ranks[order[:1]]) if is_clear and lead_s < _MAX_LEAD_STEPS * step_s else ranks[:0]
