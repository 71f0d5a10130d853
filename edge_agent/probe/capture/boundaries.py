"""Finds the boundaries between steps, where a capture starts and stops, and measures the latest step."""

from __future__ import annotations

import time
from typing import Any

from ..always_on.groups import Group, Groups
from ..always_on.steps import StepHooks
from ..capture_wire import LatestStep
from ..memory.heap_snapshots import HeapSnapshots
from ..support.cuda_readings import is_capturing_graph
from ..support.object_search import instances, with_subclasses
from ..support.patches import Function, Patches, compile_check

_OPTIMIZER_RANGE = "Optimizer.step#"
# If no optimizer step is seen for this long, the optimizer is compiled or not in use.
_OPTIMIZER_TIMEOUT_NS = 30 * 10**9


class StepBoundaries:
    """A step ends where the optimizer's range in a trace ends or, with no optimizer, after a backward pass.

    This class is a `StepListener`. `on_loss(loss)` and `on_boundary(optimizer or None)` run on the training
    thread.
    """

    def __init__(
        self, torch: Any, steps: StepHooks, groups: Groups | None, on_loss: Function, on_boundary: Function
    ) -> None:
        self.patches = Patches("steps of a capture")
        self.backward_passes = 0
        self.by_backward = False
        self._torch = torch
        self._steps = steps
        self._groups = groups
        self._on_loss = on_loss
        self._on_boundary = on_boundary
        self._compiling = compile_check(torch)
        self._built_ns = time.monotonic_ns()
        self._has_optimizer: bool | None = None
        self._stepped: Any = None
        self._depth = 0
        # The time and each group's local sequence number, at the last two boundaries.
        self._latest: list[tuple[int, dict[Group, int]]] = []
        ranges = torch.autograd.profiler.record_function
        self.patches.wrap(ranges, "__enter__", self._entering)
        self.patches.wrap(ranges, "__exit__", self._leaving)
        self.patches.apply(True)
        steps.listener = self

    def close(self) -> None:
        self._steps.listener = None
        HeapSnapshots.steps_seen = None
        self.patches.discard()

    def number(self, name: str, back: int = 0) -> int:
        """Return a group's shared sequence number at the latest boundary (or `back` before it), or -1."""
        numbers = self._latest[-1 - back][1] if len(self._latest) > back else {}
        return next((n - g.base for g, n in numbers.items() if g.base >= 0 and _name(g) == name), -1)

    def pace(self) -> list[LatestStep]:
        """Return the latest step, if a whole one has been seen."""
        if len(latest := self._latest) < 2:
            return []
        (start_ns, before), (end_ns, after) = latest
        # If a group is older than the probe, its shared numbers are known only after a report or two.
        if any(group.skips is not None and n > before.get(group, n) for group, n in after.items()):
            return []
        groups = {
            _name(group): (number - group.base, number - before[group], group.size)
            for group, number in after.items()
            if group.base >= 0 and number > before.get(group, number)
        }
        return [LatestStep(end_ns=end_ns, step_ns=end_ns - start_ns, groups=groups)]

    def check_fallback(self) -> None:
        """Count backward passes as steps if the job shows no optimizer step."""
        if self.backward_passes < 2 or self._latest or self.by_backward:
            return
        if self._has_optimizer is None:
            self._has_optimizer = instances(*with_subclasses(self._torch.optim.Optimizer)) != []
        is_overdue = time.monotonic_ns() - self._built_ns > _OPTIMIZER_TIMEOUT_NS
        self.by_backward = is_overdue or not self._has_optimizer

    def before_backward(self, loss: Any) -> None:
        self.patches.attempt(self._on_loss, loss)

    def after_backward(self) -> None:
        self.backward_passes += 1
        if self.by_backward:
            self.patches.attempt(self._end_step, None)

    def after_optimizer(self, optimizer: Any) -> None:
        if not self.by_backward:
            self._stepped = optimizer

    def _end_step(self, optimizer: Any) -> None:
        # The capture's own work must not become part of the job's CUDA graph.
        if is_capturing_graph(self._torch):
            return
        numbers = {group: group.number() for group in self._groups.known()} if self._groups else {}
        self._latest = [*self._latest[-1:], (time.time_ns(), numbers)]
        HeapSnapshots.steps_seen = (HeapSnapshots.steps_seen or 0) + 1
        self._on_boundary(optimizer)

    def _is_optimizer_range(self, span: Any) -> bool:
        return not self._compiling() and type(span.name) is str and span.name.startswith(_OPTIMIZER_RANGE)

    def _entering(self, original: Function) -> Function:
        def enter(span: Any) -> Any:
            if self._is_optimizer_range(span):
                self._depth += 1
            return original(span)

        return enter

    def _leaving(self, original: Function) -> Function:
        def leave(span: Any, *error: Any) -> Any:
            result = original(span, *error)
            # One optimizer may step inside another's step.
            if self._is_optimizer_range(span):
                self._depth = max(self._depth - 1, 0)
                if not self._depth and self._stepped is not None:
                    optimizer, self._stepped = self._stepped, None
                    self.patches.attempt(self._end_step, optimizer)
            return result

        return leave


def _name(group: Group) -> str:
    return f"{group.name}:{group.counter}" if group.counter else group.name
