"""Numbers and lists as a tired person reads them."""

from collections.abc import Sequence

_LISTED = 6


def listing(items: Sequence[object]) -> str:
    """Return "a, b and c", cut short if it is long."""
    words = [str(item) for item in items[:_LISTED]]
    if len(items) > _LISTED:
        words.append(f"{len(items) - _LISTED:,} more")
    return " and ".join([", ".join(words[:-1]), words[-1]] if len(words) > 1 else words)


def ranks_on(ranks: Sequence[int], nodes: Sequence[str]) -> str:
    """Return "Rank 3 on gpu-02" or "Ranks 8 to 15 on gpu-02", to begin a sentence."""
    if len(ranks) == 1:
        who = f"Rank {ranks[0]}"
    elif len(ranks) > 3 and ranks[-1] - ranks[0] == len(ranks) - 1:
        who = f"Ranks {ranks[0]} to {ranks[-1]}"
    else:
        who = f"Ranks {listing(ranks)}"
    # A recording that names no nodes has one for each rank, called after it.
    named = [node for node in nodes if node.removeprefix("rank-") not in map(str, ranks[:1024])]
    return f"{who} on {listing(named)}" if named else who


def verb(subjects: Sequence[object], singular: str, plural: str) -> str:
    """Return the form that agrees with the subjects."""
    return singular if len(subjects) == 1 else plural


def count(number: int, noun: str) -> str:
    """Return "1 rank" or "1,024 ranks"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def percent(ratio: float) -> str:
    """Return "24%", with a decimal only below 1%."""
    return f"{ratio:,.0%}" if ratio >= 0.01 else f"{max(ratio, 0):.1%}"


def duration(seconds: float) -> str:
    """Return a length of time in the largest unit that keeps it above about one."""
    for unit, size, least in (("days", 86400, 2), ("h", 3600, 2), ("min", 60, 2), ("s", 1, 1)):
        if seconds >= least * size:
            return f"{_short(seconds / size)} {unit}"
    return f"{_short(seconds * 1000)} ms"


def size(number: float) -> str:
    """Return a number of bytes in decimal units."""
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if number >= factor:
            return f"{_short(number / factor)} {unit}"
    return f"{_short(number / 1e3)} kB"


def _short(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.1f}"
