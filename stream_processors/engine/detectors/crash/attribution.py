"""Decides whether an attempt crashed, and which rank died first. Rank numbers play no part."""

from collections import defaultdict
from collections.abc import Iterator
from signal import Signals
from typing import NamedTuple

from stream_processors.engine.detectors.crash.attempt import GPU_FAULT_S, GRACE_S, Attempt, GpuFault
from stream_processors.engine.detectors.crash.deaths import Death, Manner

# A handler saves the model and may then raise. Later than this, a rank's own fault is a crash again, because
# some jobs use a signal only to ask for a checkpoint.
_SAVING_S = 120.0
# One command kills the ranks of a node within the first time, and those of all nodes within the second.
_NODE_KILL_S, _JOB_KILL_S = 0.25, 1.0
# Ranks that meet the same error in the same step raise within the first time, and exit within the second.
_SAME_ERROR_S, _SAME_EXIT_S = 2.0, 0.1
# The agent reads a GPU's events once a tick.
_GPU_EVENT_DELAY_S = 2.0


class Crash(NamedTuple):
    started: float
    # Global ranks. Empty if no watched rank stands out.
    ranks: list[int]
    # The death to describe. It is a follower's if the culprits did not fail in a way that was seen.
    death: Death
    is_follower: bool = False
    gpu_fault: GpuFault | None = None


class Unexplained(NamedTuple):
    """The first death may or may not have been a crash."""

    death: Death


def attribute(attempt: Attempt) -> Crash | Unexplained | None:
    """Return None for a normal end, a cancellation, a preemption, and the end of a hang."""
    deaths = sorted(attempt.deaths.values(), key=lambda death: death.time)
    manners = {death.rank: death.manner for death in deaths}
    manners |= dict.fromkeys(_killed_together(attempt, deaths, manners), Manner.STOPPED)
    failures = [death for death in deaths if manners[death.rank] >= Manner.FOLLOWED]
    unknown = next((death for death in deaths if manners[death.rank] == Manner.UNKNOWN), None)
    stops = [death for death in deaths if manners[death.rank] == Manner.STOPPED]
    if not failures:
        return Unexplained(unknown) if unknown and not stops else None

    crash = _blame(attempt, failures, manners)
    manner = Manner.FOLLOWED if crash.is_follower else manners[crash.death.rank]
    if _was_asked_to_stop(attempt, stops, failures[0], manner) or _ends_a_hang(attempt, crash, manner):
        return None
    if fault := _gpu_fault(attempt, crash, {death.rank for death in failures}):
        death = attempt.deaths.get(str(fault.ranks[0]))
        if death and death in failures:
            return Crash(crash.started, fault.ranks, death, gpu_fault=fault)
        return Crash(crash.started, fault.ranks, crash.death, is_follower=True, gpu_fault=fault)
    culprit = attempt.deaths.get(str(crash.ranks[0])) if crash.ranks else None
    if culprit and culprit.manner == Manner.FINISHED and culprit.stop_signal_unknown:
        # A rank that is preempted saves its model and exits with 0, and its peers then lose it.
        return Unexplained(culprit)
    if unknown and manner <= Manner.KILLED:
        # A follower raises before the exit that it follows is noticed.
        before_s = unknown.error_s + attempt.clock_error_s(unknown.node, failures[0].node)
        if unknown.time - before_s * crash.is_follower <= crash.started:
            return Unexplained(unknown)
    return crash


def _killed_together(attempt: Attempt, deaths: list[Death], manners: dict[int, Manner]) -> Iterator[int]:
    """Yield the ranks that got SIGKILL with the rest of their job or node. That is a cancellation."""
    killed = [death for death in deaths if manners[death.rank] == Manner.KILLED]
    if not killed:
        return

    def are_the_last(first: Death, among: list[Death], within_s: float) -> bool:
        return all(
            (manners[death.rank] == Manner.KILLED or (death.has_no_status and not death.raised))
            and death.time - death.error_s - first.time
            <= within_s + attempt.clock_error_s(death.node, first.node)
            for death in among
            if death.time >= first.time
        )

    if len(deaths) >= len(attempt.watched) and are_the_last(killed[0], deaths, _JOB_KILL_S):
        yield from (death.rank for death in killed)
        return
    by_node: defaultdict[str, list[Death]] = defaultdict(list)
    for death in deaths:
        by_node[death.node].append(death)
    for node, first in {death.node: death for death in reversed(killed)}.items():
        there = by_node[node]
        all_died = len(there) >= attempt.ranks_by_node.get(node, 0)
        if all_died and there[-1] is not first and are_the_last(first, there, _NODE_KILL_S):
            yield from (death.rank for death in there if manners[death.rank] == Manner.KILLED)


