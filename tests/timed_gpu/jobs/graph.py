"""DDP with the whole step, NCCL included, replayed as one CUDA graph after `--eager-steps`."""

import torch
import training
from torch.nn.parallel import DistributedDataParallel

# torch's manual asks for at least 11 eager steps of DDP, on a side stream.
options = training.start(eager_steps=11)
torch.cuda.set_stream(side := torch.cuda.Stream())
eager_step = training.plain_step(DistributedDataParallel(training.blocks(options)), training.batch(options))


def losses():
    for _ in range(options.eager_steps):
        yield eager_step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        loss = eager_step()
    while True:
        graph.replay()
        yield loss


# The group is not destroyed: NCCL would wait for the graph to be freed first.
training.train(options, losses().__next__)
