"""Times the collectives that Python code calls on a `ProcessGroup`.

The probe wraps the methods, and not the functions of `torch.distributed`: jobs import those functions by
name, and `torch.compile` recognises them by identity.
"""

from __future__ import annotations

import sys
import weakref
from functools import partial
from time import monotonic_ns
from typing import Any

from .. import wire
from ..support.patches import Function, Patches, dynamo_check
from .event_queue import MAX_ROWS, EventQueue
from .groups import UNKNOWN, Group, Groups

# An operation, the position of the argument that holds this rank's data, and the methods that issue it.
_COLLECTIVES = (
    (wire.ALL_REDUCE, 0, ["allreduce", "allreduce_coalesced"]),
    (wire.ALL_GATHER, 1, ["allgather", "allgather_coalesced", "allgather_into_tensor_coalesced"]),
    (wire.ALL_GATHER, 1, ["_allgather_base", "all_gather_single", "all_gather_single_coalesced"]),
    (wire.REDUCE_SCATTER, 1, ["reduce_scatter", "_reduce_scatter_base", "reduce_scatter_tensor_coalesced"]),
    (wire.REDUCE_SCATTER, 1, ["reduce_scatter_single", "reduce_scatter_single_coalesced"]),
    (wire.ALL_TO_ALL, 1, ["alltoall", "alltoall_base", "all_to_all_single"]),
    (wire.BROADCAST, 0, ["broadcast"]),
    (wire.BARRIER, 0, ["barrier"]),
    (wire.REDUCE, 0, ["reduce"]),
    (wire.GATHER, 1, ["gather"]),
    (wire.SCATTER, 0, ["scatter"]),
)


