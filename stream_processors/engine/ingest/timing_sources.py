"""Chooses the timing source that gives a job's steps, and the source of device times that adds to it."""

import numpy as np

from rankwatch._internal.model.columns import Array
from rankwatch.v1.events_pb2 import Timing
from stream_processors.engine.ingest.graph_launches import GRAPH_SOURCE
from stream_processors.engine.ingest.topology import Memberships, TimingSource
from stream_processors.engine.support.arrays import widen

# Best first, by how much each can show.
_TIMINGS = (
    Timing.TIMING_DEVICE,
    Timing.TIMING_BLOCKING,
    Timing.TIMING_DEVICE_DURATION,
    Timing.TIMING_ENQUEUE,
)
_DEVICE_TIMINGS = (Timing.TIMING_DEVICE, Timing.TIMING_DEVICE_DURATION)
# These rows start when the host queued them, so they can replace enqueue times. They may stop at any time.
PROBE_DURATIONS = TimingSource("probe", Timing.TIMING_DEVICE_DURATION)
# Activity decays over this many evaluations with operations: by default a minute, and a few seconds.
_MEMORY = 60
_SHORT_MEMORY = 4
# A source must cover this share of the ranks that the widest source covers.
_REACH_RATIO = 0.9
# Below this share of the busiest source's operations, a source is sampled or minor, like a gloo barrier.
_FULL_RATIO = 0.5
# A lower share is enough for the current source, so that the choice does not flap, and for gloo.
_KEPT_RATIO = 0.2
# Device times must be almost complete, because a wait that is not seen looks like work.
_FULL_DEVICE_RATIO = 0.95
_KEPT_DEVICE_RATIO = 0.85


class SourceChooser:
    """Tracks how many operations each timing source has, and chooses by that."""

    def __init__(self) -> None:
        self.chosen: TimingSource | None = None
        # Device times that add to a chosen source of enqueue times. They may be sampled or temporary.
        self.device: TimingSource | None = None
        # Decaying counts of operations: by membership, and over a shorter time by source.
        self._activity = np.zeros(0)
        self._recent = np.zeros(0)

    def update(self, memberships: Memberships, active: Array, *, eager: bool) -> None:
        """Count the memberships of new operations. An `eager` job runs its backward passes outside graphs."""
        sources = list(memberships.sources)
        if len(sources) == 1:
            self.chosen = sources[0]
            self.device = self.chosen if self.chosen == PROBE_DURATIONS else None
            return
        counts = np.bincount(active, minlength=len(memberships.rank))
        self._activity = widen(self._activity, len(counts), 0) * (1 - 1 / _MEMORY) + counts
        self._recent = widen(self._recent, len(sources), 0) * (1 - 1 / _SHORT_MEMORY)
        self._recent += np.bincount(memberships.source, counts, len(sources))
        recent = dict(zip(sources, self._recent.tolist(), strict=True))
        least = max(recent.values()) * (_KEPT_RATIO if self.chosen == GRAPH_SOURCE else _FULL_RATIO)
        if not eager and recent.get(GRAPH_SOURCE, 0) >= least:
            self.chosen, self.device = GRAPH_SOURCE, None
            return
        self.chosen = min(self._full(memberships), key=self._preference)
        timed = [source for source in sources if source.timing in _DEVICE_TIMINGS]
        if step_timing(self.chosen) != Timing.TIMING_ENQUEUE or not timed:
            self.device = None
        else:
            self.device = max(timed, key=lambda source: recent[source] * (2 if source == self.device else 1))

    def _full(self, memberships: Memberships) -> list[TimingSource]:
        """Return the sources that cover nearly all of the job's ranks and operations, or else the busiest."""
        numbers = {source: number for source, number in memberships.sources.items() if source != GRAPH_SOURCE}
        totals = np.bincount(memberships.source, self._activity, len(memberships.sources))
        busy = {source: totals[number] for source, number in numbers.items()}
        reach = {
            source: len(np.unique(memberships.rank[(memberships.source == number) & (self._activity > 0.1)]))
            for source, number in numbers.items()
        }
        full = [
            source
            for source in numbers
            if reach[source] >= _REACH_RATIO * max(reach.values())
            and busy[source] >= max(busy.values()) * self._least_share(source)
        ]
        return full or [max(busy, key=busy.__getitem__)]

    def _least_share(self, source: TimingSource) -> float:
        if source.timing in _DEVICE_TIMINGS and source != PROBE_DURATIONS:
            return _KEPT_DEVICE_RATIO if source == self.chosen else _FULL_DEVICE_RATIO
        return (
            _KEPT_RATIO if source == self.chosen or source.timing == Timing.TIMING_BLOCKING else _FULL_RATIO
        )

    def _preference(self, source: TimingSource) -> tuple[bool, int, bool, str]:
        order = _TIMINGS.index(source.timing) if source.timing in _TIMINGS else len(_TIMINGS)
        return source == PROBE_DURATIONS, order, source != self.chosen, source.name


def step_timing(source: TimingSource) -> Timing.ValueType:
    """Return the kind of timing by which a source's steps are reduced."""
    return Timing.TIMING_ENQUEUE if source == PROBE_DURATIONS else source.timing
