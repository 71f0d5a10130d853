"""Keeps silences in SQLite, and keeps the engine told of them."""

import asyncio
import contextlib
import logging
import secrets
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

from rankwatch._internal.backoff import retry
from rankwatch._internal.sqlite import open_database, transaction
from rankwatch.errors import RankwatchError
from rankwatch.v1.anomaly_pb2 import Silence
from rankwatch.v1.events_pb2 import Note
from web_console.control_events import Publish, publish_events
from web_console.silences.models import NewSilence

_log = logging.getLogger(__name__)

_SCHEMA = Path(__file__).with_name("silences")
# Every revision of every anomaly is matched against them all.
MAX_ACTIVE = 1000
# Past silences stay as long as the anomalies that they marked, unless there are very many.
_KEEP_NS = 30 * 86_400 * 10**9
_MAX_KEPT = 10_000
# How soon a processor that had to start afresh knows them again.
_REPEAT_S = 60.0


class Silences:
    """A change is stored first, so it holds even if Kafka is down or the console stops right after."""

    def __init__(self, database: sqlite3.Connection, clock: Callable[[], int] = time.time_ns) -> None:
        self._database = database
        self._clock = clock
        self._changed = asyncio.Event()

    def now(self) -> datetime:
        """Return the time by which silences expire."""
        return datetime.fromtimestamp(self._clock() / 1e9, UTC)

    def all(self) -> list[Silence]:
        """Return them all, the newest first."""
        return self._select("1 ORDER BY rowid DESC")

    def get(self, silence_id: str) -> Silence | None:
        """Return one."""
        return next(iter(self._select("id = ?", silence_id)), None)

    def active_count(self) -> int:
        """Return how many are in force."""
        query = "SELECT count(*) FROM silences WHERE until_ns > ?"
        return int(self._database.execute(query, (self._clock(),)).fetchone()[0])

    def add(self, new: NewSilence, caller: str) -> Silence:
        """Begin a silence."""
        if self.active_count() >= MAX_ACTIVE:
            raise RankwatchError(
                f"{MAX_ACTIVE:,} silences are in force, which is the limit. End some, or use a pattern."
            )
        now = self.now()
        # Anybody can claim a name, so the record keeps the one that was checked as well.
        claimed = new.author and caller and new.author != caller
        silence = Silence(
            id=secrets.token_hex(6),
            author=f"{new.author} (via {caller})" if claimed else new.author or caller,
            **new.model_dump(mode="json", include={"job", "node", "kind", "anomaly_id", "reason"}),
        )
        silence.created_at.FromDatetime(now)
        silence.expires_at.FromDatetime(new.expiry(now))
        self._put(silence, silence.expires_at.ToNanoseconds())
        return silence

    def end(self, silence_id: str, caller: str) -> Silence | None:
        """End a silence now. One that is over stays as it is."""
        for silence in self._select("id = ? AND until_ns > ?", silence_id, now_ns := self._clock()):
            silence.ended_at.FromMicroseconds(now_ns // 1000)
            silence.ended_by = caller
            self._put(silence, now_ns)
        return self.get(silence_id)

    def _select(self, condition: str, *values: object) -> list[Silence]:
        rows = self._database.execute(f"SELECT record FROM silences WHERE {condition}", values)
        return [Silence.FromString(record) for (record,) in rows]

    def _put(self, silence: Silence, until_ns: int) -> None:
        now_ns = self._clock()
        with transaction(self._database):
            self._database.execute(
                "INSERT INTO silences VALUES (?1, ?2, 0, ?3) "
                "ON CONFLICT (id) DO UPDATE SET until_ns = ?2, told = 0, record = ?3",
                (silence.id, until_ns, silence.SerializeToString()),
            )
            self._database.execute(
                "DELETE FROM silences WHERE told AND until_ns < ? "
                "AND (until_ns < ? OR rowid <= (SELECT max(rowid) FROM silences) - ?)",
                (now_ns, now_ns - _KEEP_NS, _MAX_KEPT),
            )
        self._changed.set()

    async def sync_loop(self, publish: Publish, constant: Sequence[Note] = ()) -> None:
        """Publish each change at once. Each minute, publish all active silences and the `constant` events."""
        repeat_at_s = 0.0

        async def sync() -> None:
            nonlocal repeat_at_s
            self._changed.clear()
            if time.monotonic() >= repeat_at_s:
                await self._send(publish, self._select("NOT told OR until_ns > ?", self._clock()), constant)
                repeat_at_s = time.monotonic() + _REPEAT_S
            else:
                await self._send(publish, self._select("NOT told"), ())

        while True:
            await retry(sync, "Silences take effect when it is back.")
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(repeat_at_s - time.monotonic()):
                    await self._changed.wait()

    async def _send(self, publish: Publish, silences: Sequence[Silence], constant: Sequence[Note]) -> None:
        # Those that begin go first: where one replaces another, no alert slips through in between.
        ordered = sorted(silences, key=lambda silence: silence.HasField("ended_at"))
        await publish_events(publish, [*constant, *(Note(silence=silence) for silence in ordered)])
        with transaction(self._database):
            # One that was ended meanwhile has another record, and stays to be told.
            self._database.executemany(
                "UPDATE silences SET told = 1 WHERE id = ? AND record = ? AND NOT told",
                [(silence.id, silence.SerializeToString()) for silence in silences],
            )


@contextlib.contextmanager
def open_silences(data_dir: Path, clock: Callable[[], int] = time.time_ns) -> Iterator[Silences]:
    """Yield the silences that are kept in a data folder."""
    with open_database(data_dir / "silences.sqlite", _SCHEMA) as database:
        yield Silences(database, clock)
