"""Follows exits and stop signals with two raw tracepoints. A killed agent leaves nothing attached."""

import ctypes
import errno
import functools
import os
import platform
import resource
from contextlib import ExitStack, suppress

from edge_agent.collector import Roots
from edge_agent.collectors.host.exits import btf, programs
from edge_agent.collectors.host.exits.process_status import Ended, Watched
from edge_agent.discovery import procfs
from edge_agent.ebpf.kernel import SYSTEM_CALLS, bpf
from edge_agent.support.clock import namespace_offset_ns

# From linux/bpf.h.
_MAP_CREATE, _MAP_LOOKUP, _MAP_UPDATE, _MAP_DELETE, _PROG_LOAD, _RAW_TRACEPOINT_OPEN = 0, 1, 2, 3, 5, 17
_MAP_HASH, _PROG_RAW_TRACEPOINT = 1, 17
# The kernel always gives its first PID namespace this number. The programs see that namespace's PIDs.
_HOST_PIDS = "pid:[4026531836]"
# Far more than the ranks of a node.
_MAX_PROCESSES = 4096

_field_offsets = functools.cache(btf.field_offsets)


class UnavailableError(Exception):
    """The message says what is missing, and how to fix it."""


class Tracepoints:
    def __init__(self, roots: Roots) -> None:
        """Attach the programs, or raise `UnavailableError`."""
        if platform.machine() not in SYSTEM_CALLS:
            raise UnavailableError(
                f"exits are traced on x86-64 and aarch64, and this is {platform.machine()}"
            )
        own = f"{roots.proc}/self"
        if procfs.link(f"{own}/ns/pid") != _HOST_PIDS or procfs.link(own) != str(os.getpid()):
            raise UnavailableError("the agent is not in the host's PID namespace: run it with hostPID")
        self._watched: set[Watched] = set()
        self._offset_ns = namespace_offset_ns()
        # Before Linux 5.11, maps and programs count as locked memory, even for root. 64 KiB is too little.
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_MEMLOCK, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
        with ExitStack() as opened:
            try:
                self._entries = bpf(_MAP_CREATE, "<4I", _MAP_HASH, 4, programs.ENTRY.size, _MAX_PROCESSES)
                opened.callback(os.close, self._entries)
                self._attach(opened, *_task_offsets(roots))
            except PermissionError as error:
                raise UnavailableError(
                    "not allowed to use BPF: run the agent as root, and before Linux 5.11 also with "
                    "unlimited locked memory"
                ) from error
            except OSError as error:
                raise UnavailableError(f"no raw tracepoints ({error.strerror}): use Linux 4.17+") from error
            self._opened = opened.pop_all()

    def _attach(self, opened: ExitStack, tgid_at: int, exit_code_at: int) -> None:
        for helper in programs.READ_HELPERS:
            try:
                for name, code in (
                    (b"sched_process_exit", programs.on_exit(self._entries, helper, tgid_at, exit_code_at)),
                    (b"signal_generate", programs.on_signal(self._entries, helper, tgid_at)),
                    (b"signal_generate", programs.on_kill(self._entries, helper, tgid_at)),
                ):
                    opened.callback(os.close, _run_at(name, code))
            except OSError as error:
                # The kernel refuses a helper that it does not know with EINVAL.
                if error.errno != errno.EINVAL or helper == programs.READ_HELPERS[-1]:
                    raise
            else:
                return

    def watch(self, processes: set[Watched]) -> None:
        """Watch exactly these processes from now on."""
        for process in self._watched - processes:
            self._entry(_MAP_DELETE, process)
        for process in processes - self._watched:
            self._entry(_MAP_UPDATE, process)
        self._watched = processes

    def read(self, process: Watched) -> tuple[Ended | None, int | None]:
        """Return the exit of a process, or of one of its threads if the code is 0, and its stop signal."""
        exit_ns, signal_ns, code, by_kernel = programs.ENTRY.unpack(self._entry(_MAP_LOOKUP, process))
        ended = Ended(exit_ns + self._offset_ns, 0, code, bool(by_kernel)) if exit_ns else None
        return ended, signal_ns + self._offset_ns if signal_ns else None

    def _entry(self, command: int, process: Watched) -> bytes:
        key, value = ctypes.c_uint32(process.pid), ctypes.create_string_buffer(programs.ENTRY.size)
        value_at = 0 if command == _MAP_DELETE else ctypes.addressof(value)
        try:
            bpf(command, "<I4x3Q", self._entries, ctypes.addressof(key), value_at, 0)
        except OSError as error:
            # The map is full, or a process that had the same PID took the entry with it.
            if error.errno not in (errno.E2BIG, errno.ENOENT):
                raise
        return value.raw

    def close(self) -> None:
        self._opened.close()


def _task_offsets(roots: Roots) -> tuple[int, ...]:
    path = roots.sys / "kernel/btf/vmlinux"
    try:
        return _field_offsets(path, "task_struct", ("tgid", "exit_code"))
    except (OSError, ValueError) as error:
        raise UnavailableError(f"cannot use {path}: use a kernel with CONFIG_DEBUG_INFO_BTF") from error


def _run_at(tracepoint: bytes, instructions: bytes) -> int:
    """Run a program at a tracepoint until the returned descriptor is closed."""
    # The kernel lets only a program that declares a GPL-compatible licence read its memory.
    buffers = [ctypes.create_string_buffer(each) for each in (instructions, b"Dual BSD/GPL", tracepoint)]
    code, licence, name = map(ctypes.addressof, buffers)
    count = len(instructions) // 8
    program = bpf(_PROG_LOAD, "<2I2Q", _PROG_RAW_TRACEPOINT, count, code, licence)
    try:
        return bpf(_RAW_TRACEPOINT_OPEN, "<QI", name, program)
    finally:
        os.close(program)
