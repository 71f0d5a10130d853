"""Reading the messages of `rankwatch.spans` and `rankwatch.services`."""

from google.protobuf.message import DecodeError

from rankwatch._internal.spans.latencies import ENTRY_BYTES
from rankwatch._internal.versions import check_version
from rankwatch.errors import FormatError
from rankwatch.v1.services_pb2 import ServiceWindow, SpanGroup

FORMAT_VERSION = 1
WINDOW_S = 10
WINDOW_NS = WINDOW_S * 10**9


def decode_group(data: bytes) -> SpanGroup:
    """Parse a message of the spans topic."""
    try:
        group = SpanGroup.FromString(data)
    except DecodeError as error:
        raise FormatError("it is not a group of spans") from error
    check_version("group of spans", group.format_version, FORMAT_VERSION)
    if not group.origins:
        raise FormatError("the group of spans names no service")
    return group


def decode_window(data: bytes) -> ServiceWindow:
    """Parse a message of the services topic."""
    try:
        window = ServiceWindow.FromString(data)
    except DecodeError as error:
        raise FormatError("it is not a service's window") from error
    check_version("service's window", window.format_version, FORMAT_VERSION)
    stages = window.requests, *window.stages, *window.downstream
    if not window.service or any(len(stage.latencies) % ENTRY_BYTES for stage in stages):
        raise FormatError("the service's window is damaged")
    return window
