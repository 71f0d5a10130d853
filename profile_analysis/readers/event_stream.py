"""Streams the events of a Chrome trace a few megabytes at a time, so that large files fit in memory.

The text is cut where one event seems to end and the next to begin. If the piece decodes, the cut was right:
the piece starts at a true boundary, and its brackets balance.
"""

import codecs
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from profile_analysis.readers.unpacking import unpacked
from rankwatch.errors import FormatError

_E = TypeVar("_E")
# Called with the number of bytes of the file on disk that have been read so far.
BytesCallback = Callable[[int], None]

# The size limit for one event, and for the metadata around the events. Real ones are a few kilobytes.
_MAX_ITEM_BYTES = 16 << 20
# Columns take about a third of the size of the JSON.
_MAX_TRACE_BYTES = 32 << 30
# How many cuts to try in one piece. The first one works unless an event's arguments hold lists of objects.
_MAX_CUTS = 8

_OPENING = re.compile(rb'\A\s*\[|"traceEvents"\s*:\s*\[')
_BOUNDARY = re.compile(rb"\}\s*,\s*(?=\{)")
# Kineto writes a rate over a zero duration as a bare `inf` or `nan`, which is not valid JSON.
_NOT_A_NUMBER = re.compile(rb'(?<=":)\s*-?(?:inf|nan|Infinity|NaN)(?=\s*[,}])')
_CONTROL = bytes.maketrans(bytes(range(32)), b" " * 32)
_BAD_ESCAPE = re.compile(rb'(\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})|\\')


def _repaired(text: bytes) -> bytes:
    """Return the JSON without the faults that Kineto writes: bare `inf`, stray bytes, Windows paths."""
    text = text.decode(errors="replace").encode().translate(_CONTROL)
    text = _BAD_ESCAPE.sub(lambda found: found[1] or b"\\\\", text)
    return _NOT_A_NUMBER.sub(lambda found: b'"' + found[0].strip() + b'"', text)


def _decode(decoder: "msgspec.json.Decoder[Any]", text: bytes) -> Any:
    try:
        return decoder.decode(text)
    except msgspec.ValidationError:
        raise
    except (msgspec.DecodeError, UnicodeDecodeError):
        return decoder.decode(_repaired(text))


class EventStream(Generic[_E]):
    """Iterate for lists of events. Afterwards `metadata` holds the file's other top-level keys."""

    def __init__(self, path: Path, event_type: type[_E], progress: BytesCallback | None = None) -> None:
        self._path = path
        self._progress = progress
        self._events = msgspec.json.Decoder(list[event_type], strict=False)  # type: ignore[valid-type]
        self.metadata: dict[str, Any] = {}

    def __iter__(self) -> Iterator[list[_E]]:
        try:
            yield from self._pieces()
        except msgspec.ValidationError as error:
            reason = re.sub(r"\$\[\d+\]", "event", str(error))
            raise FormatError(f"{self._path} is not a profiler trace: {reason}") from error
        except (msgspec.DecodeError, RecursionError) as error:
            raise FormatError(
                f"{self._path} is cut off or is not valid JSON: the job may have been killed while it wrote "
                "the trace; copy or record it again"
            ) from error

    def _pieces(self) -> Iterator[list[_E]]:
        head: bytes | None = None
        pending = b""
        for chunk, position in unpacked(self._path, _MAX_TRACE_BYTES):
            if self._progress:
                self._progress(position)
            if head is not None and (piece := self._cut(pending)):
                events, pending = piece
                yield events
            pending += chunk if pending or head else chunk.removeprefix(codecs.BOM_UTF8)
            if head is None and (opening := _OPENING.search(pending)):
                head, pending = pending[: opening.end()], pending[opening.end() :]
            if len(pending) > _MAX_ITEM_BYTES:
                raise FormatError(
                    f"{self._path} is damaged or is not a profiler trace: no whole event in "
                    f"{_MAX_ITEM_BYTES >> 20} MiB of it"
                )
        if head is None:
            raise FormatError(f"{self._path} is not a profiler trace, or is cut off: it has no `traceEvents`")
        if head.strip() == b"[":
            yield _decode(self._events, head + pending)
            return
        parts = _decode(msgspec.json.Decoder(dict[str, msgspec.Raw]), head + pending)
        if "traceEvents" not in parts:
            raise FormatError(f"{self._path} is not a profiler trace: `traceEvents` is not at its top level")
        yield _decode(self._events, bytes(parts.pop("traceEvents")))
        self.metadata = {key: _decode(msgspec.json.Decoder(), bytes(raw)) for key, raw in parts.items()}

    def _cut(self, text: bytes) -> tuple[list[_E], bytes] | None:
        """Return the whole events at the start of the text, and the rest of it."""
        end = len(text)
        for attempt in range(_MAX_CUTS):
            while (end := text.rfind(b"}", 0, end)) >= 0 and not (boundary := _BOUNDARY.match(text, end)):
                pass
            if end < 0 or boundary is None:
                return None
            piece = b"".join((b"[", memoryview(text)[: end + 1], b"]"))
            try:
                return _decode(self._events, piece), text[boundary.end() :]
            except msgspec.ValidationError:
                raise
            except msgspec.DecodeError:
                # The cut was inside an event. Step back further each time, to get out of that event.
                end = max(end - 4**attempt * 16, 0)
        return None
