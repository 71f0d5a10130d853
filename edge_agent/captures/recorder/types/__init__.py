"""One file for each member of `CaptureType`, named after it. `base.py` says how to add one."""

import importlib

from edge_agent.captures.recorder.types.base import RECORDERS
from rankwatch._internal.captures.model import CaptureType

__all__ = ["RECORDERS", "WITHOUT_PYTHON"]

for _name in CaptureType:
    importlib.import_module(f"{__name__}.{_name}")

WITHOUT_PYTHON = tuple(name.value for name in CaptureType if not RECORDERS[name].needs_python)
