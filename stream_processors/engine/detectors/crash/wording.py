"""Puts a crash into words, with its evidence and advice."""

from collections.abc import Sequence
from signal import Signals
from typing import NamedTuple

from rankwatch._internal.formatting import listing, ranks_on, verb
from rankwatch.anomalies import Cause, Kind, Severity
from stream_processors.engine.detectors import gpu_faults
from stream_processors.engine.detectors.base import Finding
from stream_processors.engine.detectors.crash.attempt import Attempt
from stream_processors.engine.detectors.crash.attribution import Crash
from stream_processors.engine.detectors.crash.deaths import Death, Manner, Raised

SUBJECT = "job"
_MAX_QUOTED_LENGTH = 160
_READ_LOG = "Read the end of the log of rank {rank}."
_USE_PROBE = "Start the job with `rankwatch run` to get the exception and its line here."
_FREE_MEMORY = "Raise the job's memory limit, or use fewer data-loader workers and smaller caches."
_KILLED_WORKER = "killed by signal: Killed"


class Repeats(NamedTuple):
    """The incident's crashes, including the latest: all, and those of the same rank and of the same node."""

    crashes: int
    of_rank: int
    on_node: int


def describe(crash: Crash, attempt: Attempt, nodes: Sequence[str], repeats: Repeats) -> Finding:
    """`nodes` are those of the crash's ranks."""
    death, fault = crash.death, crash.gpu_fault
    everyone = 1 < len(crash.ranks) == len(attempt.watched) and not fault
    ranks, nodes = ((), ()) if everyone else (tuple(crash.ranks), tuple(nodes))
    who = ranks_on(ranks, nodes) if ranks else ""
    if crash.is_follower:
        cause, summary, advice = _left(crash, attempt, who)
    else:
        cause, advice = _cause(death)
        if everyone:
            watched = "" if len(crash.ranks) >= attempt.size else "watched "
            who = f"All {len(crash.ranks):,} {watched}ranks"
        summary = f"{who} {_how(death, crash.ranks, ' at once' * (len(crash.ranks) > 1))}"
        if everyone and cause != Cause.OOM_KILLER:
            advice = ["No one rank is at fault: look at the code, data and storage that all share.", *advice]
    advice = [step.format(rank=ranks[0] if ranks else death.rank, node=death.node) for step in advice]
    if fault:
        cause, _, what, step = gpu_faults.explain(
            fault.kind, fault.code, max(fault.code * (fault.kind == "ecc"), 1)
        )
        summary, advice = f"{summary} Just before, its GPU {what}.", [step.format(node=fault.node)]
    if repeats.crashes > 1:
        # In a job on one node, it means nothing that the node is always the same.
        same_node = repeats.on_node == repeats.crashes and len(attempt.ranks_by_node) > 1
        pattern = _pattern(repeats.of_rank == repeats.crashes, nodes if same_node else ()) if ranks else ""
        summary += f" The job has crashed {repeats.crashes:,} times{pattern}."
        if ranks and same_node and not fault:
            advice.append(
                f"Try the job without {listing(nodes)}. If the same rank dies elsewhere, look at its data."
            )
    own = None if crash.is_follower else death
    raised = own.raised if own else None
    return Finding(
        subject=SUBJECT,
        kind=Kind.CRASH,
        cause=cause,
        # A lone process that dies leaves no other GPUs idle.
        severity=Severity.CRITICAL if attempt.size > 1 or fault else Severity.WARNING,
        started=crash.started,
        ranks=ranks,
        nodes=nodes,
        victims=tuple(sorted(set(attempt.watched).difference(crash.ranks))),
        summary=summary,
        evidence={
            "exit_status": own.status if own else None,
            "signal": _signal_name(own.signal) if own and own.signal else None,
            "exception": raised.type if raised else None,
            "message": (raised.message or None) if raised else None,
            "location": f"{raised.file}:{raised.line}" if raised and raised.file else None,
            "function": (raised.function or None) if raised else None,
            "xid": fault.code if fault and cause == Cause.XID else None,
            "crashes": repeats.crashes,
            "crashes_of_rank": repeats.of_rank if ranks else None,
            "crashes_on_node": repeats.on_node if ranks else None,
            "not_seen": _not_seen(crash, attempt) or None,
        },
        advice=tuple(advice),
        labels={"gpu_uuid": fault.gpu_uuid} if fault else {},
    )


