import contextlib
import sqlite3

import pytest

from rankwatch.errors import RankwatchError
from sinks.store.history import open_history
from tests.sinks.results import NOW_NS, anomaly, job_summary


async def test_the_newest_record_wins_and_survives_a_restart(tmp_path):
    with open_history(tmp_path) as history:
        await history.write([anomaly(2, state="resolved"), anomaly(1)])
        await history.write([job_summary("ended", time_ns=NOW_NS + 1), job_summary()])
        identity = history.id
    with open_history(tmp_path) as history:
        assert history.anomalies(10) == [anomaly(2, state="resolved")]
        assert [summary.job.state for summary in history.jobs(10)] == ["ended"]
        assert history.id == identity


async def test_pruning_spares_what_is_recent_or_open(tmp_path):
    old = [anomaly(id="open"), anomaly(id="gone", state="resolved")]
    for record in old:
        record.updated_at.FromSeconds(1)
    with open_history(tmp_path) as history:
        await history.write(
            [*old, anomaly(state="resolved"), job_summary(), job_summary(job_id="old", time_ns=1)]
        )
        history.prune()
        assert [record.id for record in history.anomalies(10)] == ["open", "a1"]
        assert [summary.job.job.id for summary in history.jobs(10)] == ["j"]


def test_a_newer_or_foreign_file_is_refused_and_left_alone(tmp_path):
    path = tmp_path / "history.sqlite"
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 99")
    for content, message in [(path.read_bytes(), "format 99"), (b"notes" * 100, "not a database")]:
        path.write_bytes(content)
        with pytest.raises(RankwatchError, match=message), open_history(tmp_path):
            pass
        assert path.read_bytes() == content


async def test_revisions_keep_how_an_anomaly_began_and_how_it_stands(tmp_path):
    with open_history(tmp_path) as history:
        await history.write([anomaly(revision) for revision in (*range(1, 301), 2, 50, 300)])
        kept = [record.revision for record in history.revisions("a1")]
        assert kept == [*range(1, 21), *range(121, 301)]

        resolved = anomaly(301, state="resolved")
        resolved.updated_at.FromSeconds(1)
        await history.write([resolved])
        history.prune()
        assert history.revisions("a1") == []


async def test_a_flood_of_resolved_anomalies_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr("sinks.store.history._MAX_RESOLVED", 2)
    with open_history(tmp_path) as history:
        await history.write([anomaly(), *(anomaly(n, id=f"r{n}", state="resolved") for n in range(2, 7))])
        history.prune()
        assert [record.id for record in history.anomalies(10)] == ["a1", "r6", "r5"]
