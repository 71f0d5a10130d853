"""Defines the reader of a file format, and chooses the best reader for a file."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from rankwatch._internal.formats.nvidia_smi import field_of
from rankwatch._internal.formats.tables import Header, Table, header_candidates
from rankwatch._internal.io.text import open_text
from rankwatch.errors import FormatError


class ForeignFileError(FormatError):
    """The file is in no known format. In a folder, such a file is only skipped."""


class Match(IntEnum):
    """How sure a reader is that a file is in its format. The strongest match wins."""

    NONE = 0
    # A table's header, or a word that a file of another format could also hold.
    WEAK = 1
    # The keys of a format that many programs write, such as a Chrome trace.
    FAMILY = 2
    # Content that only one program writes.
    PROGRAM = 3
    # A marker in the first bytes, which the job's own data cannot imitate.
    MARKER = 4

    def when(self, found: object) -> "Match":
        """Return this strength if `found` is true, and otherwise `NONE`."""
        return self if found else Match.NONE


@dataclass
class Source(ABC):
    """A file to read. Each command has a subclass. `start` holds the first bytes, after decompression.

    The format is detected from those bytes, and never from the file's name alone.
    """

    path: Path
    start: bytes
    warnings: list[str]
    # How the command reads tables. See `tables`.
    lenient: ClassVar[bool] = False

    @cached_property
    def head(self) -> str:
        return open_text(self.start).read()

    @cached_property
    def headers(self) -> list[Header]:
        """Each of the first lines that could be the header of a table."""
        return list(header_candidates(self.head, self.lenient))

    @abstractmethod
    def table(self, header: Header) -> Table:
        """Read the whole file, within the size limit. A reader's `read` calls this, and it may block."""


_Source = TypeVar("_Source", bound=Source)
_Result = TypeVar("_Result", covariant=True)


@dataclass(frozen=True)
class Reader(Generic[_Source, _Result]):
    """One file format. A command calls both functions on its own thread, for one file at a time."""

    # The name in error messages, such as "a memory snapshot".
    name: str
    # Called for every file. It looks only at the file's start, so it neither blocks nor raises.
    match: Callable[[_Source], Match]
    # Called once if this reader matched best. It may block while it reads. It raises `FormatError` for a
    # damaged file, and `ForeignFileError` if the match was wrong.
    read: Callable[[_Source], _Result]
    # The columns that a table must have, so that an error can name a missing one.
    columns: tuple[str, ...] = ()


def table_reader(
    name: str,
    columns: tuple[str, ...],
    read: Callable[[Table, _Source], _Result],
    accepts: Callable[[Header], object] = lambda header: True,
) -> Reader[_Source, _Result]:
    """Define the reader of a table whose header has these columns, and passes `accepts`."""

    def headers(source: _Source) -> list[Header]:
        return [one for one in source.headers if not missing_columns(one, columns) and accepts(one)]

    def read_table(source: _Source) -> _Result:
        return read(source.table(headers(source)[0]), source)

    return Reader(name, lambda source: Match.WEAK.when(headers(source)), read_table, columns)


def missing_columns(header: Header, columns: tuple[str, ...]) -> set[str]:
    return set(columns).difference(map(field_of, header.names))


def best_reader(
    readers: Iterable[Reader[_Source, _Result]], source: _Source
) -> Reader[_Source, _Result] | None:
    """Return the reader that matches best. In a tie, the first reader wins."""
    match, reader = max(((reader.match(source), reader) for reader in readers), key=lambda pair: pair[0])
    return reader if match else None


def list_formats(readers: Iterable[Reader[Any, Any]]) -> str:
    """List all formats, for the error about a file of unknown format."""
    *others, last = (
        f"{reader.name} (CSV with {' + '.join(reader.columns)})" if reader.columns else reader.name
        for reader in readers
    )
    return f"{', '.join(others)} or {last}"
