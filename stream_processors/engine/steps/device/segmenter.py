"""Reduces device times, which may be late, sampled or temporary, on the steps of the main timing source."""

import numpy as np

from rankwatch._internal.model.columns import Array, Columns
from stream_processors.engine.clocks.alignment import Clocks
from stream_processors.engine.ingest.decoding import POINT_TO_POINT
from stream_processors.engine.ingest.timing_sources import PROBE_DURATIONS
from stream_processors.engine.ingest.topology import Memberships, TimingSource, Topology
from stream_processors.engine.steps.device import device_waits
from stream_processors.engine.steps.device.overlap import Overlap
from stream_processors.engine.steps.step_window import StepWindow
from stream_processors.engine.support.arrays import append, median, select, widen

# Rows come up to 3 s after the GPU has finished, and a batch takes a second.
REPORTED_WITHIN_S = 5.0
# A host may queue steps ahead of its peers, and its next row is due only when its GPU has run it.
_OVERDUE_STEPS = 5
# Device timing has ended for a rank when no row has come for this long, and for three steps.
_ENDED_AFTER_S = 10.0
# Rows that no step has claimed are dropped beyond this many for each rank.
_MAX_HELD_PER_RANK = 20_000
# Which collectives overlap work is learned in this many steps at the start of a device-timing window.
_LEARNING_STEPS = 8
# The cuts move when the hosts' calls have moved by this share of a step.
_PHASE_SLACK = 0.15
_PHASE_WEIGHT = 0.3
_BUNCHED = 0.2
# With fewer of a group's collectives than this, a rank's rows are samples.
_SAMPLED_RATIO = 0.8
# In a sampled step, a rank needs a row from each group that it uses this often, relative to its busiest.
_USUALLY_RATIO = 0.25
_USE_DECAY = 0.95


