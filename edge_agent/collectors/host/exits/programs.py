"""The BPF programs. They are instructions and not C, so that a node needs no compiler to report crashes.

Each looks the process up in a map that holds only the watched PIDs, and does nothing for any other.
"""

import signal
import struct

from edge_agent.collectors.host.exits import assembler as asm
from edge_agent.collectors.host.exits.assembler import R0, R1, R2, R3, R6, R7, STACK, Instruction
from edge_agent.collectors.host.exits.process_status import STOP_SIGNALS

# A map entry: when the process exited, when it got a stop signal, its exit code, and if the kernel killed it.
ENTRY = struct.Struct("=QQII")
_EXIT_NS, _SIGNAL_NS, _CODE, _BY_KERNEL = 0, 8, 16, 20
# In place of a `siginfo`, the kernel's own signals have 1, or 2 before Linux 4.20. A user's may have 0.
_LAST_KERNEL_INFO = 2
# Signals within 2**33 ns, about 9 s, are one request to stop: a launcher passes on the one that it got.
_ONE_REQUEST_BITS = 33

# The numbers of helpers. `bpf_probe_read_kernel` came with Linux 5.5. `bpf_probe_read` did its work before.
_MAP_LOOKUP, _MONOTONIC_NS = 1, 5
READ_HELPERS = (113, 4)

# A program starts with R1 pointing at the tracepoint's arguments, which take eight bytes each.
_ARGUMENTS, _FIRST, _SECOND, _THIRD = R1, 0, 8, 16
_TASK, _ENTRY = R6, R7
# The place on the stack for a field of the task.
_FIELD = -4


def on_exit(entries: int, read_helper: int, tgid_at: int, exit_code_at: int) -> bytes:
    """For `sched_process_exit(task)`, which runs for each thread, before the last closes the sockets.

    It keeps the time and code of the first thread whose code is not 0, or else of the last thread.
    """
    return asm.assemble(
        asm.load_64(_TASK, _ARGUMENTS, _FIRST),
        *_find_entry(entries, read_helper, tgid_at),
        *_return_if_code_is_known(),
        asm.call(_MONOTONIC_NS),
        asm.store_64(_ENTRY, _EXIT_NS, R0),
        *_read_field(read_helper, exit_code_at),
        asm.load_32(R1, STACK, _FIELD),
        # Another thread may have stored its code meanwhile.
        asm.return_if_equal(R1, 0),
        asm.store_32(_ENTRY, _CODE, R1),
    )


def on_signal(entries: int, read_helper: int, tgid_at: int) -> bytes:
    """For `signal_generate(signal, info, task)`, which runs even if the process ignores the signal."""
    return asm.assemble(
        asm.load_64(_TASK, _ARGUMENTS, _THIRD),
        # Return unless it is a stop signal.
        asm.load_64(R2, _ARGUMENTS, _FIRST),
        asm.return_if_above(R2, max(STOP_SIGNALS)),
        asm.set_number(R1, sum(1 << number for number in STOP_SIGNALS)),
        asm.shift_right(R1, R2),
        asm.keep_bits(R1, 1),
        asm.return_if_equal(R1, 0),
        *_find_entry(entries, read_helper, tgid_at),
        # Store the time, unless the last one is recent.
        asm.call(_MONOTONIC_NS),
        asm.copy(R1, R0),
        asm.load_64(R2, _ENTRY, _SIGNAL_NS),
        asm.subtract(R1, R2),
        asm.set_number(R2, _ONE_REQUEST_BITS),
        asm.shift_right(R1, R2),
        asm.return_if_equal(R1, 0),
        asm.store_64(_ENTRY, _SIGNAL_NS, R0),
    )


def on_kill(entries: int, read_helper: int, tgid_at: int) -> bytes:
    """For `signal_generate` too. The kernel sends SIGKILL when memory runs out, or a container is stopped."""
    return asm.assemble(
        asm.load_64(R2, _ARGUMENTS, _FIRST),
        asm.return_unless_equal(R2, signal.SIGKILL),
        asm.load_64(R2, _ARGUMENTS, _SECOND),
        asm.return_if_equal(R2, 0),
        asm.return_if_above(R2, _LAST_KERNEL_INFO),
        asm.load_64(_TASK, _ARGUMENTS, _THIRD),
        *_find_entry(entries, read_helper, tgid_at),
        # A process that is already dying may be killed again, when its launcher ends.
        *_return_if_code_is_known(),
        asm.set_number(R1, 1),
        asm.store_32(_ENTRY, _BY_KERNEL, R1),
    )


def _read_field(read_helper: int, offset: int) -> list[Instruction]:
    """Copy four bytes of `_TASK` to `_FIELD`."""
    return [
        *asm.set_address(R1, STACK, _FIELD),
        asm.set_number(R2, 4),
        *asm.set_address(R3, _TASK, offset),
        asm.call(read_helper),
    ]


def _find_entry(entries: int, read_helper: int, tgid_at: int) -> list[Instruction]:
    """Point `_ENTRY` at the entry of the task's process, or return if it has none."""
    return [
        *_read_field(read_helper, tgid_at),
        *asm.set_map(R1, entries),
        *asm.set_address(R2, STACK, _FIELD),
        asm.call(_MAP_LOOKUP),
        asm.return_if_equal(R0, 0),
        asm.copy(_ENTRY, R0),
    ]


def _return_if_code_is_known() -> list[Instruction]:
    return [asm.load_32(R1, _ENTRY, _CODE), asm.return_unless_equal(R1, 0)]
