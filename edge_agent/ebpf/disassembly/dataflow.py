"""Data-flow analysis of a function's machine code, to learn which members of its arguments it touches.

It knows moves, additions, loads and stores, and what is kept on the stack. Any other instruction makes what
it writes unknown, so code that it does not understand gives no answer rather than a wrong one.
"""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import capstone
from capstone import arm64, x86

# Paths that join may carry different values. This many are followed past any one instruction.
_MAX_VISITS = 8
# Arguments that do not fit in registers are passed on the stack.
_MAX_ARGUMENTS = 12


class Value(NamedTuple):
    """An offset from an origin: an argument's number, an address's contents, or a name such as "stack"."""

    origin: "int | Value | str"
    offset: int = 0

    def plus(self, other: "Value", scale: int = 1) -> "Value":
        """Return this plus a multiple of the other."""
        origin = self.origin if other.origin == "zero" else "unknown"
        return Value(origin, self.offset + other.offset * scale)


_UNKNOWN = Value("unknown")
_STACK = Value("stack")
_FIRST_ARGUMENT = Value(0)


def _constant(number: int) -> Value:
    return Value("zero", number)


def only(offsets: Iterable[int]) -> int:
    """Return the one offset, or zero if there is none or the paths disagree."""
    distinct = set(offsets)
    return max(distinct.pop(), 0) if len(distinct) == 1 else 0


def members(values: Iterable[Value], owner: Value = _FIRST_ARGUMENT) -> set[int]:
    """Return the offsets of the members of an object that the values were read from."""
    return {
        origin.offset
        for origin, added in values
        if isinstance(origin, Value) and origin.origin == owner.origin and not added
    }


@dataclass
class Facts:
    """What a function does on any of its paths."""

    returned: set[Value] = field(default_factory=set)
    loaded: set[Value] = field(default_factory=set)
    # Pairs of address and value.
    stored: set[tuple[Value, Value]] = field(default_factory=set)
    # Addresses that it updates atomically.
    atomic: set[Value] = field(default_factory=set)
    # The first two arguments of the calls that it makes, each with its position.
    passed: set[tuple[int, Value]] = field(default_factory=set)
    # The x86 `push` instructions at which the function's first two arguments are still in their registers.
    early_pushes: set[int] = field(default_factory=set)


@dataclass
class _Machine(ABC):
    """The registers on one path, and the stack's slots by their offset from the first stack pointer."""

    decoder: ClassVar[tuple[int, int]]
    arguments: ClassVar[tuple[str, ...]]
    first_stack_argument: ClassVar[int]
    result: ClassVar[str]
    kept_by_calls: ClassVar[frozenset[str]]

    facts: Facts
    registers: dict[str | int, Value]

    @staticmethod
    @abstractmethod
    def canonical_name(name: str) -> str:
        """Return one name for all widths of a register."""

    @abstractmethod
    def effect(self, instruction: Any) -> dict[int, Value]:
        """Record the instruction's facts, and return the known values of the registers that it writes."""

    @abstractmethod
    def successors(self, instruction: Any) -> list[int]:
        """Return where control may go next."""

    def read(self, instruction: Any, register: int) -> Value:
        if not register:
            return _constant(0)
        return self.registers.get(self.canonical_name(instruction.reg_name(register)), _UNKNOWN)

    def load(self, address: Value) -> Value:
        if address.origin == _STACK.origin:
            return self.registers.get(address.offset, _UNKNOWN)
        self.facts.loaded.add(address)
        return Value(address)

    def store(self, address: Value, value: Value, width: int) -> None:
        if address.origin != _STACK.origin:
            self.facts.stored.add((address, value))
            return
        for offset in range(address.offset, address.offset + width):
            self.registers.pop(offset, None)
        if value != _UNKNOWN:
            self.registers[address.offset] = value

    def first_arguments(self) -> list[Value]:
        return [self.registers.get(name, _UNKNOWN) for name in self.arguments[:2]]

    def step(self, instruction: Any) -> None:
        if instruction.mnemonic in ("ret", "retaa"):
            self.facts.returned.add(self.registers.get(self.result, _UNKNOWN))
        elif instruction.mnemonic in ("call", "bl", "blr"):
            self.facts.passed.update(enumerate(self.first_arguments()))
            self.registers = {
                name: value
                for name, value in self.registers.items()
                if isinstance(name, int) or name in self.kept_by_calls
            }
        else:
            known = self.effect(instruction)
            for register in instruction.regs_access()[1]:
                self.registers.pop(self.canonical_name(instruction.reg_name(register)), None)
            self.registers |= {
                self.canonical_name(instruction.reg_name(reg)): value for reg, value in known.items()
            }


