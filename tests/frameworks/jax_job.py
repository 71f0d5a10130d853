"""An ordinary data-parallel JAX job on CPUs: one process for each rank, fed by a thread that reads ahead."""

import itertools
import queue
import threading

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from routine import BATCH_SIZE, EVALUATION_BATCHES, LENGTH, VOCABULARY, Routine, parse_arguments

WIDTH = 32


def loss_of(weights, tokens, scales):
    logits = jnp.tanh(jax.nn.one_hot(tokens, VOCABULARY) @ weights["embedding"]) @ weights["head"]
    losses = -(jax.nn.log_softmax(logits) * jax.nn.one_hot(tokens, VOCABULARY)).sum(-1)
    return (losses * scales).mean()


@jax.jit
def train_step(weights, batch):
    loss, gradients = jax.value_and_grad(loss_of)(weights, *batch)
    return jax.tree.map(lambda weight, gradient: weight - 1e-2 * gradient, weights, gradients), loss


evaluation_step = jax.jit(loss_of)


def batches(routine, sharding):
    ready = queue.Queue(2)

    def read():
        for index in itertools.count():
            while routine.is_on("stuck_worker"):
                threading.Event().wait(1)
            tokens = (np.arange(BATCH_SIZE * LENGTH).reshape(BATCH_SIZE, LENGTH) + index) % VOCABULARY
            ready.put((tokens, np.full(tokens.shape, np.nan if routine.is_on("nan") else 1, np.float32)))

    threading.Thread(target=read, daemon=True).start()
    while True:
        yield [jax.make_array_from_process_local_data(sharding, each) for each in ready.get()]


def keep_metrics(routine):
    if routine.is_on("leak"):
        routine.history.append(np.ones(routine.args.leak_kb * 256, np.float32))
    if routine.is_on("mismatch"):
        multihost_utils.sync_global_devices("metrics")
    routine.fail_if_planted()


def evaluate_and_save(routine, weights, data):
    for batch in itertools.islice(data, EVALUATION_BATCHES):
        routine.compute(training=False)
        evaluation_step(weights, *batch).block_until_ready()
    routine.note("evaluation")
    if jax.process_index() == 0:
        np.savez(routine.args.folder / "checkpoint.npz", **jax.device_get(weights))
    routine.after_checkpoint()
    multihost_utils.sync_global_devices("checkpoint")


def main():
    args = parse_arguments(__doc__)
    # Cluster detection may ask a cloud's metadata server.
    jax.distributed.initialize(
        args.coordinator, args.ranks, args.process_id, cluster_detection_method="deactivate"
    )
    routine = Routine(args, jax.process_index())
    mesh = Mesh(np.array(jax.devices()), ("data",))
    random = np.random.default_rng(0)
    shapes = {"embedding": (VOCABULARY, WIDTH), "head": (WIDTH, VOCABULARY)}
    weights = {
        name: jax.make_array_from_process_local_data(
            NamedSharding(mesh, PartitionSpec()), random.normal(0, 0.1, shape).astype(np.float32)
        )
        for name, shape in shapes.items()
    }
    data = batches(routine, NamedSharding(mesh, PartitionSpec("data")))
    for step in range(1, args.steps + 1):
        batch = next(data)
        routine.compute()
        keep_metrics(routine)
        weights, loss = train_step(weights, batch)
        routine.log_step(step, loss.block_until_ready())
        if routine.is_due(step):
            evaluate_and_save(routine, weights, data)


if __name__ == "__main__":
    main()
