"""Describes the collective in which a rank has stalled, from its entry in the Flight Recorder."""

from __future__ import annotations

import os
from typing import Any

from .. import wire
from .flight_records import Entry, operation
from .locations import calling_line, is_in_library, thread_stacks

_CPP_STACKS = ("TORCH_FR_CPP_STACK", "TORCH_NCCL_TRACE_CPP_STACK")
_FALSE = ("", "0", "n", "no", "f", "false")


def may_dump_stacks(torch: Any) -> bool:
    """Return whether a dump can include the stack of each call without harm to the job."""
    # Such a dump imports `torch._inductor`, which takes a second. For C++ frames it also runs addr2line,
    # which can hold the GIL for minutes.
    has_cpp_frames = any(os.environ.get(name, "").lower() not in _FALSE for name in _CPP_STACKS)
    return "_inductor" in vars(torch) and not has_cpp_frames


def waiting_call(group: int, number: int, entry: Entry, *, blocks_host: bool) -> wire.WaitingCall:
    op, size = operation(entry)
    stack = [(each["filename"], each["line"], each["name"]) for each in entry.get("frames", ())]
    if not stack and blocks_host:
        stack = _stack_of_caller(entry)
    return {"group": group, "number": number, "op": op, "size_bytes": size, "location": calling_line(stack)}


def _stack_of_caller(entry: Entry) -> list[wire.Location]:
    """Return the stack of the thread that made the call, unless it has gone back to the job's own code."""
    stack = {str(ident): each for ident, each in thread_stacks().items()}.get(entry.get("thread_id", ""), [])
    return stack if is_in_library(stack) else []
