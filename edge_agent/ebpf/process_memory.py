"""Reads a job's memory while it runs. It takes none of the job's locks, so a reading may be torn."""

import errno
import os
import struct
from typing import Any, Self

_MAX_ADDRESS = 1 << 62


class Memory:
    """A process's memory, open from the first read until the end of a `with` block."""

    def __init__(self, process_folder: str) -> None:
        self._path = f"{process_folder}/mem"
        self._descriptor: int | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def read(self, address: int, length: int) -> bytes:
        """Return that many bytes, or raise `OSError`."""
        if self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_RDONLY)
        data = os.pread(self._descriptor, length, address) if 0 < address < _MAX_ADDRESS else b""
        if len(data) < length:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return data

    def unpack(self, layout: str, address: int) -> tuple[Any, ...]:
        """Return the values of a `struct` layout."""
        return struct.unpack(layout, self.read(address, struct.calcsize(layout)))

    def word(self, address: int) -> int:
        """Return a pointer, or an unsigned number of 64 bits."""
        return int.from_bytes(self.read(address, 8), "little")
