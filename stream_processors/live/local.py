"""The processor without Kafka: a journal in SQLite takes the place of the events and checkpoint topics."""

import asyncio
import contextlib
import logging
import sqlite3
import time
from collections.abc import AsyncGenerator, AsyncIterator
from pathlib import Path

from prometheus_client import CollectorRegistry

from rankwatch._internal.model.batches import join_envelopes
from rankwatch._internal.model.thresholds import ThresholdPolicy
from rankwatch._internal.sqlite import open_database, transaction
from sinks.base import Sink
from sinks.prometheus.sink import exposition
from stream_processors.live.checkpoint import Checkpoint
from stream_processors.live.meters import Meters
from stream_processors.live.partition import TICK_S, Partition

_log = logging.getLogger(__name__)

_SCHEMA = Path(__file__).with_name("journal")


class Journal:
    """A `PartitionLog` that keeps only the envelopes that the last checkpoint still needs."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def append(self, envelope: bytes) -> int:
        """Store an envelope and return its offset."""
        with transaction(self._database):
            cursor = self._database.execute("INSERT INTO envelopes (data) VALUES (?)", (envelope,))
        return cursor.lastrowid or 0

    async def end_offset(self) -> int:
        return int(self._database.execute("SELECT total(seq) + 1 FROM sqlite_sequence").fetchone()[0])

    async def read(self, start: int, stop: int) -> AsyncGenerator[tuple[int, bytes], None]:
        query = "SELECT offset, data FROM envelopes WHERE offset >= ? AND offset < ? ORDER BY offset"
        for row in self._database.execute(query, (start, stop)):
            yield row

    async def load_checkpoint(self) -> bytes | None:
        row = self._database.execute("SELECT data FROM checkpoint").fetchone()
        return row[0] if row else None

    async def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        with transaction(self._database):
            self._database.execute("REPLACE INTO checkpoint VALUES (0, ?)", (checkpoint.encode(),))
            self._database.execute("DELETE FROM envelopes WHERE offset < ?", (checkpoint.replay_offset,))

    def reject(self, data: bytes, reason: str) -> None:
        """Keep nothing. The reason is logged, and the envelope stays in the journal for some minutes."""


class LocalProcessor:
    """The gateway's `BatchStore` in `rankwatch up`."""

    def __init__(self, journal: Journal, partition: Partition) -> None:
        self._journal = journal
        self._partition = partition
        self._lock = asyncio.Lock()
        # Why the last results could not be stored, and why the last envelope could not.
        self._problem: OSError | None = None
        self._refusal: OSError | None = None

    async def store(self, key: str, data: bytes) -> None:
        for envelope in join_envelopes([data], time.time_ns()):
            await self.store_envelope(envelope)

    async def store_envelope(self, envelope: bytes) -> None:
        """Write an envelope to the journal, and give it to the engine."""
        async with self._lock:
            try:
                await self._partition.make_room()
                offset = self._journal.append(envelope)
            except OSError as error:
                self._refusal = error
                raise
            self._refusal = None
            await self._partition.take(offset, envelope)

    def exposition(self) -> bytes:
        return exposition([self._partition.metrics])

    async def reject(self, data: bytes, reason: str) -> None:
        """Keep nothing. The reason is logged and sent to the agent."""

    async def check(self) -> None:
        if self._problem:
            raise OSError(str(self._problem))

    async def run(self) -> None:
        """Advance the engine's time and send results, until cancelled."""
        while True:
            await asyncio.sleep(TICK_S)
            async with self._lock:
                try:
                    await self._partition.catch_up(await self._journal.end_offset())
                    if self._refusal:
                        self._partition.interrupt()
                    else:
                        self._partition.advance(time.time_ns())
                    await self._partition.flush()
                    self._problem = None
                except OSError as error:
                    _log.warning("%s. Results are kept until that is fixed.", error)
                    self._problem = error


@contextlib.asynccontextmanager
async def local_processor(
    data_dir: Path, sink: Sink, policy: ThresholdPolicy, registry: CollectorRegistry
) -> AsyncIterator[LocalProcessor]:
    """Yield a processor that carries on from whatever the data folder holds."""
    with open_database(data_dir / "journal.sqlite", _SCHEMA) as database:
        journal = Journal(database)
        meters = Meters(registry)
        meters.partitions.set(1)
        partition = Partition(journal, sink, policy, meters)
        await partition.restore()
        yield LocalProcessor(journal, partition)
        try:
            await partition.flush(final=True)
        except OSError as error:
            _log.warning("%s. The next start works from the previous checkpoint.", error)
