"""Finds the ranks that a restart has left behind, as when an elastic job shrinks."""

import numpy as np

from rankwatch._internal.model.columns import Array
from stream_processors.engine.state.job_state import JobState
from stream_processors.engine.support.state_codec import no_values

# The restart of a job that shows no steps is over after this time.
_RESTART_S = 60.0
_NONE = no_values(int)


def follow_restart(job: JobState, restarted_s_ago: float, *, went_on: bool) -> Array:
    """Return the ranks that are no longer part of the job, and end its restart once it runs again.

    `went_on` says that the job has made a step without the ranks that died.
    """
    topology, size = job.topology, job.world_size
    awaited = topology.table.awaited
    if not (awaited or went_on or 0 < size <= topology.highest_rank):
        return _NONE
    is_awaited = np.isin(topology.rank, list(awaited))
    departed = (topology.rank >= (size or np.inf)) & (is_awaited | ~job.live)
    if job.steps.window.fresh if len(topology.memberships.rank) else restarted_s_ago > _RESTART_S:
        # An awaited rank that is still running was not restarted. The others are now on unwatched nodes.
        departed |= (is_awaited & ~job.live) | (topology.ended & went_on)
        awaited.clear()
    # A job that has ended keeps its ranks, which show that it has.
    return np.flatnonzero(departed) if np.any(job.live & ~departed) else _NONE
