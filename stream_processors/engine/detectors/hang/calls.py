"""What is known of ranks that make different calls, and how the job's own past tells which call is odd."""

import numpy as np

from rankwatch._internal.model.columns import Array
from rankwatch.v1.events_pb2 import Op, WaitingCall
from stream_processors.engine.state.job_state import JobState
from stream_processors.engine.support.state_codec import Saved

# How many earlier calls are compared to find the same place in an earlier step.
_CONTEXT_CALLS = 64


class Party(Saved):
    """Ranks that make the same call. Ranks are global ranks here."""

    ranks: tuple[int, ...]
    group: str
    op: int = Op.OP_UNSPECIFIED
    size_bytes: int = 0
    # As file:line, or empty.
    location: str = ""
    # For a send or receive, the rank that it waits for.
    peer: int = -1


class Mismatch(Saved):
    """Calls that can never meet. If `culprits` is empty, nothing shows which party is the odd one."""

    odd: Party
    usual: Party
    culprits: tuple[int, ...]
    # The collective's number, or -1 if the parties wait for each other in different groups.
    seq: int = -1


def party_of(
    job: JobState, members: Array, op: int = Op.OP_UNSPECIFIED, size_bytes: int = 0, seq: int = -1
) -> Party:
    """Describe the call of some members of one channel. Their waiting calls add what is not given."""
    memberships, waiting = job.topology.memberships, job.progress.waiting_calls
    calls = [waiting[each] for each in members.tolist() if each in waiting and seq in (-1, waiting[each].seq)]
    call = max(calls, key=lambda call: bool(call.location.file), default=WaitingCall())
    return Party(
        job.topology.numbers(memberships.rank[members]),
        memberships.group_name(int(memberships.channel[members[0]])),
        op or call.op,
        size_bytes or call.size_bytes,
        f"{call.location.file}:{call.location.line}" if call.location.file else "",
    )


def expected_next(past: Array) -> set[int]:
    """Return what has followed, earlier in a row of calls, the longest stretch that equals its end."""
    # Each is the place after a stretch that matches so far.
    places = np.arange(1, len(past))
    for back in range(1, min(_CONTEXT_CALLS, len(past)) + 1):
        matching = places[(places >= back) & (past[places - back] == past[-back])]
        if not len(matching):
            return set(past[places].tolist()) if back > 1 else set()
        places = matching
    return set(past[places].tolist())
