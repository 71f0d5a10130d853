"""The checkpoint format: a version, then compressed JSON, then its arrays in compressed pieces."""

import functools
import json
import zlib
from typing import Any

import numpy as np

from rankwatch._columns import Array
from rankwatch._internal.versions import check_version
from rankwatch.errors import FormatError

FORMAT_VERSION = 1
_MAGIC = b"RWCP"
# A large job's memory buckets are most of its state, and few of their rows change between checkpoints. Rows
# at least this long are compressed apart, and remembered: 130 MB at most, and enough for 16,384 ranks.
_LEAST_PIECE_BYTES = 4096
_MOST_PIECE_BYTES = 1 << 16
_REMEMBERED_PIECES = 1024


def encode(state: dict[str, Any]) -> bytes:
    """Serialize JSON values and arrays."""
    # An array's bytes are in `small` or in `pieces`, and it says at which offset of that it begins.
    small, pieces, large_bytes = bytearray(), [], 0

    def plain(value: object) -> object:
        nonlocal large_bytes
        if isinstance(value, np.generic):
            return value.item()
        assert isinstance(value, np.ndarray)
        if value.ndim and value.shape[-1] * value.itemsize >= _LEAST_PIECE_BYTES:
            place = [1, large_bytes]
            pieces.extend(_pieces_of(value))
            large_bytes += value.nbytes
        else:
            place = [0, len(small)]
            small.extend(value.tobytes())
        return {"$array": [*place, value.dtype.str, *value.shape]}

    document = json.dumps(state, default=plain, separators=(",", ":"), check_circular=False).encode()
    parts = [zlib.compress(len(document).to_bytes(4, "little") + document + small, 1), *pieces]
    sized = (piece for part in parts for piece in (len(part).to_bytes(4, "little"), part))
    return b"".join((_MAGIC, FORMAT_VERSION.to_bytes(2, "little"), *sized))


def _pieces_of(values: Array) -> list[bytes]:
    rows = (row.tobytes() for row in values.reshape(-1, values.shape[-1]))
    return [
        _compressed(row[start : start + _MOST_PIECE_BYTES])
        for row in rows
        for start in range(0, len(row), _MOST_PIECE_BYTES)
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
            # A label may have this name too, and its value is text.
            if not isinstance(value.get("$array"), list):
                return value
            buffer, offset, dtype, *shape = value["$array"]
            count = int(np.prod(shape))
            return np.frombuffer(buffers[buffer], dtype, count, offset).reshape(shape).copy()

        state: dict[str, Any] = json.loads(parts[0][4:document_end], object_hook=revive)
    except (zlib.error, ValueError, LookupError, TypeError) as error:
        raise FormatError(f"the checkpoint is damaged: {error}") from error
    return state
