"""The batches that the agent of a `rankwatch up` has sent, read from its journal."""

import contextlib
import sqlite3
from collections import namedtuple

from google.protobuf import proto

from rankwatch._internal.model.columns import unpack
from rankwatch.v1.events_pb2 import Envelope


class Journal:
    """Copies each envelope to `events.pb` behind its length, since the journal keeps only a few minutes."""

    def __init__(self, data_dir, folder):
        self._address = f"file:{data_dir / 'journal.sqlite'}?mode=ro"
        self._copy = folder / "events.pb"
        self._offset = 0
        self._batches = []

    def batches(self):
        query = "SELECT offset, data FROM envelopes WHERE offset > ? ORDER BY offset"
        with contextlib.closing(sqlite3.connect(self._address, uri=True)) as database:
            rows = database.execute(query, (self._offset,)).fetchall()
        with self._copy.open("ab") as copy:
            for offset, data in rows:
                envelope = Envelope.FromString(data)
                proto.serialize_length_prefixed(envelope, copy)
                self._batches += envelope.batches
                self._offset = offset
        return self._batches


def _rows(message):
    columns = unpack(message)
    row = namedtuple("Row", columns)
    return map(row._make, zip(*(column.tolist() for column in columns.values()), strict=True))


class RankEvents:
    """What was reported of one process since `forget` was last called."""

    def __init__(self, journal, pid):
        self._journal = journal
        self._pid = pid
        self._skipped = 0

    def forget(self):
        self._skipped = len(self._journal.batches())

    def batches(self):
        """Each batch that lists the process, with its index there."""
        return [
            (batch, index)
            for batch in self._journal.batches()[self._skipped :]
            for index, process in enumerate(batch.layout.processes)
            if process.pid == self._pid
        ]

    def _of_memberships(self, table, wanted):
        return [
            row._replace(membership=membership)
            for batch, index in self.batches()
            for row in _rows(getattr(batch, table))
            if (membership := batch.layout.memberships[row.membership]).process == index
            and all(getattr(membership, name) == value for name, value in wanted.items())
        ]

    def operations(self, **membership):
        return self._of_memberships("operations", membership)

    def progress(self, **membership):
        return self._of_memberships("progress", membership)

    def marks(self, mark):
        return [
            row.time_ns
            for batch, index in self.batches()
            for row in _rows(batch.marks)
            if (row.process, row.mark) == (index, mark)
        ]

    def samples(self, measure):
        return [
            row.value
            for batch, index in self.batches()
            for row in _rows(batch.process_samples)
            if (row.subject, row.measure) == (index, measure)
        ]


def in_common(first, second):
    """Pair the rows of two ranks that are the same collective."""

    def key(row):
        return row.membership.group, row.membership.counter, row.seq

    others = {key(row): row for row in second if row.seq >= 0}
    return [(row, others[key(row)]) for row in first if key(row) in others]
