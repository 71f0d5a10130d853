"""Recent jobs, nodes and anomalies in SQLite. Long history belongs to InfluxDB."""

import asyncio
import contextlib
import json
import math
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from rankwatch._internal.sqlite import open_database, transaction
from rankwatch.anomalies import Anomaly
from rankwatch.v1.summary_pb2 import JobSummary, NodeSummary, Summary
from sinks.base import FINAL_JOB_STATES, STALE_AFTER_S, Result, collector_state
from sinks.store.series import DEFAULT_MAX_BYTES, SeriesKind, SeriesStore, open_series

JobOrder: TypeAlias = Literal["updated", "loss", "name"]
# Values for the conditions in `_CONDITIONS`. A filter that is None is not applied.
_Filters: TypeAlias = Mapping[str, Any]

_SCHEMA = Path(__file__).with_name("history")
_DAY_NS = 86_400 * 10**9
# As long as the anomaly topic keeps them. An open anomaly is kept whatever its age.
_KEEP_ANOMALIES_NS = 30 * _DAY_NS
# Long enough to see on Monday what ended on Friday.
_KEEP_SUMMARIES_NS = 7 * _DAY_NS
# An open anomaly gets a revision every minute. These limits keep its start and its last hours.
_KEEP_FIRST_REVISIONS, _KEEP_LAST_REVISIONS = 20, 180
# Keeps lists quick, and the file within a gigabyte or so, in a fleet that has a very bad month.
_MAX_RESOLVED = 50_000
# Compressing a whole backlog at once would block HTTP requests. This many take 0.1 s at most.
_SUMMARIES_PER_TURN = 32

_RUNNING = f"state NOT IN {FINAL_JOB_STATES}"
_CURRENT_STATE = f"iif({_RUNNING} AND time_ns < :stale_ns, 'no_data', state)"
_CONDITIONS = {
    "anomalies": {
        "state": "state = :state",
        "kind": "kind = :kind",
        "severity": "severity = :severity",
        "job": ":job IN (job, job_id)",
        "node": ":node IN (SELECT value FROM json_each(nodes))",
        "since_s": "(state = 'open' OR time_ns >= :since_s * 1e9)",
        "text": "instr(words, :text)",
    },
    "jobs_with_losses": {
        "job": ":job IN (name, id)",
        "state": f"{_CURRENT_STATE} = :state",
        "running": f"({_RUNNING}) = :running",
        "text": "instr(words, :text)",
    },
    "nodes": {
        "node": "id = :node",
        "reporting": "(time_ns >= :stale_ns) = :reporting",
        "unwatched": "(unwatched > 0) = :unwatched",
        "text": "instr(words, :text)",
    },
}
_JOB_ORDERS = {
    "updated": "time_ns DESC",
    "name": "name",
    # Ties are broken by values that do not change, so that the rows of a live list do not move.
    "loss": f"{_RUNNING} DESC, gpus_losing DESC, state = 'anomalous' DESC, {_CURRENT_STATE} = 'healthy', "
    f"iif({_RUNNING}, ranks, time_ns) DESC, name",
}


class Loss(NamedTuple):
    """What a job's anomalies cost."""

    gpus_losing: float
    gpu_hours_lost: float


def _words(*texts: str) -> str:
    return "\n".join(texts).casefold()


def _figure(anomaly: Anomaly, name: str) -> float:
    value = anomaly.evidence.fields[name].number_value if name in anomaly.evidence.fields else 0.0
    return value if math.isfinite(value) else 0.0


def _anomaly_row(anomaly: Anomaly) -> dict[str, object]:
    names = anomaly.id, anomaly.job, anomaly.kind, anomaly.cause
    copied = "id", "revision", "state", "kind", "severity", "job", "job_id"
    return {name: getattr(anomaly, name) for name in copied} | {
        "nodes": json.dumps(list(anomaly.nodes)),
        "words": _words(*names, anomaly.summary, *anomaly.nodes, *anomaly.labels.values()),
        "step_share_ratio": _figure(anomaly, "step_share_ratio"),
        "gpu_hours_lost": _figure(anomaly, "gpu_hours_lost"),
        "time_ns": anomaly.updated_at.ToNanoseconds(),
        "record": anomaly.SerializeToString(),
    }


def _job_row(summary: JobSummary) -> dict[str, object]:
    job = summary.job
    ranks = job.world_size or summary.ranks_reporting
    words = _words(job.id, job.name, *job.labels.values())
    return {"id": job.id, "name": job.name, "state": summary.state, "ranks": ranks, "words": words}


