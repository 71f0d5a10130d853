"""An ordinary job of torch.distributed.pipelining on CPUs: a stage for each rank, and the 1F1B schedule."""

import torch
import torch.distributed as dist
from routine import BATCH_SIZE, VOCABULARY, parse_arguments
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from workload import WIDTH, Workload, cross_entropy

MICROBATCHES = BATCH_SIZE


class Stage(nn.Module):
    def __init__(self, workload, stages):
        super().__init__()
        self.workload = workload
        self.is_first, self.is_last = workload.rank == 0, workload.rank == stages - 1
        # The pipeline also takes time to fill and to drain.
        self.share = 1 / (MICROBATCHES + stages - 1)
        self.layers = nn.Sequential(
            nn.Embedding(VOCABULARY, WIDTH) if self.is_first else nn.GELU(),
            nn.Linear(WIDTH, VOCABULARY if self.is_last else WIDTH),
        )

    def forward(self, inputs):
        self.workload.compute(self.share, training=self.training)
        return self.layers(inputs)


def run(method, model, batch):
    """Put a batch through the pipeline, and return its loss, which only the last stage computes."""
    losses = []
    inputs = [batch["input_ids"]] if model.is_first else []
    method(*inputs, **{"target": batch["labels"], "losses": losses} if model.is_last else {})
    return torch.stack(losses).mean().detach() if losses else torch.zeros(())


def main():
    workload = Workload(parse_arguments(__doc__))
    dist.init_process_group("gloo")
    model = Stage(workload, dist.get_world_size())
    stage = PipelineStage(model, dist.get_rank(), dist.get_world_size(), torch.device("cpu"))
    schedule = Schedule1F1B(
        stage, MICROBATCHES, loss_fn=lambda logits, labels: workload.scaled(cross_entropy(logits, labels))
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for step, batch in workload.batches():
        optimizer.zero_grad()
        loss = run(schedule.step, model, batch)
        optimizer.step()
        workload.keep_metrics()
        dist.all_reduce(loss)
        workload.log_step(step, loss)
        if workload.is_due(step):
            model.eval()
            with torch.no_grad():
                for held_out in workload.loader(workload.held_out()):
                    run(schedule.eval, model, held_out)
            model.train()
            workload.note("evaluation")
            torch.save(model.state_dict(), workload.args.folder / f"stage{workload.rank}.pt")
            workload.after_checkpoint()
            dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
