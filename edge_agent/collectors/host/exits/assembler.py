"""The few BPF instructions that `programs` uses. The numbers are from linux/bpf.h."""

import struct
from typing import NamedTuple

# A call takes its arguments in R1 to R3, returns in R0, and keeps only R6, R7 and STACK.
R0, R1, R2, R3, R6, R7, STACK = 0, 1, 2, 3, 6, 7, 10
_MAP_DESCRIPTOR = 1


class Instruction(NamedTuple):
    opcode: int
    target: int = 0
    source: int = 0
    # None in a jump to the end of the program, whose distance `assemble` fills in.
    offset: int | None = 0
    number: int = 0


def copy(target: int, source: int) -> Instruction:
    return Instruction(0xBF, target, source)


def set_number(target: int, number: int) -> Instruction:
    return Instruction(0xB7, target, number=number)


def set_map(target: int, descriptor: int) -> list[Instruction]:
    """This instruction takes two places."""
    return [Instruction(0x18, target, _MAP_DESCRIPTOR, number=descriptor), Instruction(0)]


def set_address(target: int, base: int, offset: int) -> list[Instruction]:
    return [copy(target, base), Instruction(0x07, target, number=offset)]


def subtract(target: int, source: int) -> Instruction:
    return Instruction(0x1F, target, source)


def shift_right(target: int, source: int) -> Instruction:
    return Instruction(0x7F, target, source)


def keep_bits(target: int, mask: int) -> Instruction:
    return Instruction(0x57, target, number=mask)


def load_32(target: int, base: int, offset: int) -> Instruction:
    return Instruction(0x61, target, base, offset)


def load_64(target: int, base: int, offset: int) -> Instruction:
    return Instruction(0x79, target, base, offset)


def store_32(base: int, offset: int, source: int) -> Instruction:
    return Instruction(0x63, base, source, offset)


def store_64(base: int, offset: int, source: int) -> Instruction:
    return Instruction(0x7B, base, source, offset)


def call(helper: int) -> Instruction:
    return Instruction(0x85, number=helper)


def return_if_equal(register: int, number: int) -> Instruction:
    return Instruction(0x15, register, offset=None, number=number)


def return_unless_equal(register: int, number: int) -> Instruction:
    return Instruction(0x55, register, offset=None, number=number)


def return_if_above(register: int, number: int) -> Instruction:
    return Instruction(0x25, register, offset=None, number=number)


def assemble(*body: Instruction) -> bytes:
    """Return the program's code, with "return 0" at its end."""
    code = b""
    for at, each in enumerate([*body, set_number(R0, 0), Instruction(0x95)]):
        offset = len(body) - at - 1 if each.offset is None else each.offset
        code += struct.pack("<BBhi", each.opcode, each.source << 4 | each.target, offset, each.number)
    return code
