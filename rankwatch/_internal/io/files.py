"""Finds and reads the files that users give to a command, plain or gzipped."""

import gzip
import os
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rankwatch.errors import FormatError, RankwatchError

# Four times the dumps of a 16,384-rank job. A folder with more is a mistyped path, such as a home folder.
MAX_FILES = 65_536

_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class InputFile:
    path: Path
    # The user named this file, so it must be readable. A file found in a folder may be unrelated.
    named: bool


def list_files(paths: Iterable[Path]) -> list[InputFile]:
    """Return each of the files, and each file under the folders, once and in a stable order.

    Inside a folder, it skips hidden entries, links to folders, and anything but regular files.
    """
    found: dict[Path, InputFile] = {}
    for path in paths:
        try:
            path.stat()
            named = not path.is_dir()
            for file in [path] if named else _walk(path):
                if named or file.resolve() not in found:
                    found[file.resolve()] = InputFile(file, named)
                if len(found) > MAX_FILES:
                    raise RankwatchError(f"{path} holds more than {MAX_FILES:,} files: name a smaller folder")
        except OSError as error:
            raise _unreadable(Path(error.filename or path), error) from error
    return list(found.values())


def _walk(top: Path) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise error

    for folder, folders, names in os.walk(top, onerror=fail):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        files = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
        yield from (file for file in files if file.is_file())


def read_bytes(path: Path, max_bytes: int) -> bytes:
    """Return a file's content, unpacked if it is gzipped. Reading stops as soon as it passes the limit."""
    data = read_start(path, max_bytes + 1)
    if len(data) > max_bytes:
        raise FormatError(f"{path} holds more than the limit of {max_bytes / 2**20:,.0f} MiB: split it up")
    return data


def read_start(path: Path, size: int) -> bytes:
    """Return up to `size` bytes of a file's content. Gzip is detected from the content, not the name."""
    chunks = []
    for chunk, _ in read_chunks(path, min(size, _CHUNK_BYTES)):
        chunks.append(chunk[:size])
        size -= len(chunk)
        if size <= 0:
            break
    return b"".join(chunks)


def read_chunks(path: Path, chunk_bytes: int) -> Iterator[tuple[bytes, int]]:
    """Yield a file's content with no limit, each chunk with the count of stored bytes read so far."""
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
            unpacked = 0
            while chunk := stream.read(chunk_bytes):
                unpacked += len(chunk)
                # A pipe has no position.
                yield chunk, file.tell() if file.seekable() else unpacked
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise FormatError(f"{path} is a damaged or cut-off gzip file ({error}): copy it again") from error
    except OSError as error:
        raise _unreadable(path, error) from error


def _unreadable(path: Path, error: OSError) -> RankwatchError:
    return RankwatchError(f"cannot read {path}: {error.strerror or error}")
