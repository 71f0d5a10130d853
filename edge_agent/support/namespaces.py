"""Making a socket in another process's network namespace."""

import ctypes
import os
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

# From linux/sched.h.
_CLONE_NEWNET = 0x4000_0000


def socket_in(namespace: str, make: Callable[[], socket.socket]) -> socket.socket:
    """Make a socket in the namespace at that path, which needs CAP_SYS_ADMIN. Raises `OSError`."""
    # A socket stays in the namespace that it was made in, and the thread that went there ends.
    with ThreadPoolExecutor(1) as visitor:
        return visitor.submit(_enter_and_make, namespace, make).result()


def _enter_and_make(namespace: str, make: Callable[[], socket.socket]) -> socket.socket:
    descriptor = os.open(namespace, os.O_RDONLY)
    try:
        if ctypes.CDLL(None, use_errno=True).setns(descriptor, _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    finally:
        os.close(descriptor)
    return make()
