"""The memory readings in a log of `nvidia-smi`."""

import numpy as np

from rankwatch._internal.formats.nvidia_smi import read_log
from rankwatch._internal.formats.readers import table_reader
from rankwatch._internal.formats.tables import Table
from stream_processors.readers.memory import GpuReadings, MemoryPart, stem
from stream_processors.readers.source import ReplaySource

_COLUMNS = {"line": "line", "timestamp": "time_s", "memory.used": "used_bytes", "memory.total": "total_bytes"}


def _read(table: Table, source: ReplaySource) -> int:
    gpus = read_log(table, _COLUMNS)
    for gpu in gpus:
        rows = {ours: gpu.rows[field] for field, ours in _COLUMNS.items() if field in gpu.rows}
        series = GpuReadings(f"GPU {gpu.number} in {table.path}", stem(table.path), gpu.number, rows)
        source.parts.of(MemoryPart).unranked.append(series)
    count = sum(len(gpu.rows["line"]) for gpu in gpus)
    if unread := sum(np.isnan(gpu.rows["memory.used"]).sum() for gpu in gpus):
        table.warn(f"{unread:,} of {count:,} rows have no reading of `memory.used`.")
    return count


READER = table_reader("an nvidia-smi log", ("timestamp", "memory.used"), _read)
