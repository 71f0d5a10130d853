"""The records that `uprobes.c` writes, and the enumerations of torch and NCCL that appear in them."""

import struct
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from edge_agent.ebpf.plan import Site
from rankwatch.v1 import events_pb2 as pb

_HEADER, _PAYLOAD = "<8x", "5Q3q3i4B"
_RECORD = struct.Struct(_HEADER + _PAYLOAD)
EVENT_BYTES = struct.calcsize("<" + _PAYLOAD)
MAX_NAME_BYTES = 256
HASHED_NAME = 1 << 63
# No tensor has a terabyte of elements: such a count was read from the wrong place.
_MAX_ELEMENTS = 1 << 40


class Event(NamedTuple):
    """One hit of a uprobe."""

    # On the kernel's monotonic clock.
    time_ns: int
    # For gloo: the address of torch's `Work` object (a "work"), or the thread that is about to make one. For
    # NCCL: the counter's address, or the thread. For XLA: the thread.
    work: int
    # For NCCL the return address. For a ProcessGroupNCCL its vtable, which it keeps for as long as it lives.
    caller: int
    address: int
    name: int
    seq: int
    elements: int
    # For NCCL the GPU's number in the process, and for XLA the device's id in the job.
    device: int
    rank: int
    size: int
    peer: int
    site: int
    op: int
    dtype: int
    failed: int


def decode(records: bytes) -> Iterator[Event]:
    return map(Event._make, _RECORD.iter_unpack(records))


def name_key(name: bytes) -> int:
    """Return the number that `read_name` in `uprobes.c` computes from a group's name."""
    if len(name) < 8:
        return int.from_bytes(name, "little")
    key = 0
    for (word,) in struct.iter_unpack("<Q", name[: MAX_NAME_BYTES - 1].ljust(MAX_NAME_BYTES, b"\0")):
        key = (key ^ word) * 0x9E3779B97F4A7C15 % (1 << 64)
        key ^= key >> 32
    return key | HASHED_NAME


# c10d::OpType.
C10D_SEND = 12
C10D_SPARSE_ALL_REDUCE = 18
C10D_OPS = {
    number: op
    for op, numbers in (
        (pb.OP_BROADCAST, [0]),
        (pb.OP_ALL_REDUCE, [1, 2, C10D_SPARSE_ALL_REDUCE]),
        (pb.OP_REDUCE, [3]),
        (pb.OP_ALL_GATHER, [4, 5, 6]),
        (pb.OP_GATHER, [7]),
        (pb.OP_SCATTER, [8]),
        (pb.OP_REDUCE_SCATTER, [9, 16, 19]),
        (pb.OP_ALL_TO_ALL, [10, 11]),
        (pb.OP_BARRIER, [15]),
    )
    for number in numbers
}
NCCL_OPS: dict[int, pb.Op.ValueType] = {
    Site.NCCL_ALL_REDUCE: pb.OP_ALL_REDUCE,
    Site.NCCL_ALL_GATHER: pb.OP_ALL_GATHER,
    Site.NCCL_REDUCE_SCATTER: pb.OP_REDUCE_SCATTER,
    Site.NCCL_ALL_TO_ALL: pb.OP_ALL_TO_ALL,
    Site.NCCL_BROADCAST: pb.OP_BROADCAST,
    Site.NCCL_BCAST: pb.OP_BROADCAST,
    Site.NCCL_REDUCE: pb.OP_REDUCE,
    Site.NCCL_GATHER: pb.OP_GATHER,
    Site.NCCL_SCATTER: pb.OP_SCATTER,
    Site.NCCL_SEND: pb.OP_SEND,
    Site.NCCL_RECV: pb.OP_RECV,
}
NCCL_TRANSFERS = (Site.NCCL_SEND, Site.NCCL_RECV)
XLA_OPS: dict[int, pb.Op.ValueType] = {
    Site.XLA_ALL_REDUCE: pb.OP_ALL_REDUCE,
    Site.XLA_ALL_GATHER: pb.OP_ALL_GATHER,
    Site.XLA_REDUCE_SCATTER: pb.OP_REDUCE_SCATTER,
    Site.XLA_ALL_TO_ALL: pb.OP_ALL_TO_ALL,
    # All members call it, but each waits only for its own sender and receivers.
    Site.XLA_PERMUTE: pb.OP_UNSPECIFIED,
}

# The size of an element by c10::ScalarType, whose numbers are fixed by saved models, and by ncclDataType_t.
_TORCH_ELEMENT_BYTES = dict(enumerate((1, 1, 2, 4, 8, 2, 4, 8, 4, 8, 16, 1, 1, 1, 4, 2))) | {23: 1, 24: 1}
_NCCL_ELEMENT_BYTES = dict(enumerate((1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1)))


def _payload_bytes(element_bytes: dict[int, int], event: Event) -> int:
    return event.elements * element_bytes.get(event.dtype, 0) if 0 <= event.elements < _MAX_ELEMENTS else 0


torch_bytes = partial(_payload_bytes, _TORCH_ELEMENT_BYTES)
nccl_bytes = partial(_payload_bytes, _NCCL_ELEMENT_BYTES)
