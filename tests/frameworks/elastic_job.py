"""An ordinary DDP job for elastic torchrun on CPUs. After a restart, it resumes from its checkpoint."""

import torch
import torch.distributed as dist
from routine import parse_arguments
from torch.distributed.elastic.multiprocessing.errors import record
from torch.nn.parallel import DistributedDataParallel
from workload import Workload, layers


@record
def main():
    workload = Workload(parse_arguments(__doc__))
    dist.init_process_group("gloo")
    model = DistributedDataParallel(layers())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    checkpoint, done = workload.args.folder / "checkpoint.pt", 0
    if checkpoint.exists():
        state = torch.load(checkpoint)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["step"]
        workload.note("resumed", done)
    for step, batch in workload.batches(done + 1):
        loss = workload.loss(model, batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        workload.log_step(step, loss)
        if workload.is_due(step):
            workload.evaluate(model)
            if dist.get_rank() == 0:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
                torch.save(state, checkpoint.with_suffix(".part"))
                checkpoint.with_suffix(".part").replace(checkpoint)
            workload.after_checkpoint()
            dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
