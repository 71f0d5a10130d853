"""DistributedDataParallel."""

import torch.distributed as dist
import training
from torch.nn.parallel import DistributedDataParallel

options = training.start()
model = DistributedDataParallel(training.blocks(options))
training.train(options, training.plain_step(model, training.batch(options)))
dist.destroy_process_group()
