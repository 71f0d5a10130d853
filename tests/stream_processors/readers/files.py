"""Small recordings for the readers' tests."""

import numpy as np

from stream_processors.readers import read_recording

EPOCH_S = 1_764_189_075


def read_text(folder, content, name="table.csv"):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_recording([path])


def assert_same(found, expected):
    assert found.nodes == expected.nodes
    for table, wanted in [(found.operations, expected.operations), (found.memory, expected.memory)]:
        np.testing.assert_equal(table and vars(table), wanted and vars(wanted))


def operations_rows():
    """A header and six steps of two ranks, each with a collective and one side of a transfer."""
    rows = [["node", "rank", "step", "op", "group", "seq", "peer", "bytes", "start_s", "end_s"]]
    for step in range(6):
        for rank in range(2):
            first, second = [f"gpü-{rank}", rank, step], EPOCH_S + step
            rows += [
                [
                    *first,
                    "all_reduce",
                    "dp",
                    step,
                    "",
                    1048576,
                    f"{second}.1{rank}0000001",
                    f"{second}.250000000",
                ],
                [
                    *first,
                    ["send", "recv"][rank],
                    "pp",
                    step,
                    1 - rank,
                    512,
                    f"{second}.3",
                    f"{second}.450000000",
                ],
            ]
    return [list(map(str, row)) for row in rows]


def memory_rows():
    readings = [[f"{995 + 1.25 * n:.3f}", rank, 2**33 + n, 2**36] for n in range(8) for rank in range(2)]
    return [["time_s", "rank", "total_bytes", "used_bytes"]] + [list(map(str, row)) for row in readings]


def as_csv(rows, delimiter=",", end="\n"):
    return "".join(delimiter.join(row) + end for row in rows)
