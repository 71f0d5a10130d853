"""Finds a job that has stopped moving, and the ranks that the others wait for."""

import numpy as np

from rankwatch._internal.formatting import counted, duration, listing, ranks_on, verb
from rankwatch._internal.model.columns import Array
from rankwatch.anomalies import Cause, Kind, Severity
from rankwatch.v1.events_pb2 import DeviceQueue, ProcessState, Timing
from rankwatch.v1.measures_pb2 import Measure
from stream_processors.engine.detectors.base import Finding, Verdict, View
from stream_processors.engine.detectors.hang.wait_graph import (
    QUIET_MEMORY_RATIO,
    Waits,
    spinning_gpus,
    trace_waits,
)
from stream_processors.engine.support.state_codec import Saved

_SUBJECT = "job"
# A stall must also last longer than this many steps.
_STEPS = 3
# A rank that uses less of a core than this is not saving a model or compiling.
_IDLE_RATIO = 0.02

# For each cause: what the culprits do, in the singular and the plural, and the advice.
_WORDS = {
    Cause.PROCESS_STOPPED: (
        "is stopped",
        "are stopped",
        "A signal, a debugger or a frozen cgroup holds rank {rank}. Resume it with kill -CONT, "
        "or detach the debugger.",
    ),
    Cause.PROCESS_EXITED: (
        "has exited",
        "have exited",
        "Read the end of the log of rank {rank}, then restart the job: the other ranks will only "
        "wait until their timeout.",
    ),
    Cause.NODE_UNREACHABLE: (
        "is unreachable",
        "are unreachable",
        "The agent on {nodes} went silent as the job stopped. Check the power and network, and "
        "restart the job without it.",
    ),
    Cause.GPU_STUCK: (
        "is still inside a collective that its peers have finished",
        "are still inside collectives that their peers have finished",
        "The GPU of rank {rank} makes no progress. Look for an Xid in dmesg, and restart the job "
        "without that GPU.",
    ),
    Cause.UNKNOWN: (
        "never arrived",
        "never arrived",
        "See where rank {rank} is stuck with py-spy dump: often in the data loader, on a lock, "
        "or in a branch that only it took.",
    ),
}
# The same for a stuck GPU that is not inside a collective.
_NOT_STARTED_WORDS = (
    "has queued an operation that its GPU never started",
    "have queued operations that their GPUs never started",
    "The GPU of rank {rank} is stuck in the work before it. Look for an Xid in dmesg on {nodes}, and restart "
    "the job without that GPU. If it stops at the same place on another GPU, one of its kernels never ends.",
)
_SPINNING_WORDS = (
    "never arrived, as its GPU is busy and moves no memory",
    "never arrived, as their GPUs are busy and move no memory",
    _NOT_STARTED_WORDS[2],
)


class _State(Saved):
    # In job time: the last sign of progress.
    moved: float = np.nan
    # The longest stall that ended by itself before it was called a hang.
    longest_pause_s: float = 0.0


