"""Each kind of NCCL operation once, on small tensors, printing what this rank got."""

import json

import torch
import torch.distributed as dist
import training

training.start()
rank, ranks = dist.get_rank(), dist.get_world_size()


def own(count=1):
    return torch.tensor([10 * rank + index for index in range(count)], device="cuda")


got = {name: own() for name in ("sum", "broadcast", "scattered", "received", "pair_sum")}
got |= {name: own(ranks) for name in ("gathered", "transposed")}
dist.all_reduce(got["sum"])
dist.broadcast(got["broadcast"], ranks - 1)
dist.all_gather_into_tensor(got["gathered"], own())
dist.reduce_scatter_tensor(got["scattered"], own(ranks))
dist.all_to_all_single(got["transposed"], own(ranks))
ring = [
    dist.P2POp(dist.isend, own(), (rank + 1) % ranks),
    dist.P2POp(dist.irecv, got["received"], (rank - 1) % ranks),
]
for work in dist.batch_isend_irecv(ring):
    work.wait()
pairs = [dist.new_group([first, first + 1]) for first in range(0, ranks, 2)]
dist.all_reduce(got["pair_sum"], group=pairs[rank // 2])
print("got", json.dumps({name: tensor.tolist() for name, tensor in got.items()}), flush=True)
dist.destroy_process_group()
