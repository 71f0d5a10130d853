"""Memory tables, and the joining of all memory readings into one table of ranks."""

import itertools
import re
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from rankwatch._internal.formats.cells import Names
from rankwatch._internal.formats.readers import table_reader
from rankwatch._internal.formats.tables import Column, Table, split_rows
from rankwatch._internal.io.text import encodable
from rankwatch._internal.model.batches import MAX_NAME_LENGTH, MAX_RANKS
from rankwatch._internal.model.columns import Columns
from rankwatch.errors import FormatError
from stream_processors.engine.offline.recording import MemoryTable, Recording
from stream_processors.readers.source import Part, ReplaySource

AMOUNTS = ("used_bytes", "total_bytes", "allocated_bytes")

# Warn if more readings than this share a timestamp. With two GPUs mixed in one series, half of them do.
_SHARED_TIMES_RATIO = 0.3


@dataclass(frozen=True)
class GpuReadings:
    """Readings that belong to one GPU, from a file that does not say which rank uses it."""

    # Readings with the same identity are of one GPU. Warnings name the GPU by it.
    identity: str
    node: str
    # The GPU gets this rank, unless another GPU has it.
    likely_rank: int
    rows: Columns


def stem(path: Path) -> str:
    """Return a file's or folder's name without the endings of its format."""
    name = re.sub(r"(\.(gz|csv|tsv|txt|log|json|pkl|pickle))+$", "", path.name, flags=re.IGNORECASE)
    return encodable(name)[:MAX_NAME_LENGTH]


@dataclass
class MemoryPart(Part):
    """Gathers the readings of any number of memory tables and `nvidia-smi` logs."""

    _ranked: list[Columns] = field(default_factory=list)
    unranked: list[GpuReadings] = field(default_factory=list)

    def add(self, table: Table) -> int:
        """Read one memory table and return its number of rows."""
        numbers, node_names = table.numbers, Names()
        columns = {
            "time_s": Column(numbers.time_ns),
            **{name: Column(numbers.amount, np.float64) for name in AMOUNTS},
            "rank": Column(partial(numbers.whole, limit=MAX_RANKS)),
            "node": Column(node_names.code, numeric=False),
        }
        table.warn_of_misspelling(columns)
        rows = table.read(columns)
        if "rank" in rows:
            if "node" in rows:
                self._place_ranks(table, rows, node_names)
            self._ranked.append(rows)
            return len(rows["line"])
        in_name = re.search(r"rank[-_]?(\d{1,5})(?!\d)", table.path.name, re.IGNORECASE)
        nodes = node_names.found or [""]
        for code, part in split_rows(rows, rows.get("node", np.zeros_like(rows["line"]))).items():
            distinct = len(np.unique(part["time_s"] + 1j * np.nan_to_num(part["used_bytes"])))
            if len(np.unique(part["time_s"])) < (1 - _SHARED_TIMES_RATIO) * distinct:
                table.warn("many readings share a time: if they are of several GPUs, add a `rank` column.")
            identity = f"{nodes[code]} in {table.path}" if nodes[code] else str(table.path)
            self.unranked.append(GpuReadings(identity, nodes[code], int(in_name[1]) if in_name else 0, part))
        return len(rows["line"])

    def add_to(self, recording: Recording) -> Recording:
        return replace(recording, memory=self._table(recording.operations is not None))

    def _table(self, with_operations: bool) -> MemoryTable | None:
        """Return all readings by rank and time, each only once."""
        parts = self._ranked + self._give_ranks(with_operations)
        if not parts:
            return None
        rows = {
            name: np.concatenate([part.get(name, np.full(len(part["line"]), np.nan)) for part in parts])
            for name in ("rank", "time_s", *AMOUNTS)
        }
        order = np.lexsort(list(rows.values())[::-1])
        order = order[~(np.isnan(rows["used_bytes"]) & np.isnan(rows["allocated_bytes"]))[order]]
        if not len(order):
            return None
        # As bits, so that NaN equals NaN.
        bits = [column[order].view(np.int64) for column in rows.values()]
        order = order[np.append(True, np.logical_or.reduce([one[1:] != one[:-1] for one in bits]))]
        return MemoryTable(*(column[order] for column in rows.values()))

    def _give_ranks(self, with_operations: bool) -> list[Columns]:
        gpus = {one.identity: one for one in sorted(self.unranked, key=lambda one: one.node)}
        taken = {int(rank) for rows in self._ranked for rank in np.unique(rows["rank"])}
        if len(gpus) + len(taken) > MAX_RANKS:
            raise FormatError(f"the files hold more GPUs than the limit of {MAX_RANKS:,}")
        ranks = {identity: one.likely_rank for identity, one in gpus.items()}
        clash = len(set(ranks.values()) - taken) < len(ranks)
        if clash:
            in_order = sorted(gpus, key=lambda identity: (gpus[identity].node, ranks[identity]))
            free = (rank for rank in itertools.count() if rank not in taken)
            ranks = dict(zip(in_order, free, strict=False))
        if clash or (with_operations and ranks):
            shown = "; ".join(f"{rank} is {identity}" for identity, rank in ranks.items())
            self._warnings.append(f"Some memory readings name no rank, so they were given ranks: {shown}.")
        # Ranks on one node share a clock. With operations, a wrongly guessed node would distort their times.
        if not with_operations:
            self._nodes.update({ranks[identity]: one.node for identity, one in gpus.items() if one.node})
        return [
            one.rows | {"rank": np.full(len(one.rows["line"]), ranks[one.identity])} for one in self.unranked
        ]


def _read(table: Table, source: ReplaySource) -> int:
    return source.parts.of(MemoryPart).add(table)


READER = table_reader("a memory table", ("time_s", "used_bytes"), _read)
