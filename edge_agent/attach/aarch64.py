"""Signal frames on aarch64, as the kernel's `asm/sigcontext.h` and `asm/ucontext.h` define them."""

import struct
from contextlib import suppress

from edge_agent.attach.injection import KEEP_ALTERNATE_STACK, WORD, SignalFrame
from edge_agent.attach.ptrace import GENERAL_REGISTERS, Tracee

# `struct user_pt_regs`: x0 to x30, then these.
_REGISTERS = struct.Struct("<34Q")
_SYSCALL_NUMBER, _LINK, _SP, _PC, _PSTATE = 8, 30, 31, 32, 33
# `siginfo`; the alternate stack's flags; the signal mask; the registers; then the FPSIMD record.
_FRAME = struct.Struct("<128x 16x 8xi12x Q120x 8x 8x272s8x II 8s512s")
# The size includes the rest of the 4096 bytes for records, whose zeros end the list of records.
_FRAME_BYTES = 4688
_FPSIMD_MAGIC, _FPSIMD_BYTES = 0x46508001, 528

_MMAP = 222
_BRANCH_TYPE = 3 << 10

_FPSIMD, _SVE, _STREAMING_SVE, _GUARDED_STACK = 2, 0x405, 0x40B, 0x410
# In the last three register sets, the offset of the byte whose lowest bit says that the set is in use.
_SVE_FLAGS_AT, _GUARDED_STACK_FLAGS_AT = 12, 0


class ArmFrame(SignalFrame):
    """On aarch64, the kernel has already rewound an interrupted system call when the thread stops."""

    # mov x8, #139; svc #0
    SIGRETURN = (struct.pack("<II", 0xD2801168, 0xD4000001),)

    def __init__(self, tracee: Tracee, sigreturn: int) -> None:
        general, vectors = tracee.registers(GENERAL_REGISTERS), tracee.registers(_FPSIMD)
        self._registers = _REGISTERS.unpack(general)
        self._sigreturn = sigreturn
        # The kernel clears the system call number before the thread stops, so assume that it is in none.
        self.in_syscall = False
        self.is_complete = not (
            _in_use(tracee, _SVE, _SVE_FLAGS_AT)
            or _in_use(tracee, _STREAMING_SVE, _SVE_FLAGS_AT)
            or _in_use(tracee, _GUARDED_STACK, _GUARDED_STACK_FLAGS_AT)
        )
        self.address = (self._registers[_SP] - _FRAME_BYTES) & -16
        # The record has the status and control words first, and ptrace has them last.
        record = (_FPSIMD_MAGIC, _FPSIMD_BYTES, vectors[512:520], vectors[:512])
        frame = _FRAME.pack(KEEP_ALTERNATE_STACK, tracee.signal_mask(), general, *record)
        self.data = frame.ljust(_FRAME_BYTES, b"\0")

    def calling(self, function: int, *arguments: int) -> bytes:
        registers = [*(argument % WORD for argument in arguments), *self._registers[len(arguments) :]]
        registers[_LINK], registers[_SP], registers[_PC] = self._sigreturn, self.address, function
        registers[_PSTATE] &= ~_BRANCH_TYPE
        return _REGISTERS.pack(*registers)

    def mmap_result(self, tracee: Tracee, length: int) -> int | None:
        registers = _REGISTERS.unpack(tracee.registers(GENERAL_REGISTERS))
        return registers[0] if (registers[_SYSCALL_NUMBER], registers[1]) == (_MMAP, length) else None


def _in_use(tracee: Tracee, kind: int, flags_at: int) -> bool:
    # A processor without the feature has no such register set.
    with suppress(OSError):
        return bool(tracee.registers(kind)[flags_at] & 1)
    return False
