"""Writing a recording as the tables that `read_recording` reads."""

import csv
import gzip
import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rankwatch._internal.formats.cells import NS_PER_S
from rankwatch._internal.formats.operations import OP_NAMES, TIMING_NAMES
from rankwatch._internal.model.columns import Array
from rankwatch.errors import RankwatchError
from rankwatch.v1.events_pb2 import TIMING_ENQUEUE
from stream_processors.engine.offline.recording import Recording
from stream_processors.readers.memory import AMOUNTS

_CHUNK_ROWS = 1 << 14
# Several times faster than gzip's default, for a file about a tenth larger.
_GZIP_LEVEL = 3

# For each column: its values, and how one is written.
_Layout = Mapping[str, tuple[Array, Callable[[Any], object]]]


def write_operations(path: Path, recording: Recording) -> None:
    """Write the operations table in order of time, gzipped if the name ends with `.gz`."""
    table = recording.operations
    if table is None:
        raise RankwatchError(f"there are no operations to write to {path}")
    has_end = np.asarray(table.finished, bool) & (table.timing != TIMING_ENQUEUE)
    layout: _Layout = {
        "rank": (table.rank, int),
        "node": (table.rank, recording.nodes.get),
        "step": (table.step, _if_known),
        "op": (table.op, OP_NAMES.__getitem__),
        "timing": (table.timing, TIMING_NAMES.__getitem__),
        "group": (table.group, table.groups.__getitem__),
        "seq": (table.seq, _if_known),
        "peer": (table.peer, _if_known),
        "bytes": (table.size_bytes, lambda size: size or ""),
        "start_s": (table.start_ns, _seconds),
        "end_s": (np.ma.masked_array(table.end_ns, ~has_end), _seconds),
    }
    _write(path, layout, table.start_ns)


def write_memory(path: Path, recording: Recording) -> None:
    """Write the memory table in order of time, gzipped if the name ends with `.gz`."""
    table = recording.memory
    if table is None:
        raise RankwatchError(f"there are no memory readings to write to {path}")
    layout: _Layout = {
        "rank": (table.rank, int),
        "node": (table.rank, recording.nodes.get),
        "time_s": (table.time_ns, _seconds),
        **{name: (getattr(table, name), _bytes) for name in AMOUNTS},
    }
    _write(path, layout, table.time_ns)


def _if_known(number: int) -> int | None:
    return number if number >= 0 else None


def _bytes(amount: float) -> int | None:
    return None if math.isnan(amount) else round(amount)


def _seconds(time_ns: int | None) -> str:
    if time_ns is None:
        return ""
    seconds, fraction = divmod(abs(time_ns), NS_PER_S)
    return f"{'-' * (time_ns < 0)}{seconds}.{fraction:09}"


def _write(path: Path, layout: _Layout, times_ns: Array) -> None:
    order = np.argsort(times_ns, kind="stable")
    open_file: Any = partial(gzip.open, compresslevel=_GZIP_LEVEL) if path.suffix == ".gz" else open
    try:
        with open_file(path, "wt", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(layout)
            for start in range(0, len(order), _CHUNK_ROWS):
                rows = order[start : start + _CHUNK_ROWS]
                columns = [map(show, values[rows].tolist()) for values, show in layout.values()]
                writer.writerows(zip(*columns, strict=True))
    except OSError as error:
        raise RankwatchError(f"cannot write {path}: {error.strerror}") from error
