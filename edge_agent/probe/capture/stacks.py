"""Stack dumps of the job's threads, for a caller that is not allowed to read the process's memory."""

from __future__ import annotations

import gc
import sys
import threading
import traceback
from itertools import islice
from types import FrameType

from .. import wire
from ..capture_wire import Thread

# Python's own limit on recursion.
_MAX_FRAMES = 1000


def answer() -> bytes:
    """Return a `STACKS` message with the main thread's stack, and as many other stacks as fit."""
    main, own = threading.main_thread().ident, threading.get_ident()
    # `threading.enumerate` takes a lock that a hung job may hold.
    known = dict(vars(threading)["_active"])
    # Python 3.11 creates frame objects on demand. A garbage collection at that moment can deadlock or crash.
    is_paused = sys.version_info[:2] == (3, 11) and gc.isenabled()
    if is_paused:
        gc.disable()
    try:
        stacks = {ident: _walk(top) for ident, top in sys._current_frames().items() if ident != own}
    finally:
        if is_paused:
            gc.enable()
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


def _walk(top: FrameType) -> list[tuple[str, int, str]]:
    frames = islice(traceback.walk_stack(top), _MAX_FRAMES)
    return [(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in frames]
