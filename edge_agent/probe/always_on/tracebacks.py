"""Describes an exception for the agent: its type, its message, and the line at fault."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator
from contextlib import suppress
from time import monotonic_ns

from .. import wire
from .locations import is_in_library, own_line

# A chain of exceptions can be a cycle.
_MAX_CHAIN = 16
# Torch's pipelining and Ray Train wrap any error in one of these, which says nothing about it.
_WRAPPERS = ("RuntimeError", "StartTraceback")
_PLAIN_TYPES = (str, bytes, int, float, bool, type(None))
# `torch._utils.ExceptionWrapper` raises the error of a loader's worker again, with its traceback as text.
_FROM_WORKER = re.compile(r"Caught \w+ (in [^\n]+)\.\nOriginal ")
_PRINTED_FRAME = re.compile(r'^  File "(.+)", line (\d{1,9}), in (.+)\n(?:  (?!File ").*\n)*', re.MULTILINE)


def is_failure(error: BaseException) -> bool:
    """Return False for a request to stop, and for an error in the clean-up after such a request."""
    return all(
        isinstance(each, Exception) and type(each).__name__ != "SignalException"
        for each in _chain(error)
        if each is error or not isinstance(each, GeneratorExit)
    )


def describe(error: BaseException) -> wire.UncaughtException:
    stack = _stack(error)
    for _ in range(_MAX_CHAIN):
        if type(error).__name__ not in _WRAPPERS or error.__cause__ is None or not is_in_library(stack):
            break
        error = error.__cause__
        stack = _stack(error) + stack
    message = _message(error)
    if (worker := _FROM_WORKER.match(message)) and (frames := list(_PRINTED_FRAME.finditer(message))):
        # If the worker printed a chain of exceptions, the last one is the one that it raised.
        last = message.rfind("Traceback (most recent call last):", 0, frames[-1].start())
        stack = [(each[1], int(each[2]), each[3]) for each in frames[::-1] if each.start() > last] + stack
        original = message[frames[-1].end() :].partition(": ")[2].strip()
        message = f"{original} ({worker[1]})".lstrip()
    kind = type(error)
    module = "" if kind.__module__ in ("builtins", "__main__", "__mp_main__") else f"{kind.__module__}."
    return {
        "time_ns": monotonic_ns(),
        "type": wire.as_text(module + kind.__qualname__),
        "message": wire.as_text(message),
        "location": own_line(stack),
    }


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(_MAX_CHAIN):
        if error is None:
            return
        yield error
        error = error.__context__ if error.__cause__ is None else error.__cause__


def _stack(error: BaseException) -> list[wire.Location]:
    frames = traceback.walk_tb(error.__traceback__)
    return [(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in frames][::-1]


def _message(error: BaseException) -> str:
    """Run none of the job's code: its `__str__` may block, and printing a tensor waits for the GPU."""
    code = getattr(type(error).__str__, "__code__", None)
    is_known = code is None or is_in_library([(code.co_filename, 0, "")])
    with suppress(Exception):
        if is_known and all(map(_is_plain, error.args)):
            return str(error)
        return ", ".join(str(each) for each in error.args if _is_plain(each))
    return ""


def _is_plain(value: object) -> bool:
    items = value if type(value) is list or type(value) is tuple else [value]
    return all(type(item) in _PLAIN_TYPES for item in items)
