"""Loads the probe's two native libraries from memory, because a job may have no folder to load them from."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

from .binaries import DIGEST, LIBRARIES


def load(name: str, *, holds_gil: bool) -> Any:
    """Return a library that was built from `native/`. Raises `OSError` if it cannot be loaded."""
    try:
        import binascii
        import ctypes
        import zlib
    except ImportError as error:
        raise OSError(f"this Python has no module {error.name}") from error

    opener = ctypes.PyDLL if holds_gil else ctypes.CDLL
    with suppress(OSError):
        return opener(f"rankwatch_{name}.{DIGEST}.so", os.RTLD_NOLOAD | os.RTLD_NOW)
    machine = os.uname().machine
    if (name, machine) not in LIBRARIES:
        raise OSError(f"rankwatch has no library for {machine}")
    # Some builds of Python lack `os.memfd_create`.
    descriptor = ctypes.CDLL(None).memfd_create(b"rankwatch", 1)
    if descriptor < 0:
        raise OSError("memfd_create is not allowed")
    with os.fdopen(descriptor, "wb") as file:
        file.write(zlib.decompress(binascii.a2b_base64(LIBRARIES[name, machine])))
        file.flush()
        # The loader caches libraries by path, and the descriptor number will be reused, also by the probe of
        # another release. So spell the library's name and digest into the path, as `./` and `.//`.
        bits = f"{zlib.crc32((name + DIGEST).encode()):032b}"
        unique = "".join(".//" if bit == "1" else "./" for bit in bits)
        return opener(f"/proc/thread-self/fd/{unique}{descriptor}", os.RTLD_NOW)
