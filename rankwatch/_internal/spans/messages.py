"""Parses the messages of the topics `rankwatch.spans` and `rankwatch.services`."""

from rankwatch._internal.spans.latencies import ENTRY_BYTES
from rankwatch._internal.versions import parse_message
from rankwatch.errors import FormatError
from rankwatch.v1.services_pb2 import ServiceWindow, SpanGroup

FORMAT_VERSION = 1
WINDOW_S = 10
WINDOW_NS = WINDOW_S * 10**9


def decode_group(data: bytes) -> SpanGroup:
    group = parse_message(data, SpanGroup, FORMAT_VERSION)
    if not group.origins:
        raise FormatError("the group of spans names no service")
    return group


def decode_window(data: bytes) -> ServiceWindow:
    window = parse_message(data, ServiceWindow, FORMAT_VERSION)
    stages = window.requests, *window.stages, *window.downstream
    if not window.service or any(len(stage.latencies) % ENTRY_BYTES for stage in stages):
        raise FormatError("the service's window is damaged")
    return window
