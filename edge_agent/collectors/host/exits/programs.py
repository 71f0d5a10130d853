"""The BPF programs. They are short enough to be written as instructions, so they need no compiler.

Each looks the process up in a map that holds only the watched PIDs, and does nothing for any other.
"""

import signal
import struct

from edge_agent.collectors.host.exits.process_status import STOP_SIGNALS

# A map entry: when the process exited, when it got a stop signal, its exit code, and if the kernel killed it.
ENTRY = struct.Struct("=QQII")
_EXIT_NS, _SIGNAL_NS, _CODE, _BY_KERNEL = 0, 8, 16, 20
# In place of a `siginfo`, the kernel's own signals have 1, or 2 before Linux 4.20. A user's may have 0.
_LAST_KERNEL_INFO = 2
# Signals within 2**33 ns, about 9 s, are one request to stop: a launcher passes on the one that it got.
_ONE_REQUEST_BITS = 33

# From linux/bpf.h: the opcodes, the helpers, and the register that points to the stack.
_MOVE, _MOVE_NUMBER, _ADD_NUMBER, _SUBTRACT, _AND_NUMBER = 0xBF, 0xB7, 0x07, 0x1F, 0x57
_SHIFT_RIGHT, _SHIFT_RIGHT_NUMBER = 0x7F, 0x77
_LOAD_32, _LOAD_64, _STORE_32, _STORE_64, _LOAD_WIDE = 0x61, 0x79, 0x63, 0x7B, 0x18
_IF_EQUAL, _IF_NOT_EQUAL, _IF_ABOVE, _CALL, _RETURN = 0x15, 0x55, 0x25, 0x85, 0x95
_MAP_LOOKUP, _MONOTONIC_NS = 1, 5
_STACK = 10
# `bpf_probe_read_kernel` came with Linux 5.5. `bpf_probe_read` did its work before.
READ_HELPERS = (113, 4)

# The opcode, the target register, the source register, an offset, and a number.
_Instruction = tuple[int, int, int, int, int]


def on_exit(entries: int, read_helper: int, tgid_at: int, exit_code_at: int) -> bytes:
    """For `sched_process_exit(task)`, which runs for each thread, before the last closes the sockets.

    It keeps the time and code of the first thread whose code is not 0, or else of the last thread.
    """
    return _assemble(
        (_LOAD_64, 6, 1, 0, 0),
        *_find_entry(entries, read_helper, tgid_at),
        (_LOAD_32, 1, 7, _CODE, 0),
        (_IF_NOT_EQUAL, 1, 0, 0, 0),
        (_CALL, 0, 0, 0, _MONOTONIC_NS),
        (_STORE_64, 7, 0, _EXIT_NS, 0),
        *_read_task(read_helper, exit_code_at),
        (_LOAD_32, 1, _STACK, -4, 0),
        (_IF_EQUAL, 1, 0, 0, 0),
        (_STORE_32, 7, 1, _CODE, 0),
    )


def on_signal(entries: int, read_helper: int, tgid_at: int) -> bytes:
    """For `signal_generate(signal, info, task)`, which runs even if the process ignores the signal."""
    return _assemble(
        (_LOAD_64, 6, 1, 16, 0),
        (_LOAD_64, 2, 1, 0, 0),
        (_IF_ABOVE, 2, 0, 0, max(STOP_SIGNALS)),
        (_MOVE_NUMBER, 1, 0, 0, sum(1 << number for number in STOP_SIGNALS)),
        (_SHIFT_RIGHT, 1, 2, 0, 0),
        (_AND_NUMBER, 1, 0, 0, 1),
        (_IF_EQUAL, 1, 0, 0, 0),
        *_find_entry(entries, read_helper, tgid_at),
        (_CALL, 0, 0, 0, _MONOTONIC_NS),
        (_MOVE, 1, 0, 0, 0),
        (_LOAD_64, 2, 7, _SIGNAL_NS, 0),
        (_SUBTRACT, 1, 2, 0, 0),
        (_SHIFT_RIGHT_NUMBER, 1, 0, 0, _ONE_REQUEST_BITS),
        (_IF_EQUAL, 1, 0, 0, 0),
        (_STORE_64, 7, 0, _SIGNAL_NS, 0),
    )


def on_kill(entries: int, read_helper: int, tgid_at: int) -> bytes:
    """For `signal_generate` too. The kernel sends SIGKILL when memory runs out, or a container is stopped."""
    return _assemble(
        (_LOAD_64, 2, 1, 0, 0),
        (_IF_NOT_EQUAL, 2, 0, 0, signal.SIGKILL),
        (_LOAD_64, 2, 1, 8, 0),
        (_IF_EQUAL, 2, 0, 0, 0),
        (_IF_ABOVE, 2, 0, 0, _LAST_KERNEL_INFO),
        (_LOAD_64, 6, 1, 16, 0),
        *_find_entry(entries, read_helper, tgid_at),
        # A process that is already dying may be killed again, when its launcher ends.
        (_LOAD_32, 1, 7, _CODE, 0),
        (_IF_NOT_EQUAL, 1, 0, 0, 0),
        (_MOVE_NUMBER, 1, 0, 0, 1),
        (_STORE_32, 7, 1, _BY_KERNEL, 0),
    )


def _read_task(read_helper: int, offset: int) -> list[_Instruction]:
    """Copy four bytes of the task in register 6 to the top of the stack."""
    return [
        (_MOVE, 1, _STACK, 0, 0),
        (_ADD_NUMBER, 1, 0, 0, -4),
        (_MOVE_NUMBER, 2, 0, 0, 4),
        (_MOVE, 3, 6, 0, 0),
        (_ADD_NUMBER, 3, 0, 0, offset),
        (_CALL, 0, 0, 0, read_helper),
    ]


def _find_entry(entries: int, read_helper: int, tgid_at: int) -> list[_Instruction]:
    """Point register 7 at the entry of the task's process, or return if it has none."""
    return [
        *_read_task(read_helper, tgid_at),
        # The source 1 says that the number is a map's descriptor. This instruction takes two places.
        (_LOAD_WIDE, 1, 1, 0, entries),
        (0, 0, 0, 0, 0),
        (_MOVE, 2, _STACK, 0, 0),
        (_ADD_NUMBER, 2, 0, 0, -4),
        (_CALL, 0, 0, 0, _MAP_LOOKUP),
        (_IF_EQUAL, 0, 0, 0, 0),
        (_MOVE, 7, 0, 0, 0),
    ]


def _assemble(*body: _Instruction) -> bytes:
    """Add "return 0" at the end, and make every condition jump there."""
    code = b""
    for at, (opcode, target, source, offset, number) in enumerate(
        [*body, (_MOVE_NUMBER, 0, 0, 0, 0), (_RETURN, 0, 0, 0, 0)]
    ):
        jumps = opcode in (_IF_EQUAL, _IF_NOT_EQUAL, _IF_ABOVE)
        code += struct.pack(
            "<BBhi", opcode, source << 4 | target, len(body) - at - 1 if jumps else offset, number
        )
    return code
