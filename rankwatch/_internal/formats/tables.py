"""Reads CSV files in any common dialect: it finds the separator and the header, and parses the columns.

`replay` reads strictly, because its verdicts depend on every row. `analyze` and `diff` read leniently: their
tables only add to a profile, and one refused file fails a `diff`. A lenient read takes whatever has a clear
meaning, such as short rows and repeated columns. But it needs the header nearer to the start of the file,
because a run's folder also holds scripts and logs, which must not pass as tables.
"""

import csv
import difflib
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from rankwatch._internal.formats.cells import CellError, Numbers, is_empty
from rankwatch._internal.io.text import open_text
from rankwatch._internal.model.columns import Array, Columns
from rankwatch.errors import FormatError

MAX_TABLE_BYTES = 1 << 30
# The limit for all files together. Ten million operations take about 3 GB while they are read.
MAX_ROWS = 10_000_000
# The header must lie within this much of the file. `nvidia-smi` with every field writes 8 KB a line.
START_BYTES = 1 << 16
_MAX_TITLE_LINES = 100
# Enough for a title or a shell prompt. Further down, `step, loss` is more likely part of a script or a log.
_MAX_LENIENT_TITLE_LINES = 9
# Rows held as text at once.
_CHUNK_ROWS = 1 << 13
_DELIMITERS = ",;\t|"


@dataclass(frozen=True)
class Header:
    """A line that may be a table's header."""

    line: int
    delimiter: str
    cells: tuple[str, ...]
    lenient: bool

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(map(self.name_of, self.cells))

    def name_of(self, cell: str) -> str:
        """Return the name of a column with this title, in lower case.

        A strict name has its words joined by underscores: `Start (s)` is `start_s`. A lenient name only loses
        its unit: `step [n]` is `step`, and `_step` is another column.
        """
        if self.lenient:
            return cell.partition("[")[0].strip(' \t"').lower()
        return "_".join(re.findall(r"[^\W_]+", cell.lower()))

    @cached_property
    def places(self) -> dict[str, int]:
        """The place of each name in a row. Of two columns with one name, the last counts."""
        return {name: place for place, name in enumerate(self.names)}


@dataclass(frozen=True)
class Column:
    parse: Callable[[str], float]
    dtype: type = np.int64
    # Its cells are numbers, and may show which decimal mark the file has.
    numeric: bool = True


