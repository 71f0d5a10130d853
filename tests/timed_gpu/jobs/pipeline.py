"""torch.distributed.pipelining with the 1F1B schedule. Ranks beyond `--stages` are replicas, under DDP."""

import torch
import torch.distributed as dist
import training
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn.parallel import DistributedDataParallel

options = training.start(stages=2, micro_batches=8)
replicas = dist.get_world_size() // options.stages
mesh = init_device_mesh("cuda", (options.stages, replicas), mesh_dim_names=("pp", "dp"))
model = training.blocks(options, options.layers // options.stages)
if replicas > 1:
    model = DistributedDataParallel(model, process_group=mesh.get_group("dp"))
optimizer = training.optimizer_for(model)
# Filling and draining the pipeline takes as long as a micro-batch for each further stage.
turns = options.micro_batches + options.stages - 1
inputs = training.batch(options, share=turns / options.micro_batches / options.stages)
index = mesh.get_local_rank("pp")
shape = len(inputs) // options.micro_batches, options.width
stage = PipelineStage(
    model,
    index,
    options.stages,
    inputs.device,
    input_args=torch.empty(shape, device="meta", requires_grad=index > 0),
    output_args=torch.empty(shape, device="meta", requires_grad=True),
    group=mesh.get_group("pp"),
)
schedule = Schedule1F1B(stage, options.micro_batches, loss_fn=torch.nn.functional.mse_loss)


def step():
    optimizer.zero_grad()
    losses = []
    if stage.is_first:
        schedule.step(inputs)
    elif stage.is_last:
        schedule.step(target=inputs, losses=losses)
    else:
        schedule.step()
    optimizer.step()
    # Only the last stage has a loss. The others log a gradient's norm.
    return torch.stack(losses).mean() if losses else next(model.parameters()).grad.norm()


training.train(options, step)
dist.destroy_process_group()
