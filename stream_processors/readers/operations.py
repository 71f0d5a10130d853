"""Operations tables, joined into one table of the recording."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from rankwatch._internal.formats.cells import Names
from rankwatch._internal.formats.operations import NEVER, REQUIRED, UNNAMED_GROUP, read_operations
from rankwatch._internal.formats.readers import table_reader
from rankwatch._internal.formats.tables import Table
from rankwatch._internal.model.batches import MAX_RANKS
from rankwatch._internal.model.columns import Array, Columns
from rankwatch.errors import FormatError
from rankwatch.v1.events_pb2 import OP_RECV, OP_SEND, TIMING_BLOCKING, TIMING_ENQUEUE
from stream_processors.engine.offline.recording import OperationTable, Recording
from stream_processors.readers.source import Part, ReplaySource

# The placeholder for `seq` in a table without that column, until its rows are numbered.
_BY_ORDER = -2
# Megatron puts a rank in about 20. Far more means that `group` holds something else, such as an id.
_MAX_GROUPS_PER_RANK = 1024


@dataclass
class OperationsPart(Part):
    _groups: Names = field(default_factory=Names)
    _paths: list[Path] = field(default_factory=list)
    _parts: list[Columns] = field(default_factory=list)

    def add(self, table: Table) -> int:
        """Read one table and return its number of rows."""
        node_names = Names()
        rows = read_operations(table, self._groups, node_names)
        if "node" in rows:
            self._place_ranks(table, rows, node_names)
            del rows["node"]
        self._fill_in(table, rows)
        _check(table, rows)
        self._paths.append(table.path)
        self._parts.append(rows)
        return len(rows["line"])

    def _fill_in(self, table: Table, rows: Columns) -> None:
        has_ends = "end_s" in rows
        if not has_ends and "timing" not in rows:
            table.warn("there is no `end_s` column, so the times are read as enqueue times.")
        if "group" not in rows:
            table.warn("there is no `group` column, so all ranks are taken to be one group.")
        if "seq" not in rows:
            table.warn("there is no `seq` column, so operations are matched by their order on each rank.")
        defaults = {
            "end_s": NEVER,
            "timing": np.uint8(TIMING_BLOCKING if has_ends else TIMING_ENQUEUE),
            "group": 0 if "group" in rows else self._groups.code(UNNAMED_GROUP),
            "seq": _BY_ORDER,
            "step": -1,
            "peer": -1,
            "bytes": 0,
            "file": len(self._paths),
        }
        for name, value in defaults.items():
            if name not in rows:
                rows[name] = np.full(len(rows["line"]), value)
        enqueued = rows["timing"] == TIMING_ENQUEUE
        if not has_ends and not enqueued.all():
            raise table.error(rows["line"][enqueued.argmin()], "this `timing` needs an `end_s` column")
        rows["end_s"][enqueued] = rows["start_s"][enqueued]
        # Collectives have no peer, but some writers put a broadcast's root in that column.
        rows["peer"][_direction(rows) == 0] = -1

    def add_to(self, recording: Recording) -> Recording:
        return replace(recording, operations=_join(self._table(), recording.operations))

    def _table(self) -> OperationTable | None:
        """Return all rows in one order, whatever their order in the files, and each only once."""
        if not any(len(part["line"]) for part in self._parts):
            return None
        rows = {name: np.concatenate([part.pop(name) for part in self._parts]) for name in [*self._parts[0]]}
        groups = sorted(self._groups.found)
        rows["group"] = np.argsort([self._groups.code(name) for name in groups])[rows["group"]]
        rows["direction"] = _direction(rows)
        counter = ("timing", "rank", "group", "direction", "peer")
        _keep(rows, np.lexsort([rows[name] for name in ("end_s", "op", "start_s", "seq", *counter[::-1])]))

        # An operation may have a row from its start and one from its end. Keep the latter, which sorts first.
        repeated = _same_as_previous(rows, *counter, "seq", "start_s", "op")
        repeated &= _same_as_previous(rows, "end_s") | (rows["end_s"] == NEVER)
        if repeated.any():
            first = self._where(rows, int(repeated.argmax()))
            self._warnings.append(f"{repeated.sum():,} repeated rows were read once, such as {first}.")
            _keep(rows, ~repeated)

        counted_on = _same_as_previous(rows, *counter, "seq")
        if (clash := counted_on & (rows["seq"] >= 0)).any():
            at = int(clash.argmax())
            raise FormatError(
                f"{self._where(rows, at)}: rank {rows['rank'][at]} has another operation with `seq` "
                f"{rows['seq'][at]} in group {groups[rows['group'][at]]!r} at {self._where(rows, at - 1)}: "
                "number each group's operations once, and replay each job or restart on its own"
            )
        places = np.arange(len(counted_on))
        order = places - np.maximum.accumulate(np.where(counted_on, 0, places))
        finished = rows["end_s"] != NEVER
        return OperationTable(
            rank=rows["rank"],
            op=rows["op"],
            start_ns=rows["start_s"],
            end_ns=np.where(finished, rows["end_s"], rows["start_s"]),
            finished=finished,
            timing=rows["timing"],
            group=rows["group"],
            groups=tuple(groups),
            seq=np.where(rows["seq"] == _BY_ORDER, order, rows["seq"]),
            step=rows["step"],
            peer=rows["peer"],
            size_bytes=rows["bytes"],
        )

    def _where(self, rows: Columns, at: int) -> str:
        return f"{self._paths[rows['file'][at]]}, line {rows['line'][at]}"


def _direction(rows: Columns) -> Array:
    """Return 0 for collectives, which share their group's counter, and the `Op` for send and recv."""
    return np.where((rows["op"] == OP_SEND) | (rows["op"] == OP_RECV), rows["op"], 0)


