"""How the local Prometheus finds a user's services, whatever their ports and data folders."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from rankwatch._internal.addresses import Address
from rankwatch_cli.options.shared import DEFAULT_DATA_DIR


def targets_folder() -> Path:
    """Return the folder that holds one file, in Prometheus's `file_sd` format, for each running service."""
    return DEFAULT_DATA_DIR.absolute() / "targets"


@contextlib.contextmanager
def registered_as_target(service: str, http: Address) -> Iterator[None]:
    """List this process as a target. Without a home folder, as in many containers, do nothing."""
    path = targets_folder() / f"{os.getpid()}.json"
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        for other in path.parent.glob("*.json"):
            if other.stem.isdecimal() and not psutil.pid_exists(int(other.stem)):
                other.unlink(missing_ok=True)
        draft = path.with_suffix(".new")
        # A target's labels override a series' own labels, and inference metrics already use `service`.
        draft.write_text(json.dumps([{"targets": [str(http.local)], "labels": {"component": service}}]))
        draft.replace(path)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            path.unlink()
