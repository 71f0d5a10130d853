"""SQLite queue in front of a sink, used when running without Kafka."""

import asyncio
import contextlib
import logging
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path

from rankwatch._internal.backoff import retry
from rankwatch._internal.kafka.topics import ANOMALIES, SUMMARIES
from rankwatch._internal.sqlite import open_database, transaction
from rankwatch.errors import FormatError
from sinks.base import Result, Sink
from sinks.delivery.encoding import decode, encode
from sinks.delivery.retry import FollowerMeters, write_with_retry

_log = logging.getLogger(__name__)

# About a day of one machine's results.
MAX_WAITING = 100_000
_MAX_PER_WRITE = 500
_SCHEMA = Path(__file__).with_name("outbox")
_EVICT = "DELETE FROM results WHERE id IN (SELECT id FROM results WHERE topic = ? ORDER BY id LIMIT ?)"


class Outbox:
    """A sink that queues results for a slower sink. When it is full, it drops the oldest summaries first."""

    def __init__(self, database: sqlite3.Connection, meters: FollowerMeters, topics: Sequence[str]) -> None:
        self._database = database
        self._meters = meters
        self._topics = topics
        self._waiting: int = database.execute("SELECT count(*) FROM results").fetchone()[0]
        self._has_work = asyncio.Event()
        meters.lag.set_function(lambda: self._waiting)

    async def write(self, results: Sequence[Result]) -> None:
        rows = [(each.topic, each.value) for each in map(encode, results) if each.topic in self._topics]
        if not rows:
            return
        excess = left = max(0, self._waiting + len(rows) - MAX_WAITING)
        with transaction(self._database):
            self._database.executemany("INSERT INTO results (topic, data) VALUES (?, ?)", rows)
            for topic in (SUMMARIES, ANOMALIES):
                left -= self._database.execute(_EVICT, (topic, left)).rowcount
        self._waiting += len(rows) - excess
        self._meters.overflow.inc(excess)
        self._has_work.set()

    async def feed(self, sink: Sink) -> None:
        """Pass results on until cancelled."""
        while True:
            self._has_work.clear()
            await retry(lambda: self._pass_on(sink), f"Results for {self._meters.name} will be sent again.")
            await self._has_work.wait()

    async def _pass_on(self, sink: Sink) -> None:
        query = "SELECT id, topic, data FROM results ORDER BY id LIMIT ?"
        while rows := self._database.execute(query, (_MAX_PER_WRITE,)).fetchall():
            results = []
            for _, topic, data in rows:
                try:
                    results.append(decode(topic, data))
                except FormatError as error:
                    _log.warning("Skipped a result for %s: %s.", self._meters.name, error)
                    self._meters.unreadable.inc()
            await write_with_retry(sink, results)
            with transaction(self._database):
                done = self._database.execute("DELETE FROM results WHERE id <= ?", (rows[-1][0],)).rowcount
            self._waiting -= done


@contextlib.contextmanager
def open_outbox(data_dir: Path, meters: FollowerMeters, topics: Sequence[str]) -> Iterator[Outbox]:
    with open_database(data_dir / f"outbox-{meters.name}.sqlite", _SCHEMA) as database:
        yield Outbox(database, meters, topics)
