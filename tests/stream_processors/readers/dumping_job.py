"""A three-rank gloo job that dumps its Flight Recorder before, while and after rank 1 stays away."""

import os
import sys
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

ABSENT = 1
folder = Path(sys.argv[1])
recorder = torch._C._distributed_c10d


def dump(moment):
    # Stack traces would cost each rank seconds of imports.
    pickled = recorder._dump_fr_trace(includeStackTraces=False)
    for form, content in [("pickle", pickled), ("json", recorder._dump_fr_trace_json())]:
        (folder / moment / form).mkdir(parents=True, exist_ok=True)
        (folder / moment / form / f"trace_rank_{rank}").write_bytes(content)


def meet(name):
    """Wait for all ranks, with no collective that the recorder would see."""
    store.set(f"{name}{rank}", "")
    store.wait([f"{name}{other}" for other in range(3)])


def settle():
    """Gloo retires an entry just after it wakes the caller."""
    while b'"retired":false' in recorder._dump_fr_trace_json():
        time.sleep(0.01)


# Forked, so that torch is imported once.
rank = next((child for child in (1, 2) if not os.fork()), 0)
dist.init_process_group("gloo", rank=rank, world_size=3)
store = dist.distributed_c10d._get_default_store()
pair = dist.new_group([0, 1])
values = torch.ones(4)
for _ in range(3):
    dist.all_reduce(values)
# Sends and recvs advance `pg_status` on these two ranks only.
if rank < 2:
    dist.all_reduce(values, group=pair)
    (dist.send if rank else dist.recv)(values, 1 - rank)
dist.barrier()
settle()
dump("well")
meet("well")

if rank == ABSENT:
    dump("waiting")
else:
    options = dist.AllreduceOptions()
    options.timeout = timedelta(seconds=2)
    work = dist.group.WORLD.allreduce([values], options)
    dump("waiting")
    with suppress(RuntimeError):
        work.wait()
settle()
dump("timed_out")
meet("done")
# Rank 0 holds the store, and must outlive the others' use of it.
os._exit(0 if rank else any(os.wait()[1] for _ in range(2)))
