"""One day of each model server's figures in SQLite, added up from the windows of all partitions."""

import contextlib
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from prometheus_client import Counter

from rankwatch._internal.spans.tallies import MAX_STAGES, OTHER_STAGES, Tally
from rankwatch._internal.sqlite import open_database, transaction
from rankwatch.v1.services_pb2 import Reading, ServiceWindow, Waterfall

_SCHEMA = Path(__file__).with_name("services")
_MINUTE_NS = 60 * 10**9
KEEP_NS = 24 * 60 * _MINUTE_NS
# After an hour, windows are added up into longer ones.
FINE_NS = 60 * _MINUTE_NS
COARSE_WINDOW_NS = 5 * _MINUTE_NS
# At these limits the file holds about 1 GB, and Prometheus gets about 30,000 series.
MAX_SERVICES = 200
MAX_SERIES = 2000
MAX_READINGS = 4000
MAX_READINGS_PER_SERVICE = 500
_MAX_REQUESTS = 10_000
_REQUESTS_PER_MINUTE = 10
# When there is no room for a new service or stage, one that has been silent for this long is evicted.
_EVICT_AFTER_NS = 15 * _MINUTE_NS
_TABLES_BY_SERVICE = ("series", "windows", "closed", "requests", "readings", "unsent")


class Totals(NamedTuple):
    """The totals of a stage since it was first seen. If `stage` is empty, the totals of the requests."""

    service: str
    stage: str
    last_ns: int
    spans: int
    errors: int
    own_s: float


class _ServiceQueries:
    """The reading half of `ServiceStore`."""

    def __init__(self, database: sqlite3.Connection, drops: Counter, clock: Callable[[], int]) -> None:
        self._database = database
        self._execute = database.execute
        self.drops = drops
        self.clock = clock
        self.id: str = self._execute("SELECT id FROM identity").fetchone()[0]

    def _number(self, query: str, *values: object) -> int:
        row = self._execute(query, values).fetchone()
        return int(row[0] or 0) if row else 0

    def services(self) -> dict[str, int]:
        """Return the time of each service's latest data, in order of name."""
        return dict(self._execute("SELECT service, last_ns FROM series WHERE stage = '' ORDER BY service"))

    def totals(self) -> list[Totals]:
        return [Totals(*row) for row in self._execute("SELECT * FROM series")]

    def windows(self, service: str, since_ns: int, until_ns: int = 2**63 - 1) -> list[ServiceWindow]:
        """Return all sources' windows that start in that time, oldest first."""
        query = "SELECT record FROM windows WHERE service = ? AND start_ns BETWEEN ? AND ? ORDER BY start_ns"
        rows = self._execute(query, (service, since_ns, until_ns))
        return [ServiceWindow.FromString(record) for (record,) in rows]

    def slowest(self, service: str, since_ns: int, limit: int) -> list[Waterfall]:
        query = "SELECT record FROM requests WHERE service = ? AND start_ns >= ? ORDER BY duration_s DESC"
        rows = self._execute(f"{query} LIMIT ?", (service, since_ns, limit))
        return [Waterfall.FromString(record) for (record,) in rows]

    def waterfall(self, trace_id: bytes) -> Waterfall | None:
        """Return a trace, if it is kept for any of its services."""
        query = "SELECT record FROM requests WHERE trace_id = ? ORDER BY duration_s DESC"
        row = self._execute(query, (trace_id,)).fetchone()
        return Waterfall.FromString(row[0]) if row else None

    def readings(self, service: str) -> list[Reading]:
        """Return the latest reading of each of a service's own metrics."""
        query = "SELECT record FROM readings WHERE service = ? ORDER BY name, labels"
        return [Reading.FromString(row[0]) for row in self._execute(query, (service,))]

    def unsent(self, limit: int) -> list[tuple[int, str, int]]:
        """Return the oldest changes that InfluxDB lacks: number, service, and window start (0: readings)."""
        return self._execute("SELECT * FROM unsent ORDER BY change LIMIT ?", (limit,)).fetchall()


