"""Works out from who talks to whom which ranks do the same work, and which form a pipeline.

Sends and receives link a pipeline. A group with two ranks of one pipeline spans stages and says nothing
about roles. Every other group (data, tensor, expert, sharded) joins ranks of one stage. Rank numbers and
group names are not used.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rankwatch._internal.model.columns import Array, Columns
from stream_processors.engine.ingest.decoding import POINT_TO_POINT
from stream_processors.engine.ingest.topology import Topology
from stream_processors.engine.steps.stage_order import Traffic, chains, traffic
from stream_processors.engine.support.arrays import distinct, select

# The weight that a membership's past operations keep from one step to the next.
_DECAY = 0.85
# A job's first steps may exchange shapes or be seen in part, so stages are ordered again after this many.
_SETTLED_STEPS = 6
_PEER_BITS = 20
_PEER_FLAG = 1 << _PEER_BITS


@dataclass(frozen=True)
class Roles:
    """Arrays by rank, unless a comment says otherwise."""

    # -1 for a rank that takes no regular part.
    role: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    # Equal for the ranks of one pipeline. A rank outside any has a number of its own.
    pipeline: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    # Whether its pipeline includes a rank that is not measured.
    has_unmeasured_stage: Array = field(default_factory=lambda: np.zeros(0, bool))
    # Whether its stage is at the far end of its pipeline, or of the measured part of it.
    in_last_stage: Array = field(default_factory=lambda: np.zeros(0, bool))
    # Whether it is in two groups of its role with different members, as a tensor and a data group are.
    in_two_groups: Array = field(default_factory=lambda: np.zeros(0, bool))
    # By channel, whether its group has ranks of different stages.
    spans_stages: Array = field(default_factory=lambda: np.zeros(0, bool))
    # The roles of two ranks or more: a matrix for each size, with a row for each role.
    peer_sets: tuple[Array, ...] = ()
    # The ranks of each role that lies on a pipeline, from the first stage to the last.
    stages: tuple[Array, ...] = ()

    def peers(self, ranks: Array) -> Array:
        """Return the other ranks in the roles of these."""
        alike = np.isin(self.role, self.role[ranks])
        alike[ranks] = False
        return np.flatnonzero(alike)

    def in_pipelines_of(self, ranks: Array) -> Array:
        """Return these ranks and all others in their pipelines."""
        return np.flatnonzero(np.isin(self.pipeline, self.pipeline[ranks]))

    def lone_stages(self) -> Array:
        """Return the ranks that are a whole pipeline stage, and so have no peer."""
        return np.array([stage[0] for stage in self.stages if len(stage) == 1], np.int64)


class CommPattern:
    """Tracks what each membership does in most steps, so that a rare send does not look like a pipeline."""

    def __init__(self) -> None:
        self.roles = Roles()
        self._actions: Array = np.zeros(0, np.int64)
        self._regular = self._actions
        self._memberships = 0
        self._weights: Array = np.zeros(0)
        self._total = 0.0
        self._steps = 0

    def update(self, operations: Columns, cuts: Array, topology: Topology, world_size: int) -> None:
        """Count what each membership did in some steps. Find the roles again if the pattern changed."""
        steps, step = len(cuts) - 1, operations["step"]
        is_message = POINT_TO_POINT.take(operations["op"])
        what = np.where(is_message, _PEER_FLAG | (operations["peer"] + 1), operations["op"])
        action = operations["membership"] << (_PEER_BITS + 1) | what
        once_a_step = distinct((action * steps + step)[(step >= 0) & (step < steps)]) // steps
        kept = _DECAY**steps
        both = np.concatenate([self._actions, once_a_step])
        actions = distinct(both)
        index = actions.searchsorted(both)
        added = np.full(len(once_a_step), (1 - kept) / steps)
        weights = np.bincount(index, np.concatenate([self._weights * kept, added]))
        self._total = self._total * kept + 1 - kept
        self._actions, self._weights = actions[weights > 0.01], weights[weights > 0.01]
        regular = self._actions[self._weights >= 0.5 * self._total]
        known = len(self.roles.role) == len(topology) and self._memberships == len(topology.memberships.rank)
        has_settled = self._steps < _SETTLED_STEPS <= self._steps + steps and self.roles.stages
        self._steps += steps
        if has_settled or not (known and np.array_equal(regular, self._regular)):
            self._regular, self._memberships = regular, len(topology.memberships.rank)
            columns = {name: operations[name] for name in ("rank", "op", "start", "end")}
            messages = select({**columns, "action": action}, is_message)
            self.roles = _find_roles(regular, messages, topology, max(world_size, len(topology)))


def _components(size: int, links: Iterable[tuple[int, int]]) -> Array:
    leader = list(range(size))

    def find(member: int) -> int:
        while leader[member] != member:
            leader[member] = leader[leader[member]]
            member = leader[member]
        return member

    for one, other in links:
        leader[find(one)] = find(other)
    return np.array([find(member) for member in range(size)], np.int64)


class _Links(NamedTuple):
    """Each rank's side of its exchange with each partner, and the pipelines that these links form."""

    # By link. The partner is negative if it is not measured.
    rank: Array
    partner: Array
    # By rank.
    pipeline: Array
    traffic: Traffic


