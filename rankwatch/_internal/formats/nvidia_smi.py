"""Logs of `nvidia-smi --query-gpu=... --format=csv`."""

import math
import re
from collections.abc import Collection, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from rankwatch._internal.formats.cells import CellError, Names, Numbers
from rankwatch._internal.formats.tables import Column, Table, split_rows
from rankwatch._internal.model.batches import MAX_RANKS
from rankwatch._internal.model.columns import Array, Columns

_BYTES = {"mib": 1 << 20, "kib": 1 << 10, "gib": 1 << 30, "b": 1}
# Each field's units, with their factors to bytes, ratios, watts, degrees Celsius and hertz. The first unit
# is the default if the log names no unit.
_UNITS: dict[str, Mapping[str, float]] = {
    "memory.used": _BYTES,
    "memory.total": _BYTES,
    "utilization.gpu": {"%": 0.01},
    "utilization.memory": {"%": 0.01},
    "power.draw": {"w": 1},
    "temperature.gpu": {"c": 1},
    "clocks.sm": {"mhz": 1e6},
    "clocks.current.sm": {"mhz": 1e6},
}
# The field and factor for each way to write a column's name, without its punctuation.
_SPELLINGS = {
    field.replace(".", "") + unit: (field, factor)
    for field, units in _UNITS.items()
    for unit, factor in [("", next(iter(units.values()))), *units.items()]
}
# nvidia-smi never writes these units, but a script that imitates it may. Only a lenient read meets them.
_OTHER_UNITS = {"bytes": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "mw": 1e-3, "ghz": 1e9}
# [N/A], [Not Supported], [Insufficient Permissions], [GPU is lost], [Unknown Error] and the like.
_NO_READING = re.compile(r"\[.*\]|err!|not supported")
# The fields that tell GPUs apart, best first. Each can also be asked for with `gpu_` before it.
_IDENTITIES = ("uuid", "gpu_uuid", "pci_bus_id", "pci.bus_id", "gpu_bus_id", "serial", "gpu_serial")
# A round is one sample of every GPU. Its rows are milliseconds apart, and rounds are much further apart.
_SAME_ROUND_RATIO = 0.2
# Even with 32 GPUs, this quantile of the gaps between rows is a gap between rounds.
_ROUND_QUANTILE = 0.98


class Gpu(NamedTuple):
    """The rows of one GPU in a log."""

    number: int
    # Its index or UUID. Empty for the only GPU of a log that has neither.
    name: str
    # `line`, `timestamp` in Unix nanoseconds, and each field, with NaN where there is no reading.
    rows: Columns


def field_of(name: str) -> str:
    """Return the field that a column name stands for: `memory_used_mib` is `memory.used`."""
    return _SPELLINGS.get(name.replace("_", ""), (name,))[0]


def read_log(table: Table, wanted: Collection[str]) -> list[Gpu]:
    """Return the readings of each GPU. The log must have a `timestamp` and one of the wanted fields.

    In a lenient read, an index is only a name, and the log may have GPUs that cannot be told apart.
    """
    numbers, names, ids = table.numbers, table.header.names, Names()
    present = {field_of(name): name for name in names}
    fields = {field: present[field] for field in _UNITS if field in wanted and field in present}
    identity = next((name for name in _IDENTITIES if name in names), "")
    name_column = Column(ids.code, numeric=False)
    columns = {
        "timestamp": Column(numbers.time_ns),
        "index": name_column if table.lenient else Column(partial(numbers.whole, limit=MAX_RANKS)),
    }
    for field, name in fields.items():
        factor = _title_factor(table, field, table.header.cells[table.header.places[name]])
        columns[name] = Column(partial(_amount, numbers, _UNITS[field], factor), np.float64)
    if identity:
        columns[identity] = name_column
    read = table.read(columns, has_messages=True, key="timestamp")
    rows = {field_of(name): cells for name, cells in read.items()}

    first_field = next(iter(fields))
    if "index" in rows and table.lenient:
        codes = np.where(rows["index"] == ids.code(""), rows[identity or "index"], rows["index"])
        return [Gpu(code, ids.found[code], part) for code, part in split_rows(rows, codes).items()]
    if "index" in rows:
        if identity:
            _check_one_node(table, rows, identity, first_field)
        return [Gpu(gpu, str(gpu), part) for gpu, part in split_rows(rows, rows["index"]).items()]
    if len(ids.found) > 1:
        by_name = sorted(split_rows(rows, rows[identity]).items(), key=lambda pair: ids.found[pair[0]])
        return [Gpu(gpu, ids.found[code], part) for gpu, (code, part) in enumerate(by_name)]
    parts = split_rows(rows, _places_in_rounds(table, rows, first_field))
    return [Gpu(gpu, str(gpu) if len(parts) > 1 else "".join(ids.found), part) for gpu, part in parts.items()]


