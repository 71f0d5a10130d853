"""Operations wait here until their step has ended, and are then reduced into the window of steps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rankwatch._internal.model.columns import Array, Columns
from rankwatch.v1.events_pb2 import Timing
from stream_processors.engine.clocks.alignment import Clocks
from stream_processors.engine.ingest.coverage import Coverage
from stream_processors.engine.ingest.decoding import POINT_TO_POINT
from stream_processors.engine.ingest.graph_launches import GRAPH_SOURCE
from stream_processors.engine.ingest.timing_sources import step_timing
from stream_processors.engine.ingest.topology import TimingSource, Topology
from stream_processors.engine.steps import reduction
from stream_processors.engine.steps.call_pairing import RecentCalls
from stream_processors.engine.steps.device.segmenter import REPORTED_WITHIN_S
from stream_processors.engine.steps.gained_lateness import gained_lateness, needs_gained_lateness
from stream_processors.engine.steps.host_pauses import HostPauses
from stream_processors.engine.steps.matching import Collectives, match, needed_rows
from stream_processors.engine.steps.overlapped_channels import OverlappedChannels
from stream_processors.engine.steps.reference_rank import ReferenceChooser
from stream_processors.engine.steps.roles import CommPattern, Roles
from stream_processors.engine.steps.step_cuts import StepCutter
from stream_processors.engine.steps.step_window import WINDOW_STEPS, StepWindow
from stream_processors.engine.support.arrays import distinct, place_among, select, widen

# A host can queue this many steps before its slowest peer does.
_RUN_AHEAD_STEPS = 4
# Peers queue a step's last call at its cut, within the clock error. That call belongs to that step.
_SAME_MOMENT_S = 0.005
# Operations that no step has claimed are dropped beyond this many for each rank.
_MAX_HELD_PER_RANK = 20_000
# The limit on steps times memberships in one reduction. Older steps would not fit in the window anyway.
_MAX_CELLS = 1 << 24
# When this share of the operations belongs to later steps, leaving them out costs less than reducing them.
_AHEAD_RATIO = 0.25
# The reference rank is replaced when others have gone on without it for this long, and for ten steps.
_REFERENCE_IDLE_S = 30.0


class LastSteps(NamedTuple):
    """What summaries and the verdict on a hang need to know of a job's last steps."""

    # NaN before the first: their usual length, and when the very last began, in job time.
    length: float
    start: float
    # By rank, whether it had figures in any.
    measured: Array
    # As in `StepSegmenter`, and the ranks of each pipeline stage.
    timing: Timing.ValueType
    basis: str
    stages: Sequence[Array]


