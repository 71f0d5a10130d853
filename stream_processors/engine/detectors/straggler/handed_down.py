"""The one rule for lateness that a pipeline hands down, which enqueue times would show as a slow host.

A host that waits for its GPU is late when any GPU of its pipeline is slow. In Megatron every stage waits so.
In other jobs only the stage that reads the loss does.
"""

import numpy as np

from rankwatch._internal.model.columns import Array
from stream_processors.engine.detectors.base import View
from stream_processors.engine.support.arrays import median, median_of_all

# Another stage is late too if it is late by this share of the rank's lateness.
_ALSO_LATE_RATIO = 0.25
# A host that is usually late by this share of a step waits for its GPU at a point where others do not.
USUAL_LATENESS_RATIO = 0.1


def is_own_lateness(view: View, rank: int, lateness: Array) -> bool:
    """Tell whether no other stage can have made a rank late. `lateness` is by rank, in any one measure.

    Every stage must be measured, and no other may be late. A stage that reads the loss may be, if the rank
    itself does not read it and a third stage is on time.
    """
    roles = view.roles
    if roles.has_unmeasured_stage[rank]:
        return False
    others = roles.in_pipelines_of(np.array([rank]))
    others = others[others != rank]
    late = others[lateness[others] > _ALSO_LATE_RATIO * lateness[rank]]
    if not len(late):
        return True
    return (
        len(late) < len(others)
        and all(may_read_loss(view, other) for other in late.tolist())
        and not may_read_loss(view, rank)
    )


def may_read_loss(view: View, rank: int) -> bool:
    """Tell whether a rank's stage is the last, or is late as a whole, as the first of a V-shaped one is."""
    roles, window = view.roles, view.window
    if roles.in_last_stage[rank] or not roles.stages:
        return bool(roles.in_last_stage[rank])
    # A group across the stages, such as that of the gradient norm, shows this. The least late peer counts.
    stage = np.flatnonzero(roles.role == roles.role[rank])
    lateness = median(window["outside"][:, stage] / window["length"][:, None]) - 1
    return len(stage) > 1 and median_of_all(np.sort(lateness)[:1]) >= USUAL_LATENESS_RATIO
