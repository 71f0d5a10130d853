"""Each rank's final progress in each group, worked out from the Flight Recorder dumps of a whole job."""

from collections import defaultdict
from dataclasses import replace

from rankwatch.v1 import events_pb2 as events
from stream_processors.engine.offline.recording import FinalProgress
from stream_processors.readers.dumps import Dump, Entry

# No rank can leave these before all have entered.
_SYNCHRONISING = (
    events.OP_ALL_REDUCE,
    events.OP_ALL_GATHER,
    events.OP_REDUCE_SCATTER,
    events.OP_ALL_TO_ALL,
    events.OP_BARRIER,
)
# CUDA's launch queue limits how far one member can be ahead. A counter further off belongs to another group.
_MAX_LEAD = 2000
# A dump written this close to its last operation's deadline came from the handler of that timeout.
# File times lag the clock by a tick.
_TIMED_OUT_WINDOW_S = (-0.1, 30.0)


def final_progress(dumps: list[Dump], members: dict[str, tuple[int, ...]]) -> tuple[FinalProgress, ...]:
    """Return the progress of each member with a dump, in each group for which any dump has entries.

    Entries are trusted first. The numbers in `pg_status` mix collectives with sends and recvs, which differ
    from rank to rank.
    """
    entries: dict[str, dict[int, list[Entry]]] = defaultdict(lambda: defaultdict(list))
    for dump in dumps:
        for entry in dump.entries:
            entries[entry.group][dump.rank].append(entry)
    by_rank = {dump.rank: dump for dump in dumps}
    pg_ids = {dump.rank: _pg_ids(dump) for dump in dumps}
    progress = []
    for group, seen in sorted(entries.items()):
        known = [_from_entries(rank, group, own, members[group]) for rank, own in seen.items()]
        lowest = min(final.completed for final in known)
        peer_ids = {own[0].pg_id for own in seen.values()}
        counts_collectives = not any(own[-1].p2p_seq or own[-1].on_gloo for own in seen.values())
        for rank in members[group]:
            if rank in by_rank and rank not in seen:
                count = _status_count(by_rank[rank], pg_ids[rank], group, peer_ids, lowest)
                if count is None or (count and not counts_collectives):
                    # It has nothing pending here, and nothing shows that it got further than the others.
                    count = lowest
                known.append(FinalProgress(rank, group, count, count))
        reached = min(final.entered for final in known)
        for final in sorted(known, key=lambda final: final.rank):
            failed = _failed(by_rank[final.rank], group, reached, len(known) < len(members[group]))
            completed = min(final.completed, final.entered - 1) if failed else final.completed
            call = _waiting_call(seen.get(final.rank, []), completed)
            progress.append(replace(final, completed=completed, call=call))
    return tuple(progress)


def _waiting_call(entries: list[Entry], completed: int) -> events.WaitingCall | None:
    for entry in entries:
        if entry.seq > completed and entry.op and not entry.is_p2p:
            op = events.Op.ValueType(entry.op)
            return events.WaitingCall(
                seq=entry.seq, op=op, size_bytes=entry.size_bytes, location=entry.location
            )
    return None


def _from_entries(rank: int, group: str, entries: list[Entry], members: tuple[int, ...]) -> FinalProgress:
    entered = max(entry.seq for entry in entries)
    pending = [entry for entry in entries if not entry.finished]
    completed = min((max(entry.seq - 1, 0) for entry in pending if not entry.is_p2p), default=entered)
    awaited = next((members[entry.peer] for entry in pending if 0 <= entry.peer < len(members)), -1)
    return FinalProgress(rank, group, entered, completed, awaited)


def _pg_ids(dump: Dump) -> dict[str, int]:
    """Return the `pg_id` of each group for which the dump itself shows it."""
    stated = {entry.group: entry.pg_id for entry in dump.entries}
    # Numeric names and ids both count up as groups are created, so the two sorted lists match.
    if len(dump.members) == len(dump.statuses) and all(name.isdecimal() for name in dump.members):
        in_step = dict(zip(sorted(dump.members, key=int), sorted(dump.statuses), strict=True))
        if stated.items() <= in_step.items():
            return in_step
    return stated


def _status_count(dump: Dump, ids: dict[str, int], group: str, peer_ids: set[int], near: int) -> int | None:
    """Return the rank's last number in a group of which it has no entries, if `pg_status` shows it."""
    if group in ids:
        return dump.statuses[ids[group]].enqueued
    unclaimed = dump.statuses.keys() - ids.values()
    if not unclaimed:
        # A group gets its status with its first operation. Early versions have no statuses at all.
        return 0 if dump.statuses or not near else None
    if len(peer_ids) == 1 and peer_ids <= unclaimed:
        count = dump.statuses[min(peer_ids)].enqueued
        if abs(count - near) <= _MAX_LEAD:
            return count
    return None


def _failed(dump: Dump, group: str, reached: int, member_absent: bool) -> bool:
    """Return whether the rank's last operation failed. Gloo retires failed and finished ones alike.

    `reached` is the last collective that every member with a dump entered.
    """
    last = dump.entries[-1] if dump.entries else None
    if not (last and last.on_gloo and last.group == group and last.op in _SYNCHRONISING):
        return False
    if last.seq == reached + 1:
        return True
    overdue_s = (dump.written_ns - last.created_ns - last.timeout_ns) / 1e9
    return member_absent and _TIMED_OUT_WINDOW_S[0] <= overdue_s <= _TIMED_OUT_WINDOW_S[1]
