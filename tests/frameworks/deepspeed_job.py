"""An ordinary DeepSpeed job with ZeRO stage 2 on CPUs, with the faults of workload.py."""

import deepspeed
import torch
from routine import BATCH_SIZE, parse_arguments
from workload import Workload, layers


def main():
    workload = Workload(parse_arguments(__doc__))
    # On CPUs, DeepSpeed would first compile a shared-memory all-reduce for inference.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    model = layers()
    config = {
        "train_micro_batch_size_per_gpu": BATCH_SIZE,
        # The default buckets take 2 GB each.
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5},
    }
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for step, batch in workload.batches():
        loss = workload.loss(engine, batch)
        engine.backward(loss)
        engine.step()
        workload.log_step(step, loss)
        if workload.is_due(step):
            workload.evaluate(engine)
            engine.save_checkpoint(workload.args.folder / "checkpoints", tag="last")
            workload.after_checkpoint()


if __name__ == "__main__":
    main()