def _title_factor(table: Table, field: str, title: str) -> float:
    """Return the factor for the unit in a column's title."""
    if spelling := _SPELLINGS.get(re.sub(r"[\W_]", "", title.lower())):
        return spelling[1]
    if factor := _OTHER_UNITS.get(title.partition("[")[2].strip("] ").lower()):
        return factor
    table.warn(f"`{title}` has an unknown unit, and is read in the unit that nvidia-smi uses.")
    return next(iter(_UNITS[field].values()))


def _amount(numbers: Numbers, units: Mapping[str, float], header_factor: float, cell: str) -> float:
    text = cell.strip().lower()
    if _NO_READING.fullmatch(text):
        return math.nan
    unit = next((unit for unit in units if text.endswith(unit)), "")
    number = text.removesuffix(unit).strip()
    if unit and not number:
        raise CellError("is not an amount such as 1024 MiB")
    numbers.learn([number])
    return numbers.amount(number) * units.get(unit, header_factor)


def _check_one_node(table: Table, cells: Columns, identity: str, field: str) -> None:
    for gpu, part in split_rows(cells, cells["index"]).items():
        other = part[identity] != part[identity][0]
        # A GPU that is lost gives an error for every field but its index, and no reading.
        if (other := other & ~np.isnan(part[field]) & ~np.isnan(part[field][0])).any():
            raise table.error(
                part["line"][other.argmax()],
                f"GPU {gpu} has another `{identity}` than before: give each node's log a file of its own",
            )


def _places_in_rounds(table: Table, rows: Columns, field: str) -> Array:
    """Return each row's GPU in a log without GPU ids. Each round lists the GPUs in the same order."""
    times = rows["timestamp"]
    index = np.zeros(len(times), np.int64)
    if len(times) < 2:
        return index
    order = np.argsort(times, kind="stable")
    gaps = np.diff(times[order])
    same_round = gaps <= _SAME_ROUND_RATIO * np.quantile(gaps, _ROUND_QUANTILE, method="lower")
    repeats = (gaps == 0) & (np.diff(np.nan_to_num(rows[field][order])) == 0)
    # A log of two GPUs has one short gap for each long gap. With far fewer, the log has one GPU.
    if (same_round & ~repeats).sum() <= (~same_round).sum() / 2:
        return index
    starts = np.flatnonzero(np.append(True, ~same_round))
    sizes = np.diff(starts, append=len(times))
    uneven = np.append(sizes[:-1] != sizes[0], sizes[-1] > sizes[0])
    if uneven.any():
        problem = "the log seems to hold several GPUs that cannot be told apart: add `index` to --query-gpu"
        if not table.lenient:
            raise table.error(rows["line"][order[starts[uneven.argmax()]]], problem)
        table.warn(f"{problem}.")
        return index
    if len(sizes) == 1 and gaps.any():
        return index
    table.warn(f"there is no `index` column; each {sizes[0]} rows in a row are read as {sizes[0]} GPUs.")
    index[order] = np.arange(len(times)) % sizes[0]
    return index
