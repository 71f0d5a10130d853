"""The definitions that `uprobes.c`, the planner and the agent share."""

import hashlib
import platform
from dataclasses import dataclass, field
from enum import IntEnum, auto
from pathlib import Path
from typing import NamedTuple

# The color in the options of a ProcessGroupNCCL that was not split from another group.
UNSPLIT_COLOR = -2
# libstdc++'s layout of the unordered_map of deques in which c10d::nccl2 keeps its works: the map's first
# node, and in a node the deque's first element and its end.
NCCL2_FIRST_QUEUE = 16
NCCL2_QUEUE_ENDS = (32, 64)


class Site(IntEnum):
    """A function that gets a uprobe. The name in lower case is its program in `uprobes.c`.

    Uprobes are attached in this order, so that no start is seen while its end would be missed.
    """

    GLOO_FINISH = auto()
    GLOO_ENQUEUE = auto()
    GLOO_WAITED = auto()
    GLOO_WAIT = auto()
    GLOO_WORK = auto()
    GLOO_SEND = auto()
    GLOO_RECV = auto()
    GLOO_RECV_ANY = auto()
    BACKWARD = auto()
    GRADIENTS_QUEUED = auto()
    GRAPH_LAUNCH = auto()
    TORCH_ENQUEUE = auto()
    TORCH_SEND = auto()
    TORCH_RECV = auto()
    TORCH_BARRIER = auto()
    NCCL2_ENQUEUE = auto()
    NCCL2_BEGIN = auto()
    NCCL2_SEND = auto()
    NCCL2_RECV = auto()
    NCCL_GROUP_END = auto()
    NCCL_GROUP_START = auto()
    NCCL_ALL_REDUCE = auto()
    NCCL_ALL_GATHER = auto()
    NCCL_REDUCE_SCATTER = auto()
    NCCL_ALL_TO_ALL = auto()
    NCCL_BROADCAST = auto()
    NCCL_BCAST = auto()
    NCCL_REDUCE = auto()
    NCCL_GATHER = auto()
    NCCL_SCATTER = auto()
    NCCL_SEND = auto()
    NCCL_RECV = auto()
    XLA_FINISH = auto()
    XLA_GROUP = auto()
    XLA_LAUNCH = auto()
    XLA_ALL_REDUCE = auto()
    XLA_ALL_GATHER = auto()
    XLA_REDUCE_SCATTER = auto()
    XLA_ALL_TO_ALL = auto()
    XLA_PERMUTE = auto()
    XLA_CONNECT = auto()
    XLA_SHUTDOWN = auto()
    CUDA_MALLOC = auto()
    CUDA_FREE = auto()


TORCH_SITES = frozenset((Site.TORCH_ENQUEUE, Site.TORCH_SEND, Site.TORCH_RECV, Site.TORCH_BARRIER))
# These are in c10d::nccl2, torch's rewrite of ProcessGroupNCCL, and not in NCCL.
NCCL2_SITES = frozenset((Site.NCCL2_ENQUEUE, Site.NCCL2_BEGIN, Site.NCCL2_SEND, Site.NCCL2_RECV))
PROCESS_GROUP_SITES = TORCH_SITES | NCCL2_SITES
XLA_SITES = frozenset(site for site in Site if site.name.startswith("XLA_"))


class Field(IntEnum):
    """A member of a structure in the job, whose offset is derived from the library. Zero turns it off."""

    # The group's size follows its rank.
    GROUP_RANK = 0
    GROUP_NAME = auto()
    GLOO_COUNTER = auto()
    WORK_OP = auto()
    WORK_OUTPUTS = auto()
    WORK_SOURCE = auto()
    # The tensor's type follows its number of elements.
    TENSOR_NUMEL = auto()
    # The communicator's hash comes before its rank, and its size after.
    NCCL_RANK = auto()
    NCCL_COUNTERS = auto()
    NCCL_DEVICE = auto()
    # ProcessGroupNCCL's count of collectives. Its count of sends and receives is the next member.
    TORCH_COUNTERS = auto()
    # The group's status (the numbers last enqueued and started), its unfinished works, and their lock.
    TORCH_STATUS = auto()
    TORCH_WORKS = auto()
    TORCH_WORKS_LOCK = auto()
    # The group's pointer to its options. In the options: the members' global ranks, and a split's color.
    TORCH_OPTIONS = auto()
    TORCH_OPTIONS_RANKS = auto()
    TORCH_OPTIONS_COLOR = auto()
    TORCH_WORK_SEQ = auto()
    TORCH_WORK_IS_P2P = auto()
    TORCH_WORK_TIMED = auto()
    # The number of input elements. The number of output elements is the next member.
    TORCH_WORK_NUMEL = auto()
    TORCH_WORK_OUTPUTS = auto()
    # A c10d::nccl2 group's count of collectives, its queues, and the lock's offset within the queues.
    NCCL2_COUNTER = auto()
    NCCL2_QUEUES = auto()
    NCCL2_QUEUES_LOCK = auto()
    # A work's pointer to its state, whose first member is the group.
    NCCL2_WORK_STATE = auto()
    NCCL2_STATE_SEQ = auto()
    NCCL2_STATE_STATUS = auto()
    # The vector of device ids in the key of one of XLA's groups. The second is not an offset: an id's width.
    XLA_DEVICES = auto()
    XLA_DEVICE_BYTES = auto()


class Uprobe(NamedTuple):
    """A place to attach."""

    site: Site
    file_offset: int
    # Whether the kernel emulates the instruction there. If not, it single-steps, at several times the cost.
    emulated: bool


@dataclass
class Plan:
    """The uprobes and the structure offsets for one library."""

    uprobes: list[Uprobe] = field(default_factory=list)
    offsets: dict[Field, int] = field(default_factory=dict)
    # What was turned off, and why.
    notes: list[str] = field(default_factory=list)


def source_digest() -> str:
    """Return a hash of all that the compiled programs depend on. They do not depend on the kernel."""
    sources = (Path(__file__).with_name(name).read_bytes() for name in ("plan.py", "uprobes.c"))
    return hashlib.sha256(platform.machine().encode() + b"".join(sources)).hexdigest()