class _X86(_Machine):
    decoder = (capstone.CS_ARCH_X86, capstone.CS_MODE_64)
    arguments = ("di", "si", "d", "c", "8", "9")
    first_stack_argument = 8
    result = "a"
    kept_by_calls = frozenset(("b", "bp", "sp", "12", "13", "14", "15"))

    @staticmethod
    def canonical_name(name: str) -> str:
        match = re.fullmatch(r"[re]?(?:(di|si|bp|sp)l?|([abcd])[xlh]|(\d+)[dwb]?)", name)
        return match[match.lastindex or 0] if match else name

    def _address(self, instruction: Any, operand: Any) -> Value:
        memory = operand.mem
        if memory.base == x86.X86_REG_RIP or memory.segment:
            return _UNKNOWN
        base = self.read(instruction, memory.base).plus(_constant(memory.disp))
        return base.plus(self.read(instruction, memory.index), memory.scale)

    def _value(self, instruction: Any, operand: Any) -> Value:
        if operand.type == x86.X86_OP_MEM:
            return self.load(self._address(instruction, operand))
        if operand.type == x86.X86_OP_IMM:
            return _constant(operand.imm)
        return self.read(instruction, operand.reg)

    def effect(self, instruction: Any) -> dict[int, Value]:
        name, operands = instruction.mnemonic, instruction.operands
        if name.startswith("lock") and operands[0].type == x86.X86_OP_MEM:
            self.facts.atomic.add(self._address(instruction, operands[0]))
        elif name == "push":
            if self.first_arguments() == [Value(0), Value(1)]:
                self.facts.early_pushes.add(instruction.address)
            top = self.read(instruction, x86.X86_REG_RSP).plus(_constant(-8))
            self.store(top, self._value(instruction, operands[0]), 8)
            return {x86.X86_REG_RSP: top}
        elif name == "lea":
            return {operands[0].reg: self._address(instruction, operands[1])}
        elif name in ("mov", "movzx", "movsx", "movsxd", "movq", "movups", "movdqu"):
            return self._write(instruction, self._value(instruction, operands[1]))
        elif name in ("add", "sub"):
            target, other = (self._value(instruction, operand) for operand in operands)
            return self._write(instruction, target.plus(other, 1 if name == "add" else -1))
        elif name in ("cmp", "test"):
            for operand in operands:
                self._value(instruction, operand)
        elif operands and operands[0].type == x86.X86_OP_MEM and name not in ("nop", "jmp"):
            return self._write(instruction, _UNKNOWN)
        return {}

    def _write(self, instruction: Any, value: Value) -> dict[int, Value]:
        target = instruction.operands[0]
        if target.type == x86.X86_OP_REG:
            return {target.reg: value}
        self.store(self._address(instruction, target), value, target.size)
        return {}

    def successors(self, instruction: Any) -> list[int]:
        name = instruction.mnemonic.split()[-1]
        onward = [] if name in ("jmp", "ret", "ud2") else [instruction.address + instruction.size]
        jumps = name.startswith("j") and instruction.operands[0].type == x86.X86_OP_IMM
        return [instruction.operands[0].imm, *onward] if jumps else onward


