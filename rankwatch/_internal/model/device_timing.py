"""How long a device-timing window lasts. The console, the command and the simulator all use this."""

import math

LONGEST_S = 3600
# The last device times of a window take this long to become a verdict.
VERDICT_S = 8.0
# A job's first window comes after warm-up, when there is a baseline to compare it with.
STEPS_BEFORE_FIRST_WINDOW = 12
# Enough steps to tell a rank that is a tenth slower from noise, and enough time for its verdict to last.
_STEPS = 30
_SHORTEST_S = 30


def window_seconds(step_time_s: float) -> int:
    """Return for how long to time a job with steps of this length."""
    return min(max(math.ceil(_STEPS * step_time_s), _SHORTEST_S), LONGEST_S)