def _blame(attempt: Attempt, failures: list[Death], manners: dict[int, Manner]) -> Crash:
    started, waited, absent = failures[0].time, set(attempt.waited), set(attempt.absent)
    finished = {rank for rank, manner in manners.items() if manner == Manner.FINISHED}

    def seems_to_follow(death: Death) -> bool:
        is_vague = manners[death.rank] == Manner.FAILED or (death.has_no_status and not death.raised)
        # NCCL's watchdog aborts every rank that waits, even if they all wait in the same collective.
        timed_out = attempt.was_stalled and death.signal == Signals.SIGABRT and not finished
        return is_vague and (death.rank in waited or (timed_out and death.rank not in absent))

    suspects = [death for death in failures if manners[death.rank] > Manner.FOLLOWED]
    if own := [death for death in suspects if not seems_to_follow(death)]:
        return _first(attempt, own, manners, started)
    others = set(attempt.watched).difference(death.rank for death in failures)
    if finished and (finished & absent or not suspects):
        left = finished & absent or finished
    elif len(absent & others) == 1 or attempt.was_stalled:
        left = absent & others
    elif suspects:
        # It was ahead of several ranks that were still working, so it probably did not wait for them.
        return _first(attempt, suspects, manners, started)
    else:
        # Some rank has closed the connection. A timeout does not show that: the network may be at fault.
        was_closed = not (failures[0].raised and failures[0].raised.is_timeout)
        left = others if was_closed and len(others) == 1 and len(attempt.watched) >= attempt.size else set()
    return Crash(started, sorted(left), failures[0], is_follower=True)


def _first(attempt: Attempt, deaths: list[Death], manners: dict[int, Manner], started: float) -> Crash:
    """Of the deaths that may have been the first, take the clearest, and those like it."""

    def is_within(death: Death, other: Death, within_s: float) -> bool:
        slack_s = within_s + death.error_s + attempt.clock_error_s(death.node, other.node)
        return death.time - other.time <= slack_s

    first = max((each for each in deaths if is_within(each, deaths[0], 0)), key=lambda d: manners[d.rank])
    within_s = {Manner.RAISED: _SAME_ERROR_S, Manner.KILLED: 0}.get(manners[first.rank], _SAME_EXIT_S)
    alike = [
        each for each in deaths if _signature(each) == _signature(first) and is_within(each, first, within_s)
    ]
    return Crash(started, sorted(death.rank for death in alike), first)


def _signature(death: Death) -> tuple[object, ...]:
    raised = death.raised
    return (raised.type, raised.file, raised.line) if raised else (death.status, death.signal, death.manner)


def _was_asked_to_stop(attempt: Attempt, stops: list[Death], first: Death, manner: Manner) -> bool:
    """Tell whether a request to stop came before the first failure. After it, a launcher stops the rest."""
    signals = [(time, 0.0, node) for node, times in attempt.stop_signals.items() for time in times]
    is_clear = manner > Manner.KILLED
    for time, error_s, node in signals + [(death.time, death.error_s, death.node) for death in stops]:
        clock_s = attempt.clock_error_s(node, first.node)
        # If the order is in doubt, a clear fault is a crash, and a lost peer is not.
        doubt_s = -clock_s if is_clear else error_s + clock_s if manner == Manner.FOLLOWED else 0
        if -doubt_s < first.time - time <= (_SAVING_S if is_clear else GRACE_S):
            return True
    return False


def _ends_a_hang(attempt: Attempt, crash: Crash, manner: Manner) -> bool:
    """Watchdogs end a hang by aborting or killing ranks. Only a clear fault of its culprit is news."""
    if attempt.hang is None:
        return False
    return manner <= Manner.KILLED or (bool(attempt.hang) and set(attempt.hang).isdisjoint(crash.ranks))


def _gpu_fault(attempt: Attempt, crash: Crash, failed: set[int]) -> GpuFault | None:
    """Return the first fault just before the crash, unless its ranks lived on while another rank failed."""
    for fault in sorted(attempt.gpu_faults, key=lambda fault: fault.time):
        is_recent = -_GPU_EVENT_DELAY_S <= crash.started - fault.time <= GPU_FAULT_S
        # A fault after the first death may be the result of it.
        involved = failed if fault.time < crash.started else set(crash.ranks)
        if is_recent and (crash.is_follower or not involved.isdisjoint(fault.ranks)):
            return fault
    return None
