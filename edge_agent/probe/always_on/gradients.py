"""Times DDP's wait for its gradients.

DDP issues its all-reduces from C++ during the backward pass, and waits for them in a callback that it queues
with the autograd engine. Callbacks run in the order in which they were queued. So the probe queues its own
callback at the start of the pass, and that callback runs just before DDP's wait.
"""

from __future__ import annotations

import sys
import weakref
from time import monotonic_ns
from typing import Any, NamedTuple

from .. import wire
from ..support.patches import Function, Patches, compile_check
from .collectives import record_wait
from .event_queue import EventQueue
from .groups import Group, Groups


class _Arrival(NamedTuple):
    time_ns: int
    numbers: list[int]


class _Reduction(NamedTuple):
    # The number of the group's latest collective before it.
    number: int
    size: int
    # A pipeline reduces once for each of the rank's stages, so there the optimizer marks the step.
    ends_step: bool


class GradientWait:
    """Follows the backward passes for which DDP's reducer has been prepared."""

    def __init__(self, torch: Any, groups: Groups, events: EventQueue) -> None:
        self.patches = Patches("waits for DDP's gradients")
        self._torch = torch
        self._groups = groups
        self._events = events
        self._compiling = compile_check(torch)
        self._engine = torch.autograd.Variable._execution_engine
        # Bytes of gradient, and whether they are on a GPU, for each DDP module.
        self._payloads: weakref.WeakKeyDictionary[Any, tuple[int, bool]] = weakref.WeakKeyDictionary()
        # By the `id` of its reducer, each DDP module whose last forward pass ran under `no_sync`.
        self._unsynced: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        # The groups that are about to reduce gradients.
        self._expected: weakref.WeakKeyDictionary[Group, _Reduction] = weakref.WeakKeyDictionary()
        self._arrivals: list[_Arrival] = []
        self.patches.wrap(torch.nn.parallel.DistributedDataParallel, "_post_forward", self._post_forward)
        self.patches.wrap_native(torch._C._distributed_c10d.Reducer, "prepare_for_backward", self._prepare)

    def before_backward(self, root: Any) -> Any:
        """Hook the end of the pass's computation. Return a handle to remove afterwards, or None."""
        if not self._expected:
            return None
        compiled = sys.modules.get("torch._dynamo.compiled_autograd")
        node = root.grad_fn if isinstance(root, self._torch.Tensor) else None
        # Compiled autograd would trace the hook into its graph.
        if node is None or getattr(compiled, "compiled_autograd_enabled", False):
            return None
        return node.register_prehook(self._queue_callback)

    def after_backward(self, end_ns: int) -> bool:
        """Record DDP's wait at the end of an outermost backward pass, and return whether it ends a step."""
        arrivals, self._arrivals = self._arrivals, []
        if not arrivals:
            return False
        expected = list(self._expected.items())
        numbers = [group.number() for group, _ in expected]
        # Under reentrant checkpointing the wait can fall at the end of an inner pass.
        arrival = next((each for each in arrivals if each.numbers == numbers), arrivals[-1])
        ends_step = False
        for (group, reduction), number in zip(expected, numbers):
            if number > reduction.number:
                ends_step |= reduction.ends_step
                del self._expected[group]
                record_wait(self._events, group, wire.ALL_REDUCE, arrival.time_ns, end_ns, reduction.size)
        if ends_step:
            self._events.mark(wire.GRADIENTS_QUEUED, arrival.time_ns)
        return ends_step

    def _post_forward(self, original: Function) -> Function:
        def post_forward(ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not self._compiling():
                self.patches.attempt(self._after_forward, ddp)
            return original(ddp, *args, **kwargs)

        return post_forward

    def _prepare(self, original: Function) -> Function:
        """Torch's pipeline schedules run all forward passes under `no_sync`, and call this themselves."""

        def prepare_for_backward(reducer: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not self._compiling() and (ddp := self._unsynced.get(id(reducer))) is not None:
                self.patches.attempt(self._expect, ddp, False)
            return original(reducer, *args, **kwargs)

        return prepare_for_backward

    def _after_forward(self, ddp: Any) -> None:
        if not ddp.require_backward_grad_sync:
            self._unsynced[id(ddp.reducer)] = ddp
        elif self._torch.is_grad_enabled():
            self._unsynced.pop(id(ddp.reducer), None)
            self._expect(ddp, True)

    def _expect(self, ddp: Any, ends_step: bool) -> None:
        if ddp not in self._payloads:
            trained = [parameter for parameter in ddp._module_parameters if parameter.requires_grad]
            self._payloads[ddp] = sum(p.numel() * p.element_size() for p in trained), ddp.device_type != "cpu"
        size, on_gpu = self._payloads[ddp]
        if group := self._groups.find(ddp.process_group, on_gpu):
            self._expected[group] = _Reduction(group.number(), size, ends_step)

    def _queue_callback(self, _gradients: Any) -> None:
        self.patches.attempt(self._engine.queue_callback, self._callback)

    def _callback(self) -> None:
        self.patches.attempt(self._arrive)

    def _arrive(self) -> None:
        numbers = [group.number() for group in self._expected]
        if not self._arrivals or self._arrivals[-1].numbers != numbers:
            self._arrivals.append(_Arrival(monotonic_ns(), numbers))
