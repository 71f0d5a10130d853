"""The Flight Recorder dumps of one job, joined into a recording."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from rankwatch._internal.formats.readers import Reader
from rankwatch._internal.formatting import listing, verb
from rankwatch.errors import FormatError
from rankwatch.v1.events_pb2 import TIMING_DEVICE_DURATION, TIMING_ENQUEUE
from stream_processors.engine.offline.recording import OperationTable, Recording
from stream_processors.readers.dumps import MAX_DUMP_BYTES, Dump, match_dump, read_dump
from stream_processors.readers.progress import final_progress
from stream_processors.readers.source import Part, ReplaySource

_DEFAULT_GROUP = "0"


@dataclass
class DumpsPart(Part):
    dumps: list[Dump] = field(default_factory=list)

    def add_to(self, recording: Recording) -> Recording:
        return _join_dumps(recording.name, self.dumps, self._warnings) if self.dumps else recording


def _read(source: ReplaySource) -> int:
    dump = read_dump(source.path, source.read(MAX_DUMP_BYTES))
    source.parts.of(DumpsPart).dumps.append(dump)
    return len(dump.entries)


READER = Reader("a Flight Recorder dump", match_dump, _read)


def _join_dumps(name: str, found: Sequence[Dump], warnings: list[str]) -> Recording:
    """Return the operations, groups and progress in a job's dumps."""
    dumps = _rename_ambiguous_groups(_one_for_each_rank(found))
    members = _members(dumps)
    ranks = {dump.rank for dump in dumps}
    if absent := {rank for group in members.values() for rank in group} - ranks:
        warnings.append(
            f"There is no dump of {_listed(absent)}. A rank that hangs or dies often writes none, "
            "so make sure that none was left out."
        )
    if empty := [dump.rank for dump in dumps if not dump.entries]:
        warnings.append(f"There are no entries in the dump of {_listed(empty)}.")
    if unknown := sum(not entry.op and not entry.closes_batch for dump in dumps for entry in dump.entries):
        warnings.append(f"{unknown:,} entries are of unknown kinds, and count only as evidence of a hang.")
    return Recording(
        name,
        operations=_operations(dumps, members),
        members=members,
        progress=final_progress(dumps, members),
        progress_ns=max((entry.created_ns for dump in dumps for entry in dump.entries), default=0),
    )


def _listed(ranks: Iterable[int]) -> str:
    numbers = sorted(ranks)
    return f"{verb(numbers, 'rank', 'ranks')} {listing(numbers)}"


def _one_for_each_rank(dumps: Sequence[Dump]) -> list[Dump]:
    by_rank: dict[int, Dump] = {}
    for dump in dumps:
        if (first := by_rank.setdefault(dump.rank, dump)) != dump:
            raise FormatError(
                f"{first.path} and {dump.path} are different dumps of rank {dump.rank}: "
                "replay one set of dumps at a time"
            )
    return [by_rank[rank] for rank in sorted(by_rank)]


def _rename_ambiguous_groups(dumps: list[Dump]) -> list[Dump]:
    """Add the first member to the names of groups that share a name, as after a `split_group`."""
    variants: dict[str, set[tuple[int, ...]]] = defaultdict(set)
    for dump in dumps:
        for name, ranks in dump.members.items():
            variants[name].add(ranks)
    shared = {name for name, found in variants.items() if name and len(found) > 1}
    for name in shared:
        if len(set().union(*variants[name])) < sum(map(len, variants[name])):
            raise FormatError(f"the dumps disagree on who is in group {name!r}: they are not of one job")
    renamed = []
    for dump in dumps:
        names = {name: f"{name[:200]}@{dump.members[name][0]}" for name in shared & dump.members.keys()}
        members = {names.get(name, name): ranks for name, ranks in dump.members.items()}
        entries = [replace(e, group=names[e.group]) if e.group in names else e for e in dump.entries]
        renamed.append(replace(dump, members=members, entries=entries))
    return renamed


def _members(dumps: list[Dump]) -> dict[str, tuple[int, ...]]:
    # Gloo stores only its last group, under an empty name. Use that only to learn which ranks exist.
    stated = {name: ranks for dump in dumps for name, ranks in dump.members.items() if name}
    highest = max(max([dump.rank, *map(max, dump.members.values())]) for dump in dumps)
    seen: dict[str, set[int]] = defaultdict(set, {_DEFAULT_GROUP: set(range(highest + 1))})
    for dump in dumps:
        for group in {entry.group for entry in dump.entries}:
            seen[group].add(dump.rank)
    return {name: tuple(sorted(ranks)) for name, ranks in sorted(seen.items())} | stated


def _operations(dumps: list[Dump], members: dict[str, tuple[int, ...]]) -> OperationTable | None:
    timed = any(entry.duration_ns >= 0 for dump in dumps for entry in dump.entries)
    groups = {name: code for code, name in enumerate(sorted(members))}
    parts = []
    for dump in dumps:
        rows = []
        free_ns: dict[str, int] = defaultdict(int)
        for entry in dump.entries:
            # NCCL's watchdog may not have measured an operation that has only just ended.
            if not entry.op or (timed and entry.finished and entry.duration_ns < 0):
                continue
            start_ns = end_ns = entry.created_ns
            if timed:
                # A dump has no GPU start time. Assume that a collective starts once the one before has ended.
                start_ns = start_ns if entry.is_p2p else max(start_ns, free_ns[entry.group])
                end_ns = free_ns[entry.group] = start_ns + max(entry.duration_ns, 0)
            ranks = members[entry.group]
            peer = ranks[entry.peer] if 0 <= entry.peer < len(ranks) else -1
            # Each rank numbers its own sends and recvs, so the numbers cannot pair a send with its recv.
            seq = -1 if entry.is_p2p else entry.seq
            finished, group = entry.finished or not timed, groups[entry.group]
            rows.append((dump.rank, entry.op, start_ns, end_ns, finished, group, seq, peer, entry.size_bytes))
        if rows:
            parts.append(np.array(rows, np.int64))
    if not parts:
        return None
    rank, op, start, end, ended, code, number, other, size = np.concatenate(parts).T.copy()
    return OperationTable(
        rank=rank,
        op=op.astype(np.uint8),
        start_ns=start,
        end_ns=end,
        finished=ended.astype(bool),
        timing=np.full(len(rank), TIMING_DEVICE_DURATION if timed else TIMING_ENQUEUE, np.uint8),
        group=code,
        groups=tuple(groups),
        seq=number,
        step=np.full(len(rank), -1),
        peer=other,
        size_bytes=size,
    )
