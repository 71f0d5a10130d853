"""Steps and their phases, on the host's clock.

Only four points are hooked: fetching a batch, the backward pass, the end of an optimizer's step, and the
replay of a CUDA graph. A hook on modules would cost something for each layer and would change what
`torch.compile` sees.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from time import monotonic_ns
from typing import Any, Protocol

from .. import wire
from ..support.cuda_readings import Allocator
from ..support.patches import Function, Patches, compile_check
from .event_queue import EventQueue
from .gradients import GradientWait
from .losses import Losses

# One optimizer marks the steps. If other optimizers step this often without it, one of them takes over.
_MAX_OTHER_STEPS = 16
# ZeRO-3 steps its optimizer once for each part of the model, and those count as one step. After this many
# with no backward pass, assume that the job gets its gradients in another way, and count each step.
_MAX_PARTS_OF_A_STEP = 64
# A server replays thousands of graphs a second. One mark per interval is enough to show progress.
_GRAPH_MARK_INTERVAL_NS = 2_000_000


class StepListener(Protocol):
    """A capture that follows the job's steps.

    `StepHooks` calls these methods on the training thread: around each outermost backward pass, and once per
    step, after the optimizer has done its work. The job waits for them, so they must not block. `loss` is
    None if the job gave the pass its own gradients. An exception turns the step hooks off.
    """

    def before_backward(self, loss: Any) -> None: ...

    def after_backward(self) -> None: ...

    def after_optimizer(self, optimizer: Any) -> None: ...


class _Stopwatch:
    """A running total. Another thread can read it at any moment, because `state` is replaced as a whole."""

    def __init__(self) -> None:
        self.state = (0, 0)

    def start(self, now_ns: int) -> None:
        self.state = (self.state[0], now_ns)

    def stop(self, now_ns: int) -> None:
        self.state = (self.read(now_ns), 0)

    def read(self, now_ns: int) -> int:
        total_ns, since_ns = self.state
        return total_ns + (max(now_ns - since_ns, 0) if since_ns else 0)


class StepHooks:
    """The hooks and their totals. `on_step` is called in each backward pass and optimizer step."""

    def __init__(
        self, torch: Any, events: EventQueue, gradients: GradientWait | None, on_step: Callable[[], None]
    ) -> None:
        self.patches = Patches("step phases")
        self.loss = Losses(torch, events)
        self.allocator = Allocator(torch)
        self.listener: StepListener | None = None
        self._events = events
        self._gradients = gradients
        self._on_step = on_step
        self._compiling = compile_check(torch)
        self._trainer = threading.main_thread().ident
        self._data, self._backward = _Stopwatch(), _Stopwatch()
        # (time, total wait for data) when the last phase ended. The time since then, minus waits for data,
        # counts towards the phase that ends next.
        self._boundary = (0, 0)
        self._forward_ns = self._optimizer_ns = 0
        self._last_totals: dict[str, tuple[int, int]] = {}
        self._main_optimizer = 0
        self._other_steps = _MAX_OTHER_STEPS
        self._is_marked = False
        self._steps_since_backward = _MAX_PARTS_OF_A_STEP
        self._graph_marked_ns = 0

        loading = torch.utils.data.dataloader
        self.patches.wrap(loading.DataLoader, "__iter__", self._fetch)
        self.patches.wrap(loading._BaseDataLoaderIter, "__next__", self._fetch)
        self.patches.wrap(torch.autograd, "backward", self._backward_pass)
        self.patches.wrap(torch.autograd.Variable, "_execution_engine", self._engine)
        self.patches.wrap(torch.cuda.CUDAGraph, "replay", self._replay)
        # Avoid a global step hook: adding or removing one raises in a job that is iterating over the hooks.
        self.patches.wrap(torch.optim.Optimizer, "_optimizer_step_code", self._optimizer_step)

    @property
    def trained_ns(self) -> int:
        return self._boundary[0]

    def phases(self, now_ns: int) -> dict[str, tuple[int, int]]:
        """Return each phase's running total, and the time up to which it has been added up."""
        return {
            "data_wait": (self._data.read(now_ns), now_ns),
            "backward": (self._backward.read(now_ns), now_ns),
            **self._last_totals,
        }

    def _fetch(self, original: Function) -> Function:
        data = self._data

        def fetch(loader: Any) -> Any:
            # No step waits directly for a nested loader, or for a loader on a prefetching thread.
            if self._compiling() or data.state[1] or threading.get_ident() != self._trainer:
                return original(loader)
            self.patches.attempt(self.allocator.observe_if_overdue, self.loss.device)
            try:
                data.start(monotonic_ns())
                return original(loader)
            finally:
                data.stop(monotonic_ns())

        return fetch

    def _backward_pass(self, original: Function) -> Function:
        def backward(*args: Any, **kwargs: Any) -> Any:
            if self._compiling():
                return original(*args, **kwargs)
            roots = args[0] if args else kwargs.get("tensors")
            root = roots[0] if type(roots) in (list, tuple) and roots else roots
            is_outermost = not self._backward.state[1]
            handle = None
            try:
                if is_outermost:
                    seeds = args[1] if len(args) > 1 else kwargs.get("grad_tensors")
                    seed = seeds[0] if type(seeds) in (list, tuple) and seeds else seeds
                    self.patches.attempt(self._begin_backward, root if seed is None else None)
                if self._gradients:
                    handle = self._gradients.patches.attempt(self._gradients.before_backward, root)
                return original(*args, **kwargs)
            finally:
                if handle is not None:
                    handle.remove()
                if is_outermost:
                    self.patches.attempt(self._end_backward)

        return backward

    def _engine(self, original: Any) -> Any:
        """Megatron calls the autograd engine directly. It is stateless and cannot be patched: replace it."""
        run, stopwatch = original.run_backward, self._backward
        timed = self._backward_pass(run)

        def run_backward(_: Any, /, *args: Any, **kwargs: Any) -> Any:
            # Skip `torch.autograd.backward`, which is timed already, and `torch.autograd.grad`, which is not
            # the backward pass of a step.
            is_direct = kwargs.get("accumulate_grad") and not stopwatch.state[1]
            return (timed if is_direct else run)(*args, **kwargs)

        return type(type(original).__name__, (type(original),), {"run_backward": run_backward})()

    def _replay(self, original: Function) -> Function:
        def replay(graph: Any) -> Any:
            now_ns = monotonic_ns()
            if now_ns >= self._graph_marked_ns + _GRAPH_MARK_INTERVAL_NS:
                self._graph_marked_ns = now_ns
                self._events.mark(wire.GRAPH_LAUNCH, now_ns)
                self.patches.attempt(self.allocator.observe, self.loss.device)
            return original(graph)

        return replay

    def _begin_backward(self, loss: Any) -> None:
        self._on_step()
        self._trainer = threading.get_ident()
        now_ns = monotonic_ns()
        self._forward_ns += self._cross_boundary(now_ns)
        self._backward.start(now_ns)
        self._events.mark(wire.BACKWARD, now_ns)
        self._steps_since_backward = 0
        self.loss.observe(loss, now_ns)
        self.allocator.observe(self.loss.device)
        if listener := self.listener:
            listener.before_backward(loss)

    def _end_backward(self) -> None:
        now_ns = monotonic_ns()
        self._backward.stop(now_ns)
        self._cross_boundary(now_ns)
        if self._gradients and self._gradients.patches.attempt(self._gradients.after_backward, now_ns):
            self._is_marked = True
            self.loss.begin_step(now_ns)
        if listener := self.listener:
            listener.after_backward()

    def _optimizer_step(self, original: Function) -> Function:
        steps = self

        # PyTorch's profiler raises in the job unless `self` in this frame is the optimizer.
        def step_code(self: Any) -> Any:
            # Ignore optimizer steps inside the backward pass: there is one for each parameter.
            if not steps._compiling() and not steps._backward.state[1]:
                steps.patches.attempt(steps._end_step, self)
            return original(self)

        return step_code

    def _end_step(self, optimizer: Any) -> None:
        self._on_step()
        now_ns = monotonic_ns()
        self._optimizer_ns += self._cross_boundary(now_ns)
        if id(optimizer) != self._main_optimizer and self._other_steps < _MAX_OTHER_STEPS:
            self._other_steps += 1
            return
        self._main_optimizer, self._other_steps = id(optimizer), 0
        self._last_totals = {"forward": (self._forward_ns, now_ns), "optimizer": (self._optimizer_ns, now_ns)}
        self._steps_since_backward += 1
        if 1 < self._steps_since_backward <= _MAX_PARTS_OF_A_STEP:
            return
        if not self._is_marked:
            self._events.mark(wire.STEP, now_ns)
            self.loss.begin_step(now_ns)
        self._is_marked = False
        if listener := self.listener:
            listener.after_optimizer(optimizer)

    def _cross_boundary(self, now_ns: int) -> int:
        since_ns, data_ns = self._boundary
        self._boundary = now_ns, self._data.read(now_ns)
        return max(now_ns - since_ns - (self._boundary[1] - data_ns), 0) if since_ns else 0
