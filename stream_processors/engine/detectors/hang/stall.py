"""The evidence in a stall: who waits, who is waited for, and why."""

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from rankwatch._internal.model.columns import Array
from rankwatch.anomalies import Cause
from rankwatch.v1.events_pb2 import Op, ProcessState, Timing
from rankwatch.v1.measures_pb2 import Measure
from stream_processors.engine.detectors.base import View
from stream_processors.engine.detectors.hang.activity import on_storage, starved, waits_for_data
from stream_processors.engine.detectors.hang.calls import Mismatch
from stream_processors.engine.detectors.hang.deadlock import find_deadlock
from stream_processors.engine.detectors.hang.wait_graph import QUIET_MEMORY_RATIO, Waits, spinning_gpus
from stream_processors.engine.detectors.hang.workload import Workload, shows_collectives
from stream_processors.engine.state.job_state import JobState

SUBJECT = "job"
_GONE = (Cause.PROCESS_STOPPED, Cause.PROCESS_EXITED, Cause.NODE_UNREACHABLE)
NO_DATA = (Cause.STORAGE, Cause.DATA_LOADING)


class Proof(Enum):
    """How much the evidence shows, from the most to the least."""

    # The stall cannot end by itself.
    CERTAIN = auto()
    # GPUs have work that does not end.
    ON_GPUS = auto()
    # Ranks wait for each other or for data, or may do so unseen.
    WAITING = auto()
    # Steps have stopped, and nothing is seen to wait.
    STOPPED = auto()


@dataclass(frozen=True)
class Stall:
    """`culprits` and `victims` are booleans by rank."""

    waits: Waits
    proof: Proof
    cause: Cause
    culprits: Array
    victims: Array
    mismatch: Mismatch | None = None


def examine(
    view: View, waits: Waits, moved: float, workload: Workload, mismatch: Mismatch | None
) -> Stall | None:
    """Return the evidence, or None if nothing is wrong with this job standing still."""
    job = view.job
    cause, culprits = _culprits(view, waits, moved)
    # If every GPU has work queued or is spinning, no rank can be busy saving a checkpoint.
    blocked = bool(
        np.count_nonzero(job.live) == job.size and (waits.queued | spinning_gpus(job))[job.live].all()
    )
    if cause not in _GONE:
        if not (mismatch or culprits.any()) and waits.waiting.any():
            mismatch = find_deadlock(job, waits)
        if mismatch:
            return _of_mismatch(job, waits, mismatch, blocked=blocked)
    must_move = not view.recording_ended and workload.must_move(view)
    if cause == Cause.UNKNOWN and must_move and (lack := _lack_of_data(job, culprits)):
        proof = Proof.WAITING if waits.waiting.any() or waits_for_data(job)[job.live].any() else Proof.STOPPED
        return Stall(waits, proof, lack, np.zeros_like(culprits), job.live)

    victims = waits.waiting & ~culprits
    if not (victims.any() or waits.stuck.any()):
        victims = job.live & ~culprits
        if view.recording_ended or not victims.any():
            return None
        if not _may_wait_unseen(view, waits, workload, cause, blocked=blocked):
            # Once a rank has exited and no other waits for it, the job is ending.
            is_ending = cause == Cause.PROCESS_EXITED and shows_collectives(job)
            proof = Proof.ON_GPUS if blocked else Proof.STOPPED
            return Stall(waits, proof, cause, culprits, victims) if must_move and not is_ending else None
    elif (
        cause == Cause.UNKNOWN and not (must_move or view.recording_ended) and _awaits_request(job, workload)
    ):
        return None

    if cause in _GONE or (cause == Cause.GPU_STUCK and waits.stuck[culprits].all()):
        return Stall(waits, Proof.CERTAIN, cause, culprits, victims)
    proof = Proof.ON_GPUS if blocked or cause == Cause.GPU_STUCK else Proof.WAITING
    return Stall(waits, proof, cause, culprits, victims)


def _of_mismatch(job: JobState, waits: Waits, mismatch: Mismatch, *, blocked: bool) -> Stall:
    # In a cycle, a host that does not wait for its own call may still make the one that the others need.
    proof = Proof.CERTAIN if mismatch.seq >= 0 else Proof.ON_GPUS if blocked else Proof.WAITING
    culprits = np.isin(job.topology.rank, mismatch.culprits)
    calling = np.isin(job.topology.rank, mismatch.odd.ranks + mismatch.usual.ranks)
    victims = (waits.waiting | calling) & ~culprits
    return Stall(waits, proof, Cause.COLLECTIVE_MISMATCH, culprits, victims, mismatch)


def _culprits(view: View, waits: Waits, moved: float) -> tuple[Cause, Array]:
    job, topology = view.job, view.topology
    # If a node went silent while the job still made progress, only its agent was lost.
    slack = view.thresholds.lateness_s + np.nan_to_num(job.last_steps.length)
    with_the_stall = np.abs(job.coverage.received[topology.node] - moved) <= slack
    unrecorded = waits.unrecorded & view.recording_ended & (waits.unrecorded.sum() <= waits.waiting.sum())
    # Once a hang is open, any other rank that exits is a victim that has timed out.
    exited = topology.ended & (
        np.isin(topology.rank, view.open_subjects[SUBJECT]) if view.open_subjects else True
    )
    for cause, ranks in (
        (Cause.PROCESS_STOPPED, job.live & (topology.state == ProcessState.PROCESS_STATE_STOPPED)),
        (Cause.PROCESS_EXITED, exited),
        (Cause.NODE_UNREACHABLE, ~job.live & ~topology.ended & with_the_stall),
    ):
        if ranks.any():
            return cause, ranks
    culprits = (waits.absent & job.live) | waits.stuck | unrecorded | waits.not_started
    on_gpu = waits.stuck | waits.not_started | spinning_gpus(job)
    return Cause.GPU_STUCK if culprits.any() and on_gpu[culprits].all() else Cause.UNKNOWN, culprits


def _lack_of_data(job: JobState, absent: Array) -> Cause | None:
    """Return the cause if most ranks get no data. Those that had one more batch ready are no different."""
    hungry = starved(job) & job.live
    if 2 * hungry.sum() <= job.live.sum() or not hungry[absent].all():
        return None
    return Cause.STORAGE if 2 * on_storage(job)[hungry].sum() > hungry.sum() else Cause.DATA_LOADING


def _may_wait_unseen(view: View, waits: Waits, workload: Workload, cause: Cause, *, blocked: bool) -> bool:
    """Tell whether ranks may wait in a collective although nothing shows it."""
    job, last = view.job, view.job.last_steps
    if not shows_collectives(job):
        return cause == Cause.PROCESS_STOPPED and workload.has_begun(view)
    if last.timing != Timing.TIMING_ENQUEUE:
        return False
    # With enqueue times, hosts that all stopped at the same collective show no wait. An idle server looks
    # the same, so the job must train, or its GPUs must spin.
    trains = last.basis in ("marks", "backward") and not waits.queue_known.any()
    traffic = job.gauges.smoothed(Measure.MEASURE_GPU_MEMORY_UTILIZATION_RATIO)[job.live]
    return (blocked and bool(last.basis)) or (trains and not np.all(traffic > QUIET_MEMORY_RATIO))


def _awaits_request(job: JobState, workload: Workload) -> bool:
    """In an idle server, the other ranks may wait for the first to broadcast the next request."""
    calls = job.progress.waiting_calls.values()
    return not workload.training_moves and bool(calls) and all(call.op == Op.OP_BROADCAST for call in calls)
