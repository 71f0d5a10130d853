"""Turns the reports of a rank's probe into readings. A job can send anything, so everything is checked."""

import math
from collections.abc import Sequence
from typing import TypeVar, cast

import msgspec
import numpy as np

from edge_agent.collector import GroupProgress, Membership, RankReading
from edge_agent.probe import wire
from edge_agent.probe.always_on.event_queue import MAX_MARKS
from edge_agent.probe.always_on.groups import MAX_GROUPS, MAX_WAITING_CALLS
from rankwatch._internal.model.batches import MAX_NAME_LENGTH, MAX_RANKS, MAX_SEQ, MAX_TIME_NS
from rankwatch._internal.model.columns import Array
from rankwatch.v1 import measures_pb2 as measures
from rankwatch.v1.anomaly_pb2 import Frame
from rankwatch.v1.events_pb2 import DeviceQueue, Mark, Op, Timing, UncaughtException, WaitingCall

SOURCE = "probe"

_ROW = np.dtype(
    [
        *(("group", "<u4"), ("timing", "u1"), ("op", "u1"), ("seq", "<i8")),
        *(("start_ns", "<i8"), ("end_ns", "<i8"), ("peer", "<i4"), ("size_bytes", "<i8")),
    ]
)
_TIMINGS = (wire.BLOCKING, wire.ENQUEUE, wire.DEVICE_DURATION)
_PHASES = {
    "data_wait": measures.MEASURE_DATA_WAIT_RATIO,
    "forward": measures.MEASURE_FORWARD_RATIO,
    "backward": measures.MEASURE_BACKWARD_RATIO,
    "optimizer": measures.MEASURE_OPTIMIZER_RATIO,
    "gc_pause": measures.MEASURE_GC_PAUSE_RATIO,
}
_GAUGES = {
    "loss": measures.MEASURE_LOSS,
    "gpu_allocated_bytes": measures.MEASURE_GPU_ALLOCATED_BYTES,
    "gpu_reserved_bytes": measures.MEASURE_GPU_RESERVED_BYTES,
}
# Longer than any timeout on a collective that is in use.
_MAX_AGE_NS = 24 * 3600 * 10**9
# Far above what a rank can do between two ticks. It keeps a false count from overflowing a batch's sum.
_MAX_COUNT = 1 << 32
_MAX_FAULT_LENGTH = 300
_MAX_LINE = 2**31 - 1
_UNNUMBERED = (
    "the numbers of a gloo group's collectives cannot be matched with other ranks': "
    "start the job with `rankwatch run`, or leave the Flight Recorder on"
)
_IMPOSSIBLE_GROUP = "a group has an impossible name, size or number"
# A probe that is silent for this long is in a stopped process, or waits for a GIL that is never released.
_SILENCE_NS = 2 * 10**9
# The probe reports a graph launch at most this long after the uprobe has reported the same launch.
_UPROBES_TRUSTED_NS = 5 * 10**9

_T = TypeVar("_T")
_Groups = Sequence[wire.GroupMembership]


