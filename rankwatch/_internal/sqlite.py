"""Opening one of rankwatch's SQLite files, and bringing its schema up to date.

A schema is a series of numbered scripts beside the module that owns the file: `history.1.sql`, and so on.
To change a schema, add the next script, and never edit a released one. `PRAGMA user_version` holds the
number of the last script that was applied to a file.
"""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from rankwatch._internal.versions import check_version
from rankwatch.errors import RankwatchError


def migrate(database: sqlite3.Connection, schema: Path, what: str) -> None:
    """Run the scripts `<schema>.N.sql` that the database lacks, each in one transaction."""
    newest = len(list(schema.parent.glob(f"{schema.name}.*.sql")))
    if found := database.execute("PRAGMA user_version").fetchone()[0]:
        check_version(what, found, newest)
    for number in range(found + 1, newest + 1):
        script = schema.with_suffix(f".{number}.sql").read_text()
        with database:
            database.executescript(f"BEGIN; {script}; PRAGMA user_version = {number:d}; COMMIT")


@contextlib.contextmanager
def open_database(path: Path, schema: Path) -> Iterator[sqlite3.Connection]:
    """Yield a connection to a file that has been created or migrated."""
    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            database = stack.enter_context(contextlib.closing(sqlite3.connect(path)))
            migrate(database, schema, f"file {path}")
            # A commit then survives a crash of the process without waiting for the disk.
            database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
        except (OSError, sqlite3.Error) as error:
            raise RankwatchError(f"Cannot open {path}: {error}. Choose another --data-dir.") from error
        yield database


@contextlib.contextmanager
def transaction(database: sqlite3.Connection) -> Iterator[None]:
    """Run the block in a transaction. A full or failing disk raises `OSError`, as in every other store."""
    try:
        with database:
            yield
    except sqlite3.OperationalError as error:
        raise OSError(f"Cannot write to the data folder: {error}") from error
