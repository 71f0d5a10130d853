"""Says what a stall shows: the record of a hang, and the warning before it is one."""

import numpy as np

from rankwatch._internal.formatting import counted, duration, listing, ranks_on, verb
from rankwatch.anomalies import Cause, Kind, Severity
from rankwatch.v1.events_pb2 import DeviceQueue, Op
from stream_processors.engine.detectors.base import Evidence, Finding, View
from stream_processors.engine.detectors.hang.activity import on_storage, starved
from stream_processors.engine.detectors.hang.calls import Mismatch, Party
from stream_processors.engine.detectors.hang.patience import Doing, Wait
from stream_processors.engine.detectors.hang.stall import NO_DATA, SUBJECT, Proof, Stall
from stream_processors.engine.detectors.hang.wait_graph import Waits
from stream_processors.engine.detectors.hang.workload import JAX_ON_CPUS, shows_collectives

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


# The end of the summary's first sentence, the advice, and more evidence.
_Words = tuple[str, str, Evidence]


def describe(view: View, stall: Stall, moved: float) -> Finding:
    """Return the finding for a stall that is a hang."""
    topology, waits = view.topology, stall.waits
    started = float(np.fmin(moved, view.now))
    culprits = np.flatnonzero(stall.culprits)
    if stall.mismatch:
        ending, advice, evidence = _of_mismatch(view, stall.mismatch)
    elif stall.cause in NO_DATA:
        ending, advice, evidence = _of_missing_data(view, stall)
    elif len(culprits):
        ending, advice, evidence = _of_culprits(view, stall)
    else:
        ending, advice, evidence = _without_culprit(view, stall)
    lead = (
        "The job is hung"
        if view.recording_ended
        else f"The job has stood still for {duration(view.now - started)}"
    )
    return Finding(
        subject=SUBJECT,
        kind=Kind.HANG,
        cause=stall.cause,
        severity=Severity.CRITICAL,
        started=started,
        ranks=topology.numbers(culprits),
        nodes=topology.node_names(culprits),
        victims=topology.numbers(np.flatnonzero(stall.victims)),
        summary=lead + ending,
        cost=1.0,
        evidence={
            "stalled_s": None if view.recording_ended else view.now - started,
            "waiting_ranks": int(stall.victims.sum()),
            "group": topology.memberships.group_name(waits.channel) if waits.channel >= 0 else None,
            "seq": waits.seq if waits.seq >= 0 else None,
            **evidence,
        },
        advice=(advice,),
    )


def warning(still_s: float, wait: Wait | None, limit_s: float) -> str:
    """Return the warning of a stalled job. There is no `wait` if this stall cannot become a hang as it is."""
    text = f"The job has made no progress for {duration(still_s)}."
    if wait is None:
        return text
    if not np.isfinite(limit_s):
        return f"{text} No rank waits for another, and it may be evaluating or saving."
    doing = {
        Doing.WORKING: "Ranks wait for work that goes on, such as a checkpoint.",
        Doing.BUSY: "A rank may be busy, or wait for a child process.",
        Doing.ON_GPUS: "Its GPUs have work that does not end.",
        Doing.IDLE: "The ranks that others wait for are idle.",
        Doing.ALL_IDLE: "Its ranks are idle.",
    }[wait.doing]
    return f"{text} {doing} It counts as a hang in {duration(max(limit_s - wait.elapsed_s, 1))}."


def _who(view: View, numbers: tuple[int, ...]) -> str:
    nodes = view.topology.node_names(view.topology.indexes(numbers))
    return f"r{ranks_on(numbers, nodes)[1:]}"


def _collective(view: View, seq: int) -> str:
    # JAX's numbers are made from a hash, and mean nothing to a reader.
    is_jax = any(source.name == JAX_ON_CPUS for source in view.topology.memberships.sources)
    return "a collective" if is_jax else f"collective {seq}"


def _who_waits(view: View, stall: Stall) -> str:
    waits, count = stall.waits, int(stall.victims.sum())
    text = f"{counted(count, 'rank')} {'waits' if count == 1 else 'wait'}"
    if waits.channel < 0:
        return f"{text}."
    where = _collective(view, waits.seq) if waits.seq >= 0 else "a send or receive"
    return f"{text}, first in {where} of group {view.topology.memberships.group_name(waits.channel)}."


def _of_culprits(view: View, stall: Stall) -> _Words:
    topology, waits, culprits = view.topology, stall.waits, np.flatnonzero(stall.culprits)
    numbers = topology.numbers(culprits)
    singular, plural, advice = _WORDS[stall.cause]
    if stall.cause == Cause.GPU_STUCK and not waits.stuck[culprits].all():
        singular, plural, advice = _NOT_STARTED_WORDS if waits.not_started.any() else _SPINNING_WORDS
    missing = topology.numbers(np.flatnonzero(stall.culprits & waits.unrecorded))
    return (
        f": {_who(view, numbers)} {verb(numbers, singular, plural)}, and {_who_waits(view, stall)}",
        advice.format(rank=numbers[0], nodes=listing(topology.node_names(culprits))),
        {"ranks_without_record": listing(missing) or None},
    )


