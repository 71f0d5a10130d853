"""Like endings.py, under the framework that the argument names. The rank writes its PID to the file `pid`."""

import os
import sys
import time
from pathlib import Path

FOLDER = Path.cwd()


def fail():
    (FOLDER / "new").write_text(str(os.getpid()))
    (FOLDER / "new").rename(FOLDER / "pid")
    while not (FOLDER / "go").exists():
        time.sleep(0.05)
    raise EOFError("Ran out of input")  # fault


def in_jax():
    import jax

    jax.jit(lambda _: fail())(1.0)


def in_ray():
    import ray
    from ray.train.torch import TorchTrainer

    ray.init(num_cpus=2, include_dashboard=False, object_store_memory=10**8, _node_ip_address="127.0.0.1")
    TorchTrainer(fail, run_config=ray.train.RunConfig(storage_path=str(FOLDER))).fit()


def in_lightning(strategy):
    import lightning
    import torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            return fail() if self.global_rank == 1 else self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, barebones=True, max_epochs=1)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(8, 1)))


if __name__ == "__main__":
    {"jax": in_jax, "ray": in_ray, "lightning": in_lightning}[sys.argv[1]](*sys.argv[2:])
