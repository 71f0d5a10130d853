"""The audit log of actions on captures. Its entries stay after a capture is deleted."""

import contextlib
import sqlite3
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from rankwatch._internal.sqlite import open_database, transaction

_SCHEMA = Path(__file__).with_name("audit_log")
# This takes about 100 MB, and holds years of manual orders.
_MAX_ACTIONS = 500_000
_FILTER = "WHERE actor = coalesce(?1, actor) AND capture_id = coalesce(?2, capture_id)"


@dataclass(frozen=True)
class Action:
    """`action` is order, upload, cancel, delete, mark_baseline, unmark_baseline or time_on_device."""

    time: datetime
    by: str
    action: str
    capture_id: str
    detail: str


class ActionLog:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def add(self, by: str, action: str, capture_id: str, detail: str = "") -> None:
        """Log an action. Call this before acting, so that no action is missed. Raises `OSError`."""
        with transaction(self._database):
            row = time.time(), by, action, capture_id, detail
            number = self._database.execute("INSERT INTO actions VALUES (NULL, ?, ?, ?, ?, ?)", row).lastrowid
            self._database.execute("DELETE FROM actions WHERE number <= ? - ?", (number, _MAX_ACTIONS))

    def count(self, by: str | None, capture_id: str | None) -> int:
        query = f"SELECT count(*) FROM actions {_FILTER}"
        return int(self._database.execute(query, (by, capture_id)).fetchone()[0])

    def latest(self, by: str | None, capture_id: str | None, limit: int, offset: int) -> list[Action]:
        rows = self._database.execute(
            f"SELECT time_s, actor, action, capture_id, detail FROM actions {_FILTER} "
            "ORDER BY number DESC LIMIT ?3 OFFSET ?4",
            (by, capture_id, limit, offset),
        )
        return [Action(datetime.fromtimestamp(time_s, UTC), *rest) for time_s, *rest in rows]


@contextlib.contextmanager
def open_log(data_dir: Path) -> Iterator[ActionLog]:
    with open_database(data_dir / "captures.sqlite", _SCHEMA) as database:
        yield ActionLog(database)
