"""Notices the exception that ends a rank's training.

Nothing is put around the job's code, so tracebacks stay as they are. `sys.excepthook` is left alone too,
because jobs replace it and compare it: Python stores the exception in `sys.last_value` before it calls any
hook. Launchers that catch the exception are hooked in a function that they call while they handle it.
"""

from __future__ import annotations

import os
import pkgutil
import sys
import threading
import traceback
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

from .. import wire
from ..support.patches import Function, Patches
from .tracebacks import describe, is_failure

# The outermost function of a program that was started as a file, or with `python -m`.
_PROGRAMS = ("<module>", "_run_module_as_main")
# Ray Train's versions 2 and 1 call these when the training function has raised: module, class and function.
_RAY_HANDLERS = (
    (
        "ray.train.v2._internal.execution.worker_group.thread_runner",
        None,
        "construct_user_exception_with_traceback",
    ),
    ("ray.air._internal.util", "RunnerThread", "_propagate_exception"),
)
# A step that was under way on another thread may end within this time after the exception.
_SURVIVED_NS = 2 * 10**9

_Listener = Callable[[FrameType, tuple[Any, ...]], None]


class _Announced:
    """Calls a listener before a function. Like a built-in function, it never becomes a bound method."""

    def __init__(self, patches: Patches, listener: _Listener, path: str, original: Function) -> None:
        self._patches = patches
        self._listener = listener
        self._path = path
        self._original = original

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self._patches.attempt(self._announce, args)
        return self._original(*args, **kwargs)

    def __reduce__(self) -> tuple[Function, tuple[str]]:
        return pkgutil.resolve_name, (self._path,)

    def _announce(self, args: tuple[Any, ...]) -> None:
        # Above this frame are `attempt` and `__call__`. A call straight from C, as by `atexit`, has no more.
        if (caller := sys._getframe(2).f_back) is not None:
            self._listener(caller, args)


class ExceptionWatch:
    """`send` is called on the thread that failed, because the process may end next. It must not block."""

    def __init__(self, send: Callable[[bytes], object]) -> None:
        self._send = send
        self._found: wire.UncaughtException | None = None
        # The exception that was on its way up when the job destroyed its process groups.
        self._sighted: wire.UncaughtException | None = None
        self._has_ended_program = self._is_closed = False
        self._patches = Patches("exceptions")
        self._framework_patches: dict[str, Patches] = {}
        for owner, name, listener in (
            (sys, "exit", self._before_exit),
            (os, "_exit", self._before_immediate_exit),
            (traceback, "print_exc", self._before_printing),
        ):
            path = f"{owner.__name__}:{name}"
            self._patches.wrap(owner, name, partial(_Announced, self._patches, listener, path))
        self._patches.apply(True)

    @property
    def fault(self) -> str:
        return self._patches.fault

    def check_program(self) -> None:
        """Report the exception that has ended the main program, if there is one. Any thread may call this."""
        if not self._has_ended_program and "last_value" in vars(sys):
            self._patches.attempt(self._check_program)

    def poll(self, trained_ns: int) -> bytes | None:
        """Return a message for the agent, if one is due. `trained_ns` is when the job last trained."""
        self._patches.attempt(self._hook_frameworks)
        self.check_program()
        if self._sighted and trained_ns > self._sighted["time_ns"]:
            self._sighted = None
        if (found := self._found) is None:
            return None
        if trained_ns > found["time_ns"] + _SURVIVED_NS:
            # The job caught the exit, or Ray has given the process new work.
            self._found = None
        return self._message()

    def close(self) -> None:
        # The job can still hold a replacement, as after `from sys import exit`.
        self._is_closed = True
        for patches in (self._patches, *self._framework_patches.values()):
            patches.discard()

    def _message(self) -> bytes:
        body: wire.Failure = {"exception": self._found}
        return wire.encode(wire.MessageKind.FAILURE, body)

    def _report(self, error: BaseException | None) -> None:
        if error is None or self._is_closed or not is_failure(error):
            return
        found = describe(error)
        for earlier in (self._sighted, self._found):
            if earlier and {**earlier, "time_ns": 0} == {**found, "time_ns": 0}:
                found = earlier
        self._found = found
        self._send(self._message())

    def _check_program(self) -> None:
        error = vars(sys).get("last_value")
        # Prompts, notebooks and test runners also set `last_value`, and go on.
        if not isinstance(error, BaseException) or error.__traceback__ is None or hasattr(sys, "ps1"):
            return
        outermost = error.__traceback__.tb_frame
        if outermost.f_back is None and outermost.f_code.co_name in _PROGRAMS:
            self._report(error)
            self._has_ended_program = True

    def _before_exit(self, caller: FrameType, args: tuple[Any, ...]) -> None:
        # On any other thread, `sys.exit` ends only that thread.
        if threading.get_ident() == threading.main_thread().ident:
            self._before_immediate_exit(caller, args)

    def _before_immediate_exit(self, caller: FrameType, args: tuple[Any, ...]) -> None:
        """`torch.multiprocessing.spawn`, Hydra and many jobs catch the exception, and exit with an error."""
        self.check_program()
        status = args[0] if args else None
        # The status can be any object, and comparing a tensor waits for the GPU.
        if status is not None and (not isinstance(status, int) or status != 0):
            self._report(_handled_in(caller))

    def _before_printing(self, caller: FrameType, _: tuple[Any, ...]) -> None:
        """A child of `multiprocessing` prints the exception that has ended it."""
        if caller.f_globals.get("__name__") == "multiprocessing.process":
            self._report(_handled_in(caller))

    def _hook_frameworks(self) -> None:
        self._hook("torch.distributed", None, "destroy_process_group", self._sight)
        for module, owner, name in _RAY_HANDLERS:
            self._hook(module, owner, name, self._report)

    def _hook(
        self, module: str, owner: str | None, name: str, listener: Callable[[BaseException | None], None]
    ) -> None:
        """Once the module is imported, give the listener the current exception at each call of a function."""
        loaded = None if module in self._framework_patches else sys.modules.get(module)
        if loaded is None or getattr(loaded.__spec__, "_initializing", False):
            return

        def announcing(original: Function) -> Function:
            def announce(*args: Any, **kwargs: Any) -> Any:
                self._patches.attempt(listener, sys.exc_info()[1])
                return original(*args, **kwargs)

            return announce

        patches = self._framework_patches[module] = Patches(module)
        if (holder := vars(loaded).get(owner) if owner else loaded) is not None:
            patches.wrap(holder, name, announcing)
        patches.apply(True)

    def _sight(self, error: BaseException | None) -> None:
        """Keep the time. Destroying the groups makes the peers fail, perhaps before this rank has ended."""
        if error is not None and self._sighted is None and not self._is_closed:
            self._sighted = describe(error)


def _handled_in(frame: FrameType) -> BaseException | None:
    """Return the exception that this very function is handling. A signal handler can run inside another's."""
    _, error, trace = sys.exc_info()
    return error if trace is not None and trace.tb_frame is frame else None
