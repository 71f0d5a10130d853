"""Matches each collective on one rank with the same collective on the other ranks.

Traces have no sequence numbers, and matching by order alone fails silently. So collectives are matched by
group, step, operation and size, and only then by order.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from profile_analysis.model.calls import pick
from profile_analysis.model.trace import HOST_COLLECTIVE, Trace, Work, element_bytes
from profile_analysis.per_rank.rank import RankProfile
from rankwatch.v1.events_pb2 import Op

# Searched in this order, in the name in lower case and without underscores.
_OPS = {
    "allreduce": Op.OP_ALL_REDUCE,
    "allgather": Op.OP_ALL_GATHER,
    "reducescatter": Op.OP_REDUCE_SCATTER,
    "alltoall": Op.OP_ALL_TO_ALL,
    "broadcast": Op.OP_BROADCAST,
    "barrier": Op.OP_BARRIER,
    "send": Op.OP_SEND,
    "recv": Op.OP_RECV,
    "reduce": Op.OP_REDUCE,
    "gather": Op.OP_GATHER,
    "scatter": Op.OP_SCATTER,
}
_POINT_TO_POINT = (Op.OP_SEND, Op.OP_RECV, Op.OP_UNSPECIFIED)
# Other operations may move a different amount on each rank.
_EQUAL_SIZES = (Op.OP_ALL_REDUCE, Op.OP_BROADCAST, Op.OP_REDUCE_SCATTER, Op.OP_REDUCE)
# For traces that name no groups.
DEFAULT_GROUP = "default"


class Collective(NamedTuple):
    group: str
    op: int
    size_bytes: int
    # The number of the step, or -1.
    step: int
    start_us: float
    end_us: float


@dataclass(frozen=True)
class Matching:
    # For each collective that all ranks of its group show, what each of them saw.
    matched: list[dict[int, Collective]]
    # The other operations, with their ranks: sends, receives, and collectives that some member's trace lacks.
    unmatched: list[tuple[int, Collective]]
    # How many unmatched collectives should have had a match.
    missed: int


def _op(*names: str) -> int:
    normalized = [name.lower().replace("_", "") for name in names]
    return next((op for name in normalized for word, op in _OPS.items() if word in name), Op.OP_UNSPECIFIED)


def _size(trace: Trace, call: int) -> int:
    shapes, types = trace.inputs[trace.host_inputs[call]]
    return math.prod(shapes[0]) * element_bytes(types[0]) % 2**62 if shapes and types else 0


def collectives_of(profile: RankProfile) -> list[Collective]:
    """Return the rank's collectives in the order in which it launched them."""
    trace, host, gpu = profile.trace, profile.trace.host, profile.trace.gpu
    rows = np.flatnonzero(gpu.work == Work.COMM)
    if len(rows):
        launched, start, end, note = (
            trace.gpu_launch_time[rows],
            gpu.start[rows],
            gpu.end[rows],
            gpu.note[rows],
        )
        name, call = gpu.name[rows], host.enclosing(gpu.launch[rows], trace.host_named("^[nr]ccl:"))
    else:
        call = np.flatnonzero(trace.host_named(HOST_COLLECTIVE))
        launched, start, end, note = (
            host.start[call],
            host.start[call],
            host.end[call],
            np.full(len(call), -1),
        )
        name = host.name[call]
    step = pick(profile.steps.number, profile.steps.of(launched), -1)
    found = []
    for row in np.argsort(launched, kind="stable").tolist():
        names, group, size_bytes = [trace.names[name[row]]], DEFAULT_GROUP, 0
        if call[row] >= 0:
            names.insert(0, trace.names[host.name[call[row]]])
            size_bytes = _size(trace, call[row])
        if note[row] >= 0:
            info = trace.notes[note[row]]
            names.insert(0, info.name)
            group, size_bytes = info.group or DEFAULT_GROUP, info.size_bytes % 2**62
        times = float(start[row]), float(end[row])
        found.append(Collective(group, _op(*names), size_bytes, int(step[row]), *times))
    return found


def match(profiles: dict[int, RankProfile]) -> Matching:
    """Match the collectives of one recording's ranks."""
    by_rank = {rank: collectives_of(profile) for rank, profile in profiles.items()}
    # Step numbers help only if they come from markers, and all ranks have some number in common.
    common = set.intersection(*(set(profile.steps.number.tolist()) for profile in profiles.values()))
    numbered = common and all(profile.steps.source == "markers" for profile in profiles.values())
    members: defaultdict[str, set[int]] = defaultdict(set)
    alike: defaultdict[tuple[str, int, int, int], defaultdict[int, list[Collective]]]
    alike = defaultdict(lambda: defaultdict(list))
    unmatched = []
    for rank, collectives in by_rank.items():
        for group, ranks in profiles[rank].trace.groups.items():
            members[group] |= profiles.keys() & ranks
        for one in collectives:
            members[one.group].add(rank)
            if one.op in _POINT_TO_POINT:
                unmatched.append((rank, one))
            else:
                size_bytes = one.size_bytes if one.op in _EQUAL_SIZES else 0
                alike[one.group, one.step if numbered else -1, one.op, size_bytes][rank].append(one)
    matched, missed = [], 0
    for (group, *_), seen in alike.items():
        if len(seen) == len(members[group]) > 1 and len(set(map(len, seen.values()))) == 1:
            matched += [dict(zip(seen, views, strict=True)) for views in zip(*seen.values(), strict=True)]
        else:
            unmatched += [(rank, one) for rank, views in seen.items() for one in views]
            missed += max(map(len, seen.values())) * (len(members[group]) > 1)
    matched.sort(key=lambda views: (min(views), views[min(views)].start_us))
    return Matching(matched, unmatched, missed)