class ProbeReports:
    """The reports of one connection. `clock_offset_ns` is the job's monotonic clock minus the agent's."""

    def __init__(self, clock_offset_ns: int) -> None:
        self._offset_ns = clock_offset_ns
        self._latest: wire.Report | None = None
        self._phases_read: dict[str, tuple[int, int]] = {}
        self._calls = self._watched_ns = self._partial_until_ns = 0
        # The losses that the probe has read during this tick, and how many of them were not finite.
        self._losses = self._losses_not_finite = 0.0
        self._rows: dict[Membership, list[Array]] = {}
        self._marks: list[tuple[Mark.ValueType, int]] = []
        # Until this time, graph launches are assumed to be marked by the uprobes.
        self._uprobe_launches_until_ns = 0
        self._memberships: set[Membership] = set()
        self._unnumbered = ""
        # The probe's latest message about device timing.
        self.device_times: wire.DeviceTimes | None = None

    @property
    def has_reported(self) -> bool:
        return self._latest is not None

    @property
    def fault(self) -> str:
        """The probe's description of the features that it has switched off."""
        text = "; ".join(self._latest["faults"])[:_MAX_FAULT_LENGTH] if self._latest else ""
        if not text and self.device_fault:
            text = f"collectives cannot be timed on the GPU: {self.device_fault}"
        return _printable(text or self._unnumbered)

    @property
    def device_fault(self) -> str:
        """Why the probe times nothing on the GPU, though it was asked to."""
        return _printable(self.device_times["fault"][:_MAX_FAULT_LENGTH]) if self.device_times else ""

    def add(self, text: bytes, rows: bytes, reading: RankReading, now_ns: int) -> None:
        """Add a report. If it is invalid, raise `ValueError` and keep none of it."""
        report = _decode(text, wire.Report)
        _check(report)
        earliest_ns, latest_ns = now_ns + self._offset_ns - _MAX_AGE_NS, now_ns + self._offset_ns
        if not earliest_ns <= report["time_ns"] <= latest_ns:
            raise ValueError("its time does not match the process's clock")
        previous, self._latest = self._latest, report
        if previous is None:
            self._phases_read = report["phases"].copy()
        else:
            reading.dropped_events += min(max(report["dropped"] - previous["dropped"], 0), _MAX_COUNT)
            if report["watched"]:
                self._calls += max(report["calls"] - previous["calls"], 0)
                self._watched_ns += max(report["time_ns"] - previous["time_ns"], 0)
        # If the job made no progress, nothing was missed. A hang must not look like a gap in the data.
        is_unseen = not report["watched"] and (previous is None or _moved(previous, report))
        self._partial_until_ns = now_ns + _SILENCE_NS if is_unseen else 0
        reading.partial |= is_unseen
        self._marks += [
            (Mark.ValueType(mark), time_ns - self._offset_ns)
            for mark, time_ns in report["marks"]
            if wire.STEP <= mark <= wire.LOSS_NOT_FINITE and earliest_ns <= time_ns <= latest_ns
        ]
        self._count_losses(report["gauges"], reading)
        for name, value in report["gauges"].items():
            if name in _GAUGES and math.isfinite(value) and (value >= 0 or name == "loss"):
                reading.samples[_GAUGES[name]] = value
        self._add_rows(rows, report["groups"], reading, now_ns)

    def add_device_times(self, text: bytes, rows: bytes, reading: RankReading, now_ns: int) -> None:
        """Like `add`, for a message with the durations of operations on the GPU."""
        times = _decode(text, wire.DeviceTimes)
        _check_groups(times["groups"])
        self.device_times = times
        self._add_rows(rows, times["groups"], reading, now_ns)

    def add_failure(self, text: bytes, reading: RankReading, now_ns: int) -> None:
        """Like `add`, for a message with the exception that has ended the rank's training."""
        found = _decode(text, wire.Failure)["exception"]
        reading.exception = None
        if found is not None:
            reading.exception = UncaughtException(
                time_ns=min(max(found["time_ns"] - self._offset_ns, now_ns - _MAX_AGE_NS), now_ns),
                type=wire.as_text(found["type"]),
                message=wire.as_text(found["message"]),
                location=_frame(found["location"]),
            )

    def _count_losses(self, gauges: dict[str, float], reading: RankReading) -> None:
        read, not_finite = gauges.get("losses", 0), gauges.get("losses_not_finite", 0)
        if 0 <= not_finite <= read and 0 < read <= _MAX_COUNT:
            self._losses += read
            self._losses_not_finite += not_finite
            reading.samples[measures.MEASURE_LOSS_NOT_FINITE_RATIO] = self._losses_not_finite / self._losses
            # An earlier report's loss is out of date, even if this report has no finite one.
            reading.samples.pop(measures.MEASURE_LOSS, None)

    def _valid_rows(self, table: Array, now_ns: int) -> Array:
        earliest_ns, latest_ns = now_ns + self._offset_ns - _MAX_AGE_NS, now_ns + self._offset_ns
        starts, ends = table["start_ns"], table["end_ns"]
        valid = (earliest_ns <= starts) & (starts <= ends) & (ends <= latest_ns) & (table["size_bytes"] >= 0)
        valid &= (table["op"] >= wire.ALL_REDUCE) & (table["op"] <= wire.SCATTER)
        valid &= (table["seq"] >= -1) & (table["seq"] < MAX_SEQ) & (table["peer"] >= -1)
        return np.asarray(table[valid])

    def finish(self, reading: RankReading, now_ns: int) -> tuple[int, int]:
        """Add the tick's operations, phases and progress. Return the calls timed and the ns watched."""
        for membership, parts in self._rows.items():
            table = np.concatenate(parts)
            columns = {name: table[name].copy() for name in ("op", "seq", "peer", "size_bytes")}
            times = {name: table[name] - self._offset_ns for name in ("start_ns", "end_ns")}
            reading.operations[membership] = columns | times
        self._rows = {}
        self._losses = self._losses_not_finite = 0.0
        self._add_marks(reading, now_ns)
        if self._latest is None:
            return 0, 0
        report = self._latest
        calls = {call["group"]: call for call in report.get("waiting_calls", ())}
        for group in report["groups"]:
            # Leave out a group that was never used, because it says nothing about progress.
            if group["entered"] > 0 or group["awaited_peer"] >= 0 or group.get("device_queue"):
                entered = _group_number(group["entered"], group["base"])
                completed = _group_number(group["completed"], group["base"])
                if key := self._membership(group, group["timing"]):
                    queue = DeviceQueue.ValueType(group.get("device_queue", wire.QUEUE_UNSPECIFIED))
                    reading.progress[key] = GroupProgress(entered, completed, group["awaited_peer"], queue)
                    if call := calls.get(group["id"]):
                        reading.waiting_calls[key] = _waiting_call(call, group["base"])
        for name, measure in _PHASES.items():
            if name in report["phases"]:
                total_ns, time_ns = report["phases"][name]
                before_ns, since_ns = self._phases_read.get(name, (total_ns, time_ns))
                self._phases_read[name] = total_ns, time_ns
                if time_ns > since_ns:
                    reading.samples[measure] = min(max((total_ns - before_ns) / (time_ns - since_ns), 0), 1)
        reading.partial |= now_ns < self._partial_until_ns
        load, self._calls, self._watched_ns = (self._calls, self._watched_ns), 0, 0
        return load

    def _add_marks(self, reading: RankReading, now_ns: int) -> None:
        """Add the probe's marks. Skip its graph launches if the uprobes mark them, or they count twice."""
        if any(mark == wire.GRAPH_LAUNCH for mark, _ in reading.marks):
            self._uprobe_launches_until_ns = now_ns + _UPROBES_TRUSTED_NS
        repeated = wire.GRAPH_LAUNCH if now_ns < self._uprobe_launches_until_ns else None
        reading.marks += [(mark, time_ns) for mark, time_ns in self._marks if mark != repeated]
        self._marks = []

    def _membership(self, group: wire.GroupMembership, timing: int) -> Membership | None:
        counter = str(group.get("counter", ""))
        kind = Timing.ValueType(timing)
        membership = Membership(SOURCE, group["name"], counter, group["rank"], group["size"], kind)
        if len(self._memberships) < MAX_GROUPS * len(_TIMINGS):
            self._memberships.add(membership)
        return membership if membership in self._memberships else None

    def _add_rows(self, packed: bytes, groups: _Groups, reading: RankReading, now_ns: int) -> None:
        sent = np.frombuffer(packed, _ROW)
        table, kept = self._valid_rows(sent, now_ns), 0
        by_id = {group["id"]: group for group in groups}
        for group_id in by_id.keys() & set(table["group"].tolist()):
            group = by_id[group_id]
            of_group = table[(table["group"] == group_id) & (table["peer"] < group["size"])]
            collectives = (of_group["op"] != wire.SEND) & (of_group["op"] != wire.RECV)
            base = cast(int, group.get("base", 0))
            seq = of_group["seq"]
            seq[collectives] = np.maximum(seq[collectives] - base, -1) if base >= 0 else -1
            if collectives.any():
                self._unnumbered = "" if base >= 0 else _UNNUMBERED
            for timing in _TIMINGS:
                rows = of_group[of_group["timing"] == timing]
                if len(rows) and (membership := self._membership(group, timing)):
                    self._rows.setdefault(membership, []).append(rows)
                    kept += len(rows)
        reading.dropped_events += len(sent) - kept


