"""Reads the environment that a process has now. /proc/PID/environ shows only the one that it started with.

It reads the C library's `environ` in the process's memory, without stopping the process. That needs the
permission to trace it.
"""

import os
import re
import struct
from contextlib import suppress

from edge_agent.attach.symbols import addresses
from edge_agent.discovery import procfs
from edge_agent.discovery.environment import kept_variables
from edge_agent.discovery.job_files import open_job_file, open_regular

# The start of each mapped file.
_FILE = re.compile(r"^(\w+)-(\w+) \S+ 0+ \S+ \d+ +(/.*)$", re.MULTILINE)
_LIBC = re.compile(r"/(libc[.-]|ld-musl)[^/]*$")
# Kubernetes adds seven variables for each service of a namespace.
_MAX_VARIABLES = 16_384
# Enough for a key and a host name, which are all that a job sets late.
_MAX_ENTRY_BYTES = 512


def read_live_environment(folder: str) -> dict[str, str]:
    """Return the keys that discovery keeps, or nothing if the process cannot be read."""
    with suppress(OSError, OverflowError, struct.error):
        memory = os.open(f"{folder}/mem", os.O_RDONLY)
        try:
            if address := _environ_address(folder):
                return kept_variables(_entries(memory, address))
        finally:
            os.close(memory)
    return {}


def _environ_address(folder: str) -> int | None:
    files = _FILE.findall(procfs.read_text(f"{folder}/maps"))
    program = procfs.link(f"{folder}/exe")
    # A program that uses the variable has its own copy, which the C library then uses too.
    for start, _, _ in [file for file in files if file[2] == program][:1]:
        if found := addresses(open_regular(f"{folder}/exe"), int(start, 16), ["environ"]):
            return found["environ"]
    for start, end, path in [file for file in files if _LIBC.search(file[2])][:1]:
        try:
            descriptor = open_regular(f"{folder}/map_files/{int(start, 16):x}-{int(end, 16):x}")
        except OSError:
            # Only root may open `map_files`.
            descriptor = open_job_file(f"{folder}/root", path)
        return addresses(descriptor, int(start, 16), ["environ"]).get("environ")
    return None


def _entries(memory: int, address: int) -> list[str]:
    (array,) = struct.unpack("Q", os.pread(memory, 8, address))
    # A read that runs into unmapped memory returns the part before it.
    words = os.pread(memory, 8 * _MAX_VARIABLES, array)
    entries = []
    for (pointer,) in struct.iter_unpack("Q", words[: len(words) // 8 * 8]):
        if not pointer:
            break
        entry, end, _ = os.pread(memory, _MAX_ENTRY_BYTES, pointer).partition(b"\0")
        if end:
            entries.append(entry.decode(errors="replace"))
    return entries
