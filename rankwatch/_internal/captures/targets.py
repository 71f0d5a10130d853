"""Parses a capture's target, such as `llama:0,4-7` or `pid=123`."""

import re
from typing import NamedTuple

from rankwatch._internal.captures.model import MAX_DUMPED_RANKS, MAX_RANKS, CaptureRequest
from rankwatch._internal.formatting import rank_ranges
from rankwatch.errors import RankwatchError

_EXPLICIT = re.compile(r"(job|pod|node|pid)=(.*)")
_WITH_RANKS = re.compile(r"(.+):([0-9][0-9,-]*)")
_SPAN = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")
_PID = re.compile(r"[1-9][0-9]{0,8}")
_MAX_RANK = 2**32 - 1


class Target(NamedTuple):
    """The fields of the `Locate` message."""

    kind: str
    name: str
    ranks: tuple[int, ...]

    def __str__(self) -> str:
        noun = {"name": "job, pod or node", "pid": "process"}.get(self.kind, self.kind)
        if not self.ranks:
            return f"{noun} {self.name}"
        return f"rank{'s' * (len(self.ranks) > 1)} {rank_ranges(self.ranks)} of {noun} {self.name}"


def target_of(request: CaptureRequest) -> Target:
    """Parse and validate the request's target and ranks."""
    kind, name, ranks = "name", request.target.strip(), set(request.ranks)
    if found := _EXPLICIT.fullmatch(name):
        kind, name = found.groups()
    if found := _WITH_RANKS.fullmatch(name):
        kind, name = "job" if kind == "name" else kind, found[1]
        ranks |= _ranks(found[2])
    elif kind == "name" and name.isdecimal():
        kind = "pid"
    if not name or (kind == "pid" and not _PID.fullmatch(name)):
        raise RankwatchError(f"{request.target!r} is no target. Name a PID, pod, node, job or JOB:RANK.")
    if len(ranks) > most_ranks(request) or not all(0 <= rank <= _MAX_RANK for rank in ranks):
        raise RankwatchError(f"Ranks count from 0, and this capture takes at most {most_ranks(request):,}.")
    return Target(kind, name, tuple(sorted(ranks)))


def most_ranks(request: CaptureRequest) -> int:
    return MAX_DUMPED_RANKS if request.dump else MAX_RANKS


def _ranks(text: str) -> set[int]:
    ranks: set[int] = set()
    for part in text.split(","):
        if not (span := _SPAN.fullmatch(part)) or (last := int(span[2] or span[1])) < int(span[1]):
            raise RankwatchError(f"{text!r} is no list of ranks. Write it as 3, or 0,4-7.")
        ranks.update(range(int(span[1]), last + 1)[: MAX_DUMPED_RANKS + 1])
    return ranks
