"""Runs in a new thread of the target, and imports the probe from source text that was sent along.

The target may be in a container that has none of rankwatch's files. The syntax must work in Python 3.9.
"""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

PACKAGE = "_rankwatch_probe"


class _Importer:
    def __init__(self, sources: dict[str, str]) -> None:
        self._sources = sources

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in self._sources:
            return None
        is_package = any(other.startswith(f"{name}.") for other in self._sources)
        return ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, _: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        exec(compile(self._sources[module.__name__], f"<{module.__name__}>", "exec"), vars(module))


def start(sources: dict[str, str], sockets: list[str], device_timing: bool) -> None:
    """Start the probe. Modules that are loaded already are reused, so repeated attaching leaks nothing."""
    importer, release = _Importer(sources), hash(tuple(sorted(sources.items())))
    # Append the importer: at the end, adding and removing it disturbs no import that is in progress.
    sys.meta_path.append(importer)
    try:
        if retired := _retire_other_release(release):
            # Keep the old modules alive, because native code may still point to memory that they own.
            vars(importlib.import_module(PACKAGE))["retired"] = retired
        if f"{PACKAGE}.reporter" not in sys.modules:
            vars(importlib.import_module(PACKAGE))["release"] = release
        importlib.import_module(f"{PACKAGE}.reporter").start(sockets, device_timing)
    except Exception as error:
        print(f"rankwatch: the probe did not start, and the job goes on: {error!r}", file=sys.stderr)
    finally:
        sys.meta_path.remove(importer)


def _retire_other_release(release: int) -> list[ModuleType]:
    """If a stopped probe had different sources, remove its modules from `sys.modules` and return them."""
    probe = getattr(sys.modules.get(f"{PACKAGE}.reporter"), "_current", None)
    if probe is None or not probe.has_ended or getattr(sys.modules[PACKAGE], "release", None) == release:
        return []
    return [sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == PACKAGE]


def stop() -> None:
    sys.modules[f"{PACKAGE}.reporter"].stop()


def unmap(address: int, length: int) -> None:
    """Free the memory that held this text. Without ctypes, those few pages stay mapped."""
    try:
        import ctypes
    except ImportError:
        return
    ctypes.CDLL(None).munmap(ctypes.c_void_p(address), ctypes.c_size_t(length))
