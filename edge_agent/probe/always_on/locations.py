"""Reads the stacks of threads, and finds the line of the job's own code in a stack."""

from __future__ import annotations

import gc
import os
import re
import sys
import threading
import traceback
from collections.abc import Iterable
from itertools import islice
from types import FrameType

from .. import wire

# Python's own limit on recursion.
_MAX_FRAMES = 1000
# These count as libraries wherever they are, as in an editable install or a folder on PYTHONPATH.
_FRAMEWORKS = (
    *("torch", "jax", "jaxlib", "flax", "numpy", "ray", "deepspeed", "transformers", "accelerate"),
    *("lightning", "lightning_fabric", "pytorch_lightning"),
)
_INSTALLED = re.compile(r"/(site|dist)-packages/")
# Code without a file, and files that `torch.compile` generates.
_GENERATED = re.compile(r"^<|/torchinductor_|/inductor_cache/")
_STANDARD_LIBRARY = os.__file__.removesuffix("os.py")
# The probe's folder. After `attach`, its modules have no files, and their code is named after them.
_PROBE_FILES = (wire.encode.__code__.co_filename.removesuffix("wire.py"), "<_rankwatch_probe")

# From the most to the least likely place of a job's mistake. A job may itself be an installed package.
_OWN, _PACKAGE, _LIBRARY, _PROBE = range(4)


def own_line(stack: Iterable[wire.Location]) -> wire.Location | None:
    """Return the innermost frame of the job's own code, or the nearest to that. Give the innermost first."""
    folders = _framework_folders()
    found = min(stack, key=lambda frame: _origin(frame[0], folders), default=None)
    return found and (wire.as_text(found[0]), max(found[1], 0), wire.as_text(found[2]))


def calling_line(stack: Iterable[wire.Location]) -> wire.Location | None:
    """Like `own_line`, but return None for a stack that has only the frames of frameworks."""
    found = own_line(stack)
    return None if found is None or is_in_library([found]) else found


def is_in_library(stack: Iterable[wire.Location]) -> bool:
    """Return whether the innermost frame, apart from the probe's, is in a framework or Python's library."""
    folders = _framework_folders()
    origins = (_origin(frame[0], folders) for frame in stack)
    return next((origin for origin in origins if origin != _PROBE), _LIBRARY) == _LIBRARY


def thread_stacks() -> dict[int, list[wire.Location]]:
    """Return the stack of every other thread, innermost frame first."""
    own = threading.get_ident()
    # Python 3.11 creates frame objects on demand. A garbage collection at that moment can deadlock or crash.
    is_paused = sys.version_info[:2] == (3, 11) and gc.isenabled()
    if is_paused:
        gc.disable()
    try:
        return {ident: _walk(top) for ident, top in sys._current_frames().items() if ident != own}
    finally:
        if is_paused:
            gc.enable()


def _walk(top: FrameType) -> list[wire.Location]:
    frames = islice(traceback.walk_stack(top), _MAX_FRAMES)
    return [(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in frames]


def _framework_folders() -> tuple[str, ...]:
    # `getattr` on a lazy module would run its code.
    modules = (getattr(sys.modules.get(name), "__dict__", {}) for name in _FRAMEWORKS)
    return tuple(file.removesuffix("__init__.py") for each in modules if (file := each.get("__file__")))


def _origin(file: str, framework_folders: tuple[str, ...]) -> int:
    if file.startswith(_PROBE_FILES):
        return _PROBE
    if file.startswith(framework_folders) or _GENERATED.search(file):
        return _LIBRARY
    if _INSTALLED.search(file):
        return _PACKAGE
    return _LIBRARY if file.startswith(_STANDARD_LIBRARY) else _OWN
