"""With enqueue times, moves each cut into the pause in which the host waits for its GPU.

A host that runs ahead queues a step in a burst, whose length varies with the host's load. The end of its wait
follows the GPU, so it is steady. Also, with a cut in the pause, jitter moves no peer's call to another step.
"""

import numpy as np

from rankwatch._internal.model.columns import Array

# A host waits for its GPU if this many steps in a row each have a pause of this share of the step.
_STEPS = 3
_PAUSE_RATIO = 0.25
# The pause that was chosen in the last step is chosen again, unless another is this many times as long.
_LONGER = 2.0
_MAX_CALLS = 1 << 16


class HostPauses:
    """Tracks the reference rank's pauses. All times are on its node's clock."""

    def __init__(self) -> None:
        # Its calls, from the one that ended the last step.
        self._starts = np.zeros(0)
        self._has_cut = False
        # The pause's place among a step's calls, and for how many steps it has been long.
        self._place = self._long_for = 0
        # How long before the end of the pause a step is cut. Zero until the host is known to wait.
        self._ahead_s = 0.0

    def move(self, cuts: Array, starts: Array) -> tuple[Array, bool]:
        """Take in new calls and cuts. Return the cuts to use, and whether earlier cuts are now invalid."""
        self._starts = np.sort(np.concatenate([self._starts, starts]))[-_MAX_CALLS:]
        moved: list[float] = []
        began = False
        for cut in cuts.tolist():
            last = max(int(self._starts.searchsorted(cut, "right")) - 1, 0)
            calls, self._starts = self._starts[: last + 1], self._starts[last:]
            whole, self._has_cut = self._has_cut and last > 0, True
            if not whole:
                moved += [] if self._ahead_s else [cut]
                continue
            pauses = calls[1:] - calls[:-1]
            if self._place >= len(pauses) or pauses.max() > _LONGER * pauses[self._place]:
                self._place = int(pauses.argmax())
            pause = float(pauses[self._place])
            self._long_for = self._long_for + 1 if pause >= _PAUSE_RATIO * (calls[-1] - calls[0]) > 0 else 0
            if not self._ahead_s and self._long_for >= _STEPS:
                self._ahead_s, moved, began = pause / 2, [], True
            moved.append(calls[self._place + 1] - self._ahead_s if self._ahead_s else cut)
        return np.array(moved), began
