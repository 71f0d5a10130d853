"""DDP on NCCL that fails at any wait for the GPU, and spends most of its time capturing CUDA graphs."""

import itertools
import time

import torch
import torch.distributed as dist

device = torch.device("cuda", 0)
torch.cuda.set_device(device)
dist.init_process_group("nccl", device_id=device)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
x = torch.ones(64, 256, device=device)
side = torch.cuda.Stream()
for step in itertools.count(1):
    # DDP itself waits while it settles its buckets.
    torch.cuda.set_sync_debug_mode("error" if step > 12 else "default")
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
    torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    # Still unfinished during the capture, so that a dump would ask CUDA about it.
    torch.cuda._sleep(200_000_000)
    dist.all_reduce(x, async_op=True)
    with torch.cuda.stream(side):
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="global")
        doubled = x * 2
        time.sleep(0.15)
        graph.capture_end()
    graph.replay()
    time.sleep(0.07)
    print(f"rank={dist.get_rank()} step={step} loss=0 step_ms=0", flush=True)
