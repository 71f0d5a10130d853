"""The checkpoint format: a version, then compressed JSON, then its arrays in compressed pieces."""

import functools
import json
import zlib
from typing import Any, TypeVar, get_origin

import msgspec
import numpy as np
from google.protobuf import json_format
from google.protobuf.message import Message

from rankwatch._internal.model.columns import Array
from rankwatch._internal.versions import check_version
from rankwatch.errors import FormatError

FORMAT_VERSION = 1
_MAGIC = b"RWCP"
# A large job's memory buckets are most of its state, and few of their rows change between checkpoints. Rows
# at least this long are compressed separately and cached: 130 MB at most, which is enough for 16,384 ranks.
_MIN_PIECE_BYTES = 4096
_MAX_PIECE_BYTES = 1 << 16
_REMEMBERED_PIECES = 1024


class Saved(msgspec.Struct, eq=False):
    """The base of all state that a checkpoint stores. The fields of the subclasses are the schema.

    A field holds JSON values, arrays, protobuf messages or other `Saved` objects. Its name is its stored
    key, so rename one only with `field(name="old_key")`. Give a new field a default, so that older
    checkpoints still open. Keys that a later release has added are ignored.
    """

    def restore(self, document: dict[str, Any]) -> None:
        """Replace every field with its value in a decoded document."""
        for name, value in msgspec.structs.asdict(convert(document, type(self))).items():
            setattr(self, name, value)


_Schema = TypeVar("_Schema", bound=Saved)


def no_values(dtype: type = float) -> Array:
    """Return an empty array, as the default of a field that grows with the job."""
    return np.zeros(0, dtype)


def convert(document: dict[str, Any], schema: type[_Schema]) -> _Schema:
    """Check a decoded document against a schema. Raises `msgspec.ValidationError`."""

    def build(kind: type, value: Any) -> object:
        if get_origin(kind) is np.ndarray:
            # msgspec checks the type of what is returned.
            return value
        try:
            return json_format.ParseDict(value, kind(), ignore_unknown_fields=True)
        except json_format.ParseError as error:
            raise ValueError(error) from error

    return msgspec.convert(document, schema, dec_hook=build)


def encode(state: Saved | dict[str, Any]) -> bytes:
    # An array's bytes go into `small` or `pieces`. The JSON says which, and at what offset.
    small, pieces, large_bytes = bytearray(), [], 0

    def plain(value: object) -> object:
        nonlocal large_bytes
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, Message):
            return json_format.MessageToDict(value, preserving_proto_field_name=True)
        assert isinstance(value, np.ndarray)
        if value.ndim and value.shape[-1] * value.itemsize >= _MIN_PIECE_BYTES:
            place = [1, large_bytes]
            pieces.extend(_pieces_of(value))
            large_bytes += value.nbytes
        else:
            place = [0, len(small)]
            small.extend(value.tobytes())
        return {"$array": [*place, value.dtype.str, *value.shape]}

    # msgspec's own JSON would write NaN and infinity as null.
    builtins = msgspec.to_builtins(state, enc_hook=plain)
    document = json.dumps(builtins, separators=(",", ":"), check_circular=False).encode()
    parts = [zlib.compress(len(document).to_bytes(4, "little") + document + small, 1), *pieces]
    sized = (piece for part in parts for piece in (len(part).to_bytes(4, "little"), part))
    return b"".join((_MAGIC, FORMAT_VERSION.to_bytes(2, "little"), *sized))


def _pieces_of(values: Array) -> list[bytes]:
    rows = (row.tobytes() for row in values.reshape(-1, values.shape[-1]))
    return [
        _compressed(row[start : start + _MAX_PIECE_BYTES])
        for row in rows
        for start in range(0, len(row), _MAX_PIECE_BYTES)
    ]


@functools.lru_cache(_REMEMBERED_PIECES)
def _compressed(piece: bytes) -> bytes:
    return zlib.compress(piece, 1)


def decode(data: bytes) -> dict[str, Any]:
    """Read what `encode` wrote, or raise `FormatError`."""
    if not data.startswith(_MAGIC):
        raise FormatError("this is not an engine checkpoint")
    check_version("checkpoint", int.from_bytes(data[4:6], "little"), FORMAT_VERSION)
    try:
        parts, at = [], 6
        while at < len(data):
            size = int.from_bytes(data[at : at + 4], "little")
            parts.append(zlib.decompress(data[at + 4 : at + 4 + size]))
            at += 4 + size
        document_end = 4 + int.from_bytes(parts[0][:4], "little")
        buffers = parts[0][document_end:], b"".join(parts[1:])

        def revive(value: dict[str, Any]) -> object:
            # A user's label may also be named `$array`, but its value is text.
            if not isinstance(value.get("$array"), list):
                return value
            buffer, offset, dtype, *shape = value["$array"]
            count = int(np.prod(shape))
            return np.frombuffer(buffers[buffer], dtype, count, offset).reshape(shape).copy()

        state: dict[str, Any] = json.loads(parts[0][4:document_end], object_hook=revive)
    except (zlib.error, ValueError, LookupError, TypeError) as error:
        raise FormatError(f"the checkpoint is damaged: {error}") from error
    return state