class DeviceSegmenter:
    """Its `window` holds the steps of the latest device-timing window. NaN is what could not be seen.

    By step: `start` and `length` of the main source's step. By step and channel, as in `StepWindow`.
    By step and rank:
      `own`       the time that it did not spend waiting in communication;
      `late`      how much less it waited than the other members, in the group where that is greatest;
      `waited`    how long it waited like a victim. That is its longest wait in a group where most members
                  waited as long, or the delay that its late messages from another stage can have caused;
      `host_late` the most by which its host queued a collective after the other members' hosts;
      `overlapped_transfer`  the time in which transfers ran during its work.
    """

    def __init__(self, source: TimingSource) -> None:
        self.source = source
        self.window = StepWindow()
        # Whether rows are still coming.
        self.flowing = False
        self._overlap = Overlap()
        self._held: Columns = {}
        self._marks: Columns = {}
        # The main source's steps that are still to be reduced, and the end of the last one taken from it.
        self._steps: Columns = {}
        self._taken = -np.inf
        # By rank, in job time: the starts of its first and last row in this window, and when the last
        # arrived.
        self._first, self._latest, self._received = np.zeros((3, 0))
        # Where a step is cut, as a share of the step, and the end of the last step that was reduced.
        self._phase, self._cut = 0.5, np.nan
        # The running mean of the calls' places in a step, as points on a circle.
        self._calls_at = 0j
        self._role = np.zeros(0, np.int64)
        # By membership, in how many of the last steps it had rows.
        self._use = np.zeros(0)
        # By channel, the highest sequence number in the last step that was reduced.
        self._highest = np.zeros(0, np.int64)

    def update(
        self,
        operations: Columns,
        marks: Columns,
        full: StepWindow,
        role: Array,
        topology: Topology,
        clocks: Clocks,
        now: float,
    ) -> None:
        """Take in one evaluation's rows, and reduce each step of `full` whose rows have all come."""
        self.window.fresh = 0
        self._first, self._latest = widen(self._first, len(topology)), widen(self._latest, len(topology))
        self._received = widen(self._received, len(topology), -np.inf)
        self._role = widen(role, len(topology), -1)
        step_s = np.nan_to_num(full.step_time())
        left = self._received < now - max(_ENDED_AFTER_S, 3 * step_s)
        self._first[left], self._latest[left], self._received[left] = np.nan, np.nan, -np.inf
        if left.all():
            self.flowing, self._held, self._steps, self._marks = False, {}, {}, {}
            if not operations:
                return
            self.window, self._cut = StepWindow(), np.nan
        self.flowing = True
        if operations:
            self._hold(operations, topology, clocks, now)
        if marks and len(self.window) < _LEARNING_STEPS:
            marks = {**marks, "time": clocks.to_job_time(marks["time"], topology.node[marks["rank"]])}
            self._marks = select(append(self._marks, marks), slice(-_MAX_HELD_PER_RANK * len(topology), None))
        if len(full):
            new = full.since(self._taken)
            self._steps = append(self._steps, {name: full[name][new] for name in ("start", "length")})
            self._taken = full.end
        if self._steps and len(self._steps["start"]) and len(self._held["membership"]):
            self._cut_steps(topology, now, step_s)

    def _hold(self, operations: Columns, topology: Topology, clocks: Clocks, now: float) -> None:
        rank = topology.memberships.rank[operations["membership"]]
        start = clocks.to_job_time(operations["start"], topology.node[rank])
        rows = {name: operations[name] for name in ("membership", "op", "seq", "size")}
        rows |= {"start": start, "duration": operations["end"] - operations["start"]}
        self._held = select(append(self._held, rows), slice(-_MAX_HELD_PER_RANK * len(topology), None))
        np.fmin.at(self._first, rank, start)
        np.fmax.at(self._latest, rank, start)
        self._received[rank] = now

    def _cut_steps(self, topology: Topology, now: float, step_s: float) -> None:
        memberships, steps = topology.memberships, self._steps
        cuts = steps["start"] + self._phase * steps["length"]
        # A rank reports in order, so a row from after a cut shows that those before it have come.
        reported = max(np.nanmin(self._latest), now - REPORTED_WITHIN_S - _OVERDUE_STEPS * step_s)
        ready = int(cuts.searchsorted(reported))
        if not ready:
            return
        if len(self.window) < _LEARNING_STEPS:
            self._overlap.learn(self._held, self._marks, memberships, step_s)
        steps, self._steps = select(steps, slice(ready)), select(steps, slice(ready, None))
        cuts = np.append(np.fmin(self._cut, cuts[0]), cuts[:ready])
        self._cut = cuts[-1]
        rows = device_waits.match_durations(self._held, memberships)
        if self.source != PROBE_DURATIONS:
            # Other sources' rows start when the GPU began them, which says nothing about the host.
            rows["host_late"][:] = np.nan
        rows["step"] = cuts.searchsorted(rows["time"]) - 1
        # One step more is kept while learning, which needs more than a step to look at.
        spare = step_s * 2 * (len(self.window) < _LEARNING_STEPS)
        self._held = select(self._held, rows["time"] > cuts[-1] - spare)
        rows = select(rows, (rows["step"] >= 0) & (rows["step"] < ready))
        if len(rows["step"]):
            self._reduce(rows, cuts, steps, topology)
            self._follow_phase((rows["time"] - steps["start"][rows["step"]]) / steps["length"][rows["step"]])

    def _follow_phase(self, phases: Array) -> None:
        """Cut opposite the mean of the hosts' calls, so that their jitter moves no row to another step."""
        self._calls_at += _PHASE_WEIGHT * (np.exp(2j * np.pi * phases).mean() - self._calls_at)
        best = (np.angle(self._calls_at) / (2 * np.pi) + 0.5) % 1
        # Calls that are spread over the whole step leave no better place than the present one.
        if abs((best - self._phase + 0.5) % 1 - 0.5) > _PHASE_SLACK and abs(self._calls_at) > _BUNCHED:
            self._phase = best

    def _reduce(self, rows: Columns, cuts: Array, steps: Columns, topology: Topology) -> None:
        memberships, length = topology.memberships, steps["length"]
        shape = (len(length), len(topology))
        timed = np.isfinite(self._latest)
        # A collective cannot be compared if it lacks the row of a rank that is being timed.
        regular = (memberships.source == memberships.sources[self.source]) & timed[memberships.rank]
        expected = np.bincount(memberships.channel[regular], minlength=len(memberships.channels))
        channel = memberships.channel[rows["membership"]]
        whole = (rows["members"] == 0) | (rows["members"] >= expected[channel])
        rows["weight"] = self._weights(rows, whole, memberships, len(length))
        used = self._used(rows, memberships, len(length))
        rows = select(rows, whole)

        by_rank = device_waits.rank_figures(rows, memberships, shape, self._overlap, self._role)
        kept = self._used(rows, memberships, len(length))
        sampled = (rows["weight"] > 1 / _SAMPLED_RATIO).any()
        # If the rows of one group are missing, a rank's waits in that group would look like work.
        lacking = np.zeros(shape, bool)
        step, membership = np.nonzero((used | (self._usually_used(used, memberships) & sampled)) & ~kept)
        lacking[step, memberships.rank[membership]] = True
        present = np.zeros(shape, bool)
        present[rows["step"], memberships.rank[rows["membership"]]] = True
        seen = present & ~lacking & (self._first <= cuts[:-1, None]) & (self._latest >= cuts[1:, None])

        inside = np.where(seen, by_rank.pop("inside"), np.nan)
        # Sends and receives that run beside the work can add up to more than a step. Differences still hold.
        by_rank["own"] = np.fmax(length, median(inside, 1) + length / 2)[:, None] - inside
        figures = {
            **steps,
            **{name: np.where(seen, values, np.nan).astype(np.float32) for name, values in by_rank.items()},
            **device_waits.channel_figures(rows, memberships, len(length)),
        }
        # A step that follows a gap or a move of the cuts holds more or less than one round of the work.
        usable = (np.abs(np.diff(cuts) / length - 1) < 0.5) & (2 * seen.sum(1) > timed.sum())
        if usable.any():
            self.window.add(select(figures, usable))

    @staticmethod
    def _used(rows: Columns, memberships: Memberships, steps: int) -> Array:
        """Tell by step and membership whether there is a row."""
        used = np.zeros((steps, len(memberships.rank)), bool)
        used[rows["step"], rows["membership"]] = True
        return used

    def _usually_used(self, used: Array, memberships: Memberships) -> Array:
        """Tell by membership whether it has rows nearly as often as its rank's busiest membership."""
        self._use = widen(self._use, len(memberships.rank), 0) * _USE_DECAY ** len(used) + used.sum(0)
        most = np.zeros(memberships.rank.max() + 1)
        np.maximum.at(most, memberships.rank, self._use)
        return np.asarray(self._use > _USUALLY_RATIO * most[memberships.rank])

    def _weights(self, rows: Columns, whole: Array, memberships: Memberships, steps: int) -> Array:
        """Return how many operations each row stands for, by the numbers that its channel has skipped."""
        channel, shape = memberships.channel[rows["membership"]], (steps, len(memberships.channels))
        numbered = (rows["seq"] >= 0) & ~POINT_TO_POINT[rows["op"]]
        highest = np.full((steps + 1, shape[1]), -1)
        highest[0] = widen(self._highest, shape[1], -1)
        np.maximum.at(highest, (rows["step"][numbered] + 1, channel[numbered]), rows["seq"][numbered])
        self._highest = highest[-1]
        made = np.where(highest[:-1] >= 0, np.diff(highest, axis=0), 0)
        by_membership = np.zeros((steps, len(memberships.rank)))
        np.add.at(by_membership, (rows["step"], rows["membership"]), numbered & whole)
        weight = made[rows["step"], channel] / np.maximum(by_membership[rows["step"], rows["membership"]], 1)
        return np.where(numbered & (weight > 1 / _SAMPLED_RATIO), weight, 1.0)
