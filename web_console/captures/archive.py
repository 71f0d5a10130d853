"""Streams a capture as one .tar.gz file."""

import os
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

_CHUNK_BYTES = 1 << 20
_GZIP = 16 + zlib.MAX_WBITS


def archive(files: Iterable[Path], root: Path) -> Iterator[bytes]:
    """Yield the archive in chunks. `tarfile` would buffer each whole file in memory first."""
    # Use the fastest level, because the large files are already gzipped.
    packer = zlib.compressobj(1, wbits=_GZIP)
    for path in files:
        with path.open("rb") as file:
            stat, entry = os.fstat(file.fileno()), tarfile.TarInfo(str(path.relative_to(root)))
            entry.size, entry.mtime = stat.st_size, int(stat.st_mtime)
            yield packer.compress(entry.tobuf())
            while chunk := file.read(_CHUNK_BYTES):
                yield packer.compress(chunk)
        yield packer.compress(bytes(-entry.size % tarfile.BLOCKSIZE))
    yield packer.compress(bytes(2 * tarfile.BLOCKSIZE)) + packer.flush()
