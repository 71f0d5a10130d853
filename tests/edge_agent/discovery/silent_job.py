"""Jobs of two ranks that start with no rank in their environment: `silent_job.py KIND FOLDER [RANK PORT]`.

Each rank makes the file RANK.PID in the folder, and then runs collectives until it is killed.
"""

import os
import sys
import time
from pathlib import Path


def communicate(folder, rank, collective):
    Path(folder, f"{rank}.{os.getpid()}").touch()
    while True:
        collective()
        time.sleep(0.1)


def communicate_in_torch(folder):
    import torch
    from torch import distributed

    communicate(folder, distributed.get_rank(), lambda: distributed.all_reduce(torch.zeros(1)))


def by_hand(folder, rank, port):
    from torch import distributed

    distributed.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=int(rank), world_size=2)
    communicate_in_torch(folder)


def jax_process(folder, rank, port):
    import jax
    from jax.experimental import multihost_utils

    jax.distributed.initialize(f"127.0.0.1:{port}", 2, int(rank), cluster_detection_method="deactivate")
    communicate(folder, rank, lambda: multihost_utils.process_allgather(jax.numpy.zeros(1)))


def lightning_spawn(folder):
    from lightning.fabric import Fabric

    Fabric(accelerator="cpu", devices=2, strategy="ddp_spawn").launch(_in_fabric, folder)


def _in_fabric(_, folder):
    communicate_in_torch(folder)


if __name__ == "__main__":
    {each.__name__: each for each in (by_hand, jax_process, lightning_spawn)}[sys.argv[1]](*sys.argv[2:])
