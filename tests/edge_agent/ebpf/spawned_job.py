"""Three ranks from torch.multiprocessing, with nothing about them in their environment.

The file `calls` lists pairs of statements: one for ranks 0 and 2, and one for rank 1. The file is
read once it exists. Each pair then runs in a group and a thread of its own, so that all can hang at once.
"""

import json
import os
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

RANKS = 3


def run(rank, port, folder):
    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=RANKS)
    (folder / f"pid{rank}").write_text(str(os.getpid()))
    waiting = torch.ones(1)
    while waiting:
        time.sleep(0.05)
        waiting = torch.tensor(float(not (folder / "calls").exists()))
        dist.all_reduce(waiting)
    pairs = json.loads((folder / "calls").read_text())
    for pair, group in [(pair, dist.new_group()) for pair in pairs]:
        dist.barrier(group)
        names = {"dist": dist, "ones": torch.ones, "group": group}
        threading.Thread(target=exec, args=(pair[rank == 1], names)).start()
    threading.Event().wait()


if __name__ == "__main__":
    mp.start_processes(run, (sys.argv[1], Path(sys.argv[2])), RANKS, start_method="spawn")
