"""A CUDA job that runs the files 1.py, 2.py and so on as they appear in a folder, and logs each as a step."""

import ctypes
import itertools
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

folder = Path(sys.argv[1])
dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
rank, size = dist.get_rank(), dist.get_world_size()
nccl = ctypes.CDLL("libnccl.so.2")


def floats(count):
    return torch.empty(count, device="cuda")


def backend(group=None):
    return (group or dist.group.WORLD)._get_backend(torch.device("cuda"))


def exchange(*transfers):
    """Make one batch of sends and receives, each given as its function, size and peer."""
    for work in dist.batch_isend_irecv([dist.P2POp(op, floats(n), peer) for op, n, peer in transfers]):
        work.wait()


def direct(function, *arguments):
    """Call NCCL as an inference engine does, past torch."""
    assert getattr(nccl, f"nccl{function}")(*map(ctypes.c_long, arguments)) == 0


def save_flight_record():
    c10d = torch._C._distributed_c10d
    nccl2 = hasattr(c10d, "ProcessGroupNCCL2")
    dump = c10d._dump_fr_trace_json(backend=backend().name()) if nccl2 else c10d._dump_nccl_trace_json()
    (folder / f"flight{rank}.json").write_bytes(dump)


for step in itertools.count():
    print(f"rank={rank} step={step} loss=0 step_ms=0", flush=True)
    while not (script := folder / f"{step + 1}.py").exists():
        time.sleep(0.01)
    exec(script.read_text())
