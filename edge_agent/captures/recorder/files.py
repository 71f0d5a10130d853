"""The folder of one captured process. We choose the names, limit the size, and show only whole files."""

import gzip
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

from rankwatch._internal.io.atomic_write import atomic_write
from rankwatch.errors import RankwatchError

# Several times faster than gzip's default, and a trace still shrinks to a fifteenth.
_GZIP_LEVEL = 1
# Analysis refuses a file that unpacks to much more.
_MAX_UNPACKED_RATIO = 32


class CaptureFiles:
    """Methods raise `RankwatchError` if a file cannot be stored."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.names: list[str] = []
        self._folder = folder
        self._max_bytes = max_bytes
        self._used_bytes = 0
        self._draft: tuple[str, IO[bytes], gzip.GzipFile | None] | None = None
        self._open = ExitStack()

    def write(self, name: str, contents: bytes) -> None:
        self.append(name, contents, is_last=True)

    def append(self, name: str, data: bytes, *, is_last: bool) -> None:
        """Append to a file, compressing it if its name ends in `.gz`. Drops any other unfinished file."""
        try:
            if self._draft is None or self._draft[0] != name:
                self.discard()
                self._draft = self._begin(name)
            _, file, packer = self._draft
            (packer or file).write(data)
            size = max(file.tell(), packer.tell() // _MAX_UNPACKED_RATIO if packer else 0)
            if self._used_bytes + size > self._max_bytes:
                self.discard()
                raise RankwatchError(
                    f"{name} would take the capture past its limit of {self._max_bytes:,} bytes for a "
                    "process: record fewer steps or seconds."
                )
            if is_last:
                self._open.close()
                self._draft = None
                self._used_bytes += size
                self.names.append(name)
        except OSError as error:
            self.discard()
            raise RankwatchError(f"Cannot write {self._folder / name}: {error.strerror}.") from error

    def discard(self) -> None:
        """Drop the unfinished file, if there is one."""
        self._draft = None
        # `atomic_write` removes its temporary file when the block ends with an error.
        with suppress(OSError), self._open:
            raise InterruptedError

    def _begin(self, name: str) -> tuple[str, IO[bytes], gzip.GzipFile | None]:
        file = self._open.enter_context(atomic_write(self._folder.parent, self._folder.name, name))
        if not name.endswith(".gz"):
            return name, file, None
        return name, file, self._open.enter_context(gzip.GzipFile("", "wb", _GZIP_LEVEL, file))
