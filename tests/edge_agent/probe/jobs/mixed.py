"""Two ranks that use DDP, messages and most collectives in one group. Rank 1 stalls while a file says so."""

import argparse
import ctypes
import gc
import itertools
import mmap
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import all_reduce
from torch.utils.data import DataLoader, TensorDataset, default_collate

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--steps", type=int)
parser.add_argument("--pause-s", type=float, default=0.01)
args = parser.parse_args()

dist.init_process_group("gloo")
rank = dist.get_rank()
side_group = dist.new_group()
torch.manual_seed(0)
layers = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.Linear(32, 1))
model = nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.0002)
optimizer = torch.optim.Adam(model.parameters())
torch.manual_seed(rank)


def told(name):
    return rank == 1 and (args.folder / name).exists()


def stall(name):
    while told(name):
        time.sleep(0.01)


class MallocInfo(ctypes.Structure):
    _fields_ = (("others", ctypes.c_size_t * 8), ("free_bytes", ctypes.c_size_t), ("top", ctypes.c_size_t))


def weigh():
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = MallocInfo
    resident_bytes = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    (args.folder / "weight").write_text(str(resident_bytes - mallinfo2().free_bytes))


def collate(samples):
    if told("slow-data"):
        time.sleep(0.1)
    return default_collate(samples)


loader = DataLoader(TensorDataset(torch.randn(256, 8), torch.randn(256, 1)), 8, True, collate_fn=collate)
batches = itertools.chain.from_iterable(itertools.repeat(loader))
for step, (x, y) in enumerate(itertools.islice(batches, args.steps)):
    optimizer.zero_grad()
    with model.no_sync():
        model(x).mean().backward()
    loss = nn.functional.mse_loss(model(x), y)
    time.sleep(args.pause_s)
    stall("before-backward")
    loss.backward()
    optimizer.step()
    if told("collect"):
        gc.collect()
    if told("weigh"):
        weigh()

    # Sizes tell the steps apart, so a wrong match shows.
    sized = torch.ones(step % 151 + 1)
    stall("before-send")
    (dist.send if rank else dist.recv)(sized, 1 - rank)
    all_reduce(sized)
    if step % 4 == 0:
        dist.monitored_barrier()
        dist.all_gather([sized.clone(), sized.clone()], sized)
        dist.all_to_all_single(sized.repeat(2), sized.repeat(2))
        dist.barrier()
        finished = dist.broadcast(sized, 0, side_group, async_op=True)
        while not finished.is_completed():
            time.sleep(0.0005)
        finished.wait()
    print(f"rank={rank} step={step} loss={loss.item()!r} step_ms=0", flush=True)
dist.destroy_process_group()