def _node_row(node: NodeSummary) -> dict[str, object]:
    gpus = [device for device in node.devices if device.kind == "gpu"]
    states = [(collector.name, collector_state(collector), collector.detail) for collector in node.collectors]
    names = {name for device in node.devices for name in (device.id, device.model, *device.jobs)}
    names |= {name for process in node.unwatched for name in (process.name, process.user)}
    return {
        "id": node.node,
        "gpus": len(gpus),
        "gpus_in_use": sum(bool(gpu.jobs) for gpu in gpus),
        "troubles": json.dumps([state for state in states if state[1] != "ok"]),
        "unwatched": len(node.unwatched),
        "words": _words(node.node, *names),
    }


class History:
    """A sink that can also be queried. If a record is already stored, a write keeps the newer one."""

    def __init__(self, database: sqlite3.Connection, series: SeriesStore) -> None:
        self._database = database
        self.series = series
        self.id: str = database.execute("SELECT id FROM identity").fetchone()[0]

    async def write(self, results: Sequence[Result]) -> None:
        with transaction(self._database):
            for result in results:
                if isinstance(result, Anomaly):
                    self._put_anomaly(result)
                elif result.HasField("job"):
                    self._put_summary("jobs", _job_row(result.job), result)
                elif result.HasField("node"):
                    self._put_summary("nodes", _node_row(result.node), result)
        summaries = [result for result in results if isinstance(result, Summary)]
        for first in range(0, len(summaries), _SUMMARIES_PER_TURN):
            if first:
                await asyncio.sleep(0)
            self.series.write(summaries[first : first + _SUMMARIES_PER_TURN])

    def _upsert(self, table: str, version: str, row: Mapping[str, object]) -> None:
        """Store the row, unless the stored one has a higher value in the column `version`."""
        self._database.execute(
            f"INSERT INTO {table} ({', '.join(row)}) VALUES ({', '.join(f':{name}' for name in row)}) "
            f"ON CONFLICT DO UPDATE SET {', '.join(f'{name} = :{name}' for name in row if name != 'id')} "
            f"WHERE :{version} >= {version}",
            row,
        )

    def _put_anomaly(self, anomaly: Anomaly) -> None:
        row = _anomaly_row(anomaly)
        self._upsert("anomalies", "revision", row)
        self._database.execute("REPLACE INTO revisions VALUES (:id, :revision, :record)", row)
        self._database.execute(
            "DELETE FROM revisions WHERE id = ?1 AND revision > ?2 "
            "AND revision <= (SELECT revision FROM anomalies WHERE id = ?1) - ?3",
            (anomaly.id, _KEEP_FIRST_REVISIONS, _KEEP_LAST_REVISIONS),
        )

    def _put_summary(self, table: str, row: Mapping[str, object], summary: Summary) -> None:
        row = {**row, "time_ns": summary.time_utc_ns, "record": summary.SerializeToString()}
        self._upsert(table, "time_ns", row)

    def prune(self) -> None:
        now_ns = time.time_ns()
        with transaction(self._database):
            self._database.execute(
                "DELETE FROM anomalies WHERE state != 'open' AND time_ns < max(?, coalesce((SELECT time_ns "
                "FROM anomalies WHERE state = 'resolved' ORDER BY time_ns DESC LIMIT 1 OFFSET ?), 0))",
                (now_ns - _KEEP_ANOMALIES_NS, _MAX_RESOLVED - 1),
            )
            for table in ("jobs", "nodes"):
                self._database.execute(f"DELETE FROM {table} WHERE time_ns < {now_ns - _KEEP_SUMMARIES_NS:d}")

    def _select(self, columns: str, table: str, filters: _Filters, ending: str = "") -> Iterable[Any]:
        given = {name: value for name, value in filters.items() if value is not None}
        where = " AND ".join(_CONDITIONS[table][name] for name in given) or "1"
        given |= {"text": given.get("text", "").casefold(), "stale_ns": time.time_ns() - STALE_AFTER_S * 1e9}
        return self._database.execute(f"SELECT {columns} FROM {table} WHERE {where} {ending}", given)

    def _count(self, table: str, filters: _Filters) -> int:
        [(count,)] = self._select("count(*)", table, filters)
        return int(count)

    def _page(self, table: str, filters: _Filters, order: str, limit: int, offset: int) -> list[bytes]:
        # Select only the ids, so that SQLite does not have to sort the large records.
        ids = self._select("id", table, filters, f"ORDER BY {order}, id LIMIT {limit:d} OFFSET {offset:d}")
        return [record for (name,) in list(ids) if (record := self._record(table, name))]

    def _record(self, table: str, name: str) -> bytes | None:
        row = self._database.execute(f"SELECT record FROM {table} WHERE id = ?", (name,)).fetchone()
        return row[0] if row else None

    def anomalies(self, limit: int, *, offset: int = 0, **filters: Any) -> list[Anomaly]:
        """Return the latest record of each id: open ones first, then the most recently changed."""
        records = self._page("anomalies", filters, "state != 'open', time_ns DESC", limit, offset)
        return [Anomaly.FromString(record) for record in records]

    def count_anomalies(self, **filters: Any) -> int:
        return self._count("anomalies", filters)

    def open_by_severity(self) -> dict[str, int]:
        """Return the number of open anomalies for each severity."""
        return dict(self._select("severity, count(*)", "anomalies", {"state": "open"}, "GROUP BY 1"))

    def anomaly(self, anomaly_id: str) -> Anomaly | None:
        return Anomaly.FromString(record) if (record := self._record("anomalies", anomaly_id)) else None

    def revisions(self, anomaly_id: str) -> list[Anomaly]:
        """Return the revisions of an anomaly that are kept, in order."""
        query = "SELECT record FROM revisions WHERE id = ? ORDER BY revision"
        return [Anomaly.FromString(record) for (record,) in self._database.execute(query, (anomaly_id,))]

    def jobs(self, limit: int, offset: int = 0, order: JobOrder = "updated", **filters: Any) -> list[Summary]:
        """Return the latest summary of each job."""
        records = self._page("jobs_with_losses", filters, _JOB_ORDERS[order], limit, offset)
        return [Summary.FromString(record) for record in records]

    def count_jobs(self, **filters: Any) -> int:
        return self._count("jobs_with_losses", filters)

    def running_by_state(self) -> list[tuple[str, int, int, float]]:
        """Return, for each state of running jobs, their number, their ranks and the GPUs they are losing."""
        columns = f"{_CURRENT_STATE}, count(*), sum(ranks), total(gpus_losing)"
        return list(self._select(columns, "jobs_with_losses", {"running": True}, "GROUP BY 1"))

    def job(self, job_id: str) -> Summary | None:
        return Summary.FromString(record) if (record := self._record("jobs", job_id)) else None

    def loss(self, job_id: str) -> Loss:
        """Return what a job is losing now, and what it has lost."""
        query = "SELECT gpus_losing, gpu_hours_lost FROM jobs_with_losses WHERE id = ?"
        return Loss(*self._database.execute(query, (job_id,)).fetchone() or (0.0, 0.0))

    def placement(self, job_id: str) -> dict[int, str]:
        """Return the node of each rank, as of the latest reading."""
        time_s = self.series.last_time(SeriesKind.RANKS, job_id) or 0
        reading = self.series.read(SeriesKind.RANKS, job_id, time_s, ())
        return dict(zip(reading.members.tolist(), reading.nodes.tolist(), strict=True))

    def nodes(self, limit: int, *, offset: int = 0, **filters: Any) -> list[Summary]:
        """Return the latest summary of each node, by name."""
        return [Summary.FromString(record) for record in self._page("nodes", filters, "id", limit, offset)]

    def count_nodes(self, **filters: Any) -> int:
        return self._count("nodes", filters)

    def node_states(self) -> list[tuple[str, int, int, int, str]]:
        """Return each node's name, latest time, GPUs, GPUs in use, and unhealthy collectors as JSON."""
        return list(self._select("id, time_ns, gpus, gpus_in_use, troubles", "nodes", {}, "ORDER BY id"))

    def unwatched_by_node(self) -> dict[str, int]:
        """Return the number of processes that are not watched, for each reporting node that has some."""
        return dict(
            self._select("id, unwatched", "nodes", {"reporting": True, "unwatched": True}, "ORDER BY id")
        )

    def node(self, name: str) -> Summary | None:
        return Summary.FromString(record) if (record := self._record("nodes", name)) else None


@contextlib.contextmanager
def open_history(data_dir: Path, max_series_bytes: int = DEFAULT_MAX_BYTES) -> Iterator[History]:
    with (
        open_database(data_dir / "history.sqlite", _SCHEMA) as database,
        open_series(data_dir, max_series_bytes) as series,
    ):
        yield History(database, series)
