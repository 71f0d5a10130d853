"""Logs of `nvidia-smi --query-gpu=... --format=csv`."""

import math
import re
from functools import partial

import numpy as np

from rankwatch._batches import MAX_RANKS
from rankwatch._columns import Array, Columns
from rankwatch._internal.io.cells import CellError, Names, Numbers
from rankwatch._internal.io.tables import Column, Table
from stream_processors.recorded.memory import Series, split_rows, stem

REQUIRED = ("timestamp", "memory.used")

_UNITS = {"b": 1, "kib": 1 << 10, "mib": 1 << 20, "gib": 1 << 30}
_WITH_UNIT = re.compile(rf"(.*?)\s*({'|'.join(_UNITS)})?$", re.DOTALL)
# [N/A], [Not Supported], [Insufficient Permissions], [GPU is lost], [Unknown Error] and the like.
_NO_READING = re.compile(r"\[.*\]|err!|not supported")
# The fields that tell GPUs apart, best first. Each can also be asked for with `gpu_` before it.
_IDENTITIES = ("uuid", "gpu_uuid", "pci_bus_id", "gpu_bus_id", "serial", "gpu_serial")
# The rows of one round of a loop come within milliseconds; rounds are much further apart.
_SAME_ROUND_RATIO = 0.2
# Even with 32 GPUs, this quantile of the gaps between rows is a gap between rounds.
_ROUND_QUANTILE = 0.98


def field_of(name: str) -> str:
    """Return the field that a column name stands for: `memory_used_mib` is `memory.used`."""
    found = re.fullmatch(rf"memory(used|total)({'|'.join(_UNITS)})?", name.replace("_", ""))
    return f"memory.{found[1]}" if found else name


def read_log(table: Table) -> list[Series]:
    """Return the readings of each GPU in a log."""
    numbers, names, ids = table.numbers, table.header.names, Names()
    amounts = {
        {"memory.used": "used_bytes", "memory.total": "total_bytes"}[field_of(name)]: name
        for name in names
        if field_of(name) != name
    }
    identity = next((name for name in _IDENTITIES if name in names), "")
    columns = {"timestamp": Column(numbers.time_ns), "index": Column(partial(numbers.whole, limit=MAX_RANKS))}
    for name in amounts.values():
        unit = _UNITS[_WITH_UNIT.findall(name.replace("_", ""))[0][1] or "mib"]
        columns[name] = Column(partial(_amount, numbers, unit), np.float64)
    if identity:
        columns[identity] = Column(ids.code, numeric=False)
    cells = table.read(columns, has_messages=True)
    rows = {"line": cells["line"], "time_s": cells["timestamp"]}
    rows |= {amount: cells[name] for amount, name in amounts.items()}
    if unread := np.isnan(rows["used_bytes"]).sum():
        table.warn(f"{unread:,} of {len(rows['line']):,} rows have no reading of `memory.used`.")

    if "index" in cells:
        index = cells["index"]
        if identity:
            _check_one_node(table, cells, identity)
    elif len(ids.found) > 1:
        index = np.argsort(np.argsort(ids.found))[cells[identity]]
    else:
        index = _places_in_rounds(table, rows)
    return [
        Series(f"GPU {gpu} in {table.path}", stem(table.path), gpu, part)
        for gpu, part in split_rows(rows, index).items()
    ]


def _amount(numbers: Numbers, header_unit: int, cell: str) -> float:
    text = cell.strip().lower()
    if _NO_READING.fullmatch(text):
        return math.nan
    found = _WITH_UNIT.fullmatch(text)
    if not found or (found[2] and not found[1]):
        raise CellError("is not an amount such as 1024 MiB")
    numbers.learn([found[1]])
    return numbers.amount(found[1]) * _UNITS.get(found[2], header_unit)


def _check_one_node(table: Table, cells: Columns, identity: str) -> None:
    for gpu, part in split_rows(cells, cells["index"]).items():
        other = part[identity] != part[identity][0]
        # A GPU that is lost gives an error for every field but its index, and no reading.
        used = next(name for name in part if field_of(name) == "memory.used")
        if (other := other & ~np.isnan(part[used]) & ~np.isnan(part[used][0])).any():
            raise table.error(
                part["line"][other.argmax()],
                f"GPU {gpu} has another `{identity}` than before: give each node's log a file of its own",
            )


def _places_in_rounds(table: Table, rows: Columns) -> Array:
    """Return each row's GPU in a log that names none: every round lists the GPUs in the same order."""
    times = rows["time_s"]
    index = np.zeros(len(times), np.int64)
    if len(times) < 2:
        return index
    order = np.argsort(times, kind="stable")
    gaps = np.diff(times[order])
    same_round = gaps <= _SAME_ROUND_RATIO * np.quantile(gaps, _ROUND_QUANTILE, method="lower")
    repeats = (gaps == 0) & (np.diff(np.nan_to_num(rows["used_bytes"][order])) == 0)
    # With two GPUs, half of all rows follow another in their round.
    if (same_round & ~repeats).sum() <= (~same_round).sum() / 2:
        return index
    starts = np.flatnonzero(np.append(True, ~same_round))
    sizes = np.diff(starts, append=len(times))
    uneven = np.append(sizes[:-1] != sizes[0], sizes[-1] > sizes[0])
    if uneven.any():
        raise table.error(
            rows["line"][order[starts[uneven.argmax()]]],
            "the log seems to hold several GPUs that cannot be told apart: add `index` to --query-gpu",
        )
    if len(sizes) == 1 and gaps.any():
        return index
    table.warn(f"there is no `index` column; each {sizes[0]} rows in a row are read as {sizes[0]} GPUs.")
    index[order] = np.arange(len(times)) % sizes[0]
    return index
