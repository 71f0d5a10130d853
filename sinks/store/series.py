"""The figures of ranks, jobs and devices over recent hours, in a SQLite file of bounded size.

A row for each value would be 50,000 rows a second for a 16,384-rank job. So each summary is kept as
compressed columns, and a read unpacks only those that it needs.
"""

import contextlib
import functools
import hashlib
import json
import math
import sqlite3
import time
import zlib
from collections.abc import Collection, Iterator, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from rankwatch._internal.model.columns import Array
from rankwatch._internal.sqlite import open_database, transaction
from rankwatch.v1.summary_pb2 import JobSummary, Summary

_SCHEMA = Path(__file__).with_name("series")
KEEP_S = 24 * 3600
DEFAULT_MAX_BYTES = 2000 * 10**6
# One figure of a full message of ranks. A small job has all its figures in one chunk.
_VALUES_PER_CHUNK = 1024
_CHUNKS_PER_FRAME = 256
# Deleting this many takes some milliseconds.
_FRAMES_PER_PRUNE = 100


class SeriesKind(StrEnum):
    """What a series describes. Its members are the job itself, the job's ranks, or a node's devices."""

    JOB = "job"
    RANKS = "ranks"
    DEVICES = "devices"


# Ranks are summarised every 10 s. They carry the figures of their own GPU, so devices can be kept less often.
INTERVAL_S = {SeriesKind.JOB: 10, SeriesKind.RANKS: 10, SeriesKind.DEVICES: 30}
# When a chart has room for only one of several readings, it takes the one where this figure is highest.
_PEAK_FIGURE = {"job": "step_time_s", "ranks": "own_time_s", "devices": "gpu_temperature_celsius"}


class SeriesReading(NamedTuple):
    """The figures of a subject's members at one time, NaN where a member has none."""

    time_s: int
    members: Array
    nodes: Array
    figures: dict[str, Array]


class _Layout(NamedTuple):
    figures: list[str]
    members: Array
    nodes: Array


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little", signed=True)


def _pack(values: Array) -> bytes:
    """Round floats to their upper three bytes (five digits), and shuffle the bytes to compress better."""
    bits = values.astype("<f4").ravel().view("<u4") + 0x80
    return zlib.compress(bits.view("u1").reshape(-1, 4).T[1:].tobytes(), 1)


def _unpack(packed: bytes) -> Array:
    planes = np.frombuffer(zlib.decompress(packed), "u1").reshape(3, -1)
    whole = np.zeros((planes.shape[1], 4), "u1")
    # Several times faster than assigning their transpose.
    whole[:, 1], whole[:, 2], whole[:, 3] = planes
    return whole.view("<f4").ravel()