class _Arm(_Machine):
    decoder = (capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM)
    arguments = tuple(f"x{number}" for number in range(8))
    first_stack_argument = 0
    result = "x0"
    kept_by_calls = frozenset(("sp", "fp", *(f"x{number}" for number in range(19, 30))))

    @staticmethod
    def canonical_name(name: str) -> str:
        return re.sub(r"^w", "x", name)

    def _value(self, instruction: Any, operand: Any) -> Value:
        if operand.shift.type not in (arm64.ARM64_SFT_INVALID, arm64.ARM64_SFT_LSL):
            return _UNKNOWN
        scale = 1 << operand.shift.value
        if operand.type == arm64.ARM64_OP_MEM:
            base = self.read(instruction, operand.mem.base).plus(_constant(operand.mem.disp))
            return base.plus(self.read(instruction, operand.mem.index), scale)
        if operand.type == arm64.ARM64_OP_IMM:
            return _constant(operand.imm * scale)
        value = self.read(instruction, operand.reg) if operand.type == arm64.ARM64_OP_REG else _UNKNOWN
        return value if scale == 1 else _constant(0).plus(value, scale)

    def effect(self, instruction: Any) -> dict[int, Value]:
        name, operands = instruction.mnemonic, instruction.operands
        values = [self._value(instruction, operand) for operand in operands]
        if re.fullmatch(r"lda?xr|(ld|st)add[al]*", name):
            self.facts.atomic.add(values[-1])
        # These two masks widen a small argument, as x86's movzx does.
        elif name in ("mov", "movz") or (name == "and" and values[2] in map(_constant, (0xFF, 0xFFFF))):
            return {operands[0].reg: values[1]}
        elif name == "movk" and values[0].origin == "zero":
            kept = values[0].offset & ~(0xFFFF << operands[1].shift.value)
            return {operands[0].reg: _constant(kept | values[1].offset)}
        elif name in ("add", "sub"):
            return {operands[0].reg: values[1].plus(values[2], 1 if name == "add" else -1)}
        elif re.fullmatch(r"(ld|st)(u?r(s?[bhw])?|p)", name) and operands[-1].type == arm64.ARM64_OP_MEM:
            width = 1 if name.endswith("b") else {"w": 4, "q": 16}.get(instruction.op_str[0], 8)
            places = [values[-1].plus(_constant(index * width)) for index in range(len(operands) - 1)]
            if name.startswith("ld"):
                return {each.reg: self.load(place) for each, place in zip(operands, places, strict=False)}
            for place, value in zip(places, values, strict=False):
                self.store(place, value, width)
            if instruction.writeback:
                return {operands[-1].mem.base: values[-1]}
        return {}

    def successors(self, instruction: Any) -> list[int]:
        name = instruction.mnemonic
        ends_path = name in ("b", "br", "ret", "retaa", "brk")
        onward = [] if ends_path else [instruction.address + instruction.size]
        jumps = re.fullmatch(r"b|b\..*|[ct]bn?z", name)
        return [instruction.operands[-1].imm, *onward] if jumps else onward


MACHINES: dict[str, type[_Machine]] = {"EM_X86_64": _X86, "EM_AARCH64": _Arm}


def trace(machine: str, code: bytes) -> Facts:
    """Walk the paths of a function."""
    kind = MACHINES[machine]
    decoder = capstone.Cs(*kind.decoder)
    decoder.detail = True
    instructions = {instruction.address: instruction for instruction in decoder.disasm(code, 0)}
    facts = Facts()
    slots = range(kind.first_stack_argument, 8 * (_MAX_ARGUMENTS - len(kind.arguments)) + 1, 8)
    places: list[str | int] = [*kind.arguments, *slots]
    paths = [(0, {place: Value(number) for number, place in enumerate(places)} | {"sp": _STACK})]
    seen: set[tuple[int, frozenset[tuple[str | int, Value]]]] = set()
    visits: Counter[int] = Counter()
    while paths:
        address, registers = paths.pop()
        state = (address, frozenset(registers.items()))
        if address not in instructions or state in seen or visits[address] == _MAX_VISITS:
            continue
        seen.add(state)
        visits[address] += 1
        path = kind(facts, dict(registers))
        path.step(instructions[address])
        paths += [(following, path.registers) for following in path.successors(instructions[address])]
    return facts
