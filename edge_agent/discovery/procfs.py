"""Cheap readers of /proc and /sys. They take text paths: at this rate pathlib costs more than the reads."""

import os
import re
from typing import NamedTuple

TICKS_PER_S = os.sysconf("SC_CLK_TCK")
PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")

_CHUNK_BYTES = 16_384
_PF_FORKNOEXEC = 0x40
_INNERMOST_ID = re.compile(r"^NSpid:.*\s(\d+)$", re.MULTILINE)


def read(path: str) -> bytes:
    """Read a file that the kernel generates in one piece. Raises `OSError`."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        data = chunk = os.read(descriptor, _CHUNK_BYTES)
        while len(chunk) == _CHUNK_BYTES:
            chunk = os.read(descriptor, _CHUNK_BYTES)
            data += chunk
        return data
    finally:
        os.close(descriptor)


def read_text(path: str) -> str:
    """Read a file that may arrive one page at a time. Return an empty string on an error."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            return file.readall().decode(errors="replace")
    except OSError:
        return ""


def link(path: str) -> str:
    """Return a link's target, or an empty string on an error."""
    try:
        return os.readlink(path)  # noqa: PTH115
    except OSError:
        return ""


def exists(path: str) -> bool:
    return os.access(path, os.F_OK)


def names(path: str) -> list[str]:
    """Return a folder's entries, or an empty list on an error."""
    try:
        return os.listdir(path)  # noqa: PTH208
    except OSError:
        return []


def open_files(folder: str) -> dict[int, str]:
    """Return what each of a process's file descriptors refers to."""
    return {int(name): link(f"{folder}/fd/{name}") for name in names(f"{folder}/fd")}


def innermost_id(folder: str) -> int | None:
    """Return the id of a process or thread in its own PID namespace, which differs in a container."""
    found = _INNERMOST_ID.search(read_text(f"{folder}/status"))
    return int(found[1]) if found else None


def children(folder: str, threads: list[str] | None = None) -> list[int]:
    """Return the child processes of the given threads, or of all threads by default."""
    tasks = f"{folder}/task"
    listed = (read_text(f"{tasks}/{thread}/children") for thread in threads or names(tasks))
    return [int(child) for each in listed for child in each.split()]


def field(data: bytes, key: bytes) -> int | None:
    """Return the number after a key that starts a line. The key includes its colon or space."""
    if data.startswith(key):
        start = len(key)
    elif (found := data.find(b"\n" + key)) >= 0:
        start = found + 1 + len(key)
    else:
        return None
    return int(data[start : start + 48].split(None, 1)[0])


class Stat(NamedTuple):
    """The parts of /proc/PID/stat that are used."""

    name: str
    dead: bool
    parent: int
    # It has not called exec, so it shares pages with its parent.
    forked: bool
    cpu_ticks: int
    threads: int
    start_ticks: int
    virtual_bytes: int
    # The start addresses of its code and stack. They change on exec, but not on fork.
    image: tuple[bytes, bytes]
    io_wait_ticks: int
    blocked: bool


def read_stat(folder: str) -> Stat:
    """Parse the stat file of a process or thread. Raises `OSError` if it has exited."""
    head, _, tail = read(f"{folder}/stat").rpartition(b") ")
    fields = tail.split()
    if len(fields) < 40:
        raise ProcessLookupError(folder)
    threads = int(fields[17])
    return Stat(
        name=head.partition(b"(")[2].decode(errors="replace"),
        dead=fields[0] in b"ZX" and threads <= 1,
        parent=int(fields[1]),
        forked=bool(int(fields[6]) & _PF_FORKNOEXEC),
        cpu_ticks=int(fields[11]) + int(fields[12]),
        threads=threads,
        start_ticks=int(fields[19]),
        virtual_bytes=int(fields[20]),
        image=(fields[23], fields[25]),
        io_wait_ticks=int(fields[39]),
        blocked=fields[0] == b"D",
    )
