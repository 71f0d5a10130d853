"""The input of every reader, and the helpers that the readers of rankwatch's own JSON files share."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from profile_analysis.readers.event_stream import BytesCallback
from profile_analysis.readers.unpacking import read_whole
from rankwatch._internal.formats.readers import ForeignFileError, Match, Reader, Source
from rankwatch._internal.formats.tables import Header, Table
from rankwatch._internal.io.text import open_text
from rankwatch._internal.versions import check_version
from rankwatch.errors import FormatError

# Hours of py-spy's samples, or days of nvidia-smi's.
_MAX_TEXT_BYTES = 256 << 20

_Parsed = TypeVar("_Parsed")
# A time, an address or a count. The sum of two of them still fits a NumPy integer.
Unsigned = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]


@dataclass
class ProfileSource(Source):
    """A file to analyse. Its reader returns results of any type, and `Inputs.of` finds them by that type."""

    progress: BytesCallback
    lenient = True

    def text(self) -> str:
        return open_text(read_whole(self.path, _MAX_TEXT_BYTES)).read()

    def table(self, header: Header) -> Table:
        return Table(self.path, read_whole(self.path, _MAX_TEXT_BYTES), header, self.warnings)

    def json(self) -> Any:
        try:
            # Unlike msgspec, `json` accepts the bare NaN that Python's `json.dump` writes for a loss.
            return json.loads(self.text())
        except (ValueError, RecursionError) as error:
            message = f"{self.path} is cut off or is not valid JSON ({error}): write it again"
            raise FormatError(message) from error


def own_json_reader(
    name: str, format_name: str, parse: Callable[[dict[str, Any], ProfileSource], Iterable[object]]
) -> Reader[ProfileSource, Iterable[object]]:
    """Define the reader of a JSON object whose `format` key is `format_name`."""
    marker = rf'"format"\s*:\s*"{re.escape(format_name)}"'

    def match(source: ProfileSource) -> Match:
        if re.match(rf"\s*\{{\s*{marker}", source.head):
            return Match.MARKER
        return Match.WEAK.when(re.match(rf"\s*\{{.*{marker}", source.head, re.DOTALL))

    def read(source: ProfileSource) -> Iterable[object]:
        if (document := source.json()).get("format") != format_name:
            raise ForeignFileError(f"{source.path} is JSON, but not {name}")
        return parse(document, source)

    return Reader(name, match, read)


class _Version(msgspec.Struct):
    version: int


def parse_versioned(document: object, kind: type[_Parsed], newest: int, path: Path, what: str) -> _Parsed:
    """Check the version of one of rankwatch's own documents, and then its content."""
    try:
        check_version(f"file {path}", msgspec.convert(document, _Version).version, newest)
        return msgspec.convert(document, kind)
    except msgspec.ValidationError as error:
        raise FormatError(f"{path} has malformed {what} ({error}): record it again") from error
