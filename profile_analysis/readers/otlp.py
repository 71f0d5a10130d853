"""Reads requests from OTLP JSON: one export, or one export per line as the OpenTelemetry Collector saves."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from profile_analysis.model.services import GpuUse, ServiceProfile
from profile_analysis.readers.source import ProfileSource
from rankwatch._internal.formats.readers import Match, Reader
from rankwatch._internal.formatting import counted
from rankwatch._internal.spans.messages import WINDOW_NS
from rankwatch._internal.spans.otlp import Rejections, from_document
from rankwatch._internal.spans.roles import Role
from rankwatch._internal.spans.spans import UNPLACED_KEY, span_groups
from rankwatch._internal.spans.tallies import Tally, settle
from rankwatch._internal.spans.trees import SpanNode, arrange, nodes_of
from rankwatch.errors import FormatError
from rankwatch.v1.services_pb2 import SpanGroup

_MARKER = re.compile(r'\s*\{[^[]{0,200}"resource_?[sS]pans"')
_SPACE = re.compile(r"[\s\ufeff]*")
_SLOWEST = 20


@dataclass(frozen=True)
class RequestFile:
    path: Path
    groups: list[SpanGroup]
    # The requests were made during a capture, but it is not known whether the captured processes served them.
    unplaced: bool


class Pause(NamedTuple):
    """A period in which the capture itself paused a process."""

    path: Path
    start_ns: int
    end_ns: int
    # 0 if it is not known.
    pid: int = 0

    def delayed(self, node: SpanNode) -> bool:
        # A server that is half busy needs about as long as the pause again to clear its backlog.
        during = node.start_ns < 2 * self.end_ns - self.start_ns and node.end_ns > self.start_ns
        elsewhere = self.pid and node.origin.pid not in (0, self.pid)
        return during and (not elsewhere or node.role in (Role.QUEUE, Role.MODEL))


def _read(source: ProfileSource) -> list[RequestFile]:
    text, path, warnings = source.text(), source.path, source.warnings
    groups: list[SpanGroup] = []
    rejections, unplaced, at = Rejections(), False, 0
    while (at := _SPACE.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        try:
            document, end = json.JSONDecoder().raw_decode(text, at)
            found, rejected = span_groups(from_document(document, ExportTraceServiceRequest), 0)
        except (ValueError, RecursionError, FormatError) as error:
            # A collector that is still running, or was killed, leaves half a line.
            if groups and isinstance(error, ValueError) and "\n" not in text[at:]:
                warnings.append(f"{path} ends in half a line, which is left out.")
                break
            line = text.count("\n", 0, at) + 1
            raise FormatError(
                f"{path} is cut off or is not OTLP JSON, from line {line} on: {error}"
            ) from error
        groups += found
        rejections.update(rejected)
        unplaced, at = unplaced or UNPLACED_KEY in document, end
    if not groups:
        raise FormatError(f"{path} has no valid spans" + f" ({rejections})" * bool(rejections))
    if rejections:
        warnings.append(f"Left out spans of {path}: {rejections}.")
    if unplaced:
        warnings.append(
            f"The requests in {path} were made at the same time, but perhaps to another process, so they are "
            "not judged. Give the service's OpenTelemetry resource a process.pid."
        )
    return [RequestFile(path, groups, unplaced)]


READER = Reader("OTLP spans in JSON", lambda source: Match.MARKER.when(_MARKER.match(source.head)), _read)


class Requests:
    """The request traces of all files together, since each process may write its own file."""

    def __init__(self, files: Sequence[RequestFile], pauses: Sequence[Pause]) -> None:
        self.paths = [file.path for file in files]
        self.judged = not any(file.unplaced for file in files)
        spans: dict[bytes, dict[tuple[int, int], SpanNode]] = {}
        for group in (group for file in files for group in file.groups):
            spans.setdefault(group.trace_id, {}).update({(n.id, n.start_ns): n for n in nodes_of(group)})
        self.traces = {trace_id: arrange(list(nodes.values())) for trace_id, nodes in spans.items()}
        # The traces that no pause delayed. Only these count in figures and findings; the timeline draws all.
        self.undisturbed = {
            trace_id: ordered
            for trace_id, ordered in self.traces.items()
            if not any(pause.delayed(node) for pause in pauses for node in ordered)
        }

    @property
    def warnings(self) -> list[str]:
        left_out = len(self.traces) - len(self.undisturbed)
        warning = (
            f"Left out {left_out:,} of {counted(len(self.traces), 'request')}: the capture held them up."
        )
        return [warning] * bool(left_out)

    def services(self, gpu: GpuUse | None) -> list[ServiceProfile]:
        """Return the services, sorted by how many requests enter there. Only the first is given `gpu`."""
        tallies: dict[tuple[str, int], Tally] = {}

        def tally_of(node: SpanNode) -> Tally:
            key = node.service, node.counted_ns - node.counted_ns % WINDOW_NS
            return tallies.get(key) or tallies.setdefault(key, Tally(*key))

        for trace_id, ordered in self.undisturbed.items():
            for node in ordered:
                tally_of(node).count_span(node)
            settle(trace_id, ordered, tally_of)
        by_service: dict[str, list[Tally]] = {}
        for key in sorted(tallies, key=lambda key: (-self._entry_counts[key[0]], key)):
            by_service.setdefault(key[0], []).append(tallies[key])
        services: list[ServiceProfile] = []
        for name, own in by_service.items():
            kept = (each for tally in own for each in tally.take_waterfalls())
            slowest = sorted(kept, key=lambda each: -each.duration_s)[:_SLOWEST]
            windows = [tally.message() for tally in own]
            services.append(ServiceProfile(name, windows, WINDOW_NS, slowest, None if services else gpu))
        return services

    @cached_property
    def _entry_counts(self) -> Counter[str]:
        nodes = chain.from_iterable(self.undisturbed.values())
        return Counter(node.service for node in nodes if node.is_request and not node.depth)

    def outermost(self) -> list[tuple[SpanNode, list[SpanNode]]]:
        """Return the requests to the main entry service, each with the spans that served it."""
        service = max(sorted(self._entry_counts), key=self._entry_counts.__getitem__, default=None)
        served: dict[SpanNode, list[SpanNode]] = {}
        for node in chain.from_iterable(self.undisturbed.values()):
            for request in node.requests:
                if request.service == service:
                    served.setdefault(request, []).append(node)
        return list(served.items())
