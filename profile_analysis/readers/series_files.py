"""Readers of series: rankwatch's own series file, `nvidia-smi` CSV, and a CSV of losses."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np

from profile_analysis.model.series import GPU_UTILIZATION, MetricSeries, scalar_name
from profile_analysis.readers.source import ProfileSource, Unsigned, own_json_reader, parse_versioned
from profile_analysis.support.rank_from_path import is_in_process_folder, rank_in_name
from rankwatch._internal.formats import nvidia_smi
from rankwatch._internal.formats.cells import Numbers, is_empty
from rankwatch._internal.formats.readers import ForeignFileError, table_reader
from rankwatch._internal.formats.tables import Column, Header, Table
from rankwatch._internal.model.columns import Array
from rankwatch.errors import FormatError

FORMAT = "rankwatch.series"
FORMAT_VERSION = 1

# The series for each of nvidia-smi's fields.
_SMI_SERIES = {
    "utilization.gpu": GPU_UTILIZATION,
    "utilization.memory": "gpu_memory_activity_ratio",
    "memory.used": "gpu_memory_used_bytes",
    "power.draw": "gpu_power_w",
    "temperature.gpu": "gpu_temperature_c",
    "clocks.sm": "gpu_sm_clock_hz",
    "clocks.current.sm": "gpu_sm_clock_hz",
}
_STEP_COLUMNS = ("step", "global_step", "global step", "iteration", "iter")
# Stands for an empty cell, since NaN is a value that a loss can really have.
_NO_VALUE = float(np.finfo(float).min)


class _Entry(msgspec.Struct):
    name: str
    # `nan` and `inf` are written as strings, because JSON has no such numbers.
    values: list[float | Literal["nan", "inf", "-inf"] | None]
    label: str = ""
    time_ns: list[Unsigned] | None = None
    step: list[Unsigned] | None = None


class _Document(msgspec.Struct):
    series: list[_Entry]
    rank: Unsigned | None = None


def series_from_document(document: object, path: Path) -> list[MetricSeries]:
    parsed = parse_versioned(document, _Document, FORMAT_VERSION, path, "series")
    series = []
    for entry in parsed.series:
        axis, keys = ("step", entry.step) if entry.time_ns is None else ("time_ns", entry.time_ns)
        if keys is None or len(keys) != len(entry.values) or None not in (entry.time_ns, entry.step):
            raise FormatError(f"{path}: `{entry.name}` needs either `time_ns` or `step`, as long as `values`")
        values = np.array([_NO_VALUE if value is None else float(value) for value in entry.values])
        one = MetricSeries(entry.name, values, label=entry.label, rank=parsed.rank)
        series += _in_order(one, axis, np.array(keys, np.int64), values != _NO_VALUE)
    return series


def _in_order(series: MetricSeries, axis: str, keys: Array, present: Array) -> list[MetricSeries]:
    """Return the series with only its present values, sorted by `step` or `time_ns`, if there are any."""
    order = np.flatnonzero(present)[np.argsort(keys[present], kind="stable")]
    step, time_ns = (keys[order], None) if axis == "step" else (None, keys[order])
    return [replace(series, values=series.values[order], step=step, time_ns=time_ns)] if len(order) else []


def _read_series(document: object, source: ProfileSource) -> list[MetricSeries]:
    rank = rank_in_name(source.path) if is_in_process_folder(source.path) else None
    return [
        replace(one, path=source.path, rank=rank if one.rank is None else one.rank)
        for one in series_from_document(document, source.path)
    ]


def _scalars(header: Header) -> dict[str, str]:
    """Return the scalar in each column that has one."""
    return {name: scalar for name in header.names if (scalar := scalar_name(name))}


def _step_column(header: Header) -> str:
    """Return the name of the step column if this is a table of scalars, and otherwise an empty string."""
    return next((name for name in _STEP_COLUMNS if name in header.names and _scalars(header)), "")


def _read_step_table(table: Table, source: ProfileSource) -> list[MetricSeries]:
    step, scalars = _step_column(table.header), _scalars(table.header)
    numbers = table.numbers
    columns = {name: Column(partial(_scalar, numbers), np.float64) for name in scalars}
    rows = table.read({step: Column(partial(numbers.whole, limit=2**62, empty=-1)), **columns}, key=step)
    found = []
    for scalar in dict.fromkeys(scalars.values()):
        # Columns such as `loss` and `train_loss` make one series.
        same = [rows[name] for name in scalars if scalars[name] == scalar]
        steps, values = rows[step].repeat(len(same)), np.column_stack(same).ravel()
        found += _in_order(MetricSeries(scalar, values), "step", steps, (steps >= 0) & (values != _NO_VALUE))
    return _from_table(found, source.path)


def _scalar(numbers: Numbers, cell: str) -> float:
    text = cell.strip().lower()
    absent = (is_empty(text) and text != "nan") or text.startswith("[")
    return _NO_VALUE if absent else numbers.reading(text)


def _has_smi_field(header: Header) -> bool:
    return any(name in _SMI_SERIES for name in header.names)


def _read_smi_log(table: Table, source: ProfileSource) -> list[MetricSeries]:
    found = []
    for gpu in nvidia_smi.read_log(table, _SMI_SERIES):
        label = f"GPU {gpu.name}".strip()
        for field, name in _SMI_SERIES.items():
            if (values := gpu.rows.get(field)) is not None:
                series = MetricSeries(name, values, label=label, zone_unknown=table.numbers.zone_unknown)
                found += _in_order(series, "time_ns", gpu.rows["timestamp"], ~np.isnan(values))
    return _from_table(found, source.path)


def _from_table(found: list[MetricSeries], path: Path) -> list[MetricSeries]:
    if not found:
        raise ForeignFileError(f"{path} has a header and no readings")
    return [replace(one, path=path, rank=rank_in_name(path)) for one in found]


SERIES_READER = own_json_reader("a series file", FORMAT, _read_series)
STEP_TABLE_READER = table_reader("a CSV of losses by step", (), _read_step_table, _step_column)
NVIDIA_SMI_READER = table_reader("an nvidia-smi log", ("timestamp",), _read_smi_log, _has_smi_field)
