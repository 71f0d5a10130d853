"""The version check that every stored or sent format goes through."""

from rankwatch.errors import FormatError, NewerFormatError


def check_version(what: str, found: int, known: int) -> None:
    """Refuse a format that has no version, or a newer one than this release knows."""
    if found < 1:
        raise FormatError(f"the {what} has no format version")
    if found > known:
        raise NewerFormatError(
            f"the {what} has format {found} and this release reads up to {known}: upgrade it"
        )
