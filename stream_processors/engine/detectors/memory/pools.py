"""The kinds of memory that are followed, and their measures."""

from typing import NamedTuple

from rankwatch.v1.measures_pb2 import Measure


class Pool(NamedTuple):
    name: str
    words: str
    # The first measure that grows gives the rate.
    measures: tuple[int, ...]
    limit: int
    advice: str


ALLOCATED, RESERVED = Measure.MEASURE_GPU_ALLOCATED_BYTES, Measure.MEASURE_GPU_RESERVED_BYTES
POOLS = (
    Pool(
        "gpu",
        "GPU memory",
        (Measure.MEASURE_GPU_MEMORY_BYTES, RESERVED, ALLOCATED),
        Measure.MEASURE_GPU_MEMORY_LIMIT_BYTES,
        "The total alone cannot tell a leak from fragmentation. `rankwatch probe attach PID` "
        "adds the allocator's figures; if those stay flat, look at memory held outside PyTorch, such as "
        "NCCL communicators.",
    ),
    Pool(
        "host",
        "host memory",
        (Measure.MEASURE_HOST_MEMORY_BYTES,),
        Measure.MEASURE_HOST_MEMORY_LIMIT_BYTES,
        "Look for a list, dict or cache that gains an entry each step or request, also in the data set.",
    ),
    Pool(
        "shared_memory",
        "shared memory",
        (Measure.MEASURE_SHARED_MEMORY_BYTES,),
        Measure.MEASURE_SHARED_MEMORY_LIMIT_BYTES,
        "Batches from data-loader workers live in shared memory: clone any tensor that is kept "
        "past its step.",
    ),
    Pool(
        "cgroup",
        "container memory",
        (Measure.MEASURE_CGROUP_MEMORY_BYTES,),
        Measure.MEASURE_CGROUP_MEMORY_LIMIT_BYTES,
        "The ranks' own memory does not account for it: look at the container's other processes "
        "and tmpfs files.",
    ),
)
GPU, *_, CGROUP = POOLS