def _figures_per_chunk(members: int) -> int:
    return max(1, _VALUES_PER_CHUNK // members)


def _job_columns(job: JobSummary) -> dict[str, Sequence[float]]:
    errors = (clock.error_s for clock in job.clocks if clock.HasField("error_s"))
    return {
        "step_time_s": [job.step_time_s if job.HasField("step_time_s") else math.nan],
        "clock_error_s": [max(errors, default=math.nan)],
        "ranks_reporting": [job.ranks_reporting],
    }


class SeriesStore:
    """Stores readings by subject, which is a job's id or a node's name. A frame is one stored summary."""

    def __init__(self, database: sqlite3.Connection, max_bytes: int) -> None:
        self._database = database
        self._max_bytes = max_bytes
        self._layout = functools.lru_cache(maxsize=256)(self._load_layout)

    def write(self, summaries: Sequence[Summary]) -> None:
        """Keep the first summary of each interval, so that a repeat changes nothing."""
        with transaction(self._database):
            for summary in summaries:
                ranks, node = summary.ranks, summary.node
                if summary.HasField("job"):
                    self._put(SeriesKind.JOB, summary.job.job.id, [0], summary)
                elif ranks.ranks and len(ranks.ranks) == len(ranks.nodes):
                    self._put(SeriesKind.RANKS, ranks.job_id, ranks.ranks, summary)
                elif node.devices:
                    self._put(SeriesKind.DEVICES, node.node, [device.id for device in node.devices], summary)

    def _value(self, query: str, *parameters: object) -> Any:
        """Return the first value that the query finds, or None."""
        row = self._database.execute(query, parameters).fetchone()
        return row[0] if row else None

    def _put(self, kind: SeriesKind, subject: str, members: Sequence[int | str], summary: Summary) -> None:
        time_s = summary.time_utc_ns // 10**9
        now_s = time.time()
        part = members[0] if kind == SeriesKind.RANKS else 0
        place = _hash(kind + subject), time_s - time_s % INTERVAL_S[kind], part
        held = "SELECT 1 FROM frames WHERE subject = ? AND time_s = ? AND part = ?"
        if time_s < now_s - KEEP_S or self._value(held, *place):
            return
        if kind == SeriesKind.JOB:
            columns = _job_columns(summary.job)
        else:
            given = summary.ranks.figures or summary.node.figures
            columns = {name: each.values for name, each in given.items() if len(each.values) == len(members)}
        figures = sorted(columns)[:_CHUNKS_PER_FRAME]
        values = np.array([np.asarray(columns[name]) for name in figures], float).reshape(-1, len(members))
        values[~(np.abs(values) < 1e38)] = np.nan
        worst = [row for row, name in enumerate(figures) if name == _PEAK_FIGURE[kind]]
        peak = float(np.fmax.reduce(values[worst], axis=None, initial=0))
        hour, names = int(now_s // 3600), json.dumps([figures, list(members), list(summary.ranks.nodes)])
        layout = _hash(f"{hour}{names}")
        self._database.execute("INSERT OR IGNORE INTO layouts VALUES (?, ?, ?)", (layout, hour, names))
        insert = "INSERT INTO frames VALUES (NULL, ?, ?, ?, ?, ?, ?)"
        frame = self._database.execute(insert, (*place, peak, layout, hour)).lastrowid
        step = _figures_per_chunk(len(members))
        self._database.executemany(
            f"INSERT INTO chunks VALUES (? * {_CHUNKS_PER_FRAME} + ?, ?)",
            ((frame, row // step, _pack(values[row : row + step])) for row in range(0, len(figures), step)),
        )

    def size_bytes(self) -> int:
        """Return the bytes in use. The file does not shrink, but reuses its free pages."""
        pages = self._value("PRAGMA page_count") - self._value("PRAGMA freelist_count")
        return int(pages * self._value("PRAGMA page_size"))

    def prune_some(self) -> bool:
        """Forget a few frames if they are too old or the file is too large. Return whether there were any."""
        old_hour = math.inf if self.size_bytes() > self._max_bytes else (time.time() - KEEP_S) // 3600
        oldest = "SELECT id, stored_hour FROM frames ORDER BY id LIMIT ?"
        query = f"SELECT max(id) FROM ({oldest}) WHERE stored_hour < ?"
        last = self._value(query, _FRAMES_PER_PRUNE, old_hour)
        with transaction(self._database):
            if last is None:
                self._database.execute(
                    "DELETE FROM layouts WHERE stored_hour < "
                    "coalesce((SELECT stored_hour FROM frames ORDER BY id LIMIT 1), stored_hour + 1)"
                )
                return False
            self._database.execute("DELETE FROM frames WHERE id <= ?", (last,))
            self._database.execute("DELETE FROM chunks WHERE id < ?", ((last + 1) * _CHUNKS_PER_FRAME,))
        return True

    def _find(self, column: str, kind: SeriesKind, subject: str, rest: str, *values: object) -> int | None:
        query = f"SELECT {column} FROM frames WHERE subject = ? {rest}"
        return cast(int | None, self._value(query, _hash(kind + subject), *values))

    def first_time(self, kind: SeriesKind, subject: str) -> int | None:
        return self._find("min(time_s)", kind, subject, "")

    def last_time(self, kind: SeriesKind, subject: str, until_s: float = math.inf) -> int | None:
        """Return the time of the latest reading that is not after `until_s`."""
        return self._find("max(time_s)", kind, subject, "AND time_s <= ?", until_s)

    def worst_time(self, kind: SeriesKind, subject: str, from_s: int, before_s: int) -> int | None:
        """Return the time in the range at which the slowest rank was slowest, or the hottest GPU hottest."""
        rest = "AND time_s >= ? AND time_s < ? ORDER BY peak DESC, time_s DESC LIMIT 1"
        return self._find("time_s", kind, subject, rest, from_s, before_s)

    def count_parts(self, kind: SeriesKind, subject: str, time_s: int) -> int:
        """Return how many summaries a reading has so far. They never change, but more may come."""
        return self._find("count(*)", kind, subject, "AND time_s = ?", time_s) or 0

    def read(
        self,
        kind: SeriesKind,
        subject: str,
        time_s: int,
        figures: Collection[str] | None = None,
        near_rank: int | None = None,
    ) -> SeriesReading:
        """Return a reading with all figures, or some. With `near_rank`, read only that rank's frame."""
        query = "SELECT id, layout FROM frames WHERE subject = ? AND time_s = ? AND part <= ? ORDER BY part"
        frames = self._database.execute(
            query if near_rank is None else f"{query} DESC LIMIT 1",
            (_hash(kind + subject), time_s, math.inf if near_rank is None else near_rank),
        ).fetchall()
        layouts = [self._layout(layout) for _, layout in frames]
        parts = [self._read_frame(frame, self._layout(layout), figures) for frame, layout in frames]
        if len(parts) == 1:
            return SeriesReading(time_s, layouts[0].members, layouts[0].nodes, parts[0])
        members = np.concatenate([layout.members for layout in layouts] or [np.zeros(0, int)])
        names = sorted(set[str]().union(*parts))
        joined = {name: np.full(len(members), np.nan, np.float32) for name in names}
        start = 0
        for layout, part in zip(layouts, parts, strict=True):
            for name, values in part.items():
                joined[name][start : start + len(values)] = values
            start += len(layout.members)
        nodes = np.concatenate([layout.nodes for layout in layouts] or [np.zeros(0, object)])
        return SeriesReading(time_s, members, nodes, joined)

    def _read_frame(self, frame: int, layout: _Layout, wanted: Collection[str] | None) -> dict[str, Array]:
        step = _figures_per_chunk(len(layout.members))
        chunks: dict[int, Array] = {}
        found = {}
        for row, name in enumerate(layout.figures):
            if wanted is None or name in wanted:
                if (number := row // step) not in chunks:
                    chunk = frame * _CHUNKS_PER_FRAME + number
                    packed = self._value("SELECT packed FROM chunks WHERE id = ?", chunk)
                    chunks[number] = _unpack(packed).reshape(-1, len(layout.members))
                found[name] = chunks[number][row % step]
        return found

    def _load_layout(self, layout: int) -> _Layout:
        figures, members, nodes = json.loads(self._value("SELECT names FROM layouts WHERE id = ?", layout))
        return _Layout(figures, np.array(members), np.array(nodes, object))


@contextlib.contextmanager
def open_series(data_dir: Path, max_bytes: int = DEFAULT_MAX_BYTES) -> Iterator[SeriesStore]:
    with open_database(data_dir / "series.sqlite", _SCHEMA) as database:
        yield SeriesStore(database, max_bytes)