class Collectives:
    """The wrappers, installed only while calls are timed. They run with cold caches, so they avoid calls."""

    def __init__(self, torch: Any, groups: Groups, events: EventQueue) -> None:
        self.patches = Patches("times of collectives")
        self.is_timing = False
        self.calls = 0
        self._groups = groups
        self._events = events
        self._compiling = dynamo_check(torch)
        self._plain_tensors = (torch.Tensor, torch.nn.Parameter)
        self._c10d_globals = vars(torch.distributed.distributed_c10d)
        # By the `id` of the work: a weak reference to the work (it holds tensors), then its group and row.
        self._pending: dict[int, tuple[Any, Group, int, int, int, int, int]] = {}

        native = torch._C._distributed_c10d
        for op, position, names in _COLLECTIVES:
            for name in names:
                self.patches.wrap_native(native.ProcessGroup, name, partial(self._collective, op, position))
        self.patches.wrap_native(native.Work, "wait", self._wait)
        # DDP's buffer broadcast runs once per step and helps to find the culprit, so it is always timed.
        self.buffers = Patches("waits for DDP's buffers")
        self.buffers.wrap(torch.distributed, "_broadcast_coalesced", self._buffer_broadcast)

    def time_calls(self, wanted: bool) -> None:
        self.patches.apply(wanted)
        self.is_timing = wanted and not self.patches.fault
        if not wanted:
            self._pending.clear()

    def sweep(self) -> None:
        """Report, with no end time, the operations whose work the job has dropped without waiting."""
        for key, pending in self._pending.copy().items():
            if pending[0]() is None and self._pending.get(key) is pending:
                self._pending.pop(key, None)
                self._record_enqueued(*pending[1:])

    def describe(self, payload: Any) -> tuple[int, bool]:
        """Return the bytes in a tensor or in lists of them, and whether they are on a GPU."""
        while type(payload) is list and len(payload) == 1:
            payload = payload[0]
        # Reading any attribute of a tensor subclass could run the job's code.
        if type(payload) in self._plain_tensors:
            try:
                return payload.nbytes, payload.is_cuda
            except RuntimeError:  # It is sparse.
                return 0, payload.is_cuda
        if type(payload) is list:
            parts = [self.describe(part) for part in payload]
            return sum(size for size, _ in parts), any(on_gpu for _, on_gpu in parts)
        is_barrier = type(payload).__name__ == "BarrierOptions"
        return 0, not is_barrier or getattr(getattr(payload, "device", None), "type", "cuda") == "cuda"

    def issued(
        self, work: Any, group: Group, op: int, number: int, start_ns: int, peer: int, size: int
    ) -> None:
        """Record a call. If the host will see the operation end, keep the row until then."""
        self.calls += 1
        if not group.is_gloo or work is None:
            self._events.operation(group.id, wire.ENQUEUE, op, number, start_ns, start_ns, peer, size)
        elif len(self._pending) < MAX_ROWS:
            key = id(work)
            # New work can reuse the `id` of work that the job has dropped.
            if (abandoned := self._pending.get(key)) is not None:
                self._record_enqueued(*abandoned[1:])
            self._pending[key] = weakref.ref(work), group, op, number, start_ns, peer, size
        else:
            self._events.dropped += 1

    def _collective(self, op: int, position: int, original: Function) -> Function:
        compiling, find, patches = self._compiling, self._groups.find, self.patches

        def collective(process_group: Any, /, *args: Any, **kwargs: Any) -> Any:
            if compiling():
                return original(process_group, *args, **kwargs)
            group = None
            try:
                size, on_gpu = self.describe(args[position] if len(args) > position else kwargs.get("opts"))
                group = find(process_group, on_gpu)
            except Exception as error:
                patches.handle_error(error)
            start_ns = monotonic_ns()
            work = original(process_group, *args, **kwargs)
            try:
                # Calls that NCCL gathers into one launch share a number.
                if group and (number := group.number()) > group.recorded:
                    group.recorded = number
                    self.issued(work, group, op, number, start_ns, UNKNOWN, size)
            except Exception as error:
                patches.handle_error(error)
            return work

        return collective

    def _wait(self, original: Function) -> Function:
        compiling, take, patches = self._compiling, self._pending.pop, self.patches
        record, c10d_globals = self._events.operation, self._c10d_globals

        def wait(work: Any, /, *args: Any, **kwargs: Any) -> Any:
            pending = None if compiling() else take(id(work), None)
            if pending is None or pending[0]() is not work:
                return original(work, *args, **kwargs)
            _, group, op, number, start_ns, peer, size = pending
            is_message = op in (wire.SEND, wire.RECV)
            ended_unseen = False
            # `torch.distributed` waits right after the call. Other callers may do other work first.
            if sys._getframe(1).f_globals is not c10d_globals:
                if is_message:
                    start_ns = monotonic_ns()
                else:
                    ended_unseen = work.is_completed()
            result = original(work, *args, **kwargs)
            end_ns = monotonic_ns()
            try:
                if ended_unseen:
                    self._record_enqueued(*pending[1:])
                else:
                    if is_message and peer == UNKNOWN:
                        peer = work._source_rank()
                    record(group.id, wire.BLOCKING, op, number, start_ns, end_ns, peer, size)
                if not is_message and number > group.completed:
                    group.completed = number
            except Exception as error:
                patches.handle_error(error)
            return result

        return wait

    def _buffer_broadcast(self, original: Function) -> Function:
        """Before a forward pass, DDP broadcasts rank 0's buffers from C++ and waits for the broadcast."""

        def record(process_group: Any, tensors: Any, start_ns: int) -> None:
            size, on_gpu = self.describe(tensors)
            if group := self._groups.find(process_group, on_gpu):
                record_wait(self._events, group, wire.BROADCAST, start_ns, monotonic_ns(), size)

        def broadcast(*args: Any, **kwargs: Any) -> Any:
            if self._compiling() or len(args) < 2:
                return original(*args, **kwargs)
            start_ns = monotonic_ns()
            result = original(*args, **kwargs)
            self.buffers.attempt(record, args[0], args[1], start_ns)
            return result

        return broadcast

    def _record_enqueued(
        self, group: Group, op: int, number: int, start_ns: int, peer: int, size: int
    ) -> None:
        self._events.operation(group.id, wire.ENQUEUE, op, number, start_ns, start_ns, peer, size)


def record_wait(events: EventQueue, group: Group, op: int, start_ns: int, end_ns: int, size: int) -> None:
    """Record a wait for collectives that C++ code issued, under the number of the last collective."""
    number = group.number()
    if group.is_gloo:
        group.completed = number
    else:
        end_ns = start_ns
    if number > group.recorded:
        group.recorded = number
        events.operation(group.id, group.timing, op, number, start_ns, end_ns, UNKNOWN, size)
