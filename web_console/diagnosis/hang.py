"""Explains a hang by grouping the ranks by their stacks."""

from profile_analysis.cross_rank.stack_groups import (
    Position,
    StackGroup,
    group_positions,
    name_members,
    positions_in,
    standing_apart,
)
from profile_analysis.model.frames import user_line
from profile_analysis.model.waits import FOR_OTHERS, Wait
from profile_analysis.readers.inputs import read_inputs
from rankwatch.anomalies import Cause
from rankwatch.errors import RankwatchError
from rankwatch.v1.anomaly_pb2 import Diagnosis
from web_console.diagnosis.case import Case, found, inconclusive, locate

_MAX_GROUPS = 8
_MAX_RANKS_PER_GROUP = 256
_GONE: dict[str, str] = {
    Cause.PROCESS_EXITED: "it is gone.",
    Cause.NODE_UNREACHABLE: "its node is unreachable.",
}


def explain_hang(case: Case) -> Diagnosis:
    """Name where the culprits are stuck. If the engine blamed none, take the few whose stack differs."""
    blamed, positions = set(case.record.ranks), _positions(case)
    if not positions:
        raise RankwatchError(f"No rank gave a stack: {case.failure_reason(min(case.captured))}")
    absent = group_positions({rank: each for rank, each in positions.items() if rank in blamed})
    waiting = group_positions({rank: each for rank, each in positions.items() if rank not in blamed})
    diagnosis = _different_calls(absent, waiting) if case.record.cause == Cause.COLLECTIVE_MISMATCH else None
    if diagnosis is None and not blamed:
        diagnosis = _all_stopped(case, waiting)
    if diagnosis is None:
        if not blamed:
            absent = standing_apart(waiting)
            waiting = [group for group in waiting if group not in absent]
        diagnosis = _absent(case, absent[0], waiting) if absent else _nobody_seen_absent(case, waiting)
    diagnosis.ranks[:] = sorted(rank for group in absent for rank in group.ranks)[:_MAX_RANKS_PER_GROUP]
    for group in [*absent[: _MAX_GROUPS // 2], *waiting][:_MAX_GROUPS]:
        message = diagnosis.groups.add(ranks=group.ranks[:_MAX_RANKS_PER_GROUP], count=len(group.ranks))
        locate(message, group.position.deepest)
    return diagnosis


def _positions(case: Case) -> dict[int, Position]:
    folders = {case.folder / each.folder: rank for rank, each in case.captured.items() if each.files}
    dumps = [samples for samples in (read_inputs(folders).samples if folders else ()) if samples.instant]
    return {folders[dump.path.parent]: each for dump in dumps for each in positions_in(dump).values()}


def _different_calls(odd: list[StackGroup], others: list[StackGroup]) -> Diagnosis | None:
    """The record has both calls. The stacks add the lines, and must not blame a rank that it does not."""
    groups = [*odd[:1], *others][:2]
    if len(groups) < 2:
        return None
    summary = " ".join(map(_waits, groups))
    first, second = (user_line(group.position.stack) for group in groups)
    if first == second:
        advice = f"The ranks pass different tensors at {first}, or reach it a different number of times."
    else:
        advice = f"Look for the branch that leads to {first} on some ranks, and to {second} on others."
    return found(summary, [advice], groups[0].position.stack if odd else ())


def _all_stopped(case: Case, groups: list[StackGroup]) -> Diagnosis | None:
    """Name the place where most ranks are, if they wait for something outside the job. Blame none of them."""
    lacks_data = case.record.cause in (Cause.STORAGE, Cause.DATA_LOADING)
    stopped = [group for group in groups if group.position.wait not in FOR_OTHERS]
    is_most = 2 * sum(len(group.members) for group in stopped) > sum(len(group.members) for group in groups)
    in_loaders = all(group.position.wait == Wait.LOADER for group in stopped)
    idle_in_one_place = case.figure("idle_ranks") > 0 and len(groups) == 1
    if not (stopped and (lacks_data or idle_in_one_place or (is_most and in_loaders))):
        return None
    # A worker's stack tells more than its rank's.
    first = max(stopped, key=lambda group: (bool(group.position.worker_stack), len(group.members)))
    others = [group for group in groups if group is not first]
    summary = " ".join([first.sentence("stuck"), *map(_waits, others[:1])])
    if first.position.wait == Wait.LOADER and not first.position.worker_stack:
        return inconclusive(
            summary, ["No worker was seen at work. Check that they are alive and /dev/shm has room."]
        )
    where = user_line(first.position.deepest)
    advice = f"Find what {where} waits for, such as a file system or a server, and give that wait a timeout."
    return found(summary, [advice], first.position.deepest)


def _absent(case: Case, absent: StackGroup, waiting: list[StackGroup]) -> Diagnosis:
    position, who = absent.position, name_members(absent.members)
    if case.record.cause == Cause.UNKNOWN and waiting and position == waiting[0].position:
        return inconclusive(
            f"{absent.sentence().removesuffix('.')}, as the ranks that wait do.",
            ["The culprit may be a step behind, or be held up by its GPU or another thread: see the report."],
        )
    is_stopped = case.record.cause == Cause.PROCESS_STOPPED
    summary = " ".join([absent.sentence("stopped" if is_stopped else "stuck"), *map(_waits, waiting[:1])])
    # If the cause is known, the stack only shows where the rank was, and the record has the advice.
    if case.record.cause != Cause.UNKNOWN:
        return found(summary, (), position.stack if is_stopped else position.deepest)
    where = user_line(position.deepest)
    if position.worker_stack:
        advice = (
            f"Find what {where} waits for in the worker of {who}: a file, a server, or a lock that was held "
            "when the worker was forked. DataLoader(timeout=...) turns such a hang into an error."
        )
    elif position.wait == Wait.LOADER:
        advice = f"No worker of {who} was seen at work. Check that they are alive and /dev/shm has room."
        return inconclusive(summary, [advice])
    elif position.wait == Wait.COLLECTIVE:
        advice = f"Find why only {who} called this collective, from {where}: all must call the same ones."
    else:
        advice = f"Find what {where} waits for on {who}, and give that wait a timeout."
    return found(summary, [advice], position.deepest)


def _waits(group: StackGroup) -> str:
    """In a hang, every rank that is not at fault is waiting, even if its frames do not show that."""
    return group.sentence(is_waiting=True)


def _nobody_seen_absent(case: Case, waiting: list[StackGroup]) -> Diagnosis:
    places = " ".join(map(_waits, waiting[:2]))
    if case.record.ranks:
        rank = case.record.ranks[0]
        unexplained = case.failure_reason(rank) if rank in case.captured else "no agent found it."
        why = _GONE.get(case.record.cause, unexplained)
        return inconclusive(f"Rank {rank} gave no stack: {why} {places}")
    if len(waiting) > 1:
        return inconclusive(
            f"The ranks wait in different places. {places}",
            [
                "If these ranks do the same work, look for a branch between these places: every rank must "
                "call the same collectives in the same order.",
                "If they are stages of a pipeline, check the network between them.",
            ],
        )
    if case.record.cause == Cause.COLLECTIVE_MISMATCH:
        advice = "The ranks pass different tensors there, or reach it a different number of times."
        return found(
            f"Every rank that was seen is in the same place. {places}", [advice], waiting[0].position.stack
        )
    return inconclusive(
        f"Every rank that was seen is in the same place. {places}",
        ["Check the network between them, and any rank that no agent watches."],
    )
