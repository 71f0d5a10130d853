"""The one place where the bytes of a user's file become text."""

import io
import tomllib
from pathlib import Path
from typing import Any

from rankwatch.errors import RankwatchError

# A BOM or the pattern of zero bytes tells these apart, so detecting them needs no statistical guess.
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16le", "utf-16be", "utf-32", "utf-32le", "utf-32be")
# Enough for chardet to see the pattern of zero bytes in UTF-16 and UTF-32.
_PATTERN_BYTES = 32
# The longest BOM. It can end in zero bytes.
_BOM_BYTES = 4
# Room for a token for each of ten thousand nodes. A huge file, given by mistake, is not read whole.
_MAX_FILE_BYTES = 1 << 20


def open_text(data: bytes, *, errors: str = "replace", allow_cp1252: bool = False) -> io.TextIOWrapper:
    """Return the bytes as a stream of text, with no BOM and with `\\n` for every kind of line end.

    Spreadsheets on Windows save tables as cp1252. Allow it only for tables: with it, one stray byte makes
    a UTF-8 file pass for cp1252.
    """
    # chardet takes about 30 MB, so a service that reads no such file does not import it.
    import chardet

    # chardet gives up on a damaged file, so give it only the start. Leave out the zero bytes that a crash
    # leaves at the end. If the text itself has zero bytes, the first few are enough to show their pattern.
    length = len(data.rstrip(b"\0"))
    first_zero = data.find(b"\0", 0, length)
    found = chardet.detect(
        data,
        max_bytes=max(length, _BOM_BYTES) if first_zero < 0 else first_zero + _PATTERN_BYTES,
        include_encodings=(*_UNICODE, "cp1252") if allow_cp1252 else _UNICODE,
        no_match_encoding="utf-8-sig",
    )
    return io.TextIOWrapper(io.BytesIO(data), found["encoding"], errors)


def read_small_file(path: Path, name: str) -> str:
    """Return the text of a file of settings or secrets. Errors call it `name`, and never show its content."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise RankwatchError(f"Cannot read {name}: it is too large, over {_MAX_FILE_BYTES:,} bytes.")
        return open_text(data, errors="strict").read()
    except OSError as error:
        raise RankwatchError(f"Cannot read {name}: {error.strerror}.") from error
    except UnicodeError:
        raise RankwatchError(f"Cannot read {name}: it is not text. Save it as UTF-8.") from None


def read_toml(path: Path, what: str) -> dict[str, Any]:
    """Return the content of a TOML file. `what` is its purpose, such as "the settings file"."""
    try:
        return tomllib.loads(read_small_file(path, f"{what} {path}"))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise RankwatchError(f"{path} is not valid TOML: {error}.") from error


def encodable(text: str, errors: str = "replace") -> str:
    """Return the text without lone surrogates. File names and JSON can hold them, but UTF-8 cannot."""
    return text.encode(errors=errors).decode()
