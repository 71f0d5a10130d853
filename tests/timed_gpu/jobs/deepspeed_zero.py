"""DeepSpeed's own engine, with ZeRO at `--stage` 2 or 3."""

import os

import deepspeed
import torch
import training

options = training.start(stage=3)
# DeepSpeed takes this for the GPU's number, and each rank sees only its own.
os.environ["LOCAL_RANK"] = str(torch.cuda.current_device())
model, inputs = training.blocks(options), training.batch(options)
config = {
    "train_micro_batch_size_per_gpu": len(inputs),
    "zero_optimization": {"stage": options.stage, "overlap_comm": True, "reduce_bucket_size": 40_000_000},
    "zero_allow_untested_optimizer": True,
}
engine, *_ = deepspeed.initialize(model=model, optimizer=training.optimizer_for(model), config=config)


def step():
    loss = engine(inputs).square().mean()
    engine.backward(loss)
    engine.step()
    return loss.detach()


training.train(options, step)
