"""Formats numbers, durations, sizes and lists for people.

Measured bytes are always in decimal units (MB, GB). Verdicts have about two digits, and profiles three.
"""

from collections.abc import Sequence

_LISTED = 6
_MAX_RANGES = 8
_BYTE_UNITS = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3))


def listing(items: Sequence[object]) -> str:
    """Return "a, b and c", cut short if it is long."""
    words = [str(item) for item in items[:_LISTED]]
    if len(items) > _LISTED:
        words.append(f"{len(items) - _LISTED:,} more")
    return " and ".join([", ".join(words[:-1]), words[-1]] if len(words) > 1 else words)


def first_few(items: Sequence[object], shown: int = 1) -> str:
    """Return the first items and a count of the rest: "a and 4 more", or "a, b and 3 more"."""
    more = f" and {len(items) - shown:,} more" if len(items) > shown else ""
    return ", ".join(map(str, items[:shown])) + more


def rank_ranges(ranks: Sequence[int]) -> str:
    """Return sorted ranks as "0,4-7", cut short if there are many ranges."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    words = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    return ",".join(words[:_MAX_RANGES]) + ",…" * (len(words) > _MAX_RANGES)


def ranks_on(ranks: Sequence[int], nodes: Sequence[str]) -> str:
    """Return "Rank 3 on gpu-02" or "Ranks 8 to 15 on gpu-02", to begin a sentence."""
    if len(ranks) == 1:
        who = f"Rank {ranks[0]}"
    elif len(ranks) > 3 and ranks[-1] - ranks[0] == len(ranks) - 1:
        who = f"Ranks {ranks[0]} to {ranks[-1]}"
    else:
        who = f"Ranks {listing(ranks)}"
    # A recording without node names has a made-up node `rank-N` for each rank. Leave those out.
    named = [node for node in nodes if node.removeprefix("rank-") not in map(str, ranks[:1024])]
    return f"{who} on {listing(named)}" if named else who


def verb(subjects: Sequence[object], singular: str, plural: str) -> str:
    """Return the form of a verb that agrees with the number of subjects."""
    return singular if len(subjects) == 1 else plural


def counted(number: int, noun: str) -> str:
    """Return "1 rank" or "1,024 ranks"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def percent(ratio: float) -> str:
    """Return "24%", with a decimal only below 1%."""
    return f"{ratio:.1%}" if 0 < ratio < 0.01 else f"{max(ratio, 0):,.0%}"


def duration(seconds: float) -> str:
    """Return a length of time in the largest unit that keeps it above about one."""
    for unit, size, least in (("days", 86400, 2), ("h", 3600, 2), ("min", 60, 2), ("s", 1, 1)):
        if seconds >= least * size:
            return f"{_two_digits(seconds / size)} {unit}"
    return f"{_two_digits(seconds * 1000)} ms"


def duration_us(microseconds: float) -> str:
    """Return a time from a profile, with three digits."""
    unit, factor = _unit_for(microseconds, (("s", 1e6), ("ms", 1e3), ("µs", 1)))
    return f"{_three_digits(microseconds / factor)} {unit}"


def precise_duration(seconds: float) -> str:
    """Like `duration_us`, for a time in seconds."""
    return duration_us(seconds * 1e6)


def size(count_bytes: float) -> str:
    """Return a number of bytes for a verdict."""
    unit, factor = _unit_for(count_bytes, _BYTE_UNITS)
    return f"{_two_digits(count_bytes / factor)} {unit}"


def precise_size(count_bytes: float) -> str:
    """Return a number of bytes from a profile, with three digits."""
    unit, factor = _unit_for(count_bytes, _BYTE_UNITS)
    if abs(count_bytes) < factor:
        return f"{count_bytes:.0f} B"
    return f"{_three_digits(count_bytes / factor)} {unit}"


def _unit_for(value: float, units: Sequence[tuple[str, float]]) -> tuple[str, float]:
    return next((each for each in units if abs(value) >= each[1]), units[-1])


def _two_digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.1f}"


def _three_digits(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
