"""Finds a job that has stopped moving, and the ranks that the others wait for."""

from dataclasses import dataclass

import numpy as np

from rankwatch._columns import Array
from rankwatch.anomalies import Cause, Kind, Severity
from rankwatch.v1.events_pb2 import ProcessState
from rankwatch.v1.measures_pb2 import Measure
from stream_processors.engine import wording
from stream_processors.engine.detector import Finding, Verdict, View
from stream_processors.engine.waiting import Waits, trace_waits

_SUBJECT = "job"
# A stall must outlast this many steps, however long they are.
_STEPS = 3
# A rank that uses less of a core than this is not saving a checkpoint or compiling.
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


@dataclass
class _State:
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
        """Judge how long the job has stood still."""
        windows, state = view.windows, self.state
        seats = windows.roster.seats
        unwatched = windows.coverage.partial[windows.roster.node[seats.rank]] & windows.live[seats.rank]
        capturing = bool((windows.coverage.disturbed[windows.roster.node] & windows.live).any())
        if not view.stalled and (windows.moved or unwatched.any() or view.replaced or np.isnan(state.moved)):
            if windows.moved and not (view.open or capturing) and view.pace.total_steps:
                state.longest_pause_s = float(np.fmax(state.longest_pause_s, view.now - state.moved))
            state.moved = view.now
            return Verdict(cleared={_SUBJECT}) if windows.moved else None
        if capturing and not (view.stalled or view.open):
            # Writing a profile stalls the job. A real hang outlasts the capture, and is raised as that ends.
            return None
        still = view.now - state.moved
        patience = float(
            np.fmax(
                view.thresholds.hang_after_s,
                _STEPS * np.fmax(windows.steps.window.step_time(), view.pace.usual_s),
            )
        )
        near = abs(still - patience) <= view.thresholds.calm_interval_s
        view.restless |= near and len(seats.rank) > 0
        if not len(seats.rank) or not (view.stalled or still >= patience):
            return None

        waits = trace_waits(windows, view.now - view.thresholds.silent_after_s, ends_only=view.stalled)
        cause, culprits = self._culprits(view, waits)
        victims = waits.waiting & ~culprits
        stepping = view.pace.steps > 0
        if not victims.any():
            # With enqueue times, hosts that all stopped at the same collective show no wait. A server does
            # the same when it is idle, so only a job that marks its steps can hang that way.
            unseen = windows.timing == "enqueue" and windows.last_steps.basis == "marks" and not view.stalled
            victims = windows.live & ~culprits & unseen
            if not (victims.any() or waits.stuck.any()):
                return None
        if not (view.stalled or view.open):
            used = windows.gauges.smoothed(Measure.MEASURE_CPU_USED_RATIO)[culprits]
            idle = (
                stepping
                and culprits.any()
                and np.all(used < _IDLE_RATIO)
                and still > 2 * state.longest_pause_s
            )
            busy_after = max(view.thresholds.hang_busy_after_s, 2 * state.longest_pause_s) * (
                1 if stepping else 2
            )
            if cause == Cause.UNKNOWN and not idle and still < busy_after:
                return None
        return Verdict([self._describe(view, waits, cause, culprits, victims)])

    def _culprits(self, view: View, waits: Waits) -> tuple[Cause, Array]:
        windows = view.windows
        roster = windows.roster
        # A node that fell silent while the job went on has lost its agent, and nothing else.
        slack = view.thresholds.lateness_s + np.nan_to_num(windows.last_steps.length)
        with_the_stall = np.abs(windows.coverage.heard[roster.node] - self.state.moved) <= slack
        unrecorded = waits.unrecorded & view.stalled & (waits.unrecorded.sum() <= waits.waiting.sum())
        # Once a hang is open, another rank's exit is that of a victim whose timeout has passed.
        exited = roster.ended & np.isin(roster.rank, view.open[_SUBJECT]) if view.open else roster.ended
        for cause, ranks in (
            (Cause.PROCESS_STOPPED, windows.live & (roster.state == ProcessState.PROCESS_STATE_STOPPED)),
            (Cause.PROCESS_EXITED, exited),
            (Cause.NODE_UNREACHABLE, ~windows.live & with_the_stall),
        ):
            if ranks.any():
                return cause, ranks
        culprits = (waits.absent & windows.live) | waits.stuck | unrecorded
        return Cause.GPU_STUCK if culprits.any() and waits.stuck[culprits].all() else Cause.UNKNOWN, culprits

    def _describe(self, view: View, waits: Waits, cause: Cause, culprits: Array, victims: Array) -> Finding:
        roster = view.windows.roster
        started = float(np.fmin(self.state.moved, view.now))
        numbers, nodes = roster.numbers(np.flatnonzero(culprits)), roster.node_names(np.flatnonzero(culprits))
        group = roster.seats.group_name(waits.channel) if waits.channel >= 0 else None
        waiting = int(victims.sum())
        summary = (
            "The job is hung"
            if view.stalled
            else f"The job has stood still for {wording.duration(view.now - started)}"
        )
        waits_in = f"{wording.count(waiting, 'rank')} {'waits' if waiting == 1 else 'wait'}"
        waits_in += f", first in collective {waits.seq} of group {group}." if group is not None else "."
        if numbers:
            singular, plural, advice = _WORDS[cause]
            advice = advice.format(rank=numbers[0], nodes=wording.listing(nodes))
            who = wording.ranks_on(numbers, nodes)
            summary += f": r{who[1:]} {wording.verb(numbers, singular, plural)}, and {waits_in}"
        else:
            summary += f", and no measured rank stands out: {waits_in}"
            advice = (
                "Compare the ranks' stacks with py-spy dump. If all are in the same collective, "
                "check the network "
                "and the ranks that are not measured; if not, they called collectives in different orders."
            )
        missing = roster.numbers(np.flatnonzero(culprits & waits.unrecorded))
        return Finding(
            subject=_SUBJECT,
            kind=Kind.HANG,
            cause=cause,
            severity=Severity.CRITICAL,
            started=started,
            ranks=numbers,
            nodes=nodes,
            victims=roster.numbers(np.flatnonzero(victims)),
            summary=summary,
            cost=1.0,
            evidence={
                "stalled_s": None if view.stalled else view.now - started,
                "waiting_ranks": waiting,
                "group": group,
                "seq": waits.seq if group is not None else None,
                "ranks_without_record": wording.listing(missing) or None,
            },
            advice=(advice,),
        )
