"""What Ray's workers show of themselves: their titles, and the log that Ray Train keeps for each."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from edge_agent.discovery import procfs
from edge_agent.discovery.environment import Place
from edge_agent.discovery.job_files import open_regular

_TITLE = "ray::"
_TRAIN_LOG = re.compile(r".*/(session_[^/]+)/logs/train/ray-train-sys-worker-\w+\.log( \(deleted\))?")
# The log's first record is about 800 bytes long.
_MAX_RECORD_BYTES = 16_384
_WORLD_SIZE = re.compile(r"world_size=(\d{1,9})\]")


class TrainRun(NamedTuple):
    """One `Trainer.fit`. It is the same on every node, and after Ray Train has replaced its workers."""

    session: str
    ray_job: str
    name: str


class TrainLog(NamedTuple):
    session: str
    descriptor: int


def is_worker(arguments: Sequence[str]) -> bool:
    return bool(arguments) and arguments[0].startswith(_TITLE)


def actor_class(arguments: Sequence[str]) -> str:
    """Return the class in a title such as ray::Actor.method. The method changes with every call."""
    return re.split(r"[. (]", arguments[0].removeprefix(_TITLE), maxsplit=1)[0]


def open_train_log(folder: str, uid: int) -> TrainLog | None:
    """Open the log that a Ray Train worker has open, if its user owns that file. The caller must close it."""
    for descriptor, target in procfs.open_files(folder).items():
        if path := _TRAIN_LOG.fullmatch(target):
            with suppress(OSError):
                return TrainLog(path[1], open_regular(f"{folder}/fd/{descriptor}", uid))
    return None


def read_train_log(folder: str, uid: int) -> tuple[TrainRun, Place] | None:
    """Return the run and the place of a Ray Train worker, which logs both as it sets up its group."""
    if log := open_train_log(folder, uid):
        with suppress(OSError, ValueError, RecursionError), os.fdopen(log.descriptor, "rb") as file:
            return _parse(log.session, json.loads(file.readline(_MAX_RECORD_BYTES)))
    return None


def _parse(session: str, record: object) -> tuple[TrainRun, Place] | None:
    match record:
        case {"job_id": str(job), "run_name": str(name), "world_rank": int(rank), "message": str(message)}:
            size = _WORLD_SIZE.search(message)
            if place := Place.checked(rank, int(size[1]) if size else 0):
                return TrainRun(session, job, name), place
    return None
