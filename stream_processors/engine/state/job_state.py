"""A job's recent past. Only its rank table and a stall snapshot are checkpointed."""

from collections.abc import Sequence

import numpy as np

from rankwatch._internal.model.columns import Array, Columns
from rankwatch._internal.model.thresholds import Thresholds
from rankwatch.v1.events_pb2 import Batch, Timing
from stream_processors.engine.clocks.alignment import Clocks
from stream_processors.engine.ingest.coverage import Coverage
from stream_processors.engine.ingest.decoding import decode
from stream_processors.engine.ingest.graph_launches import GRAPH_SOURCE, GraphLaunches
from stream_processors.engine.ingest.timing_sources import PROBE_DURATIONS, SourceChooser
from stream_processors.engine.ingest.topology import RankTable, TimingSource, Topology
from stream_processors.engine.state.gauges import Gauges
from stream_processors.engine.state.progress import ProgressTable
from stream_processors.engine.steps.device.segmenter import DeviceSegmenter
from stream_processors.engine.steps.segmenter import LastSteps, StepSegmenter
from stream_processors.engine.steps.step_window import StepWindow
from stream_processors.engine.support.arrays import distinct, select, widen

_TRUE_ENDS = (Timing.TIMING_BLOCKING, Timing.TIMING_DEVICE)
# Above this share of failed checks, a group's matching is wrong and not just noisy.
_UNMATCHED_RATIO = 0.25
# A rank with device times in none of this many steps is not being timed.
_TIMED_STEPS = 8


