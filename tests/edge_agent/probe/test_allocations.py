"""The sampler of the host's allocations, in each Python of this machine."""

import pytest

from tests.edge_agent.probe.test_interpreter_bugs import PYTHONS, run

PRELUDE = """
def held(sampler, function):
    rows = [row for row in sampler.snapshot(1000) if row[0] and row[0][0][2] == function]
    return sum(row[1] for row in rows), sum(row[2] for row in rows)
"""
LEAKS = """
kept = []
class Entry:
    def __init__(self):
        self.data = bytes(50_000)
def small():
    for number in range(100_000):
        kept.append("%060d" % number)
def churn():
    for number in range(100_000):
        text = "%060d" % number
def generate():
    while True:
        yield Entry()
def descend(depth):
    return descend(depth - 1) if depth else kept.append(next(generate()))
sampler = allocations.acquire(8)
small(), churn(), descend(500)
(stack,) = [stack for stack, size, _ in sampler.snapshot(10) if size == sys.getsizeof(kept[-1].data)]
first = Entry.__init__.__code__.co_firstlineno
places = [(line - first, function) for _, line, function in stack[:3]]
assert places == [(1, "__init__"), (10, "generate"), (12, "descend")], stack
size, _ = held(sampler, "small")
assert 0.85 < size / (100_000 * sys.getsizeof(kept[0]) + sys.getsizeof(kept)) < 1.15, size
assert held(sampler, "churn")[0] <= 4 * sampler.sampling_bytes
kept.clear()
assert held(sampler, "__init__") == (0, 0) and held(sampler, "small")[0] <= 4 * sampler.sampling_bytes
assert not tracemalloc.is_tracing()
allocations.release()
"""
# zlib allocates without the GIL, and threads that come and go allocate with no frame.
UNDER_THREADS = """
import zlib
packed, going = zlib.compress(bytes(99_999)), True
def unpack():
    while going:
        thread = threading.Thread(target=zlib.decompress, args=(packed,))
        thread.start(), thread.join()
threads = [threading.Thread(target=unpack) for _ in range(3)]
[thread.start() for thread in threads]
sys.setswitchinterval(1e-5)
for _ in range(100):
    allocations.acquire(64).snapshot(10)
    allocations.release()
going = False
"""
BESIDE_TRACEMALLOC = """
def make():
    return bytes(99_999)
sampler = allocations.acquire(8)
tracemalloc.start(3)
first = make()
assert held(sampler, "make")[1] == 1
allocations.release()
second = make()
assert tracemalloc.get_object_traceback(first) and tracemalloc.get_object_traceback(second)
tracemalloc.stop()
allocations.acquire(8), allocations.release()

tracemalloc.start(3)
sampler = allocations.acquire(8)
tracemalloc.stop()
try:
    sampler.snapshot(10)
    sys.exit("a census was taken of frees that went unseen")
except capture_wire.UnavailableError:
    allocations.release()
sampler = allocations.acquire(8)
third = make()
assert held(sampler, "make")[1] == 1
"""
ARRAYS = """
import collections, numpy, torch
old = torch.ones(1 << 20)
queue = collections.deque((torch.ones(1000) for _ in range(10)), 10)
def arrays():
    return [numpy.ones(10_000), torch.from_numpy(numpy.ones(10_000))]
def tensors():
    whole = torch.ones(1000, 10)
    return [whole[0], whole[1], old[:5], torch.ones(3).to_sparse()]
def rotate():
    queue.append(torch.ones(1000))
sampler = allocations.acquire(8)
unknown = lambda: sum(size for stack, size, _ in sampler.snapshot(1000) if not stack)
before, kept = unknown(), [arrays(), tensors(), rotate()]
near = lambda size, expected: (size - expected) in (0, sampler.sampling_bytes, 2 * sampler.sampling_bytes)
assert near(held(sampler, "ones")[0], 160_000) and near(held(sampler, "arrays")[0], 0)
assert near(held(sampler, "tensors")[0], 40_000)
assert near(held(sampler, "rotate")[0], 4000) and unknown() == before - 4000
del kept
assert near(held(sampler, "ones")[0], 0) and near(held(sampler, "tensors")[0], 0)
many = [old[:1] for _ in range(140_000)]
assert sampler.is_full
allocations.release()
"""


@pytest.mark.parametrize("version", PYTHONS)
@pytest.mark.parametrize("case", ["LEAKS", "UNDER_THREADS", "BESIDE_TRACEMALLOC"])
def test_each_python_is_sampled_and_left_as_it_was(version, case):
    assert run(PRELUDE + globals()[case], PYTHONS[version]) == (0, "")


@pytest.mark.live
def test_arrays_and_storages_count_once_under_the_line_that_made_them():
    assert run(PRELUDE + ARRAYS) == (0, "")


def test_a_flood_of_large_blocks_is_sampled_more_thinly_and_still_adds_up():
    code = """
import ctypes, itertools
def flood():
    return list(map(ctypes.create_string_buffer, [20_000] * 5000))
sampler = allocations.acquire(8)
usual = sampler.sampling_bytes
while sampler.sampling_bytes == usual:
    all(map(bytes, itertools.repeat(16_400, 100_000)))
kept = flood()
assert 0.7 < held(sampler, "create_string_buffer")[0] / 1e8 < 1.3
"""
    assert run(PRELUDE + code) == (0, "")


def test_a_heap_that_is_too_large_is_not_searched():
    code = """
from probe.support import object_search
class Needle: pass
needle = Needle()
assert object_search.instances(Needle) == [needle]
straw = list(range(object_search._MAX_BLOCKS))
assert object_search.instances(Needle) is None
"""
    assert run(code) == (0, "")
