"""Starts the probe when the job imports torch or JAX. By default, other processes load only this module."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # Importing `typing` would slow the start of every Python process of a job.
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    from .memory.history import HistorySettings

# The paths of the agent sockets to try, one per line.
_SOCKETS_VARIABLE = "RANKWATCH_PROBE_SOCKETS"
_DEVICE_TIMING_VARIABLE = "RANKWATCH_PROBE_DEVICE_TIMING"
_EVERY_PYTHON_VARIABLE = "RANKWATCH_PROBE_EVERY_PYTHON"
# "SECONDS:FRAMES:FOLDER" for the memory history, or empty for no history.
_HISTORY_VARIABLE = "RANKWATCH_PROBE_MEMORY_HISTORY"


def variables(
    sockets: Sequence[str], device_timing: bool, every_python: bool, history: HistorySettings | None
) -> dict[str, str]:
    """Return the environment variables that load the probe into a command and its child processes."""
    boot = os.path.join(os.path.dirname(__file__), "boot")  # noqa: PTH118, PTH120
    inherited = os.environ.get("PYTHONPATH")
    return {
        "PYTHONPATH": boot + os.pathsep + inherited if inherited else boot,
        _SOCKETS_VARIABLE: "\n".join(sockets),
        _DEVICE_TIMING_VARIABLE: str(int(device_timing)),
        _EVERY_PYTHON_VARIABLE: str(int(every_python)),
        _HISTORY_VARIABLE: f"{history[1]}:{history[2]}:{history[0]}" if history else "",
    }


def start_with_framework() -> None:
    """Start the probe at the end of `import torch` or `import jax`, before the job can create a group."""
    finder = _FrameworkFinder()
    sys.meta_path.insert(0, finder)
    if os.environ.get(_EVERY_PYTHON_VARIABLE) == "1":
        finder.start(None)


class _FrameworkFinder:
    def __init__(self) -> None:
        # Read now: launchers and jobs rewrite their environment.
        self._sockets = os.environ.get(_SOCKETS_VARIABLE, "").split("\n")
        self._device_timing = os.environ.get(_DEVICE_TIMING_VARIABLE) == "1"
        period, frames, folder = (os.environ.get(_HISTORY_VARIABLE) or "::").split(":", 2)
        self._history = (folder, float(period), int(frames)) if folder else None
        self._searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name not in ("torch", "jax") or self._searching or name in sys.modules:
            return None
        import importlib.util

        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _FrameworkLoader(spec, self)  # type: ignore[assignment]
        return spec

    def start(self, torch: ModuleType | None) -> None:
        try:
            from .reporter import start

            start(self._sockets, self._device_timing, torch, self._history)
        except Exception as error:
            print(f"rankwatch: the probe did not start, and the job goes on: {error!r}", file=sys.stderr)


class _FrameworkLoader:
    """Wraps a framework's loader, and puts the real loader back before the framework's code runs."""

    def __init__(self, spec: ModuleSpec, finder: _FrameworkFinder) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._finder = finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        if self._spec.name != "torch":
            # The job may import torch later, so the finder stays.
            self._finder.start(None)
            return
        # Build a new list, because another thread may be iterating over the old list.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self._finder]
        self._finder.start(module)