def _links(actions: Array, messages: Columns, topology: Topology, world_size: int) -> _Links:
    """Find the links from the regular sends and receives, and measure some steps' messages on them."""
    memberships = topology.memberships
    membership, peer = actions >> (_PEER_BITS + 1), (actions & (_PEER_FLAG - 1)) - 1
    numbers: dict[tuple[int, int], int] = {}
    link_of_action: list[int] = []
    joined: list[tuple[int, int]] = []
    first_in: dict[int, int] = {}
    rows = (
        memberships.rank[membership],
        memberships.group[membership],
        memberships.channel_size[memberships.channel[membership]],
        peer,
    )
    for rank, group, size, place in zip(*(column.tolist() for column in rows), strict=True):
        partner = memberships.occupant.get((group, place))
        if partner is not None:
            joined.append((rank, partner))
        else:
            partner = -1 - (group << _PEER_BITS | (place + 1))
            if size < world_size:
                joined.append((rank, first_in.setdefault(group, rank)))
        link_of_action.append(numbers.setdefault((rank, partner), len(numbers)))
    messages = select(messages, np.isin(messages["action"], actions))
    messages["link"] = np.array(link_of_action, np.int64)[actions.searchsorted(messages["action"])]
    ranks, partners = np.array(list(numbers), np.int64).reshape(-1, 2).T
    measured = traffic(messages, len(numbers), len(topology))
    return _Links(ranks, partners, _components(len(topology), joined), measured)


def _stage_chains(links: _Links, role: Array, members: list[list[int]]) -> list[list[int]]:
    """Return the roles that lie on each pipeline, from its first stage to its last."""
    neighbours: dict[int, dict[int, float]] = {stage: {} for stage in role[links.rank].tolist()}
    known = links.partner >= 0
    rows = (role[links.rank[known]], role[links.partner[known]], links.traffic.messages[known])
    for stage, other, count in zip(*(column.tolist() for column in rows), strict=True):
        if other != stage and other in neighbours:
            most = max(count, neighbours[stage].get(other, 0))
            neighbours[stage][other] = neighbours[other][stage] = most
    return chains(neighbours, {stage: links.traffic.lead(members[stage]) for stage in neighbours})


def _find_roles(actions: Array, messages: Columns, topology: Topology, world_size: int) -> Roles:
    memberships, ranks = topology.memberships, len(topology)
    membership, what = actions >> (_PEER_BITS + 1), actions & (2 * _PEER_FLAG - 1)
    p2p = what >= _PEER_FLAG
    links = _links(actions[p2p], messages, topology, world_size)
    pipeline, partners = links.pipeline, np.bincount(links.rank, minlength=ranks)
    has_unmeasured_stage = np.isin(pipeline, pipeline[links.rank[links.partner < 0]])

    # Groups that are used only now and then join ranks too: gradients may be reduced once in many steps.
    members: dict[tuple[int, int], set[int]] = {}
    size = memberships.channel_size[memberships.channel]
    for group, group_size, rank in zip(
        memberships.group.tolist(), size.tolist(), memberships.rank.tolist(), strict=True
    ):
        members.setdefault((group, group_size), set()).add(rank)
    within_stage = {
        group: list(ranks_in)
        for (group, group_size), ranks_in in members.items()
        if len(set(pipeline[list(ranks_in)].tolist())) == len(ranks_in)
        and not (group_size >= world_size and p2p.any())
    }
    component = _components(ranks, ((rank, group[0]) for group in within_stage.values() for rank in group))
    signature: list[set[tuple[int, int]]] = [set() for _ in range(ranks)]
    rows = (memberships.rank[membership], memberships.group[membership], size[membership], what)
    for rank, group, group_size, op in zip(*(column[~p2p].tolist() for column in rows), strict=True):
        if group in within_stage:
            signature[rank].add((group_size, op))

    # Unmeasured stages can hide that a group, such as that of the embeddings, joins the two ends of a
    # pipeline. The way in which they send tells them apart.
    may_be_either_end = (partners == 1) & np.isin(component, component[has_unmeasured_stage])
    is_far_ahead = 2 * links.traffic.in_flight > links.traffic.in_flight[may_be_either_end].max(initial=0)
    end = may_be_either_end * (2 * is_far_ahead + (links.traffic.sends_sooner > 0))
    by_role: dict[object, list[int]] = {}
    for rank in np.argsort(topology.rank).tolist():
        if signature[rank] or partners[rank]:
            key = (component[rank], partners[rank], end[rank], frozenset(signature[rank]))
            by_role.setdefault(key, []).append(rank)
    tied = [rank for group in set(map(frozenset, within_stage.values())) if len(group) > 1 for rank in group]
    role = np.full(ranks, -1)
    by_size: dict[int, list[list[int]]] = {}
    in_role = list(by_role.values())
    for number, peers in enumerate(in_role):
        role[peers] = number
        by_size.setdefault(len(peers), []).append(peers)
    stage_chains = _stage_chains(links, role, in_role)
    return Roles(
        role=role,
        pipeline=pipeline,
        has_unmeasured_stage=has_unmeasured_stage,
        in_last_stage=np.isin(role, [chain[-1] for chain in stage_chains]),
        in_two_groups=np.bincount(np.array(tied, np.int64), minlength=ranks) > 1,
        spans_stages=~np.isin(memberships.channel_group, list(within_stage)),
        peer_sets=tuple(np.array(sets) for length, sets in by_size.items() if length > 1),
        stages=tuple(np.array(in_role[stage]) for chain in stage_chains for stage in chain),
    )
