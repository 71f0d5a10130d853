"""Three JAX processes with two CPU devices each, and two compiled programs.

While the file `stall` exists, process 1 stops before the first program.
"""

import itertools
import os
import sys
import time
from pathlib import Path

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

rank, folder = int(os.environ["RANK"]), Path(sys.argv[1])
jax.config.update("jax_num_cpu_devices", 2)
address = f"127.0.0.1:{os.environ['MASTER_PORT']}"
# Cluster detection may ask a cloud's metadata server.
jax.distributed.initialize(
    address, 3, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
mesh = Mesh(np.reshape(jax.devices(), (3, 2)), ("data", "model"))
BOTH = ("data", "model")


def program(function):
    return jax.jit(
        jax.shard_map(function, mesh=mesh, in_specs=PartitionSpec(BOTH), out_specs=PartitionSpec(BOTH))
    )


@program
def train(x):
    x += lax.psum(x, BOTH)
    x = lax.all_gather(x, "data", tiled=True) + 1
    x = lax.psum_scatter(x, "data", tiled=True) + 1
    x = lax.all_to_all(x, "data", 0, 0, tiled=True) + 1
    return lax.ppermute(x, "data", [(0, 1), (1, 2), (2, 0)])


@program
def evaluate(x):
    return x + lax.pmax(x, BOTH)


inputs = jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec(BOTH)), np.ones(12))
for step in itertools.count():
    time.sleep(0.1)
    while rank == 1 and (folder / "stall").exists():
        time.sleep(0.02)
    train(inputs).block_until_ready()
    evaluate(inputs).block_until_ready()
    # Launches on one process alone must not shift its numbers.
    if rank == 0:
        jax.numpy.ones(3).sum().block_until_ready()
    print(f"rank={rank} step={step} loss=0 step_ms=0", flush=True)
