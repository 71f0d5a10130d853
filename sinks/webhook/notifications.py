"""Decides which revisions of an anomaly are worth a notification."""

import contextlib
import sqlite3
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rankwatch._internal.sqlite import open_database, transaction
from rankwatch.anomalies import Anomaly, Change, DiagnosisState, Severity, State

_SCHEMA = Path(__file__).with_name("webhook")
# Ranks join a leak or a failing node's anomaly one by one, seconds apart. Report them at most this often.
_CULPRITS_EVERY_S = 60
_MAX_REMEMBERED = 20_000
# A processor that lost its state never resolves its anomalies. So forget an id after this many newer rows.
_MAX_UNFINISHED = 1_000_000
_SEVERITIES: list[str] = list(Severity)


class _LastSent(NamedTuple):
    at_s: int
    culprits: int


class NotificationFilter:
    """Stores the ids that were announced as open, so that their resolution is sent even after a restart."""

    def __init__(self, database: sqlite3.Connection, min_severity: Severity) -> None:
        self._database = database
        self._ignored_severities = _SEVERITIES[: _SEVERITIES.index(min_severity)]
        # By anomaly id: the last revision that was handled, and the last notification that was sent.
        self._seen: OrderedDict[str, tuple[int, _LastSent | None]] = OrderedDict()

    def should_notify(self, record: Anomaly) -> bool:
        """Return whether the record is not handled yet, and has more changes than just new figures."""
        revision, last_sent = self._seen.get(record.id, (0, None))
        if record.revision <= revision:
            return False
        if self._closes_notified(record):
            return True
        # Once an incident was announced, its updates are sent even if its severity has dropped.
        if record.severity in self._ignored_severities and not (last_sent or self._was_notified_open(record)):
            return False
        changes = set(record.changes)
        state, attempt = record.diagnosis.state, record.diagnosis.attempt
        # If the diagnosis finds no cause, say so only after its first attempt.
        if state == DiagnosisState.RUNNING or (state != DiagnosisState.DONE and attempt > 1):
            changes.discard(Change.DIAGNOSIS)
        if not last_sent or changes - {Change.CULPRITS}:
            return bool(changes)
        is_due = record.updated_at.seconds >= last_sent.at_s + _CULPRITS_EVERY_S
        return is_due and last_sent.culprits != _culprits(record)

    def is_silenced(self, record: Anomaly) -> bool:
        """Return whether a silence applies. The end of an incident that was announced is always sent."""
        return record.HasField("silence") and not self._closes_notified(record)

    def _closes_notified(self, record: Anomaly) -> bool:
        return record.state != State.OPEN and self._was_notified_open(record)

    def _was_notified_open(self, record: Anomaly) -> bool:
        return bool(self._database.execute("SELECT 1 FROM unfinished WHERE id = ?", (record.id,)).fetchone())

    def mark_handled(self, record: Anomaly, *, sent: bool) -> None:
        """Remember that the record was handled. It is remembered even if the disk raises `OSError`."""
        revision, last_sent = self._seen.pop(record.id, (0, None))
        if sent:
            last_sent = _LastSent(record.updated_at.seconds, _culprits(record))
        self._seen[record.id] = max(revision, record.revision), last_sent
        if len(self._seen) > _MAX_REMEMBERED:
            self._seen.popitem(last=False)
        if not sent:
            return
        with transaction(self._database):
            self._database.execute("DELETE FROM unfinished WHERE id = ?", (record.id,))
            if record.state == State.OPEN:
                row = self._database.execute("INSERT INTO unfinished VALUES (?)", (record.id,)).lastrowid
                self._database.execute("DELETE FROM unfinished WHERE rowid <= ? - ?", (row, _MAX_UNFINISHED))


def _culprits(record: Anomaly) -> int:
    return hash((*record.ranks, *record.nodes))


@contextlib.contextmanager
def open_filter(data_dir: Path, min_severity: Severity) -> Iterator[NotificationFilter]:
    with open_database(data_dir / "webhook.sqlite", _SCHEMA) as database:
        yield NotificationFilter(database, min_severity)
