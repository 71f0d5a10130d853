"""Checks the version of a stored or sent format, and parses protobuf messages."""

from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from rankwatch.errors import FormatError, NewerFormatError

_Message = TypeVar("_Message", bound=Message)


def check_version(what: str, found: int, known: int) -> None:
    """Refuse a format that has no version, or a newer one than this release knows."""
    if found < 1:
        raise FormatError(f"the {what} has no format version")
    if found > known:
        raise NewerFormatError(
            f"the {what} has format {found} and this release reads up to {known}: upgrade it"
        )


def parse_message(data: bytes, kind: type[_Message], version: int | None = None) -> _Message:
    """Parse protobuf, or raise `FormatError`. With `version`, also check the message's `format_version`."""
    try:
        message = kind.FromString(data)
    except DecodeError as error:
        raise FormatError(f"it is not a protobuf {kind.__name__}") from error
    if version is not None:
        check_version(f"{kind.__name__} message", getattr(message, "format_version", 0), version)
    return message
