"""Column messages as NumPy arrays. `events.proto` says what each column means."""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any, TypeAlias, TypeVar

import numpy as np
from google.protobuf.message import Message
from numpy.typing import ArrayLike, NDArray

from rankwatch.errors import FormatError
from rankwatch.v1.events_pb2 import Marks, Operations, Progress, Samples
from rankwatch.v1.measures_pb2 import Measure

Array: TypeAlias = NDArray[Any]
Columns: TypeAlias = dict[str, Array]
_M = TypeVar("_M", bound=Message)

# For each message: column -> (type, default). A column with no default is required; the first always is.
_SCHEMAS: dict[type[Message], dict[str, tuple[np.dtype[Any], int | None]]] = {
    kind: {name: (np.dtype(dtype), default) for name, dtype, default in columns}
    for kind, columns in (
        (
            Operations,
            [
                ("membership", "<u2", None),
                ("op", "u1", None),
                ("seq", "<i8", -1),
                ("start_ns", "<i8", None),
                ("end_ns", "<i8", None),
                ("peer", "<i4", -1),
                ("size_bytes", "<i8", 0),
                ("folded_ns", "<i8", 0),
            ],
        ),
        (Marks, [("process", "<u2", None), ("mark", "u1", None), ("time_ns", "<i8", None)]),
        (
            Progress,
            [
                ("membership", "<u2", None),
                ("entered", "<i8", -1),
                ("completed", "<i8", -1),
                ("awaited_peer", "<i4", -1),
                ("device_queue", "u1", 0),
            ],
        ),
        (Samples, [("subject", "<u2", None), ("measure", "<u2", None), ("value", "<f8", None)]),
    )
}

MEASURE_NAMES: Mapping[int, str] = {
    number: name.removeprefix("MEASURE_").lower() for name, number in Measure.items() if number
}


def pack(kind: type[_M], /, **columns: ArrayLike) -> _M:
    """Build a column message. Columns that have a default may be left out."""
    schema = _SCHEMAS[kind]
    return kind(**{name: np.asarray(rows, schema[name][0]).tobytes() for name, rows in columns.items()})


def pack_rows(kind: type[_M], rows: Sequence[Sequence[float]]) -> _M:
    """Build a column message from rows, whose values come in the order of its fields."""
    return pack(kind, **dict(zip(_SCHEMAS[kind], zip(*rows, strict=True), strict=False)))


def unpack(message: Message) -> Columns:
    """Return every column of a message, or raise `FormatError` if their lengths disagree."""
    return unpack_all(type(message), [message])[0]


def unpack_all(kind: type[_M], messages: Sequence[_M]) -> tuple[Columns, Array]:
    """Return the columns of many messages end to end, and the number of rows of each message."""
    columns: Columns = {}
    counts: list[int] = []
    # By the width of a value, how many bytes each message must have.
    needed: dict[int, list[int]] = {}
    for name, (dtype, default) in _SCHEMAS[kind].items():
        parts: list[bytes] = list(map(attrgetter(name), messages))
        width, sizes = dtype.itemsize, list(map(len, parts))
        if not columns:
            counts = [size // width for size in sizes]
        if width not in needed:
            needed[width] = [count * width for count in counts]
        if sizes != needed[width]:
            filler = b"" if default is None else default.to_bytes(width, "little", signed=True)
            if filler and not any(sizes):
                parts = [filler * sum(counts)]
            else:
                parts = [
                    _whole(kind, name, part or filler * n, n) for part, n in zip(parts, counts, strict=True)
                ]
        columns[name] = np.frombuffer(b"".join(parts), dtype)
    return columns, np.array(counts, np.int64)


def _whole(kind: type[Message], name: str, part: bytes, count: int) -> bytes:
    if len(part) != (needed := count * _SCHEMAS[kind][name][0].itemsize):
        raise FormatError(
            f"column {kind.__name__}.{name} has {len(part)} bytes, and {count} rows need {needed}"
        )
    return part
