"""What each rank does during a stall: work, wait for a child, wait for data, or nothing."""

import msgspec
import numpy as np

from rankwatch._internal.model.columns import Array, Columns
from rankwatch.v1.measures_pb2 import Measure
from stream_processors.engine.detectors.base import View
from stream_processors.engine.detectors.hang.wait_graph import spinning_gpus, working_gpus
from stream_processors.engine.state.job_state import JobState
from stream_processors.engine.support.arrays import widen
from stream_processors.engine.support.state_codec import Saved

# The kinds of activity.
# The rank moves data, uses its GPU or fetches batches, which an endless loop does not do.
WORKS = 0
# It or a child uses a core.
COMPUTES = 1
# Its data-loader workers use a core.
LOADS = 2
# It waits for a child that it has just started, or for storage to take what it has just written.
DELEGATES = 3
_KINDS = 4

# Agents read a paused rank every two seconds, and up to three times less often on a crowded node.
RECENT_S = 8.0
# Heartbeats, watchdogs and polling threads use less of a core than this.
_IDLE_RATIO = 0.05
# A rank that is known to wait for data needs this much to count as busy. Each gloo group polls on a thread.
_STARVED_IDLE_RATIO = 0.25
# Logs and metrics are less than this.
_WORK_BYTES_PER_S = 500e3
_IO = (
    Measure.MEASURE_IO_READ_BYTES_PER_S,
    Measure.MEASURE_IO_WRITE_BYTES_PER_S,
    Measure.MEASURE_TCP_TRANSMIT_BYTES_PER_S,
)
# A rank that spends more of its time than this in its data loader gets no batch from it.
_NO_BATCH_RATIO = 0.99
_ON_STORAGE_RATIO = 0.5
# A child may start a little before the last progress is reported.
_CHILD_EARLY_S = 3.0


def _never() -> Array:
    return np.zeros((_KINDS, 0))


class Activity(Saved):
    """Job times by kind and rank, for the current stall. A sign counts once it has been seen twice."""

    seen: Array = msgspec.field(default_factory=_never)
    confirmed: Array = msgspec.field(default_factory=_never)
    # By rank: when its node last sent a batch, as of the last update.
    heard: Array = msgspec.field(default_factory=lambda: np.zeros(0))
    # By rank: it has written much during this stall.
    wrote: Array = msgspec.field(default_factory=lambda: np.zeros(0, bool))

    def update(self, view: View, moved: float) -> None:
        """Take in the samples of an evaluation without progress."""
        job, now, ranks = view.job, view.now, len(view.topology)
        # The first update comes some seconds into the stall, and before a hang can be due.
        self.heard = widen(self.heard, ranks, moved + view.thresholds.hang_after_s - RECENT_S)
        heard = job.coverage.received[view.topology.node]
        self.carry_on(now, heard > self.heard + RECENT_S)
        self.heard = heard

        def sample(measure: int) -> Array:
            return sampled(view.samples, measure, ranks)

        # The lower of the two ignores a short burst, and still shows at once that work has ended.
        own = np.minimum(
            sample(Measure.MEASURE_CPU_USED_RATIO), job.gauges.smoothed(Measure.MEASURE_CPU_USED_RATIO)
        )
        least = np.where(starved(job), _STARVED_IDLE_RATIO, _IDLE_RATIO)
        data_wait = sample(Measure.MEASURE_DATA_WAIT_RATIO)
        self.wrote |= sample(Measure.MEASURE_IO_WRITE_BYTES_PER_S) >= _WORK_BYTES_PER_S
        has_new_child = sample(Measure.MEASURE_CHILD_AGE_S) <= now - moved + _CHILD_EARLY_S

        signs = np.zeros((_KINDS, ranks), bool)
        signs[WORKS] = (
            np.any([sample(measure) >= _WORK_BYTES_PER_S for measure in _IO], axis=0)
            # With an idle host, the GPU's work is another process's.
            | (working_gpus(job) & (own >= _IDLE_RATIO))
            | ((data_wait > 0) & (data_wait < _NO_BATCH_RATIO))
        )
        signs[COMPUTES] = sample(Measure.MEASURE_CHILD_CPU_USED_RATIO) >= least
        if (is_busy := own >= least).any():
            # A host that waits for a kernel keeps a core busy.
            signs[COMPUTES] |= is_busy & ~spinning_gpus(job)
        signs[LOADS] = sample(Measure.MEASURE_LOADER_CPU_USED_RATIO) >= least
        signs[DELEGATES] = (has_new_child | (self.wrote & on_storage(job))) & ~waits_for_data(job)
        # These waits do not come in bursts, so one sample is enough.
        self.seen[DELEGATES, signs[DELEGATES]] = now
        self.confirmed[signs & (self.seen >= now - RECENT_S)] = now
        self.seen[signs] = now

    def carry_on(self, now: float, unseen: Array) -> None:
        """A capture or a gap has left ranks without samples. Assume that work went on, and none was idle."""
        self._grow(len(unseen))
        assumed = self.confirmed > widen(self.heard, len(unseen), now) - RECENT_S
        assumed[COMPUTES] = True
        assumed &= unseen
        self.confirmed[assumed] = self.seen[assumed] = now

    def last(self, ranks: Array, *kinds: int) -> float:
        """Return when any of the chosen ranks last showed one of these kinds of activity, or of any kind."""
        self._grow(len(ranks))
        return float(self.confirmed[list(kinds or range(_KINDS))][:, ranks].max(initial=-np.inf))

    def _grow(self, ranks: int) -> None:
        self.seen, self.confirmed = widen(self.seen, ranks, -np.inf), widen(self.confirmed, ranks, -np.inf)
        self.wrote = widen(self.wrote, ranks, False)


def sampled(samples: Columns, measure: int, ranks: int) -> Array:
    """Return by rank the value that came in this evaluation, or NaN."""
    values = np.full(ranks, np.nan)
    if samples:
        rows = samples["measure"] == measure
        values[samples["rank"][rows]] = samples["value"][rows]
    return values


def waits_for_data(job: JobState) -> Array:
    """Tell by rank whether the probe sees it wait in its data loader."""
    return np.asarray(job.gauges.latest(Measure.MEASURE_DATA_WAIT_RATIO) >= _NO_BATCH_RATIO)


def on_storage(job: JobState) -> Array:
    """Tell by rank whether it or one of its data-loader workers is blocked on storage."""
    return np.asarray(
        (job.gauges.latest(Measure.MEASURE_BLOCKED_ON_STORAGE) > 0)
        | (job.gauges.latest(Measure.MEASURE_IO_WAIT_RATIO) >= _ON_STORAGE_RATIO)
    )


def may_flush(job: JobState) -> Array:
    """Tell by rank whether it is blocked on storage outside its data loader, as in an fsync."""
    in_loader = waits_for_data(job) | (job.gauges.latest(Measure.MEASURE_LOADER_BLOCKED_RATIO) > 0)
    return np.asarray(on_storage(job) & ~in_loader)


def starved(job: JobState) -> Array:
    """Tell by rank whether anything shows that its data does not come."""
    blocked = job.gauges.latest(Measure.MEASURE_LOADER_BLOCKED_RATIO) > 0
    return np.asarray(waits_for_data(job) | on_storage(job) | blocked)


def is_sampled(job: JobState) -> Array:
    """Tell by rank whether its CPU use is known. A rank without samples is never taken for idle."""
    return np.asarray(np.isfinite(job.gauges.latest(Measure.MEASURE_CPU_USED_RATIO)))
