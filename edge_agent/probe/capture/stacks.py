"""Stack dumps of the job's threads, for a caller that is not allowed to read the process's memory."""

from __future__ import annotations

import threading

from .. import wire
from ..always_on.locations import thread_stacks
from ..capture_wire import Thread


def answer() -> bytes:
    """Return a `STACKS` message with the main thread's stack, and as many other stacks as fit."""
    main = threading.main_thread().ident
    # `threading.enumerate` takes a lock that a hung job may hold.
    known = dict(vars(threading)["_active"])
    threads = [
        Thread(
            id=ident,
            tid=getattr(known.get(ident), "native_id", None) or 0,
            name=getattr(known.get(ident), "name", ""),
            is_main=ident == main,
            frames=frames,
        )
        for ident, frames in thread_stacks().items()
    ]
    threads.sort(key=lambda thread: not thread["is_main"])
    while len(message := wire.encode(wire.MessageKind.STACKS, {"threads": threads})) > wire.MAX_MESSAGE_BYTES:
        del threads[len(threads) // 2 :]
    return message
