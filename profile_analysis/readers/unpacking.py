"""Reads a file in chunks, and stops early at a gzip bomb or at a size limit."""

from collections.abc import Iterator
from pathlib import Path

from rankwatch._internal.formatting import precise_size
from rankwatch._internal.io.files import read_chunks
from rankwatch.errors import FormatError

# Small enough for the objects decoded from one to stay in the processor's cache.
_CHUNK_BYTES = 1 << 20
# Real profiles compress 10 to 40 times, at most about 100. A bomb is near gzip's limit of 1,030.
_MAX_PACKING_RATIO = 200
# Up to this size, any compression ratio is harmless.
_HARMLESS_BYTES = 4 << 20


def unpacked(path: Path, max_bytes: int) -> Iterator[tuple[bytes, int]]:
    """Yield each chunk with the number of bytes on disk that have been read so far."""
    total = 0
    for chunk, position in read_chunks(path, _CHUNK_BYTES):
        total += len(chunk)
        if total > max(_HARMLESS_BYTES, _MAX_PACKING_RATIO * position):
            raise FormatError(
                f"{path} unpacks to over {_MAX_PACKING_RATIO} times its size, like a gzip bomb: "
                "if you trust it, gunzip it first"
            )
        if total > max_bytes:
            raise FormatError(
                f"{path} holds more than the limit of {precise_size(max_bytes)}: record for less time"
            )
        yield chunk, position


def read_whole(path: Path, max_bytes: int) -> bytes:
    return b"".join(chunk for chunk, _ in unpacked(path, max_bytes))
