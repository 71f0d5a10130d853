"""Writes a report or a merged trace, so that a failure leaves no partial file and keeps the old one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from profile_analysis.readers.kineto import MERGED_KEY
from rankwatch._internal.io.files import read_start
from rankwatch.errors import RankwatchError

_OUR_OPENINGS = (b"<!doctype html>", f'{{"{MERGED_KEY}"'.encode())


def check_output(path: Path, inputs: list[Path]) -> None:
    """Refuse a path that cannot or must not be written, before a long analysis rather than after it."""
    if path.is_dir() or not path.parent.is_dir():
        raise RankwatchError(f"cannot write {path}: name a file in a folder that exists")
    if any(path.resolve() == one.resolve() for one in inputs):
        raise RankwatchError(f"{path} is one of the inputs: write to another file")
    inside = any(one.resolve() in path.resolve().parents for one in inputs)
    if inside and path.is_file() and (start := read_start(path, 64)) and not start.startswith(_OUR_OPENINGS):
        raise RankwatchError(
            f"{path} is among the inputs and is not a merged trace or a report: write to another file"
        )


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    # A device or a pipe is written in place.
    in_place = path.exists() and not path.is_file()
    draft = path if in_place else path.resolve().with_name(f".rankwatch-{os.getpid()}.part")
    try:
        with draft.open("wb") as file:
            yield file
        if not in_place:
            draft.replace(path.resolve())
    except OSError as error:
        raise RankwatchError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        if not in_place:
            draft.unlink(missing_ok=True)
