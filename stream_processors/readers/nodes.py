"""Which node each rank is on, as the files state it."""

import numpy as np

from rankwatch._internal.formats.cells import Names
from rankwatch._internal.formats.tables import Table
from rankwatch._internal.model.columns import Columns


def place_ranks(table: Table, rows: Columns, names: Names, nodes: dict[int, str]) -> None:
    """Add the `rank` and `node` columns of a table to `nodes`. A rank's times are on one clock only."""
    _, firsts = np.unique(rows["rank"] * len(names.found) + rows["node"], return_index=True)
    for first in np.sort(firsts):
        rank, node = int(rows["rank"][first]), names.found[rows["node"][first]]
        if node and nodes.setdefault(rank, node) != node:
            raise table.error(
                rows["line"][first],
                f"rank {rank} is on {node!r} here and on {nodes[rank]!r} before: ranks must be global, "
                "and each job or restart is replayed on its own",
            )
