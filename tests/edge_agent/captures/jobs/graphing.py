"""A CUDA job whose every other step goes into a new CUDA graph, which it then replays for a while."""

import itertools
import time

import torch

model, inputs = torch.nn.Linear(256, 256).cuda(), torch.ones(64, 256, device="cuda")
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
torch.cuda.set_stream(side := torch.cuda.Stream())


def step():
    optimizer.zero_grad()
    model(inputs).sum().backward()
    optimizer.step()


for number in itertools.count():
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side), torch.profiler.record_function("graphing"):
        step()
        time.sleep(0.02)
    graph.replay()
    print(f"rank=0 step={number} loss=0 step_ms=0", flush=True)
