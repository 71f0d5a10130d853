"""Puts a job's memory samples into the floors of each measure."""

import msgspec
import numpy as np

from rankwatch._internal.model.columns import MEASURE_NAMES, Array, Columns
from stream_processors.engine.detectors.base import View
from stream_processors.engine.detectors.memory.floors import Floors, Notes
from stream_processors.engine.detectors.memory.pools import GPU, POOLS, Pool
from stream_processors.engine.support.state_codec import Saved

# Steps have paused when none has come for this long, or for this many usual steps. A shorter phase of loading
# fills too few buckets to look like growth.
_PAUSE_S = 30.0
_PAUSE_STEPS = 3
_TRACKED = sorted(measure for pool in POOLS for measure in pool.measures)
# For each measure, its index in `_TRACKED`, or -1.
_PLACE = np.full(1 << 16, -1, np.int8)
_PLACE[_TRACKED] = range(len(_TRACKED))


def _extremes(samples: Columns, ranks: int) -> dict[int, tuple[Array, Array, Array]]:
    """Return each rank's lowest and highest sample and their number, for each measure that has any."""
    if not samples:
        return {}
    place = _PLACE.take(samples["measure"])
    rows = (place >= 0).nonzero()[0]
    place = place.take(rows).astype(np.intp)
    cell, value = place * ranks + samples["rank"].take(rows), samples["value"].take(rows)
    lowest, highest = np.full((2, len(_TRACKED), ranks), np.nan)
    np.fmin.at(lowest.ravel(), cell, value)
    np.fmax.at(highest.ravel(), cell, value)
    count = np.bincount(cell, minlength=lowest.size).reshape(lowest.shape)
    return {
        _TRACKED[row]: (lowest[row], highest[row], count[row])
        for row in np.bincount(place).nonzero()[0].tolist()
    }


def least_bytes(view: View, measure: int) -> float:
    on_gpu = measure in GPU.measures
    return view.thresholds.gpu_growth_bytes if on_gpu else view.thresholds.host_growth_bytes


def _follow_run(run: list[float], view: View, *, goes_on: bool) -> float:
    """Update the first and last time of a run of steps. Return the first, or infinity in a pause."""
    coverage = view.job.coverage
    if run and (
        view.replaced or view.utc_s - run[1] > np.fmax(_PAUSE_S, _PAUSE_STEPS * view.baseline.usual_s)
    ):
        run.clear()
    # Time in which the job was not watched does not count as a pause.
    if goes_on or (run and (coverage.partial.any() or coverage.disturbed.any())):
        run[:] = run[0] if run else view.utc_s, view.utc_s
    return run[0] if run else np.inf


class Tracks(Saved):
    """The floors of every measure that has had a sample."""

    # Both are by the measure's name.
    floors: dict[str, Floors] = msgspec.field(default_factory=dict, name="tracks")
    notes: dict[str, Notes] = msgspec.field(default_factory=dict)
    # The first and last time of the current run of steps, and of the current run of marks. Only marks prove
    # that loading is over, because broadcasting weights layer by layer also looks like steps.
    stepping: list[float] = msgspec.field(default_factory=list)
    marking: list[float] = msgspec.field(default_factory=list)

    def get(self, measure: int) -> Floors | None:
        return self.floors.get(MEASURE_NAMES[measure])

    def notes_of(self, measure: int) -> Notes:
        return self.notes[MEASURE_NAMES[measure]]

    def of(self, pool: Pool) -> list[Floors]:
        return [floors for measure in pool.measures if (floors := self.get(measure))]

    @property
    def marking_since(self) -> float:
        return self.marking[0] if self.marking else np.inf

    def is_due(self, now: float) -> bool:
        """Tell whether a bucket has ended. Those of all measures end together."""
        return bool(self.floors) and next(iter(self.floors.values())).is_due(now)

    def follow_ranks(self, view: View) -> None:
        """Make room for new ranks, and forget the processes that have been replaced."""
        if len(self.notes) < len(self.floors):
            # The first release stored no notes.
            self.notes = {name: Notes() for name in self.floors}
        ranks = len(view.topology)
        for name, floors in self.floors.items():
            floors.grow(ranks)
            self.notes[name].grow(ranks)
            if view.replaced:
                floors.forget(view.replaced)
                self.notes[name].forget(view.replaced)

    def update(self, view: View) -> None:
        """Look for growth in the buckets that have ended, and add the new samples. Follow the ranks first."""
        job, now, ranks = view.job, view.utc_s, len(view.topology)
        was_stepping = bool(self.stepping)
        stepping_since = _follow_run(self.stepping, view, goes_on=job.saw_marks or job.steps.window.fresh > 0)
        if self.stepping and not (was_stepping or view.baseline.steps):
            # A job that has only now begun to step was not steady before. That was a lull in its start-up.
            for each in self.floors.values():
                each.steady = np.full_like(each.steady, np.nan)
        _follow_run(self.marking, view, goes_on=job.saw_marks)
        if self.is_due(now):
            settled = view.baseline.steps > 0 or bool(self.stepping) or not len(job.topology.memberships.rank)
            for measure in _TRACKED:
                if floors := self.get(measure):
                    notes, least = self.notes_of(measure), least_bytes(view, measure)
                    floors.advance(
                        notes, now, view.thresholds, least, settled=settled, stepping_since=stepping_since
                    )
            # The GPU's measures show one growth. When it stops in one, a noisier one must not find it late.
            for floors in (on_gpu := self.of(GPU)):
                floors.stopped = np.fmax.reduce([each.stopped for each in on_gpu])
        for measure, extremes in _extremes(view.samples, ranks).items():
            name = MEASURE_NAMES[measure]
            if name not in self.floors:
                self.floors[name], self.notes[name] = Floors.empty(now), Notes()
                self.floors[name].grow(ranks)
                self.notes[name].grow(ranks)
            self.floors[name].add(self.notes[name], *extremes)
