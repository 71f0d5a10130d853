"""Each membership's progress in its group, and whether any has just moved."""

import numpy as np

from rankwatch._internal.model.columns import Array
from rankwatch.v1.events_pb2 import WaitingCall
from stream_processors.engine.ingest.decoding import DecodedEvents
from stream_processors.engine.state.call_history import CallHistory
from stream_processors.engine.support.arrays import widen


class ProgressTable:
    """Arrays by membership, with the meanings of the `Progress` message."""

    def __init__(self) -> None:
        self.entered, self.completed, self.awaited_peer = np.zeros((3, 0), np.int64)
        self.device_queue = np.zeros(0, np.uint8)
        # In job time.
        self.reported = np.zeros(0)
        self.moved = False
        self.waiting_calls: dict[int, WaitingCall] = {}
        self.history = CallHistory()

    def update(self, events: DecodedEvents, memberships: int, now: float) -> None:
        self.entered = widen(self.entered, memberships, -1)
        self.completed = widen(self.completed, memberships, -1)
        self.awaited_peer = widen(self.awaited_peer, memberships, -1)
        self.reported = widen(self.reported, memberships, -np.inf)
        self.device_queue = widen(self.device_queue, memberships, 0)
        self.moved = False
        if progress := events.progress:
            membership = progress["membership"]
            known = np.isfinite(self.reported.take(membership))
            for name in ("entered", "completed", "awaited_peer"):
                numbers: Array = getattr(self, name)
                before = numbers.take(membership)
                changed = (before != progress[name]) & known
                if name == "completed":
                    # The probe looks this up only after a rank has stalled. A first value is not progress.
                    changed &= (before >= 0) & (progress[name] >= 0)
                self.moved = self.moved or bool(np.count_nonzero(changed))
                numbers[membership] = progress[name]
            self.device_queue[membership] = progress["device_queue"]
            self.reported[membership] = now
            for reported in membership.tolist() if self.waiting_calls else ():
                self.waiting_calls.pop(reported, None)
            self.waiting_calls.update(events.waiting_calls)
        self.history.add(events.operations, memberships)
