"""The few ptrace requests that attaching needs."""

import ctypes
import os
import signal
import time
from typing import NamedTuple

GENERAL_REGISTERS = 1  # NT_PRSTATUS

_CONT, _DETACH, _SYSCALL = 7, 17, 24
_GETREGSET, _SETREGSET, _SEIZE, _INTERRUPT, _GETSIGMASK = 0x4204, 0x4205, 0x4206, 0x4207, 0x420A
# With this option, a stop at a system call is not a SIGTRAP, which would kill the thread if its tracer died.
_TRACESYSGOOD = 1
_SYSCALL_STOP = signal.SIGTRAP | 0x80
# Room for the largest register set: SVE at its longest, or x86 with AMX.
_MAX_REGISTER_BYTES = 1 << 15
# A thread stops within microseconds, unless it is stuck in the kernel or its cgroup is frozen.
_STOP_TIMEOUT_S = 10

_libc = ctypes.CDLL(None, use_errno=True)
_libc.ptrace.argtypes = (ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)
_libc.ptrace.restype = ctypes.c_long


class Stop(NamedTuple):
    """Why a thread stopped. `signal` was about to be delivered to the thread, and must be passed on."""

    at_syscall: bool
    signal: int


class Tracee:
    """One traced thread. Only the thread that created this object may use it, and its exit ends tracing."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._request(_SEIZE, 0, _TRACESYSGOOD)

    def interrupt(self) -> Stop:
        self._request(_INTERRUPT, 0, 0)
        return self._wait()

    def resume(self, stop: Stop) -> None:
        """Let the thread run freely, still traced."""
        self._request(_CONT, 0, stop.signal)

    def run_to_syscall(self, stop: Stop) -> Stop:
        """Let the thread run until it enters or leaves a system call, or gets a signal."""
        self._request(_SYSCALL, 0, stop.signal)
        return self._wait()

    def detach(self, stop: Stop) -> None:
        self._request(_DETACH, 0, stop.signal)

    def registers(self, kind: int) -> bytes:
        """Return one of the thread's register sets."""
        buffer = ctypes.create_string_buffer(_MAX_REGISTER_BYTES)
        vector = (ctypes.c_size_t * 2)(ctypes.addressof(buffer), len(buffer))
        self._request(_GETREGSET, kind, ctypes.addressof(vector))
        return buffer.raw[: vector[1]]

    def set_registers(self, values: bytes) -> None:
        """Replace all general registers in one atomic step."""
        buffer = ctypes.create_string_buffer(values, len(values))
        vector = (ctypes.c_size_t * 2)(ctypes.addressof(buffer), len(buffer))
        self._request(_SETREGSET, GENERAL_REGISTERS, ctypes.addressof(vector))

    def signal_mask(self) -> int:
        mask = ctypes.c_uint64()
        self._request(_GETSIGMASK, ctypes.sizeof(mask), ctypes.addressof(mask))
        return mask.value

    def _request(self, request: int, address: int, data: int) -> None:
        if _libc.ptrace(request, self._pid, address, data) == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def _wait(self) -> Stop:
        started = time.monotonic()
        # WNOWAIT leaves a signal with the thread, so that it is still delivered if this process dies now.
        while not (
            event := os.waitid(os.P_PID, self._pid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT)
        ):
            waited_s = time.monotonic() - started
            if waited_s > _STOP_TIMEOUT_S:
                raise TimeoutError(0, "its main thread is frozen, or stuck in the kernel")
            time.sleep(waited_s / 8)
        if event.si_code not in (os.CLD_TRAPPED, os.CLD_STOPPED):
            raise ProcessLookupError
        at_syscall, is_event = event.si_status == _SYSCALL_STOP, event.si_status > 0xFF
        return Stop(at_syscall, 0 if at_syscall or is_event else event.si_status)
