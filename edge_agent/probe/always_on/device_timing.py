"""Measures how long NCCL's operations take on the GPU, with PyTorch's own timing.

PyTorch always records an end event for each operation. With timing on, it also records a start event, and its
watchdog stores the duration in the Flight Recorder. This covers calls from C++ too. PyTorch cannot switch
timing off again.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterator

from .. import wire
from .event_queue import MAX_ROWS
from .flight_recorder import FlightRecorder, NcclGroup
from .flight_records import FlightRecord
from .groups import MAX_GROUPS, UNKNOWN

_INTERVAL_NS = 10**9
_UNSAFE_WATCHDOG = (
    "before PyTorch 2.9, timing that stays on can break a later capture of a CUDA graph: "
    "start the job with `rankwatch run --device-timing`"
)
_RECORDER_OFF = "the Flight Recorder is off: start the job with TORCH_FR_BUFFER_SIZE=2000"
# If the Flight Recorder has no entries after this many collectives, it is off.
_COLLECTIVES_BEFORE_CHECK = 8


class DeviceTiming:
    """Only the probe's thread uses this. `is_permanent` is true if the probe stays until the job ends."""

    def __init__(self, recorder: FlightRecorder, *, is_permanent: bool) -> None:
        self._recorder = recorder
        self._is_permanent = is_permanent
        self._fault = ""
        self._since_ns = time.time_ns()
        self._due_ns = 0
        self._dumps = recorder.dumps
        # The keys of the operations in the last dump, which have been reported already.
        self._reported: set[tuple[int, int]] = set()

    def poll(self, *, has_reader: bool, is_last: bool) -> bytes | None:
        """Switch timing on for new groups. If a message is due, return it with the new durations."""
        if time.monotonic_ns() < self._due_ns and not is_last:
            return None
        # Slightly under the interval, so that the poll falls on the same report in each second.
        self._due_ns = time.monotonic_ns() + int(0.9 * _INTERVAL_NS)
        memberships: list[wire.GroupMembership] = []
        rows: list[bytes] = []
        try:
            groups = self._recorder.groups()[:MAX_GROUPS]
            if groups and not self._refusal():
                memberships = [_membership(group) for group in groups]
                self._switch_on(groups)
                rows = self._read(groups, is_last) if has_reader else []
        except Exception as error:
            self._fault = f"it is off after {error!r}"[:300]
            groups = []
        fault = self._refusal() if groups or self._fault else ""
        body: wire.DeviceTimes = {"groups": memberships, "fault": fault}
        return wire.encode(wire.MessageKind.DEVICE_TIMES, body, b"".join(rows[-MAX_ROWS:]))

    def _refusal(self) -> str:
        is_on_already = os.environ.get("TORCH_NCCL_ENABLE_TIMING") == "1"
        if not (self._is_permanent or is_on_already or self._recorder.has_safe_watchdog):
            return _UNSAFE_WATCHDOG
        return self._fault or self._recorder.refusal()

    def _switch_on(self, groups: list[NcclGroup]) -> None:
        collectives = sum(group.backend._get_sequence_number_for_group() for group in groups)
        if collectives >= _COLLECTIVES_BEFORE_CHECK and not self._recorder.has_entries():
            self._fault = _RECORDER_OFF
            return
        self._recorder.is_timing = True
        for group in groups:
            group.process_group._enable_collectives_timing()

    def _read(self, groups: list[NcclGroup], is_last: bool) -> list[bytes]:
        record = self._recorder.read(is_last=is_last)
        if record is None or self._dumps == self._recorder.dumps:
            return []
        self._dumps = self._recorder.dumps
        return [row for _, row in sorted(self._new_rows(record, {group.backend.uid for group in groups}))]

    def _new_rows(self, record: FlightRecord, groups: set[int]) -> Iterator[tuple[int, bytes]]:
        """A row starts when the host queued the operation, because PyTorch keeps no GPU start time."""
        reported, self._reported = self._reported, set(record.timed)
        to_monotonic_ns = time.monotonic_ns() - time.time_ns()
        for key, (group, op, number, queued_ns, length_ns, peer, size) in record.timed.items():
            if op and key not in reported and queued_ns >= self._since_ns and group in groups:
                start_ns = queued_ns + to_monotonic_ns
                row = (op, UNKNOWN if number is None else number, start_ns, start_ns + length_ns, peer, size)
                yield start_ns, wire.ROW.pack(group, wire.DEVICE_DURATION, *row)


def _membership(group: NcclGroup) -> wire.GroupMembership:
    rank, size = group.process_group.rank(), group.process_group.size()
    return {"id": group.backend.uid, "name": group.name, "rank": rank, "size": size}
