"""Wraps sends and receives, here called messages. The wrappers stay, as numbering must count them all."""

from __future__ import annotations

from functools import partial
from time import monotonic_ns
from typing import Any
from weakref import ref

from .. import wire
from ..support.patches import Function, Patches, dynamo_check
from .collectives import Collectives, record_wait
from .event_queue import MAX_ROWS, EventQueue
from .groups import UNKNOWN, Group, Groups

# Gloo's own count of collectives rises by two for a monitored barrier, which it builds from messages.
_MONITORED_BARRIER_NUMBERS = 2


class SendRecvHooks:
    """Counts every message, and also times messages while collectives are being timed."""

    def __init__(self, torch: Any, groups: Groups, events: EventQueue, collectives: Collectives) -> None:
        self.patches = Patches("sends and receives")
        self.count = 0
        self._groups = groups
        self._events = events
        self._collectives = collectives
        self._compiling = dynamo_check(torch)
        owner = torch._C._distributed_c10d.ProcessGroup
        self.patches.wrap_native(owner, "send", partial(self._message, wire.SEND, "dstRank"))
        self.patches.wrap_native(owner, "recv", partial(self._message, wire.RECV, "srcRank"))
        self.patches.wrap_native(owner, "recv_anysource", partial(self._message, wire.RECV, None))
        self.patches.wrap_native(owner, "monitored_barrier", self._monitored_barrier)

    def _message(self, op: int, peer_name: str | None, original: Function) -> Function:
        compiling, patches, collectives = self._compiling, self.patches, self._collectives
        find, sole = self._groups.find, self._groups.sole

        def message(process_group: Any, /, *args: Any, **kwargs: Any) -> Any:
            if compiling():
                return original(process_group, *args, **kwargs)
            is_timing = collectives.is_timing
            group = None if is_timing else sole.get(id(process_group))
            try:
                if group is None:
                    size, on_gpu = collectives.describe(args[0] if args else kwargs.get("tensors"))
                    group = find(process_group, on_gpu)
                # Once we know how much a message adds to the counter, there is no need to call the backend.
                count = group.read_counter() if group and group.per_message is None else None
            except Exception as error:
                patches.handle_error(error)
                group = None
            if group is None:
                return original(process_group, *args, **kwargs)
            start_ns = monotonic_ns() if is_timing else 0
            group.skipping = True
            try:
                work = original(process_group, *args, **kwargs)
            except BaseException:
                group.lose_count()
                raise
            try:
                if count is None:
                    group.skipped += group.per_message or 0
                    group.skipping = False
                else:
                    group.skip_message(count)
                self.count += 1
                if peer_name is None:
                    # `recv_anysource` names no peer, so the counts for each peer are no longer reliable.
                    peer, group.messages = UNKNOWN, None
                else:
                    peer = args[1] if len(args) > 1 else kwargs[peer_name]
                    if group.is_gloo and len(group.exchanges) < MAX_ROWS:
                        group.exchanges[id(work)] = ref(work), peer
                number, counts = UNKNOWN, group.messages
                if counts is not None:
                    number = counts[op, peer] = counts.get((op, peer), 0) + 1
                if is_timing:
                    collectives.issued(work, group, op, number, start_ns, peer, size)
            except Exception as error:
                patches.handle_error(error)
            return work

        return message

    def _monitored_barrier(self, original: Function) -> Function:
        def enter(process_group: Any) -> tuple[Group, int] | None:
            group = self._groups.find(process_group, False)
            if not group or not group.is_gloo:
                return None
            group.skipping = True
            group.completed = group.number()
            group.entered = group.completed + _MONITORED_BARRIER_NUMBERS
            return group, group.read_counter()

        def leave(group: Group, count: int, start_ns: int) -> None:
            group.skip(count, _MONITORED_BARRIER_NUMBERS)
            record_wait(self._events, group, wire.BARRIER, start_ns, monotonic_ns(), 0)

        def barrier(process_group: Any, /, *args: Any, **kwargs: Any) -> Any:
            entered = self.patches.attempt(enter, process_group)
            if entered is None:
                return original(process_group, *args, **kwargs)
            start_ns = monotonic_ns()
            try:
                result = original(process_group, *args, **kwargs)
            except BaseException:
                entered[0].lose_count()
                raise
            self.patches.attempt(leave, *entered, start_ns)
            return result

        return barrier
