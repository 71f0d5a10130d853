"""The wait-for graph of a stalled job. The culprits are the ranks that are waited for and wait for nobody."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from rankwatch._internal.model.columns import Array
from rankwatch.v1.events_pb2 import DeviceQueue, Timing
from rankwatch.v1.measures_pb2 import Measure
from stream_processors.engine.state.job_state import JobState
from stream_processors.engine.support.arrays import distinct, without

# A spinning or stuck GPU is always inside a kernel, but hardly touches its memory. A working GPU does.
_BUSY_GPU_RATIO = 0.9
QUIET_MEMORY_RATIO = 0.03

_SEES_ENDS = (Timing.TIMING_BLOCKING, Timing.TIMING_DEVICE)


@dataclass(frozen=True)
class Waits:
    """Booleans by rank, except where they are by membership."""

    # Inside a collective, send or receive that has not ended.
    waiting: Array
    # Others wait for the rank, and the rank waits for nothing.
    absent: Array
    # Still inside a collective that another member has left: its GPU has stopped.
    stuck: Array
    # A member of a waiting group that has never reported its progress.
    unrecorded: Array
    # The host has queued an operation that others wait in, but its GPU has started no operation.
    not_started: Array
    # Whether a source reports the GPU's queue, and whether that queue has work in it.
    queue_known: Array
    queued: Array
    # By membership: its report is up to date, it waits in an operation, and its source shows ends.
    current: Array
    pending: Array
    sees_ends: Array
    # The channel in which most members wait, and the sequence number that they wait in.
    channel: int = -1
    seq: int = -1


def trace_waits(job: JobState, fresh_since: float, *, ends_only: bool) -> Waits:
    """Read the progress reported since a time. With `ends_only`, never infer a wait from enqueue times."""
    memberships, progress = job.topology.memberships, job.progress
    entered, completed = progress.entered, progress.completed
    fresh = (progress.reported >= fresh_since) & ~job.topology.ended[memberships.rank]

    def highest(values: Array, among: Array) -> Array:
        found = np.full(len(memberships.channels), -1)
        np.maximum.at(found, memberships.channel[among], values[among])
        return found[memberships.channel]

    def ranks(chosen: Array) -> Array:
        return np.bincount(memberships.rank[chosen], minlength=len(job.topology)) > 0

    left = highest(completed, fresh)
    # If others have left a collective that a rank never entered, that rank's report is out of date.
    current = fresh & ((entered >= left) | (entered < 0))
    blocking = np.array([channel.source.timing in _SEES_ENDS for channel in memberships.channels], bool)[
        memberships.channel
    ]
    # With enqueue times, each rank looks up its completed operations itself, and may not have done so yet.
    whole = ~job.coverage.partial[job.topology.node[memberships.rank]]
    sees_ends = np.where(blocking, whole | (left >= 0), completed >= 0)
    queue = np.where(fresh, progress.device_queue, DeviceQueue.DEVICE_QUEUE_UNSPECIFIED)
    has_queue = queue != DeviceQueue.DEVICE_QUEUE_UNSPECIFIED
    queued = has_queue & (queue != DeviceQueue.DEVICE_QUEUE_EMPTY)
    pending = np.where(has_queue, queued, current & sees_ends & (entered > completed))
    not_started = _not_started(job, queue) & ~ranks(pending & ~has_queue)
    on_gpus = (not_started, ranks(has_queue), ranks(queued))
    on_peer = fresh & (progress.awaited_peer >= 0)
    unrecorded = np.isinf(progress.reported)
    if pending.any() or on_peer.any() or ends_only or (has_queue.any() and has_queue[current].all()):
        waiting = ranks(pending | on_peer)
        behind = current & (entered < highest(entered, pending)) & ((entered >= 0) | (left < 0) | ends_only)
        awaited = ranks(behind)
        for each, others in absent_members(job, distinct(memberships.channel[pending])).items():
            # A rank that this source does not watch may have made the call unseen.
            source = memberships.source[memberships.channel == each][0]
            awaited[others] |= ranks(fresh & (memberships.source == source))[others]
        for membership in np.flatnonzero(on_peer).tolist():
            peer = memberships.occupant.get(
                (int(memberships.group[membership]), int(progress.awaited_peer[membership]))
            )
            if peer is not None:
                awaited[peer] = True
        # A rank that has not reported completions may be waiting in any group where it is ahead of another.
        may_wait = ranks(current & ~sees_ends & ~has_queue & (entered > _lowest(job, current)))
        absent = awaited & ~waiting & ~may_wait
        # A GPU that has not been seen to start a collective may be waiting in another.
        inside = ~has_queue | ((queue == DeviceQueue.DEVICE_QUEUE_STARTED) & ~not_started.any())
        stuck = ranks(pending & inside & sees_ends & (completed < left))
        # The root of a broadcast leaves before the others arrive, so a rank held up elsewhere can look stuck.
        excused = ranks(pending & (_lowest(job, current) <= completed))
        if np.any(stuck & ~excused) or absent.any():
            stuck &= ~excused
    else:
        pending = current & (entered > _lowest(job, current))
        waiting = ranks(pending)
        absent = ranks(current & (entered >= 0) & (entered < highest(entered, current))) & ~waiting
        stuck = np.zeros(len(waiting), bool)
        # Enqueue times do not show a rank that waits for its pipeline neighbour, or inside a small group.
        pipelined = any(absent[stage].any() for stage in job.last_steps.stages if stage.max() < len(absent))
        level = current & ~(highest(entered, pending) >= 0) & absent[memberships.rank]
        if pipelined or np.bincount(memberships.channel[level]).max(initial=0) > 1:
            absent = stuck

    details = (*on_gpus, current, pending, sees_ends)
    if not pending.any():
        return Waits(waiting, absent, stuck, np.zeros(len(waiting), bool), *details)
    near = np.isin(memberships.channel, memberships.channel[(absent | stuck | not_started)[memberships.rank]])
    chosen = pending & near & ~(stuck | not_started)[memberships.rank]
    chosen = chosen if chosen.any() else pending
    channel = int(np.bincount(memberships.channel[chosen]).argmax())
    there = chosen & (memberships.channel == channel)
    seq = int(completed[there].max() + 1 if completed[there].max() >= 0 else entered[there].min())
    unrecorded = ranks(unrecorded & (highest(entered, pending) >= 0)) & ~ranks(~unrecorded)
    return Waits(
        waiting, absent, stuck, unrecorded, *details, channel, seq if np.any(entered[there] >= seq) else -1
    )


def members_of(job: JobState, channel: int) -> Array:
    """Tell by rank whether it is in a channel's group. It has no membership before its first call there."""
    memberships = job.topology.memberships
    if memberships.channel_size[channel] == job.size:
        return job.live
    in_group = memberships.rank[memberships.group == memberships.channel_group[channel]]
    return np.asarray(job.live & (np.bincount(in_group, minlength=len(job.live)) > 0))


