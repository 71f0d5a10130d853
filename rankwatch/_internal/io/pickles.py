"""Loading the pickles that PyTorch writes, as plain data only.

`pickle.Unpickler` is not used, even with `find_class` blocked: a dozen bytes make it allocate gigabytes for
its memo, and a nested tuple used as a key overflows the C stack. This reader knows only the opcodes that
build numbers, text, bytes, lists, tuples and dicts, so there is nothing in it that could call anything.
"""

import pickle
import struct
from collections.abc import Callable
from typing import Any

from rankwatch.errors import FormatError

MAX_PICKLE_BYTES = 512 << 20
# Memo lookups do not count. An opcode can cost some 70 bytes, and a memory snapshot has 70,000 for each MB.
MAX_OPCODES = 30_000_000
# PyTorch's dumps nest 7 deep.
MAX_DEPTH = 32
# How many values a walk of the result may visit, for each byte of the pickle. PyTorch shares frames and gives
# about 1; lists that share lists can give 2**32 from a few hundred bytes.
MAX_EXPANSION = 100

_Unpack = Callable[[bytes, int], tuple[Any, ...]]


def _table(formats: dict[bytes, str]) -> dict[int, tuple[_Unpack, int]]:
    return {op[0]: (struct.Struct(form).unpack_from, struct.calcsize(form)) for op, form in formats.items()}


def _text(raw: bytes) -> str:
    return raw.decode(errors="replace")


def _integer(raw: bytes) -> int:
    if len(raw) > 16:
        raise FormatError("the pickle holds a number of more than 128 bits")
    return int.from_bytes(raw, "little", signed=True)


_NUMBERS = _table({pickle.BININT1: "B", pickle.BININT2: "<H", pickle.BININT: "<i", pickle.BINFLOAT: ">d"})
_PUTS = _table({pickle.BINPUT: "B", pickle.LONG_BINPUT: "<I"})
_SIZED: dict[int, tuple[_Unpack, int, Callable[[bytes], object]]] = {
    op: (unpack, width, convert)
    for convert, formats in (
        (_text, {pickle.SHORT_BINUNICODE: "B", pickle.BINUNICODE: "<I", pickle.BINUNICODE8: "<Q"}),
        (bytes, {pickle.SHORT_BINBYTES: "B", pickle.BINBYTES: "<I", pickle.BINBYTES8: "<Q"}),
        (_integer, {pickle.LONG1: "B"}),
    )
    for op, (unpack, width) in _table(formats).items()
}
_CONSTANTS = {pickle.NONE[0]: None, pickle.NEWTRUE[0]: True, pickle.NEWFALSE[0]: False}
_EMPTIES: dict[int, type] = {pickle.EMPTY_LIST[0]: list, pickle.EMPTY_DICT[0]: dict}
# How many values an opcode takes off the stack. None means all since the last mark.
_TUPLES = {
    pickle.EMPTY_TUPLE[0]: 0,
    pickle.TUPLE1[0]: 1,
    pickle.TUPLE2[0]: 2,
    pickle.TUPLE3[0]: 3,
    pickle.TUPLE[0]: None,
}
_FILLS = {pickle.APPEND[0]: 1, pickle.SETITEM[0]: 2, pickle.APPENDS[0]: None, pickle.SETITEMS[0]: None}
_APPENDS = pickle.APPEND + pickle.APPENDS
_SKIPS = {pickle.PROTO[0]: 1, pickle.FRAME[0]: 8}
_GET, _LONG_GET, _MEMOIZE, _MARK, _STOP = (
    pickle.BINGET + pickle.LONG_BINGET + pickle.MEMOIZE + pickle.MARK + pickle.STOP
)
_CONTAINERS = frozenset({list, tuple, dict})


def is_pickle(start: bytes) -> bool:
    """Tell from a file's first bytes whether it is a pickle of protocol 2 or later, as PyTorch's are."""
    return len(start) > 1 and start[:1] == pickle.PROTO and 2 <= start[1] <= pickle.HIGHEST_PROTOCOL


