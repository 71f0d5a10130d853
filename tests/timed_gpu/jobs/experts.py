"""A mixture of experts, one on each rank, reached by unequal all-to-alls. Dense layers are under DDP."""

import torch.distributed as dist
import training
from torch import nn
from torch.distributed.nn.functional import all_to_all_single
from torch.nn.parallel import DistributedDataParallel


class Experts(nn.Module):
    def __init__(self, expert, group):
        super().__init__()
        self.expert = expert
        self.group = group

    def forward(self, rows):
        # Each rank favours another expert, so the splits are unequal and the experts' loads are equal.
        rank, ranks = self.group.rank(), self.group.size()
        sizes = [len(rows) * (ranks + turn) // (2 * ranks**2) for turn in range(ranks)]
        sizes[-1] += len(rows) - sum(sizes)
        sent = [sizes[(peer - rank) % ranks] for peer in range(ranks)]
        received = [sizes[(rank - peer) % ranks] for peer in range(ranks)]
        routed = all_to_all_single(rows.new_empty(rows.shape), rows, received, sent, self.group)
        return all_to_all_single(rows.new_empty(rows.shape), self.expert(routed), sent, received, self.group)


options = training.start()
expert_group = dist.new_group()
model = training.blocks(options)
for index in range(1, len(model), 2):
    model[index] = Experts(model[index], expert_group)
DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
    model, [name for name, _ in model.named_parameters() if ".expert." in name]
)
training.train(options, training.plain_step(DistributedDataParallel(model), training.batch(options)))
dist.destroy_process_group()
