"""Two ranks that enter different collectives. Only rank 1 has loaded the compiler, as an optimizer does."""

import sys
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == 0:
    sys.addaudithook(lambda event, args: event == "import" and print("imported", args[0], flush=True))
    dist.all_reduce(torch.ones(5))
else:
    import torch._inductor

    work = dist.all_gather([torch.ones(3).half()] * 2, torch.ones(3).half(), async_op=True)
    time.sleep(600)
