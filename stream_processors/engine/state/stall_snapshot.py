"""What a checkpoint keeps of a stalled job, whose last steps may be too old for a replay."""

from rankwatch._internal.model.columns import Array
from stream_processors.engine.clocks.alignment import SavedClocks
from stream_processors.engine.state.job_state import JobState
from stream_processors.engine.steps.segmenter import LastSteps
from stream_processors.engine.support.state_codec import Saved


class StallSnapshot(Saved):
    """The clocks, the last steps, and the last report of each node."""

    # Each node with the base that its saved times count from.
    base_ns: list[tuple[int, int]]
    coverage: Array
    clocks: SavedClocks
    steps: LastSteps

    @classmethod
    def of(cls, job: JobState) -> "StallSnapshot | None":
        """Return None while the job moves, because a replay then rebuilds all of this."""
        if job.made_progress or not len(job.topology.memberships.rank):
            return None
        coverage = job.coverage
        return cls(list(coverage.base_ns.items()), coverage.save(), job.clocks.save(), job.last_steps)

    def before_replay(self, job: JobState) -> None:
        """Make the replayed times count from the same bases as the saved ones."""
        job.coverage.base_ns.update(self.base_ns)

    def after_replay(self, job: JobState) -> None:
        """Put back what the replay could not rebuild."""
        job.coverage.load(self.coverage)
        job.clocks.load(self.clocks, job.coverage)
        job.restored_steps = self.steps
