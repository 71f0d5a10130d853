"""A DDP job with loader workers. The text in the file of `--faults-while` says what happens to it."""

import argparse
import subprocess
import time
from pathlib import Path

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--faults-while", type=Path)
switch = parser.parse_args().faults_while


def is_on(event):
    return switch.exists() and switch.read_text() == event


def load(samples):
    while is_on("no data"):
        time.sleep(0.5)
    return torch.stack(samples)


def main():
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    samples = torch.ones(1, 8).expand(10**6, 8)
    for step, batch in enumerate(torch.utils.data.DataLoader(samples, collate_fn=load, num_workers=1)):
        time.sleep(0.05)
        loss = model(batch).sum()
        if rank == 0 and is_on("upload"):
            # The child only waits, as for a slow network. The rank reads its output, so it is not in wait().
            subprocess.run(["cat", switch.with_name("network")], check=True, capture_output=True)
        if rank == 1 and is_on("extra call"):
            dist.barrier()
        loss.backward()
        if step % 10 == 0:
            print(f"rank={rank} step={step} loss={loss.item()} step_ms=50", flush=True)


main()
