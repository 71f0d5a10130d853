import itertools

import pytest

from edge_agent.collector import Roots
from edge_agent.collectors.host.memory import MemoryCollector
from rankwatch.v1 import measures_pb2 as m
from tests.edge_agent.collectors.ticks import collect, puppet, rank_of

MB = 10**6
# The child runs one line for each that the parent passes on, and both wait until it has.
FORK = (
    "orders, order = os.pipe(); done, finish = os.pipe(); answer = os.fork()\\n"
    "while not answer:\\n"
    " os.close(order)\\n"
    " for line in open(orders): exec(line); os.write(finish, b'.')\\n"
    " os._exit(0)"
)


def in_child(process, line):
    process.run(f"os.write(order, {line.encode()!r} + b'\\n'); os.read(done, 1)")


@pytest.fixture
def read():
    collector, hours = MemoryCollector(Roots()), itertools.count(0, 3600)

    def read(rank, ticks=1):
        return [collect(collector, [rank], next(hours))[0] for _ in range(ticks)][-1].ranks[rank].samples

    return read


def test_five_megabytes_more_show_as_five_megabytes(read):
    with puppet() as process:
        rank = rank_of(process.pid)
        process.run("kept = []")
        first = read(rank)
        for _ in range(10):
            process.run(f"kept.append(b'x' * {5 * MB})")
        last = read(rank)
    assert last[m.MEASURE_HOST_MEMORY_BYTES] - first[m.MEASURE_HOST_MEMORY_BYTES] == pytest.approx(
        50 * MB, rel=0.1
    )
    assert 0 < last[m.MEASURE_HOST_MEMORY_AVAILABLE_BYTES] < last[m.MEASURE_HOST_MEMORY_LIMIT_BYTES]


def test_mapped_files_and_shared_memory_are_not_host_memory(read, tmp_path):
    (tmp_path / "set").write_bytes(bytes(30 * MB))
    with puppet() as process:
        rank = rank_of(process.pid)
        process.run("import mmap")
        first = read(rank)
        process.run(f"file = mmap.mmap(os.open('{tmp_path}/set', os.O_RDWR), 0); file[::4096]")
        process.run(f"shared = mmap.mmap(-1, {20 * MB}); shared[::4096] = bytes(len(shared[::4096]))")
        last = read(rank)
    assert last[m.MEASURE_HOST_MEMORY_BYTES] == pytest.approx(first[m.MEASURE_HOST_MEMORY_BYTES], abs=3 * MB)
    assert last[m.MEASURE_SHARED_MEMORY_BYTES] == pytest.approx(20 * MB, rel=0.1)
    assert last[m.MEASURE_SHARED_MEMORY_LIMIT_BYTES] > 0


def test_a_forked_worker_counts_only_for_what_is_its_own(read):
    with puppet() as process:
        process.run(f"table = bytearray(b'x' * {60 * MB})")
        alone = read(rank_of(process.pid))[m.MEASURE_HOST_MEMORY_BYTES]
        rank = rank_of(process.pid, helper_pids=(int(process.run(f'exec("{FORK}")')),))

        def growth(ticks):
            return read(rank, ticks)[m.MEASURE_HOST_MEMORY_BYTES] - alone

        assert growth(1) == pytest.approx(0, abs=5 * MB)
        assert growth(4) == pytest.approx(0, abs=5 * MB)
        in_child(process, f"leak = bytearray([1]) * {25 * MB}")
        assert growth(1) == pytest.approx(25 * MB, abs=5 * MB)
        # Pages that are copied on write, as by reference counts, change no counter of the worker.
        in_child(process, "table[::4096] = bytes(len(table[::4096]))")
        assert growth(4) == pytest.approx(85 * MB, abs=5 * MB)


def test_a_spawned_worker_counts_whole(read):
    with puppet() as process, puppet() as worker:
        worker.run(f"table = b'x' * {40 * MB}")
        apart = [read(rank_of(each.pid))[m.MEASURE_HOST_MEMORY_BYTES] for each in (process, worker)]
        together = read(rank_of(process.pid, helper_pids=(worker.pid,)))[m.MEASURE_HOST_MEMORY_BYTES]
    assert together == pytest.approx(sum(apart), abs=2 * MB)


def test_an_ended_rank_has_no_figure_rather_than_zero(read):
    with puppet() as process:
        rank = rank_of(process.pid)
        assert read(rank)
    assert read(rank) == {}
