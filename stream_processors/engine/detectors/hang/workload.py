"""Whether a job moves, and whether it must keep moving. A model server or a notebook may stand still."""

import numpy as np

from rankwatch.v1.events_pb2 import Mark
from rankwatch.v1.measures_pb2 import Measure
from stream_processors.engine.detectors.base import View
from stream_processors.engine.detectors.hang.activity import sampled, starved
from stream_processors.engine.state.job_state import JobState
from stream_processors.engine.support.state_codec import Saved

# By `Mark`: whether only training makes it, at the moment that it is reported.
_TRAINING = np.isin(np.arange(256), (Mark.MARK_STEP, Mark.MARK_BACKWARD, Mark.MARK_GRADIENTS_QUEUED))
# Fewer evaluations with progress than this may be a warm-up.
_MIN_MOVES = 3
# Heartbeats send less over TCP than this. The counters of ports and links include their own upkeep.
_TRAFFIC_BYTES_PER_S = {
    Measure.MEASURE_TCP_TRANSMIT_BYTES_PER_S: 2e3,
    Measure.MEASURE_NIC_TRANSMIT_BYTES_PER_S: 1e6,
    Measure.MEASURE_GPU_NVLINK_TRANSMIT_BYTES_PER_S: 1e6,
}
# These sources see PyTorch, and mark every backward pass. If they mark none, the job does not train.
_MARKING_SOURCES = ("gloo", "torch", "probe")
# A model server's collectives repeat for each layer or token, in less than this.
_LONGEST_TOKEN_S = 0.1
# Models are not served this way across processes, so its steps may be of any length.
JAX_ON_CPUS = "xla"


class Workload(Saved):
    """What the job has done since its last restart."""

    # Counts of evaluations: with any progress, and with a step or a backward pass.
    moves: int = 0
    training_moves: int = 0
    # In job time.
    first_move: float = np.nan
    last_move: float = np.nan
    # The time between the last two evaluations with progress.
    gap_s: float = 0.0
    # All ranks are idle now, with none waiting; and that has happened before and ended, as between requests.
    is_resting: bool = False
    has_rested: bool = False

    def moved(self, view: View) -> bool:
        """Tell whether this evaluation shows progress, and count it."""
        job = view.job
        trained = bool(job.marks) and bool(_TRAINING[job.marks["mark"]].any())
        by_traffic = not (shows_collectives(job) or self.training_moves)
        if not (job.made_progress or trained or (by_traffic and _ranks_exchange_data(view))):
            return False
        if self.moves:
            self.gap_s = view.now - self.last_move
        else:
            self.first_move = view.now
        self.moves, self.training_moves, self.last_move = (
            self.moves + 1,
            self.training_moves + trained,
            view.now,
        )
        self.has_rested, self.is_resting = self.has_rested or self.is_resting, False
        return True

    def has_begun(self, view: View) -> bool:
        """Tell whether start-up is over. Loading and compiling make long pauses before that."""
        return view.baseline.steps > 0 if shows_collectives(view.job) else self.moves >= _MIN_MOVES

    def must_move(self, view: View) -> bool:
        """Tell whether something is wrong if all ranks stop, although none waits for another."""
        job = view.job
        if np.any(job.gauges.latest(Measure.MEASURE_WAITS_FOR_USER)[job.live] > 0):
            return False
        wants_data = bool(starved(job)[job.live].any())
        if self.training_moves >= _MIN_MOVES or job.last_steps.basis in ("marks", "backward"):
            # A lone process that no launcher started may train a little and then do anything.
            return job.size > 1 or job.world_size > 0 or wants_data
        if wants_data and self.has_begun(view):
            return True
        return self._trains_unmarked(view)

    def _trains_unmarked(self, view: View) -> bool:
        """With no mark to show training, take the job for a server unless everything speaks against that."""
        job = view.job
        serves = job.gauges.latest(Measure.MEASURE_WAITS_FOR_REQUESTS)[job.live]
        # An older agent does not say. It knows a job's size only from a launcher, which few servers have.
        may_serve = np.any(serves > 0) or (np.isnan(serves).any() and not job.world_size)
        lasted = self.last_move - self.first_move >= 2 * view.thresholds.hang_after_s
        if may_serve or job.size < 2 or self.has_rested or not lasted:
            return False
        if not shows_collectives(job):
            return self.moves >= _MIN_MOVES and np.count_nonzero(job.live | job.topology.ended) == job.size
        sources, last = {source.name for source in job.topology.memberships.sources}, job.last_steps
        has_long_steps = last.basis == "pattern" and last.length >= _LONGEST_TOKEN_S
        return sources.isdisjoint(_MARKING_SOURCES) and (has_long_steps or JAX_ON_CPUS in sources)


def shows_collectives(job: JobState) -> bool:
    return len(job.topology.memberships.rank) > 0


def _ranks_exchange_data(view: View) -> bool:
    """One rank that sends may only be logging, so it takes two, and half of the job."""
    job, limits = view.job, _TRAFFIC_BYTES_PER_S.items()
    ranks = len(job.topology)
    if ranks < 2 or not any(
        np.any(sampled(view.samples, measure, ranks) >= least) for measure, least in limits
    ):
        return False
    # Nodes read their counters in different seconds, so the others count with their latest readings.
    sending = np.any([job.gauges.latest(measure) >= least for measure, least in limits], axis=0)
    return bool(np.count_nonzero(sending & job.live) >= max(2, np.count_nonzero(job.live) / 2))
