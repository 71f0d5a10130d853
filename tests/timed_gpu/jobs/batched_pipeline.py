"""A loop with the habits of Megatron and DeepSpeed, and none of torch's parallel wrappers.

Micro-batches pass between stages by batch_isend_irecv, the autograd engine is called directly, and a sharded
optimizer reduce-scatters its gradients and all-gathers its weights in coalesced calls.
"""

import torch
import torch.distributed as dist
import training
from torch.distributed.device_mesh import init_device_mesh

options = training.start(stages=2, micro_batches=4)
replicas = dist.get_world_size() // options.stages
mesh = init_device_mesh("cuda", (options.stages, replicas), mesh_dim_names=("pp", "dp"))
stages, data_parallel = mesh.get_group("pp"), mesh.get_group("dp")
first, last = stages.rank() == 0, stages.rank() == options.stages - 1
options.width -= options.width % replicas
model = training.blocks(options, options.layers // options.stages)
inputs = training.batch(options, share=(options.micro_batches + options.stages - 1) / options.stages)
weights = [parameter.detach().view(-1) for parameter in model.parameters()]
shards = [weight.chunk(replicas)[data_parallel.rank()].clone() for weight in weights]
for shard in shards:
    shard.grad = torch.zeros_like(shard)
optimizer = torch.optim.SGD(shards, lr=1e-3)


def exchange(operation, tensor, offset):
    peer = dist.get_global_rank(stages, stages.rank() + offset)
    for work in dist.batch_isend_irecv([dist.P2POp(operation, tensor, peer, stages)]):
        work.wait()
    return tensor


def forward():
    received = inputs if first else exchange(dist.irecv, torch.empty_like(inputs), -1).requires_grad_()
    output = model(received)
    if last:
        return received, output.square().mean()
    exchange(dist.isend, output.detach(), +1)
    return received, output


def backward(received, output):
    gradient = torch.ones_like(output) if last else exchange(dist.irecv, torch.empty_like(output), +1)
    torch.autograd.Variable._execution_engine.run_backward(
        (output,), (gradient,), False, False, (), allow_unreachable=True, accumulate_grad=True
    )
    if not first:
        exchange(dist.isend, received.grad, -1)


def step():
    model.zero_grad()
    for received, output in [forward() for _ in range(options.micro_batches)]:
        backward(received, output)
    with dist._coalescing_manager(data_parallel):
        for shard, parameter in zip(shards, model.parameters(), strict=True):
            dist.reduce_scatter_tensor(shard.grad, parameter.grad.view(-1), group=data_parallel)
    norm = torch.nn.utils.get_total_norm([shard.grad for shard in shards]).square()
    dist.all_reduce(norm)
    optimizer.step()
    with dist._coalescing_manager(data_parallel):
        for shard, weight in zip(shards, weights, strict=True):
            dist.all_gather_into_tensor(weight, shard, group=data_parallel)
    return norm


training.train(options, step)
dist.destroy_process_group()