def header_candidates(start: str, lenient: bool) -> Iterator[Header]:
    """Yield each of a file's first lines, once for each separator that it contains."""
    count = 1 + (_MAX_LENIENT_TITLE_LINES if lenient else _MAX_TITLE_LINES)
    for number, line in enumerate(start.split("\n", count)[:count], 1):
        for delimiter in _DELIMITERS:
            if delimiter in line and "\0" not in line:
                cells = tuple(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
                yield Header(number, delimiter, cells, lenient)


class Table:
    """One CSV file whose header has been found."""

    def __init__(self, path: Path, data: bytes, header: Header, warnings: list[str]) -> None:
        self.path = path
        self.header = header
        self.lenient = header.lenient
        self.numbers = Numbers("," if header.delimiter == ";" and not self.lenient else ".", self.lenient)
        self._data = data
        self._warnings = warnings

    def error(self, line: int, cause: str) -> FormatError:
        return FormatError(f"{self.path}, line {line}: {cause}")

    def warn(self, text: str) -> None:
        self._warnings.append(f"{self.path}: {text}")

    def warn_of_misspelling(self, known: Collection[str]) -> None:
        """Warn of each unknown column whose name is close to that of a missing column."""
        absent = [name for name in known if name not in self.header.names]
        for name in self.header.names:
            if name not in known and (close := difflib.get_close_matches(name, absent, 1, cutoff=0.7)):
                self.warn(f"column `{name}` is not read; if it means `{close[0]}`, rename it.")

    def read(self, columns: Mapping[str, Column], *, has_messages: bool = False, key: str = "") -> Columns:
        """Return the requested columns that the file has, and each row's line number as `line`.

        With `has_messages`, a line with no separator is a message from the writer, and is skipped.
        A lenient read skips each row that has no value in the column `key`.
        """
        places = {name: self.header.places[name] for name in columns if name in self.header.places}
        for name in places:
            if self.header.names.count(name) > 1 and not self.lenient:
                raise self.error(self.header.line, f"the header has the column `{name}` twice")
        parts: dict[str, list[Array]] = {name: [] for name in ("line", *places)}
        for lines, rows in self._chunks(sorted(places.values()), has_messages, key):
            cells = {name: [row[place] for row in rows] for name, place in places.items()}
            parts["line"].append(np.array(lines, np.int64))
            for name in places:
                if columns[name].numeric:
                    self.numbers.learn(cells[name])
            for name in places:
                parts[name].append(self._convert(name, columns[name], cells[name], lines))
        return {name: np.concatenate(arrays) for name, arrays in parts.items()}

    def _convert(self, name: str, column: Column, cells: list[str], lines: list[int]) -> Array:
        values: dict[str, float] = dict.fromkeys(cells, 0)
        for cell in values:
            try:
                values[cell] = column.parse(cell)
            except CellError as error:
                shown = f" {cell[:40]!r}" if cell.strip() else ""
                raise self.error(lines[cells.index(cell)], f"`{name}`{shown} {error}") from None
        return np.fromiter(map(values.__getitem__, cells), column.dtype, len(cells))

    def _chunks(
        self, used: list[int], has_messages: bool, key: str
    ) -> Iterator[tuple[list[int], list[list[str]]]]:
        """Yield chunks of line numbers and complete rows. There is always at least one chunk."""
        header, last_used = self.header, used[-1]
        width, title = len(header.cells), header.cells[last_used]
        lines: list[int] = []
        rows: list[list[str]] = []
        messages: list[int] = []
        short: tuple[int, list[str]] | None = None
        count = 0
        for line, row in self._rows():
            if self.lenient:
                # Only the file's last line can be cut off. An earlier short row is still a row.
                if short:
                    lines.append(short[0])
                    rows.append(self._filled(short[1]))
                    short = None
                if key and self._lacks_value(row, key):
                    continue
            # Nearly every row passes this first test, so the others cost nothing.
            if len(row) != width or row[0][:1] in "# \t" or row[last_used] == title:
                if not "".join(row).strip() or self._repeats_header(row, used):
                    continue
                # A full row that begins with `#DIV/0!` is no comment.
                if row[0].startswith("#" if len(row) != width else "# "):
                    continue
                if has_messages and len(row) == 1:
                    messages.append(line)
                    continue
                if "".join(row[width:]).strip():
                    raise self._width_error(line, len(row))
            if short:
                raise self._width_error(short[0], len(short[1]))
            if len(row) < width and any(header.names[len(row) :]):
                short = line, row
                continue
            if len(rows) >= _CHUNK_ROWS:
                count += len(rows)
                yield lines, rows
                lines, rows = [], []
                if count >= MAX_ROWS:
                    raise self.error(
                        line, f"the table passes the limit of {MAX_ROWS:,} rows: split it by time"
                    )
            lines.append(line)
            rows.append(row)
        if messages:
            self.warn(f"{len(messages)} lines that are not rows were left out, first line {messages[0]}.")
        if short:
            self._warn_of_cut(short[0])
        elif not self.lenient and last_used == width - 1 and self._ends_mid_cell(rows, last_used):
            self._warn_of_cut(lines.pop())
            rows.pop()
        yield lines, rows

    def _filled(self, row: list[str]) -> list[str]:
        """Fill up a short row. A missing cell is empty, or copies an earlier column of the same name."""
        cells = dict(zip(self.header.names, row, strict=False))
        return [cells.get(name, "") for name in self.header.names]

    def _lacks_value(self, row: list[str], name: str) -> bool:
        """Tell whether the row's cell in a column is missing, empty, commented out or the title again."""
        place = self.header.places[name]
        cell = (row if place < len(row) else self._filled(row))[place].strip()
        return is_empty(cell) or cell.startswith("#") or self.header.name_of(cell) == name

    def _repeats_header(self, row: list[str], used: list[int]) -> bool:
        header = self.header
        return len(row) > used[-1] and all(header.name_of(row[at]) == header.names[at] for at in used)

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        for at in range(START_BYTES, len(self._data), START_BYTES):
            if not self.lenient and all(
                self._data.find(end, at - START_BYTES, at) < 0 for end in (b"\n", b"\r")
            ):
                line = self._data.count(b"\n", 0, at) + 1
                raise self.error(line, f"the line is longer than the limit of {START_BYTES:,} bytes")
        text = open_text(self._data, allow_cp1252=True)
        for _ in range(self.header.line):
            text.readline()
        # A crash can leave zero bytes at the end of a file.
        lines = (line.rstrip("\0") for line in text) if self.lenient else text
        reader = csv.reader(lines, delimiter=self.header.delimiter, skipinitialspace=True)
        separators = len(self.header.cells) - 1
        first = line = self.header.line + 1
        long_cells: list[int] = []
        try:
            for row in reader:
                after = first + reader.line_num
                # An unclosed quote swallows the rows below. Few real cells have so many separators.
                if after - line > 1 and "".join(row).count(self.header.delimiter) >= separators:
                    if not self.lenient:
                        raise self.error(line, "a quote is left open")
                    long_cells.append(line)
                yield line, row
                line = after
        except csv.Error as error:
            raise self.error(line, f"a quote is left open ({error})") from error
        if long_cells:
            self.warn(f"a cell in line {long_cells[0]} has several lines. If they are rows, close its quote.")

    def _ends_mid_cell(self, rows: Sequence[list[str]], place: int) -> bool:
        """Tell whether the file was cut off in its last cell, and does not just lack a final newline."""
        if len(rows) < 2 or self._data[-4:].rstrip(b"\0").endswith((b"\n", b"\r", b'"')):
            return False
        last = rows[-1][place]
        others = {row[place] for row in rows[:-1]}
        return last not in others and len(last) < min((len(cell) for cell in others if cell), default=0)

    def _warn_of_cut(self, line: int) -> None:
        self.warn(f"the last row, line {line}, looks cut off and was left out.")

    def _width_error(self, line: int, found: int) -> FormatError:
        expected = len(self.header.cells)
        hint = ": quote cells that hold the separator, such as decimal commas" if found > expected else ""
        return self.error(line, f"the row has {found} cells and the header has {expected}{hint}")


def split_rows(rows: Columns, codes: Array) -> dict[int, Columns]:
    """Group the rows by their value in `codes`."""
    order = np.argsort(codes, kind="stable")
    found, starts = np.unique(codes[order], return_index=True)
    return {
        int(code): {name: column[part] for name, column in rows.items()}
        for code, part in zip(found, np.split(order, starts[1:]), strict=False)
    }
