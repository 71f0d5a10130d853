"""Converts OTLP traces to groups of spans, one group for each trace, and back."""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1 import trace_pb2

from rankwatch._internal.spans.messages import FORMAT_VERSION
from rankwatch._internal.spans.otlp import Rejections, label, origin_of, scalar
from rankwatch._internal.spans.roles import ROLES
from rankwatch._internal.spans.trees import Origin, SpanNode
from rankwatch.v1.services_pb2 import Span, SpanGroup

# Marks a capture's requests as matched by time only, because their services do not say where they run.
UNPLACED_KEY = "rankwatchUnplaced"
# With the limits on names and attributes, this keeps a message well within Kafka's megabyte.
_MAX_GROUP_SPANS = 50
_MAX_ATTRIBUTES = 12
# Unix time in the year 2116. Sums of times still fit 64 bits.
_MAX_TIME_NS = 2**62
_REMOTE_FLAG = trace_pb2.SPAN_FLAGS_CONTEXT_IS_REMOTE_MASK
_ERROR = trace_pb2.Status.STATUS_CODE_ERROR
_ROLE_KEY = "rankwatch.role"
_BATCH_KEY = re.compile(r"(^|[._])batch[._]?size$")
# Any other text may be a prompt, an answer or a secret, and is not kept.
_CALL_KEYS = {"http.route", "http.method", "http.request.method", "rpc.method", "code.function.name"}
_MODEL_KEYS = {"model", "model.name", "gen_ai.request.model", "gen_ai.operation.name"}
_TEXT_KEYS = _CALL_KEYS | _MODEL_KEYS | {"request.id", "gen_ai.request.id", "error.type"}
# vLLM sends one span for a request, with the seconds of each phase as attributes. They follow in this order.
_PHASES = {
    "gen_ai.latency.time_in_queue": "queue",
    "gen_ai.latency.time_in_model_prefill": "prefill",
    "gen_ai.latency.time_in_model_decode": "decode",
}
_ID_IN_PATH = re.compile(r"(?<=/)(\d+|[0-9a-fA-F-]{16,})(?=/|$)")


@functools.lru_cache(4096)
def _stage_name(name: str) -> str:
    return _ID_IN_PATH.sub("{id}", label(name)) or "(unnamed)"


def _problem(span: trace_pb2.Span) -> str | None:
    if len(span.trace_id) != 16 or not any(span.trace_id):
        return "without a trace id of 16 bytes"
    if len(span.span_id) != 8 or not any(span.span_id) or len(span.parent_span_id) not in (0, 8):
        return "without span ids of 8 bytes"
    if not 0 < span.start_time_unix_nano <= span.end_time_unix_nano < _MAX_TIME_NS:
        return "without a start and an end in that order"
    return None


def _add_span(group: SpanGroup, origin: int, source: trace_pb2.Span) -> None:
    span, phases = group.spans.add(origin=origin), {}
    span.id, span.parent_id = int.from_bytes(source.span_id), int.from_bytes(source.parent_span_id)
    span.name = _stage_name(source.name[:1024])
    span.start_utc_ns, span.end_utc_ns = source.start_time_unix_nano, source.end_time_unix_nano
    span.error, span.kind = source.status.code == _ERROR, max(source.kind, 0)
    span.remote = bool(source.flags & _REMOTE_FLAG)
    for attribute in source.attributes:
        key, value = attribute.key, scalar(attribute.value)
        if key == _ROLE_KEY and value in ROLES:
            span.role = str(value)
        elif key in _PHASES and isinstance(value, float | int) and 0 <= value < _MAX_TIME_NS / 1e9:
            phases[key] = round(value * 1e9)
        elif value is not None:
            if _BATCH_KEY.search(key) and (size := str(value).removesuffix(".0")).isdecimal():
                span.batch_size = int(size[:9])
            if (not isinstance(value, str) or key in _TEXT_KEYS) and len(span.attributes) < _MAX_ATTRIBUTES:
                span.attributes[label(key)] = label(str(value))
    if phases:
        _add_phases(group, span, phases)