def _decode(text: bytes, kind: type[_T]) -> _T:
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"it is malformed: {error}") from error


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _moved(before: wire.Report, after: wire.Report) -> bool:
    first, second = ([r["messages"], *(group["entered"] for group in r["groups"])] for r in (before, after))
    return first != second


def _group_number(number: int, base: int) -> int:
    return max(number - base, -1) if base >= 0 else -1


def _frame(location: wire.Location | None) -> Frame | None:
    if location is None:
        return None
    file, line, function = location
    return Frame(file=wire.as_text(file), line=min(max(line, 0), _MAX_LINE), function=wire.as_text(function))


def _waiting_call(call: wire.WaitingCall, base: int) -> WaitingCall:
    return WaitingCall(
        seq=_group_number(call["number"], base),
        op=Op.ValueType(call["op"]),
        size_bytes=call["size_bytes"],
        location=_frame(call["location"]),
    )


def _check(report: wire.Report) -> None:
    _check_groups(report["groups"])
    if len(report["marks"]) > MAX_MARKS:
        raise ValueError("it has more marks than a probe sends")
    totals = [report["calls"], report["dropped"], *(n for pair in report["phases"].values() for n in pair)]
    if not all(0 <= total < MAX_TIME_NS for total in totals):
        raise ValueError("a total is out of range")
    calls = report.get("waiting_calls", ())
    if len(calls) > MAX_WAITING_CALLS or not all(
        -1 <= call["number"] < MAX_SEQ and 0 <= call["op"] <= wire.SCATTER and 0 <= call["size_bytes"] < 2**63
        for call in calls
    ):
        raise ValueError("it has an impossible waiting call")
    for group in report["groups"]:
        if not (
            -1 <= group["awaited_peer"] < group["size"]
            and all(-1 <= group[key] < MAX_SEQ for key in ("base", "entered", "completed"))
            and group["timing"] in _TIMINGS
            and group.get("device_queue", 0) in DeviceQueue.values()
            and _is_name(group["counter"])
        ):
            raise ValueError(_IMPOSSIBLE_GROUP)


def _check_groups(groups: _Groups) -> None:
    if len(groups) > 2 * MAX_GROUPS:
        raise ValueError("it has more groups than a probe sends")
    if not all(0 <= each["rank"] < each["size"] <= MAX_RANKS and _is_name(each["name"]) for each in groups):
        raise ValueError(_IMPOSSIBLE_GROUP)


def _is_name(text: str) -> bool:
    return len(text) <= MAX_NAME_LENGTH and text.isprintable()
