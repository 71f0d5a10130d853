"""DDP whose last rank takes more GPU memory in each step, after `--healthy-steps`."""

import itertools
import time

import torch
import torch.distributed as dist
import training
from torch.nn.parallel import DistributedDataParallel

options = training.start(fault="leak", healthy_steps=0, bytes_per_s=120e6)
train_step = training.plain_step(DistributedDataParallel(training.blocks(options)), training.batch(options))
is_faulty = dist.get_rank() == dist.get_world_size() - 1
numbers, kept = itertools.count(-options.healthy_steps), []
input_stream = torch.cuda.Stream()


def leak(_):
    size = int(options.bytes_per_s * options.step_s)
    kept.append(torch.empty(size, dtype=torch.uint8, device="cuda"))  # the leak


def fragmentation(number):
    """As with a sequence that grows: a buffer is replaced by one that is just too large for its segment."""
    size = int(options.bytes_per_s) + int(number * options.step_s) * (2 << 20)
    kept.clear()
    # A stream has its own free blocks. The model's would hold the buffer for minutes, and nothing would grow.
    with torch.cuda.stream(input_stream):
        kept.append(torch.empty(size, dtype=torch.uint8, device="cuda"))  # the fragmentation


def step():
    loss, number = train_step(), next(numbers)
    if is_faulty and number == 0:
        print(f"onset_s={time.time()}", flush=True)
    if is_faulty and number >= 0:
        {"leak": leak, "fragmentation": fragmentation}[options.fault](number)
    return loss


training.train(options, step)
