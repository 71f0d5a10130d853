"""What a checkpoint keeps of a job that stands still, whose last steps may be older than any replay."""

from rankwatch._internal.model.columns import Array
from stream_processors.engine.clocks.alignment import SavedClocks
from stream_processors.engine.state.job_state import Windows
from stream_processors.engine.steps.segmenter import LastSteps
from stream_processors.engine.support.state_codec import Saved


class Standstill(Saved):
    """The clocks, the last steps, and the last report of each node."""

    # Each node with the base that its saved times count from.
    base_ns: list[tuple[int, int]]
    coverage: Array
    clocks: SavedClocks
    steps: LastSteps

    @classmethod
    def of(cls, windows: Windows) -> "Standstill | None":
        """Return None while the job moves, because a replay then rebuilds all of this."""
        if windows.moved or not len(windows.roster.memberships.rank):
            return None
        coverage = windows.coverage
        return cls(list(coverage.base_ns.items()), coverage.save(), windows.clocks.save(), windows.last_steps)

    def before_replay(self, windows: Windows) -> None:
        """Make the replayed times count from the same bases as the saved ones."""
        windows.coverage.base_ns.update(self.base_ns)

    def after_replay(self, windows: Windows) -> None:
        """Put back what the replay could not rebuild."""
        windows.coverage.load(self.coverage)
        windows.clocks.load(self.clocks, windows.coverage)
        windows.restored_steps = self.steps
