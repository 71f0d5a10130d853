"""Converts column messages to and from NumPy arrays. `events.proto` says what each column means."""

from collections.abc import Sequence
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


def _column(dtype: str, default: int | None = None) -> tuple[np.dtype[Any], int | None]:
    return np.dtype(dtype), default


# The columns of each message. A column with no default is required. The first column always is.
_SCHEMAS: dict[type[Message], dict[str, tuple[np.dtype[Any], int | None]]] = {
    Operations: {
        "membership": _column("<u2"),
        "op": _column("u1"),
        "seq": _column("<i8", -1),
        "start_ns": _column("<i8"),
        "end_ns": _column("<i8"),
        "peer": _column("<i4", -1),
        "size_bytes": _column("<i8", 0),
        "folded_ns": _column("<i8", 0),
    },
    Marks: {"process": _column("<u2"), "mark": _column("u1"), "time_ns": _column("<i8")},
    Progress: {
        "membership": _column("<u2"),
        "entered": _column("<i8", -1),
        "completed": _column("<i8", -1),
        "awaited_peer": _column("<i4", -1),
        "device_queue": _column("u1", 0),
    },
    Samples: {"subject": _column("<u2"), "measure": _column("<u2"), "value": _column("<f8")},
}


def enum_names(enum: Any, prefix: str) -> dict[int, str]:
    """Return the lower-case name of each value of a protobuf enum, without its prefix. 0 is left out."""
    return {number: name.removeprefix(prefix).lower() for name, number in enum.items() if number}


MEASURE_NAMES = enum_names(Measure, "MEASURE_")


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
    # For each item size in bytes: the length that such a column must have in each message.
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
                parts = [part or filler * count for part, count in zip(parts, counts, strict=True)]
                for part, count in zip(parts, counts, strict=True):
                    if len(part) != count * width:
                        problem = f"has {len(part)} bytes, and {count} rows need {count * width}"
                        raise FormatError(f"column {kind.__name__}.{name} {problem}")
        columns[name] = np.frombuffer(b"".join(parts), dtype)
    return columns, np.array(counts, np.int64)