def _add_phases(group: SpanGroup, parent: Span, phases_ns: dict[str, int]) -> None:
    """Add the phases as child spans that end with the parent. Their ids are derived, so duplicates match."""
    end_ns = parent.end_utc_ns
    for number, key in enumerate(reversed(_PHASES), 1):
        if key in phases_ns:
            start_ns = max(end_ns - phases_ns[key], parent.start_utc_ns)
            phase = group.spans.add(id=parent.id ^ number << 56, parent_id=parent.id, origin=parent.origin)
            phase.name, phase.start_utc_ns, phase.end_utc_ns = _PHASES[key], start_ns, end_ns
            end_ns = start_ns


def count_spans(request: ExportTraceServiceRequest) -> int:
    return sum(len(scope.spans) for resource in request.resource_spans for scope in resource.scope_spans)


def span_groups(request: ExportTraceServiceRequest, received_ns: int) -> tuple[list[SpanGroup], Rejections]:
    """Return the valid spans, and the reasons why the others were rejected."""
    groups: list[SpanGroup] = []
    filling: dict[bytes, tuple[SpanGroup, dict[Origin, int]]] = {}
    rejections = Rejections()
    for resource in request.resource_spans:
        origin = origin_of(resource.resource)
        described = origin.message()
        for source in (span for scope in resource.scope_spans for span in scope.spans):
            if problem := _problem(source):
                rejections[problem] += 1
                continue
            trace_id = source.trace_id
            if trace_id not in filling or len(filling[trace_id][0].spans) >= _MAX_GROUP_SPANS:
                new = SpanGroup(format_version=FORMAT_VERSION, received_utc_ns=received_ns, trace_id=trace_id)
                groups.append(new)
                filling[trace_id] = new, {}
            group, origins = filling[trace_id]
            if origin not in origins:
                origins[origin] = len(origins)
                group.origins.append(described)
            _add_span(group, origins[origin], source)
    return groups, rejections


def _attributes(values: dict[str, Any]) -> list[dict[str, Any]]:
    def typed(value: Any) -> dict[str, Any]:
        if re.fullmatch(r"-?\d{1,18}", str(value)):
            return {"intValue": str(value)}
        if re.fullmatch(r"-?\d+\.\d+(e[+-]\d+)?", value):
            return {"doubleValue": float(value)}
        return {"boolValue": value == "True"} if value in ("True", "False") else {"stringValue": value}

    return [{"key": key, "value": typed(value)} for key, value in values.items() if value]


def _span_document(trace_id: bytes, span: Span) -> dict[str, Any]:
    return {
        "traceId": trace_id.hex(),
        "spanId": f"{span.id:016x}",
        "parentSpanId": f"{span.parent_id:016x}" if span.parent_id else "",
        "name": span.name,
        "kind": span.kind,
        "flags": _REMOTE_FLAG * span.remote,
        "startTimeUnixNano": str(span.start_utc_ns),
        "endTimeUnixNano": str(span.end_utc_ns),
        "attributes": _attributes({"batch_size": span.batch_size, **span.attributes, _ROLE_KEY: span.role}),
        "status": {"code": _ERROR * span.error},
    }


def traces_document(traces: Iterable[tuple[bytes, Sequence[SpanNode]]]) -> dict[str, Any]:
    """Return the spans of these traces as OTLP JSON."""
    by_origin: dict[Origin, list[dict[str, Any]]] = {}
    for trace_id, nodes in traces:
        for node in nodes:
            by_origin.setdefault(node.origin, []).append(_span_document(trace_id, node.span))
    resources = []
    for origin, spans in by_origin.items():
        known = {"service.name": origin.service, "host.name": origin.host, "process.pid": origin.pid}
        attributes = _attributes(known | {"service.instance.id": origin.instance})
        resources.append({"resource": {"attributes": attributes}, "scopeSpans": [{"spans": spans}]})
    return {"resourceSpans": resources}
