"""The columns of an operations table, which has one row for each operation on each rank."""

import re
from collections.abc import Mapping
from functools import partial

import numpy as np

from rankwatch._internal.formats.cells import CellError, Names, is_empty
from rankwatch._internal.formats.tables import Column, Table
from rankwatch._internal.model.batches import MAX_RANKS, MAX_SEQ
from rankwatch._internal.model.columns import Columns, enum_names
from rankwatch.v1.events_pb2 import TIMING_BLOCKING, TIMING_ENQUEUE, Op, Timing

REQUIRED = ("rank", "op", "start_s")
OP_NAMES = enum_names(Op, "OP_")
TIMING_NAMES = enum_names(Timing, "TIMING_")
# The `end_s` of an operation that never finished.
NEVER = np.iinfo(np.int64).max
UNNAMED_GROUP = "default"


def read_operations(table: Table, groups: Names, node_names: Names) -> Columns:
    """Return the columns that the table has. Times are in nanoseconds, and names are given as numbers."""
    numbers = table.numbers
    columns = {
        "rank": Column(partial(numbers.whole, limit=MAX_RANKS)),
        "op": Column(partial(_word, OP_NAMES), np.uint8, numeric=False),
        "start_s": Column(numbers.time_ns),
        "end_s": Column(lambda cell: NEVER if is_empty(cell) else numbers.time_ns(cell)),
        "timing": Column(_timing, np.uint8, numeric=False),
        "group": Column(lambda cell: groups.code(cell.strip() or UNNAMED_GROUP), numeric=False),
        "seq": Column(partial(numbers.whole, limit=MAX_SEQ, empty=-1)),
        "node": Column(node_names.code, numeric=False),
        "step": Column(partial(numbers.whole, limit=MAX_SEQ, empty=-1)),
        "peer": Column(partial(numbers.whole, limit=MAX_RANKS, empty=-1)),
        "bytes": Column(partial(numbers.whole, limit=2**63, empty=0)),
    }
    table.warn_of_misspelling(columns)
    rows = table.read(columns)
    backwards = rows.get("end_s", NEVER) < rows["start_s"]
    if (backwards := backwards & (rows.get("timing", TIMING_BLOCKING) != TIMING_ENQUEUE)).any():
        raise table.error(
            rows["line"][backwards.argmax()],
            "`end_s` is before `start_s`: it must be a time, and empty if the operation never finished",
        )
    return rows


def _word(names: Mapping[int, str], cell: str) -> int:
    letters = re.sub(r"[\s_-]", "", cell.lower())
    for number, name in names.items():
        if name.replace("_", "") == letters:
            return number
    raise CellError(f"is not one of {', '.join(names.values())}")


def _timing(cell: str) -> int:
    return TIMING_BLOCKING if is_empty(cell) else _word(TIMING_NAMES, cell)