def _of_missing_data(view: View, stall: Stall) -> _Words:
    job = view.job
    hungry, blocked = (int((ranks & job.live).sum()) for ranks in (starved(job), on_storage(job)))
    count, ranks = blocked if stall.cause == Cause.STORAGE else hungry, int(job.live.sum())
    who = "its only rank" if ranks == 1 else f"{count:,} of {ranks:,} ranks"
    evidence = {"ranks_without_data": hungry, "ranks_blocked_on_storage": blocked}
    if stall.cause == Cause.STORAGE:
        return (
            f": {who} {'is' if count == 1 else 'are'} blocked on storage.",
            "Check the file system that the job reads or writes: its servers, its mounts, and dmesg on the "
            "job's nodes. The job goes on by itself if the storage comes back before a timeout.",
            evidence,
        )
    return (
        f": {who} {'gets' if count == 1 else 'get'} no data.",
        "Check what the data loaders read from, such as a file system, an object store or a data service. "
        f"{_dump_command(view)} shows the line that they wait in.",
        evidence,
    )


def _of_mismatch(view: View, mismatch: Mismatch) -> _Words:
    odd, usual = mismatch.odd, mismatch.usual
    evidence: dict[str, str | float | None] = {}
    for prefix, party in (("", odd), ("peer_", usual)):
        evidence |= {
            f"{prefix}operation": _operation(party) if party.op else None,
            f"{prefix}size_bytes": party.size_bytes or None,
            f"{prefix}location": party.location or None,
            f"{prefix}group": party.group,
        }
    evidence["seq"] = mismatch.seq if mismatch.seq >= 0 else None
    if mismatch.seq >= 0:
        ending = (
            f": as {_collective(view, mismatch.seq)} of group {odd.group}, {_who(view, odd.ranks)} called "
            f"{_call(odd)}, and {_who(view, usual.ranks)} called {_call(usual)}."
        )
    else:
        first, second = (
            f"{_who(view, each.ranks)} {verb(each.ranks, 'waits', 'wait')} in {_call(each, each.group)}"
            for each in (odd, usual)
        )
        ending = f": ranks wait for each other in a cycle, in which {first}, and {second}."
    if not mismatch.culprits:
        ending += " Nothing shows which is wrong."
    elif more := sorted(set(mismatch.culprits) - set(odd.ranks)):
        ending += f" {ranks_on(more, ())} {verb(more, 'differs', 'differ')} too."

    where = f"rank {odd.ranks[0]}" if mismatch.culprits else "some ranks"
    if mismatch.seq >= 0 and odd.op == usual.op:
        advice = (
            f"Every rank must pass the same size. Find why the tensor differs on {where}: a shape that "
            "depends on the data, or an extra or skipped call before this one."
        )
    else:
        advice = (
            "Every rank must call the same collectives in the same order. Look for a branch that adds or "
            f"skips one on {where}, such as a test of the rank, the loss or the data."
        )
    if not (odd.location or view.recording_ended):
        advice += f" {_dump_command(view)} shows the lines."
    return ending, advice, evidence


def _operation(party: Party) -> str:
    if party.peer >= 0:
        return f"a send or receive with rank {party.peer}"
    is_known = party.op and party.op in Op.values()
    return Op.Name(Op.ValueType(party.op)).removeprefix("OP_").lower() if is_known else "a collective"


def _call(party: Party, group: str = "") -> str:
    # Sizes are exact, because two that differ may be close.
    size = f" of {counted(party.size_bytes, 'byte')}" if party.size_bytes > 0 else ""
    place = f" at {party.location}" if party.location else ""
    return f"{_operation(party)}{size}{group and f' in group {group}'}{place}"


def _without_culprit(view: View, stall: Stall) -> _Words:
    if stall.proof != Proof.STOPPED:
        return (
            f", and no measured rank stands out: {_who_waits(view, stall)}",
            _how_to_find(view, stall.waits),
            {},
        )
    if view.job.size == 1:
        ending = ": its only rank is idle."
    elif shows_collectives(view.job):
        ending = ": all measured ranks are idle, and none waits in a collective."
    else:
        ending = (
            ": all ranks are idle and exchange no data. Its collectives are not seen, so no rank is named."
        )
    advice = (
        f"{_dump_command(view)} shows where each rank stands. If all are in the same place, check what they "
        "share, such as the storage that they load data from. If one is elsewhere, start with that one."
    )
    return ending, advice, {"idle_ranks": int(stall.victims.sum())}


def _dump_command(view: View) -> str:
    return f"`rankwatch capture job={view.job_name} --dump`"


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
