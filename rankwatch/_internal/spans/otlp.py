"""Parses OTLP's JSON encoding, whose ids are in hex, and reads OTLP attributes."""

import base64
import functools
import json
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from google.protobuf.message import Message
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.resource.v1.resource_pb2 import Resource

from rankwatch._internal.spans.trees import Origin
from rankwatch.errors import FormatError

_Request = TypeVar("_Request", bound=Message)

# Names become labels, tags and table cells.
_MAX_TEXT = 128
_CONTROLS = dict.fromkeys([*range(32), *range(127, 160)], " ")
_IDS = ("trace_id", "span_id", "parent_span_id")
_SCALARS = ("string_value", "int_value", "double_value", "bool_value")
_JOB_KEYS = ("rankwatch.job", "k8s.pod.name", "k8s.deployment.name")


class Rejections(Counter[str]):
    """How many spans or data points were left out, by the reason."""

    def __str__(self) -> str:
        return "; ".join(f"{count:,} {reason}" for reason, count in self.most_common())


def from_json(data: bytes, kind: type[_Request]) -> _Request:
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"it is not valid JSON ({error})") from error
    return from_document(document, kind)


def from_document(document: object, kind: type[_Request]) -> _Request:
    """Convert parsed JSON. Protobuf's `ParseDict` takes ten times as long, and reads ids as base64."""
    try:
        return kind(**_keywords(kind.DESCRIPTOR, document))
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise FormatError(f"it is not an {kind.__name__} ({str(error)[:300]})") from error


def _keywords(descriptor: Any, document: Any) -> dict[str, Any]:
    if not isinstance(document, dict):
        raise TypeError("expected a JSON object")
    fields, keywords = _fields(descriptor), {}
    for key, value in document.items():
        if value is not None and (field := fields.get(key)):
            name, convert, repeated = field
            try:
                if repeated and not isinstance(value, list):
                    raise TypeError("expected a list")
                keywords[name] = [convert(item) for item in value] if repeated else convert(value)
            except (ValueError, TypeError, OverflowError) as error:
                raise ValueError(f"{key}: {error}") from None
    return keywords


@functools.cache
def _fields(descriptor: Any) -> dict[str, tuple[str, Callable[[Any], Any], bool]]:
    return {
        key: (field.name, _converter(field), field.is_repeated)
        for field in descriptor.fields
        for key in (field.json_name, field.name)
    }


def _converter(field: Any) -> Callable[[Any], Any]:
    if field.message_type:
        return functools.partial(_keywords, field.message_type)
    if field.type == field.TYPE_BYTES:
        return bytes.fromhex if field.name in _IDS else _base64
    if field.type == field.TYPE_STRING:
        return _text
    if field.type in (field.TYPE_BOOL, field.TYPE_ENUM):
        return lambda value: value
    return float if field.type == field.TYPE_DOUBLE else int


def _text(value: object) -> bytes:
    if not isinstance(value, str):
        raise TypeError("expected a string")
    return value.encode()


def _base64(value: str) -> bytes:
    return base64.urlsafe_b64decode(value + "==")


def label(text: str) -> str:
    """Return text that is short and on one line. Line protocol cannot end a tag with a backslash."""
    return text[:_MAX_TEXT].translate(_CONTROLS).rstrip(" \\").lstrip()


def scalar(value: AnyValue) -> str | int | float | bool | None:
    """Return an attribute's value, unless it is a list, a map or bytes."""
    kind = value.WhichOneof("value")
    return getattr(value, kind) if kind in _SCALARS else None


def texts(attributes: Iterable[KeyValue]) -> dict[str, str]:
    """Return the attributes that have a plain value."""
    values = ((label(each.key), scalar(each.value)) for each in attributes)
    return {key: label(str(value)) for key, value in values if value is not None}


def origin_of(resource: Resource) -> Origin:
    found = texts(resource.attributes)
    pid = found.get("process.pid", "")
    return Origin(
        service=found.get("service.name") or "unknown_service",
        host=found.get("k8s.node.name") or found.get("host.name", ""),
        pid=int(pid) if pid.isdecimal() and int(pid) < 2**32 else 0,
        jobs=tuple(found[key] for key in _JOB_KEYS if found.get(key)),
        instance=found.get("service.instance.id", ""),
    )