class JobState:
    """Runs each evaluation's batches through alignment, matching and the step window."""

    def __init__(self, members: RankTable, epoch_ns: int, thresholds: Thresholds) -> None:
        self.topology = Topology(members)
        self.coverage = Coverage(epoch_ns)
        self.clocks = Clocks()
        self.gauges = Gauges()
        self.world_size = 0
        # Operations that the last evaluation dropped because the job has too many groups or memberships.
        self.refused = 0
        # By rank: its process is running, and its node is sending batches.
        self.live = np.zeros(0, bool)
        self._thresholds = thresholds
        self._start_attempt()
        # A restored topology has ranks before any batch has come, and every array must have room for them.
        self.update((), 0.0, final=False)

    def _start_attempt(self) -> None:
        self.progress = ProgressTable()
        self.steps = StepSegmenter(TimingSource("", Timing.TIMING_UNSPECIFIED))
        # From a checkpoint. It is used in place of the step window until the next step.
        self.restored_steps: LastSteps | None = None
        self.clocks.relink()
        self._chooser = SourceChooser()
        self.graphs = GraphLaunches()
        self.device: DeviceSegmenter | None = None
        # Whether the last evaluation went from eager steps to graphs or back, which take different times.
        self.graph_mode_changed = False
        # Whether the last evaluation showed any progress.
        self.made_progress = False
        # Its marks, as in `DecodedEvents`.
        self.marks: Columns = {}

    def update(self, batches: Sequence[Batch], now: float, *, final: bool) -> tuple[Columns, list[int]]:
        """Take in one evaluation's batches. Return their samples, and the ranks that were replaced."""
        topology, coverage = self.topology, self.coverage
        batches = [batch for batch in batches if not coverage.is_stale(batch)]
        found, replaced = topology.update(batches)
        batches = [batch for batch, index in zip(batches, found, strict=True) if index]
        indexes = [index for index in found if index]
        if replaced:
            self.gauges.forget(replaced)
            self._start_attempt()
        coverage.grow(len(topology.table.nodes))
        for batch, index in zip(batches, indexes, strict=True):
            coverage.add(batch, index.node, now)
        if replaced:
            for node, name in enumerate(topology.table.nodes):
                if name not in topology.current_nodes:
                    coverage.remove(node, name)
        self.world_size = topology.table.world_size
        self.live = (
            ~topology.ended & (coverage.received >= now - self._thresholds.silent_after_s)[topology.node]
        )

        events = decode(batches, indexes, coverage)
        self.refused = events.left_out if topology.memberships.overfull else 0
        self.gauges.update(events.samples, len(topology), now)
        operations = self.graphs.add_launches(events.operations, events.marks, topology, now)
        self.progress.update(events, len(topology.memberships.rank), now)
        self.marks = events.marks
        self._choose_sources(operations, now)
        timed = self._of_source(operations, self.device.source) if self.device else {}
        # The probe's device times come seconds after the work, so they do not show that the job still moves.
        late = timed if self.device and self.device.source == PROBE_DURATIONS else {}
        self.made_progress = self.progress.moved or len(operations.get("membership", ())) > len(
            late.get("membership", ())
        )
        operations = self._of_source(operations, self.steps.source)
        self.clocks.update(operations if self.steps.timing in _TRUE_ENDS else {}, topology, coverage, now)
        if self._chooser.chosen:
            self.steps.update(
                operations,
                events.marks,
                topology,
                coverage,
                self.clocks,
                live=self.live,
                world_size=self.world_size,
                final=final,
            )
        if self.device:
            full, role = self.steps.window, self.steps.roles.role
            self.device.update(timed, events.marks, full, role, topology, self.clocks, now)
        if self.steps.window.fresh:
            self.restored_steps = None
        coverage.forget(self.steps.oldest_needed(topology, self.clocks), now, self.clocks.shift)
        return events.samples, replaced

    def _choose_sources(self, operations: Columns, now: float) -> None:
        sources, before = self._chooser, self.steps
        self.graph_mode_changed = False
        if not operations:
            return
        sources.update(self.topology.memberships, operations["membership"], eager=self.graphs.is_eager(now))
        assert sources.chosen
        if sources.chosen != before.source:
            self.steps = StepSegmenter(sources.chosen)
            self.steps.restored_reference = before.restored_reference
            self.graph_mode_changed = bool(before.timing) and GRAPH_SOURCE in (before.source, sources.chosen)
        if sources.device != (self.device and self.device.source):
            self.device = DeviceSegmenter(sources.device) if sources.device else None

    def _of_source(self, operations: Columns, source: TimingSource) -> Columns:
        memberships = self.topology.memberships
        if not operations or len(memberships.sources) == 1:
            return operations
        chosen = memberships.source[operations["membership"]] == memberships.sources[source]
        return select(operations, chosen) if chosen.any() else {}

    @property
    def saw_marks(self) -> bool:
        """Whether the last evaluation had a mark of a step, a backward pass or a graph launch."""
        return bool(self.marks)

    @property
    def has_device_times(self) -> bool:
        """Whether device times are coming beside the hosts' times."""
        return bool(self.device and self.device.flowing)

    @property
    def device_window(self) -> StepWindow | None:
        """The steps of those device times, if the last evaluation added to them."""
        return self.device.window if self.device and self.device.window.fresh else None

    def untimed_ranks(self) -> Array:
        """Return the running ranks that have no figures in the last steps of the latest device times."""
        timed: Array = np.zeros(0, bool)
        if self.device and len(self.device.window):
            timed = np.asarray(np.isfinite(self.device.window["own"][-_TIMED_STEPS:]).any(0))
        return np.flatnonzero(self.live & ~widen(timed, len(self.live), False))

    @property
    def replays_graphs(self) -> bool:
        """Whether the job's steps are launches of CUDA graphs."""
        return (self.restored_steps or self.steps).basis == "graphs"

    @property
    def last_steps(self) -> LastSteps:
        return self.restored_steps or self.steps.last()

    @property
    def timing(self) -> str:
        """The kind of timing that verdicts rest on, or an empty string before any group was seen."""
        timing = self.steps.timing or (self.restored_steps or self.steps).timing
        if self.device and self.device.flowing:
            timing = self.device.source.timing
        # A job that is first seen in a stall has memberships, but no operations to choose a source by.
        timing = timing or min(
            (source.timing for source in self.topology.memberships.sources), default=timing
        )
        return (
            Timing.Name(timing).removeprefix("TIMING_").lower()
            if timing and timing in Timing.values()
            else ""
        )

    @property
    def size(self) -> int:
        """How many ranks the job has, measured or not."""
        return max(self.world_size, len(self.topology))

    def unmatched_groups(self) -> list[str]:
        """Return the groups in which ranks keep leaving a collective before others have entered it."""
        channels = np.flatnonzero(self.steps.mismatched > _UNMATCHED_RATIO)
        return sorted({self.topology.memberships.group_name(channel) for channel in channels.tolist()})

    def clock_error(self, ranks: Array) -> float:
        """Return the most that the clocks of these ranks can disagree by, or NaN if nothing bounds it."""
        nodes = distinct(self.topology.node[ranks])
        return float(np.sort(self.clocks.error[nodes])[-2:].sum()) if len(nodes) > 1 else 0.0