class StepSegmenter:
    """Cuts the operations of one timing source into steps."""

    def __init__(self, source: TimingSource) -> None:
        self.source = source
        self.timing = step_timing(source)
        self.window = StepWindow()
        self._pattern = CommPattern()
        self.cutter: StepCutter | None = None
        self._chooser = ReferenceChooser()
        # With enqueue times, the calls that are paired by their order, and the ranks that made them.
        self.calls = RecentCalls()
        self._paired = np.zeros(0, np.int64)
        self._overlap = OverlappedChannels()
        # By channel, whether its collectives run while the ranks keep working.
        self.overlapped = self._overlap.found
        # By channel, the recent share of collectives whose match failed its check.
        self.mismatched = np.zeros(0)
        self._held: list[Columns] = []
        self._rows = 0
        # After a restore, the reference rank to use again, because the baseline counts its operations.
        self.restored_reference: int | None = None
        # In the reference rank's node time. The first is the start of the next step to reduce.
        self._cuts = np.zeros(0)
        # By rank, in node time.
        self._latest_start = np.zeros(0)

    def update(
        self,
        operations: Columns,
        marks: Columns,
        topology: Topology,
        coverage: Coverage,
        clocks: Clocks,
        *,
        live: Array,
        world_size: int,
        final: bool,
    ) -> None:
        """Take in one evaluation's operations, and reduce every step that all `live` ranks have passed."""
        self.window.fresh = 0
        self._latest_start = widen(self._latest_start, len(topology), -np.inf)
        if operations:
            operations = {**operations, "rank": topology.memberships.rank.take(operations["membership"])}
            if self.timing != self.source.timing:
                operations["end"] = operations["start"]
            np.maximum.at(self._latest_start, operations["rank"], operations["start"])
            self._hold(operations, len(topology))
        is_choosing = self.cutter is None or self.cutter.is_searching
        self._chooser.add(operations if is_choosing else {}, len(topology))
        latest = self._latest_start + clocks.shift[topology.node]
        timeout = np.fmax(_REFERENCE_IDLE_S, 10 * self.window.step_time())
        active = live & np.isfinite(latest) & (latest >= latest.max(initial=-np.inf) - timeout)
        if not active.any():
            return
        if self.restored_reference is not None and active[self.restored_reference]:
            self.cutter, self._cuts, self.restored_reference = (
                StepCutter(self.restored_reference),
                np.zeros(0),
                None,
            )
        if self.cutter is None or self._needs_another_reference(self.cutter, active):
            self.cutter, self._cuts = StepCutter(self._chooser.choose(active, latest)), np.zeros(0)
            operations = self._all_held()
        self._follow(self.cutter, operations, marks, topology, final)

        node = int(topology.node[self.cutter.reference_rank])
        cuts = clocks.to_job_time(self._cuts, node)
        ready = len(cuts)
        if not final and ready > 1:
            # Operations under way at a cut have been reported once every rank has begun a later one.
            reported = (coverage.until + clocks.shift)[topology.node[active]].min()
            overdue = (
                cuts[-2] if self.timing == self.source.timing else min(cuts[-2], reported - REPORTED_WITHIN_S)
            )
            passed = max(latest[active].min(), overdue)
            ready = int(np.searchsorted(cuts, min(passed, reported), "right"))
        if ready > 1:
            starts = self._cuts[: ready - 1] + coverage.offset[node]
            self._reduce(cuts[:ready], starts, self.cutter, topology, coverage, clocks, world_size)
            self._cuts = self._cuts[ready - 1 :]

    @property
    def roles(self) -> Roles:
        """Which ranks do the same work, and which form a pipeline."""
        return self._pattern.roles

    @property
    def knows_waits(self) -> bool:
        """Whether it is known which time inside collectives is waiting. That takes true starts and ends."""
        return (
            self.timing in (Timing.TIMING_BLOCKING, Timing.TIMING_DEVICE) and not self._overlap.is_undecided
        )

    @property
    def queues_buckets(self) -> bool:
        """Whether gradient buckets queue on a stream, which hides all but the first of a faster rank."""
        return (
            self.timing == Timing.TIMING_DEVICE
            and bool(self.overlapped.any())
            and not self._overlap.is_sharded
        )

    @property
    def basis(self) -> str:
        """What the steps are cut by: marks, backward, pattern, graphs or slices. Empty until known."""
        basis = self.cutter.basis if self.cutter else ""
        return "graphs" if self.source == GRAPH_SOURCE and basis != "slices" else basis

    def last(self) -> LastSteps:
        window, start, measured = self.window, np.nan, np.zeros(0, bool)
        if len(window):
            start, measured = (
                float(window["start"][-1]),
                np.asarray(np.isfinite(window["outside"][-8:]).any(axis=0)),
            )
            measured[self._paired[self._paired < len(measured)]] = True
        return LastSteps(window.step_time(16), start, measured, self.timing, self.basis, self.roles.stages)

    def oldest_needed(self, topology: Topology, clocks: Clocks) -> float:
        """Return the job time before which no step is still to be reduced."""
        if self.cutter is None or not len(self._cuts):
            return -np.inf
        return float(self._cuts[0] + clocks.shift[topology.node[self.cutter.reference_rank]])

    def _needs_another_reference(self, cutter: StepCutter, active: Array) -> bool:
        rank = cutter.reference_rank
        if not (active[rank] and cutter.is_searching):
            return not active[rank]
        if self._chooser.is_later_stage(rank, active):
            # Its steps may have been microbatches.
            self._forget_steps()
            return True
        return self._chooser.pauses_alone(rank, active, self.window.step_time())

    def _forget_steps(self) -> None:
        self.window, self._pattern, self._cuts = StepWindow(), CommPattern(), np.zeros(0)
        self.calls = RecentCalls()

    def _all_held(self) -> Columns:
        return {name: np.concatenate([part[name] for part in self._held]) for name in self._held[0]}

    def _hold(self, operations: Columns, ranks: int) -> None:
        self._held.append(operations)
        self._rows += len(operations["membership"])
        while self._rows > _MAX_HELD_PER_RANK * ranks and len(self._held) > 1:
            self._rows -= len(self._held.pop(0)["membership"])
            self._cuts = np.zeros(0)

    def _follow(
        self, cutter: StepCutter, operations: Columns, marks: Columns, topology: Topology, final: bool
    ) -> None:
        own: Columns = {}
        if operations:
            rows = np.flatnonzero(operations["rank"] == cutter.reference_rank)
            channel = topology.memberships.channel[operations["membership"][rows]]
            token = (channel << 8 | operations["op"][rows]) << 20 | (operations["peer"][rows] + 1)
            start, end = operations["start"][rows], operations["end"][rows]
            p2p = POINT_TO_POINT[operations["op"][rows]]
            own = {"channel": channel, "token": token, "p2p": p2p, "start": start, "end": end}
            cutter.note_numbers(channel[~p2p], operations["seq"][rows][~p2p])
        cutter.add(own, marks and select(marks, marks["rank"] == cutter.reference_rank))
        if not (final or (own and len(own["start"]))):
            return
        cuts, changed = cutter.cuts(lambda: self._subgroups(cutter.reference_rank, topology), final=final)
        if changed:
            self._forget_steps()
            cutter.pauses = HostPauses()
        if self.timing == Timing.TIMING_ENQUEUE and cutter.basis != "slices":
            cuts, began = cutter.pauses.move(cuts, own["start"] if own else np.zeros(0))
            if began:
                self._cuts, self.calls = np.zeros(0), RecentCalls()
        self._cuts = distinct(np.concatenate([self._cuts, cuts]))
        self._cuts = self._cuts[-max(_MAX_CELLS // len(topology.memberships.rank), WINDOW_STEPS) :]

    def _subgroups(self, rank: int, topology: Topology) -> Array:
        memberships = topology.memberships
        channels = memberships.channel[
            (memberships.rank == rank) & (memberships.source == memberships.sources[self.source])
        ]
        return np.asarray(
            channels[
                (memberships.channel_size[channels] > 1)
                & (memberships.channel_size[channels] < len(topology))
            ]
        )

    def _reduce(
        self,
        cuts: Array,
        starts: Array,
        cutter: StepCutter,
        topology: Topology,
        coverage: Coverage,
        clocks: Clocks,
        world_size: int,
    ) -> None:
        length = cuts[1:] - cuts[:-1]
        enqueued = self.timing == Timing.TIMING_ENQUEUE
        operations = self._release(cuts, topology, clocks, enqueued=enqueued)
        counts = reduction.operation_counts(operations, cuts, len(topology))
        covered = coverage.covers(cuts, clocks.shift)[:, topology.node]
        seen = covered & (counts > 0)
        watched = seen[:, cutter.reference_rank]
        if self.calls and not covered[:, self._paired].all():
            self.calls = RecentCalls()
        if not watched.any():
            return
        channels = len(topology.memberships.channels)
        matched = match(operations, cuts, self.timing)
        if self._overlap.update(operations, matched, self.timing, list(cutter.overlapped), channels) and len(
            self.window
        ):
            self.window["own"][:] = np.nan
        self.overlapped = self._overlap.found
        self._check(matched, channels)
        if watched.all():
            self._pattern.update(operations, cuts, topology, world_size)
        if enqueued and (self.source == GRAPH_SOURCE or self.roles.stages):
            self._keep_calls(operations, cuts, covered)
        by_rank = reduction.rank_figures(
            operations, matched, cuts, topology, self.timing, self.overlapped, self.roles.spans_stages
        )
        if enqueued:
            wanted = matched if needs_gained_lateness(self.window, length) else None
            by_rank["gained"] = gained_lateness(operations, wanted, seen.shape, self.roles.role)
        figures = {
            "start": starts,
            "length": length,
            "operations": counts[:, cutter.reference_rank],
            "stretch": reduction.longest_stretch(operations, cuts, cutter.reference_rank),
            **{name: np.where(seen, values, np.nan).astype(np.float32) for name, values in by_rank.items()},
            **reduction.channel_figures(None if enqueued else matched, len(length), topology),
        }
        self.window.add(figures if watched.all() else select(figures, watched))

    def _keep_calls(self, operations: Columns, cuts: Array, covered: Array) -> None:
        roles, within = self.roles, (operations["step"] >= 0) & (operations["step"] < len(covered))
        if self.source == GRAPH_SOURCE:
            ranks = np.flatnonzero(np.isfinite(self._latest_start))
        else:
            # A host that is in both a tensor group and a data group can be compared in those groups.
            ranks = np.concatenate(roles.stages)
            ranks = ranks[~roles.in_two_groups[ranks]]
            within &= POINT_TO_POINT.take(operations["op"])
        self._paired = ranks[covered[-1, ranks]]
        if len(self._paired) and covered[:, self._paired].all():
            self.calls.add(cuts, select(operations, within))

    def _release(self, cuts: Array, topology: Topology, clocks: Clocks, *, enqueued: bool) -> Columns:
        """Return the operations that these steps need, in job time. Keep those that later steps need."""
        memberships = topology.memberships
        held = self._all_held()
        node = topology.node.take(held["rank"])
        start, end = clocks.to_job_time(held["start"], node), clocks.to_job_time(held["end"], node)
        kept = end >= cuts[-1] - (cuts[-1] - cuts[-2]) * (_RUN_AHEAD_STEPS if enqueued else 0.05)
        self._held, self._rows = [select(held, kept)], int(np.count_nonzero(kept))

        operations = {
            **held,
            "start": start,
            "end": end,
            "channel": memberships.channel.take(held["membership"]),
        }
        if not enqueued and self._rows > _AHEAD_RATIO * len(kept):
            rows = needed_rows(operations, cuts[-1], len(memberships.channels)).nonzero()[0]
            operations, node = select(operations, rows), node.take(rows)
        margin = min(_SAME_MOMENT_S, 0.05 * (cuts[-1] - cuts[-2])) if enqueued else 0.0
        operations["step"] = place_among(cuts + margin, operations["start"]) - 1
        operations["error"] = np.fmin(clocks.error, np.inf).take(node)
        operations["group"] = memberships.group.take(operations["membership"])
        return operations

    def _check(self, matched: Collectives | None, channels: int) -> None:
        self.mismatched = widen(self.mismatched, channels, 0)
        if matched:
            total = np.bincount(matched.channel, minlength=channels)
            failed = np.bincount(matched.channel[~matched.consistent], minlength=channels)
            weight = 1 - 0.9**total
            self.mismatched += weight * (failed / np.maximum(total, 1) - self.mismatched)
