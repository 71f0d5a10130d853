"""An ordinary FSDP2 job on CPUs, with the faults of workload.py."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from routine import parse_arguments
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from workload import Workload, layers


def main():
    workload = Workload(parse_arguments(__doc__))
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model = layers()
    for module in (model[1], model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for step, batch in workload.batches():
        loss = workload.loss(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        workload.log_step(step, loss)
        if workload.is_due(step):
            workload.evaluate(model)
            # A forward pass with no backward pass leaves the root's weights gathered.
            model.reshard()
            state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
            dcp.save(state, checkpoint_id=workload.args.folder / f"checkpoint-{step}")
            workload.after_checkpoint()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
