"""The stacks of the job's threads, for a caller that may not read the process's memory."""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from .. import wire
from ..capture_wire import Thread

# Python's own limit on recursion.
_MAX_FRAMES = 1000


def answer() -> bytes:
    """Return the message with the other threads' stacks: the main thread's, and as many more as fit."""
    main, own = threading.main_thread().ident, threading.get_ident()
    # `threading.enumerate` takes a lock that a hung job may hold.
    known = dict(vars(threading)["_active"])
    with _no_collection():
        stacks = {ident: _walk(top) for ident, top in sys._current_frames().items() if ident != own}
    threads = [
        Thread(
            id=ident,
            tid=getattr(known.get(ident), "native_id", None) or 0,
            name=getattr(known.get(ident), "name", ""),
            is_main=ident == main,
            frames=frames,
        )
        for ident, frames in stacks.items()
    ]
    threads.sort(key=lambda thread: not thread["is_main"])
    while len(message := wire.encode(wire.MessageKind.STACKS, {"threads": threads})) > wire.MAX_MESSAGE_BYTES:
        del threads[len(threads) // 2 :]
    return message


@contextmanager
def _no_collection() -> Iterator[None]:
    """Python 3.11 makes frame objects on demand, and a collection at that moment can deadlock or crash it."""
    is_paused = sys.version_info[:2] == (3, 11) and gc.isenabled()
    if is_paused:
        gc.disable()
    try:
        yield
    finally:
        if is_paused:
            gc.enable()


def _walk(frame: FrameType | None) -> list[tuple[str, int, str]]:
    frames: list[tuple[str, int, str]] = []
    while frame is not None and len(frames) < _MAX_FRAMES:
        frames.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return frames
