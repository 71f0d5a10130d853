"""Readers for a capture's manifest and for each rank's table of collectives."""

from collections import defaultdict

import numpy as np

from profile_analysis.model.counters import Traffic
from profile_analysis.readers.source import ProfileSource, own_json_reader
from profile_analysis.support.rank_from_path import is_in_process_folder
from rankwatch._internal.formats.cells import NS_PER_S, Names
from rankwatch._internal.formats.operations import NEVER, OP_NAMES, REQUIRED, read_operations
from rankwatch._internal.formats.readers import ForeignFileError, table_reader
from rankwatch._internal.formats.tables import Table

_MAX_WARNINGS = 20
_COLUMNS = ("rank", "group", "op", "bytes", "start_s", "end_s")


def _read_manifest(document: dict[str, object], source: ProfileSource) -> list[object]:
    warnings = document.get("warnings")
    listed = warnings if isinstance(warnings, list) else []
    source.warnings += [each for each in listed[:_MAX_WARNINGS] if isinstance(each, str)]
    return []


def _read_traffic(table: Table, source: ProfileSource) -> list[Traffic]:
    """Sum an operations table by rank, group and operation."""
    if not is_in_process_folder(source.path):
        raise ForeignFileError(f"{source.path} is an operations table, not a capture: use `rankwatch replay`")
    groups = Names()
    rows = read_operations(table, groups, Names())
    zeros = np.zeros_like(rows["line"])
    columns = (rows.get(name, zeros).tolist() for name in _COLUMNS)
    calls: defaultdict[tuple[int, str, str], list[tuple[int, float | None]]] = defaultdict(list)
    for rank, group, op, size_bytes, start_ns, end_ns in zip(*columns, strict=True):
        length_s = (end_ns - start_ns) / NS_PER_S if start_ns <= end_ns < NEVER else None
        calls[rank, groups.found[group] if groups.found else "", OP_NAMES[op]].append((size_bytes, length_s))
    return [Traffic.of(source.path, *key, its) for key, its in sorted(calls.items())]


MANIFEST_READER = own_json_reader("a capture's manifest", "rankwatch.capture", _read_manifest)
OPERATIONS_READER = table_reader("a capture's collectives", (*REQUIRED, "end_s"), _read_traffic)
