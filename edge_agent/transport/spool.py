"""The spool, which keeps batches on disk until the gateway has acknowledged them."""

import fcntl
import logging
import sqlite3
import time
from collections import OrderedDict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from edge_agent.collector import Health
from rankwatch._internal.sqlite import migrate
from rankwatch.errors import RankwatchError
from rankwatch.v1.events_pb2 import SpoolDepth

_SCHEMA = Path(__file__).with_name("spool")

# While the disk is full or failing, batches wait in memory. This holds some minutes of a busy node.
_MAX_MEMORY_BYTES = 16 << 20
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)
_SIZES = "SELECT id, length(data) FROM batches WHERE typeof(data) = 'blob' ORDER BY id"

_log = logging.getLogger(__name__)


class Spool:
    """A bounded queue that drops its oldest batches when full. SQLite's log makes a torn write harmless."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._path = folder / "spool.sqlite"
        self._max_bytes = max_bytes
        # The size of every waiting batch by its id, oldest first.
        self._sizes: OrderedDict[int, int] = OrderedDict()
        self._bytes = 0
        self._in_memory: dict[int, bytes] = {}
        self._disk_error = ""
        self._is_set_up = False
        self._dropped_since_empty = 0
        self.dropped = 0
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._lock = (folder / "spool.lock").open("w")
        except OSError as error:
            raise RankwatchError(
                f"Cannot keep the agent's spool in {folder}: {error.strerror}. Choose another --data-dir."
            ) from error
        try:
            self._load()
        except RankwatchError:
            self._lock.close()
            raise
        self._bytes = sum(self._sizes.values())
        # If a full disk prevented reading the old rows, start above their ids so that none is replaced.
        self._last_id = max(self._sizes, default=0) if self._is_set_up else time.time_ns()

    def _load(self) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise RankwatchError(
                f"Another agent is using {self._path.parent}. Stop it, or choose another --data-dir."
            ) from error
        try:
            try:
                self._open()
                self._sizes.update(self._database.execute(_SIZES))
            except sqlite3.Error as error:
                self._sizes.clear()
                if _code(error) in _NO_ROOM:
                    self._disk_error, self._is_set_up = str(error), False
                elif _code(error) in _DAMAGED or _code(error) == sqlite3.SQLITE_ERROR:
                    self._recreate(error)
                else:
                    raise
        except (sqlite3.Error, OSError) as error:
            raise RankwatchError(f"Cannot open {self._path}: {error}. Choose another --data-dir.") from error

    def _open(self) -> None:
        self._path.touch(mode=0o600)
        self._database = sqlite3.connect(self._path, isolation_level=None)
        self._set_up()

    def _set_up(self) -> None:
        self._is_set_up = False
        # Other locking modes need shared memory, which network file systems do not support.
        self._database.execute("PRAGMA locking_mode = EXCLUSIVE")
        if not self._database.execute("PRAGMA user_version").fetchone()[0]:
            # Auto-vacuum shrinks the file after a backlog. Neither mode can be set inside a migration.
            self._database.executescript("PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL")
        migrate(self._database, _SCHEMA, f"spool {self._path}")
        # A crash of the agent loses nothing, and a loss of power only the last batches.
        self._database.executescript("PRAGMA synchronous = NORMAL; PRAGMA journal_size_limit = 4194304")
        self._is_set_up = True

    def _recreate(self, error: sqlite3.Error) -> None:
        aside = self._path.with_suffix(".damaged")
        _log.warning("The spool is damaged (%s). It is kept as %s, and a new one begins.", error, aside)
        self._database.close()
        self._path.replace(aside)
        self._path.with_name(f"{self._path.name}-wal").unlink(missing_ok=True)
        self._open()

    def __len__(self) -> int:
        return len(self._sizes)

    def append(self, data: bytes) -> None:
        """Add a batch. If the spool is full, drop the oldest batches."""
        while self._sizes and self._bytes + len(data) > self._max_bytes:
            self._drop([next(iter(self._sizes))])
        self._last_id += 1
        if self._store(self._last_id, data):
            self._store_from_memory()
        else:
            self._in_memory[self._last_id] = data
        self._sizes[self._last_id] = len(data)
        self._bytes += len(data)
        while sum(map(len, self._in_memory.values())) > _MAX_MEMORY_BYTES:
            self._drop([next(iter(self._in_memory))])

    def _store(self, batch_id: int, data: bytes) -> bool:
        try:
            if not self._is_set_up:
                self._set_up()
            self._database.execute("INSERT OR REPLACE INTO batches VALUES (?, ?)", (batch_id, data))
        except sqlite3.Error as error:
            self._on_error(error)
            return False
        self._disk_error = ""
        return True

    def _store_from_memory(self) -> None:
        for batch_id, data in list(self._in_memory.items()):
            if not self._store(batch_id, data):
                return
            del self._in_memory[batch_id]

    def next_after(self, last_id: int) -> tuple[int, bytes] | None:
        """Return the id and content of the oldest waiting batch that is newer than the given one."""
        while batch_id := next((waiting for waiting in self._sizes if waiting > last_id), None):
            if batch_id in self._in_memory:
                return batch_id, self._in_memory[batch_id]
            try:
                for (data,) in self._database.execute("SELECT data FROM batches WHERE id = ?", (batch_id,)):
                    return batch_id, data
            except sqlite3.Error as error:
                self._on_error(error)
            self._drop([batch_id])
        return None

    def remove(self, batch_id: int) -> None:
        """Remove a batch that the gateway has acknowledged."""
        self._forget(batch_id)
        if not self._sizes:
            self._dropped_since_empty = 0

    def _forget(self, batch_id: int) -> None:
        self._bytes -= self._sizes.pop(batch_id, 0)
        if self._in_memory.pop(batch_id, None) is None:
            # If the row stays, it is sent again after a restart and dropped as a repeat.
            with suppress(sqlite3.Error):
                self._database.execute("DELETE FROM batches WHERE id = ?", (batch_id,))

    def _drop(self, batch_ids: Collection[int]) -> None:
        for batch_id in filter(self._sizes.__contains__, batch_ids):
            self._forget(batch_id)
            self.dropped += 1
            self._dropped_since_empty += 1

    def _on_error(self, error: sqlite3.Error) -> None:
        self._disk_error = str(error)
        if _code(error) in _DAMAGED:
            with suppress(sqlite3.Error, OSError):
                self._recreate(error)
            self._drop(self._sizes.keys() - self._in_memory.keys())

    def depth(self) -> SpoolDepth:
        """Return the size of the backlog, which the node's own batch reports."""
        return SpoolDepth(
            batches=len(self),
            size_bytes=self._bytes,
            limit_bytes=self._max_bytes,
            dropped_batches=self.dropped,
        )

    def health(self) -> Health:
        """Report lost batches. A loss shows as degraded until the backlog has been delivered."""
        lost = f"{self.dropped:,} batches dropped since the agent started" if self.dropped else ""
        if self._disk_error:
            detail = f"cannot write {self._path} ({self._disk_error}), so batches wait in memory"
            return Health.degraded("; ".join(filter(None, (detail, lost))))
        if self._dropped_since_empty:
            return Health.degraded(f"{lost}: fix the gateway, or raise --spool-mb")
        return Health(detail=lost)

    def close(self) -> None:
        """Close the file, leaving the waiting batches for the next run."""
        self._store_from_memory()
        self._database.close()
        self._lock.close()


def _code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
