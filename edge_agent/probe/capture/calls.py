"""`--python-calls`: traces every call on the threads that run the model, up to a number of events.

PyTorch's own Python tracer cannot be limited, because its cost is known only after it has stopped.
"""

from __future__ import annotations

import json
import os
import sys
import threading
import time
import traceback
from types import FrameType
from typing import Any

from ..capture_wire import SAMPLES_FORMAT, is_probe_file
from ..support.patches import on_module_call

# A stack is written with all its frames, so deep stacks use up the budget sooner.
_FRAMES_PER_EVENT = 8
_BUILT_IN = "<built-in>"

CallFrame = tuple[str, int, str]


class Calls:
    """Each thread traces itself from its next call of a module, and stops at its next call after `close`."""

    def __init__(self, torch: Any, max_events: int) -> None:
        self.events_left: float = max_events
        self._is_open = True
        # The tree of stacks: (the caller's stack number, a frame) gives a stack number. 0 is the empty stack.
        self._numbers: dict[tuple[int, CallFrame], int] = {}
        self._built_in: set[int] = set()
        self._threads: dict[threading.Thread, tuple[list[int], list[int]]] = {}
        self._hook = on_module_call(torch, self.follow_this_thread)

    def follow_this_thread(self) -> None:
        """Start tracing the calling thread, unless the job has set its own profile function."""
        if not self._is_open or self.events_left <= 0 or sys.getprofile() is not None:
            return
        times, numbers = self._threads.setdefault(threading.current_thread(), ([], []))
        outwards = [_call_frame(frame) for frame, _ in traceback.walk_stack(sys._getframe())]
        stack = [0]
        for call in reversed(outwards):
            stack.append(self._number(stack, call))

        def trace(frame: FrameType, event: str, callee: Any) -> None:
            if not self._is_open or self.events_left <= 0:
                sys.setprofile(None)
                return
            if event == "call":
                stack.append(self._number(stack, _call_frame(frame)))
            elif event == "c_call":
                stack.append(self._number(stack, (_BUILT_IN, 0, callee.__name__)))
            elif len(stack) > 1 and (event == "return" or stack[-1] in self._built_in):
                stack.pop()
            # A call and its return make one event.
            self.events_left -= 0.5
            times.append(time.time_ns())
            numbers.append(stack[-1])

        sys.setprofile(trace)

    def close(self) -> None:
        self._is_open = False
        self._hook.discard()

    def contents(self) -> bytes:
        """Return the file, in the same format as stack samples."""
        frames: dict[CallFrame, int] = {}
        stacks: list[list[int]] = [[]]
        for caller, frame in list(self._numbers):
            own = [] if is_probe_file(frame[0]) else [frames.setdefault(frame, len(frames))]
            stacks.append(own + stacks[caller])
        threads = [
            {
                "pid": os.getpid(),
                "role": "rank",
                "name": thread.name,
                "label": f"thread ({thread.native_id}): {thread.name}",
                "tid": thread.native_id or 0,
                "is_main": thread is threading.main_thread(),
                "period_ns": 0,
                "start_ns": times[:-1],
                "end_ns": times[1:],
                "stack": numbers[: len(times) - 1],
                "running_ratio": None,
            }
            for thread, (times, numbers) in list(self._threads.items())
            if len(times) > 1
        ]
        tables = {"frames": list(frames), "stacks": stacks, "threads": threads}
        return json.dumps({"format": SAMPLES_FORMAT, "version": 1, **tables}).encode() if threads else b""

    def _number(self, stack: list[int], frame: CallFrame) -> int:
        key = stack[-1], frame
        if (number := self._numbers.get(key)) is None:
            number = self._numbers.setdefault(key, len(self._numbers) + 1)
            self.events_left -= len(stack) / _FRAMES_PER_EVENT
            if frame[0] == _BUILT_IN:
                self._built_in.add(number)
        return number


def _call_frame(frame: FrameType) -> CallFrame:
    code = frame.f_code
    return code.co_filename, code.co_firstlineno, code.co_name