class HangDetector:
    """One incident for the job."""

    name = "hang"

    def __init__(self) -> None:
        self.state = _State()

    def evaluate(self, view: View) -> Verdict | None:
        """Check how long the job has made no progress."""
        job, state = view.job, self.state
        memberships = job.topology.memberships
        unwatched = job.coverage.partial[job.topology.node[memberships.rank]] & job.live[memberships.rank]
        capturing = bool((job.coverage.disturbed[job.topology.node] & job.live).any())
        if not view.recording_ended and (
            job.made_progress or unwatched.any() or view.replaced or np.isnan(state.moved)
        ):
            if job.made_progress and not (view.open_subjects or capturing) and view.baseline.total_steps:
                state.longest_pause_s = float(np.fmax(state.longest_pause_s, view.now - state.moved))
            state.moved = view.now
            return Verdict(cleared={_SUBJECT}) if job.made_progress else None
        if capturing and not (view.recording_ended or view.open_subjects):
            # Writing a profile stalls the job. A real hang lasts longer, and is reported after the capture.
            return None
        still = view.now - state.moved
        timeout = float(
            np.fmax(
                view.thresholds.hang_after_s,
                _STEPS * np.fmax(job.steps.window.step_time(), view.baseline.usual_s),
            )
        )
        near = abs(still - timeout) <= view.thresholds.calm_interval_s
        view.needs_evaluation |= near and len(memberships.rank) > 0
        if not len(memberships.rank) or not (view.recording_ended or still >= timeout):
            return None

        waits = trace_waits(job, view.now - view.thresholds.silent_after_s, ends_only=view.recording_ended)
        cause, culprits = self._culprits(view, waits)
        victims = waits.waiting & ~culprits
        stepping = view.baseline.steps > 0
        # If every GPU has work queued or is spinning, no rank can be busy saving a checkpoint.
        everyone = np.count_nonzero(job.live) == job.size
        blocked = everyone and bool((waits.queued | spinning_gpus(job))[job.live].all())
        if not victims.any():
            # With enqueue times, hosts that all stopped at the same collective show no wait. An idle server
            # looks the same, so count it as a hang only if the job trains or its GPUs spin.
            last = job.last_steps
            trains = last.basis == "marks" or (last.basis == "backward" and not waits.queue_known.any())
            traffic = job.gauges.smoothed(Measure.MEASURE_GPU_MEMORY_UTILIZATION_RATIO)[job.live]
            working = np.all(traffic > QUIET_MEMORY_RATIO)
            stopped = (blocked and bool(last.basis)) or (trains and not working)
            unseen = last.timing == Timing.TIMING_ENQUEUE and stopped and not view.recording_ended
            victims = job.live & ~culprits & unseen
            if not (victims.any() or waits.stuck.any()):
                return None
        if not (view.recording_ended or view.open_subjects):
            used = job.gauges.smoothed(Measure.MEASURE_CPU_USED_RATIO)[culprits]
            idle = (
                stepping
                and culprits.any()
                and np.all(used < _IDLE_RATIO)
                and still > 2 * state.longest_pause_s
            )
            busy_after = max(view.thresholds.hang_busy_after_s, 2 * state.longest_pause_s) * (
                1 if stepping else 2
            )
            # A GPU may run long kernels, as in validation, so allow twice the job's longest past pause.
            on_gpus = stepping and (blocked or cause == Cause.GPU_STUCK) and still > 2 * state.longest_pause_s
            sure = cause != Cause.UNKNOWN and (cause != Cause.GPU_STUCK or waits.stuck[culprits].all())
            if not (sure or idle or on_gpus) and still < busy_after:
                return None
        return Verdict([self._describe(view, waits, cause, culprits, victims)])

    def _culprits(self, view: View, waits: Waits) -> tuple[Cause, Array]:
        job = view.job
        topology = job.topology
        # If a node went silent while the job still made progress, only its agent was lost.
        slack = view.thresholds.lateness_s + np.nan_to_num(job.last_steps.length)
        with_the_stall = np.abs(job.coverage.received[topology.node] - self.state.moved) <= slack
        unrecorded = waits.unrecorded & view.recording_ended & (waits.unrecorded.sum() <= waits.waiting.sum())
        # Once a hang is open, any other rank that exits is a victim that has timed out.
        exited = (
            topology.ended & np.isin(topology.rank, view.open_subjects[_SUBJECT])
            if view.open_subjects
            else topology.ended
        )
        for cause, ranks in (
            (Cause.PROCESS_STOPPED, job.live & (topology.state == ProcessState.PROCESS_STATE_STOPPED)),
            (Cause.PROCESS_EXITED, exited),
            (Cause.NODE_UNREACHABLE, ~job.live & with_the_stall),
        ):
            if ranks.any():
                return cause, ranks
        culprits = (waits.absent & job.live) | waits.stuck | unrecorded
        culprits |= waits.not_started
        on_gpu = waits.stuck | waits.not_started | spinning_gpus(job)
        return Cause.GPU_STUCK if culprits.any() and on_gpu[culprits].all() else Cause.UNKNOWN, culprits

    def _describe(self, view: View, waits: Waits, cause: Cause, culprits: Array, victims: Array) -> Finding:
        topology = view.topology
        started = float(np.fmin(self.state.moved, view.now))
        numbers, nodes = (
            topology.numbers(np.flatnonzero(culprits)),
            topology.node_names(np.flatnonzero(culprits)),
        )
        group = topology.memberships.group_name(waits.channel) if waits.channel >= 0 else None
        waiting = int(victims.sum())
        summary = (
            "The job is hung"
            if view.recording_ended
            else f"The job has stood still for {duration(view.now - started)}"
        )
        waits_in = f"{counted(waiting, 'rank')} {'waits' if waiting == 1 else 'wait'}"
        where = f"collective {waits.seq}" if waits.seq >= 0 else "a send or receive"
        waits_in += f", first in {where} of group {group}." if group is not None else "."
        if numbers:
            singular, plural, advice = _WORDS[cause]
            if cause == Cause.GPU_STUCK and not waits.stuck[culprits].all():
                singular, plural, advice = _NOT_STARTED_WORDS if waits.not_started.any() else _SPINNING_WORDS
            advice = advice.format(rank=numbers[0], nodes=listing(nodes))
            who = ranks_on(numbers, nodes)
            summary += f": r{who[1:]} {verb(numbers, singular, plural)}, and {waits_in}"
        else:
            summary += f", and no measured rank stands out: {waits_in}"
            advice = _how_to_find(view, waits)
        missing = topology.numbers(np.flatnonzero(culprits & waits.unrecorded))
        return Finding(
            subject=_SUBJECT,
            kind=Kind.HANG,
            cause=cause,
            severity=Severity.CRITICAL,
            started=started,
            ranks=numbers,
            nodes=nodes,
            victims=topology.numbers(np.flatnonzero(victims)),
            summary=summary,
            cost=1.0,
            evidence={
                "stalled_s": None if view.recording_ended else view.now - started,
                "waiting_ranks": waiting,
                "group": group,
                "seq": waits.seq if waits.seq >= 0 else None,
                "ranks_without_record": listing(missing) or None,
            },
            advice=(advice,),
        )


def _how_to_find(view: View, waits: Waits) -> str:
    """Return the advice for a hang with no culprit."""
    xid = "Look for an Xid in dmesg on each node, and check the network."
    if view.job.replays_graphs:
        return f"The GPUs have stopped inside a CUDA graph, where nothing shows which stopped first. {xid}"
    if not waits.queued.any():
        return (
            "Compare the ranks' stacks with py-spy dump. If all are in the same collective, check the "
            "network and the ranks that are not measured; if not, they called collectives in different "
            "orders."
        )
    if np.any(view.job.progress.device_queue == DeviceQueue.DEVICE_QUEUE_STARTED):
        return (
            "The GPUs wait inside their collectives. Check the network and the ranks that are not measured, "
            "and whether ranks call their collectives in different orders."
        )
    return (
        f"The hosts have queued work that the GPUs do not finish. {xid} Only device times show which GPU "
        "stopped, and only if they were on before the hang: start the job with rankwatch run "
        "--device-timing, or run rankwatch with --diagnose."
    )
