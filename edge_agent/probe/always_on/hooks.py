"""All of the probe's hooks in torch. If a part fails or this torch lacks it, only that part is turned off."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from .. import wire
from ..support.patches import Patches, hide_from_compiler
from .collectives import Collectives
from .event_queue import EventQueue
from .flight_recorder import FlightRecorder
from .gradients import GradientWait
from .groups import Groups
from .send_recv import SendRecvHooks
from .steps import StepHooks

_T = TypeVar("_T")


class Hooks:
    """The constructor installs the hooks. After that, only the probe's thread calls this class."""

    def __init__(
        self, torch: Any, events: EventQueue, recorder: FlightRecorder, on_use: Callable[[], None]
    ) -> None:
        self.torch = torch
        self._faults: dict[str, str] = {}
        self.known_groups: Groups | None = None
        self._collectives: Collectives | None = None
        self._messages: SendRecvHooks | None = None
        self.steps: StepHooks | None = None
        self._patches: list[Patches] = []
        self._attempt("hooks in torch", lambda: self._install(events, recorder, on_use))

    @property
    def calls(self) -> int:
        return self._collectives.calls if self._collectives else 0

    @property
    def messages(self) -> int:
        """How many sends and receives there have been, timed or not."""
        return self._messages.count if self._messages else 0

    @property
    def trained_ns(self) -> int:
        """When the latest backward pass or optimizer step ended, or 0."""
        return self.steps.trained_ns if self.steps else 0

    def faults(self) -> list[str]:
        """Return which parts are off, and why."""
        return [*self._faults.values(), *(patches.fault for patches in self._patches if patches.fault)]

    def time_calls(self, wanted: bool) -> None:
        """Start or stop timing each collective, and remove any patches that have failed."""
        for patches in self._patches:
            if patches.fault:
                patches.apply(False)
        if self._collectives:
            self._collectives.time_calls(wanted)

    def groups(self) -> list[wire.GroupState]:
        # If sends and receives are no longer counted, the sequence numbers would be wrong.
        if not (self.known_groups and self._collectives and self._messages) or self._messages.patches.fault:
            return []
        self._collectives.sweep()
        return self._attempt("collectives", partial(self.known_groups.states, self.messages)) or []

    def waiting_calls(self) -> list[wire.WaitingCall]:
        """Return the collectives in which the rank has stalled, as of the last call of `groups`."""
        return self.known_groups.waiting_calls() if self.known_groups else []

    def phases(self, now_ns: int) -> dict[str, tuple[int, int]]:
        return self.steps.phases(now_ns) if self.steps and not self.steps.patches.fault else {}

    def gauges(self) -> dict[str, float]:
        """Return the loss and the allocator's figures, where there are new ones."""
        if not self.steps:
            return {}
        losses = self._attempt("losses", self.steps.loss.take)
        return {**(losses or {}), **(self._attempt("memory figures", self.steps.allocator.take) or {})}

    def remove(self) -> None:
        """Put torch back as it was."""
        self.time_calls(False)
        for patches in self._patches:
            patches.discard()
        if self.known_groups:
            self.known_groups.close()

    def _install(self, events: EventQueue, recorder: FlightRecorder, on_use: Callable[[], None]) -> None:
        torch = self.torch
        hide_from_compiler(torch)
        gradients = None
        if torch.distributed.is_available():
            groups = self.known_groups = Groups(torch, recorder, on_use)
            self._collectives = Collectives(torch, groups, events)
            self._messages = SendRecvHooks(torch, groups, events, self._collectives)
            gradients = GradientWait(torch, groups, events)
            self._patches += [self._messages.patches, self._collectives.buffers, gradients.patches]
        self.steps = StepHooks(torch, events, gradients, on_use)
        self._patches.append(self.steps.patches)
        for patches in self._patches:
            patches.apply(True)
        if self._collectives:
            self._patches.append(self._collectives.patches)

    def _attempt(self, part: str, function: Callable[[], _T]) -> _T | None:
        if part in self._faults:
            return None
        try:
            return function()
        except Exception as error:
            self._faults[part] = f"{part} are off after {error!r}"
            return None
