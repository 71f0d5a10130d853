"""Two stages under torch's schedule, with two DDP replicas each. The file `nan` spoils a batch of rank 2."""

import itertools
import math
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

dist.init_process_group("gloo")
rank = dist.get_rank()
pipeline, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
replicas, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4), process_group=replicas)
example = {name: torch.ones(2, 4, requires_grad=True) for name in ("input_args", "output_args")}
stage = PipelineStage(model, rank // 2, 2, torch.device("cpu"), group=pipeline, **example)
schedule = Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
switch = Path(sys.argv[1], "nan")

for _ in itertools.count():
    target = torch.ones(8, 4)
    if rank == 2 and switch.exists():
        switch.unlink()
        target[2] = math.nan
    if stage.is_first:
        schedule.step(torch.randn(8, 4))
    else:
        schedule.step(target=target)
    optimizer.step()
    optimizer.zero_grad()
    time.sleep(0.1)
