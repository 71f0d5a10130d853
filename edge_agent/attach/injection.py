"""Makes a process's main thread queue a Python call. The process survives if we are killed at any moment.

We write a signal frame with the thread's whole state below its stack pointer. Each function that we make the
thread call returns into `rt_sigreturn`, and the kernel restores the thread from that frame. No code is
patched and no breakpoint is set, so the thread never depends on its tracer. Before the registers are
replaced, nothing has changed. Afterwards, the thread restores itself.
"""

import mmap
import time
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar, Protocol

from edge_agent.attach import payload
from edge_agent.attach.ptrace import Stop, Tracee
from edge_agent.attach.target import Interpreter, Target
from rankwatch.errors import RankwatchError

# Prefer to stop the thread in a system call, where it holds no lock that `Py_AddPendingCall` takes. After
# this many tries, accept a stop anywhere. By then, any earlier pending call has released that lock.
_TRIES_FOR_SYSCALL = 10
_TRIES = 200
_RETRY_S = 0.001
_MAX_ERRNO = 4095
WORD = 1 << 64
# Invalid flags for a frame's alternate signal stack. The kernel then keeps the stack that the thread has.
KEEP_ALTERNATE_STACK = 3
# Room for the digits of an address and a length.
_SPARE_BYTES = 64


class SignalFrame(Protocol):
    """A stopped thread's state as a signal frame, for one CPU architecture.

    `inject` builds a frame each time it stops the thread, and calls the methods on the tracing thread while
    the target is stopped. They only read the target's registers, and must not block.
    """

    # Instructions that make the system call `rt_sigreturn`.
    SIGRETURN: ClassVar[tuple[bytes, ...]]

    # The address to write the frame to, and the frame's bytes.
    address: int
    data: bytes
    in_syscall: bool
    # False while the thread has state that the frame does not hold.
    is_complete: bool

    def __init__(self, tracee: Tracee, sigreturn: int) -> None: ...

    def calling(self, function: int, *arguments: int) -> bytes:
        """Return the registers with which the thread calls a function and then restores itself."""

    def mmap_result(self, tracee: Tracee, length: int) -> int | None:
        """If the thread is at an `mmap` system call of this length, return the result register."""


def inject(target: Target, interpreter: Interpreter, machine: type[SignalFrame], call: str) -> None:
    """Queue a call from `payload` in the target. The main thread makes the call when it next runs Python."""
    sigreturn = target.find_code(machine.SIGRETURN)
    if sigreturn is None or target.has_shadow_stack():
        raise _unsuitable(target)
    # Trace from a new thread. When that thread ends, the kernel detaches even if the target never stopped.
    with target.translate_errors(), ThreadPoolExecutor(1) as tracer:
        tracer.submit(_trace, target, interpreter, machine, sigreturn, call).result()


def _trace(
    target: Target, interpreter: Interpreter, machine: type[SignalFrame], sigreturn: int, call: str
) -> None:
    length = len(payload.from_memory(call, 0, 0)) + _SPARE_BYTES
    stack = next((mapping for mapping in target.mappings() if mapping.path == "[stack]"), None)
    tracee = Tracee(target.pid)
    for attempt in range(_TRIES):
        stop = tracee.interrupt()
        frame = machine(tracee, sigreturn)
        # Write the frame only on the main stack. A signal stack or a coroutine's stack may have no room.
        has_room = stack is not None and stack.start < frame.address < stack.end
        is_safe_moment = frame.in_syscall or attempt >= _TRIES_FOR_SYSCALL
        if not stop.signal and has_room and frame.is_complete and is_safe_moment:
            break
        tracee.resume(stop)
        time.sleep(_RETRY_S)
    else:
        raise _unsuitable(target)

    target.write(frame.address, frame.data)
    protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    tracee.set_registers(frame.calling(interpreter.mmap, 0, length, protection, flags, -1, 0))
    stop, _ = _run_to_mmap(tracee, frame, stop, length)
    stop, address = _run_to_mmap(tracee, frame, stop, length)
    if address >= WORD - _MAX_ERRNO:
        raise RankwatchError(f"PID {target.pid} has no memory left for the probe.")
    target.write(address, payload.from_memory(call, address, length))
    tracee.set_registers(frame.calling(interpreter.add_pending_call, interpreter.run_string, address))
    tracee.detach(stop)


def _run_to_mmap(tracee: Tracee, frame: SignalFrame, stop: Stop, length: int) -> tuple[Stop, int]:
    # A signal handler may run first, and make system calls of its own.
    for _ in range(_TRIES):
        stop = tracee.run_to_syscall(stop)
        if stop.at_syscall and (result := frame.mmap_result(tracee, length)) is not None:
            return stop, result
    raise TimeoutError(0, "its main thread is busy with signals")


def _unsuitable(target: Target) -> RankwatchError:
    return RankwatchError(
        f"The main thread of PID {target.pid} cannot be used safely, because of its C library, stack or "
        "vector state: start the job with `rankwatch run -- COMMAND`."
    )
