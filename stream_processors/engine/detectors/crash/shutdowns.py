"""Ranks that shut down while their peers wait for them in a collective.

After an exception, a JAX process does not exit. It waits for minutes until its peers shut down too.
"""

from collections.abc import Sequence

import numpy as np

from rankwatch.v1.events_pb2 import Batch, CollectorState, ProcessState
from rankwatch.v1.measures_pb2 import MEASURE_CPU_USED_RATIO
from stream_processors.engine.ingest.topology import Ending
from stream_processors.engine.state.job_state import JobState

# In cores. JAX computes in the background, so a rank that shuts down may still have steps to finish.
_IDLE_RATIO = 0.05


def left_early(job: JobState, batches: Sequence[Batch]) -> list[Ending]:
    """Return the processes that are idle in their shutdown, and never entered a call that a peer waits in."""
    topology, memberships, progress = job.topology, job.topology.memberships, job.progress
    if not progress.waiting_calls or job.made_progress:
        return []
    shutting_down = [
        Ending(batch, process)
        for batch in {batch.node: batch for batch in batches}.values()
        for process in batch.layout.processes
        if process.HasField("shutdown_ns")
        and process.state == ProcessState.PROCESS_STATE_RUNNING
        and topology.is_of_this_attempt(process)
        and not batch.partial
        and _sees_stop_signals(batch)
    ]
    if not shutting_down or (cpu := job.gauges.new(MEASURE_CPU_USED_RATIO)) is None:
        return []
    awaited = np.full(len(memberships.channels), -1)
    for membership, call in progress.waiting_calls.items():
        if job.live[memberships.rank[membership]]:
            channel = memberships.channel[membership]
            awaited[channel] = max(awaited[channel], call.seq)
    is_behind = (progress.entered >= 0) & (progress.entered < awaited[memberships.channel])
    # This also holds where the ends of collectives are not seen, as for JAX on GPUs.
    may_wait = progress.entered > progress.completed
    ranks = np.setdiff1d(memberships.rank[is_behind], memberships.rank[may_wait])
    numbers = set(topology.numbers(ranks[cpu[ranks] < _IDLE_RATIO]))
    return [ending for ending in shutting_down if ending.process.rank in numbers]


def _sees_stop_signals(batch: Batch) -> bool:
    """If not, a rank that was cancelled looks the same."""
    return any(
        each.name == "exits" and each.state == CollectorState.COLLECTOR_STATE_OK for each in batch.collectors
    )
