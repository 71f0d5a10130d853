"""The figures of a job's last steps, which the detectors read."""

import numpy as np

from rankwatch._internal.model.columns import Array, Columns
from stream_processors.engine.support.arrays import median_of_all, select, widen

WINDOW_STEPS = 64


class StepWindow:
    """The last steps, oldest first. NaN is what could not be seen.

    By step: `start` in job time and `length`; the reference rank's `operations` and longest `stretch`.
    By step and rank:
      `own`      the time that it did not spend waiting in communication;
      `outside`  the time with no operation under way. With enqueue times, the step's length plus its host's
                 lateness. It shows which rank is slow, but not by how much;
      `late`     the sum of its lateness over the step, in the group where that is greatest. With enqueue
                 times, its mean lateness in the group where that is smallest;
      `late_once` its greatest lateness at any one collective;
      `gained`   only with enqueue times: the most lateness that it gained from a collective to its next call,
                 in long steps and in a sample of the others.
    By step and channel: the `transfer` time, `size` and `count` of the collectives.
    """

    def __init__(self) -> None:
        self._figures: Columns = {"start": np.zeros(0)}
        self._step_times: dict[int, float] = {}
        # How many steps the last evaluation added.
        self.fresh = 0

    def __len__(self) -> int:
        return len(self._figures["start"])

    def __getitem__(self, name: str) -> Array:
        return self._figures[name]

    def add(self, figures: Columns) -> None:
        self.fresh = len(figures["start"])
        self._step_times.clear()
        old = min(len(self), WINDOW_STEPS - self.fresh)
        for name, values in figures.items():
            parts = [values[-WINDOW_STEPS:]]
            if old > 0:
                before = self._figures[name][-old:]
                parts.insert(0, widen(before, values.shape[1]) if values.ndim > 1 else before)
            self._figures[name] = np.concatenate(parts)

    def of_steps(self, rows: Array) -> "StepWindow":
        """Return a window with only these steps."""
        window = StepWindow()
        window.add(select(self._figures, rows))
        return window

    @property
    def end(self) -> float:
        """When the last step ended, in job time."""
        return float(self["start"][-1] + self["length"][-1])

    def since(self, start: float) -> Array:
        """Tell which steps began at or after a step's start, which a new clock fit may have moved."""
        return np.asarray(self["start"] + self["length"] / 2 >= start)

    def step_time(self, steps: int = WINDOW_STEPS) -> float:
        """Return the median length of the last steps."""
        if steps not in self._step_times:
            self._step_times[steps] = median_of_all(self["length"][-steps:]) if len(self) else np.nan
        return self._step_times[steps]
