"""Exports recent requests as OTLP JSON, for a capture's timeline and for `analyze` and `diff`."""

import asyncio
import contextlib
import functools
import json
import time
from collections.abc import AsyncGenerator, Callable, Collection
from pathlib import Path
from typing import Any

from profile_analysis.export.outputs import replacing
from rankwatch._internal.captures.model import Capture, RankCapture
from rankwatch._internal.spans.messages import decode_group
from rankwatch._internal.spans.spans import UNPLACED_KEY, traces_document
from rankwatch._internal.spans.trees import Origin, SpanNode, nodes_of
from rankwatch.errors import FormatError
from rankwatch.v1.services_pb2 import SpanGroup
from sinks.store.services import ServiceStore
from web_console.model_servers.gpus import is_named, is_replica

FILE_NAME = "requests.otlp.json"
# About 30 MB of JSON.
_MAX_SPANS = 100_000
_MAX_TRACES = 25_000
# SDKs export every 5 s.
EXPORT_DELAY_S = 6.0
# A span is sent when it ends, so a request's other spans can arrive before or after the wanted time.
_MARGIN_NS = 30 * 10**9
_YIELD_EVERY = 500

# Yields the messages of spans that were received between two times.
SpanSource = Callable[[int, int], AsyncGenerator[list[bytes]]]


def _is_captured(origin: Origin, ranks: Collection[RankCapture]) -> bool | None:
    """Return whether spans from this origin come from a captured process, or None if that is unclear."""
    # In a pod the PID is the container's, and the host's name is the pod's.
    names = origin.host, *origin.jobs
    if any(origin.pid == each.pid or any(is_named(each.job, name) for name in names) for each in ranks):
        return True
    if origin.pid:
        return False
    if any(is_replica(each.job, name) for each in ranks for name in (origin.service, *origin.jobs)):
        return True
    hosts = {"", *(each.node.partition(".")[0] for each in ranks)}
    return None if origin.host.partition(".")[0] in hosts else False


class RecentRequests:
    """Reads the spans topic, or its replacement under `rankwatch up`."""

    def __init__(self, source: SpanSource, store: ServiceStore) -> None:
        self._source = source
        self._store = store
        self._lock = asyncio.Lock()

    async def _scan(
        self, start_ns: int, end_ns: int, wanted: Callable[[SpanGroup], bool]
    ) -> AsyncGenerator[tuple[bytes, list[SpanNode]]]:
        received = self._source(start_ns - _MARGIN_NS, min(time.time_ns(), end_ns + _MARGIN_NS))
        async with self._lock, contextlib.aclosing(received) as pieces:
            async for piece in pieces:
                for number, data in enumerate(piece):
                    with contextlib.suppress(FormatError):
                        if wanted(group := decode_group(data)):
                            yield group.trace_id, nodes_of(group)
                    if not number % _YIELD_EVERY:
                        await asyncio.sleep(0)

    async def _traces(
        self, start_ns: int, end_ns: int, wanted: Callable[[Origin], bool]
    ) -> dict[bytes, list[SpanNode]]:
        """Return the traces with a wanted span in that time. Keep only the earliest, so rates stay right."""
        wanted, starts = functools.cache(wanted), dict[bytes, int]()

        def earliest() -> list[bytes]:
            return sorted(starts, key=starts.__getitem__)[:_MAX_TRACES]

        scan = self._scan(start_ns, end_ns, lambda group: any(wanted(Origin.of(o)) for o in group.origins))
        async for trace_id, nodes in scan:
            if any(n.start_ns < end_ns and n.end_ns > start_ns and wanted(n.origin) for n in nodes):
                starts[trace_id] = min(starts.get(trace_id, end_ns), *(node.start_ns for node in nodes))
                if len(starts) > 2 * _MAX_TRACES:
                    starts = {key: starts[key] for key in earliest()}
        traces: dict[bytes, list[SpanNode]] = {trace_id: [] for trace_id in earliest()}
        held = 0
        async for trace_id, nodes in self._scan(start_ns, end_ns, lambda group: group.trace_id in traces):
            traces[trace_id] += nodes
            held += len(nodes)
            while held > _MAX_SPANS:
                held -= len(traces.popitem()[1])
        return traces

    async def of_service(self, service: str, seconds: float) -> bytes:
        """Return a service's latest requests, leaving out those whose spans may still be arriving."""
        end_ns = time.time_ns() - int(EXPORT_DELAY_S * 1e9)
        traces = await self._traces(end_ns - int(seconds * 1e9), end_ns, lambda o: o.service == service)
        return await asyncio.to_thread(_encode, traces, {})

    async def add_to_capture(self, capture: Capture, folder: Path) -> None:
        """Write the requests that the captured processes served during the capture, if any."""
        ranks = [rank for rank in capture.ranks if rank.files]
        times = [edge for rank in ranks for edge in (rank.started_at, rank.ended_at) if edge]
        if not times or capture.request.dump or capture.request.past_s:
            return
        start_ns, end_ns = (int(edge.timestamp() * 1e9) for edge in (min(times), max(times)))
        # If the job serves no requests, do not wait for late spans.
        since_ns = start_ns - _MARGIN_NS
        windows = (each for name in self._store.services() for each in self._store.windows(name, since_ns))
        origins = {Origin.of(origin) for window in windows for origin in window.origins}
        placed = any(_is_captured(origin, ranks) for origin in origins)
        if not placed and all(_is_captured(origin, ranks) is False for origin in origins):
            return
        await asyncio.sleep(min(end_ns / 1e9 + EXPORT_DELAY_S - time.time(), EXPORT_DELAY_S))
        wanted = True if placed else None
        if traces := await self._traces(start_ns, end_ns, lambda o: _is_captured(o, ranks) is wanted):
            await asyncio.to_thread(_save, folder / FILE_NAME, traces, {} if placed else {UNPLACED_KEY: True})


def _encode(traces: dict[bytes, list[SpanNode]], notes: dict[str, Any]) -> bytes:
    return json.dumps(notes | traces_document(traces.items()), separators=(",", ":")).encode()


def _save(path: Path, traces: dict[bytes, list[SpanNode]], notes: dict[str, Any]) -> None:
    with replacing(path) as file:
        file.write(_encode(traces, notes))
