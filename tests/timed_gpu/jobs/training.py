"""What the jobs share: options, the process group, the model, and the loop with its planted faults."""

import argparse
import itertools
import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

# The timed GPU's speed, and about a quarter of an H100's in float32.
FLOPS = 10e12
CYCLES_PER_S = 2e9


def start(**more_options):
    """Parse the options and join the process group. `more_options` maps a job's own to their defaults."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--step-s", type=float, default=0.5, help="compute in a step")
    parser.add_argument("--steps", type=int, help="stop after so many")
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--layers", type=int, default=8)
    for name, default in more_options.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default)
    options = parser.parse_args()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    torch.manual_seed(0)
    dist.init_process_group("nccl", device_id=device)
    return options


def blocks(options, layers=None):
    """A stack of blocks with two square layers each."""

    def linear():
        return nn.Linear(options.width, options.width, device="cuda")

    count = (layers or options.layers) // 2
    return nn.Sequential(*(nn.Sequential(linear(), nn.ReLU(), linear()) for _ in range(count)))


def batch(options, share=1.0):
    """A batch that takes `--step-s` on a GPU that does this share of the model's work on it."""
    # Each layer makes three products, but the first needs no gradient for its input.
    flops_per_row = 2 * options.width**2 * (3 * options.layers - 1) * share
    rows = max(1, round(options.step_s * FLOPS / flops_per_row / 16)) * 16
    return torch.randn(rows, options.width, device="cuda")


def optimizer_for(model):
    return torch.optim.SGD(model.parameters(), lr=1e-3)


def plain_step(model, inputs):
    """Return the usual step: forward, backward and update."""
    optimizer = optimizer_for(model)

    def step():
        optimizer.zero_grad()
        loss = model(inputs).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def planted():
    """The faults that a test has set for this rank."""
    path = Path(os.environ.get("JOB_FAULTS", os.devnull), f"{dist.get_rank()}.json")
    return json.loads(path.read_text()) if path.exists() else {}


def _load_batch():
    while (faults := planted()).get("host_stuck"):
        time.sleep(0.1)
    if delay_s := faults.get("host_delay_s"):
        time.sleep(delay_s)
    if delay_s := faults.get("gpu_delay_s"):
        torch.cuda._sleep(int(delay_s * CYCLES_PER_S))


def train(options, step):
    """Run `step` again and again. The host waits for the GPU only to read the tensor that it returns."""
    rank = dist.get_rank()
    last = time.perf_counter()
    for number in itertools.islice(itertools.count(1), options.steps):
        _load_batch()
        loss = step().item()
        now = time.perf_counter()
        print(f"rank={rank} step={number} loss={loss!r} step_ms={(now - last) * 1000:.2f}", flush=True)
        last = now
