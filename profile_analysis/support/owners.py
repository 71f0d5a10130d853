"""Whose a file is, by its name and its folder's."""

import re
from pathlib import Path

_RANK_IN_NAME = re.compile(r"rank[-_]?(\d{1,7})(?!\d)", re.IGNORECASE)
# As captures and memory histories name them: `rank3`, `rank-3-pid1234`, `pid1234.2`, `gpu-02-pid-1234`.
_RANK_FOLDER = re.compile(r"rank[-_]?(\d{1,7})([-_]pid[-_]?\d+(?:\.\d+)?)?", re.IGNORECASE)
_PID_FOLDER = re.compile(r"(.*[-_.])?pid[-_]?\d+(\.\d+)?", re.IGNORECASE)


def rank_in_name(path: Path) -> int | None:
    """Return the rank that a file's name or its folder's states, as in `rank3.json`."""
    found = _RANK_IN_NAME.search(path.name) or _RANK_FOLDER.fullmatch(path.absolute().parent.name)
    return int(found[1]) if found else None


def is_in_process_folder(path: Path) -> bool:
    """Tell whether the file's folder is that of one process."""
    name = path.absolute().parent.name
    return bool(_RANK_FOLDER.fullmatch(name) or _PID_FOLDER.fullmatch(name))


def owner_label(path: Path) -> str:
    """Name the process that a file of a capture is of, and any other file by its own name."""
    if not is_in_process_folder(path):
        return path.name
    name = path.absolute().parent.name
    found = _RANK_FOLDER.fullmatch(name)
    return f"rank {int(found[1])}" if found and not found[2] else name
