"""The job of `bench_probe`: it puts the hooks in and takes them out, and prints what each hit cost."""

import json
import statistics
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from edge_agent.probe.always_on.event_queue import EventQueue
from edge_agent.probe.always_on.hooks import Hooks

PAIRS = 40
BLOCK = 40
# Python specialises code again after a class has changed, and the first hit pays for finding the group.
WARM_UP = 30

dist.init_process_group("gloo")
rank = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 16))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
batches = iter(DataLoader(torch.ones(1, 16).expand(10**6, 16)))
small, other_work = torch.ones(1), torch.ones(1 << 18)


def step() -> None:
    model(next(batches)).sum().backward()
    optimizer.step()


def message() -> None:
    (dist.recv if rank else dist.send)(small, 1 - rank)


def block_us(hit) -> float:
    spent = []
    for _ in range(WARM_UP + BLOCK):
        other_work.mul_(1)
        started = time.thread_time_ns()
        hit()
        spent.append(time.thread_time_ns() - started)
    return statistics.mean(spent[WARM_UP:]) / 1000


def measure(hit, is_timed: bool) -> tuple[float, float, float]:
    without, added = [], []
    for _ in range(PAIRS):
        without.append(block_us(hit))
        hooks = Hooks(torch, EventQueue(), False, lambda: None)
        hooks.time_calls(is_timed)
        added.append(block_us(hit) - without[-1])
        hooks.remove()
    # Use the median and its confidence interval, because a preempted block is an outlier.
    low, middle, high = statistics.quantiles(added)
    return statistics.median(without), middle, 1.57 * (high - low) / PAIRS**0.5


costs = {
    "DDP step": measure(step, True),
    "timed all-reduce": measure(lambda: dist.all_reduce(small), True),
    "timed send": measure(message, True),
    "send outside the windows": measure(message, False),
}
print(json.dumps(costs))
dist.destroy_process_group()
