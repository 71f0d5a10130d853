"""Parses one table cell as a number, a time or a name. A bad cell raises `CellError`."""

import math
import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from rankwatch._internal.model.batches import MAX_NAME_LENGTH, MAX_TIME_NS

NS_PER_S = 10**9

# How spreadsheets, pandas, R and databases write "no value".
_EMPTY = frozenset({"", "-", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n"})
# Thousands separators that are never a decimal mark.
_SPACERS = " '\u2019\u00a0\u202f"
_TO_SPACE = str.maketrans(_SPACERS + "\u2212", " " * len(_SPACERS) + "-")
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)(\d{{0,30}}|[1-9]\d{{0,2}}([ {other}]\d{{3}}){{1,9}})"
        rf"([{mark}]\d{{0,60}})?([eE][+-]?\d{{1,3}})?",
        re.ASCII,
    )
    for mark, other in (".,", ",.")
}
_PLAIN_SECONDS = {mark: re.compile(rf"(\d{{1,10}})[{mark}](\d{{1,9}})", re.ASCII) for mark in ".,"}
_YEAR_FIRST = re.compile(
    r"(\d{4})[-/](\d\d)[-/](\d\d)[ T](\d\d?):(\d\d):(\d\d)(?:[.,](\d{1,9}))? ?(Z|UTC|[+-]\d\d(?::?\d\d)?)?"
)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MARK_NAMES = {".": "point", ",": "comma"}


class CellError(Exception):
    """A bad cell. The message completes a sentence that begins with the cell's text."""


def is_empty(cell: str) -> bool:
    return cell.strip().lower() in _EMPTY


class Names:
    """Numbers names in order of appearance. As in host names, case and a trailing dot are ignored."""

    def __init__(self) -> None:
        self.found: list[str] = []
        self._codes: dict[str, int] = {}

    def code(self, cell: str) -> int:
        if len(cell) > MAX_NAME_LENGTH or "\n" in cell or "\r" in cell:
            raise CellError(f"is not one line of at most {MAX_NAME_LENGTH} characters: is a quote left open?")
        key = unicodedata.normalize("NFKC", cell).strip().casefold().rstrip(".")
        if key not in self._codes:
            self._codes[key] = len(self.found)
            self.found.append(cell.strip())
        return self._codes[key]


class Numbers:
    """Reads the numbers of one file, which has one decimal mark throughout.

    A lenient read also takes mixed marks, negative amounts and any ISO 8601 time, and truncates fractions.
    """

    def __init__(self, usual_mark: str, lenient: bool = False) -> None:
        self._lenient = lenient
        # The mark to assume for `1.234` or `1,234` if no cell settles it. With the other mark, it is refused.
        self._usual_mark = usual_mark
        self._mark = ""
        # Some date had no time zone, and was read as UTC.
        self.zone_unknown = False

    def learn(self, cells: Iterable[str]) -> None:
        """Take the decimal mark from the first cell that can be read with only one of them."""
        if self._mark:
            return
        for cell in cells:
            if ("." in cell or "," in cell) and len(marks := _possible_marks(_tidy(cell))) == 1:
                self._mark = marks[0]
                return

    def decimal(self, cell: str) -> Decimal:
        text = _tidy(cell)
        marks = _possible_marks(text)
        if not marks:
            raise CellError("is empty" if not text else "is not a number")
        if not self._mark and ("." in text or "," in text):
            if len(marks) == 2 and self._usual_mark not in text:
                raise CellError("could have decimals or thousands: save numbers with no thousands separator")
            self._mark = marks[0] if len(marks) == 1 else self._usual_mark
        mark = marks[0] if self._lenient and len(marks) == 1 else self._mark or "."
        if mark not in marks:
            raise CellError(f"does not fit the decimal {_MARK_NAMES[mark]} of the file's other numbers")
        other = "," if mark == "." else "."
        return Decimal(text.replace(" ", "").replace(other, "").replace(mark, "."))

    def whole(self, cell: str, limit: int, empty: int | None = None) -> int:
        """Return a whole number below `limit`. If `empty` is given, return it for an empty cell or -1."""
        if len(cell) < 19 and cell.isascii() and cell.isdigit() and int(cell) < limit:
            return int(cell)
        if empty is not None and is_empty(cell):
            return empty
        value = self.decimal(cell)
        if empty is not None and value == -1:
            return empty
        if not 0 <= value < limit or (value != int(value) and not self._lenient):
            raise CellError(f"is not a whole number from 0 to {limit - 1:,}")
        return int(value)

    def reading(self, cell: str) -> float:
        """Return any number, also NaN or infinity. `2.345` is a decimal, whatever the file's decimal mark."""
        with suppress(ValueError):
            return float(_tidy(cell))
        return float(self.decimal(cell))

    def amount(self, cell: str) -> float:
        """Return a reading that cannot be negative, such as a count of bytes, or NaN for none."""
        if len(cell) < 19 and cell.isascii() and cell.isdigit():
            return float(cell)
        if is_empty(cell):
            return math.nan
        if self._lenient:
            return self.reading(cell)
        value = self.decimal(cell)
        if not 0 <= value < 2**63:
            raise CellError("is negative or too large")
        return float(value)

    def time_ns(self, cell: str) -> int:
        """Convert Unix seconds, or a year-first date, to nanoseconds without floating-point rounding."""
        if self._mark and (plain := _PLAIN_SECONDS[self._mark].fullmatch(cell)):
            time_ns = int(plain[1] + plain[2].ljust(9, "0"))
        elif ":" in cell or "/" in cell or (self._lenient and not _possible_marks(_tidy(cell))):
            time_ns, has_zone = _date_ns(cell.strip(), self._lenient)
            self.zone_unknown |= not has_zone
        else:
            value = self.decimal(cell)
            _, digits, exponent = value.as_tuple()
            # 1.76419E+09 is how a spreadsheet ruins a Unix time. R's 1e+05 is exact.
            if len(digits) > 2 and int(exponent) > 0:
                raise CellError("was rounded, as by a spreadsheet: export the times with all their digits")
            time_ns = round(value * NS_PER_S)
        if abs(time_ns) >= MAX_TIME_NS:
            raise CellError("lies past the year 2116: times must be in seconds, not a smaller unit")
        return time_ns


def _tidy(cell: str) -> str:
    return cell.strip().translate(_TO_SPACE)


def _possible_marks(text: str) -> list[str]:
    return [mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(text)]


def _date_ns(text: str, lenient: bool) -> tuple[int, bool]:
    """Return Unix nanoseconds, and whether the text names its time zone."""
    found = _YEAR_FIRST.fullmatch(text)
    if not found and lenient:
        with suppress(ValueError):
            moment = datetime.fromisoformat(text.replace("/", "-"))
            since_epoch = moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH
            return since_epoch // timedelta(microseconds=1) * 1000, bool(moment.tzinfo)
    if not found:
        raise CellError("is neither Unix seconds nor a time like 2026/03/01 10:00:02.500, year first")
    year, month, day, hour, minute, second, fraction, zone = found.groups("")
    offset = zone if zone[:1] in ("+", "-") else "Z"
    try:
        moment = datetime.fromisoformat(f"{year}-{month}-{day}T{hour:0>2}:{minute}:{second}{offset}")
    except ValueError as error:
        raise CellError(f"is not a real time ({error})") from error
    return (moment - _EPOCH) // timedelta(seconds=1) * NS_PER_S + int(fraction.ljust(9, "0")), bool(zone)
