"""How long an operations table of a million rows takes to write and read.

    python -m benchmarks.bench_tables

The baseline is Python's `csv` module splitting the same file into cells, with nothing converted or checked.
"""

import csv
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from rankwatch.v1.events_pb2 import OP_ALL_REDUCE, TIMING_BLOCKING
from stream_processors.engine.offline.recording import OperationTable, Recording
from stream_processors.readers import read_recording
from stream_processors.readers.writing import write_operations

ROWS = 1_000_000
RANKS = 64


def _recording() -> Recording:
    seq, rank = np.divmod(np.arange(ROWS), RANKS)
    start_ns = 1_772_359_200 * 10**9 + seq * 10**7 + np.random.default_rng(0).integers(10**6, size=ROWS)
    table = OperationTable(
        rank=rank,
        op=np.full(ROWS, OP_ALL_REDUCE),
        start_ns=start_ns,
        end_ns=start_ns + 2 * 10**6,
        finished=np.ones(ROWS, bool),
        timing=np.full(ROWS, TIMING_BLOCKING),
        group=np.zeros(ROWS, int),
        groups=("0",),
        seq=seq,
        step=seq // 10,
        peer=np.full(ROWS, -1),
        size_bytes=np.full(ROWS, 1 << 20),
    )
    return Recording("bench", table, nodes={rank: f"gpu-{rank // 8}" for rank in range(RANKS)})


def _split(path: Path) -> int:
    with path.open(newline="") as file:
        return sum(map(len, csv.reader(file)))


def _report(name: str, work: Callable[[], object]) -> None:
    start = time.process_time()
    work()
    print(f"{name:20} {time.process_time() - start:5.1f} CPU-seconds")


def main() -> None:
    """Print the CPU time of each."""
    recording = _recording()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "operations.csv")
        _report("write", lambda: write_operations(path, recording))
        _report("read", lambda: read_recording([path]))
        _report("baseline: split only", lambda: _split(path))


if __name__ == "__main__":
    main()
