"""Creates a socket in another process's network namespace."""

import ctypes
import os
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# From linux/sched.h.
_CLONE_NEWNET = 0x4000_0000


def socket_in(namespace: str, make: Callable[[], socket.socket]) -> socket.socket:
    """Make a socket in the namespace at that path, which needs CAP_SYS_ADMIN. Raises `OSError`."""

    def enter_and_make() -> socket.socket:
        with Path(namespace).open("rb", buffering=0) as file:
            if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return make()

    # A socket stays in the namespace where it was created, so a short-lived thread can create it.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(enter_and_make).result()
