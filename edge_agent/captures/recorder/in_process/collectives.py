"""The collectives that a probe reports during a capture, as the operations table that `replay` reads."""

import csv
import io
import time
from contextlib import suppress
from pathlib import Path

from edge_agent.captures.recorder.in_process.connection import Message, ProbeError
from edge_agent.captures.recorder.processes import ProcessRef
from edge_agent.collector import Membership, RankReading
from edge_agent.collectors.collectives.probe_reports import ProbeReports
from edge_agent.support.clock import NS_PER_S, namespace_offset_ns, node_utc_offset_ns
from rankwatch._internal.model.columns import Columns
from rankwatch.v1 import events_pb2 as events

FILE = "collectives.csv"

# Half a minute of the busiest tensor-parallel rank, and about 25 MB of text.
_MAX_ROWS = 300_000
_HEADER = "rank", "op", "timing", "group", "seq", "peer", "bytes", "start_s", "end_s"
_TIMINGS = {events.TIMING_BLOCKING: "blocking", events.TIMING_ENQUEUE: "enqueue"}


class Collectives:
    """Collects the probe's reports, with the same checks as the agent."""

    def __init__(self, process: ProcessRef) -> None:
        self.dropped = 0
        self._process = process
        self._rows = 0
        self._parts: list[tuple[Membership, Columns]] = []
        offset_ns = 0
        with suppress(OSError):
            offset_ns = namespace_offset_ns(Path(f"/proc/{process.pid}")) - namespace_offset_ns()
        self._reports = ProbeReports(offset_ns)

    def add(self, message: Message) -> None:
        reading, now_ns = RankReading(), time.monotonic_ns()
        try:
            self._reports.add(message.text, message.data, reading, now_ns)
        except ValueError as error:
            raise ProbeError(f"A report of the probe was refused: {error}.") from error
        self._reports.finish(reading, now_ns)
        self.dropped += reading.dropped_events
        for membership, columns in reading.operations.items():
            if self._rows >= _MAX_ROWS:
                self.dropped += len(columns["op"])
            elif membership.timing in _TIMINGS:
                self._rows += len(columns["op"])
                self._parts.append((membership, columns))

    def contents(self, start_ns: int, end_ns: int) -> bytes:
        """Return the table of collectives that began between two Unix times. It is empty if none did."""
        offset_ns, rank, rows = node_utc_offset_ns(), self._process.rank, []
        for membership, columns in self._parts:
            group = f"{membership.group}:{membership.counter}" if membership.counter else membership.group
            names = "op", "seq", "peer", "size_bytes", "start_ns", "end_ns"
            for op, seq, peer, size, began, ended in zip(*(columns[n].tolist() for n in names), strict=True):
                if start_ns <= began + offset_ns <= end_ns:
                    row = (
                        membership.group_rank if rank is None else rank,
                        events.Op.Name(op).removeprefix("OP_").lower(),
                        _TIMINGS[membership.timing],
                        _as_text(group),
                        seq if seq >= 0 else "",
                        peer if peer >= 0 else "",
                        size,
                        _seconds(began + offset_ns),
                        _seconds(ended + offset_ns) if membership.timing == events.TIMING_BLOCKING else "",
                    )
                    rows.append(row)
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([_HEADER, *sorted(rows, key=lambda row: row[-2])])
        return text.getvalue().encode() if rows else b""


def _seconds(time_ns: int) -> str:
    return f"{time_ns // NS_PER_S}.{time_ns % NS_PER_S:09d}"


def _as_text(name: str) -> str:
    """A spreadsheet would run a name that begins like a formula."""
    return f"'{name}" if name.startswith(("=", "+", "-", "@")) else name