class ServiceStore(_ServiceQueries):
    """A sink for windows. It keeps only the highest revision of each, so a repeat is not counted twice."""

    async def write(self, windows: Sequence[ServiceWindow]) -> None:
        with transaction(self._database):
            for window in windows:
                if not self._admit_service(window.service):
                    self.drops.labels("too_many_services").inc()
                    continue
                for reading in window.readings:
                    self._put_reading(window.service, reading)
                if window.source and window.start_utc_ns > self.clock() - KEEP_NS:
                    self._put_window(window)
                    self._put_requests(window)
                    self._close(window.service, window.source, window.closed_before_ns)

    def _known(self, service: str, stage: str) -> bool:
        return bool(self._number("SELECT 1 FROM series WHERE service = ? AND stage = ?", service, stage))

    def _is_full(self, table: str, service: str, max_per_service: int, max_rows: int) -> bool:
        own_rows = self._number(f"SELECT count(*) FROM {table} WHERE service = ?", service)
        return own_rows >= max_per_service or self._number(f"SELECT count(*) FROM {table}") >= max_rows

    def _admit_service(self, service: str) -> bool:
        if self._known(service, ""):
            return True
        if self._number("SELECT count(*) FROM series WHERE stage = ''") >= MAX_SERVICES:
            query = "SELECT service, last_ns FROM series WHERE stage = '' ORDER BY last_ns"
            oldest, last_ns = self._execute(query).fetchone()
            if last_ns > self.clock() - _EVICT_AFTER_NS:
                return False
            for table in _TABLES_BY_SERVICE:
                self._execute(f"DELETE FROM {table} WHERE service = ?", (oldest,))
        self._add_totals(Totals(service, "", 0, 0, 0, 0))
        return True

    def _admit_stage(self, service: str, stage: str) -> str:
        if not self._known(service, stage):
            if self._is_full("series", service, MAX_STAGES + 1, MAX_SERIES):
                silent_ns = self.clock() - _EVICT_AFTER_NS
                query = "DELETE FROM series WHERE stage NOT IN ('', ?) AND last_ns < ?"
                self._execute(query, (OTHER_STAGES, silent_ns))
            if self._is_full("series", service, MAX_STAGES + 1, MAX_SERIES):
                return OTHER_STAGES
            self._add_totals(Totals(service, stage, self.clock(), 0, 0, 0))
        return stage

    def _add_totals(self, more: Totals) -> None:
        self._execute(
            "INSERT INTO series VALUES (?1, ?2, ?3, ?4, ?5, ?6) ON CONFLICT DO UPDATE SET "
            "last_ns = max(last_ns, ?3), count = count + ?4, errors = errors + ?5, own_s = own_s + ?6",
            more,
        )

    def _row(self, service: str, start_ns: int, source: str) -> ServiceWindow:
        query = "SELECT record FROM windows WHERE service = ? AND start_ns = ? AND source = ?"
        row = self._execute(query, (service, start_ns, source)).fetchone()
        return ServiceWindow.FromString(row[0] if row else b"")

    def _put_row(self, tally: Tally, source: str, revision: int) -> None:
        record = tally.message()
        record.revision = revision
        values = tally.service, tally.start_ns, source, revision, record.SerializeToString()
        self._execute("REPLACE INTO windows VALUES (?, ?, ?, ?, ?)", values)

    def _put_window(self, window: ServiceWindow) -> None:
        service, start_ns, source = window.service, window.start_utc_ns, window.source
        query = "SELECT before_ns FROM closed WHERE service = ? AND source = ?"
        earlier = self._row(service, start_ns, source)
        if start_ns < self._number(query, service, source) or window.revision <= earlier.revision:
            return
        tally, before = Tally(service, start_ns), Tally.of(service, [earlier])
        # Within one window, a stage that was counted under OTHER_STAGES stays there, so totals only grow.
        full = OTHER_STAGES in before.stages
        tally.add(
            window,
            lambda n: OTHER_STAGES if full and n not in before.stages else self._admit_stage(service, n),
        )
        self._put_row(tally, source, window.revision)
        self._execute("REPLACE INTO unsent (service, start_ns) VALUES (?, ?)", (service, start_ns))
        last_ns = max((stage.last_ns for stage in tally.stages.values()), default=0)
        for stage in (tally.requests, *tally.stages.values()):
            old = before.part(stage) if stage.name else before.requests
            gains = stage.count - old.count, stage.errors - old.errors, stage.own_s - old.own_s
            self._add_totals(Totals(service, stage.name, last_ns, *(max(gain, 0) for gain in gains)))  # type: ignore[arg-type]

    def _close(self, service: str, source: str, before_ns: int) -> None:
        self._execute(
            "INSERT INTO closed VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET before_ns = max(before_ns, ?3)",
            (service, source, before_ns),
        )
        closing = self._execute(
            "DELETE FROM windows INDEXED BY open_windows WHERE service = ? AND source = ? AND source != '' "
            "AND start_ns < ? RETURNING start_ns, record",
            (service, source, before_ns),
        )
        for start_ns, record in closing.fetchall():
            self._add_to_closed(service, start_ns, record)

    def _add_to_closed(self, service: str, start_ns: int, record: bytes) -> None:
        parts = self._row(service, start_ns, ""), ServiceWindow.FromString(record)
        self._put_row(Tally.of(service, parts, start_ns), "", 0)

    def _put_requests(self, window: ServiceWindow) -> None:
        service, start_ns = window.service, window.start_utc_ns
        for each in window.waterfalls:
            values = service, each.trace_id, start_ns, each.duration_s, each.SerializeToString()
            self._execute(
                "INSERT INTO requests VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT DO UPDATE SET start_ns = ?3, "
                "duration_s = ?4, record = ?5 WHERE (?4, length(?5)) > (duration_s, length(record))",
                values,
            )
        if window.waterfalls:
            self._execute(
                "DELETE FROM requests WHERE rowid IN (SELECT rowid FROM requests WHERE service = ?1 "
                "AND start_ns >= ?2 AND start_ns < ?2 + ?3 ORDER BY duration_s DESC LIMIT -1 OFFSET ?4)",
                (service, start_ns - start_ns % _MINUTE_NS, _MINUTE_NS, _REQUESTS_PER_MINUTE),
            )

    def _put_reading(self, service: str, reading: Reading) -> None:
        key = service, reading.name, reading.labels
        query = "SELECT time_ns FROM readings WHERE (service, name, labels) = (?, ?, ?)"
        known_ns = self._number(query, *key)
        if not known_ns and self._is_full("readings", service, MAX_READINGS_PER_SERVICE, MAX_READINGS):
            self.drops.labels("too_many_metrics").inc()
        elif reading.time_utc_ns > known_ns:
            values = *key, reading.time_utc_ns, reading.SerializeToString()
            self._execute("REPLACE INTO readings VALUES (?, ?, ?, ?, ?)", values)
            self._execute("REPLACE INTO unsent (service, start_ns) VALUES (?, 0)", (service,))
            self._add_totals(Totals(service, "", reading.time_utc_ns, 0, 0, 0))

    def prune(self) -> int:
        """Delete old rows and merge aging windows. Return how many windows InfluxDB never got."""
        now_ns = self.clock()
        old_ns, fine_ns = now_ns - KEEP_NS, now_ns - FINE_NS - COARSE_WINDOW_NS
        with transaction(self._database):
            self._execute("DELETE FROM series WHERE last_ns < ?", (old_ns,))
            self._execute("DELETE FROM windows WHERE start_ns < ?", (old_ns,))
            self._execute("DELETE FROM requests WHERE start_ns < ?", (old_ns,))
            self._execute("DELETE FROM closed WHERE before_ns < ?", (old_ns,))
            self._execute("DELETE FROM readings WHERE time_ns < ?", (now_ns - _EVICT_AFTER_NS,))
            # Delete from the service with the most requests first, so that it cannot push out the others.
            self._execute(
                "DELETE FROM requests WHERE rowid IN (SELECT rowid FROM requests ORDER BY "
                "row_number() OVER (PARTITION BY service ORDER BY start_ns DESC) LIMIT -1 OFFSET ?)",
                (_MAX_REQUESTS,),
            )
            aging = self._execute(
                "DELETE FROM windows WHERE source = '' AND start_ns < ? AND start_ns % ? "
                "RETURNING service, start_ns, record",
                (fine_ns, COARSE_WINDOW_NS),
            )
            for service, start_ns, record in aging.fetchall():
                self._add_to_closed(service, start_ns - start_ns % COARSE_WINDOW_NS, record)
            return self._execute("DELETE FROM unsent WHERE start_ns BETWEEN 1 AND ?", (fine_ns,)).rowcount

    def mark_sent(self, last_change: int) -> None:
        """Note that InfluxDB has the changes up to this one."""
        with transaction(self._database):
            self._execute("DELETE FROM unsent WHERE change <= ?", (last_change,))


@contextlib.contextmanager
def open_services(
    data_dir: Path, drops: Counter, clock: Callable[[], int] = time.time_ns
) -> Iterator[ServiceStore]:
    with open_database(data_dir / "services.sqlite", _SCHEMA) as database:
        yield ServiceStore(database, drops, clock)
