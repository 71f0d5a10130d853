"""What a checkpoint keeps of a job that stands still, whose last steps may be older than any replay."""

from typing import Any

from stream_processors.engine.steps import LastSteps
from stream_processors.engine.windows import Windows


class Standstill:
    """Carries the clocks, the last steps and the last word of each silent node over a restore."""

    def __init__(self) -> None:
        self._saved: dict[str, Any] | None = None

    def save(self, windows: Windows) -> dict[str, Any] | None:
        """Return nothing while the job moves: a replay then rebuilds it all."""
        if self._saved or windows.moved or not len(windows.roster.seats.rank):
            return self._saved
        return {
            "base_ns": list(windows.coverage.base_ns.items()),
            "coverage": windows.coverage.save(),
            "clocks": windows.clocks.save(),
            "steps": windows.last_steps,
        }

    def load(self, saved: dict[str, Any] | None, windows: Windows) -> None:
        """Take back what `save` returned, before the replay."""
        self._saved = saved
        if saved:
            # The saved times count from these.
            windows.coverage.base_ns.update(saved["base_ns"])

    def resume(self, windows: Windows) -> None:
        """Say that the replay is over, and put back what it could not know."""
        saved, self._saved = self._saved, None
        if saved:
            windows.coverage.load(saved["coverage"])
            windows.clocks.load(saved["clocks"], windows.coverage)
            windows.restored_steps = LastSteps(*saved["steps"])
