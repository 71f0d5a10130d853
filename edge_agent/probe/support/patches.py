"""Replaces attributes of torch in a way that the job does not notice, and restores them."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

from .object_search import nested_code

Function = Callable[..., Any]

_PACKAGE = __name__.removesuffix(".support.patches")
# The modules that the probe's own code calls. A frame from any other module belongs to the job.
_CALLEES = {
    *(_PACKAGE.partition(".")[0], "torch", "weakref", "contextlib", "ctypes", "dis", "json", "os", "pathlib"),
    *("importlib", "_frozen_importlib", "_frozen_importlib_external", "traceback", "warnings"),
}


class Patches:
    """A set of replacements that are applied and removed together. `fault` says why they are off."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.fault = ""
        self._entries: list[tuple[Any, str, Any, Any]] = []
        self._applied = False

    def wrap(self, owner: Any, name: str, make: Callable[[Function], Function]) -> None:
        """Prepare to replace a function of a module or Python class, if this torch has it."""
        original = vars(owner).get(name)
        if original is not None:
            self._entries.append((owner, name, original, _copy_identity(make(original), original, name)))

    def wrap_native(self, owner: type, name: str, make: Callable[[Function], Function]) -> None:
        """Prepare to replace a method of a C++ class, if this torch has it."""
        original = vars(owner).get(name)
        if original is not None:
            function = getattr(owner, name)
            method = _ExactMethod(owner, original, _copy_identity(make(function), function, name))
            self._entries.append((owner, name, original, method))

    def apply(self, wanted: bool) -> None:
        """Apply or remove the replacements. An attribute that the job has since replaced is left alone."""
        wanted = wanted and not self.fault
        if wanted == self._applied:
            return
        self._applied = wanted
        for owner, name, original, replacement in self._entries:
            old, new = (original, replacement) if wanted else (replacement, original)
            if vars(owner).get(name) is old:
                setattr(owner, name, new)

    def discard(self) -> None:
        """Remove the replacements permanently, and free them without waiting for a garbage collection."""
        self.apply(False)
        self._entries = []

    def attempt(self, function: Function, *args: Any) -> Any:
        """Call a function of the probe from one of the job's threads. Return None if the function fails."""
        try:
            return function(*args)
        except Exception as error:
            self.handle_error(error)
            return None

    def handle_error(self, error: Exception) -> None:
        """Record a probe error and hide it from the job. The probe's thread then removes the patches."""
        reraise_if_from_job(error)
        self.fault = self.fault or f"{self.name} are off after {error!r}"


def reraise_if_from_job(error: Exception) -> None:
    """Re-raise an error from one of the job's signal handlers, which can run inside the probe's frames."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        module = frame.f_globals.get("__name__", "")
        if module.partition(".")[0] not in _CALLEES or module.startswith("torch.distributed.elastic"):
            if threading.get_ident() == threading.main_thread().ident:
                raise error
            return


def on_module_call(torch: Any, callback: Callable[[], None]) -> Patches:
    """Call `callback` before each call of an `nn.Module`, until the returned patches are discarded."""
    patches, compiling = Patches("calls of modules"), compile_check(torch)

    def calling(original: Function) -> Function:
        # PyTorch's profiler looks for the module in this frame, under the name `self`.
        def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not compiling() and not patches.fault:
                patches.attempt(callback)
            return original(self, *args, **kwargs)

        return call

    patches.wrap(torch.nn.Module, "__call__", calling)
    patches.apply(True)
    return patches


class _ExactMethod:
    """A replacement method that instances of subclasses do not see.

    For an instance of a Python subclass, pybind11 would treat a Python function on the base class as an
    override of the virtual method, and the two would call each other forever.
    """

    def __init__(self, owner: type, original: Any, replacement: Any) -> None:
        self._owner = owner
        self._original = original
        self._replacement = replacement

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        chosen = self._replacement if type(instance) is self._owner else self._original
        return chosen.__get__(instance, owner)


def _copy_identity(replacement: Any, original: Function, name: str) -> Any:
    # Pickle finds a function by its module and qualified name.
    for attribute in ("__module__", "__name__", "__qualname__", "__doc__"):
        setattr(replacement, attribute, getattr(original, attribute, name))
    replacement.__wrapped__ = original
    return replacement


def compile_check(torch: Any) -> Callable[[], bool]:
    """Return a function that returns True in code that `torch.compile` is tracing."""
    owner = torch.compiler if hasattr(torch.compiler, "is_compiling") else torch._utils
    return owner.is_compiling  # type: ignore[no-any-return]


def dynamo_check(torch: Any) -> Callable[[], bool]:
    """Return a cheaper `compile_check`. It misses fake-tensor tracing, which runs no real collective."""
    return getattr(torch.compiler, "is_dynamo_compiling", None) or compile_check(torch)


def hide_from_compiler(torch: Any) -> None:
    """Keep `torch.compile` from compiling the probe's frames when they run after a graph break."""
    frames = torch._C._dynamo.eval_frame
    for code in _own_code():
        if hasattr(frames, "set_code_exec_strategy"):
            action = frames._FrameAction
            frames.set_code_exec_strategy(code, frames._FrameExecStrategy(action.SKIP, action.DEFAULT))
        else:
            frames.skip_code(code)


def _own_code() -> Iterator[CodeType]:
    for name, module in list(sys.modules.items()):
        if name.startswith(_PACKAGE + "."):
            for value in list(vars(module).values()):
                if getattr(value, "__module__", None) == name:
                    for member in vars(value).values() if isinstance(value, type) else [value]:
                        if isinstance(member, FunctionType) and member.__module__ == name:
                            yield from nested_code(member.__code__)
