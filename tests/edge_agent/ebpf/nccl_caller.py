"""Calls NVIDIA's libraries with no GPU, running each line of its input.

No communicator can be made without a GPU, so this lays one out by NCCL's debugging information. NCCL turns
each call away, after the probe has fired. Its own code still does the counting.
"""

import ctypes
import json
import struct
import sys

nccl, cudart = ctypes.CDLL(sys.argv[1]), ctypes.CDLL(sys.argv[2])
truth = json.loads(sys.argv[3])
base = ctypes.cast(nccl.ncclGetVersion, ctypes.c_void_p).value - truth["anchor"]
start_tasks = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(base + truth["count"])


def make(structure, **members):
    memory = ctypes.create_string_buffer(truth[structure])
    for member, (layout, value) in members.items():
        struct.pack_into(layout, memory, truth[f"{structure}.{member}"], value)
    return memory


def communicator(name, rank, size, gpu=0):
    return make("ncclComm", commHash=("Q", name), rank=("i", rank), nRanks=("i", size), cudaDev=("i", gpu))


def launched(comm, collective, times=1):
    """Let NCCL count a collective, as it does once the kernel has been launched."""
    task = make("ncclTaskColl", func=("i", truth[f"ncclFunc{collective}"]))
    plan = make(
        "ncclKernelPlan", comm=("Q", ctypes.addressof(comm)), collTaskQueue=("Q", ctypes.addressof(task))
    )
    for _ in range(times):
        start_tasks(plan)


def call(function, *arguments):
    getattr(nccl, f"nccl{function}")(
        *(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    )


print(flush=True)
for line in sys.stdin:
    exec(line)
    print(flush=True)