def load_pickle(data: bytes, source: str) -> Any:
    """Return the data in a pickle, free of cycles. `source` names the file in a `FormatError`."""
    try:
        if not is_pickle(data):
            raise FormatError("this is not a pickle of protocol 2 to 5")
        if len(data) > MAX_PICKLE_BYTES:
            raise FormatError(f"the pickle is larger than the limit of {MAX_PICKLE_BYTES >> 20} MiB")
        value = _build(data)
        if _measure([value], 0, {})[0] > MAX_EXPANSION * len(data):
            raise FormatError(f"the pickle's shared parts unfold to over {MAX_EXPANSION} times its size")
    except (LookupError, ValueError, struct.error) as error:
        raise FormatError(f"{source}: the pickle is damaged or cut off: copy or dump it again") from error
    except FormatError as error:
        raise FormatError(f"{source}: {error}") from None
    return value


def _build(data: bytes) -> Any:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}
    push = stack.append
    long_index = struct.Struct("<I").unpack_from
    at = 0

    def take(count: int | None) -> list[Any]:
        start = marks.pop() if count is None else len(stack) - count
        if not 0 <= start <= len(stack):
            raise IndexError(start)
        values = stack[start:]
        del stack[start:]
        return values

    for _ in range(MAX_OPCODES):
        # Three opcodes in four are memo lookups.
        while True:
            op = data[at]
            if op == _GET:
                push(memo[data[at + 1]])
                at += 2
            elif op == _LONG_GET:
                push(memo[long_index(data, at + 1)[0]])
                at += 5
            else:
                break
        at += 1
        if op == _MEMOIZE:
            memo[len(memo)] = stack[-1]
        elif op == _MARK:
            marks.append(len(stack))
        elif op in _NUMBERS:
            unpack, width = _NUMBERS[op]
            push(unpack(data, at)[0])
            at += width
        elif op in _SIZED:
            unpack, width, convert = _SIZED[op]
            start = at + width
            at = start + unpack(data, at)[0]
            push(convert(data[start:at]))
        elif op in _EMPTIES:
            push(_EMPTIES[op]())
        elif op in _FILLS:
            values = take(_FILLS[op])
            (_append if op in _APPENDS else _set_items)(stack[-1], values)
        elif op in _CONSTANTS:
            push(_CONSTANTS[op])
        elif op in _PUTS:
            unpack, width = _PUTS[op]
            memo[unpack(data, at)[0]] = stack[-1]
            at += width
        elif op in _TUPLES:
            push(tuple(take(_TUPLES[op])))
        elif op in _SKIPS:
            at += _SKIPS[op]
        elif op == _STOP:
            (value,) = stack
            return value
        else:
            raise FormatError(
                f"the pickle is damaged, or holds more than plain data (opcode {op:#04x} at byte {at - 1}); "
                "loading that could run code, so it is refused"
            )
    raise FormatError(f"the pickle holds more than the limit of {MAX_OPCODES:,} items")


def _append(target: object, values: list[Any]) -> None:
    if not isinstance(target, list):
        raise ValueError("not a list")
    target.extend(values)


def _set_items(target: object, values: list[Any]) -> None:
    if not isinstance(target, dict):
        raise ValueError("not a dict")
    keys = values[::2]
    for key in keys:
        # Hashing a tuple recurses, and larger numbers can be made to collide.
        if type(key) is not str and (type(key) is not int or key.bit_length() > 64):
            raise FormatError("the pickle has a key that is neither text nor a 64-bit whole number")
    target.update(zip(keys, values[1::2], strict=True))


def _measure(container: Any, depth: int, known: dict[int, tuple[int, int]]) -> tuple[int, int]:
    """Return how many values a walk of the container visits, and how deep it goes."""
    size, height = len(container), 0
    for child in container.values() if type(container) is dict else container:
        if type(child) in _CONTAINERS:
            found = known.get(id(child))
            if depth + (found[1] if found else 1) > MAX_DEPTH:
                raise FormatError(f"the pickle contains itself, or nests deeper than {MAX_DEPTH} levels")
            if not found:
                found = known[id(child)] = _measure(child, depth + 1, known)
            size += found[0]
            height = max(height, found[1])
    return size, height + 1