def absent_members(job: JobState, channels: Array) -> dict[int, Array]:
    """Return for those of the channels that have any the members that have never made a call in them."""
    memberships, found = job.topology.memberships, {}
    seen = np.bincount(memberships.channel, minlength=len(memberships.channels))
    for channel in channels[seen[channels] < memberships.channel_size[channels]].tolist():
        ranks = without(
            np.flatnonzero(members_of(job, channel)), memberships.rank[memberships.channel == channel]
        )
        if len(ranks):
            found[channel] = ranks
    return found


def spinning_gpus(job: JobState) -> Array:
    """Tell by rank whether its GPU is not shared, is always inside a kernel, and has no memory traffic."""
    gauges = job.gauges
    busy = gauges.smoothed(Measure.MEASURE_GPU_UTILIZATION_RATIO) >= _BUSY_GPU_RATIO
    quiet = gauges.smoothed(Measure.MEASURE_GPU_MEMORY_UTILIZATION_RATIO) <= QUIET_MEMORY_RATIO
    return _on_own_gpu(job, busy & quiet)


def working_gpus(job: JobState) -> Array:
    """Tell by rank whether its GPU is not shared and has memory traffic."""
    traffic = job.gauges.latest(Measure.MEASURE_GPU_MEMORY_UTILIZATION_RATIO) > QUIET_MEMORY_RATIO
    return _on_own_gpu(job, traffic)


def _on_own_gpu(job: JobState, ranks: Array) -> Array:
    if not ranks.any():
        return ranks
    gpus = [labels.get("gpu_uuid") for labels in job.topology.table.labels]
    users = Counter(gpus)
    return np.asarray(ranks & np.array([gpu is None or users[gpu] == 1 for gpu in gpus], bool))


def _not_started(job: JobState, queue: Array) -> Array:
    """Tell by rank whether its GPU has reached none of the operations that its host has queued."""
    memberships, ranks = job.topology.memberships, len(job.topology)
    found = np.zeros(ranks, bool)
    unreached = queue == DeviceQueue.DEVICE_QUEUE_NOT_STARTED
    # A GPU that waits inside a graph also has not reached what its host queued after the graph.
    if job.replays_graphs or not unreached.any():
        return found
    # Two sources may report on the same group, and only one of them may know the state of the queue.
    group = np.unique([channel.group for channel in memberships.channels], return_inverse=True)[1][
        memberships.channel
    ]
    place = group * ranks + memberships.rank
    unknown = (queue == DeviceQueue.DEVICE_QUEUE_PENDING) & ~np.isin(place, place[unreached])
    may_wait = memberships.rank[unknown | (queue == DeviceQueue.DEVICE_QUEUE_STARTED)]
    found[memberships.rank[unreached]] = True
    found[may_wait] = False
    # If no GPU waits in an operation, all have stopped elsewhere, and none stands out.
    return np.asarray(found & bool(len(may_wait)))


def _lowest(job: JobState, among: Array) -> Array:
    """Return for each membership the lowest number that any member of its channel has entered."""
    memberships, entered = job.topology.memberships, job.progress.entered
    among = among & (entered >= 0)
    found = np.full(len(memberships.channels), np.iinfo(np.int64).max)
    np.minimum.at(found, memberships.channel[among], entered[among])
    return found[memberships.channel]
