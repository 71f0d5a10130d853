"""Finds the rank or process that a file belongs to, from its name and its folder's name."""

import re
from pathlib import Path

_RANK_IN_NAME = re.compile(r"rank[-_]?(\d{1,7})(?!\d)", re.IGNORECASE)
# Captures and memory histories name folders `rank3`, `rank-3-pid1234`, `pid1234.2` or `gpu-02-pid-1234`.
_RANK_FOLDER = re.compile(r"rank[-_]?(\d{1,7})([-_]pid[-_]?\d+(?:\.\d+)?)?", re.IGNORECASE)
_PID_FOLDER = re.compile(r"(.*[-_.])?pid[-_]?\d+(\.\d+)?", re.IGNORECASE)


def rank_in_name(path: Path) -> int | None:
    """Return the rank in the name of the file or its folder, as in `rank3.json`."""
    found = _RANK_IN_NAME.search(path.name) or _RANK_FOLDER.fullmatch(path.absolute().parent.name)
    return int(found[1]) if found else None


def is_in_process_folder(path: Path) -> bool:
    """Return whether the file's folder is named after one rank or process."""
    name = path.absolute().parent.name
    return bool(_RANK_FOLDER.fullmatch(name) or _PID_FOLDER.fullmatch(name))


def owner_label(path: Path) -> str:
    """Return the rank or process that a capture's file belongs to. For any other file, return its name."""
    if not is_in_process_folder(path):
        return path.name
    name = path.absolute().parent.name
    found = _RANK_FOLDER.fullmatch(name)
    return f"rank {int(found[1])}" if found and not found[2] else name
