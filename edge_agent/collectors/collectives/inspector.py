"""Times of collectives on the GPU, from the JSON lines of NCCL's Inspector plugin."""

import time
from dataclasses import dataclass, field
from typing import Annotated

import msgspec
import numpy as np

from edge_agent.collector import Collector, Health, Membership, Rank, RankReading, Roots, Tick
from edge_agent.collectors.collectives.inspector_log import InspectorLog, find_log
from edge_agent.support.clock import NS_PER_S
from rankwatch._internal.model.batches import MAX_RANKS, MAX_SEQ, MAX_TIME_NS
from rankwatch.v1 import events_pb2 as events

SOURCE = "inspector"

_FORMAT = "v4."
_OPS = {
    "AllReduce": events.OP_ALL_REDUCE,
    "AllGather": events.OP_ALL_GATHER,
    "ReduceScatter": events.OP_REDUCE_SCATTER,
    "Broadcast": events.OP_BROADCAST,
    "Reduce": events.OP_REDUCE,
    "Send": events.OP_SEND,
    "Recv": events.OP_RECV,
}
# The Inspector has a third timing source, `collective_cpu`, which times only the host's call.
_KERNEL_SOURCES = ("kernel_gpu", "kernel_cpu")
_COLUMNS = ("op", "seq", "start_ns", "end_ns", "peer", "size_bytes")
# Walking a process's descriptors takes a millisecond or so.
_SEARCH_INTERVAL_NS = 5 * NS_PER_S
# Older events are dropped, because the engine has already evaluated their time.
_MAX_AGE_NS = 60 * NS_PER_S
# A few dozen communicators, times the kinds of collective.
_MAX_MEMBERSHIPS = 512
_OVERRUN = (
    "the Inspector's log grows too fast to read all of it: raise "
    "NCCL_INSPECTOR_DUMP_THREAD_INTERVAL_MICROSECONDS, or unset NCCL_INSPECTOR_DUMP_VERBOSE"
)

