"""What a reader for `replay` is given, and where it puts what it finds."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TypeVar, cast

import numpy as np

from rankwatch._internal.formats.cells import Names
from rankwatch._internal.formats.readers import Source
from rankwatch._internal.formats.tables import MAX_TABLE_BYTES, Header, Table
from rankwatch._internal.io.files import read_bytes
from rankwatch._internal.model.columns import Columns
from stream_processors.engine.offline.recording import Recording


@dataclass
class Part(ABC):
    """Gathers one type of data from any number of files."""

    # Shared by all parts: the node of each rank, and the warnings for the user.
    _nodes: dict[int, str]
    _warnings: list[str]

    @abstractmethod
    def add_to(self, recording: Recording) -> Recording:
        """Return the recording with this data in it. Called once, after the last file. It does no I/O."""

    def _place_ranks(self, table: Table, rows: Columns, names: Names) -> None:
        """Note the node of each rank in a table. A rank has only one node, so its times are on one clock."""
        _, firsts = np.unique(rows["rank"] * len(names.found) + rows["node"], return_index=True)
        for first in np.sort(firsts):
            rank, node = int(rows["rank"][first]), names.found[rows["node"][first]]
            if node and self._nodes.setdefault(rank, node) != node:
                raise table.error(
                    rows["line"][first],
                    f"rank {rank} is on {node!r} here and on {self._nodes[rank]!r} before: "
                    "ranks must be global, and each job or restart is replayed on its own",
                )


_Part = TypeVar("_Part", bound=Part)


@dataclass
class Parts:
    """All that the files have given so far."""

    nodes: dict[int, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    by_type: dict[type[Part], Part] = field(default_factory=dict)

    def of(self, kind: type[_Part]) -> _Part:
        """Return the part of this type, which is made on first use."""
        if kind not in self.by_type:
            self.by_type[kind] = kind(self.nodes, self.warnings)
        return cast(_Part, self.by_type[kind])


@dataclass
class ReplaySource(Source):
    """A file to replay. Its reader adds to `parts`, and returns the number of rows that it read."""

    parts: Parts
    # The whole content, if the file is a pipe, which can be read only once.
    piped: bytes

    def read(self, max_bytes: int) -> bytes:
        return self.piped or read_bytes(self.path, max_bytes)

    def table(self, header: Header) -> Table:
        return Table(self.path, self.read(MAX_TABLE_BYTES), header, self.warnings)
