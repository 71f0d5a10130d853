"""Finds ranks that wait for each other in a cycle, each in another group or in a send or receive."""

import numpy as np

from rankwatch._internal.model.columns import Array
from rankwatch.v1.events_pb2 import Timing
from stream_processors.engine.detectors.hang.calls import Mismatch, Party, expected_next, party_of
from stream_processors.engine.detectors.hang.wait_graph import Waits, absent_members, members_of
from stream_processors.engine.state.job_state import JobState
from stream_processors.engine.support.arrays import distinct, select

# Comparing a rank with its past takes about a millisecond.
_MAX_COMPARED_RANKS = 256
# Thinning leaves out fewer rows than this. JAX's numbers jump further at each launch.
_JUMP = 1 << 19


def find_deadlock(job: JobState, waits: Waits) -> Mismatch | None:
    """Return the two largest parties of a cycle of waits, if there is one."""
    memberships, progress = job.topology.memberships, job.progress
    # A host that queues its calls is also ahead by those after the oldest that has not ended.
    waits_in = np.where(waits.pending & (progress.entered > progress.completed), progress.entered, -1)
    peer = _awaited_ranks(job, waits)
    in_collective, on_peer = _cycle(job, waits, waits_in, peer)
    channels = distinct(memberships.channel[in_collective])
    parties = [
        party_of(job, np.flatnonzero(in_collective & (memberships.channel == each))) for each in channels
    ]
    for membership in np.flatnonzero(on_peer).tolist():
        group = memberships.group_name(int(memberships.channel[membership]))
        own, other = job.topology.rank[[memberships.rank[membership], peer[membership]]].tolist()
        parties.append(Party((own,), group, peer=other))
    if not parties:
        return None
    parties.sort(key=lambda party: (-len(party.ranks), not party.location))
    involved = {rank for party in parties for rank in party.ranks}
    others = involved.difference(parties[0].ranks)
    if 0 < len(others) < len(parties[0].ranks) and not on_peer.any() and _same_members(job, channels):
        culprits = others
    else:
        culprits = _off_their_pattern(job, in_collective | on_peer)
    usual = next((party for party in parties if culprits.isdisjoint(party.ranks)), parties[0])
    apart = [party for party in parties if party.ranks != usual.ranks] or parties[1:] or parties
    odd = next((party for party in apart if culprits.intersection(party.ranks)), apart[0])
    return Mismatch(odd, usual, tuple(sorted(culprits)))


def _awaited_ranks(job: JobState, waits: Waits) -> Array:
    """Return by membership the rank that its send or receive waits for, or -1."""
    memberships, progress = job.topology.memberships, job.progress
    peer = np.full(len(memberships.rank), -1)
    # With any other timing, the peer's own call may be queued behind work that its GPU has not finished.
    blocking = np.array([source.timing == Timing.TIMING_BLOCKING for source in memberships.sources], bool)
    for each in np.flatnonzero(waits.current & (progress.awaited_peer >= 0) & blocking[memberships.source]):
        peer[each] = memberships.occupant.get(
            (int(memberships.group[each]), int(progress.awaited_peer[each])), -1
        )
    # Two ranks that wait for each other in one group may be a send and its receive on a broken link.
    awaiting = np.flatnonzero(peer >= 0)
    links = list(zip(memberships.group[awaiting], memberships.rank[awaiting], peer[awaiting], strict=True))
    known = set(links)
    peer[awaiting[np.array([(group, to, rank) in known for group, rank, to in links], bool)]] = -1
    return peer


def _cycle(job: JobState, waits: Waits, waits_in: Array, peer: Array) -> tuple[Array, Array]:
    """Return by membership the waits in collectives, and on peers, that are part of a cycle."""
    memberships, entered = job.topology.memberships, job.progress.entered
    channel, ranks = memberships.channel, len(job.topology)
    known = waits.current & (entered >= 0)
    never_called = absent_members(job, distinct(channel[waits_in >= 0]))
    left: Array = np.ones(ranks, bool)
    # Take away the ranks that wait for none of the rest, or that none of the rest waits for.
    while True:
        among = known & left[memberships.rank]
        lowest = np.full(len(memberships.channels), np.iinfo(np.int64).max)
        np.minimum.at(lowest, channel[among], entered[among])
        lowest[[each for each, absent in never_called.items() if left[absent].any()]] = -1
        in_collective = among & (waits_in > lowest[channel])
        on_peer = (peer >= 0) & left[memberships.rank] & left[peer]
        highest = np.full(len(memberships.channels), -1)
        np.maximum.at(highest, channel[in_collective], waits_in[in_collective])
        behind = memberships.rank[among & (entered < highest[channel])]
        missing = [absent for each, absent in never_called.items() if highest[each] >= 0]
        awaited = np.concatenate([behind, peer[on_peer], *missing])
        waiting = memberships.rank[in_collective | on_peer]
        kept = (np.bincount(awaited, minlength=ranks) > 0) & (np.bincount(waiting, minlength=ranks) > 0)
        if np.array_equal(kept, left):
            return in_collective, on_peer
        left = kept


def _same_members(job: JobState, channels: Array) -> bool:
    """Only then does a majority mean anything. A small group always has few members to wait in it."""
    first, *others = channels.tolist()
    return all(np.array_equal(members_of(job, first), members_of(job, other)) for other in others)


def _off_their_pattern(job: JobState, in_cycle: Array) -> set[int]:
    """Return the global ranks that wait in another group than at this place of their earlier steps."""
    memberships, progress = job.topology.memberships, job.progress
    ranks = distinct(memberships.rank[in_cycle])
    if len(ranks) > _MAX_COMPARED_RANKS:
        return set()
    rows = progress.history.rows()
    rows = select(rows, np.isin(memberships.source, memberships.source[in_cycle])[rows["membership"]])
    rows = select(rows, np.isin(memberships.rank, ranks)[rows["membership"]])
    rows = select(rows, np.argsort(rows["start"], kind="stable"))
    # With enqueue times, the calls that a rank waits in are among its rows.
    reached = np.full(len(memberships.channels), np.iinfo(np.int64).max)
    np.minimum.at(
        reached, memberships.channel[progress.entered >= 0], progress.entered[progress.entered >= 0]
    )
    reached[list(absent_members(job, distinct(memberships.channel[in_cycle])))] = -1
    unmet = in_cycle[rows["membership"]] & (rows["seq"] > reached[memberships.channel[rows["membership"]]])
    off, on = set[int](), set[int]()
    for rank in ranks.tolist():
        own = np.flatnonzero(memberships.rank[rows["membership"]] == rank)
        past = select(rows, own[: unmet[own].argmax()] if unmet[own].any() else own)
        if _is_whole(past["membership"], past["seq"]) and (expected := expected_next(past["membership"])):
            fits = in_cycle[list(expected)].any()
            (on if fits else off).add(int(job.topology.rank[rank]))
    return off if len(off) <= len(on) else set()


def _is_whole(membership: Array, seq: Array) -> bool:
    """Rows that an agent has thinned out show no pattern."""
    numbers = (distinct(seq[(membership == each) & (seq >= 0)]) for each in distinct(membership))
    return not any(np.any((gaps > 1) & (gaps < _JUMP)) for gaps in map(np.diff, numbers))