def _check(table: Table, rows: Columns) -> None:
    _, memberships = np.unique(rows["group"] * MAX_RANKS + rows["rank"], return_index=True)
    if (too_many := np.bincount(rows["rank"][memberships]) > _MAX_GROUPS_PER_RANK).any():
        rank = too_many.argmax()
        raise table.error(
            np.sort(rows["line"][memberships][rows["rank"][memberships] == rank])[_MAX_GROUPS_PER_RANK],
            f"rank {rank} is in more than {_MAX_GROUPS_PER_RANK:,} groups: is `group` the process group?",
        )
    # Sends and recvs are numbered for each pair of ranks, so the number is useless without a peer.
    if (unpaired := (_direction(rows) > 0) & (rows["peer"] < 0)).any():
        rows["seq"][unpaired] = -1
        table.warn(f"{unpaired.sum():,} sends and recvs have no `peer`, so blame cannot follow them.")


def _keep(rows: Columns, selection: Array) -> None:
    for name, column in rows.items():
        rows[name] = column[selection]


def _same_as_previous(rows: Columns, *names: str) -> Array:
    """Mark each row that equals the one before it in these columns."""
    same = np.logical_and.reduce([rows[name][1:] == rows[name][:-1] for name in names])
    return np.concatenate([[False], same])


def _join(first: OperationTable | None, second: OperationTable | None) -> OperationTable | None:
    if first is None or second is None:
        return first or second
    groups = {name: code for code, name in enumerate(dict.fromkeys(first.groups + second.groups))}
    second = replace(second, group=np.array([groups[name] for name in second.groups])[second.group])
    names = vars(first).keys() - {"groups"}
    columns = {name: np.concatenate([getattr(first, name), getattr(second, name)]) for name in names}
    return OperationTable(groups=tuple(groups), **columns)


def _read(table: Table, source: ReplaySource) -> int:
    return source.parts.of(OperationsPart).add(table)


READER = table_reader("an operations table", REQUIRED, _read)
