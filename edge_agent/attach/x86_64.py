"""Signal frames on x86-64, as the kernel's `asm/sigcontext.h` and `asm/ucontext.h` define them."""

import struct

from edge_agent.attach.injection import KEEP_ALTERNATE_STACK, WORD, SignalFrame
from edge_agent.attach.ptrace import GENERAL_REGISTERS, Tracee

# `struct user_regs_struct`, and the start of `struct sigcontext`.
_REGISTERS = (
    *("r15", "r14", "r13", "r12", "rbp", "rbx", "r11", "r10", "r9", "r8", "rax", "rcx", "rdx", "rsi", "rdi"),
    *("orig_rax", "rip", "cs", "eflags", "rsp", "ss", "fs_base", "gs_base", "ds", "es", "fs", "gs"),
)
_SAVED = (
    *("r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15"),
    *("rdi", "rsi", "rbp", "rbx", "rdx", "rax", "rcx", "rsp", "rip", "eflags"),
)
_ARGUMENTS = ("rdi", "rsi", "rdx", "rcx", "r8", "r9")
# The return address; `uc_flags`; the alternate stack's flags; `sigcontext`; the signal mask; `siginfo`.
_FRAME = struct.Struct("<Q Q 8x 8xi12x 18Q H4xH 32x Q 64x Q 128x")

_MMAP = 9
_SYSCALL_BYTES = 2
# ERESTARTSYS, ERESTARTNOINTR, ERESTARTNOHAND and ERESTART_RESTARTBLOCK.
_RESTARTS = {WORD - number for number in (512, 513, 514, 516)}
_RED_ZONE_BYTES = 128
_DIRECTION_FLAG = 1 << 10
# UC_FP_XSTATE, UC_SIGCONTEXT_SS and UC_STRICT_RESTORE_SS.
_CONTEXT_FLAGS = 7

_XSTATE = 0x202  # NT_X86_XSTATE
_SOFTWARE_BYTES_AT, _FEATURES_IN_USE_AT = 464, 512
_MAGIC1, _MAGIC2 = 0x46505853, struct.pack("<I", 0x46505845)
_TILE_DATA, _TILE_DATA_BYTES = 1 << 18, 8192


class X86Frame(SignalFrame):
    # mov $15, %rax; syscall. And the same with %eax.
    SIGRETURN = (bytes.fromhex("48c7c00f0000000f05"), bytes.fromhex("b80f0000000f05"))

    def __init__(self, tracee: Tracee, sigreturn: int) -> None:
        self._registers = _read(tracee)
        saved = self._registers.copy()
        self.in_syscall = saved["orig_rax"] != WORD - 1
        self.is_complete = True
        # The kernel would have restarted the interrupted system call, but `rt_sigreturn` does not.
        if self.in_syscall and saved["rax"] in _RESTARTS:
            saved["rax"] = saved["orig_rax"]
            saved["rip"] -= _SYSCALL_BYTES
        vectors = _vector_state(tracee.registers(_XSTATE))
        vectors_at = (saved["rsp"] - _RED_ZONE_BYTES - len(vectors)) & -64
        # Align the stack as after a call instruction: eight bytes below a multiple of 16.
        self.address = ((vectors_at - _FRAME.size) & -16) - 8
        context = _FRAME.pack(
            *(sigreturn, _CONTEXT_FLAGS, KEEP_ALTERNATE_STACK),
            *(saved[name] for name in (*_SAVED, "cs", "ss")),
            *(vectors_at, tracee.signal_mask()),
        )
        self.data = context.ljust(vectors_at - self.address, b"\0") + vectors

    def calling(self, function: int, *arguments: int) -> bytes:
        registers = self._registers | dict(zip(_ARGUMENTS, arguments, strict=False))
        registers |= {"rip": function, "rsp": self.address, "rax": 0, "orig_rax": -1}
        registers["eflags"] &= ~_DIRECTION_FLAG
        return struct.pack(f"<{len(_REGISTERS)}Q", *(registers[name] % WORD for name in _REGISTERS))

    def mmap_result(self, tracee: Tracee, length: int) -> int | None:
        registers = _read(tracee)
        return registers["rax"] if (registers["orig_rax"], registers["rsi"]) == (_MMAP, length) else None


def _read(tracee: Tracee) -> dict[str, int]:
    return dict(zip(_REGISTERS, memoryview(tracee.registers(GENERAL_REGISTERS)).cast("Q"), strict=True))


def _vector_state(xstate: bytes) -> bytes:
    """Turn ptrace's XSAVE image into a signal frame's. Without the markers only SSE would be restored."""
    state = bytearray(xstate + _MAGIC2)
    (features,) = struct.unpack_from("<Q", state, _SOFTWARE_BYTES_AT)
    (in_use,) = struct.unpack_from("<Q", state, _FEATURES_IN_USE_AT)
    size = len(xstate)
    # A thread's frames have room for AMX tiles only once it has used them. Some kernels look for the end
    # marker at the stated size and others at the thread's own size, so write the marker in both places.
    if features & _TILE_DATA and not in_use & _TILE_DATA:
        size -= _TILE_DATA_BYTES
        state[size : size + len(_MAGIC2)] = _MAGIC2
    struct.pack_into("<IIQI28x", state, _SOFTWARE_BYTES_AT, _MAGIC1, size + len(_MAGIC2), features, size)
    return bytes(state)
