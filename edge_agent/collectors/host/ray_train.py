"""The exception that ends a Ray Train worker's training, read from the worker's log.

Ray catches the exception and then ends all workers as after a good run, so their exits show nothing.
"""

import json
import os
import time
from contextlib import suppress

from edge_agent.collector import Collector, Health, Rank, Roots, Tick
from edge_agent.collectors.host import printed_tracebacks
from edge_agent.discovery import procfs, ray
from edge_agent.support.clock import NS_PER_S, node_utc_offset_ns
from rankwatch.v1.events_pb2 import UncaughtException

_HEADING = "Error in training function:\n"
# JSON escapes the quotes in a string, so this cannot match a job's metrics, which Ray logs too.
_MARKER = json.dumps({"message": _HEADING}).encode()[1:-2]
# For one worker in one tick. The error is among the last records, so earlier bytes are skipped.
_MAX_READ_BYTES = 256 * 1024
# Most of Ray's actors never get this log, so the wait between searches doubles up to this time.
_MAX_SEARCH_GAP_NS = 30 * NS_PER_S
# Ray ends a worker within seconds of its error. An older time comes from a clock that was set.
_MAX_AGE_NS = 60 * NS_PER_S


class _WorkerLog:
    """The file stays open, because Ray may end the worker before the next tick."""

    def __init__(self, folder: str, uid: int, now_ns: int) -> None:
        self._folder, self._uid = folder, uid
        self._since_ns = self._search_due_ns = now_ns
        self._descriptor: int | None = None
        self._size = self._record_start = 0
        self._exception: UncaughtException | None = None

    def exception(self, now_ns: int) -> UncaughtException | None:
        if self._descriptor is None and now_ns >= self._search_due_ns:
            self._search_due_ns = now_ns + min(now_ns - self._since_ns, _MAX_SEARCH_GAP_NS)
            if log := ray.open_train_log(self._folder, self._uid):
                self._descriptor = log.descriptor
        if self._descriptor is not None and self._exception is None:
            with suppress(OSError, ValueError, RecursionError):
                self._exception = _first_error(self._new_records(self._descriptor))
        return self._exception

    def _new_records(self, descriptor: int) -> bytes:
        size = os.fstat(descriptor).st_size
        if size == self._size:
            return b""
        start = max(self._record_start if size > self._size else 0, size - _MAX_READ_BYTES)
        data = os.pread(descriptor, size - start, start)
        # The last record may be half written.
        end = data.rfind(b"\n") + 1
        self._size, self._record_start = size, start + end
        return data[:end]

    def close(self) -> None:
        if self._descriptor is not None:
            with suppress(OSError):
                os.close(self._descriptor)


def _first_error(records: bytes) -> UncaughtException | None:
    if (at := records.find(_MARKER)) < 0:
        return None
    match json.loads(records[records.rfind(b"\n", 0, at) + 1 : records.index(b"\n", at)]):
        case {"message": str(message)} as record:
            now_ns, utc_ns = time.monotonic_ns(), record.get("timestamp_ns")
            time_ns = utc_ns - node_utc_offset_ns() if isinstance(utc_ns, int) else now_ns
            time_ns = min(max(time_ns, now_ns - _MAX_AGE_NS), now_ns)
            return printed_tracebacks.describe(message.removeprefix(_HEADING), time_ns)
    return None


class RayTrainCollector(Collector):
    """It must run after the probe's collector, whose report of an exception is more exact."""

    name = "ray"

    def __init__(self, roots: Roots) -> None:
        self._roots = roots
        # None for a rank that is not a worker of Ray.
        self._logs: dict[Rank, _WorkerLog | None] = {}

    def collect(self, tick: Tick) -> Health:
        for rank in self._logs.keys() - tick.ranks.keys():
            if log := self._logs.pop(rank):
                log.close()
        for rank, reading in tick.ranks.items():
            if rank not in self._logs:
                folder = f"{self._roots.proc}/{rank.pid}"
                is_worker = ray.is_worker([procfs.read_text(f"{folder}/cmdline")])
                self._logs[rank] = _WorkerLog(folder, rank.uid, tick.end_ns) if is_worker else None
            if (log := self._logs[rank]) and reading.exception is None:
                reading.exception = log.exception(tick.end_ns)
        return Health()

    def close(self) -> None:
        self.collect(Tick(0, 0, {}))
