"""Tensor parallel over all ranks, with DTensor: each block is split by columns, then by rows."""

import torch.distributed as dist
import training
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

options = training.start()
ranks = dist.get_world_size()
options.width -= options.width % ranks
mesh = init_device_mesh("cuda", (ranks,))
model = training.blocks(options)
for block in model:
    parallelize_module(block, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
training.train(options, training.plain_step(model, training.batch(options, share=1 / ranks)))
dist.destroy_process_group()