def _cause(death: Death) -> tuple[Cause, list[str]]:
    raised = death.raised
    if death.manner == Manner.OOM_KILLED or (raised and death.oom_kill and _KILLED_WORKER in raised.message):
        return Cause.OOM_KILLER, [f"Host memory ran out. {_FREE_MEMORY}"]
    if raised and raised.is_gpu_out_of_memory:
        return Cause.GPU_OUT_OF_MEMORY, [
            "Use a smaller batch or activation checkpointing. To see what held the GPU's memory, start the "
            "job with `rankwatch run --memory-history`."
        ]
    if raised:
        return Cause.EXCEPTION, ["The log of rank {rank} has the whole traceback."]
    if death.left_early:
        return Cause.UNKNOWN, [
            f"{_READ_LOG} If it shows no exception, check that all ranks run the same number of steps.",
            _USE_PROBE,
        ]
    if death.signal == Signals.SIGKILL:
        return Cause.SIGNAL, [
            "No OOM kill was counted, so a person or a program probably sent the signal. Look for a watchdog "
            "or a memory monitor on {node}."
        ]
    if death.signal == Signals.SIGABRT:
        return Cause.SIGNAL, [f"Native code gave up, as NCCL does after a CUDA error. {_READ_LOG}"]
    if death.signal == Signals.SIGBUS:
        return Cause.SIGNAL, ["Check on {node} whether /dev/shm is full, or a mapped file was cut short."]
    if death.signal:
        return Cause.SIGNAL, [
            "Start the job with PYTHONFAULTHANDLER=1, so that its log shows the Python line."
        ]
    after_kill = [f"The OOM killer had just killed a process in its cgroup. {_FREE_MEMORY}"] * death.oom_kill
    return Cause.EXIT_STATUS, [*after_kill, _READ_LOG, _USE_PROBE]


def _how(death: Death, ranks: Sequence[int], when: str = "") -> str:
    """Return the rest of a sentence that begins with the ranks."""
    was = verb(ranks, "was", "were")
    if death.raised:
        return f"raised {death.raised.type}{when}{_details(death.raised)}"
    if death.left_early:
        return f"left the job{when} while peers still waited in a collective."
    if death.manner == Manner.OOM_KILLED:
        if death.has_no_status:
            return f"ended{when} as the OOM killer killed a process of the job."
        return f"{was} killed by the OOM killer{when}."
    if death.signal:
        return f"{was} killed by {_signal_name(death.signal)}{when}."
    return f"exited with status {death.status}{when}."


def _details(raised: Raised) -> str:
    where = f" in {raised.function}" * bool(raised.function)
    where += f" ({raised.file.rpartition('/')[2]}:{raised.line})" * bool(raised.file)
    line = raised.message.strip().partition("\n")[0]
    if len(line) > _MAX_QUOTED_LENGTH:
        line = f"{line[:_MAX_QUOTED_LENGTH]}…"
    return f"{where}: {line.removesuffix('.')}." if line else f"{where}."


def _left(crash: Crash, attempt: Attempt, who: str) -> tuple[Cause, str, list[str]]:
    """Describe a crash in which only the followers were seen to fail."""
    follower = f"rank {crash.death.rank} {_how(crash.death, [0])}"
    if not crash.ranks:
        advice = (
            "Check the network and the ranks that are not watched, and look for the first error in the logs."
        )
        return (
            Cause.UNKNOWN,
            f"Ranks failed waiting for a peer, and no watched rank stands out: {follower}",
            [advice],
        )
    death = attempt.deaths.get(str(crash.ranks[0]))
    if death and death.manner == Manner.FINISHED:
        advice = (
            "Make all ranks run the same number of steps and collectives. Uneven shards of data often differ."
        )
        return (
            Cause.EXIT_STATUS,
            f"{who} exited with status 0 while peers still waited, so {follower}",
            [advice],
        )
    what = "never arrived in a collective" if attempt.was_stalled else "left the job first"
    return Cause.UNKNOWN, f"{who} {what}, so {follower}", [_READ_LOG]


def _pattern(same_rank: bool, same_nodes: Sequence[str]) -> str:
    if same_rank:
        return ", each time on the same rank" + " and node" * bool(same_nodes)
    return f", each time on {listing(same_nodes)}" if same_nodes else ", on different ranks"


def _not_seen(crash: Crash, attempt: Attempt) -> str:
    notes = []
    if len(attempt.watched) < attempt.size:
        notes.append(
            f"Only {len(attempt.watched):,} of {attempt.size:,} ranks are watched: another may have died "
            "first."
        )
    if 1 < len(crash.ranks) < len(attempt.watched) and not (crash.is_follower or crash.gpu_fault):
        notes.append("These ranks died too close together to tell which was first.")
    return " ".join(notes)


def unexplained(death: Death) -> str:
    """Return the warning for a job whose end may have been a crash."""
    who = ranks_on([death.rank], [death.node])
    if death.status is None:
        return (
            f"{who} ended, and its agent could not see how, so a crash would not be reported. Upgrade the "
            "agent and run it as root, or start jobs with `rankwatch run`."
        )
    return (
        f"{who} exited with status {death.status}. It handles stop signals, and its agent could not see "
        "whether it got one, so this may be a crash or a preemption. Run the agent as root"
        + ("." if death.status == 0 else ", or start jobs with `rankwatch run`.")
    )


def _signal_name(number: int) -> str:
    try:
        return Signals(number).name
    except ValueError:
        return f"signal {number}"
