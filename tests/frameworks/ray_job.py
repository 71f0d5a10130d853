"""An ordinary Ray Train job on CPUs, with the faults of workload.py. Start it only through launchers.py."""

import contextlib
import tempfile
from pathlib import Path

import ray
import ray.train.torch
import torch
from ray.train import Checkpoint, CheckpointConfig, FailureConfig, RunConfig, ScalingConfig
from routine import parse_arguments
from workload import Workload, layers


def train(config):
    workload = Workload(config["args"])
    model = ray.train.torch.prepare_model(layers())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for step, batch in workload.batches():
        loss = workload.loss(model, batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        workload.log_step(step, loss)
        if workload.is_due(step):
            report(workload, model)


def report(workload, model):
    metrics, checkpoint = {"loss": workload.evaluate(model)}, None
    with contextlib.ExitStack() as cleanup:
        if ray.train.get_context().get_world_rank() == 0:
            folder = cleanup.enter_context(tempfile.TemporaryDirectory())
            torch.save(model.module.state_dict(), Path(folder, "model.pt"))
            checkpoint = Checkpoint.from_directory(folder)
            workload.after_checkpoint()
        ray.train.report(metrics, checkpoint)


def main():
    args = parse_arguments(__doc__)
    # By default, Ray's object store takes 30% of the machine's memory.
    ray.init(address="local", num_cpus=args.ranks, include_dashboard=False, object_store_memory=10**8)
    ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"args": args},
        scaling_config=ScalingConfig(num_workers=args.ranks),
        run_config=RunConfig(
            storage_path=str(args.folder),
            checkpoint_config=CheckpointConfig(num_to_keep=2),
            failure_config=FailureConfig(args.restarts),
        ),
    ).fit()


if __name__ == "__main__":
    main()