_Micros = Annotated[int, msgspec.Meta(ge=0, lt=MAX_TIME_NS // 1000)]
_Size = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
_Rank = Annotated[int, msgspec.Meta(ge=0, le=MAX_RANKS)]


class _Header(msgspec.Struct):
    id: Annotated[str, msgspec.Meta(pattern=r"\A\w{1,64}\Z")]
    rank: _Rank
    n_ranks: _Rank


class _Metadata(msgspec.Struct):
    inspector_output_format_version: str
    dump_timestamp_us: _Micros


class _Channel(msgspec.Struct):
    kernel_stop_ts: _Micros


class _Trace(msgspec.Struct):
    kernel_events: list[_Channel] = []


class _Collective(
    msgspec.Struct, rename=lambda name: name if name.startswith(("coll", "event")) else f"coll_{name}"
):
    coll: str
    sn: Annotated[int, msgspec.Meta(ge=0, lt=MAX_SEQ)]
    msg_size_bytes: _Size
    exec_time_us: _Micros
    timing_source: str
    event_trace_ts: _Trace | None = None


class _Message(
    msgspec.Struct, rename=lambda name: name if name.startswith(("p2p", "event")) else f"p2p_{name}"
):
    p2p: str
    peer: _Rank
    msg_size_bytes: _Size
    exec_time_us: _Micros
    timing_source: str
    event_trace_ts: _Trace | None = None


class _Record(msgspec.Struct):
    header: _Header
    metadata: _Metadata
    coll_perf: _Collective | None = None
    p2p_perf: _Message | None = None


_decoder = msgspec.json.Decoder(_Record)


@dataclass
class _LogState:
    log: InspectorLog | None = None
    search_due_ns: int = 0
    memberships: set[Membership] = field(default_factory=set)
    problem: str = ""


class InspectorCollector(Collector):
    """Follows the log of each rank with NCCL_INSPECTOR_ENABLE=1. It runs after the uprobes and the probe."""

    name = SOURCE

    def __init__(self, roots: Roots) -> None:
        self._roots = roots
        self._states: dict[Rank, _LogState] = {}

    def collect(self, tick: Tick) -> Health:
        for rank in self._states.keys() - tick.ranks.keys():
            if log := self._states.pop(rank).log:
                log.close()
        problems = []
        for rank, reading in tick.ranks.items():
            if rank.environment.get("NCCL_INSPECTOR_ENABLE", "0") != "0":
                state = self._states.setdefault(rank, _LogState())
                self._follow(rank, state, reading, tick.end_ns)
                if state.problem:
                    problems.append(f"PID {rank.pid}: {state.problem}")
        return Health.degraded(problems[0]) if problems else Health()

    def close(self) -> None:
        """Close the logs, by treating every rank as ended."""
        self.collect(Tick(0, 0, {}))

    def _follow(self, rank: Rank, state: _LogState, reading: RankReading, now_ns: int) -> None:
        logs = [state.log] if state.log else []
        if now_ns >= state.search_due_ns:
            state.search_due_ns = now_ns + _SEARCH_INTERVAL_NS
            found = find_log(f"{self._roots.proc}/{rank.pid}", rank.uid)
            if found and state.log and found.is_same_file(state.log):
                found.close()
            elif found:
                state.log, state.problem = found, ""
                logs.append(found)
        if not logs:
            state.problem = (
                "the Inspector has no JSON log open; by default it writes only at exit, "
                "so set NCCL_INSPECTOR_DUMP_THREAD_INTERVAL_MICROSECONDS"
            )
        lines: list[bytes] = []
        gap = ""
        for log in logs:
            try:
                more, skipped = log.read()
            except OSError as error:
                gap = f"cannot read the Inspector's log: {error.strerror}"
            else:
                lines += more
                gap = _OVERRUN if skipped else gap
            if log is not state.log:
                log.close()
        # A gap discards the steps of every source on the node, and restarts the hang timer. So report a gap
        # only for a rank that has no other source.
        is_only_source = not (reading.operations or reading.progress)
        bad_lines = _add(lines, state, reading)
        state.problem = gap or state.problem
        if is_only_source:
            reading.partial |= bool(gap)
            reading.dropped_events += bad_lines


def _add(lines: list[bytes], state: _LogState, reading: RankReading) -> int:
    """Add the lines' operations, and return how many lines could not be read."""
    bad_lines = 0
    now_ns = time.monotonic_ns()
    # The plugin reads the wall clock, which time namespaces do not shift.
    utc_offset_ns = time.time_ns() - now_ns
    rows: dict[Membership, list[tuple[int, ...]]] = {}
    for line in filter(bytes.strip, lines):
        try:
            parsed = _parse(line, utc_offset_ns)
        except ValueError as error:
            state.problem = str(error)
            bad_lines += 1
            continue
        if parsed is None:
            continue
        state.problem = ""
        membership, row = parsed
        if len(state.memberships) < _MAX_MEMBERSHIPS:
            state.memberships.add(membership)
        if membership in state.memberships and abs(now_ns - row[_COLUMNS.index("end_ns")]) < _MAX_AGE_NS:
            rows.setdefault(membership, []).append(row)
    for membership, table in rows.items():
        reading.operations[membership] = dict(zip(_COLUMNS, np.array(table, np.int64).T, strict=True))
    return bad_lines


def _parse(line: bytes, utc_offset_ns: int) -> tuple[Membership, tuple[int, ...]] | None:
    """Return a record's membership and row, or None for a kind of record that is not used.

    Errors never quote the line, because whoever views the health may have no right to read the log.
    """
    try:
        record = _decoder.decode(line)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ValueError("the Inspector's log has lines that are not its records") from error
    if not record.metadata.inspector_output_format_version.startswith(_FORMAT):
        raise ValueError(f"the Inspector's log is not in format {_FORMAT}x: upgrade rankwatch")
    header, perf = record.header, record.coll_perf or record.p2p_perf
    if perf is None:
        return None
    # Collectives are numbered per kind. `p2p_sn` counts over all peers, so it matches no other rank's.
    kind, seq, peer = (perf.coll, perf.sn, -1) if isinstance(perf, _Collective) else (perf.p2p, -1, perf.peer)
    if max(header.rank, peer) >= header.n_ranks:
        raise ValueError("the Inspector's log names a rank outside its communicator")
    # Other timing sources give no GPU time, and their timestamp is when the record was written.
    if kind not in _OPS or perf.timing_source not in _KERNEL_SOURCES:
        return None
    channels = perf.event_trace_ts.kernel_events if perf.event_trace_ts else []
    stops = [channel.kernel_stop_ts for channel in channels]
    timing, end_us = events.TIMING_DEVICE_DURATION, record.metadata.dump_timestamp_us
    if any(stops):
        timing, end_us = events.TIMING_DEVICE, max(stops)
    end_ns = end_us * 1000 - utc_offset_ns
    membership = Membership(SOURCE, header.id, kind if seq >= 0 else "", header.rank, header.n_ranks, timing)
    return membership, (_OPS[kind], seq, end_ns - perf.exec_time_us * 1000, end_ns, peer, perf.msg_size_bytes)
