"""DDP that fails if anything waits for the GPU inside a step, and does the chores that are planted.

`graphs=N` has it capture and replay graphs until it has made N, and say each time how long a launch takes.
`keep_mb` leaks so much in each step. `run_out` asks once for more memory than there is.
"""

import functools
import itertools
import time

import torch
import torch.distributed as dist
import training
from torch.nn.parallel import DistributedDataParallel

LAUNCHES = 500

options = training.start()
plain_step = training.plain_step(DistributedDataParallel(training.blocks(options)), training.batch(options))
numbers, graphs, kept = itertools.count(1), [], []
counter = torch.zeros(1, device="cuda")


def launch_us():
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(LAUNCHES):
        counter.add_(1)
    return (time.perf_counter() - started) / LAUNCHES * 1e6


def add_graph():
    graphs.append(torch.cuda.CUDAGraph())
    with torch.cuda.graph(graphs[-1]):
        counter.add_(1)
    for graph in graphs:
        graph.replay()
    print(f"graph={len(graphs)} launch_us={min(launch_us() for _ in range(3)):.1f}", flush=True)


@functools.cache
def run_out():
    try:
        torch.empty(1 << 44, device="cuda")
    except torch.OutOfMemoryError:
        print("ran out of memory", flush=True)


def step():
    chores = training.planted()
    if len(graphs) < chores.get("graphs", 0):
        add_graph()
    if megabytes := chores.get("keep_mb"):
        kept.append(torch.empty(megabytes << 20, dtype=torch.uint8, device="cuda"))  # the leak
    if chores.get("run_out"):
        run_out()
    # DDP itself waits while it settles its buckets and times its first ten steps.
    torch.cuda.set_sync_debug_mode("error" if next(numbers) > 12 else "default")
    loss = plain_step()
    torch.cuda.set_sync_debug_mode("default")
    return loss


training.train(options, step)
dist.destroy_process_group()
