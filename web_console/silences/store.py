"""Stores silences in SQLite, and publishes them to the engine."""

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
# The engine matches every revision of every anomaly against all active silences.
MAX_ACTIVE = 1000
# Past silences stay as long as the anomalies that they marked, unless there are very many.
_KEEP_NS = 30 * 86_400 * 10**9
_MAX_KEPT = 10_000
# A processor that lost its state has all silences again within this time.
_REPEAT_S = 60.0


class Silences:
    """A change is stored before it is published, so it survives a Kafka outage or a restart."""

    def __init__(self, database: sqlite3.Connection, clock: Callable[[], int] = time.time_ns) -> None:
        self._database = database
        self._clock = clock
        self._changed = asyncio.Event()

    def now(self) -> datetime:
        return datetime.fromtimestamp(self._clock() / 1e9, UTC)

    def all(self) -> list[Silence]:
        """Return all silences, the newest first."""
        return self._select("1 ORDER BY rowid DESC")

    def get(self, silence_id: str) -> Silence | None:
        return next(iter(self._select("id = ?", silence_id)), None)

    def active_count(self) -> int:
        query = "SELECT count(*) FROM silences WHERE until_ns > ?"
        return int(self._database.execute(query, (self._clock(),)).fetchone()[0])

    def add(self, new: NewSilence, caller: str) -> Silence:
        if self.active_count() >= MAX_ACTIVE:
            raise RankwatchError(
                f"{MAX_ACTIVE:,} silences are in force, which is the limit. End some, or use a pattern."
            )
        now = self.now()
        # Anybody can claim to be the author, so also record the authenticated caller.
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
        # Send new silences before ended ones. If one replaces another, no alert gets through in between.
        ordered = sorted(silences, key=lambda silence: silence.HasField("ended_at"))
        await publish_events(publish, [*constant, *(Note(silence=silence) for silence in ordered)])
        with transaction(self._database):
            # A silence that was ended meanwhile has a different record, so it stays marked as unpublished.
            self._database.executemany(
                "UPDATE silences SET told = 1 WHERE id = ? AND record = ? AND NOT told",
                [(silence.id, silence.SerializeToString()) for silence in silences],
            )


@contextlib.contextmanager
def open_silences(data_dir: Path, clock: Callable[[], int] = time.time_ns) -> Iterator[Silences]:
    with open_database(data_dir / "silences.sqlite", _SCHEMA) as database:
        yield Silences(database, clock)
