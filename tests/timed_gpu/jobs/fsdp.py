"""FSDP2, with each block sharded by itself."""

import torch.distributed as dist
import training
from torch.distributed.fsdp import fully_shard

options = training.start()
model = training.blocks(options)
for block in model:
    fully_shard(block)
fully_shard(model)
training.train(options, training.plain_step(model, training.batch(options)))
dist.destroy_process_group()
