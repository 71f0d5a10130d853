"""The system calls for uprobes. Closing a descriptor undoes each call, so a killed agent leaves nothing.

BCC's own calls would bring LLVM into the agent, and its detach needs tracefs, which containers lack.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import platform
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

# The numbers of bpf and perf_event_open.
SYSTEM_CALLS = {"x86_64": (321, 298), "aarch64": (280, 241)}

_MAP_CREATE, _MAP_LOOKUP, _MAP_UPDATE, _PROG_LOAD, _LINK_CREATE = 0, 1, 2, 5, 28
_MAP_ARRAY, _MAP_RINGBUF = 2, 27
_PROG_KPROBE = 2
_UPROBE_MULTI = 48
_RETURN_ZERO = bytes.fromhex("b700000000000000 9500000000000000")
_PERF_FLAG_FD_CLOEXEC = 8
_PERF_SET_BPF = 0x40042408
_PERF_ATTRIBUTE_BYTES = 72
# The first two bytes of an instruction that loads a map: BPF_LD_IMM64, and BPF_PSEUDO_MAP_FD as its source.
_LOAD_64, _SOURCE_MAP = 0x18, 1
_RECORD_HEADER_BYTES = 8
_RECORD_BUSY = 0x80

_libc = ctypes.CDLL(None, use_errno=True)


def _call(which: int, *arguments: int) -> int:
    number = SYSTEM_CALLS[platform.machine()][which]
    result: int = _libc.syscall(*map(ctypes.c_long, (number, *arguments)))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def bpf(command: int, layout: str, *values: int) -> int:
    attributes = ctypes.create_string_buffer(struct.pack(layout, *values))
    return _call(0, command, ctypes.addressof(attributes), struct.calcsize(layout))


class ArrayMap:
    """A map with one entry: some 64-bit numbers that the agent and the programs share."""

    def __init__(self, values: Sequence[int]) -> None:
        self._values = (ctypes.c_uint64 * len(values))(*values)
        self.descriptor = bpf(_MAP_CREATE, "<4I", _MAP_ARRAY, 4, ctypes.sizeof(self._values), 1)
        self._transfer(_MAP_UPDATE)

    def _transfer(self, command: int) -> None:
        key = ctypes.c_uint32(0)
        bpf(command, "<I4x3Q", self.descriptor, ctypes.addressof(key), ctypes.addressof(self._values), 0)

    def read(self) -> list[int]:
        self._transfer(_MAP_LOOKUP)
        return list(self._values)


class RingBuffer:
    """A BPF ring buffer whose records all have one size."""

    def __init__(self, size_bytes: int, payload_bytes: int) -> None:
        self._size = size_bytes
        self._stride = _RECORD_HEADER_BYTES + payload_bytes
        self.descriptor = bpf(_MAP_CREATE, "<4I", _MAP_RINGBUF, 0, 0, size_bytes)
        try:
            self._consumer = mmap.mmap(self.descriptor, mmap.PAGESIZE)
            length = mmap.PAGESIZE + size_bytes
            self._producer = mmap.mmap(self.descriptor, length, prot=mmap.PROT_READ, offset=mmap.PAGESIZE)
        except OSError:
            os.close(self.descriptor)
            raise

    def _copy(self, position: int, length: int) -> bytes:
        start = mmap.PAGESIZE + position % self._size
        data = self._producer[start : start + length]
        return data + self._producer[mmap.PAGESIZE : mmap.PAGESIZE + length - len(data)]

    def take(self) -> bytes:
        """Remove and return the finished records, each behind its header of eight bytes."""
        # A cast view reads and writes each position in one access, so it is never torn.
        with (
            memoryview(self._consumer).cast("Q") as consumed,
            memoryview(self._producer).cast("Q") as produced,
        ):
            position = consumed[0]
            length = produced[0] - position
            flags = self._copy(position, length)[3 :: self._stride]
            finished = next((i for i, flag in enumerate(flags) if flag & _RECORD_BUSY), len(flags))
            # Copied again, since a record may have been finished while the first copy was made.
            data = self._copy(position, finished * self._stride)
            consumed[0] = position + len(data)
        return data

    def close(self) -> None:
        self._consumer.close()
        self._producer.close()
        os.close(self.descriptor)


def _load(instructions: bytes, maps: Mapping[int, int], attach_type: int) -> int:
    code = ctypes.create_string_buffer(instructions, len(instructions))
    for index, (operation, registers, value) in enumerate(struct.iter_unpack("<BB2xi", instructions)):
        if operation == _LOAD_64 and registers >> 4 == _SOURCE_MAP:
            struct.pack_into("<i", code, 8 * index + 4, maps[value])
    # The kernel lets only a program that declares a GPL-compatible licence read a process's memory.
    licence = ctypes.create_string_buffer(b"Dual BSD/GPL")
    addresses = ctypes.addressof(code), ctypes.addressof(licence)
    return bpf(_PROG_LOAD, "<2I2Q44xI", _PROG_KPROBE, len(instructions) // 8, *addresses, attach_type)


def _link(program: int, path: bytes, file_offset: int, pid: int) -> int:
    name, offset = ctypes.create_string_buffer(path), ctypes.c_uint64(file_offset)
    addresses = ctypes.addressof(name), ctypes.addressof(offset)
    return bpf(_LINK_CREATE, "<I4xI4x2Q16xI4xi", program, _UPROBE_MULTI, *addresses, 1, pid)


def has_links() -> bool:
    """Say whether the kernel has uprobe links that cover every thread of a process (Linux 6.10)."""

    def refusal(pid: int) -> int | None:
        try:
            os.close(_link(program, b"/", 0, pid))
        except OSError as error:
            return error.errno
        return None

    program = _load(_RETURN_ZERO, {}, _UPROBE_MULTI)
    try:
        # Attaching to a folder gives EBADF if links exist. PID -1 gives EINVAL if the PID filter is fixed.
        return refusal(os.getpid()) == errno.EBADF and refusal(-1) == errno.EINVAL
    finally:
        os.close(program)


class AttachMethod(NamedTuple):
    """Attaches with BPF links or perf events. Links close in parallel, perf events in turn at 60 ms each."""

    # The kernel's number for uprobe events, or None to use links.
    perf_source: int | None

    def load(self, instructions: bytes, maps: Mapping[int, int]) -> int:
        """Load a program, replacing the maps that it was compiled with."""
        return _load(instructions, maps, _UPROBE_MULTI if self.perf_source is None else 0)

    def attach(self, program: int, library: int, file_offset: int, pid: int) -> int:
        """Run the program whenever a thread of that one process reaches the offset in the open library."""
        # Both system calls read a PID of zero or less as some other set of processes.
        if pid <= 0:
            raise ProcessLookupError(errno.ESRCH, os.strerror(errno.ESRCH))
        path = f"/proc/self/fd/{library}".encode()
        if self.perf_source is None:
            return _link(program, path, file_offset, pid)
        name = ctypes.create_string_buffer(path)
        fields = self.perf_source, _PERF_ATTRIBUTE_BYTES, ctypes.addressof(name), file_offset
        attributes = ctypes.create_string_buffer(struct.pack("<2I48x2Q", *fields))
        event = _call(1, ctypes.addressof(attributes), pid, -1, -1, _PERF_FLAG_FD_CLOEXEC)
        try:
            fcntl.ioctl(event, _PERF_SET_BPF, program)
        except OSError:
            os.close(event)
            raise
        return event
