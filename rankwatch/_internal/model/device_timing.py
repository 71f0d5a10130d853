"""How long a device-timing window lasts. The console, the command and the simulator all use this."""

import math

LONGEST_S = 3600
# The engine needs this long after a window to turn its last device times into a verdict.
VERDICT_S = 8.0
# A job's first window comes after warm-up, when there is a baseline to compare it with.
STEPS_BEFORE_FIRST_WINDOW = 12
# Enough steps to detect a rank that is 10% slower, and enough time for the finding to persist.
_STEPS = 30
_SHORTEST_S = 30


def window_seconds(step_time_s: float) -> int:
    """Return the length of the window for a job with this step time."""
    return min(max(math.ceil(_STEPS * step_time_s), _SHORTEST_S), LONGEST_S)
