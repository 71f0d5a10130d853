import contextlib
import sqlite3

import pytest

from rankwatch._internal.sqlite import open_database
from rankwatch.errors import NewerFormatError, RankwatchError


@pytest.fixture
def jobs(tmp_path):
    """A file of version 1 with one row, and its schema."""
    path, schema = tmp_path / "jobs.sqlite", tmp_path / "jobs"
    (tmp_path / "jobs.1.sql").write_text("CREATE TABLE jobs (name TEXT)")
    with open_database(path, schema) as database, database:
        database.execute("INSERT INTO jobs VALUES ('llama')")
    return path, schema


def test_an_older_file_gets_each_missing_script_once_and_in_order(jobs, tmp_path):
    (tmp_path / "jobs.2.sql").write_text("ALTER TABLE jobs ADD ranks INTEGER DEFAULT 1")
    for number in range(3, 12):
        (tmp_path / f"jobs.{number}.sql").write_text(f"UPDATE jobs SET ranks = ranks * 10 + {number % 10}")
    for _ in range(2):
        with open_database(*jobs) as database:
            assert database.execute("SELECT * FROM jobs").fetchall() == [("llama", 1345678901)]


def test_a_script_that_fails_leaves_the_file_as_it_was(jobs, tmp_path):
    (tmp_path / "jobs.2.sql").write_text("DELETE FROM jobs; DROP TABLE missing")
    with pytest.raises(RankwatchError, match="no such table"), open_database(*jobs):
        pass
    with contextlib.closing(sqlite3.connect(jobs[0])) as database:
        assert database.execute("SELECT * FROM jobs").fetchall() == [("llama",)]
        assert database.execute("PRAGMA user_version").fetchone() == (1,)


def test_a_file_from_a_newer_release_is_refused(jobs):
    with contextlib.closing(sqlite3.connect(jobs[0])) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(NewerFormatError, match="format 2"), open_database(*jobs):
        pass
